"""Running a benchmark's parts in new processes, each with the caches that it should have."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import psutil


def cache_variables(caches: Path) -> dict[str, str]:
    """The environment that puts the store and the caches of Triton, Inductor and Helion into this folder."""
    return {
        "SMARTTUNE_DIR": str(caches / "smarttune"),
        "TRITON_CACHE_DIR": str(caches / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
        "HELION_CACHE_DIR": str(caches / "helion"),
    }


@contextlib.contextmanager
def empty_caches() -> Iterator[Path]:
    """Give this process, and those that it starts, new caches in a temporary folder."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder,
        mock.patch.dict(os.environ, cache_variables(Path(folder))),
    ):
        yield Path(folder)


def new_store() -> None:
    """Go on with an empty store, and keep the compilers' caches. Call it inside `empty_caches`."""
    os.environ["SMARTTUNE_DIR"] = tempfile.mkdtemp(dir=Path(os.environ["SMARTTUNE_DIR"]).parent)


def checkouts(beside: Path | None) -> dict[str, Path | None]:
    """By label, what `in_new_process` takes to measure this checkout and perhaps another."""
    if beside and not (beside / "smarttune" / "__init__.py").exists():
        raise SystemExit(f"{beside} is no checkout of smarttune")
    return {"this": None, "other": beside} if beside else {"this": None}


@contextlib.contextmanager
def _importing_from(checkout: Path | None) -> Iterator[dict[str, Any]]:
    """The options for `subprocess.run` with which a Python finds these benchmarks, and the checkout's smarttune."""
    if checkout is None:
        yield {}
        return
    with tempfile.TemporaryDirectory() as folder:
        root = Path(__file__).resolve().parents[1]
        for package in (checkout.resolve() / "smarttune", root / "experiments", root / "models"):
            Path(folder, package.name).symlink_to(package)
        path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        yield {"cwd": folder, "env": {**os.environ, "PYTHONPATH": path}}


def in_new_process(function: Callable[..., Any], *args: Any, checkout: Path | None = None) -> Any:
    """Call a module's function in a new Python. The arguments and the result travel as JSON.

    With a `checkout`, that Python imports smarttune from there.
    """
    spec: Any = sys.modules[function.__module__].__spec__
    with tempfile.NamedTemporaryFile("r") as result, _importing_from(checkout) as options:
        call = json.dumps([spec.name, function.__name__, args, result.name])
        subprocess.run([sys.executable, "-m", __name__, call], check=True, **options)
        return json.load(result)


def _children(parent: psutil.Process, name: str) -> list[psutil.Process]:
    found = []
    with contextlib.suppress(psutil.Error):
        for child in parent.children():
            with contextlib.suppress(psutil.Error):
                if name in child.cmdline():
                    found.append(child)
    return found


def fork_servers(pid: int | None = None) -> list[psutil.Process]:
    """The processes from which smarttune forks its compile workers."""
    return _children(psutil.Process(pid), "serve_forks")


def workers(pid: int | None = None) -> list[psutil.Process]:
    """smarttune's workers. A forked one has the command line of its fork server."""
    forks = [worker for server in fork_servers(pid) for worker in _children(server, "serve_forks")]
    return _children(psutil.Process(pid), "serve") + forks


if __name__ == "__main__":
    module, name, arguments, path = json.loads(sys.argv[1])
    Path(path).write_text(json.dumps(getattr(importlib.import_module(module), name)(*arguments)))
