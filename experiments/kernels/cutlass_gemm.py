"""CUTLASS GEMMs for Hopper as an implementation. Needs nvcc, and the headers in the package `nvidia-cutlass`."""

import ctypes
import hashlib
import importlib.util
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import smarttune

SOURCE = Path(__file__).with_suffix(".cu")
SPACE = {"TILE_M": [128, 256], "TILE_N": [128, 256], "TILE_K": [64], "CLUSTER_M": [1, 2]}
# About what one compilation takes. Once one has been measured, that counts.
COMPILE_SECONDS = 40.0


def headers() -> Path | None:
    found = importlib.util.find_spec("cutlass_library")
    return Path(found.origin).parent / "source" / "include" if found and found.origin else None


def compile_gemm(config: dict[str, int], folder: Path) -> str:
    library = folder / "gemm.so"
    flags = "-std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr -gencode=arch=compute_90a,code=sm_90a -shared"
    macros = [f"-D{name}={value}" for name, value in config.items()]
    # Several of these libraries meet in one process, and must not share their templates' symbols.
    command = ["nvcc", *flags.split(), "-Xcompiler=-fPIC,-fvisibility=hidden", f"-I{headers()}", *macros]
    subprocess.run([*command, str(SOURCE), "-o", str(library)], check=True)
    return str(library)


def load_gemm(library: str) -> Callable[..., None]:
    function = ctypes.CDLL(library).matmul
    function.argtypes = [*[ctypes.c_void_p] * 3, *[ctypes.c_int] * 4, ctypes.c_void_p]
    function.restype = ctypes.c_char_p

    def launch(a: Any, b: Any, c: Any, m: int, n: int, k: int) -> None:
        multiprocessors = torch.cuda.get_device_properties(a.device).multi_processor_count
        stream = torch.cuda.current_stream().cuda_stream
        if error := function(a.data_ptr(), b.data_ptr(), c.data_ptr(), m, n, k, multiprocessors, stream):
            raise RuntimeError(error.decode())

    return launch


def implementation() -> smarttune.Implementation:
    include = headers()
    if include is None or shutil.which("nvcc") is None:
        raise SystemExit("this needs nvcc on the PATH, and: pip install --no-deps nvidia-cutlass")
    tools = subprocess.run(["nvcc", "--version"], capture_output=True, check=True).stdout
    version = hashlib.sha256(SOURCE.read_bytes() + (include / "cutlass" / "version.h").read_bytes() + tools).hexdigest()
    return smarttune.Implementation(
        "cutlass",
        compile_gemm,
        load_gemm,
        space=SPACE,
        # The accumulators of a larger tile do not fit in the registers.
        constraint=lambda config: config["TILE_M"] * config["TILE_N"] <= 128 * 256,
        # The tensor memory accelerator moves rows of whole 16 bytes.
        when=lambda args: args["N"] % 8 == args["K"] % 8 == 0,
        compile_seconds=COMPILE_SECONDS,
        version=version,
    )
