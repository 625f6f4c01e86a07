"""Searching in place of Helion's own autotuner."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import helion

from smarttune.core.config import plain_config
from smarttune.core.errors import SettingError, describe, warn_once, warn_or_log
from smarttune.core.settings import read_flag, resolve_settings
from smarttune.core.trial import has_new_results
from smarttune.integrations import helion_hooks
from smarttune.integrations.helion_hooks import HelionKernel
from smarttune.integrations.helion_tunable import HelionTunable
from smarttune.integrations.takeover import Takeover, Untimed, trial_to_keep
from smarttune.search.constants import HIGH_DIMENSIONAL
from smarttune.session.events import Decision, Origin
from smarttune.session.options import SearchOptions
from smarttune.session.session import SESSION
from smarttune.store.locks import searching_in
from smarttune.triton_compat.routing import outside_route

# What Helion's effort "quick" changes.
QUICK = replace(HIGH_DIMENSIONAL, blind_sample=15, min_patience=15, longest_patience=1.5, progress=0.03, tie=0.02)


# That of the installation, while there is one.
_takeovers: list[Takeover] = []


@contextlib.contextmanager
def installed(takeover: Takeover) -> Iterator[None]:
    """Entering it raises `UnsupportedError` if this Helion lacks the hook."""
    with helion_hooks.as_default_autotuner():
        _takeovers.append(takeover)
        try:
            yield
        finally:
            _takeovers.pop()


def _tune(open_kernel: Callable[[], HelionKernel], name: str, skips_cache: bool) -> helion.Config | None:
    takeover = next(iter(_takeovers), Takeover())
    if not SESSION.may_time():
        SESSION.announce(Decision(name, {}, {}, "fallback", reason="Helion's cache has no winner for it"))
        raise Untimed
    try:
        return _search(open_kernel(), takeover, resume=SESSION.mode_of() != "retune" and not skips_cache)
    except (SettingError, Warning):
        raise
    except Exception as error:
        takeover.left.append(name)
        warn_once(("Helion", name), f"{name} is left to Helion's own tuner: {describe(error)}", warn_or_log)
        return None


def _search(kernel: HelionKernel, takeover: Takeover, *, resume: bool) -> helion.Config:
    began = time.perf_counter()
    settings = resolve_settings(**kernel.limits, overlap=read_flag("HELION_AUTOTUNE_OVERLAP_COMPILATION"))
    tunable = HelionTunable(kernel, settings.timer, takeover.checks_of(kernel.name))
    constants = QUICK if kernel.is_quick else HIGH_DIMENSIONAL
    options = SearchOptions(began=began, resume=resume, first=tunable.first, constants=constants)
    with outside_route(), searching_in(SESSION.store.folder_of(tunable.study_key)), tunable.generating():
        outcome = SESSION.submit(tunable, settings, options).result()
    tunable.confirm(outcome.compiled)
    kept = trial_to_keep(outcome.result.trials, outcome.winner, outcome.doubt)
    winner, seconds = kept.config, time.perf_counter() - began
    origin: Origin = "search" if has_new_results(outcome.result.trials) else "store"
    reason = "Helion's cache has no winner for it"
    key = tunable.study_key.key
    SESSION.announce(Decision(kernel.name, key, plain_config(winner), origin, seconds=seconds, reason=reason))
    takeover.searched.append((kernel.name, (kept is outcome.winner and outcome.result.speedup) or 1.0))
    return kernel.as_own(winner)


helion_hooks.register(_tune)
