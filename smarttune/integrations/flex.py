"""Tuning FlexAttention's kernels at their first launch, on the real mask and the real captured tensors."""

import contextlib
import functools
import math
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from smarttune.bench.machine import is_capturing
from smarttune.core.checks import Checks
from smarttune.core.config import Config, config_key, format_config, plain_config
from smarttune.core.errors import SettingError, describe
from smarttune.engine.events import Decision
from smarttune.engine.session import SESSION
from smarttune.integrations.flex_hooks import BACKWARD, DECODING, Attention, in_place_of_attentions_tuner
from smarttune.integrations.flex_space import first_configs, smaller_configs, space_of
from smarttune.integrations.inductor_search import compile_ahead, stop_compiling_ahead
from smarttune.integrations.takeover import Takeover, trial_to_keep
from smarttune.integrations.templates import TemplateKey
from smarttune.store.winner import Winner
from smarttune.torch_compat.state import unobserved

TOP_K = 2
# A kernel gets more than one round if a launch takes so long. A round takes seconds, and the first is mostly enough.
CLIMBING_MS = 3.0
# Reading a mask waits for the GPU. So many new masks of a kernel are read, and then one in so many seconds.
MASKS_READ = 16
READ_SECONDS = 1.0
# A kernel remembers the grids of so many combinations of dynamic sizes.
MAX_SIZES = 4096


def as_kernel_options(kind: str, config: Config) -> dict[str, Any]:
    return {f"{'bwd' if kind == BACKWARD else 'fwd'}_{name}": value for name, value in plain_config(config).items()}


def merging_splits() -> Checks:
    """Decoding leaves a partial result for each split of the keys, and where those are split depends on the tile.

    So the merged results are compared. The functions are called in the order of the kernel's arguments.
    """
    weights: list[torch.Tensor] = []

    def greatest(maxima: torch.Tensor, _: Config) -> torch.Tensor:
        weights[:] = [(maxima - maxima.amax(1, keepdim=True)).exp2().nan_to_num(0.0)]
        return maxima.amax(1)

    def merged(parts: torch.Tensor, _: Config) -> torch.Tensor:
        return (parts * weights[0].view(*weights[0].shape, *[1] * (parts.dim() - weights[0].dim()))).sum(1)

    return Checks({"arg_M": greatest, "arg_L": merged, "out_ptr0": merged})


