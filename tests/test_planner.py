"""The planner of a sweep, driven as its searches drive it."""

import random

import pytest

from smarttune.core.keys import PastSearch
from smarttune.core.settings import Settings
from smarttune.core.trial import Status, Trial
from smarttune.search.constants import DEFAULT_CONSTANTS
from smarttune.search.planner import Planner
from smarttune.search.search import PriorKnowledge
from smarttune.search.space import Space

SPACE = Space.of_values({"BLOCK": [256, 512, 1024], "num_warps": [1, 2, 4, 8], "num_stages": [1, 2, 3]})


@pytest.mark.timeout(20)
@pytest.mark.parametrize("seed", range(24))
def test_an_open_shape_always_has_work_whatever_shapes_that_have_left_are_trying(seed):
    def result(shape, point):
        is_valid = shape not in hopeless and rng.random() < 0.9
        ms = rng.uniform(1, 1.2) if is_valid else None
        return Trial(SPACE.config(point), status=Status.OK if is_valid else Status.WRONG_RESULT, ms=ms, built=True)

    rng = random.Random(seed)
    planner = Planner(SPACE, PriorKnowledge(), Settings(workers=2, seed=seed), DEFAULT_CONSTANTS)
    shapes, hopeless = [], set()
    while len(shapes) < 4 or any(shape.is_open for shape in shapes):
        if len(shapes) < 4 and rng.random() < 0.1:
            shapes.append(planner.join(PastSearch("", (128 << len(shapes),), ()), (), lambda: None))
            hopeless |= set(shapes[-1:] * (rng.random() < 0.5))
        # A search that goes on alone starts trials which may take any time, or be given up at its end.
        for shape in shapes:
            if not shape.is_open and rng.random() < 0.2:
                planner.note_start(shape, rng.choice(SPACE.points))
        planner.plan()
        asked = [shape for shape in shapes if shape.requests]
        assert asked or not any(shape.is_open for shape in shapes)
        if asked:
            shape = rng.choice(asked)
            point, *_ = shape.requests.popleft()
            planner.note_result(shape, point, result(shape, point))
    assert all(shape.tried for shape in shapes)
