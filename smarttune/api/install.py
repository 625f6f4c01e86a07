"""`smarttune.install`: giving every `triton.autotune`d kernel smarttune's search. Imports neither torch nor Triton."""

import contextlib
import functools
import importlib.abc
import importlib.util
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from smarttune.core.checks import Checks
from smarttune.core.errors import InputError, NothingLaunched, warn_or_log
from smarttune.core.settings import read_mode
from smarttune.triton_compat.autotuner import TUNER_MODULE, interception, keep_dynamo_out

if TYPE_CHECKING:
    from triton.runtime import Autotuner

    from smarttune.dispatch.dispatcher import Dispatcher
    from smarttune.session.events import Decision

_ATTRIBUTE = "_smarttune_dispatcher"


class Installation:
    """What `install` gives back. As a context manager it undoes itself; `print` it for a report.

    Attributes
    ----------
    kernels : list of str
        The kernels that got a config from smarttune, by a search or from the store. `len(kernels)` counts them.
    searches : int
        How many keys were searched.
    left_to_triton : list of str
        Kernels that smarttune could not take, each with a warning, and that Triton tuned itself.
    """

    def __init__(self) -> None:
        self._checks: dict[str, Checks] = {}
        self._usual_checks = Checks()
        self.left_to_triton: list[str] = []
        self._tuned: dict[Dispatcher, None] = {}
        self._origins: Counter[str] = Counter()
        self._undoing, self._is_listening = contextlib.ExitStack(), False
        self._finder: _AfterImport | None = None
        self._refused: set[Dispatcher] = set()

    @property
    def kernels(self) -> list[str]:
        return [dispatcher.name for dispatcher in self._tuned]

    @property
    def searches(self) -> int:
        return self._origins["search"]

    def undo(self) -> None:
        """New keys are Triton's to tune again. Known keys keep their winners."""
        global _active
        if _active is self:
            _active = None
        if self._finder in sys.meta_path:
            sys.meta_path.remove(self._finder)
        self._undoing.close()

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __str__(self) -> str:
        count, stored = len(self._tuned), self._origins["store"] + self._origins["export"]
        text = f"smarttune tuned {count} kernel{'s' * (count != 1)}: {self.searches} searched, {stored} from the store"
        if guessed := self._origins["nearest"] + self._origins["fallback"]:
            text += f", {guessed} without a stored winner"
        return text + (f"; left to Triton: {', '.join(self.left_to_triton)}" if self.left_to_triton else "")

    def _begin(self) -> None:
        if TUNER_MODULE in sys.modules:
            self._patch()
        else:
            # A script may set TRITON_INTERPRET or the like before it imports Triton.
            self._finder = _AfterImport(TUNER_MODULE, self._patch)
            sys.meta_path.insert(0, self._finder)

    def _patch(self) -> None:
        owner, diverted = sys.modules[TUNER_MODULE].Autotuner, interception()
        tritons_bench = owner._bench

        @functools.wraps(tritons_bench, updated=())
        def bench(tuner: "Autotuner", *args: Any, config: Any, **kwargs: Any) -> Any:
            """Subclasses and patches that never call Triton's `run` still come here to time a config."""
            dispatcher = self._dispatcher_of(tuner)
            if dispatcher is not None:
                try:
                    return dispatcher.time_of(tuner, args, kwargs, config)
                except Exception as error:
                    if not self._gives_up(dispatcher, error):
                        raise
            if _active is self and read_mode() == "frozen":
                return [0.0] * 3  # All tie, so the first wins.
            return tritons_bench(tuner, *args, config=config, **kwargs)

        def unpatch() -> None:
            diverted.end()
            # If a library has wrapped our `_bench` meanwhile, it has to stay. It then passes all calls on to Triton.
            if vars(owner).get("_bench") is bench:
                owner._bench = tritons_bench

        owner._bench, diverted.installed = bench, self._run
        self._undoing.callback(unpatch)
        diverted.begin()
        keep_dynamo_out(bench)

    def _run(self, tuner: "Autotuner", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dispatcher = self._dispatcher_of(tuner)
        if dispatcher is not None:
            try:
                return dispatcher.run(tuner, args, kwargs, tuner.configs)
            except Exception as error:
                if not self._gives_up(dispatcher, error):
                    raise
        return interception().tritons_run(tuner, *args, **kwargs)

    def _dispatcher_of(self, tuner: "Autotuner") -> "Dispatcher | None":
        if _active is not self:
            return None
        dispatcher: Dispatcher | None = tuner.__dict__.get(_ATTRIBUTE)
        if dispatcher is None or not self._is_listening:
            dispatcher = self._adopt(tuner)
        dispatcher.options.checks = self._checks.get(dispatcher.name, self._usual_checks)
        return None if dispatcher in self._refused else dispatcher

    def _adopt(self, tuner: "Autotuner") -> "Dispatcher":
        """The imports are slow, and bring torch, so they wait until a kernel is launched."""
        from smarttune.dispatch.dispatcher import Dispatcher
        from smarttune.dispatch.request import TunerOptions
        from smarttune.session.events import Listener
        from smarttune.session.session import SESSION

        keep_dynamo_out()  # torch may have been imported after Triton.
        with SESSION.lock_for(self):
            if not self._is_listening:
                self._undoing.enter_context(SESSION.listening(Listener(on_decision=self._count)))
                self._is_listening = True
        found: Dispatcher = tuner.__dict__.setdefault(_ATTRIBUTE, Dispatcher(tuner, TunerOptions(is_foreign=True)))
        return found

    def _count(self, decision: "Decision") -> None:
        dispatcher: Any = decision.dispatcher
        if dispatcher is not None and dispatcher.options.is_foreign and decision.origin != "only":
            self._tuned[dispatcher] = None
            self._origins[decision.origin] += 1

    def _gives_up(self, dispatcher: "Dispatcher", error: Exception) -> bool:
        if not isinstance(error, NothingLaunched):
            return False
        self._refused.add(dispatcher)
        self.left_to_triton.append(dispatcher.name)
        untimed = ", which takes its first config in frozen mode" if read_mode() == "frozen" else ""
        warn_or_log(f"{dispatcher.name} is left to Triton's own tuner{untimed}: {error}")
        return True


_active: Installation | None = None


def install(*, check: Mapping[str, Any] | bool | None = None) -> Installation:
    """Tune every kernel under `triton.autotune`, or a subclass of its `Autotuner`, with smarttune.

    It reaches kernels that were imported before the call and after. Calling it again gives the same installation.

    Parameters
    ----------
    check : dict or False, optional
        By kernel name, the `check=` of `optimize`: `{"layer_norm_bwd": {"scratch": False}}`. False compares nothing.

    Examples
    --------
    >>> with smarttune.install() as installation:
    ...     model(batch)
    >>> print(installation)
    """
    global _active
    is_by_name = isinstance(check, Mapping) and all(isinstance(name, str) for name in check)
    if not (is_by_name or isinstance(check, bool | None)):
        raise InputError(f'check must be False, or a dict such as {{"kernel": {{"out": False}}}}; got {check!r}')
    checks = {name: Checks.read(rules) for name, rules in check.items()} if isinstance(check, Mapping) else {}
    if _active is None:
        _active = Installation()
        _active._begin()
    _active._checks |= checks
    if isinstance(check, bool):
        _active._usual_checks = Checks.read(check)
    return _active


def is_installed() -> bool:
    return _active is not None


def uninstall() -> None:
    """Undo `install`, if it is in force."""
    if _active is not None:
        _active.undo()


class _AfterImport(importlib.abc.MetaPathFinder):
    """An import hook that calls a function once, as soon as a module has been imported."""

    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        if name != self._name:
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_then(module: Any) -> None:
            execute(module)
            self._then()

        spec.loader.exec_module = execute_then
        return spec
