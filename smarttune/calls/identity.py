"""What a kernel's stored results are filed under, and the further conditions under which they hold."""

import contextlib
import enum
import functools
import hashlib
import inspect
import numbers
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from smarttune.bench.launch import is_descriptor, map_leaves
from smarttune.bench.tensors import dtype_name, is_tensor, unwrap
from smarttune.calls.kernel_arguments import BoundKernel
from smarttune.core.concealing import Concealed, concealed_name, strings_in, text_digest_of
from smarttune.core.config import Plain, digest, plain, stable_digest
from smarttune.core.fingerprints import exact, fingerprint, inexact_values
from smarttune.core.keys import TensorEntry
from smarttune.triton_compat.compiler import compiler_hooks, compiler_switches, compiler_variables, override_folder

# These change the binary. Triton's own list of such variables, which is part of the compiler's name, lacks them.
_VARIABLES = (
    *("TRITON_DEBUG", "TRITON_INSTRUMENTATION_MODE", "TRITON_OVERRIDE_ARCH", "TRITON_MOCK_PTX_VERSION"),
    *("PTXAS_OPTIONS", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH"),
    *("TRITON_PASS_PLUGIN_PATH", "TRITON_PLUGIN_PATHS", "AMDGCN_USE_BUFFER_ATOMICS", "AMDGCN_SCALARIZE_PACKED_FOPS"),
)
# Values that a key has as they print. Any other might hold a string, and is concealed.
_SHOWN = (type(None), numbers.Number, np.bool_, enum.Enum, tl.dtype, torch.dtype, torch.device)
_FLAGS = {"0": "", "false": "", "off": "", "no": "", "true": "1", "on": "1", "yes": "1"}


def ordered_arguments(call: BoundKernel) -> tuple[dict[str, Any], list[str]]:
    """The arguments, and the names of the constant ones."""
    parameters = call.parameters
    # The names are put in the kernel's order, so that it does not matter which arguments came by keyword.
    names = sorted(call.given.keys() - parameters.keys()) + [name for name in parameters if name in call.given]
    constants = [name for name in names if name not in parameters or parameters[name].is_constexpr]
    return {name: call.given[name] for name in names}, constants


def describe_arguments(
    arguments: Mapping[str, Any], constants: Collection[str], is_address: Callable[[Any], object]
) -> tuple[dict[str, Plain], str, tuple[int, ...]]:
    """A study's key, specialisation and sizes."""
    key: dict[str, Plain] = {}
    traits: dict[str, Any] = {}
    sizes: list[int] = []

    def note(leaf: Any, name: str, *, constant: bool) -> None:
        if is_tensor(leaf):
            view = unwrap(leaf)
            aligned = leaf.data_ptr() % 16 == 0
            strides = () if view.is_contiguous() else view.stride()
            key[name] = str(TensorEntry(dtype_name(leaf), view.shape, strides, aligned))
            traits[name] = dtype_name(leaf), aligned
            sizes.extend(view.shape)
        elif constant or not isinstance(leaf, int | float):
            key[name] = value = _described(leaf, is_constant=constant)
            traits[name] = getattr(value, "in_clear", value)
        elif isinstance(leaf, float) or is_address(leaf):
            # Scales, rates and addresses change from run to run, and do not move the time.
            key[name] = traits[name] = "float" if isinstance(leaf, float) else "address"
        else:
            key[name] = plain(leaf)
            traits[name] = leaf == 1, leaf % 16 == 0, abs(leaf) >= 1 << 31

    for name, value in arguments.items():
        map_leaves(value, functools.partial(note, constant=name in constants), name)
        if is_descriptor(value):
            key[name] = f"descriptor{list(value.shape)} of {key[name]}"
    return {concealed_name(name): value for name, value in key.items()}, digest(traits), tuple(sizes)


def _described(value: Any, *, is_constant: bool) -> Plain:
    """What stands in a key for a value that is no tensor. It shows no string, and no other value has the same.

    Constants that print alike are told apart by the condition "constants".
    """
    if isinstance(value, Concealed):
        return value
    if isinstance(value, _SHOWN) or (callable(value) and hasattr(value, "__name__")):
        return exact(value) if inspect.isfunction(value) and not is_constant else plain(value)
    strings = strings_in(value)
    if is_constant and not strings and type(value).__module__.startswith("triton."):
        return plain(value)
    if is_constant or _prints_in_full(value, depth=4):
        text = str(plain(value))
        return Concealed(text_digest_of(text), in_clear=text, strings=strings)
    whole = fingerprint(value, by_bytecode=True) if isinstance(value, list | dict | set) else exact(value)
    return Concealed(f"{type(value).__name__}#{stable_digest(whole)}", strings=strings)


def _prints_in_full(value: Any, depth: int) -> bool:
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(_prints_in_full(item, depth - 1) for item in items)
    return type(value) in (bool, int, float, str, bytes, type(None)) or isinstance(value, PurePath)


def compiler_name() -> str:
    variables = "".join(f" {name}={value}" for name, value in sorted(compiler_variables().items()))
    return f"triton {triton.__version__}{variables}"


def conditions_of(call: BoundKernel, constants: Mapping[str, Any]) -> dict[str, str]:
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


def heuristic_values(call: BoundKernel, tuned: Mapping[str, Any]) -> str | None:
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
