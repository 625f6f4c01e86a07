"""`smarttune explain`, and what a search's summary says of spills."""

import enum
import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import triton
import triton.language as tl

import smarttune
from smarttune.calls.landscape import read_landscape
from smarttune.cli import main
from smarttune.core.architectures import ARCHITECTURES, Occupancy
from smarttune.core.config import config_key, plain
from smarttune.core.facility_location import least_slowdown
from smarttune.engine.call import value_traits
from smarttune.engine.events import Decision
from smarttune.store.exports import to_json
from smarttune.store.winners import stored_winners
from tests.kernel.parts import ROOT, autotuned, doubled, doubles, vectors
from tests.made_up import SHAPE, VALUES, bowl, landscape, product, row
from tests.made_up_winners import publish
from tests.recorded_store import MODELS, store_search
from tests.test_formats import SAMPLE


@pytest.fixture
def text(capsys):
    def run(*arguments):
        capsys.readouterr()
        assert main(["explain", *arguments]) == 0
        return capsys.readouterr().out

    return run


@pytest.fixture
def explained(text):
    def run(kernel="*", *arguments):
        (found,) = json.loads(text(kernel, "--json", *arguments))
        return found

    return run


def pasted(output, **names):
    """The configs that the end of the output defines."""
    scope = {"triton": triton, "tl": tl, **names}
    exec(output.rpartition("\n\n")[2], scope)
    return scope["configs"]


def verdicts(found):
    return {each["name"]: each["verdict"] for each in found["parameters"]}


def by_block(n, times, **fields):
    """Store a winner with these times by block size, and no study."""
    best = min((size for size in times if times[size]), key=times.get)
    timings = {config_key({"BLOCK": size}): ms for size, ms in times.items()}
    return publish({"n": n}, best, ms=times[best], timings=timings, **fields)


def test_the_list_is_as_far_behind_on_the_recorded_times_as_it_says(text, explained):
    matmul = read_landscape(MODELS / "landscapes" / "matmul.csv")
    shapes = ["16x4096x4096", "2048x2048x2048", "4096x4096x4096"]
    results = [store_search(matmul, shape, max_trials=40) for shape in shapes]
    rows = [
        matmul.rows[config_key({**each.kwargs, "num_warps": each.num_warps, "num_stages": each.num_stages})]
        for each in pasted(text("matmul"))
    ]
    worst = max(min(each.ms[shape] for each in rows) / one.best_ms for shape, one in zip(shapes, results, strict=True))
    coverage = explained()["coverage"][-1]
    assert 1 < len(rows) == coverage["length"]
    assert worst <= coverage["worst_slowdown"] * 1.02
    assert coverage["worst_slowdown"] <= 1.05

    (key,) = explained("matmul", "--where", "M=16")["keys"]
    recorded = matmul.rows[config_key(results[0].best_config)]
    assert (key["winner"]["config"], key["winner"]["ms"]) == (recorded.config, results[0].best_ms)
    assert (key["winner"]["registers"], key["winner"]["shared_bytes"]) == (recorded.registers, recorded.shared_bytes)
    finals = sorted(trial.final_ms for trial in results[0].trials if trial.final_ms)
    assert key["runners_up"][0]["ms"] <= finals[1]


def test_a_parameter_that_does_nothing_is_told_from_those_that_matter(explained):
    rng = np.random.default_rng(0)
    configs = product({**VALUES, "EVICT": ["first", "last"]})
    store_search(landscape(row(each, bowl(each) * rng.lognormal(0, 0.004)) for each in configs), SHAPE)
    found = explained()
    assert verdicts(found) == {"ROWS": "matters", "COLS": "matters", "num_warps": "matters", "EVICT": "none"}
    assert [edge["parameter"] for edge in found["edges"]] == []


def test_noise_is_neither_an_effect_nor_proof_of_none(explained):
    rng = np.random.default_rng(0)
    rows = [row(each, 1.0) for each in product({"A": [2, 4, 8], "B": [2, 4, 8]})]
    store_search(landscape(replace(each, quick_ms={SHAPE: rng.lognormal(0, 0.1)}) for each in rows), SHAPE)
    assert verdicts(explained()) == {"A": "unknown", "B": "unknown"}


