"""`smarttune export --format table`, and `--where`."""

import itertools
import json
import shlex

import pytest
import torch

from smarttune.cli import main
from smarttune.core.keys import StoreKey
from smarttune.store.exports import read_export
from smarttune.store.store import Store
from smarttune.store.winner import Winner
from tests.kernel.parts import autotuned, block_of_n, doubles, tune_double, vectors

CLOCK = itertools.count(1)
FIELDS = {"kernel": "moe", "source": "a" * 16, "device": "NVIDIA H100", "compiler": "triton 3.6.0", "timer": "device"}
DEBUG = {"variables": "TRITON_DEBUG=1"}
BY_M = "--format table --by M"


def publish(key, block, *, space="list", search="", conditions=None, **fields):
    """Store a winner that is newer than all before it."""
    fields, config = FIELDS | fields, block if isinstance(block, dict) else {"BLOCK": block}
    found = {"config": config, "ms": 1.0, "space": space, "search": search, "conditions": conditions or {}}
    winner = Winner(**fields, key=key, **found, timings={json.dumps(config): 1.0}, published=float(next(CLOCK)))
    Store().winners_of(StoreKey(**fields, key=key, conditions=conditions or {})).publish(winner, replace=False)


def publish_tensors(*entries):
    """For each M and entry of `x`, a winner whose block is its place in the list."""
    for block, (m, x) in enumerate(entries):
        publish({"x": x, "M": m, "scale": "float"}, block)


@pytest.fixture
def table(capsys):
    """Gives each size's block, and what went to standard error."""

    def run(options=BY_M):
        code = main(["export", *shlex.split(options)])
        out, err = capsys.readouterr()
        assert code == 0, err
        return {int(size): config["BLOCK"] for size, config in json.loads(out).items()}, err

    return run


@pytest.fixture
def error(capsys, tmp_path):
    """Gives the message, and checks that an existing file is left alone."""

    def run(options=BY_M):
        path = tmp_path / "old.json"
        path.write_text("old")
        assert main(["export", str(path), *shlex.split(options)]) == 2
        out, err = capsys.readouterr()
        assert (out, path.read_text()) == ("", "old")
        return err.removeprefix("smarttune: ").rstrip("\n")

    return run


@pytest.fixture
def pasted(error, table):
    """Gives the options that the error suggests, and the table that they lead to."""

    def run(options=BY_M):
        suggested = error(options).split("To select one, add: ")[1]
        return suggested, table(f"{options} {suggested}")[0]

    return run


def test_the_file_has_only_rising_sizes_and_the_stored_configs(tmp_path, capsys):
    configs = {m: {"num_warps": 4, "BLOCK": m, "maxnreg": None, "EVEN": True, "KIND": "a"} for m in (128, 2, 16, 1)}
    for m, config in configs.items():
        publish({"M": m, "x.dtype": "bfloat16"}, config)
    path = tmp_path / "table.json"
    assert main(["export", str(path), *BY_M.split()]) == 0
    assert capsys.readouterr() == ("", f"4 winners written to {path}\n")
    assert path.read_text() == json.dumps({str(m): configs[m] for m in (1, 2, 16, 128)}, indent=2) + "\n"
    assert main(["export", "-", *BY_M.split()]) == 0
    assert capsys.readouterr() == (path.read_text(), "")


def test_where_selects_for_json_too(tmp_path):
    for m, n in itertools.product((1, 2), (76, 768)):
        publish({"M": m, "N": n}, m)
    path = tmp_path / "winners.json"
    assert main(["export", str(path), "--where", "N=76"]) == 0
    assert [winner.key for winner in read_export(path)] == [{"M": 1, "N": 76}, {"M": 2, "N": 76}]
    assert main(["export", str(path), "--format", "json", "--where", "N=76*", "--where", "M=2"]) == 0
    assert [winner.key for winner in read_export(path)] == [{"M": 2, "N": 76}, {"M": 2, "N": 768}]


