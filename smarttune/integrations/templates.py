"""What the searches of Inductor's templates share: their calls, and their winners in the store."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from smarttune.bench.machine import Machine
from smarttune.core.checks import Checks
from smarttune.core.config import Plain, stable_digest
from smarttune.core.keys import DispatchKey
from smarttune.core.settings import resolve_settings
from smarttune.engine.events import NEW_KEY, Decision
from smarttune.engine.job import Job, Steps
from smarttune.engine.result import Outcome
from smarttune.engine.session import SESSION
from smarttune.integrations.inductor import InductorCall
from smarttune.integrations.template_hooks import Template
from smarttune.search.space import Space
from smarttune.store.locks import acquire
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

    def stored(self) -> Winner | None:
        """The winner of an export or of the store, which is then announced."""
        mode = SESSION.mode_of()
        if mode.name == "retune":
            return None
        store = SESSION.store
        exported = store.exported(self.key)
        for winner in [*exported, *(() if SESSION.reads_only_exports(mode) else store.winners_of(self.key).winners())]:
            if self.space.find(winner.config) is not None:
                SESSION.announce(Decision.of(winner, "export" if winner in exported else "store"))
                return winner
        return None

    def lock(self, stack: contextlib.ExitStack) -> None:
        """Wait for any other process that is searching this key."""
        path = SESSION.store.winners_of(self.key).lock_path

        def steps(_: Job[None]) -> Steps[None]:
            yield from acquire(path, f"tuning {self.name}", stack)

        SESSION.engine.start(steps).result()

    def call(self, args: Sequence[Any], checks: Checks, expected: object = None) -> InductorCall:
        """The call for one search."""
        call = _TemplateCall(self.template, args, self.space, self.key.timer, checks).prepared(expected)
        call.name = self.name
        study = call.study_key
        call.study_key = replace(
            study,
            kernel=self.name,
            source=self.key.source,
            key={**study.key, **self.key.key},
            specialisation=self.template.digest,
        )
        return call

    def publish(self, winner: Winner, outcome: Outcome, began: float) -> None:
        SESSION.publish(self.key, winner, outcome.result.trials, replace=True)
        SESSION.announce(Decision.of(winner, "search", seconds=time.perf_counter() - began, reason=NEW_KEY))


class _TemplateCall(InductorCall):
    # A config that does not compile is no mistake of the user's.
    is_users_space = False
