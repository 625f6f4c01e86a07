"""Made-up landscapes, and replays whose clock ignores the host's speed."""

import itertools
import math

import numpy as np

from smarttune.api.replay import Replay
from smarttune.calls.landscape import Landscape, Row
from smarttune.core.config import config_key
from smarttune.core.settings import Settings
from smarttune.core.trial import Status
from smarttune.engine.engine import Engine
from smarttune.engine.scheduler import Scheduler
from smarttune.workers.simulation import SimulatedPool

SHAPE = "64"
VALUES = {"ROWS": [16, 32, 64, 128, 256], "COLS": [16, 32, 64, 128], "num_warps": [1, 2, 4, 8]}


class ExactReplay(Replay):
    """Thinking is free here, so that a seed always gives the same run."""

    real_clock = staticmethod(lambda: 0.0)


def exact_engine():
    return Engine(SimulatedPool(ExactReplay.real_clock))


def scheduling(engine, search, call, settings, **options):
    """Start a job that runs the search's scheduler alone. It gives the finalists and the scheduler."""

    def steps(job):
        with (
            engine.timer(job, call.device, call.timing_role()) as timer,
            engine.compilers(job, call.compile_role, settings.workers, settings.workers) as compilers,
        ):
            scheduler = Scheduler(search, call, compilers, timer, settings, **options)
            return (yield from scheduler.run()), scheduler

    return engine.start(steps)


def finalists_of(search, call, settings, engine=None, **options):
    return scheduling(engine or exact_engine(), search, call, settings, **options).result()[0]


def busy_workers(engine, role):
    return sum(slot.busy for slot in engine.pool.slots(role, 0))


def row(config, ms, compile_s=0.3, status=Status.OK):
    times = {SHAPE: ms} if status is Status.OK else {}
    return Row(config, status, compile_s, None, None, None, None, times, times)


def landscape(rows):
    return Landscape("made_up", (SHAPE,), {config_key(each.config): each for each in rows})


def product(values):
    return [dict(zip(values, choice, strict=True)) for choice in itertools.product(*values.values())]


def bowl(config):
    """Least, at 0.1, for 64 x 32 on four warps."""
    return 0.1 + 0.02 * sum(math.log2(config[name] / best) ** 2 for name, best in zip(VALUES, (64, 32, 4), strict=True))


def rough(seed, count, failing):
    """Random configs of `VALUES` with noisy times, a long tail of compile times, and failures of every kind."""
    rng = np.random.default_rng(seed)
    failures = [Status.COMPILE_ERROR, Status.COMPILE_TIMEOUT, Status.OUT_OF_RESOURCES, Status.LAUNCH_ERROR]
    configs = product(VALUES)
    return landscape(
        row(
            configs[index],
            bowl(configs[index]) * rng.uniform(1, 1.2),
            float(rng.lognormal(-1, 1)),
            failures[rng.integers(4)] if place and rng.random() < failing else Status.OK,
        )
        for place, index in enumerate(rng.permutation(len(configs))[:count])
    )


def replay(found, seed=0, first=(), workers=15, **settings):
    return ExactReplay(found, Settings(workers, **settings)).run(found.shapes[0], seed, first=first)
