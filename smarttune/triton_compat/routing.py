"""Taking over every launch of a jit function while a user's function runs, whichever kernels it may reach."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from triton import JITFunction
from triton.runtime.interpreter import InterpretedFunction

from smarttune.triton_compat.autotuner import keep_dynamo_out
from smarttune.triton_compat.patches import PATCH_LOCK


class Route(Protocol):
    """What gets the launches. Those that it makes itself go to Triton."""

    def launch(
        self, kernel: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool
    ) -> Any:
        """Stands in for `kernel.run`."""

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """Around a search that a tuner inside the function runs."""


class _Routes:
    """The routes in force, and the patches of Triton's `run` that last as long as there are any."""

    def __init__(self) -> None:
        # By thread, or under None for all threads that have no entry. An entry of None is a thread without a route.
        self.by_thread: dict[int | None, Route | None] = {}
        self._tritons_runs: dict[type[Any], Callable[..., Any]] = {}

    @contextlib.contextmanager
    def entry(self, thread: int | None, route: Route | None) -> Iterator[None]:
        with PATCH_LOCK:
            if not self.by_thread:
                self._tritons_runs = {JITFunction: JITFunction.run, InterpretedFunction: InterpretedFunction.run}
                for kind, run in self._tritons_runs.items():
                    kind.run = _through_route(run)
            before = {thread: self.by_thread[thread]} if thread in self.by_thread else {}
            self.by_thread[thread] = route
        try:
            yield
        finally:
            with PATCH_LOCK:
                del self.by_thread[thread]
                self.by_thread |= before
                if not self.by_thread:
                    for kind, run in self._tritons_runs.items():
                        kind.run = run


_ROUTES = _Routes()
# While this is empty, as it mostly is, a launch need not ask for its thread's route.
ROUTES: Mapping[int | None, Route | None] = _ROUTES.by_thread


@functools.lru_cache(maxsize=8)
def _through_route(tritons_run: Callable[..., Any]) -> Callable[..., Any]:
    def run(kernel: JITFunction, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if (route := current_route()) is None:
            return tritons_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        with _ROUTES.entry(threading.get_ident(), None):
            return route.launch(kernel, args, kwargs, grid, warmup)

    keep_dynamo_out(run)
    return run


def current_route() -> Route | None:
    return ROUTES.get(threading.get_ident(), ROUTES.get(None)) if ROUTES else None


def routed(route: Route, *, all_threads: bool = False) -> contextlib.AbstractContextManager[None]:
    return _ROUTES.entry(None if all_threads else threading.get_ident(), route)


@contextlib.contextmanager
def outside_route() -> Iterator[None]:
    """Around a search, whose own launches are none of the function's."""
    with contextlib.ExitStack() as stack:
        if (route := current_route()) is not None:
            stack.enter_context(route.paused())
            stack.enter_context(_ROUTES.entry(threading.get_ident(), None))
        yield
