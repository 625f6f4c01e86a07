"""A table's rows: none is dropped in silence, a summary is no shape, and padding costs no memory."""

import json
import tracemalloc

import pandas as pd
import pytest

import smarttune
from smarttune import TuningError, TuningWarning
from smarttune.calls.landscape import read_landscape
from smarttune.core import files
from smarttune.sweeps.shapes import read_shapes

pytestmark = pytest.mark.filterwarnings("error", "ignore:the sweep passes over the column")

ROWS = [{"M": 512, "N": 64}, {"M": 1024, "N": 128}]
LABELLED = "layer,M,N\nup,512,64\ndown,1024,128\n"


def sizes(M, N): ...


def labelled(layer, M: int, N: int): ...


@pytest.fixture
def read(tmp_path):
    def run(text, function=sizes):
        (tmp_path / "shapes").write_text(text)
        return [{name: row[name] for name in "MN"} for row in read_shapes(tmp_path / "shapes", function)]

    return run


@pytest.mark.parametrize("cell", ["#REF!", "#N/A", "#DIV/0!", "#NAME?", "#BEZUG!", "#NV", "####", "Err:502"])
@pytest.mark.parametrize("line", ["{},64", "512,{}", "{0},{0}"])
def test_a_spreadsheets_error_is_refused(read, cell, line):
    with pytest.raises(TuningError, match=r"line 2: [MN] is .* a spreadsheet's error"):
        read(f"M,N\n{line.format(cell)}\n")


def test_errors_in_json_frames_text_columns_and_landscapes(read, tmp_path):
    with pytest.raises(TuningError, match="row 1: M is '#N/A'"):
        read('[{"M": "#N/A", "N": 1}]')
    with pytest.raises(TuningError, match="row 1: M is NaN"):
        read('[{"M": NaN, "N": 1}]')
    with pytest.raises(TuningError, match="line 4: layer is '#REF!'"):
        read(f"{LABELLED}#REF!,1,2", labelled)
    with pytest.raises(TuningError, match="row 2: there is no column for M"):
        read_shapes(pd.DataFrame({"M": [1, None], "N": [1, 2]}), sizes)
    (tmp_path / "landscape.csv").write_text("BLOCK,status,compile_s\n64,ok,1\n#REF!,ok,1\n")
    with pytest.raises(TuningError, match="line 3: BLOCK is '#REF!'"):
        read_landscape(tmp_path / "landscape.csv")


@pytest.mark.parametrize(
    "text",
    [
        "layer,M,N\n#1,512,64\n#2,1024,128\n",
        "layer,M,N\nup,512,64\n#REF!,1024,128\n",
        "```csv\nM,N\n512,64\n1024,128\n```\n",
        "#,M,N\n1,512,64\n2,1024,128\n",
        'M,N\n# a comment, with "a quote\n512,64\n#another\n#\n####\n# 8,8\n## ends here,,\n1024,128\n',
        'M,N\n"# saved by a spreadsheet, with 2 commas, 3",\n512,64\n#todo: more, later\n1024,128\n',
        'M,N,note\n512,64,"two\nlines, here"\n1024,128,total tokens of a batch\n',
    ],
)
def test_labels_are_rows_and_comments_are_not(read, text):
    assert read(text) == ROWS


@pytest.mark.parametrize(
    ("text", "line"),
    [
        ("M,N\n512,64\n#8,8\n1024,128\n", 3),
        ("M,N\n512,64\n#Ref,8\n1024,128\n", 3),
        (LABELLED.replace("\ndown", "\r\n\r\n#gate,8,8\ndown"), 4),
        ("8,8\nM,N\n512,64\n1024,128\n", 1),
    ],
)
def test_what_looks_like_a_row_is_left_out_only_with_a_warning(read, text, line):
    with pytest.warns(TuningWarning, match=f"line {line}: this looks like a row"):
        assert read(text) == ROWS


def test_an_open_quote_does_not_swallow_rows(read):
    with pytest.raises(TuningError, match="line 2: a quote is left open"):
        read('M,N,note\n512,64,"first\n1024,128,second\n')


@pytest.mark.parametrize("function", [sizes, labelled])
@pytest.mark.parametrize(
    "footer",
    [
        "Total,1536,192",
        "total,1536,",
        "TOTAL:,,",
        "Grand Total (2 layers),1536,64",
        "mlp Total,1536,192",
        "Sum,1536,192\nAverage,768,96\nMax,1024,128",
        "mean,768.0,96.0",
        "Summe,1536,192",
    ],
)
def test_a_summary_is_no_shape(read, function, footer):
    with pytest.warns(TuningWarning, match="sums up others"):
        assert read(LABELLED + footer, function) == ROWS


def test_summaries_in_every_format(read):
    frame = pd.DataFrame([*ROWS, {"M": 1536, "N": 192}], index=["up", "down", "Total"])
    records = frame.reset_index(names="layer").to_json(orient="records")
    subtotals = "layer,M,N\nup,512,64\nup,512,64\nsum,1024,128\ndown,1024,128\nsum,2048,256\n"
    in_first_column = "M,N\n512,64\n1024,128\nTotal,192\n"
    for text in (frame.to_csv(), frame.to_json(), frame.to_json(orient="index"), records, subtotals, in_first_column):
        with pytest.warns(TuningWarning, match="sums up others"):
            assert read(text) == ROWS
    with pytest.warns(TuningWarning, match="sums up others"):
        assert read_shapes(frame, sizes) == ROWS


@pytest.mark.parametrize("function", [sizes, labelled])
def test_a_reduction_is_a_shape(read, function):
    rows = ["sum,512,64", "min,512,64", "mean,512,64", "max,1024,128", "sum,2,2", "total_loss,3,3"]
    assert read("\n".join(["layer,M,N", *rows]), function)[-3:] == [ROWS[1], {"M": 2, "N": 2}, {"M": 3, "N": 3}]


PADDING = 5_000_000


@pytest.mark.parametrize(
    ("start", "padding", "end", "error"),
    [
        ("M,N\n1,2", ",", "\n", None),
        ("M,N", ",", "\n1,2", None),
        ("M,N\n", "\n", "1,2", None),
        ("M,N\n1,2\n", ",\r\n", "", None),
        ("M,N\n1,2", ",", "3", "has over 131,072 characters"),
        ("M,N\n1,2", ',"\n"', "", "has over 131,072 characters"),
        ('{"M": 1, "N": 2}', "\n", '{"M": 1, "N": 2}', None),
        ("[", "[],", "[1, 2]]", "limit of 2,000,000 values"),
    ],
)
def test_padding_takes_no_more_memory_than_its_text(tmp_path, monkeypatch, start, padding, end, error):
    monkeypatch.setattr(files, "MAX_BYTES", PADDING + 100)  # Reading reserves that much.
    (path := tmp_path / "shapes").write_text(start + padding * (PADDING // len(padding)) + end)
    tracemalloc.start()
    try:
        if error:
            with pytest.raises(TuningError, match=error):
                read_shapes(path, sizes)
        else:
            assert read_shapes(path, sizes) == [{"M": 1, "N": 2}]
        assert tracemalloc.get_traced_memory()[1] < 4 * PADDING
    finally:
        tracemalloc.stop()


def test_a_padded_export_is_refused(tmp_path):
    (tmp_path / "winners.json").write_text(json.dumps({"format": 1, "winners": [[]] * 1_500_000}))
    with pytest.raises(TuningError, match="limit of 4,000,000 values"):
        smarttune.load_winners(tmp_path / "winners.json")
