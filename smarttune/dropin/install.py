"""`smarttune.install`: giving every `triton.autotune`d kernel smarttune's search. Imports neither torch nor Triton."""

import functools
import importlib.abc
import importlib.util
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

from smarttune.core.errors import InputError, SettingError, TuningError, UnsupportedError, warn
from smarttune.core.settings import read_mode
from smarttune.dropin.engine import Engine, Options
from smarttune.result import NoValidConfigError

_TUNER_MODULE = "triton.runtime.autotuner"
_ENGINE = "_smarttune_engine"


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
        self.left_to_triton: list[str] = []
        self._tuned: dict[Engine, None] = {}
        self._choices: Counter[str] = Counter()
        self._patches: list[tuple[type, str, Any, Any]] = []
        self._finder: _AfterImport | None = None
        self._refused: set[Engine] = set()

    @property
    def kernels(self) -> list[str]:
        return [engine.name for engine in self._tuned]

    @property
    def searches(self) -> int:
        return self._choices["searched"]

    def undo(self) -> None:
        """New keys are Triton's to tune again. Known keys keep their winners."""
        global _active
        if _active is self:
            _active = None
        if self._finder in sys.meta_path:
            sys.meta_path.remove(self._finder)
        for owner, name, original, ours in self._patches:
            # If a library has wrapped ours meanwhile, ours stays, and passes calls on.
            if vars(owner).get(name) is ours:
                setattr(owner, name, original)

    def __enter__(self) -> "Installation":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __str__(self) -> str:
        count, stored = len(self._tuned), self._choices["stored"]
        text = f"smarttune tuned {count} kernel{'s' * (count != 1)}: {self.searches} searched, {stored} from the store"
        if self._choices["guessed"]:
            text += f", {self._choices['guessed']} without a stored winner"
        return text + (f"; left to Triton: {', '.join(self.left_to_triton)}" if self.left_to_triton else "")

    def _begin(self) -> None:
        if _TUNER_MODULE in sys.modules:
            self._patch()
        else:
            # A script may set TRITON_INTERPRET or the like before it imports Triton.
            self._finder = _AfterImport(_TUNER_MODULE, self._patch)
            sys.meta_path.insert(0, self._finder)

    def _patch(self) -> None:
        owner = sys.modules[_TUNER_MODULE].Autotuner
        tritons_run, tritons_bench = owner.run, owner._bench

        def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
            engine = self._engine(tuner)
            if engine is None:
                return tritons_run(tuner, *args, **kwargs)
            try:
                return engine.run(tuner, args, kwargs, tuner.configs)
            except Exception as error:
                if not self._gives_up(engine, error):
                    raise
            return tritons_run(tuner, *args, **kwargs)

        def bench(tuner: Any, *args: Any, config: Any, **kwargs: Any) -> Any:
            """Reached by subclasses whose `run` is all their own."""
            engine = self._engine(tuner)
            if engine is not None:
                from smarttune.dropin.answering import answer

                try:
                    return answer(tuner, engine, args, kwargs, config)
                except Exception as error:
                    if not self._gives_up(engine, error):
                        raise
            return tritons_bench(tuner, *args, config=config, **kwargs)

        for name, original, ours in (("run", tritons_run, run), ("_bench", tritons_bench, bench)):
            setattr(owner, name, functools.wraps(original, updated=())(ours))
            self._patches.append((owner, name, original, ours))

    def _engine(self, tuner: Any) -> Engine | None:
        if _active is not self:
            return None
        engine: Engine | None = tuner.__dict__.get(_ENGINE)
        if engine is None:
            engine = tuner.__dict__.setdefault(_ENGINE, Engine(tuner, Options(), foreign=True))
        engine.on_choice = _count
        return None if engine in self._refused else engine

    def _gives_up(self, engine: Engine, error: Exception) -> bool:
        """Only where nothing was launched, and Triton may yet succeed."""
        if not isinstance(error, TuningError) or isinstance(error, SettingError) or read_mode() == "frozen":
            return False
        if isinstance(error, NoValidConfigError):
            if any(trial.status not in ("compile_error", "compile_timeout") for trial in error.trials):
                return False
        elif not isinstance(error, InputError | UnsupportedError):
            return False
        self._refused.add(engine)
        self.left_to_triton.append(engine.name)
        warn(f"{engine.name} is left to Triton's own tuner: {error}")
        return True


_active: Installation | None = None


def install() -> Installation:
    """Tune every kernel under `triton.autotune`, or a subclass of its `Autotuner`, with smarttune.

    It reaches kernels that were imported before the call and after. Calling it again gives the same installation.

    Examples
    --------
    >>> with smarttune.install() as installation:
    ...     model(batch)
    >>> print(installation)
    """
    global _active
    if _active is None:
        _active = Installation()
        _active._begin()
    return _active


def is_installed() -> bool:
    return _active is not None


def uninstall() -> None:
    """Undo `install`, if it is in force."""
    if _active is not None:
        _active.undo()


def _count(engine: Engine, how: str) -> None:
    if _active is not None and how != "only":
        _active._tuned[engine] = None
        _active._choices[how] += 1


class _AfterImport(importlib.abc.MetaPathFinder):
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
