"""The subject of a study, from a call."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import triton

from smarttune.bench.launch import is_descriptor, map_leaves
from smarttune.bench.tensors import Layout, dtype_name, is_tensor, unwrap
from smarttune.core.config import Plain, digest, plain
from smarttune.core.keys import Subject
from smarttune.triton_compat import private
from smarttune.tunables.call import Call
from smarttune.tunables.conditions import conditions_of


def identify(call: Call, layout: Layout, device: str, timer: str) -> Subject:
    parameters = call.parameters
    # In the kernel's order, so that it does not matter which arguments came by keyword.
    names = sorted(call.given, key=lambda name: (parameters[name].num if name in parameters else -1, name))
    constants = [name for name in names if name not in parameters or parameters[name].is_constexpr]
    key, specialisation, sizes = describe_arguments({name: call.given[name] for name in names}, constants, layout)
    conditions = conditions_of(call, {name: call.given[name] for name in constants})
    # Under other conditions, the binaries are others too.
    specialisation = digest(specialisation, conditions) if conditions else specialisation
    identity = call.name, call.source.digest, device, compiler_name(), timer
    return Subject(*identity, key, specialisation, sizes, conditions)


def describe_arguments(
    arguments: Mapping[str, Any], constants: Collection[str], layout: Layout
) -> tuple[dict[str, Plain], str, tuple[int, ...]]:
    """A subject's key, specialisation and sizes."""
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
    variables = "".join(f" {name}={value}" for name, value in sorted(private.compiler_variables().items()))
    return f"triton {triton.__version__}{variables}"
