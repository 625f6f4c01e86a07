"""What a session tells its listeners, and the log lines that go with it."""

import contextlib
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from smarttune.core.config import Plain, format_config
from smarttune.core.errors import LOGGER, SettingError, printable
from smarttune.core.keys import DispatchKey, StoreKey
from smarttune.core.modes import read_mode, say_mode
from smarttune.core.trial import Trial
from smarttune.engine.result import Result
from smarttune.report.summary import brief_config, spill_note
from smarttune.store.store import Store
from smarttune.store.winner import Winner

# Where a config has come from: a search, the store, an export, a prediction from the nearest stored keys, a trial of a
# search that has not ended, the first config that fits, or a list of one.
Origin = Literal["search", "store", "export", "nearest", "trial", "fallback", "only"]
GUESSES = ("nearest", "trial", "fallback")
EMPTY_GRID = "the grid is empty, so nothing was tuned"
NEW_KEY = "the key is new"


@dataclass(frozen=True)
class Decision:
    """The config that a kernel will use for one key, and where it came from."""

    kernel: str
    key: Mapping[str, Plain]
    config: Mapping[str, Plain]
    origin: Origin
    # None for a config that has not been timed.
    winner: Winner | None = None
    # For a search: how long it took, and why there was one. The reason is worked out only if the log is read.
    seconds: float = 0.0
    reason: str = ""
    # For a search that stores no winner: how many registers its config spills, if that is known.
    spills: int | None = None
    # What was left out, and why.
    notes: tuple[str, ...] = ()
    # For an autotuner, its dispatcher.
    dispatcher: object = None
    # Whether a background search is to replace it.
    is_pending: bool = False

    @classmethod
    def of(cls, winner: Winner, origin: Origin, **details: Any) -> "Decision":
        return cls(winner.kernel, winner.key, winner.config, origin, winner, **details)

    def __str__(self) -> str:
        subject = printable(self.kernel) + (f" with key ({format_config(self.key)})" if self.key else "")
        config = brief_config(self.config)
        if self.origin == "search":
            spills = self.spills if self.winner is None else self.winner.spills
            found = [f"{subject} took {self.seconds:.2f} s", f"best: {config}", *spill_note(spills)]
            return "; ".join([*found, f"searched because {printable(self.reason)}"])
        sources = {
            "store": "from the store",
            "export": "from an export",
            "nearest": f"a guess from the stored key ({format_config(self.winner.key if self.winner else {})})",
            "trial": "which has passed a trial",
            "fallback": "the first config that fits",
            "only": "the only config",
        }
        notes = [*map(printable, self.notes), *["it is tuned in the background"] * self.is_pending]
        return "; ".join([f"{subject} uses {config}, {sources[self.origin]}", *notes])


@dataclass(frozen=True, eq=False)
class Listener:
    """The functions with which someone follows a session's work. Each is called in the thread that did the work."""

    on_decision: Callable[[Decision], object] = lambda decision: None
    # Gets a finished search's seconds by phase, and its result, which is None if no config was valid.
    on_search: Callable[[Mapping[str, float], Result | None], object] = lambda breakdown, result: None
    # Gets the reason why a search's winner is not in the store.
    on_unstored: Callable[[str], object] = lambda reason: None


def is_logging() -> bool:
    return LOGGER.isEnabledFor(logging.INFO) or _is_printing()


def log_decision(decision: Decision) -> None:
    LOGGER.info("%s", decision)
    if _is_printing():
        print(f"smarttune: {decision}")


def log_trial(kernel: str, trial: Trial) -> None:
    if LOGGER.isEnabledFor(logging.DEBUG):
        outcome = f"{trial.ms:.4g} ms" if trial.ms else trial.error
        LOGGER.debug("%s", printable(f"{kernel} tried {brief_config(trial.config)}: {trial.status}, {outcome}"))


def _is_printing() -> bool:
    """Whether TRITON_PRINT_AUTOTUNING is set."""
    from triton import knobs

    return bool(knobs.autotuning.print)


def why_searched(
    store: Store,
    key: StoreKey,
    space: str,
    search: str,
    otherwise: str,
    mode: str | None = None,
    effort: str = "default",
) -> str:
    """The reason for the log. Empty unless that is read."""
    if not is_logging():
        return ""
    if (mode or read_mode()) == "retune":
        return say_mode("retune")
    reason = why_not_current(store, key, space, search, otherwise, effort)
    # An export that cannot be read is reported where a tuner needs it, and never by the log.
    with contextlib.suppress(SettingError):
        if reason == NEW_KEY and not store.nearby_winners(key, {}, 1):
            for related in store.related_winners(key, {}, 1):
                return f"{reason}, and the nearest winner was tuned with {related.mismatch(key)}"
    return reason


def why_not_current(
    store: Store, key: StoreKey, space: str, search: str, otherwise: str, effort: str, *, only_exports: bool = False
) -> str:
    """How the stored winner that is most like the wanted one differs from it.

    `space` and `search` are as in a `Winner`. The reason is `otherwise` if one differs in nothing that is stored.
    """

    def differences(winner: Winner) -> list[str]:
        changed = winner.changed_conditions(key)
        conditions = ", ".join(name for name in changed if name != "timer")
        theirs, ours = (each.partition(", max_")[0] for each in (winner.search, search))
        is_chosen_alike = _but_baseline(theirs) == _but_baseline(ours)
        source, device, compiler = winner.provenance.differences(key)
        causes = {
            "the kernel's source was edited": source,
            f"the stored winner is for another Triton ({winner.compiler})": compiler,
            f"the stored winner is for another GPU ({winner.device})": device,
            "the timer changed": winner.timer != key.timer or "timer" in changed,
            "the list of configs changed": winner.space != space,
            # An export does not say how its winners were chosen.
            "the policy, expected= or check= changed": bool(theirs) and not is_chosen_alike,
            "the baseline changed": is_chosen_alike and theirs != ours,
            "max_seconds or max_trials changed": winner.search.removeprefix(theirs)
            not in ("", search.removeprefix(ours)),
            "the stored winner is not from a thorough search": not winner.suffices_for(effort, None),
            f"the conditions changed ({conditions})": bool(conditions),
        }
        return [cause for cause, applies in causes.items() if applies]

    # Only autotuners use exports.
    exported = store.exported_of_same_name(key) if isinstance(key, DispatchKey) else []
    alike = exported if only_exports else store.winners_of(key).of_same_name() + exported
    nearest = min(alike, key=lambda winner: (len(differences(winner)), -winner.published), default=None)
    return NEW_KEY if nearest is None else " and ".join(differences(nearest)) or otherwise


def _but_baseline(search: str) -> str:
    return re.sub(r", baseline \w+", "", search)
