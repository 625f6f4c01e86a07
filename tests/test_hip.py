"""The calls that timing makes on ROCm, against a stand-in that is compiled with AMD's header."""

import ctypes
import re
import subprocess
from pathlib import Path

import pytest
import triton

from smarttune.backends.triton import runtime

STREAM = 0x1234567890
# Only for NVIDIA's targets, and for the worker that does without torch.
NVIDIA_ONLY = {"capability", "shared_limit", "retain_context", "set_context", "create_stream", "allocation_around"}


def test_every_call_of_the_timer_has_its_twin(tmp_path, monkeypatch):
    headers, library = Path(triton.__file__).parent / "backends" / "amd" / "include", tmp_path / "libamdhip64.so"
    source = Path(__file__).with_name("hip_stand_in.c")
    subprocess.run(["gcc", "-shared", "-fPIC", f"-I{headers}", source, "-o", library], check=True)
    monkeypatch.setattr(runtime, "_hip_path", None)
    runtime.use_hip(str(library))

    assert runtime.find_device(runtime.device_uuid(1)) == 1
    with runtime.current_context(1):
        assert runtime.free_bytes() == 2 << 33
    assert runtime.free_bytes() == 1 << 33
    assert not runtime.uses_mps(0)
    assert runtime.cache_bytes(0) >= 256 << 20
    runtime.set_stack_limit(2048)
    assert runtime.stack_limit() == 2048
    with pytest.raises(MemoryError, match="hipMalloc: the stand-in refuses"):
        runtime.allocate(1 << 62)

    device, host, flag = runtime.allocate(16), runtime.allocate_pinned(16), runtime.allocate_flag()
    events = runtime.create_event(), runtime.create_event()
    runtime.hold_stream(STREAM, flag, 7)
    runtime.record(events[0], STREAM)
    runtime.fill(device, ord("x"), 16, STREAM)
    runtime.record(events[1], STREAM)
    handle, offset = runtime.export_memory(device + 12)
    with runtime.imported_memory(handle) as base:
        runtime.copy(host, base + offset, 4, STREAM)
    assert (runtime.is_idle(STREAM), runtime.is_idle(0)) == (False, True)
    runtime.synchronize(STREAM)
    runtime.synchronize_context()
    assert (ctypes.string_at(host, 4), offset, runtime.elapsed_ms(*events)) == (b"xxxx", 12, 0.25)
    with pytest.raises(runtime.DriverError, match="hipModuleUnload"):
        runtime.unload_module(0)
    runtime.destroy_event(events[0])
    runtime.free_flag(flag)
    runtime.free_pinned(host)
    runtime.free(device)

    defined = set(re.findall(r"^def ([a-z]\w+)", Path(runtime.__file__).read_text(), re.MULTILINE))
    assert defined - set(re.findall(r"runtime\.(\w+)\(", Path(__file__).read_text())) == NVIDIA_ONLY
