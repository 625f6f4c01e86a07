import json
import re

import pytest

from experiments.landscapes import FOLDER
from experiments.moe import CONFIGS
from smarttune.calls.landscape import read_landscape
from smarttune.cli import main
from smarttune.core.config import config_key
from smarttune.core.errors import InputError
from smarttune.core.settings import Settings
from tests.made_up import ExactReplay

SOFTMAX = str(FOLDER / "softmax.csv")
SMALL = """\
BLOCK,num_warps,status,compile_s,before_llir_s,shared_bytes,ms@8,quick_ms@8
16,4,ok,0.5,0.1,0,2.5,2.0
32,4,out_of_resources,9.5,0.25,300000,,
64,4,ok,0.25,0.1,0,10.5,10.0
"""


def saved(tmp_path, text, encoding="utf-8"):
    path = tmp_path / "small.csv"
    path.write_bytes(text.encode(encoding))
    return path


def test_json_has_a_line_for_each_shape_and_seed_and_pays_for_every_row(capsys):
    assert main(["replay", SOFTMAX, "--seeds", "2", "--workers", "6", "--json"]) == 0
    runs, found = list(map(json.loads, capsys.readouterr().out.splitlines())), read_landscape(SOFTMAX)
    assert [(run["seed"], run["shape"]) for run in runs] == [(seed, shape) for seed in (0, 1) for shape in found.shapes]
    for run in runs:
        assert list(run) == ["shape", "seed", "seconds", "best_config", "trials"]
        assert run["best_config"] in [trial["config"] for trial in run["trials"] if trial["status"] == "ok"]
        for trial in run["trials"]:
            assert list(trial) == ["config", "status", "start_s", "end_s", "predicted_compile_s"]
            assert sum(other["start_s"] <= trial["start_s"] < other["end_s"] for other in run["trials"]) <= 6
            recorded = found.rows[json.dumps(trial["config"], sort_keys=True)].compile_s
            assert trial["status"] != "ok" or trial["start_s"] + recorded <= trial["end_s"] <= run["seconds"]


def test_effort(capsys):
    def trials(effort):
        assert main(["replay", SOFTMAX, "--shape", "4096x4096", "--effort", effort, "--json"]) == 0
        return len(json.loads(capsys.readouterr().out)["trials"])

    assert trials("thorough") > 1.3 * trials("default")


def test_the_table_of_one_warm_shape(capsys):
    assert main(["replay", SOFTMAX, "--shape", "4096X4096", "--warm"]) == 0
    assert re.findall(r"^ +(\d+x\d+) +1 ", capsys.readouterr().out, re.MULTILINE) == ["4096x4096"]


def test_the_clock(tmp_path):
    run = ExactReplay(read_landscape(saved(tmp_path, SMALL)), Settings(1, overlap=False)).run("8", 0)
    compiling, timing, finals = 0.5 + (0.25 + 0.02) + 0.25, 0.033 + 0.058, 0.0705 + 0.133
    assert run.seconds == pytest.approx(compiling + timing + finals)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv"], "cannot read missing.csv"),
        ([SOFTMAX, "--shape", "7"], "has no shape '7'; it has 16x16"),
        ([SOFTMAX, "--seeds", "0"], "--seeds must be at least 1"),
        ([SOFTMAX, "--workers", "0"], "workers must be"),
        ([str(FOLDER.parent / "data" / "gelu.csv")], "has no run times"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert main(["replay", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (SMALL.replace("\n", "\r\n"), "utf-8-sig"),
        (SMALL.replace(",", "\t"), "utf-16"),
        (SMALL.replace(",", ";").replace(".", ","), "cp1252"),
        (SMALL.replace(",", " , ").upper(), "utf-8"),
        ("Größe, gemessen\n\n" + SMALL.replace("\n", "\n,,,\n"), "cp1252"),
    ],
)
def test_a_landscape_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    assert read_landscape(saved(tmp_path, text, encoding)) == read_landscape(saved(tmp_path, SMALL))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("status,compile_s", "compile_s,status", "'compile_s' comes before 'status', where only parameters belong"),
        ("BLOCK,", "ms@77,", "'ms@77' comes before 'status'"),
        ("16,4,ok", "16,4,fine", "line 2: status must be one of"),
        ("0.25,0.1", "soon,0.1", "line 4: compile_s must be a number"),
        ("64,4", "16,4", "line 4: an earlier line has the same config"),
        ("10.5,10.0", "10,5,10,0", "line 4: it has 10 cells"),
        ("300000", '"300,000"', "line 3: '300,000' may have a decimal comma"),
        ("2.5,2.0", ",", "line 2: a config whose status is ok needs times"),
        ("16,4", "16 KB,4", "line 2: BLOCK is '16 KB': write the number alone"),
        ("64,4", "1.024,4", "line 4: BLOCK is '1.024': write it without a thousands separator"),
        ("status", "state", "is no landscape"),
    ],
)
def test_a_fault_in_a_landscape_is_told_with_its_line(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        read_landscape(saved(tmp_path, SMALL.replace(old, new)))


def test_the_recording_of_the_moe_layer_has_its_whole_space():
    found = read_landscape(FOLDER.parent / "held_out" / "moe.csv")
    assert found.rows.keys() == set(map(config_key, CONFIGS)) and found.shapes == ("16", "256", "2048")
