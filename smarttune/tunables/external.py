"""Turns a config of a user's compiler into plain data for the workers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from smarttune.bench.compare import TOLERANCE
from smarttune.bench.launch import Launch, View, map_leaves
from smarttune.bench.machine import Machine
from smarttune.bench.output_rules import OutputRules
from smarttune.bench.tensors import Layout, dtype_name, is_tensor, named_tensors, span_bytes, unwrap
from smarttune.core.backend import CompiledConfig, Task
from smarttune.core.config import Config, config_key, digest
from smarttune.triton_compat.packing import pack
from smarttune.tunables.external_worker import ARTIFACT_FILE, BuildJob, build
from smarttune.tunables.on_device import DeviceTunable


class ExternalTunable(DeviceTunable):
    has_functions = True

    def __init__(
        self,
        name: str,
        functions: tuple[Callable[..., Any], Callable[..., Any]],
        binaries: Path,
        precision: str | None,
        arguments: Mapping[str, Any],
        layout: Layout,
        machine: Machine,
        rules: OutputRules,
        timer: str,
    ) -> None:
        """`functions` are the one that compiles and the one that loads. `binaries` gets a folder for each config."""
        super().__init__(name, layout, machine, rules, timer)
        self._compile, self._load = pack(functions[0], f"{name}'s compile"), pack(functions[1], f"{name}'s load")
        self._binaries, self._precision = binaries, precision or _coarsest_float(arguments)
        self._arguments = pack(
            {name: map_leaves(value, self._detach, name) for name, value in arguments.items()}, "args"
        )

    def compile_task(self, config: Config) -> Task:
        return Task(build, (BuildJob(self._compile, config, self._folder(config), self._precision, self._environment),))

    def launch_of(self, candidate: CompiledConfig) -> Launch:
        return Launch(config_key(candidate.config), candidate.binary, (1, 1, 1), self._arguments, (), code=self._load)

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
    floats = ["bfloat16" if name.startswith("float8") else name for name in names]
    return max((name for name in floats if name in TOLERANCE), key=TOLERANCE.__getitem__, default="float64")
