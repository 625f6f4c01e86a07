"""A user's own compiler as a tunable."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from smarttune.bench.launch import Launch, map_leaves
from smarttune.bench.tensors import is_tensor
from smarttune.core.backend import CompiledConfig, Task
from smarttune.core.config import Config, config_key, digest
from smarttune.core.keys import StudyKey
from smarttune.triton_compat.packing import pack
from smarttune.tunables.config_set import ConfigSet
from smarttune.tunables.external_worker import ARTIFACT_FILE, BuildJob, build
from smarttune.tunables.on_device import DeviceTunable, Inputs, coarsest_float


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
        self._binaries, self._precision = tools.binaries, tools.precision or coarsest_float(inputs.arguments)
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
        return self._layout.view_pointer(leaf) if is_tensor(leaf) else self._layout.as_address(leaf) or leaf
