import importlib.util

import pytest

from smarttune.engine.events import Listener
from smarttune.engine.session import SESSION

# GPU machines without it can still run the kernel tests.
if importlib.util.find_spec("hypothesis"):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        max_examples=40,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("SMARTTUNE_DIR", str(tmp_path / "store"))
    monkeypatch.setenv("SMARTTUNE_WORKERS", "2")
    for name in ("OVERLAP_COMPILATION", "MODE", "WINNERS", "SNAPSHOT_MB"):
        monkeypatch.delenv(f"SMARTTUNE_{name}", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(SESSION.store, "exports", {})
    yield tmp_path / "store"
    SESSION.background.cancel_all()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture
def searches():
    """The result of every stored search, in order."""
    results = []
    with SESSION.listening(Listener(on_search=lambda _, result: result and result.study and results.append(result))):
        yield results
