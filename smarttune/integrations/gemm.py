"""Searching Inductor's template for matrix products, against ATen.

cuBLAS wins most large products. So each product first gets a few configs that suit its shape, and is searched further
only if one of those comes near ATen. A graph's products take both steps together.
"""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import triton

from smarttune.bench.machine import Machine
from smarttune.core.config import Config, format_config, key_text, stable_digest
from smarttune.core.errors import SettingError, describe
from smarttune.core.settings import resolve_settings, snapshot_cap
from smarttune.engine.job import Job
from smarttune.engine.result import NoValidConfigError, Outcome, SearchOptions
from smarttune.engine.session import SESSION
from smarttune.integrations.gemm_hooks import OPERATIONS, Example, Gemm, Times, in_place_of_gemms_tuner
from smarttune.integrations.takeover import Takeover
from smarttune.integrations.template_hooks import in_keys_of_graphs
from smarttune.integrations.templates import TemplateKey
from smarttune.search.constants import DEFAULT_CONSTANTS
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
MOST_PER_THREAD = 256
# Good configs for 16-bit inputs, by falling size: BLOCK_M, BLOCK_N, BLOCK_K, the warps and the stages.
LADDER = (
    (128, 256, 64, 8, 3),
    (128, 128, 64, 4, 4),
    (64, 128, 128, 4, 4),
    (64, 64, 128, 4, 5),
    (64, 32, 256, 4, 4),
    (32, 32, 256, 4, 5),
    (16, 16, 256, 2, 5),
)
# A product first gets so many of them, from the largest that gives this share of the multiprocessors a tile.
PROBES = 3
BUSY_SHARE = 0.7
# How far behind those may be for a search to catch up. Where the largest tiles fill the GPU, it finds little more.
REACH = 1.3
REACH_WITH_LARGEST_TILES = 1.03
# Triton replaces ATen only if it is faster by this factor. Two timings of one kernel differ by less.
LEAST_GAIN = 1.02
# What a fusion saves beside the output's way to memory and back.
LAUNCH_MS = 0.003
TOP_K = 3
CONSTANTS = replace(
    DEFAULT_CONSTANTS,
    always_exhaustive=0,
    exhaustive_per_worker=0,
    # ATen's output is the reference, so no vote is needed.
    initial_design=8,
    warm_initial_design=0,
    min_patience=10,
    patience_per_parameter=0,
    longest_patience=1.5,
    max_deadline_factor=5.0,
)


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
        self.probes = ladder[max(min(start, len(ladder) - PROBES), 0) :][:PROBES]
        has_largest_tiles = start == 0 and gemm.m >= LADDER[0][0]
        self.reach = REACH_WITH_LARGEST_TILES if has_largest_tiles else REACH
        inputs = (gemm.m + gemm.n) * gemm.k * gemm.input_bytes
        self.bytes = sizes["batch"] * (inputs + 2 * gemm.m * gemm.n * gemm.output_bytes)

    def adopt(self, winner: Winner) -> None:
        """Its `baseline_ms` is ATen's time. Inductor gets the config only if that can win, alone or fused."""
        aten_ms = winner.baseline_ms or math.inf
        triton_ms = LEAST_GAIN * winner.ms
        can_win = triton_ms < aten_ms + fusion_saves_ms(self.gemms[0])
        self.set_times(Times(aten_ms, dict(winner.config) if can_win else None, triton_ms))

    def set_times(self, times: Times) -> None:
        for gemm in self.gemms:
            gemm.times = times

    def is_near(self, triton_ms: float, aten_ms: float) -> bool:
        saved = fusion_saves_ms(self.gemms[0]) if any(each.has_epilogue for each in self.gemms) else 0.0
        return triton_ms <= self.reach * (aten_ms + saved)


@dataclass
class _Search:
    product: _Product
    example: Example
    outcome: Outcome | None = None


