"""Running a benchmark's parts in new processes, each with the caches that it should have."""

import contextlib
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


def _children(parent: psutil.Process, name: str) -> list[psutil.Process]:
    found = []
    with contextlib.suppress(psutil.Error):
        for child in parent.children():
            with contextlib.suppress(psutil.Error):
                found += [child] * (name in child.cmdline())
    return found


def fork_servers(pid: int | None = None) -> list[psutil.Process]:
    return _children(psutil.Process(pid), "serve_forks")


def workers(pid: int | None = None) -> list[psutil.Process]:
    """A forked worker has the command line of its fork server."""
    forks = [worker for server in fork_servers(pid) for worker in _children(server, "serve_forks")]
    return _children(psutil.Process(pid), "serve") + forks
