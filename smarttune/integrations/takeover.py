"""What an installation shares with its tuner for another compiler. Imports neither torch nor Triton."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from smarttune.core.checks import Checks
from smarttune.core.config import Config, plain_config
from smarttune.core.errors import UnsupportedError, warn_or_log
from smarttune.core.trial import Status, Trial, has_new_results
from smarttune.report.tally import Event, Kind, Tally

if TYPE_CHECKING:
    from smarttune.engine.call import Call
    from smarttune.engine.result import Outcome

# What a hook meets in a release whose private API has changed.
PRIVATE_API_ERRORS = (ImportError, AttributeError, LookupError, TypeError, ValueError, UnsupportedError)


@contextlib.contextmanager
def hooked(owner: object, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile, calls of the owner's function go to `hook`, which gets that function as its first argument.

    The hook gets all required arguments by position, however they were passed.
    Entering it raises `UnsupportedError` if the owner has no such function.
    """
    found = vars(owner).get(name)
    original = found.__func__ if isinstance(found, staticmethod) else found
    is_active = True
    if not inspect.isfunction(original):
        raise UnsupportedError(f"{getattr(owner, '__name__', owner)} has no function {name} in this release")

    parameters = inspect.signature(original).parameters.values()
    required = [
        each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty
    ]

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs:
            args += tuple(map(kwargs.pop, itertools.takewhile(kwargs.__contains__, required[len(args) :])))
        return hook(original, *args, **kwargs) if is_active else original(*args, **kwargs)

    ours = call if found is original else staticmethod(call)
    setattr(owner, name, ours)
    try:
        yield
    finally:
        is_active = False
        # If a library has wrapped ours meanwhile, it has to stay. It then passes all calls on.
        if vars(owner)[name] is ours:
            setattr(owner, name, found)


def if_this_torch_allows() -> contextlib.AbstractContextManager[None]:
    """Around work that only saves time. The search does without it if the private API has changed."""
    return contextlib.suppress(*PRIVATE_API_ERRORS)


def trial_to_keep(trials: Sequence[Trial], winner: Trial, doubt: str) -> Trial:
    """Another compiler's cache has no place for a doubt, so a doubted winner gives way to that compiler's config."""
    baselines = (trial for trial in trials if trial.is_baseline and trial.status is Status.OK)
    return next(baselines, winner) if doubt else winner


@dataclass
class Takeover:
    """The user's checks for another compiler's kernels, and the record of what became of those."""

    compiler: str
    checks_of: Callable[[str], Checks] = lambda name: Checks()
    tally: Tally = field(default_factory=Tally)
    _warned: set[str] = field(default_factory=set)

    def count(self, kind: Kind, name: str, text: str = "") -> None:
        self.tally.add(Event(kind, name, self.compiler, text=text))

    def leave(self, name: str, message: str, topic: str = "") -> None:
        """Record a kernel that smarttune cannot tune. Each `topic`, which by default is the message, warns once."""
        self.count("left", name)
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            warn_or_log(message)

    def keep(self, call: "Call", outcome: "Outcome", reason: str) -> Config:
        """Announce how a search has ended, and give the config that the compiler is to keep."""
        from smarttune.engine.events import Decision
        from smarttune.engine.session import SESSION

        result = outcome.result
        kept = trial_to_keep(result.trials, outcome.trial, outcome.winner.doubt)
        self.count("search", call.name)
        if kept is outcome.trial and (result.speedup or 1.0) > 1:
            self.count("note", call.name, f"{call.name}: {result.speedup:.2f}x over {self.compiler}'s config")
        key = call.study_key.key if result.study else {}
        decision = Decision(call.name, key, plain_config(kept.config), "store", reason=reason)
        if has_new_results(result.trials):
            decision = replace(decision, origin="search", seconds=sum(result.breakdown.values()), spills=kept.spills)
        SESSION.announce(decision)
        return kept.config
