"""A launch whose key is new to this process: its live configs, and its place in the store."""

import copy
import functools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime import Autotuner

from smarttune.bench.machine import Machine
from smarttune.bench.tensors import launch_device, named_tensors, unwrap
from smarttune.core.checks import Checks
from smarttune.core.config import CONFIG_OPTIONS, Config, config_key, digest, plain_config
from smarttune.core.errors import InputError, UnsupportedError
from smarttune.core.fingerprints import fingerprint, function_name, inexact_values
from smarttune.core.keys import DispatchKey
from smarttune.dispatch.keys import Keys, Strategy
from smarttune.search.compile_model import load_prior
from smarttune.search.features import Encoder
from smarttune.search.space import MAX_LISTED, Space
from smarttune.session.events import Decision, Origin
from smarttune.session.session import SESSION
from smarttune.store.winners import Winner
from smarttune.triton_compat.cpu_launch import wraps_interpreted
from smarttune.triton_compat.functions import by_name, innermost, users_do_bench
from smarttune.tunables.call import Call, triton_config
from smarttune.tunables.config_set import ConfigSet
from smarttune.tunables.identity import compiler_name, conditions_of, file_digest, heuristic_values, outline_digest

# How many configs of a space are tried for one that fits.
MAX_FALLBACKS = 64


@dataclass
class TunerOptions:
    """What `smarttune.autotune` adds to `triton.autotune`."""

    # One of these two, or neither if the list is the tuner's `.configs`.
    space: ConfigSet | None = None
    configs: list[triton.Config] | None = None
    constraint: Callable[..., Any] | None = None
    expected: Callable[..., Any] | None = None
    policy: str | Callable[..., Any] = "bayesian"
    strategies: Mapping[str, Strategy] = field(default_factory=dict)
    timeouts: Mapping[str, Any] = field(default_factory=dict)
    checks: Checks = field(default_factory=Checks)
    # Whether the tuner is Triton's own, which `install` has reached. It could do without smarttune.
    is_foreign: bool = False


