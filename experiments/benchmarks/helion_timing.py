"""Timing a Helion kernel's tuning and its configs, by means that belong to neither tuner."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import helion
import torch

import smarttune
from experiments.kernels.helion import HelionProblem
from experiments.timing import (
    Graphs,
    relative_error,
    release_kept_lines,
    rotating,
    time_in_turns,
    time_over_rotating_inputs,
)

MAX_ERROR = 5e-3


def time_tuning(problem: HelionProblem, **settings: Any) -> tuple[helion.Config, float]:
    """The winner and the seconds until it was found. `settings` are those of `helion.kernel`."""
    args = problem.arguments()
    bound = helion.kernel(problem.function, **settings).bind(args)
    began = time.perf_counter()
    return bound.autotune(args), time.perf_counter() - began


@contextlib.contextmanager
def one_search_by_smarttune() -> Iterator[None]:
    """A kernel that is left to Helion ends the program at once, since that search would take minutes."""
    stop = SystemExit("the kernel was left to Helion")
    with (
        mock.patch.object(helion.autotuner.LFBOTreeSearch, "autotune", side_effect=stop),
        smarttune.install(helion=True) as installation,
    ):
        yield
    if installation.searches != 1:
        raise SystemExit(f"smarttune made {installation.searches} searches, and not one")


def checked_functions(problem: HelionProblem, configs: Mapping[Any, helion.Config]) -> dict[Any, Callable[..., Any]]:
    """The kernel as compiled for each config, and for Helion's untuned "default"."""
    args = problem.arguments()
    expected = problem.reference(*args)
    bound = helion.kernel(problem.function).bind(args)
    configs = {"default": bound.config_spec.default_config(), **configs}
    functions = {name: bound.compile_config(config) for name, config in configs.items()}
    for name, function in functions.items():
        output = function(*args)
        torch.testing.assert_close(output, expected, rtol=2e-2, atol=0.02 * float(expected.float().std()))
        error = relative_error(output, expected)
        if not error < MAX_ERROR:
            raise SystemExit(f"the config {name} of {problem.function.__name__} has an error of {error:.3g}")
    return functions


def time_configs(problem: HelionProblem, configs: Mapping[Any, helion.Config], rounds: int) -> dict[Any, float]:
    """The milliseconds of a single call with each config, and with the "default"."""
    functions = checked_functions(problem, configs)
    args = problem.arguments()
    graphs = Graphs()
    for function in functions.values():
        graphs.add(functools.partial(function, *args))
    return dict(zip(functions, time_in_turns(graphs.replays, rounds, release_kept_lines), strict=True))


def time_configs_in_series(problem: HelionProblem, configs: Mapping[Any, helion.Config]) -> dict[Any, float]:
    """The same for a call in a CUDA graph over rotating inputs."""
    functions = checked_functions(problem, configs)
    sets = rotating(problem.arguments, lambda args: args)
    series = [[functools.partial(function, *args) for args in sets] for function in functions.values()]
    return dict(zip(functions, time_over_rotating_inputs(series), strict=True))
