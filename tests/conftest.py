import fcntl
import gc
import importlib.util
import os

import pytest

from smarttune.engine.events import Listener
from smarttune.engine.session import SESSION

# Otherwise torch's threads spin after each operation, which costs more CPU time than these small tests themselves.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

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


@pytest.fixture(scope="session")
def run_folder(tmp_path_factory):
    """A temporary folder that all of xdist's workers share."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if "PYTEST_XDIST_WORKER" in os.environ else own


@pytest.fixture
def whole_gpu():
    """No other test runs meanwhile. It is for tests that fill the GPU, or measure its free memory or its speed."""


@pytest.fixture(autouse=True)
def gpu_lock(request, run_folder):
    """A readers-writer lock. A test that waits for the whole GPU holds the queue, so that no further test starts."""
    kind = fcntl.LOCK_EX if "whole_gpu" in request.fixturenames else fcntl.LOCK_SH
    with (run_folder / "gpu.lock").open("a+") as gpu:
        with (run_folder / "queue.lock").open("a+") as queue:
            fcntl.lockf(queue, fcntl.LOCK_EX)
            fcntl.lockf(gpu, kind)
        yield


@pytest.fixture(autouse=True)
def empty_store(gpu_lock, tmp_path, monkeypatch):
    monkeypatch.setenv("SMARTTUNE_DIR", str(tmp_path / "store"))
    monkeypatch.setenv("SMARTTUNE_WORKERS", "2")
    for name in ("OVERLAP_COMPILATION", "MODE", "WINNERS", "SNAPSHOT_MB"):
        monkeypatch.delenv(f"SMARTTUNE_{name}", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(SESSION.store, "exports", {})
    yield tmp_path / "store"
    SESSION.background.cancel_all()


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if a test is skipped, as for a missing hook")


def pytest_collection_finish():
    """Spare each later garbage collection the million objects that the imports have made."""
    gc.freeze()


def pytest_sessionfinish(session):
    gc.unfreeze()  # Otherwise Triton 3.9 reports its own objects as leaks at the exit.
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nTests were skipped, which --no-skips forbids.")
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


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
