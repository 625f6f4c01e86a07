"""The ways to compute an operation that a user can offer."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import triton

from smarttune.bench.compare import TOLERANCE
from smarttune.bench.runner import load_function
from smarttune.calls.config_set import ConfigSet
from smarttune.core.backend import Binary
from smarttune.core.errors import InputError
from smarttune.core.files import ScratchFolder
from smarttune.core.settings import checked_positive
from smarttune.search.space import Space

Predicate = Callable[[dict[str, Any]], bool]


class Entry:
    """The base of both kinds of implementation: a name, configs, and where they are worth trying."""

    def __init__(self, name: str, config_set: ConfigSet, min_size: float | None, when: Predicate | None) -> None:
        if not isinstance(name, str) or not name or "/" in name:
            raise InputError(f"an implementation's name must be a string without a slash, got {name!r}")
        if not (when is None or callable(when)):
            raise InputError(f"when must be a function of the arguments, got {when!r}")
        self.name = name
        self.config_set = config_set
        self._min_size = checked_positive("min_size", min_size)
        self._when = when

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    def objection(self, arguments: Mapping[str, Any], size: float) -> str | None:
        if self._min_size is not None and size < self._min_size:
            return f"the problem's size, {size:,.0f}, is under its min_size of {self._min_size:,.0f}"
        if self._when is not None and not self._when(dict(arguments)):
            return "its predicate (when) rules this shape out"
        return None


class Implementation(Entry):
    """An operation as any compiler builds it, for `smarttune.choose`.

    Parameters
    ----------
    name : str
    compile : callable
        `compile(config)` or `compile(config, folder)` runs in a compile worker, which sees no GPU. It returns anything
        that pickles, such as the path of a library that it wrote into `folder`. If it raises, the config has failed.
    load : callable
        Takes what `compile` returned, and gives the function that launches. That takes the arguments by position,
        writes its result into them, and works on torch's current stream.
    space : dict of str to list, optional
    configs : list of dict, optional
        In place of `space`. With neither, there is one config, which is empty.
    constraint : callable, optional
        Takes a config, and says whether it may be tried.
    min_size : float, optional
        The least `size` of a problem on which it is tried.
    when : callable, optional
        Takes the arguments as a dict, and says whether it is tried on them.
    compile_seconds : float, optional
        A guess at one compilation, for `expected_calls`. Measured times take its place.
    version : str, optional
        With one, binaries and timings are kept for later processes. Change it when a file or a tool changes that
        `compile` uses.
    precision : torch.dtype, optional
        The coarsest float type inside it, which sets the tolerance: `torch.float16` for TF32. By default the
        coarsest among the arguments.
    """

    def __init__(
        self,
        name: str,
        compile: Callable[..., Any],
        load: Callable[[Any], Callable[..., Any]],
        *,
        space: Mapping[str, Iterable[Any]] | None = None,
        configs: Iterable[Mapping[str, Any]] | None = None,
        constraint: Predicate | None = None,
        min_size: float | None = None,
        when: Predicate | None = None,
        compile_seconds: float | None = None,
        version: str | None = None,
        precision: Any = None,
    ) -> None:
        for argument, function in (("compile", compile), ("load", load)):
            if not callable(function):
                raise InputError(f"{argument} must be a function, got {function!r}")
        if not isinstance(version, str | None):
            raise InputError(f"version must be a string, got {version!r}")
        self.precision = precision and str(precision).removeprefix("torch.")
        if precision is not None and self.precision not in TOLERANCE:
            raise InputError(f"precision must be one of {', '.join(TOLERANCE)}, got {precision!r}")
        super().__init__(name, ConfigSet(_read_space(space, configs, constraint), {}), min_size, when)
        self.compile = compile
        self.load = load
        self.version = version
        self.compile_seconds = checked_positive("compile_seconds", compile_seconds, "a number of seconds")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "own_folder"}

    @functools.cached_property
    def own_folder(self) -> ScratchFolder:
        """For binaries that go when this object does."""
        return ScratchFolder()

    def launcher(self, config: Any, binary: Binary) -> Callable[..., Any]:
        return load_function(self.load, binary.artifact or b"")


class TritonImplementation(Entry):
    """An operation as a Triton kernel, for `smarttune.choose`.

    The kernel gets those of the operation's arguments that its parameters name.

    Parameters
    ----------
    name : str
    kernel, grid, space, configs, constraint
        As in `optimize`.
    kwargs : dict or callable, optional
        Further arguments of the kernel, or a function that makes them from the operation's, such as strides.
    min_size, when
        As in `Implementation`.
    """

    def __init__(
        self,
        name: str,
        kernel: triton.KernelInterface,
        grid: Sequence[int] | Callable[[dict[str, Any]], Sequence[int]],
        *,
        kwargs: Mapping[str, Any] | Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        space: Mapping[str, Iterable[Any]] | None = None,
        configs: Iterable[triton.Config] | None = None,
        constraint: Predicate | None = None,
        min_size: float | None = None,
        when: Predicate | None = None,
    ) -> None:
        if not hasattr(kernel, "arg_names"):
            raise InputError(f"kernel must be a function decorated with @triton.jit, got {kernel!r}")
        if not (isinstance(kwargs, Mapping | None) or callable(kwargs)):
            raise InputError(f"kwargs must be a dict or a function that gives one, got {type(kwargs).__name__}")
        super().__init__(name, ConfigSet.read(space, configs, constraint), min_size, when)
        self.kernel = kernel
        self.grid = grid
        self._kwargs = kwargs

    def kernel_arguments(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        further = self._kwargs(dict(arguments)) if callable(self._kwargs) else self._kwargs
        return {name: arguments[name] for name in self.kernel.arg_names if name in arguments} | dict(further or {})


def _read_space(space: Any, configs: Any, constraint: Predicate | None) -> Space:
    if space is not None:
        if configs is not None:
            raise InputError("give one of space= and configs=, not both")
        return Space.of_values(space, constraint)
    listed = [{}] if configs is None else list(configs) if isinstance(configs, Iterable) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        raise InputError(f"configs must be a list of one or more dicts, got {configs!r}")
    return Space.of_configs(list(map(dict, listed)), constraint)