def test_finals_that_all_read_slower_are_no_noise_and_let_no_other_config_overtake(explained):
    rows = [row({"BLOCK": 2**power}, 1 + power / 100) for power in range(2, 12)]
    store_search(landscape(replace(each, quick_ms={SHAPE: 0.8 * each.ms[SHAPE]}) for each in rows), SHAPE, top_k=2)
    (key,) = explained()["keys"]
    assert (key["noise"], key["ties"]) == (0.025, 2)
    assert [each["ms"] for each in key["runners_up"]] == pytest.approx([1.03, 1.04, 1.05, 1.06])
    assert [each["is_scaled"] for each in key["runners_up"]] == [False, True, True, True]


def test_parameters_that_change_only_together_get_no_verdict(text, explained):
    store_search(landscape(row({"A": size, "B": size}, size) for size in (2, 4, 8)), SHAPE)
    assert verdicts(explained()) == {"A": "unknown", "B": "unknown"}
    assert "Cannot tell for A, B: never changed alone" in text("made_up")


def test_an_edge_is_that_of_the_space_and_not_of_what_was_tried(text, explained):
    values = {"UP": [2, 4, 8], "DOWN": [2, 4, 8], "num_stages": [1, 2], "FLAT": [2, 4]}
    rows = (row(each, each["DOWN"] / each["UP"] * each["num_stages"]) for each in product(values))
    store_search(landscape(rows), SHAPE, exhaustive=True)
    edges = {edge["parameter"]: (edge["side"], edge["lead"]) for edge in explained()["edges"]}
    assert (edges.pop("FLAT")[1], edges) == (None, {"UP": ("greatest", 2), "DOWN": ("least", 2)})
    assert "UP=8 is the greatest value in the space, and leads the others by 100%" in text("made_up")

    wide = replace(landscape(row({"BLOCK": size}, 1 / size) for size in range(2, 200)), name="wide")
    assert store_search(wide, SHAPE, max_trials=3).best_config["BLOCK"] < 199
    assert explained("wide")["edges"] == []


def test_a_winner_that_spills_is_mentioned(text, explained):
    rows = [
        replace(row({"num_warps": 4 * ms}, ms), registers=255, spills=738 * (ms == 1), shared_bytes=0) for ms in (1, 2)
    ]
    result = store_search(landscape(rows), SHAPE)
    note = "the winner spills 738 registers per thread"
    assert all(note in shown for shown in (str(result), result._repr_html_(), text("made_up").lower()))
    assert note in str(Decision("made_up", {}, result.best_config, "search", spills=738))
    occupancy = {"blocks": 2, "warps": 8, "max_warps": 64, "limited_by": ["registers"]}
    assert explained()["keys"][0]["winner"]["occupancy"] == occupancy

    loser_spills = [replace(each, spills=738 - each.spills) for each in rows]
    result = store_search(replace(landscape(loser_spills), name="other"), SHAPE, device="A GPU of tomorrow")
    assert "the winner spills" not in str(result) + text("other").lower()
    assert explained("other")["keys"][0]["winner"]["occupancy"] is None


@pytest.mark.parametrize(
    ("name", "uses", "expected"),
    [
        ("sm_90", (4, 32, 0), Occupancy(16, 64, 64, ())),
        ("sm_90", (1, 32, 0), Occupancy(32, 32, 64, ("blocks",))),
        ("sm_90", (4, 168, 65536), Occupancy(3, 12, 64, ("registers", "shared memory"))),
        # The driver's KiB leaves no room for a second block.
        ("sm_86", (4, 32, 50 * 1024), Occupancy(1, 4, 48, ("shared memory",))),
        ("gfx942", (4, 170, 0), Occupancy(2, 8, 32, ("registers",))),
        ("gfx942", (4, 64, 32768), Occupancy(2, 8, 32, ("shared memory",))),
    ],
)
def test_occupancy(name, uses, expected):
    assert ARCHITECTURES[name].occupancy(*uses) == expected