def test_one_paste_settles_all_that_varies(error, pasted):
    publish({"K": 1}, 0, kernel="add")
    for m, n, dtype in itertools.product((1, 2), (1024, 768), ("float16", "bfloat16")):
        publish({"M": m, "N": n, "x.dtype": dtype}, m * n + len(dtype))
    assert error().splitlines() == [
        "these winners make more than one table by M:",
        "  the kernel varies: add, moe",
        "  with --kernel moe, N varies: 768, 1024",
        "  with --kernel moe --where N=768, x.dtype varies: bfloat16, float16",
        "To select one, add: --kernel moe --where N=768 --where x.dtype=bfloat16",
    ]
    assert pasted(f"{BY_M} --kernel '*'")[1] == {1: 776, 2: 1544}


@pytest.mark.parametrize(
    ("field", "first", "second", "option"),
    [
        ("kernel", "a[0] or b", "b", "--kernel 'a[[]0] or b'"),
        ("kernel", "-a\x1b", "b", "--kernel='-a*'"),
        ("device", "NVIDIA H100", "NVIDIA H100 PCIe", "--where 'device=NVIDIA H100'"),
        ("device", "Triton's", "the CPU", """--where 'device=Triton'"'"'s'"""),
        ("compiler", "triton 3.6.0 A=1", "triton 3.7.0", "--where 'compiler=triton 3.6.0 A=1'"),
        ("timer", "caller", "device", "--where timer=caller"),
    ],
)
def test_a_field_that_varies(field, first, second, option, pasted):
    publish({"M": 1, "device": "cuda"}, 1, **{field: first})
    publish({"M": 2, "device": "cuda"}, 2, **{field: second})
    assert pasted() == (option, {1: 1})


@pytest.mark.parametrize(
    ("first", "second", "option"),
    [
        ({"stride": 16}, {"stride": 32}, "--where stride=16"),
        ({"EVEN": False}, {"EVEN": True}, "--where EVEN=False"),
        ({"device": "cpu"}, {"device": "cuda"}, "--where device=cpu"),
        ({"source": "b"}, {"source": "bc"}, "--where source=b"),
        ({"mode": ""}, {"mode": "a"}, "--where mode="),
        ({"mode": "ab"}, {"mode": "a*"}, "--where mode=ab"),
        ({"bias.dtype": "int8"}, {}, "--where bias.dtype=int8"),
        ({"x.dtype": "int8"}, {"x": "int8[2]"}, "--where x.dtype=int8"),
    ],
)
def test_a_scalar_may_not_vary_even_in_step(first, second, option, pasted):
    publish({"M": 1} | first, 1)
    publish({"M": 2} | second, 2)
    assert pasted() == (option, {1: 1})


def test_none_selects_the_keys_without_an_entry(pasted):
    publish({"M": 1, "bias.dtype": "int8"}, 0)
    publish({"M": 1}, 1)
    publish({"M": 2}, 2)
    assert pasted() == ("--where bias.dtype=None", {1: 1, 2: 2})


def test_winners_without_the_size_are_not_dropped_silently(pasted):
    publish({"N": 8}, 0)
    publish({"M": 1, "N": 8}, 1)
    assert pasted() == ("--where 'M=*'", {1: 1})


@pytest.mark.parametrize(
    "view",
    [
        lambda m: torch.empty(m, 32),
        lambda m: torch.empty(16, 32),
        lambda m: torch.empty(2 * m, m, m),
        lambda m: torch.empty(m, 64)[:, :32],
        lambda m: torch.empty(32, m).T,
        lambda m: torch.empty(8, 16)[:, :m],
        lambda m: torch.empty(m, 4, 8).transpose(0, 1),
        lambda m: torch.empty(1, 8).expand(m, 8),
    ],
)
def test_a_tensor_may_follow_the_size(view, table):
    def text(x):
        return f"float32{list(x.shape)}" + ("" if x.is_contiguous() else f" strides {list(x.stride())}")

    publish_tensors(*((m, text(view(m))) for m in (0, 1, 2, 16)))
    assert table() == ({0: 0, 1: 1, 2: 2, 16: 3}, "")