class GemmTuner:
    """The tuner of matrix products, for one installation."""

    def __init__(self, takeover: Takeover) -> None:
        self._takeover = takeover

    def may_time(self) -> bool:
        return SESSION.mode_of().may_time

    def leave(self, name: str, reason: str) -> None:
        self._takeover.leave(name, f"{name} is left to Inductor's own tuner: {reason}")

    def expect(self, gemm: Gemm) -> None:
        product = _Product(gemm)
        waiting = gemm.waiting
        if known := waiting.get(name := key_text(product.key.key.key)):
            known.gemms.append(gemm)
        elif self._is_stored(product):
            return
        elif self.may_time():
            waiting[name] = product
            product.key.compile_ahead(product.probes)
        else:
            product.set_times(Times())

    def settle(self, gemm: Gemm) -> None:
        waiting = gemm.waiting
        # All processes take the locks in this order.
        products = [waiting.pop(name) for name in sorted(waiting)]
        with unobserved():
            for batch in _within_memory(products):
                self._tune(batch)

    def _is_stored(self, product: _Product) -> bool:
        if (winner := product.key.stored()) is not None:
            self._takeover.from_store.append(product.key.name)
            product.adopt(winner)
        return winner is not None

    def _tune(self, products: Sequence[_Product]) -> None:
        began = time.perf_counter()
        with contextlib.ExitStack() as locks:
            searches = []
            for product in products:
                locks.callback(SESSION.ahead.cancel, id(product.key.template.function))
                product.key.lock(locks)
                with self._leaving_on_error(product):
                    if not self._is_stored(product):
                        searches.append(_Search(product, product.gemms[0].example()))
            self._search_together(searches, is_probe=True)
            near = [each for each in searches if each.outcome and each.product.is_near(*_times_of(each, each.outcome))]
            self._search_together(near, is_probe=False)
            for search in searches:
                with self._leaving_on_error(search.product):
                    self._conclude(search, began)

    def _search_together(self, searches: Sequence[_Search], *, is_probe: bool) -> None:
        jobs: list[tuple[_Search, Job[Outcome]]] = []
        for search in searches:
            key = search.product.key
            probes = search.product.probes
            settings = resolve_settings(max_trials=len(probes), top_k=1) if is_probe else resolve_settings(top_k=TOP_K)
            resume = not is_probe or SESSION.mode_of().name != "retune"
            options = SearchOptions(key=key.key, resume=resume, first=probes, constants=CONSTANTS)
            with self._leaving_on_error(search.product):
                call = key.call(search.example.args, self._takeover.checks_of(key.name), search.example.expected)
                jobs.append((search, SESSION.submit(call, settings, options)))
        for search, job in jobs:
            search.outcome = None
            with self._leaving_on_error(search.product):
                search.outcome = job.result()

    def _conclude(self, search: _Search, began: float) -> None:
        if (outcome := search.outcome) is None:
            return
        product = search.product
        ms, aten_ms = _times_of(search, outcome)
        if ms <= REACH * (aten_ms + fusion_saves_ms(product.gemms[0])):
            ms = product.gemms[0].time(outcome.trial.config, search.example.args)
        winner = replace(outcome.winner, ms=ms, baseline_ms=aten_ms)
        if winner.doubt:
            product.set_times(Times(aten_ms))
            return
        product.key.publish(winner, outcome, began)
        product.adopt(winner)
        self._takeover.searched.append((product.key.name, 1.0))
        if LEAST_GAIN * ms < aten_ms:
            sizes = format_config(product.key.values)
            self._takeover.notes.append(f"{product.key.name} with {sizes}: {aten_ms / ms:.2f}x over ATen")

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


def _times_of(search: _Search, outcome: Outcome) -> tuple[float, float]:
    return outcome.result.best_ms, search.example.aten_ms


def _within_memory(products: Sequence[_Product]) -> Iterator[list[_Product]]:
    """Batches whose made-up tensors take no more memory than snapshots may."""
    batch: list[_Product] = []
    for product in products:
        if batch and sum(each.bytes for each in [*batch, product]) > snapshot_cap(product.key.machine.memory_bytes):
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
    names = [f"inductor_{operation}" for operation in OPERATIONS]
    winners = [*stored_winners("inductor_*"), *SESSION.store.exported_winners()]
    return stable_digest(mode.name, sorted(winner_id(each) for each in winners if each.kernel in names))


@contextlib.contextmanager
def installed(takeover: Takeover) -> Iterator[None]:
    """Entering it raises `UnsupportedError` if this torch lacks a hook."""
    with in_keys_of_graphs(describe_mode), in_place_of_gemms_tuner(GemmTuner(takeover)):
        yield
