"""`smarttune export`. It writes the winners of the store and loaded exports, or of `--from`, and of the file itself."""

import ast
import contextlib
import fnmatch
import inspect
import re
import sys
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from smarttune.core.config import counted, key_text
from smarttune.core.errors import InputError, printable
from smarttune.core.files import MAX_JSON_VALUES, has_content, is_standard_output, read_user_file, write_user_file
from smarttune.export import python_template
from smarttune.export.bundle import Collect, bundle_of, records_to_export
from smarttune.export.merging import Merge, choice_of
from smarttune.export.python import module_text
from smarttune.export.selection import RejectedConfigs, Where, listed, named, note, timed_key, winners_to_export
from smarttune.export.table import size_of, table_rows, table_text
from smarttune.store.bundles import is_bundle
from smarttune.store.exports import Export, exports_in_variable, read_export, read_json, to_json
from smarttune.store.format import store_root
from smarttune.store.legacy import renamed_winners
from smarttune.store.origins import Origin
from smarttune.store.usage import grouped
from smarttune.store.winner import Winner
from smarttune.store.winners import stored_winners

# A syntax tree takes several times the memory of parsed JSON.
_MAX_MODULE_VALUES = MAX_JSON_VALUES // 10
# The formats that smarttune itself loads.
_WHOLE_FORMATS = ("json", "bundle")
_ADVICE = "Name another file, or remove this one first"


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
    # The whole of a JSON export or a bundle.
    export: Export = field(default_factory=Export)

    @classmethod
    def read(cls, file: str | None, roots: Sequence[Path]) -> "Target":
        if file is None or file == "-" or is_standard_output(Path(file)):
            return cls(None)
        path = Path(file)
        if not has_content(path):
            return cls(path)
        if is_bundle(path):
            try:
                found = read_export(path)
            except InputError as error:
                return cls(path, objection=f"{error}. It is left alone")
            return cls(path, "bundle", renamed_winners(found, roots), export=found)
        content = read_user_file(path)
        winners = _module_winners(content)
        if winners is not None:
            return cls(path, "python", renamed_winners(winners, roots))
        with contextlib.suppress(InputError):
            rows = _table_rows(read_json(path))
            if rows is not None:
                return cls(path, "table", rows=rows)
        try:
            found = read_export(path)
            return cls(path, "json", renamed_winners(found, roots), export=found)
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
        return [winner for name, sets in kernels.items() for about in sets for winner in _winners_in(name, about)]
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


def _winners_in(kernel: str, about: dict[str, Any]) -> list[Winner]:
    """The winners of one of a module's sets, without their configs."""
    common = {name: about[name] for name in ("source", "device", "compiler", "timer")}
    common |= {"kernel": kernel, "config": {}, "ms": 0.0, "space": ""}
    return [Winner.from_json(common | {"key": dict(key)}) for key, _ in about["winners"]]


def export(
    file: str | None,
    form: str,
    kernel: str,
    where: Sequence[str],
    *,
    by: str,
    with_superseded: bool,
    collect: Collect,
    origins: Sequence[str] = (),
) -> None:
    """Write the export. `form` is as `--format` names it, and `by` names a table's size.

    With `origins`, those stores and exports take the place of this machine's store and of the loaded exports.
    """
    given = _read_origins(origins, kernel, file)
    merge = Merge(given, where) if given else None
    roots = merge.roots if merge else [store_root()]
    target = Target.read(file, roots)
    if form == "bundle" and target.path is None:
        example = f"smarttune export app.bundle --format bundle{' --from PATH...' if origins else ''}"
        raise InputError(f"a bundle is no text, so it needs a file: {example}")
    is_whole = form in _WHOLE_FORMATS
    is_origin = target.format in _WHOLE_FORMATS and any(_is_same(target.path, each.path) for each in given)
    if is_origin and (kernel != "*" or where or not is_whole):
        cause = "--kernel and --where" if is_whole else f"--format {form}"
        raise InputError(f"{target.path} is one of the origins, and {cause} would drop parts of it. Name another file")
    # The target may not exist yet. If it does, it counts only where the new export keeps all of each winner.
    exports = {} if merge else exports_in_variable(but_for=target.path)
    if target.path and is_whole and target.format in _WHOLE_FORMATS and not is_origin:
        exports[target.path] = target.export
    if merge:
        known = _with_exported(merge.winners, "the origins do", exports, kernel, roots)
    else:
        known = _with_exported(stored_winners(kernel, with_timings=False), "the store does", exports, kernel, roots)
    files = [*(each.export for each in given if each.export is not None), *exports.values()]
    records = records_to_export(files, kernel, roots) if is_whole else []
    if given and not (known or (records and not where)):
        of_kernel = "" if kernel == "*" else f" of {kernel}"
        raise InputError(f"no winners{of_kernel} are in {listed(each.path for each in given)}")
    if form == "table":
        rows = table_rows(known, kernel, where, by, RejectedConfigs(known, roots))
        text = table_text(rows)
        winners = list(rows.values())
        _check_rows(target, rows, known, by)
    else:
        winners = []
        # A program whose kernels have no tuner has only launches.
        if known or where or not records:
            replaced = merge.superseded if merge else None
            winners = winners_to_export(known, kernel, where, with_superseded=with_superseded, replaced=replaced)
        if form == "python":
            text, winners = module_text(winners, RejectedConfigs(known, roots), roots)
        else:
            text = to_json(winners, records)
    if target.objection:
        raise InputError(f"{target.objection}. {_ADVICE}")
    if target.format == "table" and form != "table":
        raise InputError(f"{target.path} is a table, whose rows --format {form} would lose. {_ADVICE}")
    if target.format == "bundle" and form != "bundle":
        raise InputError(f"{target.path} is a bundle, whose binaries --format {form} would lose. {_ADVICE}")
    _check_winners(target, known, kernel, where, "give --from" if merge else "set SMARTTUNE_WINNERS to")
    if merge:
        merge.note_differences(winners)
    _note_doubts(winners)
    if target.path is None:
        sys.stdout.write(text)
        return
    content = text.encode()
    written = counted(len(winners), "winner")
    if form == "bundle":
        earlier = [each.bundle for each in files if each.bundle is not None]
        content, count = bundle_of(text, winners, records, earlier, kernel, collect)
        written += f" and {counted(count, 'binary', 'binaries')}"
    write_user_file(target.path, content)
    print(printable(f"{written} written to {target.path}"), file=sys.stderr)


