"""The configs with which a search starts when other shapes of its kernel have been searched."""

from collections.abc import Callable, Sequence

from smarttune.core.config import Config
from smarttune.core.keys import PastSearch, StudyKey
from smarttune.search.prediction import rank_configs
from smarttune.search.space import Point, Space
from smarttune.search.timed_shapes import TimedShape, by_position
from smarttune.workers.priority import give_way


def predicted_fastest(
    space: Space,
    study_key: StudyKey,
    past_searches: Sequence[PastSearch],
    grid_of: Callable[[Config], Sequence[int] | None],
    processors: int | None,
) -> list[Point]:
    """The dispatcher's ranking of the configs that those searches found valid, for this search's shape."""
    known: list[TimedShape] = []
    points: dict[str, Point | None] = {}
    for past in sorted(past_searches, key=study_key.distance):
        give_way()
        if timed := [trial for trial in past.trials if trial.ms]:
            winner = min(timed, key=lambda trial: (trial.final_ms is None, trial.final_ms or trial.ms))
            known.append(TimedShape.of(past.sizes, past.trials, winner))
            points |= {trial.key: space.point(trial.config) for trial in timed if trial.key not in points}
    allowed = {key: point for key, point in points.items() if point is not None}
    ranking = rank_configs(
        known,
        by_position(study_key.sizes),
        is_allowed=allowed.__contains__,
        grid_of=lambda key: grid_of(space.config(allowed[key])),
        has_binary=lambda key: False,
        processors=processors,
    )
    return [allowed[key] for key in ranking]
