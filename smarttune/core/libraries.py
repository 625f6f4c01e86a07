"""Importing other libraries: optional ones, slow ones, and Optuna without its chatter."""

import contextlib
import importlib
import importlib.abc
import importlib.util
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from smarttune.core.errors import TuningError
from smarttune.core.threads import fork_safe_lock

# A child that is forked in the middle of an import would wait for that module for ever.
_importing = fork_safe_lock(wait_seconds=30.0)
# Without this lock, two threads in `quiet_optuna` could restore each other's log level.
_log_level_lock = fork_safe_lock()
_waiting_imports = contextlib.ExitStack()


class MissingExtraError(TuningError, ImportError):
    """An error for a feature whose optional dependency is not installed."""


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise MissingExtraError(
            f"this needs {package}: pip install 'smarttune[{extra}]', or in a clone pip install '.[{extra}]'"
        ) from error


@contextlib.contextmanager
def explaining_missing_triton() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise TuningError("Triton is missing: this build of torch has none. Run: pip install triton") from None


def import_in_thread(name: str) -> None:
    """Import off the caller's stack: Optuna keeps failed imports' tracebacks, which would keep its tensors alive."""
    if name not in sys.modules:
        start_import(name).join()


def start_import(name: str) -> threading.Thread:
    """Import in a new thread. If that fails, the caller's own import statement raises the error again."""

    def attempt() -> None:
        with _importing, contextlib.suppress(Exception):
            importlib.import_module(name)

    thread = threading.Thread(target=attempt, daemon=False)
    thread.start()
    return thread


@contextlib.contextmanager
def after_import(name: str, then: Callable[[], object]) -> Iterator[None]:
    """Call `then` if the module has been imported, or once it is. A script may set variables before it imports it."""
    finder = _AfterImport(name, then)
    if name in sys.modules:
        then()
    else:
        sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        # Python has no list of finders once it is shutting down.
        if finder in (sys.meta_path or ()):
            sys.meta_path.remove(finder)


def once_imported(name: str, then: Callable[[], object]) -> None:
    """As `after_import`, for the rest of the process."""
    _waiting_imports.enter_context(after_import(name, then))


def import_without_parents(package: str) -> None:
    """Import a package without running those around it. `import_module` then finds its modules."""
    if package in sys.modules:
        return
    top, *inner = package.split(".")
    outermost: Any = importlib.util.find_spec(top)
    spec: Any = importlib.util.spec_from_file_location(
        package, Path(outermost.origin).parent.joinpath(*inner, "__init__.py")
    )
    module = sys.modules[package] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    parent = package.rpartition(".")[0]
    once_imported(parent, lambda: setattr(sys.modules[parent], inner[-1], module))


class _AfterImport(importlib.abc.MetaPathFinder):
    """An import hook that calls a function once, as soon as a module has been imported."""

    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name = name
        self._then = then
        self._is_looking = False

    def find_spec(self, name: str, *_: Any, **__: Any) -> Any:
        if name != self._name or self._is_looking:
            return None
        # A program may only look for the module, and import it later. So the hook stays until the module has run.
        self._is_looking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_looking = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_then(module: Any) -> None:
            execute(module)
            if self in sys.meta_path:
                sys.meta_path.remove(self)
                self._then()

        spec.loader.exec_module = execute_then
        return spec


@contextlib.contextmanager
def quiet_optuna() -> Iterator[None]:
    """Silence the line that Optuna logs for each study that it creates or loads."""
    logger = logging.getLogger("optuna")
    with _log_level_lock:
        level = logger.level
        logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            logger.setLevel(level)
