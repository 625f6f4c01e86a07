"""Running the source that Helion generates for a config, in a worker that need not import Helion."""

import ast
import functools
import importlib
import inspect
import linecache
import sys
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from smarttune.core.libraries import import_without_parents

# All configs have this file name, so that equal programs have equal line information.
_MODULE = "helion_generated"
_FILE = "helion_generated.py"
# Under these names, generated code imports the modules of the user's that its host function reads.
_USERS_MODULES = ("_source_module", "_global_source")


@dataclass(frozen=True)
class Runtime:
    """What generated code needs of Helion and Inductor. Importing those whole takes twice as long as torch."""

    # The module that has the usual functions of `helion.runtime`, and those with helpers for kernels.
    launcher: str
    helpers: Sequence[str]

    def load(self) -> None:
        for module in (self.launcher, *self.helpers):
            import_without_parents(module.rpartition(".")[0])
            importlib.import_module(module)

    def count_processors_of(self, gpu: object) -> None:
        """From now on, generated code gets this GPU's number of processors, even for tensors without a device."""
        launcher: Any = sys.modules[self.launcher]
        count = launcher.get_num_sm
        launcher.get_num_sm = lambda device, **options: count(gpu, **options)


class HostFunction:
    """A kernel's host function, with the config's source as one more argument."""

    def __init__(self, name: str, arg_names: Sequence[str], example: str, runtime: Runtime) -> None:
        """The `example` is any config's source. What it reads of the user's modules is taken along by value."""
        self.__name__ = name
        self.runtime = runtime
        named = [inspect.Parameter(each, inspect.Parameter.POSITIONAL_ONLY) for each in arg_names]
        self.__signature__ = inspect.Signature([*named, inspect.Parameter("_config", inspect.Parameter.VAR_KEYWORD)])
        self.modules = _parts_of_users_modules(example)

    def __call__(self, *args: Any, source: str) -> Any:
        scope = _loaded(source, self.runtime.launcher)
        scope |= self.modules
        try:
            return scope[self.__name__](*args)
        except Exception:
            # Otherwise the traceback would quote the source that was loaded last.
            _set_file_text(source)
            raise


def _set_file_text(source: str) -> None:
    linecache.cache[_FILE] = (len(source), None, source.splitlines(keepends=True), _FILE)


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


class _LazyModule:
    """A module that is imported only for an attribute which is not known already."""

    def __init__(self, name: str, known: Mapping[str, Any]) -> None:
        self._name = name
        self._known = known

    def __getattr__(self, name: str) -> Any:
        return self._known[name] if name in self._known else getattr(importlib.import_module(self._name), name)


@functools.lru_cache(maxsize=512)
def _loaded(source: str, launcher: str) -> dict[str, Any]:
    runtime = _LazyModule("helion.runtime", vars(sys.modules[launcher]))
    scope: dict[str, Any] = {"__name__": _MODULE, "helion": _LazyModule("helion", {"runtime": runtime})}
    tree = ast.parse(source)
    kept = []
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.module == "helion.runtime":
            scope |= {each.asname or each.name: getattr(runtime, each.name) for each in node.names}
        elif not (_imports_users_module(node) or (isinstance(node, ast.Import) and node.names[0].name == "helion")):
            kept.append(node)
    tree.body = kept
    # Triton reads a kernel's text once, when it is decorated.
    _set_file_text(source)
    exec(compile(tree, _FILE, "exec"), scope)
    return scope
