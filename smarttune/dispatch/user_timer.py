"""Letting a user's `do_bench` pick among the finalists, which have all survived in the timing worker."""

import math
from typing import Any

import numpy as np
import torch

from smarttune.core.config import format_config
from smarttune.core.errors import TuningError
from smarttune.core.trial import Trial
from smarttune.dispatch.kernel_request import KernelRequest, tensors_in
from smarttune.session.session import SESSION
from smarttune.triton_compat.cpu_launch import DOES_NOT_FIT
from smarttune.tunables.kernel import KernelTunable

QUANTILES = (0.5, 0.2, 0.8)
# Two timers measure the same thing if they agree within this share, or within these milliseconds. On an H100, Triton's
# `do_bench` reads 0.6 to 1.9 us more than the built-in timer for most short kernels.
AGREEMENT, AGREEMENT_MS = 0.1, 2e-3
# A finalist this far behind cannot then catch up, and Triton's `do_bench` would spend 0.12 s on it.
BEHIND = 1.02


def rank_by_users_timer(request: KernelRequest, tunable: KernelTunable, finalists: list[Trial]) -> list[Trial]:
    """The finalists come in the order of the built-in timer's times."""
    times: dict[Trial, float] = {}
    with tunable.scratch_arguments() as arguments:
        if arguments is None:
            return finalists
        for trial in finalists:
            if trial.is_baseline or not (request.machine.gpu and _is_beaten(trial, times, request.key.timer)):
                times[trial] = _users_time(request, arguments, trial)
    ranked = sorted((trial for trial in times if times[trial] < math.inf), key=times.__getitem__)
    for trial in ranked:
        trial.final_ms = times[trial]
    return ranked or finalists


def _is_beaten(trial: Trial, times: dict[Trial, float], timer: str) -> bool:
    """Whether the finalist need not be timed. Agreement is remembered, as libraries give all kernels one timer."""
    ours = [each.final_ms or 0.0 for each in times]
    pairs = zip(ours, times.values(), strict=True)
    agree = all(math.isclose(a, b, rel_tol=AGREEMENT, abs_tol=AGREEMENT_MS) for a, b in pairs)
    if not agree:
        SESSION.agreeing_timers.discard(timer)
    elif len(times) >= 2:
        SESSION.agreeing_timers.add(timer)
    return bool(times) and timer in SESSION.agreeing_timers and (trial.final_ms or 0.0) > BEHIND * ours[0]


def _users_time(request: KernelRequest, arguments: dict[str, Any], trial: Trial) -> float:
    tuner, config = request.tuner, request.live(trial.config)
    (args, keywords), tuned = request.call.split(arguments), config.all_kwargs()
    kwargs = request.kwargs | keywords
    everything, run = arguments | kwargs | tuned, request.launcher
    restored = [(tensor, tensor.clone()) for name in tuner.restore_value for tensor in tensors_in(arguments.get(name))]

    def kernel_call() -> None:
        if config.pre_hook is not None:
            config.pre_hook(everything)
        if tuner.user_defined_pre_hook:
            tuner.pre_hook(everything)
        else:
            request.zero_outputs(arguments)
        run(*args, **kwargs, **tuned)
        if tuner.user_defined_post_hook:
            tuner.post_hook(everything, exception=None)
        else:
            for tensor, saved in restored:
                tensor.copy_(saved)

    try:
        answer = request.do_bench(kernel_call, quantiles=QUANTILES)
    except (*DOES_NOT_FIT, torch.OutOfMemoryError):
        return math.inf
    try:
        ms = float(np.ravel(answer)[0])
    except (TypeError, ValueError, IndexError):
        raise TuningError(f"do_bench must give a time, and gave {answer!r} for {format_config(trial.config)}") from None
    return math.inf if math.isnan(ms) else ms
