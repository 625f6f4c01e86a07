"""`smarttune sweep --check`."""

import json
import shutil
import subprocess
import sys
import types

import pytest
import torch
import triton
from triton.runtime import Autotuner

import smarttune
from smarttune.cli import main
from smarttune.core.modes import CHECK, read_mode
from smarttune.engine.session import SESSION
from smarttune.store.winners import stored_winners
from tests.kernel.parts import ROOT, autotuned, blocks, double, doubles, over_n, tune_double, vectors

pytestmark = pytest.mark.usefixtures("one_finalist")


@pytest.fixture
def check(tmp_path, monkeypatch, capsys, empty_store):
    """Gives the reasons for each row. Nothing may be searched or written, and the exit status must fit the rows."""

    def files():
        return {path: path.is_file() and path.read_bytes() for path in empty_store.rglob("*")}

    def run(launch, sizes, *options):
        (tmp_path / "shapes.json").write_text(json.dumps(sizes))
        before = files()
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "checked", types.SimpleNamespace(launch=launch))
            patch.setattr(sys, "path", [*sys.path])
            patch.setattr(SESSION.pool, "slots", lambda *_: pytest.fail("a worker was asked for"))
            status = main(["sweep", "checked:launch", str(tmp_path / "shapes.json"), "--check", "--json", *options])
        run.rows = json.loads(capsys.readouterr().out)["rows"]
        reasons = [row["error"] or "; ".join(each["reason"] for each in row["missing"]) for row in run.rows]
        assert (status, files(), read_mode() == CHECK) == (int(any(reasons)), before, False)
        return reasons

    return run


def test_autotuned_kernels(check, launch_device, monkeypatch, tmp_path):
    tuner = autotuned(configs=blocks(64, 128))

    def launch(n):
        assert n != 13, "unlucky"
        doubles(tuner, launch_device, n)

    launch(100)
    for mode in ("tune", "frozen", "retune"):
        monkeypatch.setenv("SMARTTUNE_MODE", mode)
        assert check(launch, [100, 200, 0]) == ["", "the key is new", ""]
    assert check.rows[0]["winners"][0]["config"] == stored_winners()[0].config
    assert check.rows[1]["missing"][0]["key"]["n"] == 200
    assert "unlucky" in check(launch, [13])[0]
    if launch_device == "cpu":
        assert check(launch, [100, 200, 300], "--ngpus", "2") == ["", "the key is new", "the key is new"]
    monkeypatch.setenv("SMARTTUNE_MODE", "frozen")
    assert check(lambda n: doubles(autotuned(), launch_device, n), [100]) == ["the list of configs changed"]

    main(["export", str(tmp_path / "winners.json")])
    monkeypatch.setenv("SMARTTUNE_DIR", "/dev/null/store")
    assert check(launch, [100]) == ["the key is new"]
    monkeypatch.setenv("SMARTTUNE_WINNERS", str(tmp_path / "winners.json"))
    assert check(launch, [100]) == [""]


def test_optimize(check, launch_device, monkeypatch, tmp_path):
    def given(*sizes, **options):
        return lambda n: dict(
            kernel=double, args=vectors(launch_device, n), grid=over_n, configs=blocks(*sizes), **options
        )

    def forgiving(n):
        try:
            found.append(tune_double(vectors(launch_device, n), configs=blocks(64, 128)).best_config)
        except smarttune.TuningError:
            found.append(None)

    best, found = smarttune.optimize(**given(64, 128)(100)).best_config, []
    assert check(given(64, 128), [100, 200, 0]) == ["", "the key is new", ""]
    assert check(forgiving, [100, 200]) == ["", "the key is new"] and found == [best, None]
    assert check(given(best.kwargs["BLOCK"]), [100]) == [""]
    for sizes in ((64, 128, 256), (64 + 128 - best.kwargs["BLOCK"],)):
        assert check(given(*sizes), [100]) == ["the list of configs changed"]
    assert "storage=" in check(given(64, 128, storage=tmp_path / "own.journal"), [100])[0]
    main(["export", str(tmp_path / "winners.json")])
    monkeypatch.setenv("SMARTTUNE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("SMARTTUNE_WINNERS", str(tmp_path / "winners.json"))
    assert check(given(64, 128), [100]) == [""]


def test_choose(check, empty_store):
    def launch(n, parts=(1, 2)):
        filler = smarttune.Implementation(
            "fill", lambda config: 7, lambda value: lambda out: out.fill_(value), space={"PARTS": parts}, version="1"
        )
        out = torch.zeros(n)
        choice = smarttune.choose([filler], {"out": out})
        choice.launch(out)
        assert out[0] == 7 and str(choice).startswith("fill wins")

    launch(8)
    assert check(launch, [8, 16]) == ["", "the key is new"]
    assert check(lambda n: launch(n, (1, 2, 3)), [8]) == ["the list of configs changed"]
    shutil.rmtree(empty_store / "binaries")
    assert check(launch, [8]) == [""]


def test_a_kernel_that_is_left_to_triton_is_not_timed(check, launch_device):
    inner = types.SimpleNamespace(fn=triton.autotune(blocks(64), ["n"])(double), run=lambda *args, **kwargs: None)
    nested = Autotuner(inner, double.arg_names, [triton.Config({}, 2), triton.Config({}, 4)], ["n"], None, None)
    nested.do_bench, nested.cache_results = lambda *_, **__: pytest.fail("it was timed"), True
    with pytest.warns(smarttune.TuningWarning, match="left to Triton"):
        reasons = check(lambda n: nested[over_n](*vectors(launch_device, 100)), [1, 2])
    assert reasons == ["it is left to Triton's own tuner"] * 2


def test_the_report_and_a_module_that_launches_when_it_is_imported(
    launch_device, tmp_path, empty_store, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    launch = f"def launch(n):\n    doubles(autotuned(), {launch_device!r}, n)\n"
    (tmp_path / "warms_up.py").write_text(f"from tests.kernel.parts import *\n{launch}launch(8)\n")
    (tmp_path / "shapes.csv").write_text("n\n16\n")
    assert main(["sweep", "warms_up:launch", "shapes.csv", "--check"]) == 1
    output, errors = capsys.readouterr()
    assert errors == "smarttune: 1 of 1 shapes did not pass the check\n"
    assert output.splitlines() == [
        "n=16 has no current winner of:",
        "    double (n=16, x.dtype=float32, out.dtype=float32): the key is new",
        "1 shape checked: 0 with current winners, 1 without, 0 failed",
    ]
    assert not empty_store.exists()


def test_the_users_module_is_imported_before_triton():
    source = "import sys, smarttune.sweeps.command; assert not {'torch', 'triton'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", source], cwd=ROOT, check=True)
