"""`optimize` and `choose` during `sweep --check`, where a stored winner stands in for their search."""

import math
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, cast

from smarttune.api.implementation import NAME, Candidate, identify_choice
from smarttune.calls.identity import are_kernels_unchanged
from smarttune.calls.on_device import DeviceCall, Inputs
from smarttune.core.config import config_key, digest, plain_config
from smarttune.core.errors import TuningError
from smarttune.core.fingerprints import inexact_values
from smarttune.core.keys import StoreKey
from smarttune.core.trial import Timeline
from smarttune.engine.events import EMPTY_GRID, Decision, why_not_current
from smarttune.engine.result import Result
from smarttune.engine.session import SESSION
from smarttune.store.winner import Winner


class NoCurrentWinner(TuningError):
    """The error that ends a row of a check, because `optimize` or `choose` has no result to return."""


def check_optimize(call: DeviceCall, *, has_storage: bool, effort: str) -> Result:
    """What `optimize` does in place of a search."""
    key = call.study_key
    configs = call.config_set
    if empty := _result_if_empty(call):
        return empty
    if has_storage:
        raise _no_winner(key, "optimize stores none when it is given storage=")
    winner = _current_winner(
        key, "optimize", configs.digest, configs.keys, lambda w: _is_offered(call, w, w.config), effort
    )
    return _result(call, winner.config, winner)


def check_choice(candidates: Sequence[Candidate], inputs: Inputs) -> tuple[Candidate, Result]:
    """What `choose` does in place of its searches. Gives the winning implementation, and its result."""
    for candidate in candidates:
        if empty := _result_if_empty(candidate.call):
            return candidate, empty
    by_name = {each.name: each for each in candidates}
    (key, space) = identify_choice(candidates, inputs)
    listed = {name: each.call.config_set.configs for name, each in by_name.items()}
    keys = {config_key({NAME: name, **config}) for name, configs in listed.items() for config in configs or ()}

    def own_config(winner: Winner) -> dict[str, Any]:
        return {name: value for name, value in winner.config.items() if name != NAME}

    def is_offered(winner: Winner) -> bool:
        candidate = by_name.get(str(winner.config.get(NAME)))
        return candidate is not None and _is_offered(candidate.call, winner, own_config(winner))

    effort = candidates[0].settings.effort
    winner = _current_winner(key, "choose", space, keys if all(listed.values()) else None, is_offered, effort)
    best = by_name[str(winner.config[NAME])]
    return best, _result(best.call, own_config(winner), winner)


def _result_if_empty(call: DeviceCall) -> Result | None:
    """A launch with an empty grid needs no winner, and never gets one."""
    with call.active(), call.opened(SESSION.pool.scratch_folder):
        call.check()
    if not call.launches_nothing:
        return None
    config = plain_config(call.space.config(call.space.examples[0]))
    SESSION.announce(Decision(call.name, call.study_key.key, config, "only", notes=(EMPTY_GRID,)))
    return _result(call, config, None)


def _current_winner(
    key: StoreKey, search: str, space: str, configs: Set[str] | None, is_offered: Callable[[Winner], bool], effort: str
) -> Winner:
    """Announce the exported or stored winner that was chosen from all of today's configs, or else raise.

    `space` is the digest of the configs, and `configs` has their keys unless there are too many to list.
    """
    exported = SESSION.store.exported(key, space)
    winners = SESSION.store.winners_of(key).winners(space)
    stored = [each for each in winners if each.search == search and each.suffices_for(effort, configs)]
    for winner in [*exported, *reversed(stored)]:
        covers = winner.was_chosen_from(space, configs)
        if covers and winner.holds_under(key) and is_offered(winner) and are_kernels_unchanged(winner.traits):
            SESSION.announce(Decision.of(winner, "export" if winner in exported else "store"))
            return winner
    otherwise = "a config's value, or a kernel that it launches, has changed"
    raise _no_winner(key, why_not_current(SESSION.store, key, space, search, otherwise, effort))


def _no_winner(key: StoreKey, reason: str) -> NoCurrentWinner:
    """It is announced too, so that the check fails even if the user's function catches the error."""
    SESSION.announce(Decision(key.kernel, key.key, {}, "fallback", reason=reason))
    return NoCurrentWinner(f"{key.kernel} has no current winner: {reason}")


def _is_offered(call: DeviceCall, winner: Winner, stored: Mapping[str, Any]) -> bool:
    """Whether the call has the stored config, and its values still stand for the same things."""
    config = call.space.find(stored)
    if config is None:
        return False
    return winner.has_traits({"values": digest(inexact_values(config))})


def _result(call: DeviceCall, stored: Mapping[str, Any], winner: Winner | None) -> Result:
    """A result without trials or a study. With no winner, its time is NaN."""
    return Result(
        best_config=call.as_users_config(call.space.find(stored) or {}),
        best_ms=math.nan if winner is None else winner.ms,
        baseline_ms=None if winner is None else winner.baseline_ms,
        trials=[],
        breakdown={},
        study=cast(Any, None),
        device=call.study_key.device,
        is_gpu_timing=call.is_gpu_timing,
        _kernel=call.name,
        _timeline=Timeline(),
    )
