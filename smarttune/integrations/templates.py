"""What the searches of Inductor's templates share: their calls, and their winners in the store."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from smarttune.bench.machine import Machine
from smarttune.core.checks import Checks
from smarttune.core.config import Config, Plain, stable_digest
from smarttune.core.keys import DispatchKey
from smarttune.core.settings import resolve_settings
from smarttune.core.trial import Trial
from smarttune.engine.events import NEW_KEY, Decision, Origin
from smarttune.engine.job import Job
from smarttune.engine.result import Outcome
from smarttune.engine.session import SESSION
from smarttune.integrations.inductor_search import InductorCall, search_from
from smarttune.integrations.template_hooks import Template
from smarttune.search.space import Space
from smarttune.store.ranks import Agreement
from smarttune.store.winner import Winner
from smarttune.triton_compat.compiler import compiler_name


class TemplateKey:
    """One key of a template, with its space. All renderings count as one kernel, and so learn from each other."""

    def __init__(
        self, name: str, template: Template, space: Space, device: torch.device, values: Mapping[str, Plain]
    ) -> None:
        self.name = name
        self.template = template
        self.space = space
        self.values = values
        self.machine = machine = Machine.of(device)
        identity = name, stable_digest(torch.__version__), machine.name, compiler_name(), resolve_settings().timer
        self.key = DispatchKey(*identity, {**values, "code": template.digest}, architecture=machine.target.name)
        mode = SESSION.mode_of()
        self._is_retuned = mode.name == "retune"
        self._effort = "thorough" if template.is_thorough and mode.may_time else "default"
        files = SESSION.store.winners_of(self.key)
        self._agreement = Agreement(self.key, files, self._fits, self._is_retuned, is_on=mode.may_time)

    def stored(self) -> Winner | None:
        """The winner of an export or of the store, which is then announced."""
        mode = SESSION.mode_of()
        if mode.name == "retune":
            return None
        store = SESSION.store
        exported = store.exported(self.key)
        known = [*exported, *(() if SESSION.reads_only_exports(mode) else store.winners_of(self.key).winners())]
        if (winner := next(filter(self._fits, known), None)) is not None:
            origin: Origin = "export" if winner in exported else "store"
            winner = winner if origin == "export" else self._agreement.offer(winner)
            SESSION.announce(Decision.of(winner, origin))
        return winner

    def lock(self, stack: contextlib.ExitStack) -> Winner | None:
        """Wait for any other process or rank that is searching this key. Gives the winner, if there is one by then."""
        options: dict[str, Any] = {"replaces": self._is_retuned, "before_claim": self.machine.finish_pending_work}
        winner = SESSION.engine.start(lambda _: self._agreement.lock(f"tuning {self.name}", stack, **options)).result()
        if winner is None:
            return self.stored()
        SESSION.announce(Decision.of(winner, "store"))
        return winner

    def submit(
        self,
        args: Sequence[Any],
        checks: Checks,
        first: Sequence[Config],
        goes_on: Callable[[Trial], bool],
        *,
        expected: object = None,
        top_k: int = 1,
    ) -> Job[Outcome]:
        """Begin its search, as `search_from` describes it."""
        began = time.perf_counter()
        call = InductorCall(self.template, args, self.space, self.key.timer, checks).prepared(expected)
        call.name = self.name
        study = call.study_key
        call.study_key = replace(
            study,
            kernel=self.name,
            source=self.key.source,
            key={**study.key, **self.key.key},
            specialisation=self.template.digest,
        )
        settings, options = search_from(first, goes_on, is_thorough=self.template.is_thorough, top_k=top_k)
        return SESSION.submit(call, settings, replace(options, began=began, key=self.key, resume=not self._is_retuned))

    def publish(self, winner: Winner, outcome: Outcome, began: float) -> Winner:
        """Gives the winner to use, which is another rank's if that came first."""
        SESSION.publish(self.key, winner, outcome.result.trials, replace=True)
        SESSION.announce(Decision.of(winner, "search", seconds=time.perf_counter() - began, reason=NEW_KEY))
        return self._agreement.offer(winner, trials=outcome.result.trials)

    def _fits(self, winner: Winner) -> bool:
        return self.space.find(winner.config) is not None and winner.suffices_for(self._effort, None)
