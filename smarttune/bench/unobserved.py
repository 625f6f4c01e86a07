"""Keeping a search out of sight of the program that it interrupts."""

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy as np
import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from smarttune.core.errors import InputError, UnsupportedError
from smarttune.core.threads import SEARCH_THREAD


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Hide this thread's torch operations from whatever records or counts the program's own.

    Checkpointing replays a block, and expects the same operations and saved tensors as before, with none of a search.
    Tracers and flop counters must not see them either. Autocast would cache a weight's cast without its gradient.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_current_modes())
        stack.enter_context(_without_function_modes())
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        # Only the innermost hooks are called. Where hooks are forbidden, there are none to hide from.
        with contextlib.suppress(RuntimeError):
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved))
        if torch.jit.is_tracing():
            stack.callback(torch._C._set_tracing_state, torch._C._get_tracing_state())
            torch._C._set_tracing_state(None)
        yield


@contextlib.contextmanager
def _without_function_modes() -> Iterator[None]:
    """Leave the program's torch function modes. The default device is such a mode too, and stays, as do our own."""
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]
    kept = [mode for mode in modes if isinstance(mode, DeviceContext) or type(mode).__module__.startswith("smarttune.")]
    for mode in kept:
        torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        for _ in kept:
            torch._C._pop_torch_function_stack()
        for mode in modes:
            torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Put back the random numbers that a user's callback draws during a trial.

    A background search puts nothing back, since that would also repeat what the program has drawn meanwhile.
    """
    with contextlib.ExitStack() as stack:
        if threading.current_thread().name != SEARCH_THREAD:
            generators = [torch.default_generator]
            if torch.cuda.is_initialized():
                generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
            for generator in generators:
                stack.callback(generator.set_state, generator.get_state())
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
        yield


def has_no_data(arguments: object, name: str) -> bool:
    """Whether a call is only being traced or measured: on fake or meta tensors, or in a mode that makes them.

    Raises for the tensors of a transform such as `torch.vmap`, which have data that cannot be copied.
    """
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    is_faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    if is_faking or any(tensor.is_meta or is_fake(tensor) for tensor in tensors):
        return True
    if any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors)):
        raise UnsupportedError(f"{name} cannot be tuned inside a transform of torch.func: call it once outside first")
    return False


def require_data(arguments: object) -> None:
    """Refuse what looks like a tensor on the CPU or a GPU, and has no values to copy."""
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
    is_all_meta = bool(tensors) and all(tensor.is_meta for tensor in tensors)
    if has_no_data(tensors, "this call") and (is_all_meta or any(map(is_fake, tensors))):
        raise InputError("nothing can be tuned on fake or meta tensors, since trials need their values")
