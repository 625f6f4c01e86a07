"""Runs the code of `docs/getting-started.md` and `docs/recipes.md` as a reader would, and checks what they promise."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from smarttune.cli import main
from tests.kernel.parts import ROOT

# The package may be only on PYTHONPATH, with no command installed.
PYTHON = shlex.quote(sys.executable)
COMMANDS = f'python() {{ {PYTHON} "$@"; }}\nsmarttune() {{ {PYTHON} -m smarttune "$@"; }}\n'


def read(page):
    return (ROOT / "docs" / page).read_text()


def recipe(title):
    (text,) = (part for part in read("recipes.md").split("\n## ") if part.startswith(f"{title}\n"))
    return text


def follow(text, folder):
    """Save the Python blocks, apply the diffs and run the shell blocks. Gives what each shell block printed.

    A text block shows lines that the shell block before it must have printed.
    """
    outputs, file = [], None
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        if language == "python":
            file = folder / re.match(r"# (\w+\.py)\n", code)[1]
            file.write_text(code)
        elif language == "diff":
            apply_diff(code, file)
        elif language == "sh":
            outputs.append(run_shell(code, folder))
        else:
            assert language == "text"
            for line in code.splitlines():
                assert without_timings(line) in without_timings(outputs[-1])
    return outputs


def apply_diff(diff, file):
    old, new = ("".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != sign) for sign in "+-")
    source = file.read_text()
    assert source.count(old) == 1
    file.write_text(source.replace(old, new))


def run_shell(code, folder):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        ["bash", "-ec", COMMANDS + code],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def without_timings(text):
    """Less what differs from run to run: the seconds, and which block size won."""
    return re.sub(r"(took |BLOCK=)[\d.]+", r"\1_", text)


def block_in(output):
    return int(re.search(r"BLOCK=(\d+)", output)[1])


@pytest.fixture
def stored(capsys):
    def winners(kernel):
        assert main(["show", kernel, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return winners


def test_getting_started_and_then_finding_out_why_it_tuned_again(tmp_path, stored):
    first, second, table = follow(read("getting-started.md"), tmp_path)
    (winner,) = stored("scale")
    assert block_in(first) == block_in(second) == block_in(table) == winner["config"]["BLOCK"]
    assert "searched" not in second
    assert re.search(r"n=4096.*BLOCK=.*\s3\s*$", table, re.MULTILINE)

    (logged,) = follow(recipe("Find out why it tuned again"), tmp_path)
    assert logged.count("smarttune: ") == 1
    # The old source keeps its winner, for when the edit is undone.
    winners = stored("scale")
    assert winner in winners
    assert len({each["source"] for each in winners}) == 2


def test_speeding_up_a_librarys_cold_start(tmp_path, stored):
    _, deployed = follow(recipe("Speed up a library's cold start"), tmp_path)
    (exported,) = json.loads((tmp_path / "winners.json").read_text())["winners"]
    assert [exported["config"]] == [winner["config"] for winner in stored("relu_kernel")]
    assert "Warning" not in deployed
    assert not list((tmp_path / "empty").rglob("*.winner.json"))


def test_comparing_a_kernel_before_and_after_an_edit(tmp_path, stored):
    compared, trials = follow(recipe("Compare a kernel before and after an edit"), tmp_path)
    ms = {winner["kernel"].removeprefix("third_"): winner["ms"] for winner in stored("third_*")}
    assert f"before: {ms['before']:.4g} ms" in compared
    assert f"after: {ms['after']:.4g} ms" in compared
    assert f"speedup: {ms['before'] / ms['after']:.2f}x" in compared
    assert "Warning" not in compared

    assert "third_before" in trials
    assert "third_after" in trials
    passed = [line for line in trials.splitlines() if "BLOCK=" in line and re.search(r"\bok\b", line)]
    assert sorted(map(block_in, passed)) == [256, 256, 1024, 1024]


def test_exempting_an_output(tmp_path, monkeypatch):
    # Python would hide the warning if the second search repeated it.
    monkeypatch.setenv("PYTHONWARNINGS", "always::UserWarning")
    (output,) = follow(recipe("Exempt an output from the check"), tmp_path)
    assert output.count("TuningWarning") == 1
    assert 'check={"scratch": False}, or install(check={"square": {"scratch": False}})' in output


def test_tuning_a_split_k_matmul(tmp_path, empty_cache):
    # The interpreter's time goes by the number of programs.
    text, count = re.subn(r'"SPLIT": \[4, 16\]', '"SPLIT": [2, 4]', recipe("Tune a split-K matmul"))
    assert count == 1
    (output,) = follow(text, tmp_path)
    assert re.search(r"speedup \d+\.\d\dx over the baseline", output) and "timed by: " in output
    assert len(list(empty_cache.rglob("partial_products.cubin"))) == 2


def test_tuning_a_moe_layer_into_vllms_file(tmp_path, stored, monkeypatch):
    text = recipe("Tune a MoE layer into vLLM's file")
    # The interpreter needs a tiny layer, few configs and sizes, and float16.
    for pattern, replacement in {
        r"TOP_K = [\d, ]+": "TOP_K = 4, 16, 64, 2  ",
        r'(": \[\d+), [\d, ]+\]': r"\1]",
        r"M 1 [\d ]+": "M 1 8 ",
        r"torch\.bfloat16": "torch.float16",
    }.items():
        text, count = re.subn(pattern, replacement, text)
        assert count
    # An installed package is sent to the timing worker by name, and a user's module by value.
    library = tmp_path / "site-packages/vllm/model_executor/layers/fused_moe"
    library.mkdir(parents=True)
    shutil.copy(ROOT / "tests/kernel/vllm_stand_in.py", library / "fused_moe.py")
    (library / "__init__.py").write_text("from .fused_moe import *")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site-packages"), prepend=os.pathsep)

    (output,) = follow(text, tmp_path)
    assert "Warning" not in output
    table = json.loads((tmp_path / "tuned" / "E=4,N=16,device_name=test.json").read_text())
    winners = stored("moe")
    assert list(table) == ["1", "8"]
    assert list(table.values()) == [winner["config"] for winner in winners]
    # One config is the space's, and the other the baseline.
    trials = run_shell("smarttune show moe --trials", tmp_path)
    assert set(re.findall(r"BLOCK_SIZE_M=(\d+)", trials)) == {"16", "32"}
