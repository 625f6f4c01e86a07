"""What a Triton `Autotuner` adds to a launch: pruning, hooks, `reset_to_zero` and the user's `do_bench`."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime import Autotuner

from smarttune.bench.machine import Machine
from smarttune.bench.sandbox import SnapshotBlocks
from smarttune.bench.tensors import Layout, named_tensors, unwrap
from smarttune.calls.config_set import ConfigSet, with_default_options
from smarttune.calls.kernel import KernelCall, machine_of
from smarttune.calls.kernel_arguments import triton_config
from smarttune.core.config import CONFIG_OPTIONS, Config, config_key, format_config
from smarttune.core.errors import InputError, TuningError
from smarttune.core.fingerprints import fingerprint, function_name
from smarttune.core.settings import Settings
from smarttune.core.trial import Trial
from smarttune.dispatch.keys import Keys, Pruned, prune_early
from smarttune.dispatch.lookup import Lookup, TunerOptions, listed
from smarttune.engine.events import EMPTY_GRID, Decision
from smarttune.engine.result import SearchOptions
from smarttune.triton_compat import tuners
from smarttune.triton_compat.cpu_launch import DOES_NOT_FIT, wraps_interpreted
from smarttune.triton_compat.functions import by_name, defaults_of, innermost

QUANTILES = (0.5, 0.2, 0.8)
# Two timers measure the same thing if they agree within this share, or within these milliseconds. On an H100, Triton's
# `do_bench` reads 0.6 to 1.9 us more than the built-in timer for most short kernels.
AGREEMENT = 0.1
AGREEMENT_MS = 2e-3
# A finalist this far behind cannot then catch up, and Triton's `do_bench` would spend 0.12 s on it.
BEHIND = 1.02
# The users' timers that have agreed with the built-in one, and those of them that only call Triton's `do_bench`, which
# measures what the built-in one does. Libraries give all their kernels one timer.
_agreeing_timers: set[str] = set()
_equal_timers: set[str] = set()


class KernelLookup(Lookup):
    """One launch of a Triton `Autotuner`. Its `kwargs` have `grid` and `warmup`, as `run` gets them."""

    usual_key = staticmethod(with_default_options)

    def __init__(
        self,
        tuner: Autotuner,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: TunerOptions,
        keys: Keys,
        launcher: Callable[..., Any],
    ) -> None:
        """`launcher` launches the kernel below the tuner."""
        super().__init__(tuner, args, kwargs, options, keys)
        self._launcher = launcher
        self.is_warmup = bool(kwargs.get("warmup"))
        self.is_pruned = tuners.prunes_early(tuner)

    @functools.cached_property
    def call(self) -> KernelCall:
        tuner = self.tuner
        kwargs = {name: value for name, value in self.kwargs.items() if name not in ("grid", "warmup")}
        grid = self.kwargs.get("grid") or (1,)
        call = KernelCall(tuner.fn, self.args, kwargs, grid, *self._offered(), **self.options.for_call)
        call.trial_hooks = tuners.users_pre_hook(tuner), tuners.users_post_hook(tuner)
        return call

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        # A parameter that is named `grid` or `warmup` comes by position, and is no launch's keyword.
        positional = by_name(innermost(self.tuner.fn), self.args, self.tuner.arg_names)
        return positional | {name: value for name, value in self.kwargs.items() if name not in positional}

    @property
    def triton_can_take_over(self) -> bool:
        return self.options.is_foreign and (wraps_interpreted(self.tuner.fn) or torch.accelerator.is_available())

    @property
    def launches_nothing(self) -> bool:  # type: ignore[override]
        return self.call.has_empty_grids()

    @functools.cached_property
    def machine(self) -> Machine:
        machine = machine_of(self.arguments)
        if machine.gpu is None and torch.cuda.is_available() and not wraps_interpreted(self.tuner.fn):
            raise InputError(f"the tensors of {self.name} are on the CPU: move them to the GPU")
        return machine

    @functools.cached_property
    def pruned(self) -> Pruned:
        if not self.is_pruned:
            return Pruned(self._unpruned, set(), has_read_data=False)
        return prune_early(self.tuner, self._unpruned, self.args, self.kwargs)

    def explain_missing(self, config: triton.Config, guess: Decision) -> Decision:
        """An empty launch needs no winner, and never gets one."""
        bound = self.call.bound
        _, grid = bound.resolve({**bound.given, **config.all_kwargs()})
        if 0 in grid:
            return replace(guess, origin="only", winner=None, notes=(EMPTY_GRID,))
        return super().explain_missing(config, guess)

    def on_snapshot(self, layout: Layout, shared: SnapshotBlocks | None = None) -> Lookup:
        moved = super().on_snapshot(layout, shared)
        # The variables that change the binaries are read again, as the search will find them.
        del moved.key
        return moved

    def before_search(self, settings: Settings, options: SearchOptions) -> tuple[Settings, SearchOptions]:
        if tuners.users_pre_hook(self.tuner) is None:
            # The winner's launch zeroes `reset_to_zero` anyway. Doing it now makes the copies start from zeros too.
            self._zero_outputs(self.arguments)
        # Behind the caller, the user's timer would launch between the caller's own kernels.
        if self._do_bench is not None and self.call.may_run_in_caller:
            options = replace(options, rerank=self._rank_by_users_timer)
        return settings, options

    def before_first_launch(self, config: triton.Config) -> None:
        """What Triton's tuner does to the caller's tensors before the winner's launch."""
        if (pre_hook := tuners.users_pre_hook(self.tuner)) is not None:
            pre_hook(self.arguments | config.all_kwargs(), reset_only=True)
        else:
            self._zero_outputs(self.arguments)

    def tell_triton(self, key: object, *, searched: bool) -> None:
        tuners.tell_listener(self.tuner, key, searched=searched)

    def _make_live(self, config: Config) -> triton.Config:
        # If the call passes an option such as `num_warps`, the config must not pass its default too.
        return triton_config({name: None for name in CONFIG_OPTIONS if name in self.kwargs} | config)

    def _offered(self) -> tuple[ConfigSet, Any]:
        """The configs that pruning leaves, and the baseline if it is allowed."""
        options = self.options
        configs = options.space
        if configs is None or self.is_pruned or tuners.has_perf_model(self.tuner):
            positional = dict(zip(self.tuner.arg_names, self.args, strict=False))
            left = tuners.run_perf_model(self.tuner, self.pruned.configs, positional, self.kwargs)
            if not left:
                raise InputError(f"prune_configs_by leaves no config of {self.name}")
            configs = ConfigSet.of_list(list(left), options.constraint if options.space is None else None)
        is_allowed = options.baseline is None or not self.is_pruned or self._survives_pruning(options.baseline)
        return configs, options.baseline if is_allowed else None

    @functools.cached_property
    def _unpruned(self) -> list[triton.Config]:
        if (space := self.options.space) is not None:
            return [self._from_space(config) for config in listed(space, "prune_configs_by")]
        return self.tuner.configs if self.options.configs is None else self.options.configs

    def _survives_pruning(self, baseline: Any) -> bool:
        """A baseline gives the reference output, so one that pruning rules out would reject the right configs."""
        whole = ConfigSet.of_list(list(self._unpruned), None)
        extended = whole.with_baseline(baseline, defaults_of(innermost(self.tuner.fn)) | CONFIG_OPTIONS)
        own = extended.listed[config_key(extended.baseline or {})]
        if own in self._unpruned:
            return own in self.pruned.configs
        return own in prune_early(self.tuner, [*self._unpruned, own], self.args, self.kwargs).configs

    def _zero_outputs(self, arguments: Mapping[str, Any]) -> None:
        for name in self.tuner.reset_to_zero:
            for tensor in _tensors_in(arguments.get(name)):
                tensor.zero_()

    @functools.cached_property
    def _do_bench(self) -> Any:
        found = tuners.users_do_bench(self.tuner)
        # The timers that `warmup`, `rep` and `use_cuda_graph` stand for need a GPU.
        from_triton = getattr(found, "__module__", "").startswith("triton.")
        return None if self.machine.gpu is None and from_triton else found

    def _timer(self) -> tuple[str, dict[str, str]]:
        do_bench = self._do_bench
        then = tuners.timer_options(self.tuner) or (do_bench and function_name(do_bench))
        name = f"{self.call.timer}, then {then}" if then else self.call.timer
        return name, {} if do_bench is None else {"timer": fingerprint(do_bench, is_timer=True)}

    def _rank_by_users_timer(self, finalists: list[Trial]) -> list[Trial]:
        """The finalists come in the order of the built-in timer's times, and have all survived in the timing worker."""
        timer = f"{self.key.timer} {self.key.conditions['timer']}"
        on_gpu = self.machine.gpu is not None
        # The user's timer also sees what hooks do, which may differ from config to config.
        may_be_equal = on_gpu and not (self.config_set.has_pre_hooks or self.call.bound.has_hooks)
        if may_be_equal and timer in _equal_timers:
            return finalists
        times: dict[Trial, float] = {}
        with self.call.scratch_arguments() as arguments:
            if arguments is None:
                return finalists
            for trial in finalists:
                is_behind = (trial.final_ms or 0.0) > BEHIND * (finalists[0].final_ms or 0.0)
                if on_gpu and is_behind and timer in _agreeing_timers and not trial.is_baseline:
                    continue
                times[trial], is_tritons = self._users_time(arguments, trial)
                if not all(_agree(each.final_ms or 0.0, ms) for each, ms in times.items()):
                    _agreeing_timers.discard(timer)
                elif may_be_equal and is_tritons:
                    _equal_timers.add(timer)
                    return finalists
                elif len(times) >= 2:
                    _agreeing_timers.add(timer)
        ranked = sorted((trial for trial in times if times[trial] < math.inf), key=times.__getitem__)
        for trial in ranked:
            trial.final_ms = times[trial]
        return ranked or finalists

    def _users_time(self, arguments: dict[str, Any], trial: Trial) -> tuple[float, bool]:
        """The time, and whether every launch came straight from Triton's `do_bench`."""
        tuner = self.tuner
        config = self.live(trial.config)
        args, keywords = self.call.bound.split(arguments)
        kwargs = self.kwargs | keywords | config.all_kwargs()
        everything = arguments | kwargs
        pre_hook, post_hook = self.call.trial_hooks
        restored = [(each, each.clone()) for name in tuner.restore_value for each in _tensors_in(arguments.get(name))]
        from_triton = set()

        def kernel_call() -> None:
            from_triton.add(tuners.is_called_by_do_bench())
            if config.pre_hook is not None:
                config.pre_hook(everything)
            if pre_hook is not None:
                pre_hook(everything)
            else:
                self._zero_outputs(arguments)
            self._launcher(*args, **kwargs)
            if post_hook is not None:
                post_hook(everything, exception=None)
            else:
                for tensor, saved in restored:
                    tensor.copy_(saved)

        try:
            answer = self._do_bench(kernel_call, quantiles=QUANTILES)
        except (*DOES_NOT_FIT, torch.OutOfMemoryError):
            return math.inf, False
        try:
            ms = float(np.ravel(answer)[0])
        except (TypeError, ValueError, IndexError):
            shown = format_config(trial.config)
            raise TuningError(f"do_bench must give a time, and gave {answer!r} for {shown}") from None
        return math.inf if math.isnan(ms) else ms, from_triton == {True}


def _agree(ours: float, theirs: float) -> bool:
    return math.isclose(ours, theirs, rel_tol=AGREEMENT, abs_tol=AGREEMENT_MS)


def _tensors_in(value: object) -> list[torch.Tensor]:
    return [unwrap(tensor).detach() for _, tensor in named_tensors({"": value})]
