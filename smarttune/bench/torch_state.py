"""The settings of torch that change what a user's function does, carried from the caller to its trials."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class TorchState:
    """The caller's grad mode, autocast, default dtype and device, and use of TF32."""

    device: torch.device
    has_grad: bool
    is_inference: bool
    autocast: torch.dtype | None
    default_dtype: torch.dtype
    default_device: torch.device
    allows_tf32: bool

    @classmethod
    def capture(cls, device: torch.device) -> "TorchState":
        autocast = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast
        defaults = torch.get_default_dtype(), torch.get_default_device()
        return cls(device, *modes, *defaults, torch.backends.cuda.matmul.fp32_precision == "tf32")

    def apply_to_process(self) -> None:
        torch.set_default_dtype(self.default_dtype)
        torch.set_float32_matmul_precision("high" if self.allows_tf32 else "highest")

    @contextlib.contextmanager
    def in_this_thread(self) -> Iterator[None]:
        """A backward pass stays in this thread too, where its launches can be followed."""
        with (
            torch.inference_mode(self.is_inference),
            torch.set_grad_enabled(self.has_grad),
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None, cache_enabled=False),
            contextlib.nullcontext() if self.default_device.type == "cpu" else self.default_device,
        ):
            yield

    @contextlib.contextmanager
    def seeded(self) -> Iterator[None]:
        """Give each call the same random numbers, and leave the generators as they were."""
        generators = [torch.default_generator]
        if self.device.type == "cuda":
            generators.append(torch.cuda.default_generators[self.device.index])
        with contextlib.ExitStack() as stack:
            for generator in generators:
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(0)
            yield
