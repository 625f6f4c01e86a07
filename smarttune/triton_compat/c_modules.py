"""The C modules that Triton builds with gcc: its driver's utilities, and on 3.6 a launcher for each signature."""

import contextlib
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import platform
import sysconfig
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import triton
from triton.runtime import build
from triton.runtime.driver import driver

from smarttune.triton_compat.patches import in_this_thread, patch, patching

# By backend: the module of its driver, and the classes there of its utilities and of its launchers.
_DRIVERS = {
    "cuda": ("triton.backends.nvidia.driver", "CudaUtils", "CudaLauncher"),
    "hip": ("triton.backends.amd.driver", "HIPUtils", "HIPLauncher"),
}
# Takes a module's full name, and the function with which Triton would build and load it.
Source = Callable[[str, Callable[[], types.ModuleType]], types.ModuleType]


class NeedsCCompiler(Exception):
    """The signal that a module is in no cache."""


@contextlib.contextmanager
def c_modules_from(source: Source) -> Iterator[None]:
    """Meanwhile, Triton's drivers get their modules from `source`."""

    def through_source(tritons: Callable[..., types.ModuleType], *args: Any, **kwargs: Any) -> types.ModuleType:
        given = dict(zip(("src", "name"), args, strict=False)) | kwargs
        text = given["src"].encode() if "src" in given else Path(given["src_path"]).read_bytes()
        # Triton's own key would not do, since it may have the paths of this installation.
        digest = hashlib.sha256(text + f"{triton.__version__} {platform.machine()}".encode()).hexdigest()[:32]
        name = f"{digest}/{given['name']}{sysconfig.get_config_var('EXT_SUFFIX')}"
        return source(name, functools.partial(tritons, *args, **kwargs))

    with contextlib.ExitStack() as undo:
        for module_name, *_ in _DRIVERS.values():
            with contextlib.suppress(ImportError):
                module = importlib.import_module(module_name)
                for name in {"compile_module_from_src", "compile_module_from_file"} & vars(module).keys():
                    patch(undo, module, name, functools.partial(through_source, vars(module)[name]))
        yield


@functools.cache
def load_module(name: str, read: Callable[[str], bytes]) -> types.ModuleType:
    """Load a module from memory, which needs no writable file system."""
    short_name = Path(name).name.partition(".")[0]
    # It stays open, because the dynamic linker would take another file with the same path for this one.
    descriptor = os.memfd_create(short_name)
    with open(descriptor, "wb", closefd=False) as file:
        file.write(read(name))
    loader = importlib.machinery.ExtensionFileLoader(short_name, f"/proc/self/fd/{descriptor}")
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(short_name, loader, origin=loader.path))
    loader.exec_module(module)
    return module


def modules_for(backend: str, signature: Mapping[str, Any], descriptors: Any) -> dict[str, bytes]:
    """Build all that a launch with this signature needs. `descriptors` is the binary's metadata on those it takes."""
    found = {}

    def note(name: str, load: Callable[[], types.ModuleType]) -> types.ModuleType:
        module = load()
        found[name] = Path(module.__file__ or "").read_bytes()
        return module

    module_name, utilities, launcher = _DRIVERS[backend]
    module = importlib.import_module(module_name)
    with c_modules_from(note):
        getattr(module, utilities)()
        if hasattr(module, "make_launcher"):
            getattr(module, launcher)(types.SimpleNamespace(signature=signature), _Metadata(descriptors))
    return found


class _Metadata:
    """As much of a binary's metadata as decides its launcher's source."""

    def __init__(self, descriptors: Any) -> None:
        self.tensordesc_meta = descriptors

    def __getattr__(self, name: str) -> int:
        return 0


def require_launcher(compiled: Any) -> None:
    """Raise `NeedsCCompiler` if Triton would run gcc before it launches this binary."""

    def refuse(*_: object, **__: object) -> None:
        raise NeedsCCompiler

    with patching() as undo:
        patch(undo, build, "_build", in_this_thread(refuse, build._build))
        driver.active.launcher_cls(compiled.src, compiled.metadata)
