"""Digests of code leave out comments and formatting, and nothing else. They name stored results, so some are pinned."""

import functools
import itertools
import runpy
import textwrap

import pytest

from smarttune.core.fingerprints import fingerprint, function_name
from smarttune.core.syntax import text_digest

FUNCTION = """\
def rule(size, mark="a # b", *rest, limit=64):
    total = 0
    for step in range(size):
        if step > limit:
            total += 1
        total *= 2
    return f"{total:>{size}} {mark!r}", [each for each in rest], '''one
    # two'''
"""
SAME = {
    "a comment": ("total = 0\n", 'total = 0  # it\'s "zero"\n'),
    "a comment at the margin": ("    total = 0\n", "# Count.\n    total = 0\n"),
    "a docstring": ("    total = 0\n", '    """What it does.\n\n    And how.\n    """\n    total = 0\n'),
    "blank lines": ("    for", "\n\n    for"),
    "spaces": ("step > limit", "step>limit"),
    "brackets": ("step > limit", "(step > (limit))"),
    "wrapping": ("range(size)", "range(\n        size,\n    )"),
    "a backslash": ("total *= 2", "total *= \\\n2"),
    "the depth of a block": ("            total += 1", "          total += 1"),
    "quotes": ('"a # b"', "'a # b'"),
    "a split string": ('"a # b"', '"a " u"# b"'),
    "a split f-string": ("}} {mark", '}}" " " f"{mark'),
    "a number's spelling": ("64", "0x4_0"),
}
EDITED = {
    "a number": ("64", "65"),
    "a number's type": ("64", "64.0"),
    "a number to text": ("64", "'64'"),
    "zero to False": ("total = 0", "total = False"),
    "an operator": ("step > limit", "step >= limit"),
    "a name": ("step > limit", "size > limit"),
    "text after a # in a string": ("a # b", "a # c"),
    "spaces in a string": ("a # b", "a  # b"),
    "a line of a string that looks like a comment": ("# two", "# three"),
    "the indentation of a string's line": ("    # two", "      # two"),
    "a statement moved into a block": ("        total *= 2", "            total *= 2"),
    "a statement moved out of a loop": ("        total *= 2", "    total *= 2"),
    "an f-string's text": ("}} {mark", "}}{mark"),
    "an f-string's conversion": ("!r", "!s"),
    "an f-string's format": (":>", ":<"),
    "a keyword-only parameter": ("*rest, limit=64", "limit=64, *rest"),
}


@pytest.fixture
def define(tmp_path):
    """Runs a text as a new file, and gives its `rule`."""
    paths = (tmp_path / f"rules_{number}.py" for number in itertools.count())

    def run(text):
        (path := next(paths)).write_text(text)
        return runpy.run_path(str(path), run_name="rules")["rule"]

    return run


def names(function):
    return function_name(function), function_name(function, with_values=True), fingerprint(function)


@pytest.mark.parametrize(("change", "counts"), [*((name, False) for name in SAME), *((name, True) for name in EDITED)])
def test_only_a_real_edit_changes_a_functions_digests(define, change, counts):
    old, new = (SAME | EDITED)[change]
    assert FUNCTION.count(old) == 1
    before, after = ((text_digest(text), *names(define(text))) for text in (FUNCTION, FUNCTION.replace(old, new)))
    assert [first != second for first, second in zip(before, after, strict=True)] == [counts] * 4


def test_a_function_may_move_into_a_block():
    text = "def rule(size):\n    return size\n"
    assert text_digest("# A comment.\n" + textwrap.indent(text, "\t")) == text_digest(text)


def test_a_lambda_counts_without_the_rest_of_its_line(define):
    texts = [
        "rule = lambda size: size + 1",
        "other, rule = lambda size: size + 2, lambda size: size+1  # Two in a line.",
        "rule, other = (lambda size: size + 1), (lambda size: size - 1)",
        "rule = dict(\n    a=1, b=lambda size: (\n        size + 1),\n    c=2)['b']",
        "def made():\n    return [lambda count: count + 1, lambda size: size + 1]\nrule = made()[1]",
    ]
    assert len({names(define(text)) for text in texts}) == 1
    swapped = define("rule, other = lambda size: size + 2, lambda size: size + 1")
    assert set(names(swapped)).isdisjoint(names(define(texts[1])))


def test_comments_in_helpers_and_classes_do_not_count(define):
    text = "class Tile:\n    def rows(self):\n        return 4\ndef half(n):\n    return n // 2\n"
    text += "def rule():\n    return half(Tile().rows())\n"
    commented = text.replace("):\n", "):  # A comment.\n\n").replace("Tile:", 'Tile:\n    "A tile."')
    assert names(define(commented)) == names(define(text))
    edits = (text, text.replace("return 4", "return 8"), text.replace("// 2", "// 3"))
    assert len({fingerprint(define(each)) for each in edits}) == 3


PINNED_SYNTAX = """\
@decorated(1, *more, **named)
def everything(a, /, b: "text" = -1.5e3, *c, d: int = None, **e) -> list[int]:
    global g
    import os.path as p
    from . import q
    x: int = a[1:2, ..., ::-1] @ b.c ** 2 if not a else {1: b"\\xff", **e}
    y, *z = {each async for each in c if each}, (w := 1j), lambda k=True: (yield k)
    while 0 < x <= 3 and y is not None:
        try:
            del x[0]
        except (KeyError, OSError) as error:
            raise ValueError(f"{x=} {y!a:{z}.2f} {{é}} \\N{BULLET}" "!", f"", f"{x:}") from error
        finally:
            assert x, "ü"
    with a as b, c:
        pass
    class Inner(Base, metaclass=Meta): ...
    match x:
        case [1, *_] | {"a": None} | Inner(b=2) if y:
            return
"""
PINNED_OBJECTS = """\
import dataclasses, enum, typing
class Mode(enum.Enum):
    FAST = 1
class Pair(typing.NamedTuple):
    rows: int
    mode: Mode = Mode.FAST
@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int = 4
    def area(self):
        return sum(self.rows for _ in range(LIMIT))
LIMIT = 3
def rule(size, pair=Pair(2)):
    return [Tile(each).area() for each in range(size)]
"""


def test_digests_are_the_same_in_every_python_and_every_release(define):
    """If this fails, users lose their stored results. Never change a value here."""
    found = {
        "syntax": text_digest(PINNED_SYNTAX),
        "function": names(define(FUNCTION)),
        "lambda": names(define("other, rule = lambda a: a - 1, lambda a: a + 1")),
        "partial": names(functools.partial(define(FUNCTION), 3, limit=2)),
        "objects": names(define(PINNED_OBJECTS)),
    }
    assert found == {
        "syntax": "b74fa2e56533bd16",
        "function": ("rule#e950e54e", "rule#f8b058e0", "7b013c6022209474"),
        "lambda": ("<lambda>#ddfe6ab8", "<lambda>#be49afb3", "208c288b19a4c27a"),
        "partial": ("rule#2d29b7d6", "rule#75417b9b", "ccdeffb8f3917132"),
        "objects": ("rule#85ba335f", "rule#ad1ac2ce", "b8230ebd3ce2e711"),
    }
