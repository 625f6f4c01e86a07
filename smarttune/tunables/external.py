"""A user's own compiler as a tunable."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from smarttune.bench.compare import coarsest
from smarttune.bench.launch import Launch, View, map_leaves
from smarttune.bench.tensors import dtype_name, is_tensor, named_tensors, span_bytes, unwrap
from smarttune.core.backend import CompiledConfig, Task
from smarttune.core.config import Config, config_key, digest
from smarttune.core.keys import StudyKey
from smarttune.triton_compat.packing import pack
from smarttune.tunables.config_set import ConfigSet
from smarttune.tunables.external_worker import ARTIFACT_FILE, BuildJob, build
from smarttune.tunables.on_device import DeviceTunable, Inputs


@dataclass(frozen=True)
class Toolchain:
    """A user's compiler: its two functions, and the folder in which each config gets a folder for its binary."""

    compile: Callable[..., Any]
    load: Callable[..., Any]
    binaries: Path
    # The coarsest float type inside its kernels, if the user has named it.
    precision: str | None


class ExternalTunable(DeviceTunable):
    """An operation that a user's own functions compile and launch."""

    has_functions = True

    def __init__(self, study_key: StudyKey, config_set: ConfigSet, inputs: Inputs, tools: Toolchain) -> None:
        super().__init__(study_key, config_set, inputs)
        self._compile = pack(tools.compile, f"{self.name}'s compile")
        self._load = pack(tools.load, f"{self.name}'s load")
        self._binaries, self._precision = tools.binaries, tools.precision or _coarsest_float(inputs.arguments)
        detached = {name: map_leaves(value, self._detach, name) for name, value in inputs.arguments.items()}
        self._arguments = pack(detached, "args")

    def compile_task(self, config: Config) -> Task:
        return Task(build, (BuildJob(self._compile, config, self._folder(config), self._precision, self._environment),))

    def launch_of(self, compiled: CompiledConfig) -> Launch:
        return Launch(config_key(compiled.config), compiled.binary, (1, 1, 1), self._arguments, (), code=self._load)

    def is_compiled(self, config: Config) -> bool:
        return (self._folder(config) / ARTIFACT_FILE).exists()

    def has_binaries(self) -> bool:
        return any(self._binaries.glob(f"*/{ARTIFACT_FILE}"))

    def _folder(self, config: Config) -> Path:
        return self._binaries / digest(config_key(config))

    def _detach(self, leaf: Any, name: str) -> Any:
        if not is_tensor(leaf):
            return self._layout.as_address(leaf) or leaf
        base = unwrap(leaf)
        view = View(tuple(base.shape), tuple(base.stride()), span_bytes(base), on_host=not base.is_cuda)
        return replace(self._layout.pointer(leaf), view=view)


def _coarsest_float(arguments: Mapping[str, Any]) -> str:
    """There is no IR to read, so the arguments set the tolerance. fp8 inputs count as they do in a Triton kernel."""
    names = (dtype_name(tensor) for _, tensor in named_tensors(arguments))
    return coarsest("float64", *("bfloat16" if name.startswith("float8") else name for name in names))
