"""`smarttune export`. It writes the winners of the store, of loaded exports and of the file that it replaces."""

import fnmatch
from collections.abc import Hashable, Mapping, Sequence

from smarttune.core.aliases import renamed
from smarttune.core.config import format_config, key_text
from smarttune.core.errors import InputError, SettingError
from smarttune.store.doubts import RejectedConfigs, timed_key
from smarttune.store.export_target import Target
from smarttune.store.exports import paths_in_variable, read_export, to_json, write_export
from smarttune.store.python_export import module_text
from smarttune.store.selection import Where, count_of, listed, note, winners_to_export
from smarttune.store.superseded import grouped, variables_of
from smarttune.store.tables import size_of, table_rows, table_text
from smarttune.store.winners import Winner, stored_winners

_ADVICE = "Name another file, or remove this one first"


def export(
    file: str | None, form: str, kernel: str, where: Sequence[str], *, by: str = "", with_superseded: bool = False
) -> None:
    """`form` is "json", "python" or "table", and `by` names a table's size."""
    target = Target.read(file)
    known = _known_winners(target, form)
    of_kernel = [winner for winner in known if fnmatch.fnmatchcase(winner.kernel, kernel)]
    if form == "table":
        rows = table_rows(of_kernel, kernel, where, by)
        text, winners = table_text(rows), list(rows.values())
        _check_rows(target, rows, of_kernel, by)
    else:
        winners = winners_to_export(of_kernel, kernel, where, with_superseded=with_superseded)
        if form == "python":
            text, winners = module_text(winners, RejectedConfigs(of_kernel))
        else:
            text = to_json(winners)
    if target.objection:
        raise InputError(f"{target.objection}. {_ADVICE}")
    if target.format == "table" and form != "table":
        raise InputError(f"{target.path} is a table, whose rows --format {form} would lose. {_ADVICE}")
    _check_winners(target, known, kernel, where)
    _note_doubts(winners)
    write_export(text, len(winners), target.path)


def _known_winners(target: Target, form: str) -> list[Winner]:
    """Of winners that were chosen for the same call from the same configs, the store's comes first."""
    exports = {}
    for path in paths_in_variable():
        # The target may not exist yet. If it does, it counts only where the new export keeps all of each winner.
        if target.path is None or path.resolve() != target.path.resolve():
            try:
                exports[path] = read_export(path)
            except InputError as error:
                raise SettingError(f"SMARTTUNE_WINNERS: {error}") from None
    if target.path and target.format == form == "json":
        exports[target.path] = target.winners
    known = stored_winners()
    for path, winners in exports.items():
        identities = set(map(_identity, known))
        choices = {_choice(winner, winner.conditions) for winner in known}
        # An earlier release's winner, which has no conditions, was found under the ordinary ones.
        choices |= {_choice(winner, None) for winner in known if not variables_of(winner)}
        lacking = [winner for winner in winners if _identity(winner) not in identities]
        added = [winner for winner in lacking if _choice(winner, winner.conditions) not in choices]
        if added:
            note(f"found {count_of(len(added))} in {path} that the store does not have")
        if count := len(lacking) - len(added):
            note(f"left out {count_of(count)} of {path} whose keys were tuned again")
        known += added
    return sorted(known, key=Winner.order)


def _identity(winner: Winner) -> Hashable:
    return winner.with_present_digests().identity


def _choice(winner: Winner, conditions: Mapping[str, str] | None) -> Hashable:
    """The call that a winner was chosen for, and the configs that it was chosen from."""
    present = winner.with_present_digests()
    under = None if conditions is None else renamed(key_text(conditions))
    return present.provenance[:4], present.timer, key_text(present.key), present.space, under


def _places(winner: Winner) -> set[Hashable]:
    """Where a winner applies, in each form in which a module may name that. The source may have been edited since."""
    compiler = f"{winner.compiler} {variables_of(winner)}".strip()
    keys = (renamed(key_text(key)) for key in (winner.key, timed_key(winner)))
    return {(winner.kernel, winner.device, compiler, renamed(winner.timer), key) for key in keys}


def _check_winners(target: Target, known: Sequence[Winner], kernel: str, where: Sequence[str]) -> None:
    """Refuse to replace a file whose winners could not be carried over, and exist nowhere else."""
    filters = list(map(Where.parse, where))
    of_kernel = [winner for winner in target.winners if fnmatch.fnmatchcase(winner.kernel, kernel)]
    selected = [winner for winner in of_kernel if all(each.matches(winner) for each in filters)]
    places = {place for winner in known for place in _places(winner)} if selected else set()
    if lost := [winner for winner in selected if not _places(winner) & places]:
        raise InputError(
            f"{target.path} has {count_of(len(lost))} that this export would lose: {listed(map(_named, lost), 3)}. "
            f"{_ADVICE}, or set SMARTTUNE_WINNERS to another JSON export that has them"
        )
    if count := len(target.winners) - len(selected):
        note(f"left out {count_of(count)} of {target.path} that --kernel and --where do not select")


def _check_rows(target: Target, rows: dict[int, Winner], known: Sequence[Winner], by: str) -> None:
    """A table does not say what it was tuned on, so its rows cannot be carried over."""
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
        note(f"the output check could not vouch for {listed(map(_named, alike), 3)}: {alike[0].doubt}")


def _named(winner: Winner) -> str:
    return f"{winner.kernel}({format_config(winner.key)})"
