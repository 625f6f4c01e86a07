"""Launching a user's function on the copies, which it sees as torch tensors."""

import functools
import pickle
import signal
from collections.abc import Callable
from typing import Any

from smarttune.bench.device import Memory, host_bytes
from smarttune.bench.launch import Launch, map_leaves


def load_function(load: Callable[[Any], Any], artifact: bytes) -> Callable[..., Any]:
    function: Callable[..., Any] = load(pickle.loads(artifact))
    if not callable(function):
        raise TypeError(f"load must give the function that launches, and gave {function!r}")
    return function


class Functions:
    """Each is loaded once."""

    def __init__(self, *, on_gpu: bool, can_abandon: bool) -> None:
        self._on_gpu, self._can_abandon = on_gpu, can_abandon
        self._loaded: dict[str, Callable[..., Any]] = {}

    def bind(self, launch: Launch, arguments: dict[str, Any], timeout: float) -> Callable[[], None]:
        if launch.key not in self._loaded:
            self._loaded[launch.key] = load_function(pickle.loads(launch.code), launch.binary.artifact or b"")
        values = [map_leaves(value, self._as_tensor, name) for name, value in arguments.items()]
        call = functools.partial(self._loaded[launch.key], *values)
        return functools.partial(_call_or_die, call, timeout) if self._can_abandon else call

    def close(self) -> None:
        if self._loaded and self._on_gpu:
            import torch

            self._loaded.clear()
            torch.cuda.empty_cache()

    def _as_tensor(self, leaf: Any, name: str) -> Any:
        import torch

        from smarttune.bench.pointers import device_bytes

        if not isinstance(leaf, Memory) or leaf.view is None:
            return leaf
        view, dtype = leaf.view, getattr(torch, leaf.dtype)
        on_gpu = self._on_gpu and not view.on_host
        if not view.size:
            return torch.empty(view.shape, dtype=dtype, device="cuda" if on_gpu else "cpu")
        if on_gpu:
            content = device_bytes(leaf.address, view.size)
        else:
            content = torch.from_numpy(host_bytes(leaf.address, view.size))
        return content.view(dtype).as_strided(view.shape, view.strides)


def _call_or_die(call: Callable[[], Any], timeout: float) -> None:
    """Native code that never returns runs no handler of Python's, so the alarm is left to end the worker."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_REAL, timeout)
    try:
        call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
