"""What `smarttune.autotune` makes of a plain function."""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from smarttune.api.install import install
from smarttune.dispatch.functions import FunctionConfig, FunctionDispatcher
from smarttune.dispatch.request import TunerOptions
from smarttune.triton_compat.autotuner import keep_dynamo_out
from smarttune.tunables.function_call import Parameters


class FunctionTuner:
    """A function that is called without its tuned arguments. Like an `Autotuner`, it has `best_config` and `cache`."""

    __wrapped__: Callable[..., Any]
    # In the timing worker, the tuners inside the function get smarttune's search, which compiles in other processes.
    prepare = staticmethod(install)

    def __init__(self, function: Callable[..., Any], key: Sequence[str], options: TunerOptions) -> None:
        functools.update_wrapper(self, function, updated=())
        parameters = Parameters(function)
        self.__name__, self.base_fn = parameters.name, self
        self.keys = list(key)
        self.arg_names = parameters.names + [
            name for name in key if parameters.takes_any and name not in parameters.names
        ]
        self.cache: dict[Any, FunctionConfig] = {}
        self.best_config: FunctionConfig | None = None
        self._dispatcher = FunctionDispatcher(self, options, parameters.variadic)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        dispatcher = self._dispatcher
        if dispatcher.versions.is_settled():
            return dispatcher.run(self, args, kwargs, None)
        return dispatcher.run_present_version(self, args, kwargs)

    def __get__(self, owner: object, _: type | None = None) -> Any:
        return self if owner is None else types.MethodType(self, owner)


keep_dynamo_out(FunctionTuner.__call__)
