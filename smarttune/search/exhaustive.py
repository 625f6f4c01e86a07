"""Which spaces are tried in full. This is asked before the workers start, so it must not import Optuna."""

from smarttune.core.settings import Settings
from smarttune.search.constants import DEFAULT_CONSTANTS, SearchConstants
from smarttune.search.space import Space


def is_tried_exhaustively(space: Space, settings: Settings, constants: SearchConstants = DEFAULT_CONSTANTS) -> bool:
    small = max(constants.exhaustive_per_worker * settings.workers, constants.always_exhaustive)
    most = space.size if settings.exhaustive else small + space.is_extended
    return space.size <= min(most, settings.max_trials or space.size)
