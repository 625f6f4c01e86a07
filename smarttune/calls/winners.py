"""The winners of several implementations as one tunable, so that they are timed in turns on one set of copies."""

from collections.abc import Mapping
from dataclasses import replace

from smarttune.bench.launch import Launch
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.on_device import DeviceTunable, Inputs
from smarttune.core.backend import CompiledConfig, Failure, Incomplete, Task
from smarttune.core.config import Config
from smarttune.search.space import Space

NAME = "implementation"


class WinnersTunable(DeviceTunable):
    """A tunable whose configs are the implementations' names. Each implementation must still be `opened`."""

    def __init__(self, winners: Mapping[str, tuple[DeviceTunable, CompiledConfig]], inputs: Inputs) -> None:
        self._winners = winners
        (name, (first, compiled)) = next(iter(winners.items()))
        config_set = ConfigSet(Space.of_values({NAME: list(winners)}), {})
        # The user's check functions take real configs, and have passed each winner already.
        inputs = replace(inputs, rules=inputs.rules.without_functions())
        super().__init__(replace(first.study_key, kernel="the winners"), config_set, inputs)
        self.has_functions = any(tunable.has_functions for tunable, _ in winners.values())
        self.other_winner = first.as_other_winner(compiled, name)
        # Each winner has been compared with the first on random inputs already, if those were needed.
        self._checks.has_chosen = True

    def compile_task(self, config: Config) -> Task | Failure | Incomplete:
        tunable, compiled = self._winners[config[NAME]]
        return tunable.compile_task(compiled.config)

    def launch_of(self, compiled: CompiledConfig) -> Launch:
        tunable, own = self._winners[compiled.config[NAME]]
        return tunable.as_other_winner(own, compiled.config[NAME]).launch
