"""The generated function that launches a plain kernel's known keys.

Every launch of the program comes here. So the function names the call's own arguments, as Triton's binder does, and
has no loop. What has been the same in all launches so far is only compared, in a guard. The rest makes up the launch's
mark, by which its options are found. Launches that pass the guard and have equal marks have equal keys.
"""

import itertools
import keyword
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from triton import JITFunction

from smarttune.core.config import Config
from smarttune.core.modes import RUNNING_SWEEPS
from smarttune.dispatch.functions import IN_TUNED_FUNCTION
from smarttune.dispatch.keys import SCALARS, Key
from smarttune.dispatch.plain_keys import bucket_of, constants_of
from smarttune.triton_compat.autotuner import keep_dynamo_out
from smarttune.triton_compat.functions import variadic_name
from smarttune.triton_compat.routing import ROUTES

# In the sources below, `$` stands for this. It keeps their names apart from those of a kernel's parameters.
_PREFIX = "_smarttune_"
_SOURCE = """
def launch($grid, /, *$args, {keywords}**$kwargs):
    if $len($args) == {count} and not ($kwargs or $sweeps or $routes or $is_in_function()):
        [{positional}] = $args
        if {guard}:
            try:
                $mark = ({mark})
                $options = $known.get($mark)
            except $TypeError:
                $mark = $options = None
            if $options is not None or ($options := $waiting.get($mark, $nothing)()) is not None:
                return ($launcher or $function.run)(*$args, {passed}grid=$grid, warmup=False, **$options)
    return $missed($grid, $args, {{{kwargs}**$kwargs}})
"""
# Takes the shortcut that was tried, the grid, the `args` and the `kwargs`.
OnMiss = Callable[["Shortcut", Any, tuple[Any, ...], dict[str, Any]], Any]


class _Omitted:
    """In place of a keyword that a launch has left out. It fails the guard, or is in no known mark."""


_OMITTED = _Omitted()


class _Reading(NamedTuple):
    """One way to settle an argument's part of the key, as source code."""

    guard: str = "True"
    # Items of the mark, each with its comma.
    mark: str = ""


