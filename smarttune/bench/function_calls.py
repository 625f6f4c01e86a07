"""How a checked call of a user's function can end."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from smarttune.core.backend import Outlines


@dataclass(frozen=True)
class MissingBinary:
    """What a compile worker needs to build the binary of a launch. The kernel and its specialisation are pickled."""

    kernel: bytes
    specialisation: bytes
    # The kernel's module and qualified name.
    place: tuple[str, str]


@dataclass
class Unready(Exception):
    """The signal that a function's call lacks something that only the caller can provide."""

    missing: Mapping[str, MissingBinary] = field(default_factory=dict)
    returned: Outlines = field(default_factory=dict)
    # A namespace of `torch.ops` in which the worker lacks an operator.
    lacks_operators: str = ""
    # Modules that the call has imported, and that must get the program's state before it does.
    lacks_state_of: tuple[str, ...] = ()
    # Why only the caller's process can make the call.
    needs_caller: str = ""
    # The call has ruined the worker's context.
    has_ruined_context: bool = False
    # A tensor of the unfinished call lives on, as in a library's cache, with values that no kernel has computed.
    has_left_garbage: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Unready, (), vars(self)


class FunctionFailed(Exception):
    """The error of a user's function, as text with its traceback. The error itself is the cause."""


@dataclass(frozen=True)
class Observed:
    """What a checked call of a function has shown."""

    returned: Outlines = field(default_factory=dict)
    # The addresses of the tensors that a kernel or a torch operation may have written.
    written: frozenset[int] = frozenset()
    # The coarsest float type among its tensors.
    precision: str = "float64"
    reads_on_host: bool = False
    # The function in the state in which the call has left it.
    instance: Any = None
    # The `Roundings` of the call.
    roundings: Any = None
