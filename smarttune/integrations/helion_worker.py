"""Generating a config's source and compiling its kernels, in a worker that is a fork of the caller.

The host function is called on tensors without memory, which shows what it launches. That needs no GPU, so configs
compile while the timing worker is still starting. If the real call launches something else, that is compiled then.
"""

import ast
import contextlib
import gc
import hashlib
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from triton import JITFunction

from smarttune.calls.function_variables import with_tensors
from smarttune.core.backend import Binary, Compiled, Failure
from smarttune.core.config import Config
from smarttune.core.errors import describe
from smarttune.core.trial import Status
from smarttune.integrations.helion_source import HostFunction
from smarttune.torch_compat.state import describe_gpus_from_memory
from smarttune.triton_compat.compile_worker import compile_here, warm_up
from smarttune.triton_compat.compiler import Specialisation
from smarttune.triton_compat.cpu_launch import PrebuiltKernel
from smarttune.triton_compat.loading import build_launcher
from smarttune.triton_compat.patches import stand_in_driver
from smarttune.triton_compat.routing import routed
from smarttune.triton_compat.targets import Target

# Triton specialises a pointer on its remainder by this many bytes.
_ALIGNMENT = 16


@dataclass(frozen=True)
class Generated:
    """A config's source, and by name the binaries that it is likely to launch."""

    source: str
    kernels: Mapping[str, Binary]


@dataclass(frozen=True)
class Generator:
    """What a search's workers inherit from the caller."""

    source_of: Callable[[Config], str]
    host: HostFunction
    args: Sequence[Any]
    device: torch.device


# By search.
GENERATORS: dict[str, Generator] = {}


def generate(search: str, config: Config, target: Target | None = None) -> Compiled | Failure:
    """Only the source. A worker has no driver, so it gets the `target`."""
    began = time.perf_counter()
    try:
        with stand_in_driver(target) if target else contextlib.nullcontext():
            source = GENERATORS[search].source_of(config)
    except Exception as error:
        return Failure(Status.COMPILE_ERROR, describe(error))
    # It counts as cached, so that the compile-time model waits for the real compilation.
    return Compiled(Generated(source, {}), time.perf_counter() - began, cached=True)


def build(search: str, config: Config, target: Target) -> Compiled | Failure:
    """The source and its binaries."""
    began = time.perf_counter()
    generator = GENERATORS[search]
    generated = generate(search, config, target)
    if isinstance(generated, Failure):
        return generated
    source = generated.binary.source
    answers = dict[str, Compiled]()
    for name, (kernel, spec) in _launches_of(generator, source, target).items():
        if not isinstance(answer := compile_here(kernel, spec, target), Compiled):
            return answer
        answers[name] = answer
        if generator.device.type == "cuda" and target.backend == "cuda":
            # If this fails, the launch meets the error again and reports it.
            with contextlib.suppress(Exception):
                build_launcher(spec.plain_signature)
    if not answers:
        return generated
    slowest = max(answers.values(), key=lambda each: each.seconds)
    binary = Generated(source, {name: each.binary for name, each in answers.items()})
    seconds = max(slowest.seconds, time.perf_counter() - began)
    return replace(slowest, binary=binary, seconds=seconds, program=_program(source, answers.values()))


def _program(source: str, answers: Iterable[Compiled]) -> str:
    """A digest of the host function and its binaries. Many parameters change neither."""
    on_host = (node for node in ast.parse(source).body if not getattr(node, "decorator_list", None))
    # The number of stages is only for the compiler.
    found = hashlib.sha256(re.sub(r"num_stages=\d+", "", "\n".join(map(ast.unparse, on_host))).encode())
    for answer in answers:
        (file,) = (path for path in answer.binary.files.values() if path.endswith((".cubin", ".hsaco")))
        found.update(Path(file).read_bytes() + str(answer.shared_bytes).encode())
    return found.hexdigest()


class _Recorder:
    """A route that notes launches, and makes none."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.launches: dict[str, tuple[JITFunction, Specialisation]] = {}

    def launch(
        self, kernel: JITFunction, args: tuple[Any, ...], kwargs: dict[str, Any], grid: Any, warmup: bool
    ) -> None:
        prebuilt = PrebuiltKernel(kernel, self._target, lambda *_: None, on_gpu=True)
        spec = prebuilt.specialise(args, kwargs)
        self.launches[prebuilt.name_of(spec)] = prebuilt.function, spec

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


def _launches_of(generator: Generator, source: str, target: Target) -> dict[str, tuple[JITFunction, Specialisation]]:
    """Nothing, if the host function needs a tensor's values or its device."""
    recorder = _Recorder(target)
    try:
        with routed(recorder), torch.no_grad():
            generator.host(*with_tensors(generator.args, _without_memory), source=source)
    except Exception:
        return {}
    return recorder.launches


def _without_memory(tensor: torch.Tensor) -> torch.Tensor:
    offset = tensor.data_ptr() % _ALIGNMENT // tensor.element_size()
    storage = torch.empty(offset + tensor.untyped_storage().nbytes(), dtype=tensor.dtype, device="meta")
    return storage.as_strided(tensor.shape, tensor.stride(), offset)


# The current GPU's index, and the properties of all GPUs. A fork inherits them, and cannot ask CUDA itself.
_gpus: list[tuple[int, list[Any]]] = []


def remember_gpus() -> None:
    if torch.cuda.is_initialized():
        _gpus[:] = [
            (torch.cuda.current_device(), [*map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))])
        ]


def prepare_fork(search: str) -> None:
    """Have torch describe the GPUs from memory, and keep the collector from copying the caller's pages."""
    gc.freeze()
    for current, properties in _gpus:
        describe_gpus_from_memory(current, properties)
    generator = GENERATORS[search]
    for parts in generator.host.modules.values():
        vars(parts).update(with_tensors(vars(parts), _without_memory))
    generator.host.runtime.count_processors_of(generator.device)
    warm_up()