class Form:
    """One way to call a kernel: so many positional arguments, and these keywords."""

    def __init__(self, function: JITFunction, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """The arguments are those of its first launch. None of their tensors is kept."""
        names = list(function.arg_names)
        if (variadic := variadic_name(function)) is not None:
            names[names.index(variadic) :] = [variadic] * len(args)
        is_named_well = all(name.isidentifier() and not keyword.iskeyword(name) for name in kwargs)
        # If it is not, Triton will say why.
        self.is_valid = is_named_well and len(args) <= len(names) and not kwargs.keys() & {*names[: len(args)], "grid"}
        self.function = function
        self.positional = [f"{_PREFIX}{place}" for place in range(len(args))]
        self.keywords = list(kwargs)
        # The values that the readings name.
        self.values: dict[str, Any] = {}
        bucketed = set(function.arg_names) - constants_of(function)
        given = [*zip(self.positional, names, args, strict=False), *((name, name, kwargs[name]) for name in kwargs)]
        # For each variable, from the quickest reading to one that holds for any value.
        self.readings = {
            variable: self._of_bucket(variable, value) if name in bucketed else self._of_constant(variable, value)
            for variable, name, value in given
        }

    def _of_constant(self, variable: str, value: Any) -> list[_Reading]:
        same = [_Reading(f"{variable} is {self._name(value)}")] if type(value) in SCALARS else []
        return [*same, _Reading(mark=f"{variable}, ")]

    def _of_bucket(self, variable: str, value: Any) -> list[_Reading]:
        kind = type(value)
        has_type = f"$type({variable}) is {self._name(kind)}"
        found = []
        if kind in (torch.Tensor, torch.nn.Parameter):
            has_dtype = f"{has_type} and {variable}.dtype is {self._name(value.dtype)}"
            size = f"({variable}.numel() - 1).bit_length(), "
            found = [
                _Reading(f"{has_dtype} and {variable}.numel() == {value.numel()}"),
                _Reading(has_dtype, size),
                _Reading(has_type, f"{variable}.dtype, {size}"),
            ]
        elif kind is int:
            bits = f"({variable} - 1).bit_length()"
            # Python has one object for each small integer.
            same = (
                f"{variable} is {self._name(value)}" if -5 <= value <= 256 else f"{has_type} and {variable} == {value}"
            )
            found = [_Reading(same), _Reading(has_type, f"~{bits} if {variable} & 15 else {bits}, ")]
        elif kind is float:
            found = [_Reading(has_type)]
        elif kind in SCALARS:
            found = [_Reading(f"{variable} is {self._name(value)}"), _Reading(has_type, f"{variable}, ")]
        elif isinstance(value, tuple):
            items = [self._of_bucket(f"{variable}[{place}]", item) for place, item in enumerate(value)]
            for level in (0, 1):
                parts = [readings[min(level, len(readings) - 1)] for readings in items]
                guards = [has_type, f"$len({variable}) == {len(value)}", *(part.guard for part in parts)]
                found.append(_Reading(" and ".join(guards), "".join(part.mark for part in parts)))
        return [*found, _Reading(mark=f"$bucket_of({variable}), ")]

    def _name(self, value: object) -> str:
        name = f"value{len(self.values)}"
        self.values[name] = value
        return f"${name}"


class Shortcut:
    """The function for one form, and the launch options that it knows by mark."""

    def __init__(
        self,
        form: Form,
        launcher: Callable[..., Any] | None,
        on_miss: OnMiss,
        readings: Mapping[str, list[_Reading]] | None = None,
    ) -> None:
        """`launcher` stands in for the kernel's `run`, if there is one. Of the `readings`, each first one is used."""
        self._form = form
        self._launcher = launcher
        self._on_miss = on_miss
        self._readings = readings or form.readings
        self.known: dict[Key, Config] = {}
        # For keys without a winner, a function that gives the options to launch with meanwhile, or None.
        self.waiting: dict[Key, Callable[[], Config | None]] = {}
        values = form.values | {"type": type, "len": len, "TypeError": TypeError, "bucket_of": bucket_of}
        values |= {"sweeps": RUNNING_SWEEPS, "routes": ROUTES, "is_in_function": IN_TUNED_FUNCTION.get}
        values |= {"known": self.known, "waiting": self.waiting, "nothing": type(None), "omitted": _OMITTED}
        values |= {"launcher": launcher, "function": form.function, "missed": self._missed}
        self._scope: dict[str, Any] = {_PREFIX + name: value for name, value in values.items()}
        guard = " and ".join(each[0].guard for each in self._readings.values()) or "True"
        mark = "".join(each[0].mark for each in self._readings.values())
        self._mark = _compiled(f"({mark}) if {guard} else None", "eval")
        source = _SOURCE.format(
            count=len(form.positional),
            positional=", ".join(form.positional),
            keywords="".join(f"{name}=$omitted, " for name in form.keywords),
            guard=guard,
            mark=mark,
            passed="".join(f"{name}={name}, " for name in form.keywords if name in form.function.arg_names),
            kwargs="".join(f"{name!r}: {name}, " for name in form.keywords),
        )
        exec(_compiled(source, "exec"), self._scope)
        # It takes the grid, and then any launch's arguments.
        self.launch: Callable[..., Any] = self._scope["launch"]
        keep_dynamo_out(self.launch)

    def fitting(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple["Shortcut", Key]:
        """A shortcut whose guard a launch of this form passes, with its mark there. It is this one if that can be."""
        variables = {**dict(zip(self._form.positional, args, strict=True)), **kwargs}
        if (mark := eval(self._mark, self._scope, variables)) is not None:
            return self, mark
        readings = {
            variable: list(
                itertools.dropwhile(lambda way: not eval(_compiled(way.guard, "eval"), self._scope, variables), ways)
            )
            for variable, ways in self._readings.items()
        }
        return Shortcut(self._form, self._launcher, self._on_miss, readings).fitting(args, kwargs)

    def _missed(self, grid: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._on_miss(self, grid, args, {name: value for name, value in kwargs.items() if value is not _OMITTED})


def _compiled(source: str, mode: str) -> Any:
    return compile(source.replace("$", _PREFIX), "<a plain kernel's shortcut>", mode)
