"""Searching Inductor's template for matrix products, against ATen.

cuBLAS wins most large products. So each product first gets a few configs that suit its shape, and is searched further
only if one of those comes near ATen. A graph's products are searched together.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton

from smarttune.bench.launch import TimedLaunch
from smarttune.bench.machine import Machine
from smarttune.bench.timing_worker import time_here
from smarttune.core.config import Config, format_config, stable_digest
from smarttune.core.errors import SettingError, describe
from smarttune.core.settings import snapshot_cap
from smarttune.core.trial import Trial
from smarttune.engine.events import Decision
from smarttune.engine.job import Job
from smarttune.engine.result import NoValidConfigError, Outcome
from smarttune.engine.session import SESSION
from smarttune.integrations.gemm_hooks import PREFIX, Gemm, Times, in_place_of_gemms_tuner
from smarttune.integrations.inductor_search import compile_ahead, stop_compiling_ahead
from smarttune.integrations.takeover import Takeover
from smarttune.integrations.template_hooks import in_keys_of_graphs
from smarttune.integrations.templates import TemplateKey
from smarttune.search.space import Space
from smarttune.store.usage import winner_id
from smarttune.store.winner import Winner
from smarttune.store.winners import stored_winners
from smarttune.torch_compat.state import unobserved

TILES = (16, 32, 64, 128, 256)
LENGTHS = (16, 32, 64, 128, 256, 512)
WARPS = (2, 4, 8)
STAGES = (2, 3, 4, 5, 6)
# A thread holds at most so many elements of the accumulator. More would spill.
MOST_PER_THREAD = 128
# Good configs for 16-bit inputs, by falling size: BLOCK_M, BLOCK_N, BLOCK_K, the warps and the stages.
LADDER = (
    (128, 256, 64, 8, 3),
    (128, 128, 64, 4, 4),
    (64, 128, 128, 4, 4),
    (64, 64, 128, 4, 5),
    (64, 64, 64, 4, 4),
    (64, 32, 128, 4, 5),
    (32, 32, 256, 4, 5),
    (16, 16, 256, 2, 6),
    (16, 16, 512, 4, 5),
)
# A product first gets so many of them, from the largest that gives this share of the multiprocessors a tile.
PROBES = 4
LARGE_PROBES = 2
BUSY_SHARE = 0.6
# How far behind ATen those may be for a search to catch up.
REACH = 1.3
# Triton replaces ATen only if it is faster by this factor. Two timings of one kernel differ by less.
LEAST_GAIN = 1.02
# What a fusion saves beside the output's way to memory and back.
LAUNCH_MS = 0.003
# A product gets more than one round if its graph spends so long on its shape. A round can take seconds.
CLIMBING_MS = 0.25


def space_of(gemm: Gemm, shared_limit: int) -> Space:
    def up_to(size: int, values: Sequence[int]) -> list[int]:
        return [each for each in values if each <= triton.next_power_of_2(size)] or [values[0]]

    def allows(config: Config) -> bool:
        rows, columns = config["BLOCK_M"], config["BLOCK_N"]
        buffers = (rows + columns) * config["BLOCK_K"] * gemm.input_bytes * (config["num_stages"] - 1)
        return bool(buffers <= shared_limit and rows * columns <= MOST_PER_THREAD * 32 * config["num_warps"])

    # Triton multiplies 8-bit values only from a length of 32.
    lengths = [each for each in LENGTHS if each * gemm.input_bytes >= 32 and gemm.allows_block_k(each)]
    values = {"BLOCK_M": up_to(gemm.m, TILES), "BLOCK_N": up_to(gemm.n, TILES), "BLOCK_K": up_to(gemm.k, lengths)}
    return Space.of_values({**values, "num_warps": WARPS, "num_stages": STAGES}, allows)


def fitted(rung: Sequence[int], gemm: Gemm, space: Space, shared_limit: int) -> Config:
    """A config of the ladder, cut to the product's sizes and to the GPU's shared memory."""
    wanted = *rung[:2], rung[2] * 2 // gemm.input_bytes
    rows, columns, length = (
        max([axis.values[0], *(each for each in axis.values if each <= size)])
        for axis, size in zip(space.axes, wanted, strict=False)
    )
    while (fitting := shared_limit // ((rows + columns) * length * gemm.input_bytes)) < STAGES[0]:
        length //= 2
    values = rows, columns, length, rung[3], min(rung[4], fitting)
    return dict(zip((axis.name for axis in space.axes), values, strict=True))


def _is_largest(config: Config) -> bool:
    return (config["BLOCK_M"], config["BLOCK_N"]) == LADDER[0][:2]


def fusion_saves_ms(gemm: Gemm) -> float:
    """The most that fusing a neighbour can save."""
    if gemm.device.type != "cuda":
        return math.inf
    gpu = torch.cuda.get_device_properties(gemm.device)
    bytes_per_ms = 2 * gpu.memory_clock_rate * gpu.memory_bus_width / 8
    return float(LAUNCH_MS + 2 * math.prod(gemm.output_shape) * gemm.output_bytes / bytes_per_ms)


class _Product:
    """One key, with the products of a graph that have it."""

    def __init__(self, gemm: Gemm) -> None:
        machine = Machine.of(gemm.device)
        limit = machine.target.shared_limit
        space = space_of(gemm, limit)
        sizes = {"batch": math.prod(gemm.output_shape[:-2]), "M": gemm.m, "N": gemm.n, "K": gemm.k}
        self.key = TemplateKey(gemm.operation, gemm, space, gemm.device, sizes)
        self.gemms = [gemm]
        ladder = [fitted(rung, gemm, space, limit) for rung in LADDER]
        ladder = [config for place, config in enumerate(ladder) if config not in ladder[:place]]
        busy = BUSY_SHARE * (machine.processors or 1)
        start = next(
            (place for place, each in enumerate(ladder) if math.prod(gemm.grid((), each)) >= busy), len(ladder)
        )
        # Where the largest tile keeps the GPU busy, far smaller ones have no chance.
        count = LARGE_PROBES if start == 0 and _is_largest(ladder[0]) else PROBES
        self.probes = ladder[max(min(start, len(ladder) - count), 0) :][:count]
        inputs = (gemm.m + gemm.n) * gemm.k * gemm.input_bytes
        output = gemm.m * gemm.n * gemm.output_bytes
        self.bytes = sizes["batch"] * (inputs + 2 * output)
        self._written_share = output / (inputs + output)

    def adopt(self, winner: Winner) -> None:
        """Its `baseline_ms` is ATen's time. Inductor gets the config only if that can win, alone or fused."""
        aten_ms = winner.baseline_ms or math.inf
        triton_ms = LEAST_GAIN * winner.ms
        can_win = triton_ms < aten_ms + fusion_saves_ms(self.gemms[0])
        self.set_times(Times(aten_ms, dict(winner.config) if can_win else None, triton_ms))

    def set_times(self, times: Times) -> None:
        for gemm in self.gemms:
            gemm.times = times

    def time(self, *launches: Callable[[], Any]) -> list[float]:
        """Inductor's timer would add the host's time to a small product's."""
        machine = self.key.machine
        timed = [TimedLaunch(lambda: None, each, written_share=self._written_share) for each in launches]
        with machine.current():
            for launch in launches:
                launch()
            return time_here(timed, self.key.key.timer, on_gpu=machine.gpu is not None)


