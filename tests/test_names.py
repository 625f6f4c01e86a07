"""Users' names and values, as they are shown and as they are told apart."""

import enum
import os
import typing

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.cli import main
from smarttune.core.fingerprints import fingerprint
from smarttune.report.summary import line_to_paste


class Mode(enum.Flag):
    A = 1
    B = 2


class Pair(typing.NamedTuple):
    rows: int
    kind: Mode = Mode.A


@pytest.mark.parametrize("value", [Mode.B, Mode.A | Mode.B, Pair(2), tl.exp, (tl.float16, "fp16")])
def test_the_line_to_paste_is_python(value):
    assert eval(line_to_paste({"V": value}), {"triton": triton, **globals()}).kwargs == {"V": value}


def test_braces_markup_and_escape_codes_stay_text(monkeypatch, capsys):
    name, (reader, terminal) = "{sm90}[bold]\x1b[2J", os.openpty()
    offered = smarttune.Implementation(name, lambda config: 1, lambda _: lambda out: out.fill_(1), space={"A": [name]})
    with monkeypatch.context() as patch, os.fdopen(terminal, "w") as screen:
        patch.setenv("TERM", "xterm")
        patch.setattr("sys.stderr", screen)
        smarttune.choose([offered], {"out": torch.zeros(8)})
        shown = ""
        while "in all" not in shown:
            shown += os.read(reader, 1 << 16).decode(errors="replace")
    os.close(reader)
    main(["show"])
    for text in (shown, capsys.readouterr().out):
        assert "{sm90}[bold]\\x1b[2J" in text
        assert "\x1b[2J" not in text


def test_a_fingerprint_follows_defaults_globals_and_fields():
    def made(default, limit, field):
        scope = {"LIMIT": limit, "__name__": "kernels"}
        exec(f"class Tile:\n    rows = {field}\ndef rule(config, least={default}): return LIMIT, Tile", scope)
        return fingerprint(scope["rule"])

    assert made(1, 1, 1) == made(1, 1, 1)
    assert len({made(1, 1, 1), made(2, 1, 1), made(1, 2, 1), made(1, 1, 2)}) == 4
