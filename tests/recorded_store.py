"""Filling the store by real searches of recorded or made-up times.

`python -m tests.recorded_store` stores the searches that `docs/improving-a-kernel.md` explains.
"""

import math
from pathlib import Path

from smarttune.calls.landscape import LandscapeCall, read_landscape, sizes_in
from smarttune.core.config import stable_digest
from smarttune.core.keys import StudyKey
from smarttune.core.settings import Settings
from smarttune.engine.result import SearchOptions
from smarttune.engine.session import Session
from smarttune.workers.simulation import SimulatedPool
from tests.made_up import ExactReplay

MODELS = Path(__file__).parent.parent / "models"


class RecordedKernel(LandscapeCall):
    """A landscape's shape as a kernel, whose grid tiles the first two sizes."""

    def grid_of(self, config):
        tiles = (config.get(name, math.inf) for name in ("BLOCK_M", "BLOCK_N"))
        return (
            math.prod(math.ceil(size / tile) or 1 for size, tile in zip(self.study_key.sizes, tiles, strict=False)),
        )


def store_search(found, shape, *, source=None, device="NVIDIA H200", has_winner=True, seed=0, **settings):
    """Search one shape, store its study and its winner, and give the result."""
    sizes = sizes_in(shape)
    values = dict(zip("MNK", sizes, strict=False))
    key = StudyKey(found.name, source or stable_digest(found.name), device, "triton 3.6.0", "device", values, "", sizes)
    session = Session(SimulatedPool(ExactReplay.real_clock))
    call = RecordedKernel(found, shape, (), key)
    outcome = session.submit(call, Settings(15, seed=seed, **settings), SearchOptions(name="optimize")).result()
    if has_winner:
        session.publish(key, outcome.winner, outcome.result.trials, replace=True)
    return outcome.result


if __name__ == "__main__":
    matmul = read_landscape(MODELS / "landscapes" / "matmul.csv")
    for each in matmul.shapes[1:]:
        store_search(matmul, each)
