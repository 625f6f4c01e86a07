"""The tests in this folder use Triton's real compiler, and launch in its interpreter or on a GPU."""

import contextlib

import pytest

from smarttune.engine.events import Listener
from smarttune.engine.session import SESSION


@pytest.fixture(autouse=True)
def triton_cache(run_folder, monkeypatch):
    import torch

    torch.manual_seed(0)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(run_folder / "triton-cache"))
    # Inductor sets these for the whole process.
    for name in ("TRITON_PTXAS_PATH", "TRITON_LIBDEVICE_PATH"):
        monkeypatch.delenv(name, raising=False)
    # Triton 3.9 warns unless this is set.
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "1")


@pytest.fixture(autouse=True)
def time_for_slow_launches(monkeypatch):
    """An interpreted launch can take seconds on a busy host. A test of a hang gives its own `run_timeout`."""
    monkeypatch.setattr("smarttune.engine.deadlines.MIN_RUN_SECONDS", 60.0)


@pytest.fixture
def one_finalist(monkeypatch):
    """For tests of what happens around a search. Most of a small search's launches are those of its finalists."""
    monkeypatch.setattr("smarttune.core.settings.DEFAULT_TOP_K", 1)


@pytest.fixture
def empty_cache(triton_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    return tmp_path / "triton"


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def launch_device(request):
    """For tests that launch in this process, which interprets only if it has no GPU."""
    import torch

    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("runs on the GPU here")
    return request.param


@pytest.fixture
def inductor_device(launch_device, tmp_path, monkeypatch):
    """A device for which Inductor generates Triton kernels, with an empty cache."""
    from tests.kernel.inductor_on_cpu import inductor_on_cpu, wait_for_compiling_ahead

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    with inductor_on_cpu() if launch_device == "cpu" else contextlib.nullcontext():
        yield launch_device
        wait_for_compiling_ahead()


@pytest.fixture
def configure(inductor_device):
    """Sets one of Inductor's options for the rest of the test."""
    from torch._inductor import config

    with contextlib.ExitStack() as stack:
        yield lambda name, value: stack.enter_context(config.patch({name: value}))


@pytest.fixture
def results():
    """The result of every search, stored or not, in the order of their ends."""
    found = []
    with SESSION.listening(Listener(on_search=lambda _, result: found.append(result))):
        yield found
