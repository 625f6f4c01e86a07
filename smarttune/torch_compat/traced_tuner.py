"""The base class of smarttune's tuner, which answers for the private members that Triton and torch use."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import triton
from triton.runtime import Autotuner

from smarttune.torch_compat.dynamo import is_torch_compiling
from smarttune.triton_compat.autotuner import keep_dynamo_out


class TraceableTuner(Autotuner):  # type: ignore[misc]
    """An `Autotuner` that times configs in its own way, and whose pruner leaves torch nothing to time."""

    # Whether torch traces a stand-in, and so never chooses among this tuner's configs.
    has_stand_in = False

    def time_config(self, args: tuple[Any, ...], kwargs: dict[str, Any], config: triton.Config) -> list[float]:
        """A patch of `run` that has its own loop over the configs calls this to time each."""
        raise NotImplementedError

    def _bench(self, *args: Any, config: triton.Config, **kwargs: Any) -> list[float]:
        return self.time_config(args, kwargs, config)

    @property
    def is_pruned(self) -> bool:
        return bool(vars(self)["early_config_prune"] or self.perf_model)

    @property
    def early_config_prune(self) -> Callable[..., Any] | None:
        """The user's pruner. Without a stand-in, torch gets one that leaves it a single config."""
        prune: Callable[..., Any] | None = vars(self)["early_config_prune"]
        if self.is_pruned and not self.has_stand_in and (is_called_by_torch() or is_torch_compiling()):
            return _keeping_one(prune)
        return prune

    @early_config_prune.setter
    def early_config_prune(self, prune: Callable[..., Any] | None) -> None:
        self.__dict__["early_config_prune"] = prune


@functools.cache
def _keeping_one(prune: Callable[..., Any] | None) -> Callable[..., Any]:
    """A pruner that keeps the first config. It is cached, since torch checks at each call that it is the traced one."""

    def prune_to_one(configs: list[triton.Config], named: Mapping[str, Any], **kwargs: Any) -> Any:
        return list(configs if prune is None else prune(configs, named, **kwargs))[:1]

    return prune_to_one


def is_called_by_torch() -> bool:
    """Whether the function that asks was called by torch."""
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("torch.")


def is_called_by_wrap_triton() -> bool:
    """Whether the part of torch that called the asking function is what `torch.library.wrap_triton` gives."""
    return sys._getframe(2).f_code.co_name == "__call__"


keep_dynamo_out(TraceableTuner._bench)
