"""Timing a Helion kernel's tuning and its configs, by means that belong to neither tuner."""

import contextlib
import ctypes
import functools
import time
from collections.abc import Iterator, Mapping
from typing import Any
from unittest import mock

import helion
import torch

import smarttune
from experiments.kernels.helion import HelionProblem
from experiments.timing import Graphs, relative_error, time_in_turns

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


def time_configs(problem: HelionProblem, configs: Mapping[Any, helion.Config], rounds: int) -> dict[Any, float]:
    """Each config's milliseconds, and those of Helion's untuned "default"."""
    args = problem.arguments()
    expected = problem.reference(*args)
    bound = helion.kernel(problem.function).bind(args)
    graphs = Graphs()
    configs = {"default": bound.config_spec.default_config(), **configs}
    for name, config in configs.items():
        call = functools.partial(bound.compile_config(config), *args)
        output = call()
        torch.testing.assert_close(output, expected, rtol=2e-2, atol=0.02 * float(expected.float().std()))
        error = relative_error(output, expected)
        if not error < MAX_ERROR:
            raise SystemExit(f"the config {name} of {problem.function.__name__} has an error of {error:.3g}")
        graphs.add(call)
    return dict(zip(configs, time_in_turns(graphs.replays, rounds, release_kept_lines), strict=True))


def release_kept_lines() -> None:
    """What one config loads with `evict_last` stays in the L2 through a flush, and would speed up the other configs."""
    torch.cuda.synchronize()
    if error := ctypes.CDLL("libcuda.so.1").cuCtxResetPersistingL2Cache():
        raise SystemExit(f"the L2's persisting lines could not be released: CUDA error {error}")
