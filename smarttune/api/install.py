"""`smarttune.install`: giving every `triton.autotune`d kernel smarttune's search. Imports neither torch nor Triton."""

import contextlib
import functools
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from smarttune.api.launch_hooks import following_launches
from smarttune.core.checks import Checks
from smarttune.core.config import format_config, stable_digest
from smarttune.core.errors import InputError, NothingLaunched, SettingError, warn_or_log
from smarttune.core.libraries import after_import
from smarttune.core.modes import CHECK, checked_mode, overriding_mode, read_mode
from smarttune.core.threads import fork_safe_lock
from smarttune.integrations.import_hooks import HOOKS
from smarttune.integrations.takeover import PRIVATE_API_ERRORS, Takeover
from smarttune.report.tally import Event, Kind, Tally
from smarttune.triton_compat.autotuner import (
    TUNER_MODULE,
    interception,
    keep_dynamo_out,
    plain_launches_to,
    stop_storing_results,
    tuners_diverted,
)

if TYPE_CHECKING:
    from triton.runtime import Autotuner

    from smarttune.dispatch.dispatcher import Dispatcher
    from smarttune.dispatch.plain import PlainKernel
    from smarttune.engine.events import Decision

_ATTRIBUTE = "_smarttune_dispatcher"
_KINDS: dict[str, Kind] = {"search": "search", "store": "store", "export": "store"}


@dataclass(eq=False)
class _InstallCall:
    """What one call of `install` has asked for."""

    mode: str | None
    checks: Mapping[str, Checks]
    usual_checks: Checks | None
    # "plain", and the names of other compilers.
    switches: set[str]
    thread: int = field(default_factory=threading.get_ident)
    has_block: bool = False


