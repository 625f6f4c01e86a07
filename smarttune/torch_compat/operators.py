"""Seeing each operator that torch runs, and what the operator does with its arguments."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode

from smarttune.torch_compat.tensors import is_faking, is_wrapper
from smarttune.triton_compat.autotuner import keep_dynamo_out

# The operators behind `Tensor.to` and `Tensor.item`.
TO_COPY = "_to_copy"
READ_SCALAR = "_local_scalar_dense"


class OperatorMode(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode that passes each operator on real tensors to `run_operator`. Compiled code stays compiled."""

    supports_higher_order_operators = True

    def run_operator(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the operator. Its `name` has a namespace unless it is ATen's."""
        raise NotImplementedError

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        with _disable_current_modes():
            yield

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch would import Dynamo, which takes seconds."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or Dynamo would run compiled functions eagerly, now and from then on."""
        return True

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # DTensor works out shapes on fake tensors.
        if getattr(operator, "_schema", None) is None or is_faking():
            return operator(*args, **kwargs)
        if any(map(is_wrapper, types)):
            # The wrapper goes first, and its operations on the tensors inside come back here.
            return NotImplemented
        return self.run_operator(operator, operator._schema.name.removeprefix("aten::"), args, kwargs)


keep_dynamo_out(OperatorMode.__torch_dispatch__)


def is_in_operator_mode() -> bool:
    return isinstance(_get_current_dispatch_mode(), OperatorMode)


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operator changes in place."""
    if not operator._schema.is_mutable:
        return []
    return [
        args[place] if place < len(args) else kwargs.get(parameter.name)
        for place, parameter in enumerate(operator._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]
