"""Validating a call of a plain function, and finding the tensors that it can reach."""

import copy
import difflib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
import triton

from smarttune.bench.tensors import has_memory
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.function_variables import Reach, as_tensor, reachable, with_tensors
from smarttune.calls.identity import FunctionSource
from smarttune.calls.kernel_arguments import python_values
from smarttune.calls.on_device import Inputs
from smarttune.core.checks import Checks, is_part
from smarttune.core.concealing import Concealed, strings_in
from smarttune.core.config import CONFIG_OPTIONS, Config, python_value
from smarttune.core.errors import InputError
from smarttune.search.space import ABSENT, Space
from smarttune.torch_compat.objects import is_wrapper
from smarttune.triton_compat.functions import is_jit

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def is_plain_function(value: object) -> bool:
    """Whether it is a function to call, and no kernel to launch."""
    return callable(value) and not (is_jit(value) or (hasattr(value, "run") and hasattr(value, "fn")))


def classes_with_code(arguments: Iterable[object]) -> list[type]:
    """An argument such as `self` brings code of its own."""
    return [type(each) for each in arguments if hasattr(each, "__dict__") and not isinstance(each, torch.Tensor | type)]


class Parameters:
    """The parameters of a function, which say what a config may name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        named = function.func if isinstance(function, functools.partial) else function
        self.name = str(getattr(named, "__name__", type(named).__name__))
        try:
            self.signature = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
        except (TypeError, ValueError):
            self.signature = inspect.signature(lambda *args, **kwargs: None)
        parameters = self.signature.parameters.values()
        if any("constexpr" in str(each.annotation) for each in parameters):
            raise InputError(f"{self.name} has tl.constexpr parameters: it must stand under @triton.jit to be tuned")
        self.names = [each.name for each in parameters if each.kind is not each.VAR_KEYWORD]
        self.variadic = next((each.name for each in parameters if each.kind is each.VAR_POSITIONAL), None)
        self.takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        self.defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
        self.required = [each.name for each in parameters if each.default is each.empty and each.kind not in _VARIADIC]

    def bind(self, args: object, kwargs: object) -> dict[str, Any]:
        """The arguments by name."""
        if not isinstance(args, tuple | list):
            raise InputError(f"args must be a tuple of the function's arguments, got {type(args).__name__}")
        if not isinstance(kwargs, Mapping):
            raise InputError(f"kwargs must be a dict, got {type(kwargs).__name__}")
        try:
            bound = self.signature.bind_partial(*args, **kwargs).arguments
        except TypeError as error:
            raise InputError(f"{self.name}({', '.join(self.names)}) cannot take these arguments: {error}") from None
        return {name: value for name, value in bound.items() if name in self.names} | dict(kwargs)

    def read_configs(self, space: Any, configs: Any, constraint: Any, baseline: object) -> ConfigSet:
        if configs is None or space is not None:
            config_set = ConfigSet.read(space, configs, constraint)
        elif isinstance(configs, Mapping) or not isinstance(configs, Iterable):
            raise InputError(f"configs must be a list of dicts, got {type(configs).__name__}")
        else:
            dicts = [self._as_dict(config, f"configs[{index}]") for index, config in enumerate(configs)]
            config_set = ConfigSet(Space.of_configs(dicts, constraint), {})
        if baseline is not None:
            config_set = config_set.with_baseline(self._as_dict(baseline, "baseline"), self.defaults)
        for name in (axis.name for axis in config_set.space.axes if not (axis.name in self.names or self.takes_any)):
            close = difflib.get_close_matches(name, self.names, 1)
            hint = f"; did you mean {close[0]!r}?" if close else ": add it, and pass it on to the kernels"
            raise InputError(f"{name!r} is no parameter of {self.name}({', '.join(self.names)}){hint}")
        return config_set

    def _as_dict(self, config: object, what: str) -> Config:
        if isinstance(config, triton.Config) and config.pre_hook is None:
            unused = [item for item in CONFIG_OPTIONS.items() if item[0] not in self.names]
            config = {name: value for name, value in config.all_kwargs().items() if (name, value) not in unused}
        if not isinstance(config, Mapping) or not all(isinstance(name, str) for name in config):
            raise InputError(f"{what} must be a dict of {self.name}'s keyword arguments, got {config!r}")
        return python_values(config)


class BoundFunction:
    """A user's call of a function with the config left open: `function(*args, **kwargs, **config)`."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.function = function
        self.parameters = Parameters(function)
        self.name, self.given = self.parameters.name, self.parameters.bind(args, {} if kwargs is None else kwargs)
        self.args = tuple(args)
        self.kwargs = dict(kwargs or {})
        self.roots = (function, *classes_with_code(self.given.values()))
        self.source = FunctionSource(self.roots)
        found = [each for name, value in self.given.items() for each in reachable(value, name)]
        captured = [each._replace(is_replaceable=False) for each in reachable(function, "self")]
        self._on_gpu = any(each.value.is_cuda for each in found + captured)
        # By name, every tensor that trials get a copy of.
        self.tensors: dict[str, torch.Tensor] = {}
        # Those that only a pickle of the function can replace with their copies.
        self.captured = [each for each in found + captured if not each.is_replaceable]
        # The names of those that only an installed package holds. They are no outputs, and no part of a key.
        self.packages_tensors: set[str] = set()
        for each in found + captured:
            if self.is_copied(each.value):
                self._add_tensor(each.name, each.value)

    @functools.cached_property
    def reach(self) -> Reach:
        return Reach(self.function, self.args, self.kwargs)

    @property
    def own_tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self.tensors.items() if name not in self.packages_tensors}

    @property
    def positional_names(self) -> list[str]:
        names = self.parameters.names
        variadic = self.parameters.variadic
        first = names[: names.index(variadic)] if variadic else names
        return [first[at] if at < len(first) else f"{variadic}[{at - len(first)}]" for at in range(len(self.args))]

    def is_copied(self, tensor: torch.Tensor) -> bool:
        """Whether it is dense memory on the device. Other tensors are pickled as any value is."""
        if is_wrapper(type(tensor)):
            return False
        is_dense = (has_memory(tensor) or not tensor.numel()) and not (tensor.is_conj() or tensor.is_neg())
        is_there = tensor.is_cuda or (tensor.is_cpu and (not self._on_gpu or tensor.is_pinned()))
        return bool(is_dense and is_there and not tensor.is_quantized)

    def _add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        while self.tensors.setdefault(name, tensor) is not tensor:
            name += "'"

    def check_space(self, space: Space) -> None:
        for name in (axis.name for axis in space.axes if axis.name in self.given):
            where = "kwargs" if name in self.kwargs else "args"
            raise InputError(f"{name} is tuned, but {where} gives it too; remove it from {where}")
        supplied = {*self.given, *(axis.name for axis in space.axes if axis.index(ABSENT) is None)}
        if missing := [name for name in self.parameters.required if name not in supplied]:
            raise InputError(
                f"{self.name} has no value for {', '.join(missing)}: args has {len(self.args)} arguments, "
                "and the rest must come from kwargs or from every config"
            )

    def keyed_arguments(self) -> dict[str, Any]:
        """What a study's key is made from: the tensors, plain values as they are, and a digest of anything else."""
        return self._keyed_values | dict(sorted(self.own_tensors.items()))

    def on_copies(self, counterpart: Callable[[torch.Tensor], torch.Tensor]) -> "BoundFunction":
        """The call as it is now, with its tensors replaced. Only a pickle of the function made now will use those."""
        self.keyed_arguments()
        duplicate = copy.copy(self)
        duplicate.tensors, duplicate.given, duplicate.args, duplicate.kwargs = with_tensors(
            (self.tensors, self.given, self.args, self.kwargs), counterpart
        )
        duplicate.captured = []
        vars(duplicate).pop("reach", None)
        return duplicate

    @functools.cached_property
    def _keyed_values(self) -> dict[str, Any]:
        def keyed(value: Any) -> Any:
            items = value if isinstance(value, tuple | list) and len(value) <= 8 else [python_value(value)]
            if not all(isinstance(item, int | float | str | torch.dtype | None) for item in items):
                return Concealed(
                    f"{type(value).__name__}#{FunctionSource(value).digest[:8]}", strings=strings_in(value)
                )
            return tuple(items) if items is value else items[0]

        others = {name: keyed(value) for name, value in self.given.items() if name not in self.tensors}
        return dict(sorted(others.items()))

    def _unchecked(self) -> list[str]:
        """A package's tensors, unless they share their memory with the function's own."""
        own = {tensor.untyped_storage().data_ptr() for tensor in self.own_tensors.values()}
        return [name for name in self.packages_tensors if self.tensors[name].untyped_storage().data_ptr() not in own]

    def is_result(self, name: str) -> bool:
        """Whether the name may be that of something which a call makes: what it returns or assigns, or a gradient."""
        if any(is_part(tensor, name) for tensor in self.tensors):
            return False
        holders = [each for each, value in self.given.items() if each not in self.tensors and each != name]
        is_gradient = name.endswith(".grad") and name.removesuffix(".grad") in self.tensors
        return is_gradient or any(is_part(name, whole) for whole in ["return", *holders])

    def read_inputs(self, timer: str, expected: object, checks: Checks) -> Inputs:
        results: dict[str, torch.Tensor] = {}
        if isinstance(expected, Mapping):
            parts = {name: reachable(value, str(name), is_result=True) for name, value in expected.items()}
            flat = {each.name: each.value for found in parts.values() for each in found}
            results = {name: as_tensor(values) for name, values in flat.items() if self.is_result(name)}
            # What holds no tensor is passed on, to be refused.
            expected = {name: expected[name] for name in parts if not parts[name]}
            expected |= {name: values for name, values in flat.items() if name not in results}
        absent = [name for name, value in self.given.items() if value is None] + list(
            filter(self.is_result, checks.rules)
        )
        for option, names in (("expected", expected if isinstance(expected, Mapping) else ()), ("check", checks.rules)):
            for name in names:
                if (
                    name not in absent
                    and not self.is_result(str(name))
                    and not any(is_part(each, str(name)) for each in self.tensors)
                ):
                    known = ", ".join(["return", *self.tensors])
                    raise InputError(f"{option} names {name!r}, but the outputs of {self.name} can be {known}")
        checks = replace(checks, rules={**checks.rules, **dict.fromkeys(self._unchecked(), False)})
        inputs = Inputs.read(dict.fromkeys(absent) | self.tensors, timer, expected, checks)
        results = {name: values for name, values in results.items() if checks.rule_for(name) is not False}
        return replace(inputs, rules=replace(inputs.rules, expected={**inputs.rules.expected, **results}))