class _Search:
    """A product's search, on made-up inputs."""

    def __init__(self, product: _Product) -> None:
        self.product = product
        self.example = product.gemms[0].example()
        (self.aten_ms,) = product.time(self.example.aten)

    def is_near(self, ms: float) -> bool:
        return ms <= REACH * (self.aten_ms + fusion_saves_ms(self.product.gemms[0]))

    def goes_on(self, best: Trial) -> bool:
        """Nothing beats the ladder's largest tile once that is the best."""
        ms = best.ms or 0.0
        return self.is_near(ms) and len(self.product.gemms) * ms >= CLIMBING_MS and not _is_largest(best.config)


class GemmTuner:
    """The tuner of matrix products, for one installation."""

    def __init__(self, takeover: Takeover) -> None:
        self._takeover = takeover

    def may_time(self) -> bool:
        return SESSION.mode_of().may_time

    def leave(self, name: str, reason: str) -> None:
        self._takeover.leave(name, f"{name} is left to Inductor's own tuner: {reason}")

    def expect(self, gemm: Gemm) -> None:
        name = f"{gemm.digest} {gemm.output_shape} {gemm.k}"
        if known := gemm.waiting.get(name):
            known.gemms.append(gemm)
            return
        product = _Product(gemm)
        if self._takes(product, product.key.stored()):
            return
        if self.may_time():
            gemm.waiting[name] = product
            compile_ahead(gemm, product.probes)
        else:
            SESSION.announce(Decision(product.key.name, product.key.values, {}, "fallback"))
            product.set_times(Times())

    def settle(self, gemm: Gemm) -> None:
        waiting = gemm.waiting
        # All processes take the locks in this order.
        products = [waiting.pop(name) for name in sorted(waiting)]
        with unobserved():
            for batch in _within_memory(products):
                self._tune(batch)

    def _takes(self, product: _Product, winner: Winner | None) -> bool:
        """Says whether there is such a stored winner."""
        if winner is not None:
            self._takeover.count("store", product.key.name)
            product.adopt(winner)
        return winner is not None

    def _tune(self, products: Sequence[_Product]) -> None:
        began = time.perf_counter()
        with contextlib.ExitStack() as locks:
            searches = []
            for product in products:
                locks.callback(stop_compiling_ahead, product.key.template)
                winner = product.key.lock(locks)
                with self._leaving_on_error(product):
                    if not self._takes(product, winner):
                        searches.append(_Search(product))
            # ATen is timed in this process, and only while no search has the GPU.
            jobs = {}
            for search in searches:
                with self._leaving_on_error(search.product):
                    jobs[search] = self._submit(search)
            SESSION.engine.run_until(lambda: all(job.done() for job in jobs.values()))
            for search, job in jobs.items():
                with self._leaving_on_error(search.product):
                    self._conclude(search, job.result(), began)

    def _submit(self, search: _Search) -> Job[Outcome]:
        product = search.product
        checks = self._takeover.checks_of(product.key.name)
        args, expected, _ = search.example
        return product.key.submit(args, checks, product.probes, search.goes_on, expected=expected)

    def _conclude(self, search: _Search, outcome: Outcome, began: float) -> None:
        product = search.product
        ms, aten_ms = outcome.result.best_ms, search.aten_ms
        if search.is_near(ms):
            launch = product.gemms[0].launch(outcome.trial.config, search.example.args)
            ms, aten_ms = product.time(launch, search.example.aten)
        winner = replace(outcome.winner, ms=ms, baseline_ms=aten_ms)
        if winner.doubt:
            product.set_times(Times(aten_ms))
            return
        product.adopt(product.key.publish(winner, outcome, began))
        self._takeover.count("search", product.key.name)
        if LEAST_GAIN * ms < aten_ms:
            sizes = format_config(product.key.values)
            self._takeover.count(
                "note", product.key.name, f"{product.key.name} with {sizes}: {aten_ms / ms:.2f}x over ATen"
            )

    @contextlib.contextmanager
    def _leaving_on_error(self, product: _Product) -> Iterator[None]:
        name = product.key.name
        try:
            yield
        except SettingError:
            raise
        except NoValidConfigError as error:
            # Inductor compares no outputs, so its own tuner might take a config that was wrong here.
            product.set_times(Times())
            self._takeover.leave(name, f"{name} is left to ATen: {error}")
        except Exception as error:
            self.leave(name, describe(error))


def _within_memory(products: Sequence[_Product]) -> Iterator[list[_Product]]:
    """Batches whose made-up tensors take no more memory than snapshots may, and leave room for their copies."""
    batch: list[_Product] = []
    for product in products:
        machine = product.key.machine
        size = sum(each.bytes for each in [*batch, product])
        if batch and (size > snapshot_cap(machine.memory_bytes) or machine.lack_of_room(4 * size)):
            yield batch
            batch = []
        batch.append(product)
    if batch:
        yield batch


def describe_mode() -> str | None:
    """What decides a graph's products besides the graph. If nothing is timed, that is which winners there are."""
    mode = SESSION.mode_of()
    if mode.may_time:
        return None if mode.name == "retune" else "tuned"
    exported = (each for each in SESSION.store.exported_winners() if each.kernel.startswith(PREFIX))
    return stable_digest(mode.name, sorted(map(winner_id, [*stored_winners(f"{PREFIX}*"), *exported])))


@contextlib.contextmanager
def installed(takeover: Takeover) -> Iterator[None]:
    """Entering it raises `UnsupportedError` if this torch lacks a hook."""
    with in_keys_of_graphs(describe_mode), in_place_of_gemms_tuner(GemmTuner(takeover)):
        yield
