import importlib.util

import pytest

from smarttune.store import exports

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
    for name in ("OVERLAP_COMPILATION", "MODE", "WINNERS"):
        monkeypatch.delenv(f"SMARTTUNE_{name}", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(exports, "_loaded", {})
    return tmp_path / "store"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture
def searches(monkeypatch):
    """The result of every search, in order."""
    from smarttune.session.session import Job

    results, run = [], Job.run

    def run_and_note(*args, **kwargs):
        found = run(*args, **kwargs)
        results.append(found[0])
        return found

    monkeypatch.setattr(Job, "run", run_and_note)
    return results
