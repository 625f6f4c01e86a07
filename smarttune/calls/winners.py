"""The winners of several implementations as one call, so that they are timed in turns on one set of copies."""

from collections.abc import Mapping
from dataclasses import replace

from smarttune.bench.launch import Launch
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.on_device import DeviceCall, Inputs
from smarttune.core.backend import CompiledConfig, Failure, Needs
from smarttune.core.config import Config
from smarttune.search.space import Space

NAME = "implementation"


class WinnersCall(DeviceCall):
    """A call whose configs are the implementations' names. Each implementation must still be `opened`."""

    def __init__(self, winners: Mapping[str, tuple[DeviceCall, CompiledConfig]], inputs: Inputs) -> None:
        self._winners = winners
        (name, (first, compiled)) = next(iter(winners.items()))
        self.name = "the winners"
        self.study_key = replace(first.study_key, kernel=self.name)
        self.config_set = ConfigSet(Space.of_values({NAME: list(winners)}), {})
        # The user's check functions take real configs, and have passed each winner already.
        self.load(replace(inputs, rules=inputs.rules.without_functions()))
        self.has_functions = any(call.has_functions for call, _ in winners.values())
        self.compare_with(first.as_other_winner(compiled, name))
        # Each winner has been compared with the first on random inputs already, if those were needed.
        self._checks.has_chosen = True

    def builds(self, config: Config) -> Needs | Failure:
        call, compiled = self._winners[config[NAME]]
        return call.builds(compiled.config)

    def launch_of(self, compiled: CompiledConfig) -> Launch:
        call, own = self._winners[compiled.config[NAME]]
        return call.as_other_winner(own, compiled.config[NAME]).launch
