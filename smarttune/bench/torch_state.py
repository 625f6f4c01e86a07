"""The settings of a thread that change what a user's function does, carried from the caller to its trials."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch


@dataclass(frozen=True)
class TorchState:
    """The caller's grad mode, autocast and default device."""

    device: torch.device
    has_grad: bool
    is_inference: bool
    # For each type of device: whether autocast is on, and its dtype.
    autocast: dict[str, tuple[bool, torch.dtype]]
    default_device: torch.device

    @classmethod
    def capture(cls, device: torch.device) -> "TorchState":
        kinds = sorted({"cpu", device.type})
        autocast = {kind: (torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds}
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast
        return cls(device, *modes, torch.get_default_device())

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """A backward pass stays in this thread too, where its launches can be followed."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.is_inference))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            for kind, (is_on, dtype) in self.autocast.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled=is_on, cache_enabled=False))
            if self.default_device.type != "cpu":
                stack.enter_context(self.default_device)
            yield

    def seed(self) -> None:
        """Give the next call the same random numbers as every other."""
        torch.default_generator.manual_seed(0)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(0)
        random.seed(0)
        np.random.seed(0)
