"""What a kernel's stored results are filed under, and the further conditions under which they hold."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
import triton

from smarttune.bench.launch import is_descriptor, map_leaves
from smarttune.bench.machine import Machine
from smarttune.bench.tensors import Layout, dtype_name, is_tensor, unwrap
from smarttune.core.config import Plain, digest, plain
from smarttune.core.fingerprints import exact, fingerprint, inexact_values
from smarttune.core.keys import StudyKey
from smarttune.triton_compat.compiler import compiler_hooks, compiler_switches, compiler_variables, override_folder
from smarttune.tunables.call import Call

# These change the binary. Triton's own list of such variables, which is part of the compiler's name, lacks them.
_VARIABLES = (
    *("TRITON_DEBUG", "TRITON_INSTRUMENTATION_MODE", "TRITON_OVERRIDE_ARCH", "TRITON_MOCK_PTX_VERSION"),
    *("PTXAS_OPTIONS", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH"),
    *("TRITON_PASS_PLUGIN_PATH", "TRITON_PLUGIN_PATHS", "AMDGCN_USE_BUFFER_ATOMICS", "AMDGCN_SCALARIZE_PACKED_FOPS"),
)
_FLAGS = {"0": "", "false": "", "off": "", "no": "", "true": "1", "on": "1", "yes": "1"}


def identify(call: Call, layout: Layout, machine: Machine, timer: str) -> StudyKey:
    parameters = call.parameters
    # The names are put in the kernel's order, so that it does not matter which arguments came by keyword.
    names = sorted(call.given, key=lambda name: (parameters[name].num if name in parameters else -1, name))
    constants = [name for name in names if name not in parameters or parameters[name].is_constexpr]
    key, specialisation, sizes = describe_arguments({name: call.given[name] for name in names}, constants, layout)
    conditions = conditions_of(call, {name: call.given[name] for name in constants})
    # Other conditions give other binaries.
    specialisation = digest(specialisation, conditions) if conditions else specialisation
    identity = call.name, call.source.digest, machine.name, compiler_name(), timer
    return StudyKey(*identity, key, specialisation, sizes, conditions=conditions, architecture=machine.target.name)


def describe_arguments(
    arguments: Mapping[str, Any], constants: Collection[str], layout: Layout
) -> tuple[dict[str, Plain], str, tuple[int, ...]]:
    """A study's key, specialisation and sizes."""
    key: dict[str, Plain] = {}
    traits: dict[str, Any] = {}
    sizes: list[int] = []

    def note(leaf: Any, name: str, *, constant: bool) -> None:
        if is_tensor(leaf):
            view, aligned = unwrap(leaf), leaf.data_ptr() % 16 == 0
            strides = "" if view.is_contiguous() else f" strides {list(view.stride())}"
            key[name] = f"{dtype_name(leaf)}{list(view.shape)}{strides}{'' if aligned else ' unaligned'}"
            traits[name] = dtype_name(leaf), aligned
            sizes.extend(view.shape)
        elif constant or not isinstance(leaf, int | float):
            key[name] = traits[name] = plain(leaf)
        elif isinstance(leaf, float) or layout.as_address(leaf) is not None:
            # Scales, rates and addresses change from run to run, and do not move the time.
            key[name] = traits[name] = "float" if isinstance(leaf, float) else "address"
        else:
            key[name] = plain(leaf)
            traits[name] = leaf == 1, leaf % 16 == 0, abs(leaf) >= 1 << 31

    for name, value in arguments.items():
        map_leaves(value, functools.partial(note, constant=name in constants), name)
        if is_descriptor(value):
            key[name] = f"descriptor{list(value.shape)} of {key[name]}"
    return key, digest(traits), tuple(sizes)


def compiler_name() -> str:
    variables = "".join(f" {name}={value}" for name, value in sorted(compiler_variables().items()))
    return f"triton {triton.__version__}{variables}"


def conditions_of(call: Call, constants: Mapping[str, Any]) -> dict[str, str]:
    """What a time depends on besides its key. A stored result is used again only under the same conditions.

    `constants` are the arguments whose values are part of the key.
    """
    inexact = inexact_values(constants)
    found = {
        "variables": binary_variables(),
        "definitions": call.source.definitions,
        "heuristics": fingerprint(tuple(call.heuristics)) if call.heuristics else "",
        "constants": digest(inexact) if inexact else "",
    }
    return {name: value for name, value in found.items() if value}


def heuristic_values(call: Call, tuned: Mapping[str, Any]) -> str | None:
    """A digest of what the heuristics give for a config, or None if they need more than the tensors' shapes."""

    def without_memory(leaf: Any, name: str) -> Any:
        if not is_tensor(leaf):
            return leaf
        view = unwrap(leaf)
        return torch.empty_strided(view.shape, view.stride(), dtype=view.dtype, device="meta")

    arguments = {name: map_leaves(value, without_memory, name) for name, value in call.given.items()} | dict(tuned)
    try:
        for name, heuristic in call.heuristics:
            arguments[name] = heuristic(dict(arguments))
    except Exception:
        return None
    return outline_digest({name: arguments[name] for name, _ in call.heuristics})


def outline_digest(arguments: Mapping[str, Any]) -> str:
    """A digest of the arguments, in which a tensor counts by its dtype, shape and strides."""
    found = {}

    def note(leaf: Any, name: str) -> None:
        found[name] = (
            [dtype_name(leaf), *unwrap(leaf).shape, *unwrap(leaf).stride()] if is_tensor(leaf) else exact(leaf)
        )

    for name, value in arguments.items():
        map_leaves(value, note, name)
    return digest(found)


def binary_variables() -> str:
    """The settings of this process that change what is compiled, as text."""
    switches = {name: str(value) for name, value in compiler_switches().items() if value}
    values = {name: os.environ.get(name, "").strip() for name in _VARIABLES} | switches
    found = {name: _FLAGS.get(value.lower(), value) for name, value in values.items()}
    # A tool counts by its content, so that winners hold on a machine that has it in another place.
    found |= {name: file_digest(path)[:8] or path for name, path in values.items() if path and name.endswith("_PATH")}
    if hooks := compiler_hooks():
        found["hooks"] = fingerprint(tuple(hooks))
    if folder := override_folder():
        found["overrides"] = digest([file_digest(path) for path in sorted(Path(folder).glob("*/*"))])
    return " ".join(f"{name}={value}" for name, value in found.items() if value)


def file_digest(path: str | Path) -> str:
    with contextlib.suppress(OSError):
        found = Path(path).stat()
        return _content_digest(Path(path), found.st_size, found.st_mtime_ns)
    return ""


@functools.lru_cache(maxsize=256)
def _content_digest(path: Path, size: int, modified: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
