import itertools
import json

import numpy as np
import pandas as pd
import pytest

from smarttune import TuningError, TuningWarning
from smarttune.sweeps import shapes
from smarttune.sweeps.shapes import read_shapes

CSV = "M,head_dim,dtype,causal\n1,64,float16,true\n4096,128,bfloat16,false\n"
ROWS = [
    {"M": 1, "head_dim": 64, "dtype": "float16", "causal": True},
    {"M": 4096, "head_dim": 128, "dtype": "bfloat16", "causal": False},
]


def launch(M, head_dim, dtype="float16", causal=False, device="cuda"): ...


def read(tmp_path, text, function=launch, name="shapes.csv", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_shapes(tmp_path / name, function)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CSV.replace("\n", "\r\n"), "utf-8-sig"),
        (CSV.replace("\n", "\r"), "utf-8"),
        ("sep=;\n" + CSV.replace(",", ";").replace("4096", "4096,0"), "cp1252"),
        (CSV.replace(",", "\t"), "utf-16"),
        (CSV.replace(",", " , ").replace("M ", "m ").replace("head_dim", "Head Dim").replace("true", "TRUE"), "utf-8"),
        ("Größen für M, Mai\nM\n\n" + CSV.replace("\n", "\n,,,\n\n"), "cp1252"),
        ("# from the logs\n" + CSV + CSV, "utf-8"),
        (CSV.replace("4096", "4 096").replace("true", "yes").replace("\n", ",\n"), "utf-8"),
        ("".join(f"{index},{line}\n" for index, line in zip(["", 0, 1], CSV.splitlines(), strict=True)), "utf-8"),
        (json.dumps(ROWS, indent=2).replace("\n", "\r\n"), "utf-8-sig"),
        (json.dumps({"title": "May", "shapes": ROWS}), "utf-16"),
        ("\n".join(map(json.dumps, ROWS)) + "\n\n", "utf-8"),
        (json.dumps({name.upper(): [row[name] for row in ROWS] for name in ROWS[0]}), "utf-8"),
        (json.dumps([list(ROWS[0]), *(list(row.values()) for row in ROWS)]), "utf-8"),
        (json.dumps([{name: f" {value}" for name, value in row.items()} for row in [*ROWS, {}]]), "utf-8"),
        (json.dumps(ROWS).replace("4096", "4096.0"), "utf-8"),
        (pd.DataFrame(ROWS).to_json(), "utf-8"),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, text, encoding):
    assert repr(read(tmp_path, text, encoding=encoding)) == repr(ROWS)


def test_tables_from_python():
    for table in (ROWS, iter(ROWS), pd.DataFrame(ROWS), [tuple(row.values()) for row in ROWS]):
        assert repr(read_shapes(table, launch)) == repr(ROWS)
    assert repr(read_shapes(np.array([[1, 2]]), launch)) == repr([{"M": 1, "head_dim": 2}])
    assert read_shapes(range(1, 3), lambda n: None) == [{"n": 1}, {"n": 2}]


def test_annotations_settle_what_a_cell_means(tmp_path):
    def typed(count: int, scale: float, name: str, rate=0.5): ...

    rows = read(tmp_path, "count;scale;name;rate\n4.096;1.125;007;\n4,096;1,125;7;2\n", typed)
    assert repr(rows) == repr(
        [{"count": 4096, "scale": 1.125, "name": "007"}, {"count": 4096, "scale": 1.125, "name": "7", "rate": 2.0}]
    )


