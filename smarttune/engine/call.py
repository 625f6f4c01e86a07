"""What a session needs to know of anything that it tunes."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from smarttune.core.backend import Backend, Launches, Role, Task
from smarttune.core.config import Config
from smarttune.core.keys import StudyKey
from smarttune.search.compile_model import Prior
from smarttune.search.space import Space


class Tunable(Launches, Backend, abc.ABC):
    """Something to tune, on one set of inputs: its identity, its space, and the tasks that compile and time a config.

    The tasks are those of `Backend`. The defaults here suit a tunable that needs no device.
    """

    # The kind of worker that compiles, and the name of the device that times. Searches on one device take turns at it.
    compile_role = Role("compile", Task(int))
    device = ""
    # The most registers that the target gives a thread.
    max_registers = 255
    # The GPU's multiprocessors, if their number is known.
    processors: int | None = None
    # Whether the user has said what the outputs must be, so that one valid config is enough to be believed.
    has_expected = False
    # Whether every config's grid is empty. `check` finds that out.
    launches_nothing = False
    is_gpu_timing = True
    # Whether studies with the same specialisation are sure to have the same binaries.
    shares_binaries = True
    # The compile-time prior, if the compiler is not Triton.
    prior: Prior | None = None
    # Whether the user chose the configs, and should hear of those that do not compile.
    is_users_space = True
    # Lines for the summary, about options that were left out of the space.
    notes: Sequence[str] = ()

    def __init__(self, study_key: StudyKey, space: Space) -> None:
        self.study_key = study_key
        self.space = space
        self.name = study_key.kernel

    def opened(self, scratch_folder: Callable[[], Path]) -> contextlib.AbstractContextManager[None]:
        """Around a whole search. What the search needs in the caller's process is freed when the outermost ends."""
        return contextlib.nullcontext()

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Around each step of a search. Other searches may run in the same thread between two steps."""
        return contextlib.nullcontext()

    def check(self) -> None:
        """Raise if no config can be launched, whatever its binary."""

    def warm_up(self) -> None:
        """Do what the first compile task would have to do, while the workers are still starting."""
        return

    def lack_of_room(self) -> str | None:
        """Why the device has no room for copies of the inputs, or None if it has."""
        return None

    def timing_role(self) -> Role | None:
        """The kind of timing worker to start, or None to time in the caller's process."""
        return None

    def is_device_crowded(self) -> bool:
        """Whether the caller is likely to want the memory that an idle timing worker holds."""
        return False

    def foreseen_grid(self, config: Config) -> Sequence[int] | None:
        """The grid of a config that may never be tried. Unlike `grid_of`, it runs no hook and touches no tensor."""
        return None

    def is_compiled(self, config: Config) -> bool | None:
        """Whether the compiler's cache has the config's binary, or None if only past searches can tell."""
        return None

    def as_users_config(self, config: Config) -> Any:
        return dict(config)