class Installation:
    """What `install` gives back. A `with` block undoes its own call of `install`. `print` it for a report.

    Attributes
    ----------
    kernels : list of str
        The kernels that got a config from smarttune, by a search or from the store. `len(kernels)` counts them.
    searches : int
        How many keys were searched.
    left_to_triton : list of str
        Kernels that smarttune could not take, each with a warning, and that Triton tuned itself.
    left_to_helion, left_to_inductor : list of str
        The same for those compilers. Of Inductor's generated kernels, only the first has a warning.
    """

    def __init__(self) -> None:
        self._checks: dict[str, Checks] = {}
        self._usual_checks = Checks()
        self._tally = Tally()
        self._takeovers = {compiler: Takeover(compiler, self._checks_of, self._tally) for compiler in HOOKS}
        # The calls of `install` that are in force, and what undoes their mode and each of their switches.
        self._calls: list[_InstallCall] = []
        self._mode = contextlib.ExitStack()
        self._switches: dict[str, contextlib.ExitStack] = {}
        self._unhookable: set[str] = set()
        self.left_to_triton = self._tally.left["Triton"]
        self.left_to_helion = self._tally.left["Helion"]
        self.left_to_inductor = self._tally.left["Inductor"]
        # By name, the tuners that have got a config.
        self._tuned: dict[str, list[Dispatcher]] = {}
        self._undoing = contextlib.ExitStack()
        self._is_listening = False
        self._refused: set[Dispatcher] = set()
        # With `plain`: what is kept for each jit function without a tuner, by its id.
        self._plain: dict[int, PlainKernel] | None = None

    @property
    def kernels(self) -> list[str]:
        return self._tally.kernels

    @property
    def searches(self) -> int:
        return self._tally.counts["search"]

    def undo(self) -> None:
        """New keys are Triton's to tune again. Known keys keep their winners."""
        global _active
        with _lock:
            if _active is self:
                _active = None
            self._follow([])
            self._undoing.close()

    def __enter__(self) -> "Installation":
        with _lock:
            call = self._latest_call(has_block=False)
            if call is not None:
                call.has_block = True
                call.thread = threading.get_ident()
        return self

    def __exit__(self, *_: object) -> None:
        """End the block's call of `install`, and those made inside the block."""
        with _lock:
            call = self._latest_call(has_block=True)
            if call is None:
                return
            place = self._calls.index(call)
            of_other_threads = [each for each in self._calls[place:] if each.thread != call.thread]
            remaining = self._calls[:place] + of_other_threads
            if remaining:
                self._follow(remaining)
            else:
                self.undo()

    def __str__(self) -> str:
        return str(self._tally)

    def _add(self, call: _InstallCall) -> None:
        if not self._calls:
            self._undoing.enter_context(after_import(TUNER_MODULE, self._patch))
            self._undoing.enter_context(
                after_import("triton", lambda: self._undoing.enter_context(following_launches()))
            )
        self._follow([*self._calls, call])

    def _latest_call(self, *, has_block: bool) -> _InstallCall | None:
        """The latest call of `install` in this thread, or failing that in any."""
        found = [each for each in self._calls if each.has_block == has_block]
        own = [each for each in found if each.thread == threading.get_ident()]
        return next(reversed(own or found), None)

    def _follow(self, calls: list[_InstallCall]) -> None:
        """Put just these calls in force. Where they differ, the later one holds."""
        mode = _mode_of(calls)
        if mode != _mode_of(self._calls):
            self._mode.close()
            if mode is not None:
                self._mode.enter_context(overriding_mode(mode))
        self._calls = calls
        self._checks = {name: checks for each in calls for name, checks in each.checks.items()}
        self._usual_checks = next((each.usual_checks for each in reversed(calls) if each.usual_checks), Checks())
        wanted = {switch for each in calls for switch in each.switches}
        for switch in self._switches.keys() - wanted:
            self._switches.pop(switch).close()
        for switch in sorted(wanted - self._switches.keys()):
            self._switches[switch] = contextlib.ExitStack()
            if switch == "plain":
                self._take_plain_launches()
            else:
                self._take_over(switch)

    def _take_over(self, compiler: str) -> None:
        for module, hooks in HOOKS[compiler].items():
            for hook in hooks:
                patch = functools.partial(self._patch_other, compiler, hook)
                self._switches[compiler].enter_context(after_import(module, patch))

    def _patch_other(self, compiler: str, hook: str) -> None:
        if hook in self._unhookable:
            return
        module, _, function = hook.partition(".")
        try:
            integration = importlib.import_module(f"smarttune.integrations.{module}")
            self._switches[compiler].enter_context(getattr(integration, function)(self._takeovers[compiler]))
        except PRIVATE_API_ERRORS as error:
            self._unhookable.add(hook)
            warn_or_log(f"{compiler} keeps its own tuner: {error}")

    def _patch(self) -> None:
        self._undoing.enter_context(tuners_diverted(self._run, self._time_config))
        keep_dynamo_out(Installation._run)
        if self._plain is not None:
            self._patch_plain()

    def _take_plain_launches(self) -> None:
        self._plain = {}
        self._switches["plain"].callback(setattr, self, "_plain", None)
        if TUNER_MODULE in sys.modules:
            self._patch_plain()

    def _patch_plain(self) -> None:
        self._switches["plain"].enter_context(plain_launches_to(self._plain_launcher))

    def _plain_launcher(self, function: Any) -> Callable[..., Any] | None:
        if _active is not self or self._plain is None:
            return None
        if id(function) not in self._plain:
            from smarttune.dispatch.plain import PlainKernel

            self._listen()
            keep_dynamo_out(PlainKernel.launch)
            self._plain[id(function)] = PlainKernel(function, self._checks_of, self._leave_plain)
        return self._plain[id(function)].launch

    def _leave_plain(self, name: str, error: Exception) -> None:
        self._tally.add(Event("left", name, "Triton"))
        warn_or_log(f"{name} keeps the options of this launch: {error}")

    def _checks_of(self, name: str) -> Checks:
        return self._checks.get(name, self._usual_checks)

    def _run(self, tuner: "Autotuner", args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dispatcher = self._dispatcher_of(tuner)
        if dispatcher is not None:
            try:
                return dispatcher.run(tuner, args, kwargs, tuner.configs)
            except NothingLaunched as error:
                self._leave_to_triton(dispatcher, error)
        if len(tuner.configs) > 1 and self._forbids_timing(tuner):
            # Triton would keep the untimed config on disk, as if it had won.
            stop_storing_results(tuner, self._undoing)
        return interception().tritons_run(tuner, *args, **kwargs)

    def _time_config(
        self, tuner: "Autotuner", args: tuple[Any, ...], kwargs: dict[str, Any], config: Any
    ) -> list[float] | None:
        dispatcher = self._dispatcher_of(tuner)
        if dispatcher is not None:
            try:
                return dispatcher.time_of(tuner, args, kwargs, config)
            except NothingLaunched as error:
                self._leave_to_triton(dispatcher, error)
        # If all configs tie, the first wins.
        return [0.0] * 3 if self._forbids_timing(tuner) else None

    def _forbids_timing(self, tuner: "Autotuner") -> bool:
        if _active is self and read_mode() == "strict":
            from smarttune.dispatch.strict import refusal
            from smarttune.triton_compat.tuners import tuner_name

            raise refusal(f"{tuner_name(tuner)} is left to Triton's own tuner, and so has no winner")
        return _active is self and (_fails_check(tuner) or read_mode() == "frozen")

    def _dispatcher_of(self, tuner: "Autotuner") -> "Dispatcher | None":
        if _active is not self:
            return None
        dispatcher: Dispatcher | None = tuner.__dict__.get(_ATTRIBUTE)
        if dispatcher is None or not self._is_listening:
            dispatcher = self._adopt(tuner)
        dispatcher.options.checks = self._checks.get(dispatcher.name, self._usual_checks)
        return None if dispatcher in self._refused else dispatcher

    def _adopt(self, tuner: "Autotuner") -> "Dispatcher":
        """Give the tuner a dispatcher. The imports are slow and bring torch, so they wait for a first launch."""
        from smarttune.dispatch.dispatcher import Dispatcher
        from smarttune.dispatch.lookup import TunerOptions

        self._listen()
        found: Dispatcher = tuner.__dict__.setdefault(_ATTRIBUTE, Dispatcher(tuner, TunerOptions(is_foreign=True)))
        return found

    def _listen(self) -> None:
        from smarttune.engine.events import Listener
        from smarttune.engine.session import SESSION

        keep_dynamo_out()  # torch may have been imported after Triton.
        with SESSION.lock_for(self):
            if not self._is_listening:
                self._undoing.enter_context(SESSION.listening(Listener(on_decision=self._count)))
                self._is_listening = True

    def _count(self, decision: "Decision") -> None:
        dispatcher: Any = decision.dispatcher
        if dispatcher is None or not dispatcher.options.is_foreign or decision.origin == "only":
            return
        same_name = self._tuned.setdefault(dispatcher.name, [])
        if dispatcher not in same_name:
            same_name.append(dispatcher)
        kind = "pending" if decision.is_pending else _KINDS.get(decision.origin, "guess")
        event = Event(kind, dispatcher.name, str(same_name.index(dispatcher)), stable_digest(dict(decision.key)))
        if decision.winner is not None and kind in ("search", "store"):
            event = event._replace(text=format_config(decision.winner.config), speedup=decision.winner.speedup)
        self._tally.add(event)
        if kind == "search" and decision.winner is not None and decision.winner.spills:
            text = f"{dispatcher.name}: a winner spills registers; see `smarttune explain {dispatcher.name}`"
            self._tally.add(Event("note", dispatcher.name, text=text))

    def _leave_to_triton(self, dispatcher: "Dispatcher", error: NothingLaunched) -> None:
        self._refused.add(dispatcher)
        self._tally.add(Event("left", dispatcher.name, "Triton"))
        untimed = ", which takes its first config in frozen mode" if read_mode() == "frozen" else ""
        warn_or_log(f"{dispatcher.name} is left to Triton's own tuner{untimed}: {error}")


def _mode_of(calls: list[_InstallCall]) -> str | None:
    return next((each.mode for each in reversed(calls) if each.mode), None)


def _fails_check(tuner: "Autotuner") -> bool:
    """Whether `sweep --check` is running. If so, it is told that this kernel has no winner."""
    from smarttune.engine.events import Decision
    from smarttune.engine.session import SESSION
    from smarttune.triton_compat.tuners import tuner_name

    is_checking = read_mode() == CHECK
    if is_checking:
        SESSION.announce(Decision(tuner_name(tuner), {}, {}, "fallback", reason="it is left to Triton's own tuner"))
    return is_checking


_active: Installation | None = None
_lock = fork_safe_lock()


def install(
    mode: str | None = None,
    *,
    check: Mapping[str, Any] | bool | None = None,
    plain: bool = False,
    helion: bool = False,
    inductor: bool = False,
) -> Installation:
    """Tune every kernel under `triton.autotune`, or a subclass of its `Autotuner`, with smarttune.

    It reaches kernels that were imported before the call and after. Calling it again gives the same installation,
    and adds to it. At the end of a `with` block, what was in force before its call is in force again.

    Parameters
    ----------
    mode : {"tune", "background", "frozen", "strict", "retune"}, optional
        The mode of every tuner that names none itself, in place of `SMARTTUNE_MODE`.
    check : dict or False, optional
        By kernel name, the `check=` of `optimize`: `{"layer_norm_bwd": {"scratch": False}}`. False compares nothing.
    plain : bool, default False
        Also search `num_warps`, `num_stages` and `maxnreg` for `@triton.jit` kernels that have no tuner. The options of
        the launch are the baseline, and give the reference output.
    helion : bool, default False
        Also tune Helion's kernels, unless they or `HELION_AUTOTUNER` name another tuner.
    inductor : bool, default False
        Also search wherever Inductor would tune under `torch.compile`: its matrix products, FlexAttention, and the
        kernels that it generates.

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
    switches = {"plain": plain, "Helion": helion, "Inductor": inductor}
    for name, is_on in switches.items():
        if not isinstance(is_on, bool):
            raise InputError(f"{name.lower()} must be True or False, got {is_on!r}")
    usual_checks = Checks.read(check) if isinstance(check, bool) else None
    call = _InstallCall(checked_mode(mode), checks, usual_checks, {name for name in switches if switches[name]})
    with _lock:
        if _active is None:
            _active = Installation()
        installation = _active
        installation._add(call)  # noqa: SLF001
    if TUNER_MODULE in sys.modules and "torch" in sys.modules:
        # The first search reports such trouble.
        with contextlib.suppress(SettingError, OSError):
            _start_compiler_early()
    return installation


def _start_compiler_early() -> None:
    """Start a compile worker if the store is empty, since even background mode then waits at the first kernel."""
    if read_mode() == "background":
        from smarttune.engine.session import SESSION
        from smarttune.triton_compat.compile_worker import COMPILER

        if SESSION.mode_of().name == "background" and SESSION.store.is_empty():
            SESSION.engine.start_early(COMPILER)


def is_installed() -> bool:
    return _active is not None


def uninstall() -> None:
    """Undo `install`, if it is in force."""
    if _active is not None:
        _active.undo()


@contextlib.contextmanager
def reaching_every_tuner(*, only_checks: bool) -> Iterator[None]:
    """Meanwhile, kernels under `triton.autotune` are reached too. A check has its process to itself."""
    with contextlib.ExitStack() as stack:
        if only_checks:
            stack.enter_context(overriding_mode(CHECK))
        if not is_installed():
            stack.enter_context(install())
        yield