def test_case_counts_where_two_parameters_differ_by_it_and_further_columns_are_named(tmp_path):
    assert read(tmp_path, "k,K\n1,2\n", lambda K, k: None) == [{"k": 1, "K": 2}]
    assert read(tmp_path, "Sizes\nM;Head Dim\n1;2\n", lambda **row: None) == [{"M": 1, "Head_Dim": 2}]
    with pytest.warns(TuningWarning, match="passes over the column 'requests'"):
        assert read(tmp_path, "M,head_dim,requests\n1,2,many\n") == [{"M": 1, "head_dim": 2}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("4096", "4.096"), "line 3: M is '4.096', which may have a decimal or a thousands separator"),
        (CSV.replace(",", ";").replace("4096", "4,096"), "line 3: M is '4,096', which may have"),
        (CSV.replace("4096", "4,096"), "line 3: it has 5 cells"),
        (CSV.replace("4096", "4k"), "line 3: M is '4k', where other rows have numbers"),
        (CSV.replace("4096", "4096 rows"), "line 3: M is '4096 rows': write the number alone"),
        (CSV.replace("4096", ""), "line 3: it has no value for M"),
        (CSV.replace("false", "maybe"), "line 3: causal must be true or false"),
        (CSV.replace("dtype", "dtyp"), "line 1: 'dtyp' is no parameter of launch.*did you mean 'dtype'"),
        (CSV.replace("dtype", "m"), "line 1: two columns are named M"),
        (CSV.replace("dtype", ""), "line 2: 'float16' is in a column that has no name"),
        ("\nM\n1\n", "line 2: there is no column for head_dim"),
        ("1,64\n", "has no header"),
        ("", "has no header"),
        ("M,head_dim\n", "has no rows"),
        ('[\n{"M": 1,}]', "line 2: this is no valid JSON"),
        ('[{"M": 1, "M": 2}]', "a name twice"),
        ('[{"M": 1, "head_dim": 2}, {"M": 1}]', "row 2: there is no column for head_dim"),
        ('{"M": [1, 2], "head_dim": [1]}', "columns of one length"),
        ("PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_told_with_its_place(tmp_path, text, message):
    with pytest.raises(TuningError, match=message):
        read(tmp_path, text)


def test_the_size_limit():
    assert len(read_shapes(range(shapes.MAX_SHAPES), lambda n: None)) == 10_000
    with pytest.raises(TuningError, match="10,001 shapes, and the limit is 10,000"):
        read_shapes(range(shapes.MAX_SHAPES + 1), lambda n: None)


@pytest.mark.parametrize(
    ("name", "start", "line", "end"),
    [
        ("shapes.csv", "M,N\n", "{},8\n", "no,number,here"),
        ("shapes.jsonl", "", '{{"M": {}, "N": 8}}\n', "no JSON"),
        ("shapes.json", '{"shapes": [', '{{"M": {}, "N": 8}}, ', "no JSON"),
        ("shapes.json", "[", "[{}, 8],\n", "no JSON"),
        ("shapes.json", "{", '"row {0}": {{"M": {0}, "N": 8}}, ', "no JSON"),
        ("shapes.json", '{"M": [', "{}, ", '0], "N": [' + "8, " * 20_000 + "no JSON"),
        ("shapes.json", '{"M": {', '"{0}": {0}, ', '"": 0}, "N": {' + '"0": 8, ' * 20_000 + "no JSON"),
    ],
    ids=["csv", "lines", "wrapped", "lists", "rows by name", "columns", "pandas columns"],
)
def test_an_oversized_table_is_refused_without_being_read_to_its_end(tmp_path, name, start, line, end):
    (tmp_path / name).write_text(start + "".join(map(line.format, range(40_000))) + end)
    with pytest.raises(TuningError, match="the limit is 10,000"):
        read_shapes(tmp_path / name, lambda M, N: None)


@pytest.mark.parametrize("orient", ["records", "index", "columns", "values"])
def test_a_long_json_file_at_the_limit_is_read_whole(tmp_path, orient):
    rows = [{"M": size, "N": [size, 8]} for size in range(shapes.MAX_SHAPES)]
    pd.DataFrame(rows).to_json(tmp_path / "shapes.json", orient=orient, indent=4)
    found = read_shapes(tmp_path / "shapes.json", lambda M, N: None)
    assert [{"M": row["M"], "N": list(row["N"])} for row in found] == rows


def test_endless_shapes_are_refused_and_repeated_ones_are_not(tmp_path):
    with pytest.raises(TuningError, match="the limit is 10,000"):
        read_shapes(({"M": size} for size in itertools.count()), lambda M: None)
    (tmp_path / "shapes.csv").write_text("M\n" + "1\n2\n" * 20_000)
    assert read_shapes(tmp_path / "shapes.csv", lambda M: None) == [{"M": 1}, {"M": 2}]


@pytest.mark.parametrize(("text", "value"), [('M,window\n1,"3,3"', "3,3"), ("M;window\n1;3,3", 3.3)])
def test_a_comma_is_a_decimal_point_only_where_it_separates_no_cells(tmp_path, text, value):
    (tmp_path / "shapes.csv").write_text(text)
    assert read_shapes(tmp_path / "shapes.csv", lambda M, window: None) == [{"M": 1, "window": value}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    (tmp_path / "shapes.csv").write_bytes("M,name\r\n1,größe €\r\n".encode(encoding))
    assert read_shapes(tmp_path / "shapes.csv", lambda M, name: None) == [{"M": 1, "name": "größe €"}]
