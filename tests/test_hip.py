"""The calls that timing makes on ROCm, against a stand-in that is compiled with AMD's header."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import triton

from smarttune.bench import driver

STREAM = 0x1234567890
# Only for NVIDIA's targets, and for the worker that does without torch.
NVIDIA_ONLY = {"capability", "shared_limit", "retain_context", "set_context", "allocation_around"}


def test_every_call_of_the_timer_has_its_twin(tmp_path, monkeypatch):
    headers, library = Path(triton.__file__).parent / "backends" / "amd" / "include", tmp_path / "libamdhip64.so"
    source = Path(__file__).with_name("hip_stand_in.c")
    subprocess.run(["gcc", "-shared", "-fPIC", f"-I{headers}", source, "-o", library], check=True)
    monkeypatch.setattr(driver, "_hip_path", None)
    driver.use_hip(str(library))

    assert driver.find_device(driver.device_uuid(1)) == 1
    with driver.current_context(1):
        assert driver.free_bytes() == 2 << 33
    assert driver.free_bytes() == 1 << 33
    assert not driver.uses_mps(0)
    assert driver.cache_bytes(0) >= 256 << 20
    driver.set_stack_limit(2048)
    assert driver.stack_limit() == 2048
    with pytest.raises(MemoryError, match="hipMalloc: the stand-in refuses"):
        driver.allocate(1 << 62)

    device, host, flag = driver.allocate(16), driver.allocate_pinned(16), driver.allocate_flag()
    events = driver.create_event(), driver.create_event()
    driver.hold_stream(STREAM, flag, 7)
    driver.record(events[0], STREAM)
    driver.fill(device, ord("x"), 16, STREAM)
    driver.record(events[1], STREAM)
    handle, offset = driver.export_memory(device + 12)
    with driver.imported_memory(handle) as base:
        driver.copy(host, base + offset, 4, STREAM)
    assert (driver.is_idle(STREAM), driver.is_idle(0)) == (False, True)
    driver.synchronize(driver.create_stream())
    driver.ignore_captures()
    driver.release_persisting_lines()  # HIP has no such lines, and no call for them.
    driver.synchronize_context()
    assert (ctypes.string_at(host, 4), offset, driver.elapsed_ms(*events)) == (b"xxxx", 12, 0.25)
    with pytest.raises(driver.DriverError, match="hipModuleUnload"):
        driver.unload_module(0)
    driver.destroy_event(events[0])
    driver.free_flag(flag)
    driver.free_pinned(host)
    driver.free(device)

    defined = set(re.findall(r"^def ([a-z]\w+)", Path(driver.__file__).read_text(), re.MULTILINE))
    assert defined - set(re.findall(r"driver\.(\w+)\(", Path(__file__).read_text())) == NVIDIA_ONLY
