"""From launches that have not happened yet to the builds that they will need."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from triton import JITFunction

from smarttune.bench.machine import Machine
from smarttune.calls.compile_cost import predicted_seconds
from smarttune.core.config import key_text
from smarttune.core.host import Environment
from smarttune.core.settings import DEFAULT_COMPILE_TIMEOUT
from smarttune.dispatch.lookup import Lookup
from smarttune.engine.ahead import Expected
from smarttune.engine.session import SESSION
from smarttune.triton_compat.compile_worker import ShippedKernel, describe_caller, launcher_tasks
from smarttune.triton_compat.compiler import Specialisation
from smarttune.triton_compat.loading import launches_on_cuda
from smarttune.triton_compat.plain_launches import plain_launch
from smarttune.triton_compat.sources import has_unhashed_values

# About how long gcc takes for a launcher.
LAUNCHER_SECONDS = 0.25
# Takes the predicted seconds of a list's configs, and says for each whether it is deferred.
Deferred = Callable[[Sequence[float]], list[bool]] | None


class Expecting:
    """The maker of builds for this process as it is now, on its current device."""

    def __init__(self) -> None:
        self.target = Machine.default().target
        self._environment = Environment.capture()
        self._needs_launchers = launches_on_cuda()
        self._shipped: dict[int, tuple[JITFunction, ShippedKernel | None]] = {}
        self._bundles = SESSION.store.bundles()
        # This runs ptxas, which a confined fork could not.
        describe_caller(self._environment, self.target)

    def builds(
        self, launches: Iterable[tuple[JITFunction, Specialisation]], deferred: Deferred = None
    ) -> list[Expected]:
        """The binaries of these launches, and their launchers."""
        found: dict[str, Expected] = {}
        signatures = []
        for function, spec in launches:
            if (shipped := self._ship(function)) is not None and not self._is_bundled(function, spec):
                task = shipped.task(spec)
                found[task.name] = Expected(task, predicted_seconds(function, spec), DEFAULT_COMPILE_TIMEOUT)
                signatures.append(spec.plain_signature)
        binaries = list(found.values())
        if deferred is not None and binaries:
            are_slow = deferred([each.seconds for each in binaries])
            binaries = [replace(each, is_deferred=is_slow) for each, is_slow in zip(binaries, are_slow, strict=True)]
        launchers = launcher_tasks(signatures if self._needs_launchers else (), self.target, self._environment)
        return binaries + [Expected(task, LAUNCHER_SECONDS, DEFAULT_COMPILE_TIMEOUT) for task in launchers]

    def _ship(self, function: JITFunction) -> ShippedKernel | None:
        """None for a kernel that only its real launch may compile."""
        if id(function) not in self._shipped:
            shipped = None if has_unhashed_values(function) else ShippedKernel(function, self.target, self._environment)
            self._shipped[id(function)] = function, shipped
        return self._shipped[id(function)][1]

    def _is_bundled(self, function: JITFunction, spec: Specialisation) -> bool:
        return any(bundle.binary_for(plain_launch(function, spec, self.target)) for bundle in self._bundles)


def topic_of(lookup: Lookup) -> tuple[str, str]:
    """The name under which the builds for a key's search are expected. A fork gives the same."""
    return lookup.name, key_text(lookup.key.key)
