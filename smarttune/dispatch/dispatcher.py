"""What smarttune keeps for one autotuner, and the launch of a known key. Imports neither torch nor Triton."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from smarttune.core.checks import Checks
from smarttune.core.errors import warn_once
from smarttune.dispatch.keys import Key, Keys, Strategy
from smarttune.session.events import WATCHES, is_unsettled

if TYPE_CHECKING:
    from smarttune.tunables.config_set import ConfigSet


@dataclass
class Options:
    """What `smarttune.autotune` adds to `triton.autotune`."""

    # One of these two, or neither if the list is the tuner's `.configs`.
    space: "ConfigSet | None" = None
    configs: list[Any] | None = None
    constraint: Callable[..., Any] | None = None
    expected: Callable[..., Any] | None = None
    policy: str | Callable[..., Any] = "bayesian"
    strategies: Mapping[str, Strategy] = field(default_factory=dict)
    timeouts: Mapping[str, Any] = field(default_factory=dict)
    checks: Checks = field(default_factory=Checks)


class Engine:
    def __init__(self, tuner: Any, options: Options, *, foreign: bool) -> None:
        self.options, self.name = options, str(tuner.base_fn.__name__)
        # Whether the tuner is Triton's, and could do without smarttune.
        self.is_foreign = foreign
        self.keys = Keys(tuner.arg_names, tuner.keys or (), options.strategies, in_call_order=foreign)
        # The store's keys of the searches so far.
        self.searched: list[Mapping[str, Any]] = []
        # Calls with one key in `.cache` may differ in the dtypes inside tuples and descriptors. Each has a winner.
        self._variants: dict[Key, dict[Key, Any]] = {}
        # Keys that have been launched on a fallback config.
        self.fallbacks: dict[Any, Any] = {}
        # For a subclass with its own `run`: by key, each config's time, and those that it has asked for.
        self.answers: dict[Any, tuple[dict[Any, float], set[Any]]] = {}
        # Told how each key was settled: "searched", "stored", "guessed" or "only".
        self.on_choice: Callable[[Engine, str], None] | None = None
        # None where `tuner.fn.run` serves.
        self._launcher: Callable[..., Any] | None = None
        self._is_ready = self.is_interpreted = False
        # A list's only config, and its twin without the options that the target lacks.
        self._only: tuple[Any, Any] = None, None
        for name in tuner.keys or ():
            if name not in tuner.arg_names:
                warn_once(
                    (tuner.base_fn, name),
                    f"the key {name!r} is no argument of {self.name}({', '.join(tuner.arg_names)}), so it is ignored",
                )

    def __getstate__(self) -> dict[str, Any]:
        """Another process has its own devices and its own installation."""
        return vars(self) | {"on_choice": None, "_launcher": None, "_is_ready": False, "_only": (None, None)}

    def run(self, tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any], configs: list[Any] | None) -> Any:
        """`configs` is None for a space."""
        if configs is not None and len(configs) == 1:
            if configs[0] is not self._only[0]:
                from smarttune.dispatch.shortlist import launchable

                self._only = configs[0], launchable(tuner, configs)[0]
            return self.launch(tuner, self._only[1], args, kwargs)
        key = self.keys.quick(args, kwargs)
        config = self.known(tuner, key) if key[1] else tuner.cache.get(key[0])
        if config is not None and not (WATCHES and is_unsettled((self, key))):
            return self.launch(tuner, config, args, kwargs)
        from smarttune.dispatch.first_call import first_call

        self._get_ready(tuner)
        return first_call(tuner, self, key, args, kwargs)

    def known(self, tuner: Any, key: tuple[Key, Key]) -> Any:
        """The key's config or None. What a user has put into `.cache`, or taken out, holds for all variants."""
        config, variants = tuner.cache.get(key[0]), self._variants.get(key[0], {})
        return variants.get(key[1]) if any(config is each for each in variants.values()) else config

    def remember(self, tuner: Any, key: tuple[Key, Key], config: Any) -> None:
        if key[1]:
            earlier = self._variants.get(key[0], {}) if key[0] in tuner.cache else {}
            self._variants[key[0]] = {**earlier, key[1]: config}
        tuner.cache[key[0]] = config

    def launch(self, tuner: Any, config: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tuner.best_config, tuned = config, config.all_kwargs()
        if config.pre_hook is not None:
            config.pre_hook({**dict(zip(tuner.arg_names, args, strict=False)), **kwargs, **tuned})
        if not self._is_ready:
            self._get_ready(tuner)
        return (self._launcher or tuner.fn.run)(*args, **kwargs, **tuned)

    def launcher(self, tuner: Any) -> Callable[..., Any]:
        self._get_ready(tuner)
        return self._launcher or tuner.fn.run

    def _get_ready(self, tuner: Any) -> None:
        if not self._is_ready:
            from smarttune.triton_compat.cpu_launch import stand_in_launcher, wraps_interpreted

            self._launcher, self.is_interpreted = stand_in_launcher(tuner.fn), wraps_interpreted(tuner.fn)
            self._is_ready = True
