"""Digests of Python code that leave out comments, docstrings and formatting, and are the same in every Python.

They name stored results, so they must never change. `ast.dump` and `ast.unparse` differ between releases of Python.
"""

import ast
import contextlib
import dis
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from smarttune.core.config import stable_digest

MUTATING_METHODS = {"append", "extend", "add", "update", "setdefault", "insert", "pop", "put", "clear"}
# These say how something was spelled, or follow from its place in the tree.
_IGNORED_FIELDS = {"ctx", "kind", "type_comment", "type_ignores"}
_NAMING_OPCODES = {*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree}
# These count by their own argument. Python 3.14 keeps small integers there, and not among the constants.
_OPERATORS = ("BINARY_", "UNARY_", "COMPARE_OP", "IS_OP", "CONTAINS_OP", "LOAD_SMALL_INT")


class NamedCode:
    """A function or a kernel whose digest has been taken. The store asks it for the digest that counts comments too."""

    def __init__(self, code: object, digest: str, digest_of: Callable[..., str]) -> None:
        self.code = weakref.ref(code)
        self._digest = digest
        self._digest_of = digest_of
        self._as_written: str | None = None

    def digest_as_written(self) -> str | None:
        """None if the code is gone, or has changed since its digest was taken."""
        code = self.code()
        if self._as_written is None and code is not None and self._digest_of(code) == self._digest:
            self._as_written = self._digest_of(code, as_written=True)
        return self._as_written


NAMED_CODE: dict[str, NamedCode] = {}


def note_code(code: object, digest: str, digest_of: Callable[..., str]) -> str:
    """Add the code to `NAMED_CODE`, and return its digest. `digest_of` takes the code, and maybe `as_written=True`."""
    if digest not in NAMED_CODE or NAMED_CODE[digest].code() is not code:
        with contextlib.suppress(TypeError):  # It has no weak references, and so is no function with a text.
            NAMED_CODE[digest] = NamedCode(code, digest, digest_of)
    return digest


def tree_digest(node: ast.AST) -> str:
    return stable_digest(_outline(node))


@functools.lru_cache(maxsize=4096)
def text_digest(source: str) -> str:
    """The digest of some statements, which may be indented. Raises `SyntaxError`."""
    return stable_digest(_outline(parse(source)))


def parse(source: str) -> list[ast.stmt]:
    """Statements that may be indented, as a method's source is."""
    first = next((line for line in source.splitlines() if line.strip() and not line.lstrip().startswith("#")), "")
    if not first[:1].isspace():
        return ast.parse(source).body
    (block,) = ast.parse(f"if True:\n{source}").body
    assert isinstance(block, ast.If)
    return block.body


def code_digests(code: types.CodeType) -> list[str]:
    """The digest of a function's source, or none if it has no source.

    A lambda has several if it cannot be told from others that begin in its line.
    """
    try:
        if code.co_name != "<lambda>":
            return [text_digest(inspect.getsource(code))]
        return list(_lambda_digests("".join(inspect.findsource(code)[0]), code, code.co_firstlineno))
    except Exception:  # It has no file, or that has changed since it was imported.
        return []


@functools.lru_cache(maxsize=4096)
def instructions(code: types.CodeType) -> tuple[dis.Instruction, ...]:
    """Those of the code, and of the functions inside it."""
    inner = (step for each in code.co_consts if inspect.iscode(each) for step in instructions(each))
    return (*dis.get_instructions(code), *inner)


@functools.lru_cache(maxsize=4096)
def filled_names(code: types.CodeType) -> frozenset[str] | None:
    """The variables and attributes whose containers the code changes, or None if they might be any.

    A container that it has just made does not count.
    """
    steps = instructions(code)
    names = set()
    stores = [(step.argval, before.opname) for before, step in itertools.pairwise(steps) if step.opname == "STORE_FAST"]
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    others = {*parameters, *(name for name, source in stores if source not in ("BUILD_LIST", "BUILD_MAP"))}
    made = {name for name, _ in stores} - others
    for place, step in enumerate(steps):
        if step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in MUTATING_METHODS:
            container = steps[place - 1]
        elif step.opname != "STORE_SUBSCR":
            continue
        elif steps[place - 1].opname in ("LOAD_CONST", "LOAD_SMALL_INT", "LOAD_FAST", "LOAD_FAST_BORROW"):
            container = steps[place - 2]
        else:
            return None
        if container.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR") and container.argval not in code.co_cellvars:
            names.add(container.argval)
        elif not (container.opname.startswith("LOAD_FAST") and container.argval in made):
            return None
    return frozenset(names)


def _outline(node: Any) -> Any:
    if isinstance(node, list):
        return [_outline(each) for each in node if not _does_nothing(each)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return _string_outline(node)
    if not isinstance(node, ast.AST):
        return node
    # Later releases of Python add fields, which are empty in code that earlier ones can read.
    fields = {name: _outline(value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS}
    return [type(node).__name__, {name: value for name, value in fields.items() if value not in (None, [])}]


def _does_nothing(node: object) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)
    return is_text or isinstance(node, ast.Pass)


def _string_outline(node: ast.JoinedStr) -> Any:
    """Releases of Python cut an f-string into different pieces."""
    pieces: list[Any] = [""]
    for each in node.values:
        if isinstance(each, ast.Constant):
            pieces[-1] += each.value
        else:
            pieces += [_outline(each), ""]
    return pieces if len(pieces) > 1 else ascii(pieces[0])


@functools.lru_cache(maxsize=1024)
def _lambda_digests(file: str, code: types.CodeType, line: int) -> tuple[str, ...]:
    """Python 3.10 records only the line in which a lambda begins, so those of one line are told apart by their code."""
    nodes = _lambdas_by_line(file).get(line, [])
    if len(nodes) > 1:
        nodes = [node for node in nodes if list(_steps(_compiled(node, code))) == list(_steps(code))] or nodes
    return tuple(dict.fromkeys(map(tree_digest, nodes)))


@functools.lru_cache(maxsize=64)
def _lambdas_by_line(file: str) -> dict[int, list[ast.Lambda]]:
    found: dict[int, list[ast.Lambda]] = {}
    for node in ast.walk(ast.parse(file)):
        if isinstance(node, ast.Lambda):
            found.setdefault(node.lineno, []).append(node)
    return found


def _compiled(node: ast.Lambda, like: types.CodeType) -> types.CodeType:
    """The lambda's code. That of any lambdas among its defaults comes before it."""
    outer = compile(ast.Expression(node), like.co_filename, "eval", dont_inherit=True)
    return [each for each in outer.co_consts if inspect.iscode(each)][-1]


def _steps(code: types.CodeType) -> Iterator[object]:
    """The names, constants and operators of some code, which do not depend on the scope that it was compiled in."""
    yield code.co_varnames
    for step in instructions(code):
        if step.opname.startswith(_OPERATORS):
            yield step.opname, step.arg
        elif step.opcode in _NAMING_OPCODES and not inspect.iscode(step.argval):
            yield repr(step.argval)