def test_a_config_that_was_wrong_at_any_key_is_not_listed(text):
    by_block(1, {64: 1.0, 128: 1.2})
    by_block(2, {64: None, 128: 1.0}, rejected=frozenset([config_key({"BLOCK": 64})]))
    output = text("matmul", "--where", "n=1")
    assert [each.kwargs for each in pasted(output)] == [{"BLOCK": 128}]
    assert "leaves out 1 config" in output
    assert "20.0% behind the winner at worst" in output


def test_the_list_warns_of_hooks_and_pruning(text):
    by_block(1, {64: 1.0}, has_hook=True, is_pruned=True)
    output = text("matmul")
    assert "# Give each config its pre_hook" in output
    assert "# Keep prune_configs_by" in output
    assert len(pasted(output)) == 1


def test_an_export_has_only_winners(text, explained, tmp_path, monkeypatch):
    for n in range(1, 21):
        by_block(n, {n: 1.0, 99: 1.01})
    assert [each.kwargs for each in pasted(text("matmul"))] == [{"BLOCK": 99}]
    (tmp_path / "winners.json").write_text(to_json(stored_winners()))
    monkeypatch.setenv("SMARTTUNE_WINNERS", str(tmp_path / "winners.json"))
    assert {key["tried"] for key in explained()["keys"]} == {2}
    monkeypatch.setenv("SMARTTUNE_DIR", str(tmp_path / "empty"))
    output = text("matmul", "--plot", str(tmp_path / "picture.png"))
    assert "Only the winner's time is known at 20 of 20 keys" in output
    assert "None of them was timed at the other 4 keys" in output
    assert len(pasted(output)) == 16


def test_a_study_whose_winner_another_compiler_keeps(explained):
    result = store_search(landscape(row(each, bowl(each)) for each in product(VALUES)), SHAPE, has_winner=False)
    assert explained("made_*")["keys"][0]["winner"]["config"] == result.best_config


def test_each_kernel_and_device_stands_alone_and_an_edited_source_is_left_out(text, explained, capsys):
    by_block(1, {16: 1.0}, at="module:matmul", days_ago=1)
    by_block(1, {32: 1.0}, at="module:matmul", source="b" * 16)
    by_block(1, {64: 1.0}, device="NVIDIA A100")
    by_block(1, {128: 1.0}, kernel="matmul_split")
    found = json.loads(text("mat*", "--json"))
    assert [each["shortlist"][0]["config"]["BLOCK"] for each in found] == [64, 32, 128]
    assert explained("matmul", "--where", "source=aaaa", "--where", "device=*H100")["constants"]["BLOCK"] == 16
    assert main(["explain", "matmul"]) == 0
    assert "left out 1 superseded winner" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["matmull"], "did you mean matmul?"),
        (["../*"], "it has matmul"),
        (["matmul", "--where", "n=7"], "The values of n are 1"),
        (["matmul", "--where", "n"], "--where takes NAME=VALUE"),
        (["matmul", "--plot", "picture.gif"], "name a .png"),
    ],
)
def test_bad_input(arguments, message, capsys):
    by_block(1, {16: 1.0})
    assert main(["explain", *arguments]) == 2
    assert message in capsys.readouterr().err


class Order(enum.Enum):
    ROWS = 1


@triton.jit
def relu(x):
    return tl.maximum(x, 0)


@pytest.mark.parametrize(
    "value",
    [tl.float16, tl.float8e4nv, (1,), (1, (2, 3)), relu, Order.ROWS, "fp16", "(1, 2)", None, True, float("inf")],
    ids=str,
)
def test_values_come_back_as_they_were(value, text):

    publish({"n": 1}, {"V": plain(value)}, traits=value_traits({"V": value}))
    (config,) = pasted(text("matmul"), Order=Order, relu=relu)
    assert config.kwargs == {"V": value}


def test_stored_text_stays_text(text, tmp_path):
    config = {'A"$^$\\': '[/b]\x1b[2J"\n\nraise SystemExit', "B": "<Layout object>"}
    timings = {config_key(config): 1.0, config_key({**config, "B": "$^$"}): 2.0}
    publish({"n": "[/red]\x1b"}, config, timings=timings, traits={"values": "0"})
    output = text("matmul", "--plot", str(tmp_path / "picture.svg"))
    assert "\x1b" not in output
    assert "Put back any that was an object" in output
    assert pasted(output)[0].kwargs == config


