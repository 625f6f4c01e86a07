"""Running a benchmark's parts in new processes, each with the caches that it should have."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import psutil


def cache_variables(caches: Path) -> dict[str, str]:
    """The environment that puts Triton's cache and the store into this folder."""
    return {"TRITON_CACHE_DIR": str(caches / "triton"), "SMARTTUNE_DIR": str(caches / "smarttune")}


def run_part(module: str, arguments: list[str], caches: Path) -> list[dict[str, Any]]:
    """The lines of JSON that the part printed."""
    environment = os.environ | cache_variables(caches)
    command = [sys.executable, "-m", module, *arguments]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def workers(pid: int | None = None) -> list[Any]:
    found = []
    for child in psutil.Process(pid).children():
        try:
            if "popen_loky_posix" in " ".join(child.cmdline()):
                found.append(child)
        except psutil.Error:
            continue
    return found
