"""A libcuda that accepts everything and launches nothing. With it, Triton's real driver and launchers need no GPU."""

import re
import subprocess
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver as nvidia

ANSWERS = {
    "cuDeviceGetAttribute": "(int *out, int name) { *out = 232448; return 0; }",
    "cuFuncGetAttribute": "(int *out, int name) { *out = 1024; return 0; }",
    "cuCtxGetCurrent": "(void **out) { *out = (void *)1; return 0; }",
    "cuPointerGetAttribute": "(void **out, int name, void *address) { *out = address; return 0; }",
}


def build(folder):
    """Gives the environment in which a new process finds the library."""
    text = "".join(path.read_text() for path in Path(nvidia.__file__).parent.glob("driver.*"))
    names = set(re.findall(r"\bcu[A-Z]\w+", text))
    bodies = {name + suffix: ANSWERS.get(name, "() { return 0; }") for name in names for suffix in ("", "_v2")}
    (folder / "cuda.c").write_text("".join(f"int {name}{body}\n" for name, body in bodies.items()))
    command = ["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", "libcuda.so.1", "cuda.c"]
    subprocess.run(command, cwd=folder, check=True)
    return {"LD_LIBRARY_PATH": str(folder), "TRITON_LIBCUDA_PATH": str(folder)}


def activate():
    """Gives the device to put tensors on. A real GPU is left as it is."""
    if torch.cuda.is_available():
        return "cuda"
    driver = nvidia.CudaDriver.__new__(nvidia.CudaDriver)
    driver.utils = nvidia.CudaUtils()
    driver.launcher_cls = nvidia.CudaLauncher
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda _: 0
    driver.get_device_capability = lambda _: (9, 0)
    triton.runtime.driver.set_active(driver)
    return "cpu"