@pytest.mark.parametrize(
    ("at_16", "at_32"),
    [
        ("float16[16, 8]", "float32[32, 8]"),
        ("int8[17]", "int8[33]"),
        ("int8[16, 8]", "int8[32, 8, 1]"),
        ("int8[16, 8]", "int8[32, 8] strides [16, 1]"),
        ("int8[16, 8] strides [1, 16]", "int8[32, 8] strides [1, 64]"),
        ("int8[16, 8]", "int8[32, 8] unaligned"),
        (None, "int8[32, 8]"),
        ("(16, 8)", "(32, 9)"),
    ],
)
def test_a_tensor_may_not_vary_otherwise(at_16, at_32, pasted):
    publish_tensors((16, at_16), (32, at_32))
    assert pasted() == (f"--where {shlex.quote(f'x={at_32}')}", {32: 1})


@pytest.mark.parametrize(
    ("ours", "other", "pattern"),
    [
        ("bfloat16[{}, 2048]", "bfloat16[{}, 4096]", "bfloat16[*, 2048]"),
        ("bfloat16[{}, 2048]", "float16[{}, 2048]", "bfloat16[*, 2048]"),
        ("int8[{}, 8]", "int8[{}, 8] strides [16, 1]", "int8[*, 8]"),
        ("({}, 2048)", "({}, 4096)", "(*, 2048)"),
        ("descriptor[{0}, 8] of int8[{0}, 8]", "descriptor[{0}, 9] of int8[{0}, 9]", "descriptor[*, 8] of int8[*, 8]"),
    ],
)
@pytest.mark.parametrize("by", ["M", "x"])
def test_a_pattern_selects_a_tensor_at_every_size(ours, other, pattern, by, pasted):
    for block, (m, x) in enumerate([(1, ours), (8, ours), (2048, ours), (8, other), (4096, other)]):
        publish({"x": x.format(m)} | ({"M": m} if by == "M" else {}), block)
    assert pasted(f"--format table --by {by}") == (f"--where 'x={pattern}'", {1: 0, 8: 1, 2048: 2})


def test_a_pattern_keeps_the_size_at_which_a_view_is_contiguous(error, pasted):
    for k in (8, 9):
        publish_tensors((1, f"int8[1, {k}]"), *((m, f"int8[{m}, {k}] strides [1, {m}]") for m in (2, 4)))
    assert "  x varies: int8[*, 8]*; int8[*, 9]*\n" in error()
    assert pasted() == ("--where 'x=int8[*, 8]*'", {1: 0, 2: 1, 4: 2})


def test_a_scalar_is_suggested_ahead_of_the_tensor_that_follows_it(pasted):
    for m, top in itertools.product((1, 2), (2, 4)):
        publish({"M": m, "ids": f"int32[{m * top}]", "top": top}, m * top)
    assert pasted() == ("--where top=2", {1: 2, 2: 4})


@pytest.mark.parametrize("x", ["bfloat16[{}, 2048]", "({}, 2048)", "({})"])
def test_by_a_tensor_means_its_first_dimension(x, table):
    for m in (16, 1, 4):
        publish({"x": x.format(m), "w": "bfloat16[8, 16]"}, 2 * m)
    assert table("--format table --by x") == ({1: 2, 4: 8, 16: 32}, "")


def test_by_a_tensor_points_to_a_scalar_that_follows_it(error):
    publish_tensors((1, "int8[1]"), (2, "int8[2]"))
    assert error("--format table --by x").splitlines()[1] == "  M varies: 1, 2 (--by M makes one table of these)"


def test_the_latest_winner_of_a_size_counts(table):
    publish({"M": 1}, 1, space="z")
    publish({"M": 1}, 2, space="a")
    publish({"M": 2}, 3, search="a")
    publish({"M": 2}, 4, search="z", conditions={"heuristics": "new"})
    assert table() == ({1: 2, 2: 4}, "")


