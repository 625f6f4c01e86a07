"""How long a binary will take to compile, from the kernel's source and the launch's constants.

Triton unrolls an operation on a tile into one instruction for each element that a thread holds. So the seconds are a
weighted sum of the number of operations, and of their elements per thread. `models/README.md` has the accuracy.
"""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import triton.language as tl
from triton import JITFunction

from smarttune.calls.operation_counts import KINDS, count_operations
from smarttune.core.config import CONFIG_OPTIONS
from smarttune.core.errors import LOGGER
from smarttune.search.compile_model import read_priors
from smarttune.search.constants import DEFAULT_CONSTANTS
from smarttune.triton_compat.compiler import Specialisation
from smarttune.triton_compat.functions import parameters_of

_WARP_SIZE = 32


class Workload(NamedTuple):
    """What the model sees of a kernel with its constants: how many operations it has, and on how many elements.

    Both are in the order of `KINDS`.
    """

    elementwise: int = 0
    memory: int = 0
    reduction: int = 0
    scan: int = 0
    dot: int = 0
    elementwise_elements: int = 0
    memory_elements: int = 0
    reduction_elements: int = 0
    scan_elements: int = 0
    dot_elements: int = 0
    # The elements that are loaded or stored in a loop. Each further stage of the pipeline copies that code.
    pipelined_elements: int = 0

    def terms(self, num_warps: int, num_stages: int) -> dict[str, float]:
        """The terms of the model's sum, by name."""
        threads = _WARP_SIZE * max(num_warps, 1)
        terms = {name: count / threads if "elements" in name else count for name, count in self._asdict().items()}
        terms["pipelined_elements"] *= max(num_stages - 1, 0)
        unrolled = self.elementwise_elements + self.memory_elements + self.reduction_elements + self.scan_elements
        # Some passes of LLVM and ptxas take quadratic time.
        return terms | {"constant": 1.0, "elements_squared": (unrolled / threads) ** 2}

    def seconds(self, num_warps: int, num_stages: int, weights: Mapping[str, float]) -> float:
        terms = self.terms(num_warps, num_stages)
        return sum(weight * terms[name] for name, weight in weights.items())


_workloads: dict[Hashable, Workload] = {}


def predicted_seconds(function: JITFunction, spec: Specialisation) -> float:
    """The seconds that one binary is predicted to compile for."""
    return predicted_launch_seconds(function, spec.options | named_constants(function, spec))


def named_constants(function: JITFunction, spec: Specialisation) -> dict[str, Any]:
    """The arguments that are constants as a whole. Those inside tuples have no name."""
    return {function.arg_names[path[0]]: value for path, value in spec.constexprs.items() if len(path) == 1}


def predicted_launch_seconds(function: JITFunction, arguments: Mapping[str, Any]) -> float:
    """The same for a launch's arguments and options by name, with its defaults and the values of its heuristics."""
    if DEFAULT_CONSTANTS.fixed_compile_s is not None:
        return DEFAULT_CONSTANTS.fixed_compile_s
    num_warps, num_stages = (_option(arguments, name) for name in ("num_warps", "num_stages"))
    return workload_of(function, arguments).seconds(num_warps, num_stages, source_weights())


def workload_of(function: JITFunction, arguments: Mapping[str, Any]) -> Workload:
    """This takes a few milliseconds for each new set of constants."""
    constants = {}
    for name, parameter in parameters_of(function).items():
        value = arguments.get(name, ...)
        value = value.value if isinstance(value, tl.constexpr) else value
        if value is None or (parameter.is_constexpr and isinstance(value, int | str)):
            constants[name] = value
    key = function.fn.__code__, *constants.items()
    if key not in _workloads:
        _workloads[key] = _add_up(function, constants)
    return _workloads[key]


@functools.cache
def source_weights() -> dict[str, float]:
    return dict(read_priors()["source"])


def _option(arguments: Mapping[str, Any], name: str) -> int:
    value = arguments.get(name)
    return value if type(value) is int else int(CONFIG_OPTIONS[name])


def _add_up(function: JITFunction, constants: Mapping[str, Any]) -> Workload:
    try:
        counts = count_operations(function, constants)
    except Exception:
        # The source may not even compile, which is for the compiler to report.
        LOGGER.debug("cannot predict the compile time of %s", function.fn.__name__, exc_info=True)
        return Workload()
    operations = dict.fromkeys(KINDS, 0)
    elements = dict.fromkeys((*KINDS, "pipelined"), 0)
    for operation, count in counts.items():
        operations[operation.kind] += count
        elements[operation.kind] += count * operation.elements
        if operation.kind == "memory" and operation.is_in_loop:
            elements["pipelined"] += count * operation.elements
    return Workload(*operations.values(), *elements.values())