def _read_origins(names: Sequence[str], kernel: str, file: str | None) -> list[Origin]:
    """The origins, in an order of their own. Without a `file`, the last one may have been meant as that."""
    last = names[-1] if file is None and len(names) > 1 else ""
    origins = []
    for name in sorted(set(names)):
        try:
            origins.append(Origin.read(name, kernel))
        except InputError as error:
            if not last or name != last:
                raise
            raise InputError(f"{error}. If {last} is the file to write, put it before --from") from None
    if has_content(Path(last)):
        note(f"{last} is merged and not written, since it follows --from. The export goes to standard output")
    return origins


def _is_same(path: Path | None, other: Path) -> bool:
    with contextlib.suppress(OSError):
        return path is not None and path.samefile(other)
    return False


def _with_exported(
    own: Sequence[Winner], owner_does: str, exports: Mapping[Path, Export], kernel: str, roots: Sequence[Path]
) -> list[Winner]:
    """The `own` winners, and those of `--kernel` in exports unless their call was tuned again on the same configs."""
    known = list(own)
    for path, found in exports.items():
        identities = {winner.identity for winner in known}
        winners = renamed_winners((each for each in found if fnmatch.fnmatchcase(each.kernel, kernel)), roots)
        lacking = [winner for winner in winners if winner.identity not in identities]
        if not lacking:
            continue
        choices = {choice_of(winner, winner.conditions) for winner in known}
        # An earlier release's winner, which has no conditions, was found under the ordinary ones.
        choices |= {choice_of(winner, None) for winner in known if not winner.variables}
        added = [winner for winner in lacking if choice_of(winner, winner.conditions) not in choices]
        if added:
            note(f"found {counted(len(added), 'winner')} in {path} that {owner_does} not have")
        if count := len(lacking) - len(added):
            note(f"left out {counted(count, 'winner')} of {path} whose keys were tuned again")
        known += added
    return sorted(known, key=Winner.order)


def _places(winner: Winner) -> set[Hashable]:
    """Where a winner applies, in each form in which a module may name that. The source may have been edited since."""
    where = winner.kernel, winner.device, winner.compiler_with_variables, winner.timer
    return {(*where, key_text(key)) for key in (winner.key, timed_key(winner))}


def _check_winners(target: Target, known: Sequence[Winner], kernel: str, where: Sequence[str], how: str) -> None:
    """Refuse to replace a file whose winners could not be carried over, and exist nowhere else."""
    filters = list(map(Where.parse, where))
    of_kernel = [winner for winner in target.winners if fnmatch.fnmatchcase(winner.kernel, kernel)]
    selected = [winner for winner in of_kernel if all(each.matches(winner) for each in filters)]
    identities = {winner.identity for winner in known} if selected else set()
    changed = [winner for winner in selected if winner.identity not in identities]
    places = {place for winner in known for place in _places(winner)} if changed else set()
    if lost := [winner for winner in changed if not _places(winner) & places]:
        raise InputError(
            f"{target.path} has {counted(len(lost), 'winner')} that this export would lose: "
            f"{listed(map(named, lost), 3)}. {_ADVICE}, or {how} another JSON export that has them"
        )
    if count := len(target.winners) - len(selected):
        note(f"left out {counted(count, 'winner')} of {target.path} that --kernel and --where do not select")


def _check_rows(target: Target, rows: dict[int, Winner], known: Sequence[Winner], by: str) -> None:
    """Refuse to drop a table's rows that exist nowhere else. It does not say what they were tuned on."""
    dropped = sorted(target.rows.keys() - rows.keys())
    sizes = {size_of(winner, by) for winner in known}
    if lost := [size for size in dropped if size not in sizes]:
        raise InputError(f"{target.path} has rows that this export would lose, for {by} = {listed(lost)}. {_ADVICE}")
    if dropped:
        note(f"{target.path} no longer has rows for {by} = {listed(dropped)}")
    if changed := [size for size in rows if target.rows.get(size, rows[size].config) != rows[size].config]:
        note(f"{target.path} gets other configs for {by} = {listed(changed)}")


def _note_doubts(winners: Sequence[Winner]) -> None:
    for alike in grouped((winner for winner in winners if winner.doubt), lambda winner: winner.doubt):
        note(f"the output check could not vouch for {listed(map(named, alike), 3)}: {alike[0].doubt}")
