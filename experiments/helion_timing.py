"""Checking and timing configs of a Helion kernel, by means that belong to neither tuner."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import helion
import torch

from experiments.graph_timer import Graphs, relative_error, time_in_turns
from experiments.helion_kernels import HelionProblem
from smarttune.integrations.helion_hooks import VERSION

MAX_ERROR = 5e-3


def host() -> str:
    return f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, torch {torch.__version__}, Helion {VERSION}"


def time_configs(problem: HelionProblem, configs: Mapping[Any, helion.Config], rounds: int) -> dict[Any, float]:
    """Each config's milliseconds, and those of Helion's untuned "default"."""
    args, graphs = problem.arguments(), Graphs()
    bound, expected = helion.kernel(problem.function).bind(args), problem.reference(*args)
    configs = {"default": bound.config_spec.default_config(), **configs}
    for name, config in configs.items():
        call = functools.partial(bound.compile_config(config), *args)
        torch.testing.assert_close(output := call(), expected, rtol=2e-2, atol=0.02 * float(expected.float().std()))
        if not (error := relative_error(output, expected)) < MAX_ERROR:
            raise SystemExit(f"the config {name} of {problem.function.__name__} has an error of {error:.3g}")
        graphs.add(call)
    return dict(zip(configs, time_in_turns(graphs.replays, rounds), strict=True))
