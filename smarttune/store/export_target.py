"""The file that an export is about to replace: whether it is an export too, and which winners it has."""

import ast
import contextlib
import inspect
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from smarttune.core.errors import InputError
from smarttune.core.files import MAX_JSON_VALUES, has_content, is_standard_output, read_user_file
from smarttune.store import python_template
from smarttune.store.exports import read_export, read_json
from smarttune.store.winners import Winner

# A syntax tree takes several times the memory of parsed JSON.
_MAX_MODULE_VALUES = MAX_JSON_VALUES // 10


@dataclass(frozen=True)
class Target:
    """Where an export goes, and what is there now."""

    # None for standard output.
    path: Path | None
    # That of the present content, as `--format` names it. None if that is no export.
    format: str | None = None
    # Of a Python module's winners, only the kernel, where it was tuned and the key are known.
    winners: list[Winner] = field(default_factory=list)
    # A table's config for each size.
    rows: dict[int, Any] = field(default_factory=dict)
    # Why it must not be replaced, if it is no export.
    objection: str = ""

    @classmethod
    def read(cls, file: str | None) -> "Target":
        if file is None or file == "-" or is_standard_output(Path(file)):
            return cls(None)
        path = Path(file)
        if not has_content(path):
            return cls(path)
        content = read_user_file(path)
        if (winners := _module_winners(content)) is not None:
            return cls(path, "python", winners)
        with contextlib.suppress(InputError):
            if (rows := _table_rows(read_json(path))) is not None:
                return cls(path, "table", rows=rows)
        try:
            return cls(path, "json", read_export(path))
        except InputError as error:
            cause = f" ({error})" if b'"winners"' in content and b"WINNERS" not in content else ""
            return cls(path, objection=f"{path} is no export, or was changed by hand, so it is left alone{cause}")


def _table_rows(data: object) -> dict[int, Any] | None:
    if not (isinstance(data, dict) and data and all(re.fullmatch(r"-?\d{1,30}", size) for size in data)):
        return None
    if not all(isinstance(config, dict) for config in data.values()):
        return None
    is_flat = not any(isinstance(value, dict | list) for config in data.values() for value in config.values())
    return {int(size): config for size, config in data.items()} if is_flat else None


def _module_winners(content: bytes) -> list[Winner] | None:
    """The winners of an exported module, which is parsed and never run. None if it has any code of the user's."""
    if b"smarttune export --format python" not in content or content.count(b",") > _MAX_MODULE_VALUES:
        return None
    try:
        statements = {_subject(each): each for each in ast.parse(content).body}
        template = set(map(_subject, ast.parse(inspect.getsource(python_template)).body))
        assignment = statements.get("WINNERS")
        if not (statements.keys() <= template and isinstance(assignment, ast.AnnAssign) and assignment.value):
            return None
        kernels = ast.literal_eval(_WithoutCalls().visit(assignment.value))
        return [_outline(name, about, key) for name, sets in kernels.items() for about in sets for key in _keys(about)]
    except (SyntaxError, ValueError, TypeError, LookupError, AttributeError, RecursionError, MemoryError):
        return None


def _subject(statement: ast.stmt) -> str:
    """What a statement at a module's top level defines. It is the same in every release's module."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return statement.name
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return ast.unparse(statement.targets[0] if isinstance(statement, ast.Assign) else statement.target)
    is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return "__doc__" if is_docstring else ast.unparse(statement)


class _WithoutCalls(ast.NodeTransformer):
    """Turns `Named("relu")` and `float("inf")` into their texts, which `literal_eval` can read."""

    def visit_Call(self, node: ast.Call) -> ast.expr:
        return node.args[0]


def _keys(about: dict[str, Any]) -> list[dict[str, Any]]:
    return [dict(key) for key, _ in about["winners"]]


def _outline(kernel: str, about: dict[str, Any], key: dict[str, Any]) -> Winner:
    fields = {name: about[name] for name in ("source", "device", "compiler", "timer")}
    return Winner.from_json({"kernel": kernel, **fields, "key": key, "config": {}, "ms": 0.0, "space": ""})
