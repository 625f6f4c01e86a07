"""`smarttune.warmup`: one call of a function, with all its Triton kernels compiled together."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from smarttune.api.install import reaching_every_tuner
from smarttune.core.errors import InputError
from smarttune.dispatch.look_ahead import looking_ahead
from smarttune.engine.session import SESSION
from smarttune.triton_compat.compiler import compiler_hooks
from smarttune.triton_compat.cpu_launch import is_in_trial

P = ParamSpec("P")
T = TypeVar("T")


def warmup(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function(*args, **kwargs)` once and return its result, with its Triton kernels compiled in parallel.

    A fork of this process runs ahead of the call on tensors without data, and finds the launches to come, those of
    backward passes too. It has no effect on this process, on files or on other ranks. Where it cannot see further, the
    call is only slower. Kernels under `triton.autotune` are tuned as under `install`.

    Examples
    --------
    >>> smarttune.install()
    >>> loss = smarttune.warmup(train_step, model, batch)
    """
    if not callable(function):
        raise InputError(
            f"warmup takes a function and then its arguments, as in warmup(model, batch); got {type(function).__name__}"
        )
    call = functools.partial(function, *args, **kwargs)
    if SESSION.is_searching() or is_in_trial():
        return call()
    with reaching_every_tuner(only_checks=False):
        # Strict mode compiles nothing, and no worker has this process's hooks in the compiler.
        if SESSION.mode_of().name == "strict" or compiler_hooks():
            return call()
        with looking_ahead(call, getattr(function, "__name__", type(function).__name__)):
            return call()