def test_the_list_of_a_tuned_kernel_serves_a_new_tuner(text, explained):
    best = doubles(autotuned(), "cpu")
    output = text("double")
    assert "say nothing about speed on a GPU" in output
    assert triton.autotune(pasted(output), ["n"])(relu).configs == [best]
    assert doubles(autotuned(configs=pasted(output)), "cpu") == best
    assert explained()["keys"][0]["winner"]["occupancy"]["max_warps"] == 64


def test_the_log_line_of_a_search_mentions_spills(caplog, empty_store):
    caplog.set_level("INFO", "smarttune")
    starved = triton.Config({"BLOCK": 4096}, num_warps=1, maxnreg=24)
    doubles(autotuned(configs=[starved, triton.Config({"BLOCK": 8192}, num_warps=1, maxnreg=24)]), "cpu")
    assert "; the winner spills " in caplog.text
    assert not any("spills" in path.read_text() for path in empty_store.rglob("*.winner.json"))


def test_a_function_gets_dicts_and_no_occupancy(text, explained):
    result = smarttune.optimize(doubled, vectors("cpu")[:1], space={"BLOCK": [128, 256]})
    assert pasted(text("doubled")) == [result.best_config]
    winner = explained()["keys"][0]["winner"]
    assert winner["registers"] > 0
    assert winner["occupancy"] is None


@pytest.mark.parametrize("sample", sorted(SAMPLE.parent.glob("*/store")), ids=lambda path: path.parent.name)
def test_the_stores_of_earlier_releases(sample, text, empty_store, tmp_path):
    shutil.copytree(sample, empty_store)
    before = {path: path.read_bytes() for path in empty_store.rglob("*") if path.is_file()}
    found = json.loads(text("*", "--json"))
    assert {each["kernel"] for each in found} == {path.name.rpartition("-")[0] for path in sample.glob("v1/*")}
    assert any(key["winner"]["registers"] for each in found for key in each["keys"])
    for each in found:
        compile(each["python"], "list", "exec")
    assert text("*").count("configs = [") == len(found)
    assert {path: path.read_bytes() for path in empty_store.rglob("*") if path.is_file()} == before


def test_a_damaged_study_costs_only_its_own_facts(explained, empty_store):
    shutil.copytree(SAMPLE / "store", empty_store)
    (journal,) = empty_store.rglob("*.journal")
    journal.write_bytes(journal.read_bytes()[:-50])
    assert explained()["keys"][0]["winner"]["registers"] == 22
    journal.write_bytes(b"\xff\n")
    with pytest.warns(smarttune.TuningWarning, match="cannot be read"):
        (key,) = explained()["keys"]
    assert (key["winner"]["registers"], key["tried"]) == (None, 3)


def test_the_picture_replaces_only_its_like(text, tmp_path):
    by_block(1, {16: 1.0, 32: 2.0, 64: None})
    picture = tmp_path / "picture.svg"
    for _ in range(2):
        assert json.loads(text("matmul", "--json", "--plot", str(picture)))
    assert "BLOCK: matters" in picture.read_text()
    picture.write_text("mine")
    assert (main(["explain", "matmul", "--plot", str(picture)]), picture.read_text()) == (2, "mine")


def test_it_imports_no_heavy_library(empty_store):
    shutil.copytree(SAMPLE / "store", empty_store)
    source = "import sys; from smarttune.cli import main; main(['explain', 'sample']); print('\\0', *sys.modules)"
    output, modules = subprocess.check_output([sys.executable, "-c", source], cwd=ROOT, text=True).split("\0")
    assert "configs = [" in output
    assert {"torch", "triton", "optuna", "matplotlib"}.isdisjoint(modules.split())


def test_rounding_cannot_keep_the_choice_of_configs_from_ending():
    rng = np.random.default_rng(2)
    few = np.where(rng.random((20, 4)) < 0.7, 1000.0, rng.random((20, 4)))
    assert least_slowdown(np.tile(few, (200, 1)), 2) == least_slowdown(few, 2)
