"""What `sweep --check` is told of a key that has no current winner."""

from dataclasses import replace

import triton

from smarttune.dispatch.kernel_request import KernelRequest
from smarttune.dispatch.request import Request
from smarttune.session.events import EMPTY_GRID, Decision, why_not_current
from smarttune.session.session import SESSION


def explained(request: Request, config: triton.Config, guess: Decision) -> Decision:
    """The guess, with the reason why `tune` would search. An empty launch needs no winner, and never gets one."""
    if isinstance(request, KernelRequest):
        _, grid = request.call.resolve({**request.given, **config.all_kwargs()})
        if 0 in grid:
            return replace(guess, origin="only", winner=None, notes=(EMPTY_GRID,))
    space, search = request.config_set.digest, request.search_name + request.budget
    reason = why_not_current(SESSION.store, request.key, space, search, request.why_stale, request.effort)
    return replace(guess, reason=reason)
