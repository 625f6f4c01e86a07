"""A user's own compiler as a call to tune."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from smarttune.bench.launch import Launch, map_leaves
from smarttune.bench.tensors import is_tensor
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.external_worker import BuildJob, build
from smarttune.calls.on_device import DeviceCall, Inputs, coarsest_float
from smarttune.core.backend import CompiledConfig, Needs, Task
from smarttune.core.config import Config, config_key
from smarttune.core.keys import StudyKey
from smarttune.store.binaries import Binaries
from smarttune.triton_compat.shipping import pack


@dataclass(frozen=True)
class Toolchain:
    """A user's compiler: its two functions, and where its binaries are."""

    compile: Callable[..., Any]
    load: Callable[..., Any]
    binaries: Binaries
    # The coarsest float type inside its kernels, if the user has named it.
    precision: str | None


class ExternalCall(DeviceCall):
    """An operation that a user's own functions compile and launch."""

    has_functions = True

    def __init__(self, study_key: StudyKey, config_set: ConfigSet, inputs: Inputs, tools: Toolchain) -> None:
        self.name = study_key.kernel
        self.study_key = study_key
        self.config_set = config_set
        self.load(inputs)
        self._compile = pack(tools.compile, f"{self.name}'s compile")
        self._load = pack(tools.load, f"{self.name}'s load")
        self._binaries = tools.binaries
        self._precision = tools.precision or coarsest_float(inputs.arguments)
        detached = {name: map_leaves(value, self._detach, name) for name, value in inputs.arguments.items()}
        self._arguments = pack(detached, "args")

    def builds(self, config: Config) -> Needs:
        job = BuildJob(self._compile, config, self._binaries, self._precision, self._environment)
        name = str(self._binaries.folder_of(config))
        return Needs({name: Task(build, (job,), name=name)}, is_whole=True)

    def launch_of(self, compiled: CompiledConfig) -> Launch:
        return Launch(config_key(compiled.config), compiled.binary, (1, 1, 1), self._arguments, (), code=self._load)

    def is_compiled(self, config: Config) -> bool:
        return self._binaries.has_record(config)

    def has_binaries(self) -> bool:
        return not self._binaries.is_empty()

    def _detach(self, leaf: Any, name: str) -> Any:
        return self._layout.view_pointer(leaf) if is_tensor(leaf) else self._layout.as_address(leaf) or leaf
