"""Ranking configs for a shape that was never tuned."""

import csv
import json
import math
from dataclasses import replace
from statistics import geometric_mean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from experiments.landscapes import analytic
from smarttune.api.replay import nearest_runs
from smarttune.cli import main
from smarttune.core.config import config_key
from smarttune.core.settings import Settings
from smarttune.search.prediction import TimedShape, rank_configs
from smarttune.search.search import WARM_PREDICTED
from tests.made_up import ExactReplay

TILES = (16, 32, 64, 128, 256)
COLUMNS = 132


def key_of(tile, name="ROWS"):
    return config_key({name: tile, "num_warps": 4})


def grid(rows, tile):
    return math.ceil(rows / tile), COLUMNS


def true_ms(rows, tile):
    """Each row of blocks is one wave, and has a fixed cost."""
    return math.ceil(rows / tile) * (tile + 12) * 1e-3


def timed(rows, name="ROWS", size="m"):
    ms = {key_of(tile, name): true_ms(rows, tile) for tile in TILES}
    return TimedShape({size: rows}, min(ms, key=ms.get), ms, {key_of(tile, name): grid(rows, tile) for tile in TILES})


def ranked(rows, known=None, name="ROWS", size="m", **options):
    known = known or [timed(2**power, name, size) for power in range(4, 11)]
    known = sorted(known, key=lambda shape: abs(math.log(shape.sizes[size] / rows)))
    defaults = {"is_allowed": lambda key: True, "has_binary": lambda key: False, "processors": COLUMNS}
    keys = rank_configs(
        known, {size: rows}, grid_of=lambda key: grid(rows, json.loads(key)[name]), **defaults | options
    )
    return [json.loads(key)[name] for key in keys]


@pytest.mark.parametrize("rows", [33, 65, 130, 260, 511, 520])
def test_a_guess_allows_for_padding(rows):
    assert true_ms(rows, ranked(rows)[0]) <= 1.2 * min(true_ms(rows, tile) for tile in TILES)


def test_the_nearest_winner_is_passed_over_where_its_tile_would_be_half_empty():
    assert timed(256).winner == key_of(256)
    assert ranked(255)[0] == 256
    assert ranked(260)[0] < 256


def test_names_mean_nothing():
    assert all(ranked(rows) == ranked(rows, name="zeta", size="tokens") for rows in (33, 130, 700))


def test_a_shape_that_was_timed_gets_its_winner():
    assert [ranked(rows)[0] for rows in (16, 64, 1024)] == [16, 64, 256]


