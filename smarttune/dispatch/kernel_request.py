"""A launch of an autotuned Triton kernel whose key is new to this process."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import triton
from triton.runtime import Autotuner

from smarttune.bench.machine import Machine
from smarttune.bench.sandbox import Snapshot
from smarttune.bench.tensors import Layout, launch_device, may_be_address, named_tensors, unwrap
from smarttune.calls.closures import is_self_contained, with_present_variables
from smarttune.calls.config_set import ConfigSet, with_default_options
from smarttune.calls.grids import GridTable, final_arguments
from smarttune.calls.identity import (
    compiler_name,
    conditions_of,
    describe_arguments,
    file_digest,
    heuristic_values,
    ordered_arguments,
    outline_digest,
)
from smarttune.calls.kernel import KernelTunable
from smarttune.calls.kernel_arguments import Call, triton_config
from smarttune.calls.on_device import Inputs
from smarttune.core.config import CONFIG_OPTIONS, Config, Plain, config_key, digest
from smarttune.core.errors import EmptyLaunch, InputError, UnsupportedError
from smarttune.core.fingerprints import fingerprint, function_name, inexact_values
from smarttune.core.keys import DispatchKey
from smarttune.dispatch.keys import Keys
from smarttune.dispatch.pruning import Pruned, prune_by_model, prune_early, prunes_early
from smarttune.dispatch.request import Request, TunerOptions, listed
from smarttune.triton_compat.compiler import Specialiser, is_cached
from smarttune.triton_compat.cpu_launch import wraps_interpreted
from smarttune.triton_compat.functions import by_name, innermost, tell_listener, users_do_bench


class KernelRequest(Request):
    """One launch of a Triton `Autotuner`. Its `kwargs` have `grid` and `warmup`, as `run` gets them."""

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
        self.launcher = launcher
        self.is_warmup = bool(kwargs.get("warmup"))
        self.is_pruned = prunes_early(tuner)

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        # A parameter that is named `grid` or `warmup` comes by position, and is no launch's keyword.
        positional = by_name(innermost(self.tuner.fn), self.args, self.tuner.arg_names)
        return positional | {name: value for name, value in self.kwargs.items() if name not in positional}

    @property
    def given(self) -> Mapping[str, Any]:
        return self.call.given

    @property
    def keywords(self) -> dict[str, Any]:
        return self.call.split(self.call.given)[1]

    @property
    def triton_can_take_over(self) -> bool:
        return self.is_foreign and (wraps_interpreted(self.tuner.fn) or torch.accelerator.is_available())

    @functools.cached_property
    def call(self) -> Call:
        kwargs = {name: value for name, value in self.kwargs.items() if name not in ("grid", "warmup")}
        call = Call(self.tuner.fn, self.args, kwargs, self.kwargs.get("grid") or (1,))
        if self.tuner.user_defined_pre_hook:
            call.before_trial = self.tuner.pre_hook
        if self.tuner.user_defined_post_hook:
            call.after_trial = self.tuner.post_hook
        return call

    @functools.cached_property
    def config_set(self) -> ConfigSet:
        found = self._pruned_set()
        baseline = self.options.baseline
        if found.uneven_options:
            found = found.for_target(self.machine.target, self.name, self.tuner.arg_names)
        if baseline is None or not self._allows_baseline(baseline):
            return found
        return found.with_baseline(baseline, self.call.defaults)

    @functools.cached_property
    def pruned(self) -> Pruned:
        configs = self._unpruned
        if not self.is_pruned:
            return Pruned(configs, set(), has_read_data=False)
        return prune_early(self.tuner, configs, self.args, self.kwargs)

    @functools.cached_property
    def _unpruned(self) -> list[triton.Config]:
        if (space := self.options.space) is not None:
            return [self._from_space(config) for config in listed(space, "prune_configs_by")]
        return self.tuner.configs if self.options.configs is None else self.options.configs

    def _pruned_set(self) -> ConfigSet:
        tuner = self.tuner
        space = self.options.space
        if space is not None and not (self.is_pruned or tuner.perf_model):
            return space
        left = prune_by_model(tuner, self.pruned.configs, self.args, self.kwargs)
        if not left:
            raise InputError(f"prune_configs_by leaves no config of {self.name}")
        return ConfigSet.of_list(list(left), self.options.constraint if space is None else None)

    def _allows_baseline(self, baseline: Any) -> bool:
        """A baseline gives the reference output, so one that pruning rules out would reject the right configs."""
        if not self.is_pruned:
            return True
        whole = ConfigSet.of_list(list(self._unpruned), None)
        extended = whole.with_baseline(baseline, self.call.defaults)
        own = extended.listed[config_key(extended.baseline or {})]
        if own in self._unpruned:
            return own in self.pruned.configs
        return own in prune_early(self.tuner, [*self._unpruned, own], self.args, self.kwargs).configs

    @functools.cached_property
    def machine(self) -> Machine:
        views = named_tensors(self.arguments)
        for name, view in views:
            if (device := unwrap(view).device).type not in ("cpu", "cuda"):
                raise UnsupportedError(f"smarttune cannot time kernels on {device}, where {name} is")
        machine = Machine.of(launch_device(views))
        if machine.gpu is None and torch.cuda.is_available() and not wraps_interpreted(self.tuner.fn):
            raise InputError(f"the tensors of {self.name} are on the CPU: move them to the GPU")
        return machine

    @functools.cached_property
    def do_bench(self) -> Any:
        found = users_do_bench(self.tuner)
        # The timers that `warmup`, `rep` and `use_cuda_graph` stand for need a GPU.
        from_triton = getattr(found, "__module__", "").startswith("triton.")
        return None if from_triton and self.machine.gpu is None else found

    @functools.cached_property
    def key(self) -> DispatchKey:
        tuner = self.tuner
        timer = self.timer
        if (tuner.num_warmups, tuner.num_reps, tuner.use_cuda_graph) != (None, None, False):
            timer += f", then warmup={tuner.num_warmups} rep={tuner.num_reps} use_cuda_graph={tuner.use_cuda_graph}"
        elif self.do_bench is not None:
            timer += f", then {function_name(self.do_bench)}"
        keys = self.keys
        call = self.call
        space = self.config_set.space
        conditions = conditions_of(call, keys.values(self.arguments))
        if self.do_bench is not None:
            conditions["timer"] = fingerprint(self.do_bench, is_timer=True)
        # A smaller space needs no such condition, because its digest covers exactly the allowed configs.
        if space.points is None and space.constraint is not None:
            conditions["constraint"] = fingerprint(space.constraint)
        identity = call.name, call.source.digest, self.machine.name, compiler_name(), timer
        return DispatchKey(
            *identity, keys.named(self.arguments), conditions=conditions, architecture=self.machine.target.name
        )

    def tunable(self, expected: Callable[[], object]) -> KernelTunable:
        if not self.tuner.user_defined_pre_hook:
            # The winner's launch zeroes `reset_to_zero` anyway. Doing it now makes the copies start from zeros too.
            self.zero_outputs()
        return KernelTunable(
            self.call, self.config_set, Inputs.read(self.call.given, self.timer, expected(), self.options.checks)
        )

    @functools.cached_property
    def description(self) -> tuple[Mapping[str, Plain], str, object]:
        return describe_arguments(*ordered_arguments(self.call), may_be_address)

    def specialisation_of(self, key: str) -> str:
        call = self.call
        config = self.config_set.alike(key)
        arguments = final_arguments(call, config) if call.heuristics and config is not None else None
        derived = outline_digest({name: arguments[name] for name, _ in call.heuristics}) if arguments else ""
        return self.description[1] + derived

    def layout_to_copy(self, *, reads_tables: bool) -> Layout:
        if self._grids.is_empty():
            raise EmptyLaunch
        return Layout(self.call.given, reads_tables=reads_tables)

    def on_snapshot(self, layout: Layout) -> "KernelRequest":
        snapshot = Snapshot(layout, self.call.given)
        twin = self._twin(snapshot)
        call = copy.copy(self.call)
        call.given = snapshot.arguments
        call.counterpart = snapshot.counterpart
        call.grid = None if self._grids.fill() else with_present_variables(call.grid, snapshot.counterpart)
        twin._grids = self._grids.detached()
        call.known_grid = twin._grids.of
        (twin.args, keywords) = call.split(call.given)
        twin.call = call
        twin.kwargs = self.kwargs | keywords | {"grid": call.grid}
        # The variables that change the binaries are read again, as the search will find them.
        vars(twin).pop("key", None)
        return twin

    def freeze_callbacks(self) -> bool:
        assert self.snapshot is not None
        call = self.call
        snapshot = self.snapshot
        frozen = [self.call.grid, self.call.wrapper]

        def freeze(callback: Any) -> Any:
            frozen.append(with_present_variables(callback, snapshot.counterpart))
            return frozen[-1]

        call.heuristics = [(name, freeze(heuristic)) for name, heuristic in call.heuristics]
        call.run_hooks = list(map(freeze, call.run_hooks))
        call.before_trial = freeze(call.before_trial)
        call.after_trial = freeze(call.after_trial)
        if self.config_set.has_pre_hooks:
            hooks = {id(config.pre_hook): config.pre_hook for config in self.config_set.listed.values()}
            call.frozen_hooks = {place: freeze(hook) for place, hook in hooks.items()}
        return is_self_contained(tuple(frozen), snapshot.is_copy)

    def grid_of(self, key: str) -> Sequence[int] | None:
        config = self.config_set.alike(key)
        return None if config is None else self._grids.of(config)

    def has_binary(self, key: str) -> bool | None:
        call = self.call
        config = self.config_set.alike(key)
        target = self.machine.target
        if config is None or call.is_interpreted or call.has_hooks or self.config_set.has_pre_hooks:
            return None
        if (arguments := final_arguments(call, config)) is not None:
            # Whatever is wrong with the config shows when it is launched.
            with contextlib.suppress(Exception):
                return is_cached(call.function, self._specialise(arguments), target)
        return None

    usual_key = staticmethod(with_default_options)

    @functools.cached_property
    def _specialise(self) -> Specialiser:
        return Specialiser(self.call.function, self.machine.target)

    @functools.cached_property
    def _grids(self) -> GridTable:
        return GridTable(self.call, self.config_set.space, has_pre_hooks=self.config_set.has_pre_hooks)

    def traits_of(self, config: Mapping[str, Any]) -> dict[str, str]:
        tuned = self.live(config).all_kwargs()
        traits = super().traits_of(config)
        if tuned.get("ir_override"):
            traits["values"] = digest(inexact_values(tuned) | {"ir_override": file_digest(tuned["ir_override"])})
        # A heuristic may rightly give another value for other arguments of the same key.
        if self.call.heuristics and (values := heuristic_values(self.call, tuned)) is not None:
            traits[f"heuristics at {outline_digest(self.call.given)}"] = values
        return traits

    def tell_triton(self, key: object, *, searched: bool) -> None:
        tell_listener(self.tuner, innermost(self.tuner.fn), key, searched=searched)

    def reset_outputs(self, config: triton.Config) -> None:
        """What Triton's tuner does to the caller's tensors before the winner's launch."""
        if self.tuner.user_defined_pre_hook:
            self.tuner.pre_hook(self.arguments | config.all_kwargs(), reset_only=True)
        else:
            self.zero_outputs()

    def zero_outputs(self, arguments: Mapping[str, Any] | None = None) -> None:
        for name in self.tuner.reset_to_zero:
            for tensor in tensors_in((arguments or self.arguments).get(name)):
                tensor.zero_()

    def _make_live(self, config: Config) -> triton.Config:
        # If the call passes an option such as `num_warps`, the config must not pass its default too.
        return triton_config({name: None for name in CONFIG_OPTIONS if name in self.kwargs} | config)


def tensors_in(value: object) -> list[torch.Tensor]:
    return [unwrap(tensor).detach() for _, tensor in named_tensors({"": value})]