def test_winners_found_under_variables_do_not_displace_others(table):
    publish({"M": 1}, 1)
    publish({"M": 1}, 2, conditions=DEBUG)
    publish({"M": 2}, 3, conditions=DEBUG)
    option = "--where 'compiler=triton 3.6.0 TRITON_DEBUG=1'"
    assert table() == (
        {1: 1, 2: 3},
        "smarttune: the table has 1 winner found under TRITON_DEBUG=1, for M = 2\n"
        f"smarttune: left out 1 winner found under TRITON_DEBUG=1. To pick only such winners, add {option}\n",
    )
    assert table(f"{BY_M} {option}")[0] == {1: 2, 2: 3}


def test_only_the_latest_source_is_taken(table):
    publish({"M": 1, "N": 1}, 1, source="f" * 16)
    publish({"M": 2, "N": 1}, 2, source="f" * 16)
    publish({"M": 1}, 3)
    note = "left out 2 winners of sources that were tuned before aaaaaaaa. To pick another source, add"
    assert table() == ({1: 3}, f"smarttune: {note} --where source=ffffffff\n")
    note = "smarttune: the table is of source ffffffff, but aaaaaaaa was tuned more recently\n"
    assert table(f"{BY_M} --where source=ffffffff") == table(f"{BY_M} --where N=1") == ({1: 1, 2: 2}, note)


def test_selecting_a_key_does_not_change_the_source(pasted):
    publish({"M": 1, "N": 1}, 1)
    publish({"M": 1, "N": 1}, 2, source="f" * 16)
    publish({"M": 1, "N": 2}, 3)
    assert pasted() == ("--where N=1", {1: 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--format table", "--format table needs --by, the argument whose values are the table's keys, as in --by M"),
        ("--by M", "--by names the keys of a table: add --format table"),
        ("--where N", "--where takes NAME=VALUE, as in --where N=768; got 'N'"),
        (f"{BY_M} --where =1", "--where takes NAME=VALUE, as in --where N=768; got '=1'"),
        (f"{BY_M} --where M=3", "no winner matches --where M=3. The values of M are 1, 2"),
        ("--where M=1 --where p=1", "no winner matches --where M=1 and p=1. The values of p are 0.5"),
        ("--where 'M=[12]'", "no winner matches --where M=[12]. The values of M are 1, 2"),
        ("--where source=b", "no winner matches --where source=b. The values of source are aaaaaaaa"),
        (
            "--where K=None",
            "no winner matches --where K=None: none has 'K'. "
            "The names are EVEN, M, p, s, x, device, compiler, timer, source",
        ),
        ("--format table --by K", "no winner has 'K'. --by can be M, p, x"),
        ("--format table --by p", "--by p needs whole numbers, but p is 0.5. --by can be M, x"),
        ("--format table --by EVEN", "--by EVEN needs whole numbers, but EVEN is True. --by can be M, p, x"),
        ("--format table --by s", "--by s needs whole numbers, but s is 'int8[]'. --by can be M, p, x"),
    ],
)
def test_bad_options(options, message, error):
    for m, p in ((1, 0.5), (2, 1)):
        publish({"M": m, "p": p, "EVEN": True, "x": f"int8[{m}]", "s": "int8[]"}, m)
    assert error(options) == message


def test_an_empty_store(error, empty_store):
    assert error() == f"no winners are stored in {empty_store}"


@pytest.mark.skipif(torch.cuda.is_available(), reason="launches in the interpreter")
def test_the_winners_of_the_decorator_and_of_optimize(table, pasted, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")
    tuner = autotuned(key=["x", "n"], policy=block_of_n)
    for n in (1024, 256):
        doubles(tuner, "cpu", n)
    assert table("--format table --by n") == ({256: 64, 1024: 256}, "")
    for n, block in ((32, 64), (64, 128), (512, 256)):
        tune_double(vectors("cpu", n), space={"BLOCK": [block]})
    assert pasted("--format table --by n") == ("--where out.dtype=None", {32: 64, 64: 128, 512: 256})