@pytest.mark.parametrize("rows", [2048, 2000])
def test_if_the_winner_is_ruled_out_the_times_of_the_rest_count_however_slow(rows):
    ms = {key_of(tile): 1e3 / tile**2 for tile in TILES}
    known = [TimedShape({"m": 2048}, key_of(256), ms, {key_of(tile): (2048 // tile,) for tile in TILES})]
    options = {"grid_of": lambda key: (math.ceil(rows / json.loads(key)["ROWS"]),), "has_binary": lambda key: False}
    allowed = [key_of(32), key_of(16)]
    assert rank_configs(known, {"m": rows}, is_allowed=allowed.__contains__, **options) == allowed


def test_a_config_that_failed_nearby_goes_last():
    known = [timed(2**power) for power in range(4, 11)]
    known[-1] = replace(known[-1], winner=key_of(128), ms={**known[-1].ms, key_of(256): None})
    assert ranked(1020)[0] == 256
    assert ranked(1020, known)[-1] == 256


def test_a_binary_decides_only_a_close_call():
    ms = {key_of(16): 1.0, key_of(32): 1.001, key_of(64): 3.0}
    known = [
        TimedShape({"m": m}, key_of(16), {k: each * m for k, each in ms.items()}, {}) for m in (64, 128, 512, 1024)
    ]

    def first(compiled):
        options = {"is_allowed": lambda key: True, "grid_of": lambda key: None}
        return rank_configs(known, {"m": 256}, has_binary=key_of(compiled).__eq__, **options)[0]

    assert [first(16), first(32)] == [key_of(16), key_of(32)]
    assert first(64) != key_of(64)


VALUES = st.sampled_from([0, 1, 16, 128, -4, 2**70, 0.5, True, None, "wide", [1, 2]])
KEYS = st.dictionaries(st.sampled_from(["A", "B", "num_warps"]), VALUES).map(config_key)
SIZES = st.dictionaries(st.sampled_from("mnk"), st.sampled_from([0, 1, 7, 4096, -3, 1e-9, 10**400]))
TIMES = st.sampled_from([None, 0.0, 1e-12, 0.01, 0.011, 5.0, 1e12, math.inf, math.nan])
GRIDS = st.sampled_from([None, (0, 1, 1), (1,), (132, 2), (2**31, 2**16, 2**16)])


@pytest.mark.filterwarnings("error")
@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(KEYS, min_size=1, max_size=6, unique=True), SIZES, st.data())
def test_whatever_is_stored_the_ranking_has_each_allowed_winner_once_and_nothing_forbidden(keys, sizes, data):
    key = st.sampled_from(keys)
    shapes = st.builds(TimedShape, SIZES, key, st.dictionaries(key, TIMES), st.dictionaries(key, GRIDS.filter(bool)))
    known, allowed = data.draw(st.lists(shapes, max_size=5)), data.draw(st.sets(key))
    ranking = rank_configs(
        known,
        sizes,
        is_allowed=allowed.__contains__,
        grid_of=lambda key: data.draw(GRIDS),
        has_binary=lambda key: data.draw(st.booleans()),
        processors=data.draw(st.sampled_from([None, 1, 132])),
    )
    assert len(set(ranking)) == len(ranking)
    assert {shape.winner for shape in known} & allowed <= set(ranking) <= allowed


@pytest.fixture(scope="module")
def swept():
    landscape = analytic.row_sum()
    replay = ExactReplay(landscape, Settings(15))
    shapes = [shape for shape in landscape.shapes if shape.startswith(("768x", "5000x"))]
    tuned = [shape for shape in shapes if int(shape.partition("x")[2]) in (4, 64, 512, 4096, 32768)]
    return replay, replay.sweep(tuned, 0), [shape for shape in shapes if shape not in tuned]


def test_guesses_beat_the_nearest_keys_winner(swept):
    replay, runs, others = swept
    nearest = [replay.landscape.slowdown(nearest_runs(runs, shape)[0].winner.config, shape) for shape in others]
    assert geometric_mean(each.slowdown for each in replay.predict(others, runs)) < geometric_mean(nearest)


def test_a_warm_search_starts_with_the_guess(swept):
    replay, runs, others = swept
    runs = runs[:8]
    nearest = {shape: nearest_runs(runs, shape)[0].winner.config for shape in others}
    shape, guess = next((p.shape, p.config) for p in replay.predict(others, runs) if p.config != nearest[p.shape])
    started = replay.run(shape, 0, earlier=runs).trials[:WARM_PREDICTED]
    assert guess in [trial.config for trial in started]
    assert started[0].config != nearest[shape]


def landscape_file(path, untuned_cell):
    sizes = (16, 32, 64, 65, 128, 256, 260, 512)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["ROWS", "status", "compile_s", *(f"ms@{rows}x64" for rows in sizes)])
        for tile in TILES:
            times = [untuned_cell(rows, tile) if rows in (65, 260) else true_ms(rows, tile) for rows in sizes]
            writer.writerow([tile, "ok", 0.5, *times])
    return str(path)


def test_replay_untuned_never_reads_the_named_columns(tmp_path, capsys):
    outputs = set()
    for cell in (true_ms, lambda *each: 1 / true_ms(*each), lambda *_: "", lambda *_: 0, lambda *_: "secret"):
        assert (
            main(["replay", landscape_file(tmp_path / "rows.csv", cell), "--untuned", "260X64, 65x64", "--json"]) == 0
        )
        outputs.add(capsys.readouterr().out)
    (output,) = outputs
    lines = list(map(json.loads, output.splitlines()))
    assert [(list(line), line["shape"]) for line in lines] == [
        (["shape", "best_config"], s) for s in ("260x64", "65x64")
    ]
    assert all(line["best_config"]["ROWS"] in TILES for line in lines)


def test_replay_untuned_scores_its_guesses_in_a_table(tmp_path, capsys):
    assert main(["replay", landscape_file(tmp_path / "rows.csv", true_ms), "--untuned", "260x64"]) == 0
    _, config, slowdown = next(line for line in capsys.readouterr().out.splitlines() if "260x64" in line).split()
    best = min(true_ms(260, tile) for tile in TILES)
    assert slowdown == f"{true_ms(260, int(config.removeprefix('ROWS='))) / best:.3f}"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("", "separated by commas"),
        ("65x64,,", "separated by commas"),
        ("66x64", "has no shape '66x64'"),
        (",".join(f"{rows}x64" for rows in (16, 32, 64, 65, 128, 256, 260, 512)), "leave at least one"),
    ],
)
def test_replay_untuned_refuses_bad_names(tmp_path, capsys, names, message):
    assert main(["replay", landscape_file(tmp_path / "rows.csv", true_ms), "--untuned", names, "--json"]) != 0
    assert message in capsys.readouterr().err
