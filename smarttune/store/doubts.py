"""Where a winner may be wrong, for exports that are used without smarttune and so cannot check it at the call."""

import contextlib
import functools
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from smarttune.core.aliases import renamed
from smarttune.core.config import CONFIG_OPTIONS, Plain, key_text, plain
from smarttune.core.trial import FAULTS
from smarttune.store.folders import PAST_SUFFIX, UNREADABLE
from smarttune.store.format import FORMAT, from_record, store_root
from smarttune.store.rejections import REJECTED_SUFFIX, Rejection
from smarttune.store.superseded import tuned_by
from smarttune.store.winners import Winner


class RejectedConfigs:
    """The configs that were found wrong, or that faulted, at any key of a kernel's source."""

    def __init__(self, winners: Iterable[Winner]) -> None:
        # By kernel and source, and then by config, the device and the key of each rejection.
        self._found: dict[tuple[str, str], dict[str, set[tuple[str, str]]]] = defaultdict(lambda: defaultdict(set))
        for winner in winners:
            self._add(Rejection(winner.provenance, winner.key, winner.rejected | self._unrecorded(winner)))
        for path in store_root().glob(f"v{FORMAT}/*/*{REJECTED_SUFFIX}"):
            with contextlib.suppress(*UNREADABLE):
                self._add(Rejection.read(path))

    def of_any_config(self, winner: Winner) -> bool:
        return bool(self._of_source(winner))

    def at_any_key(self, winner: Winner) -> bool:
        return bool(self._places(winner))

    def at_own_key(self, winner: Winner) -> bool:
        """Whether another search of the winner's key has rejected its config."""
        return (winner.device, key_text(winner.key)) in self._places(winner)

    def _places(self, winner: Winner) -> set[tuple[str, str]]:
        cleared = {(winner.device, key_text(winner.key))} if winner.is_cleared else set()
        return self._of_source(winner).get(_without_defaults(winner.config), set()) - cleared

    def _of_source(self, winner: Winner) -> Mapping[str, set[tuple[str, str]]]:
        return self._found[winner.kernel, renamed(winner.source)]

    def _add(self, rejection: Rejection) -> None:
        kernel, source, device, *_ = rejection.provenance
        for config in map(json.loads, rejection.configs):
            self._found[kernel, renamed(source)][_without_defaults(config)].add((device, key_text(rejection.key)))

    def _unrecorded(self, winner: Winner) -> set[str]:
        """An earlier release's winner does not say why a config failed, but the record of its search does."""
        if not winner.rejected and None in winner.timings.values():
            with contextlib.suppress(*UNREADABLE):
                records = map(json.loads, self._past_searches[winner.study].read_bytes().splitlines()[1:])
                trials = filter(None, map(from_record, records))
                return {trial.key for trial in trials if trial.status in FAULTS and not trial.had_host_trouble}
        return set()

    @functools.cached_property
    def _past_searches(self) -> dict[str, Path]:
        return {path.stem: path for path in store_root().glob(f"v{FORMAT}/*/*{PAST_SUFFIX}")}


def _without_defaults(config: Mapping[str, Plain]) -> str:
    """A list's configs spell out Triton's default options, and those of a space do not."""
    return key_text({name: value for name, value in config.items() if (name, value) not in CONFIG_OPTIONS.items()})


def has_numbered_hook(winner: Winner) -> bool:
    """Configs of a list that differ only in their `pre_hook` are stored with its number, which no kernel takes."""
    return type(winner.config.get("pre_hook")) is int and "num_warps" in winner.config


def needs_hook(winner: Winner) -> bool:
    return winner.has_hook or has_numbered_hook(winner)


def are_pruned(winners: Sequence[Winner]) -> bool:
    """Whether their tuner prunes. An earlier release did not record that, but pruning leaves keys different lists."""
    unrecorded = [winner for winner in winners if winner.is_pruned is None and tuned_by(winner) == "autotune"]
    return any(winner.is_pruned for winner in winners) or len({winner.space for winner in unrecorded}) > 1


def timed_key(winner: Winner) -> dict[str, Plain]:
    """Its key, with the sizes that were timed in place of a strategy's buckets."""
    key = dict(winner.key)
    for name, value in winner.key.items():
        timed = winner.arguments.get(name)
        is_tensor = isinstance(timed, str) and "[" in timed and f"{name}.dtype" in key
        items = [item for inner, item in winner.arguments.items() if inner.startswith(f"{name}[")]
        if type(timed) is int or is_tensor:
            key[name] = timed
        elif items and all(type(item) is int for item in items) and str(value).count("(") == 1:
            key[name] = plain(tuple(items))
    return key