@dataclass
class Request:
    """One launch of an autotuner, with its pruned list of configs and its key in the store, each made when needed."""

    tuner: Autotuner
    args: tuple[Any, ...]
    # With `grid` and `warmup`, as `run` gets them.
    kwargs: dict[str, Any]
    options: TunerOptions
    keys: Keys
    # What launches the kernel below the tuner.
    launcher: Callable[..., Any]

    def __post_init__(self) -> None:
        self.name, self.is_foreign = str(self.tuner.base_fn.__name__), self.options.is_foreign
        self._made: dict[str, triton.Config] = {}

    @property
    def can_search(self) -> bool:
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        return not (capturing or SESSION.is_searching() or self.kwargs.get("warmup"))

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        return by_name(innermost(self.tuner.fn), self.args, self.tuner.arg_names) | self.kwargs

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
        pruned = self._pruned()
        if not pruned.uneven_options:
            return pruned
        return pruned.for_target(self.machine.target, self.name, self.tuner.arg_names)

    def _pruned(self) -> ConfigSet:
        tuner, options = self.tuner, self.options
        space = options.space
        if space is not None and not (tuner.early_config_prune or tuner.perf_model):
            return space
        # Pruning runs on a copy, because it reads the call's arguments from the tuner, which other threads share.
        twin = copy.copy(tuner)
        twin.nargs = dict(zip(tuner.arg_names, self.args, strict=False))
        if space is not None:
            twin.configs = [self._from_space(config) for config in listed(space, "prune_configs_by")]
        elif options.configs is not None:
            twin.configs = options.configs
        pruned = list(twin.prune_configs(dict(self.kwargs)))
        if not pruned:
            raise InputError(f"prune_configs_by leaves no config of {self.name}")
        return ConfigSet.read(configs=pruned, constraint=options.constraint if space is None else None)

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
        tuner, timer = self.tuner, "device"
        if (tuner.num_warmups, tuner.num_reps, tuner.use_cuda_graph) != (None, None, False):
            timer += f", then warmup={tuner.num_warmups} rep={tuner.num_reps} use_cuda_graph={tuner.use_cuda_graph}"
        elif self.do_bench is not None:
            timer += f", then {function_name(self.do_bench)}"
        keys, call, space = self.keys, self.call, self.config_set.space
        conditions = conditions_of(call, keys.values(self.arguments))
        if self.do_bench is not None:
            conditions["timer"] = fingerprint(self.do_bench)
        # A smaller space needs no such condition, because its digest covers exactly the allowed configs.
        if space.points is None and space.constraint is not None:
            conditions["constraint"] = fingerprint(space.constraint)
        identity = call.name, call.source.digest, self.machine.name, compiler_name(), timer
        return DispatchKey(*identity, keys.named(self.arguments), conditions=conditions)

    @functools.cached_property
    def search_name(self) -> str:
        policy, expected = self.options.policy, self.options.expected
        name = policy if isinstance(policy, str) else function_name(policy)
        name += "" if expected is None else f", checked by {function_name(expected)}"
        return name + (f", check {checks}" if (checks := self.options.checks.digest) else "")

    def live(self, config: Mapping[str, Any]) -> triton.Config:
        """The `triton.Config` for a config or its plain form, or None if the live, pruned list lacks it."""
        found = self.config_set.space.find(config)
        if found is None:
            return None
        return self.config_set.listed[config_key(found)] if self.config_set.listed else self._from_space(found)

    def is_current(self, winner: Winner) -> bool:
        """Whether a stored winner can be used, because a search would have nothing new to try."""
        keys = self.config_set.keys
        covers = winner.space == self.config_set.digest or (keys is not None and keys <= winner.timings.keys())
        return covers and winner.search == self.search_name and self.still_holds(winner)

    def still_holds(self, winner: Winner, but_for: Collection[str] = ()) -> bool:
        """Whether the winner's config is still in the list, and would be compiled and timed as it was when it won."""
        if self.live(winner.config) is None or not winner.holds_under(self.key, but_for):
            return False
        now = self.traits_of(winner.config) if winner.traits else {}
        return all(now.get(name, trait) == trait for name, trait in winner.traits.items())

    def traits_of(self, config: Mapping[str, Any]) -> dict[str, str]:
        """Digests of what a config's stored form does not show, such as the values that heuristics give for it."""
        tuned = self.live(config).all_kwargs()
        inexact = inexact_values(tuned)
        if tuned.get("ir_override"):
            inexact["ir_override"] = file_digest(tuned["ir_override"])
        traits = {"values": digest(inexact)} if inexact else {}
        # A heuristic may rightly give another value for other arguments of the same key.
        if self.call.heuristics and (values := heuristic_values(self.call, tuned)) is not None:
            traits[f"heuristics at {outline_digest(self.call.given)}"] = values
        return traits

    def fallbacks(self) -> Iterator[triton.Config]:
        """The configs to launch untimed, in the order in which they are tried."""
        space = self.config_set.space
        return map(self.live, (self.config_set.configs or []) if self.config_set.listed else fallback_configs(space))

    def timings_of(self, winner: Winner) -> dict[triton.Config, float]:
        # A list keeps its own order. A space may have thousands of configs, of which few were tried.
        keys = [key for key in self.config_set.listed or winner.timings if key in winner.timings]
        configs = ((self.live(json.loads(key)), winner.timings[key]) for key in keys)
        found = {config: ms or math.inf for config, ms in configs if config is not None}
        return found | {self.live(winner.config): winner.ms}

    def decision(self, config: triton.Config, origin: Origin, winner: Winner | None) -> Decision:
        shown = plain_config(config.all_kwargs()) if winner is None else winner.config
        return Decision(self.name, self.keys.named(self.arguments), shown, origin, winner)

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

    def _from_space(self, config: Config) -> triton.Config:
        key = config_key(config)
        if key not in self._made:
            # If the call passes an option such as `num_warps`, the config must not pass its default too.
            self._made[key] = triton_config({name: None for name in CONFIG_OPTIONS if name in self.kwargs} | config)
        return self._made[key]


def tensors_in(value: object) -> list[torch.Tensor]:
    return [unwrap(tensor).detach() for _, tensor in named_tensors({"": value})]


def listed(config_set: ConfigSet, user: str) -> list[Config]:
    if config_set.configs is None:
        size = config_set.space.size
        raise InputError(f"{user} needs a list of all configs, and the space has {size:,}; the limit is {MAX_LISTED:,}")
    return config_set.configs


def fallback_configs(space: Space) -> list[Config]:
    """Some configs of a space, the same in every process: from mid-sized tiles down to small, then the large ones."""
    points = space.sample(np.random.default_rng(0), MAX_FALLBACKS) or space.examples
    order = np.argsort(load_prior().log_seconds(Encoder(space)(points).tiles), kind="stable").tolist()
    middle = (len(order) + 1) // 2
    return [space.config(points[at]) for at in [*reversed(order[:middle]), *order[middle:]]]