class TunedAttention:
    """What a generated module has in place of one of FlexAttention's kernels.

    A key is the dynamic sizes and the mask's density, which is its mean number of blocks in a row. Each is rounded up
    to a power of two.
    """

    def __init__(self, takeover: Takeover, kernel: Attention, is_new: bool) -> None:
        """A kernel of a new graph will probably be searched, so its first configs are compiled ahead."""
        self._kernel = kernel
        self._takeover = takeover
        self._space = space_of(kernel)
        self._first = first_configs(kernel, self._space)
        if is_new:
            compile_ahead(kernel, self._first)
        self._lock = threading.RLock()
        self._launchers: dict[str, Callable[..., Any]] = {}
        self._choices: dict[tuple[int, ...], Config] = {}
        # By the density and all whole-number arguments: the launcher and its grid.
        self._launches: dict[tuple[int, ...], tuple[Callable[..., Any], tuple[int, ...]]] = {}
        # By the id of its first tensor, the density of each mask that has been read and still exists.
        self._densities: dict[int, int] = {}
        self._latest_density = 0
        self._reads = 0
        self._next_read = 0.0

    def run(self, *args: Any, stream: int | None, **kwargs: Any) -> Any:
        """The last three arguments are the default config's grid."""
        sizes = self._density(args), *[each for each in args if type(each) is int]
        launch, grid = self._launches.get(sizes) or self._launch_for(sizes, args)
        return launch(*args[:-3], *grid, stream=stream, **kwargs)

    def _density(self, args: Sequence[Any]) -> int:
        """A mask that is not read counts as the latest one."""
        counts = [args[place] for place in self._kernel.counts]
        if not counts:
            return 0
        density = self._densities.get(id(counts[0]))
        is_due = self._reads < MASKS_READ or time.monotonic() > self._next_read
        if density is None and is_due and not is_capturing():
            with unobserved():
                blocks = float(sum(each.sum() for each in counts)) / max(counts[0].numel(), 1)
            density = self._densities[id(counts[0])] = triton.next_power_of_2(math.ceil(blocks))
            weakref.finalize(counts[0], self._densities.pop, id(counts[0]), None)
            self._reads += 1
            self._next_read = time.monotonic() + READ_SECONDS
        if density is not None:
            self._latest_density = density
        return self._latest_density

    def _launch_for(self, sizes: tuple[int, ...], args: Sequence[Any]) -> tuple[Callable[..., Any], tuple[int, ...]]:
        kernel = self._kernel
        # After a graph's capture or a tuned function's trial, a later launch may yet search.
        is_final = not (is_capturing() or SESSION.is_searching() or 0 in args[-3:])
        with self._lock, unobserved():
            if kernel.has_known_grid(args):
                config = self._choose(sizes[0], sizes[1:-3], args, is_final=is_final)
                grid = kernel.grid(args, config)
            else:
                self._keep_default("Inductor launches it with a grid that smarttune cannot work out")
                config = kernel.baseline
                grid = tuple(args[-3:])
            found = self._launcher(config), grid
            if is_final:
                if len(self._launches) >= MAX_SIZES:
                    self._launches.clear()
                self._launches[sizes] = found
        return found

    def _choose(self, density: int, sizes: Sequence[int], args: Sequence[Any], *, is_final: bool) -> Config:
        kernel = self._kernel
        key = density, *map(triton.next_power_of_2, sizes)
        if key in self._choices:
            return self._choices[key]
        names = [name for name, value in zip(kernel.parameters, args, strict=False) if type(value) is int]
        values = dict(zip(names, key[1:], strict=True))
        # Masks of one kind may fall on both sides of a power of two, so a neighbour's winner will do.
        keys = [
            TemplateKey(kernel.kind, kernel, self._space, args[0].device, {**values, "blocks_per_row": each})
            for each in (density, 2 * density, density // 2)
        ]
        choice = self._first_that_fits(
            self._configs_for(keys, args, may_search=is_final and SESSION.mode_of().may_time)
        )
        if is_final:
            self._choices[key] = choice
        return choice

    def _keep_default(self, reason: str) -> None:
        self._takeover.leave(self._kernel.kind, f"{self._kernel.kind} keeps Inductor's default config: {reason}")

    def _configs_for(self, keys: Sequence[TemplateKey], args: Sequence[Any], *, may_search: bool) -> Iterator[Config]:
        """The winner, and then the default and ever smaller configs, since the default may not fit the GPU."""
        kernel = self._kernel
        try:
            with contextlib.ExitStack() as lock:
                config = next(filter(None, (self._adopt(key, key.stored()) for key in keys)), None)
                if config is None and may_search:
                    config = self._adopt(keys[0], keys[0].lock(lock)) or self._search(keys[0], args)
        except SettingError:
            raise
        except Exception as error:
            self._keep_default(describe(error))
            config = None
        finally:
            stop_compiling_ahead(kernel)
        if config is not None:
            yield config
        SESSION.announce(Decision(kernel.kind, keys[0].values, plain_config(kernel.baseline), "fallback"))
        yield kernel.baseline
        yield from smaller_configs(kernel)

    def _first_that_fits(self, configs: Iterable[Config]) -> Config:
        errors = []
        for config in configs:
            try:
                self._launcher(config)
                return config
            except (RuntimeError, OutOfResources) as error:
                errors.append(error)
        raise errors[0]

    def _launcher(self, config: Config) -> Callable[..., Any]:
        """A CUDA graph may have the binary, so its launcher is kept for good."""
        if (name := config_key(config)) not in self._launchers:
            self._launchers[name] = self._kernel.launcher(config)
        return self._launchers[name]

    def _adopt(self, key: TemplateKey, stored: Winner | None) -> Config | None:
        if stored is None:
            return None
        self._takeover.count("store", key.name)
        self._report(key, dict(stored.config), stored.speedup)
        return dict(stored.config)

    def _search(self, key: TemplateKey, args: Sequence[Any]) -> Config:
        began = time.perf_counter()
        kernel = self._kernel
        checks = self._takeover.checks_of(key.name)
        if kernel.kind == DECODING:
            checks = replace(checks, rules={**merging_splits().rules, **checks.rules})
        job = key.submit(args, checks, self._first, lambda best: (best.ms or 0.0) >= CLIMBING_MS, top_k=TOP_K)
        outcome = job.result()
        self._takeover.count("search", key.name)
        if outcome.winner.doubt:
            kept = trial_to_keep(outcome.result.trials, outcome.trial, outcome.winner.doubt)
            self._report(key, kept.config, outcome.result.speedup if kept is outcome.trial else 1.0)
            return kept.config
        winner = key.publish(outcome.winner, outcome, began)
        self._report(key, dict(winner.config), winner.speedup)
        return dict(winner.config)

    def _report(self, key: TemplateKey, config: Config, speedup: float | None) -> None:
        gain = f"{speedup:.2f}x over the default" if speedup else "the default does not work"
        where = f"{key.name} with {format_config(key.values)}"
        self._takeover.count("note", key.name, f"{where}: {gain}; kernel_options={as_kernel_options(key.name, config)}")


def installed(takeover: Takeover) -> contextlib.AbstractContextManager[None]:
    """Entering it raises `UnsupportedError` if this torch lacks a hook."""

    def leave(name: str, reason: str) -> None:
        takeover.leave(name, f"{name} is left to Inductor: {reason}")

    return in_place_of_attentions_tuner(leave, functools.partial(TunedAttention, takeover))
