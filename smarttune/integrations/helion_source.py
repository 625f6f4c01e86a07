"""The source that Helion generates for a config: generating it in a worker, and running it in the timing worker."""

import ast
import contextlib
import functools
import gc
import importlib
import inspect
import linecache
import sys
import time
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from smarttune.core.backend import Binary, Compiled, Failure
from smarttune.core.config import Config
from smarttune.core.errors import describe
from smarttune.core.trial import Status
from smarttune.triton_compat.patches import stand_in_driver
from smarttune.triton_compat.targets import Target

# All configs have this file name, so that equal programs have equal line information.
_MODULE, _FILE = "helion_generated", "helion_generated.py"
# Under these names, generated code imports the modules of the user's that its host function reads.
_USERS_MODULES = ("_source_module", "_global_source")

# By search, the function that generates a config's source. Workers that are forks of this process inherit it.
GENERATORS: dict[str, Callable[[Config], str]] = {}


def generate(search: str, config: Config, target: Target | None = None) -> Compiled | Failure:
    """The source, as a binary's artifact. A worker has no driver, so it gets the `target`."""
    began = time.perf_counter()
    try:
        with stand_in_driver(target) if target else contextlib.nullcontext():
            source = GENERATORS[search](config)
    except Exception as error:
        return Failure(Status.COMPILE_ERROR, describe(error))
    # It counts as cached, so that the compile-time model waits for the real compilation.
    return Compiled(Binary({}, "", {}, None, "float64", source.encode()), time.perf_counter() - began, cached=True)


# The current GPU's index, and the properties of all GPUs. A fork inherits them, and cannot ask CUDA itself.
_gpus: list[tuple[int, list[Any]]] = []


def remember_gpus() -> None:
    if torch.cuda.is_initialized():
        _gpus[:] = [
            (torch.cuda.current_device(), [*map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))])
        ]


def prepare_fork() -> None:
    """Have torch describe the GPUs from memory, and keep the collector from copying the caller's pages."""
    gc.freeze()
    for current, properties in _gpus:

        def properties_of(device: Any = None, known: Sequence[Any] = properties) -> Any:
            return known[torch.cuda._utils._get_device_index(device, optional=True)]

        torch.cuda.current_device = functools.partial(int, current)
        torch.cuda.get_device_properties, torch.cuda.is_available = properties_of, lambda: True


def import_runtime() -> None:
    """Generated code imports this, which takes seconds that no trial should be charged."""
    importlib.import_module("helion.runtime")


class HostFunction:
    """A kernel's host function, with the config's source as one more argument."""

    def __init__(self, name: str, arg_names: Sequence[str], example: str) -> None:
        """The `example` is any config's source. What it reads of the user's modules is taken along by value."""
        self.__name__ = name
        named = [inspect.Parameter(each, inspect.Parameter.POSITIONAL_ONLY) for each in arg_names]
        self.__signature__ = inspect.Signature([*named, inspect.Parameter("_config", inspect.Parameter.VAR_KEYWORD)])
        self.modules = _parts_of_users_modules(example)

    def __call__(self, *args: Any, source: str) -> Any:
        scope = _loaded(source)
        scope |= self.modules
        return scope[self.__name__](*args)


def _imports_users_module(node: ast.stmt) -> bool:
    return isinstance(node, ast.Import) and (node.names[0].asname or "").startswith(_USERS_MODULES)


def _parts_of_users_modules(source: str) -> Mapping[str, types.SimpleNamespace]:
    tree = ast.parse(source)
    imports = [node.names[0] for node in tree.body if isinstance(node, ast.Import) and _imports_users_module(node)]
    modules = {str(each.asname): sys.modules[each.name] for each in imports}
    parts = {alias: types.SimpleNamespace() for alias in modules}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in modules:
            setattr(parts[node.value.id], node.attr, getattr(modules[node.value.id], node.attr))
    return parts


@functools.lru_cache(maxsize=512)
def _loaded(source: str) -> dict[str, Any]:
    tree = ast.parse(source)
    tree.body = [node for node in tree.body if not _imports_users_module(node)]
    # Triton reads a kernel's text once, when it is decorated.
    linecache.cache[_FILE] = (len(source), None, source.splitlines(keepends=True), _FILE)
    scope: dict[str, Any] = {"__name__": _MODULE}
    exec(compile(tree, _FILE, "exec"), scope)
    return scope
