"""Triton's compiler: specialising a launch, compiling it for any target, and reading the binary."""

import copy
import functools
import hashlib
import importlib
import json
import re
import struct
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
from triton import JITFunction, knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir, passes
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.compiler import compiler as compiler_module
from triton.runtime import jit
from triton.runtime.cache import CacheManager, get_cache_key, get_cache_manager
from triton.runtime.errors import OutOfResources

from smarttune.core.config import digest
from smarttune.core.fingerprints import exact
from smarttune.triton_compat.functions import as_call, is_jit
from smarttune.triton_compat.patches import in_this_thread, patch, patching, stand_in_driver
from smarttune.triton_compat.sources import renew_hash
from smarttune.triton_compat.targets import UNEVEN_OPTIONS, Target
from smarttune.triton_compat.ttir import Program

# The parts of a 64-bit ELF header that locate its two tables, which end the file.
_ELF_HEADER = struct.Struct("<4s28xQQ6xHHHH")


def checking_cache_manager(key: str) -> CacheManager:
    """Triton's own manager, to which a damaged entry is a missing one. Compiling then overwrites it.

    Triton syncs no file, so a power failure or a partial copy can cut one off. It would fail on such an entry for ever,
    and a search would take that for the config's own fault.
    """
    manager = get_cache_manager(key)
    get_group = manager.get_group

    def get_whole_group(name: str) -> dict[str, str] | None:
        try:
            group: dict[str, str] | None = get_group(name)
            return group if group and _is_whole([Path(path) for path in group.values()]) else None
        except (OSError, ValueError, struct.error):
            return None

    manager.get_group = get_whole_group
    return manager


def _is_whole(files: list[Path]) -> bool:
    for path in files:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
    binaries = [path for path in files if path.suffix in (".cubin", ".hsaco")]
    return bool(binaries) and all(map(_is_whole_elf, binaries)) and all(path.stat().st_size for path in files)


def _is_whole_elf(path: Path) -> bool:
    with path.open("rb") as file:
        header = _ELF_HEADER.unpack(file.read(_ELF_HEADER.size))
    magic, segments_at, sections_at, segment_size, segments, section_size, sections = header
    end: int = max(segments_at + segments * segment_size, sections_at + sections * section_size)
    return magic == b"\x7fELF" and end <= path.stat().st_size


@dataclass(frozen=True)
class Specialisation:
    """The types, constants and options that a launch would hand to the compiler."""

    signature: dict[str, Any]
    constexprs: dict[tuple[int, ...], Any]
    attrs: dict[tuple[int, ...], Any]
    options: dict[str, Any]

    @functools.cached_property
    def digest(self) -> str:
        constants = [(path, exact(value)) for path, value in self.constexprs.items()]
        return digest(repr((self.signature, constants, self.attrs, self.options)))

    @property
    def plain_signature(self) -> dict[str, Any]:
        """The signature with named tuples made plain, so that a worker need not import the user's module."""

        def plain(kind: object) -> object:
            return tuple(map(plain, kind)) if isinstance(kind, tuple) else kind

        return {name: plain(kind) for name, kind in self.signature.items()}


class Specialiser:
    """A dry run of a launch, up to where it would compile. Workers thus get the same cache key as the real launch."""

    def __init__(self, kernel: JITFunction, target: Target, *, remembers: bool = False) -> None:
        """If it `remembers`, launches that Triton takes for the same get the same object, much sooner."""
        backend = make_backend(target.for_triton())
        self._remembers = remembers
        binder = jit.create_function_from_signature(kernel.signature, kernel.params, backend)
        self._target = target
        # We use a copy, because the kernel's own in-memory cache would hide configs that it has already launched.
        self._kernel = copy.copy(kernel)
        self._kernel.pre_run_hooks = []
        self._kernel.used_global_vals = {}
        self._kernel.device_caches = defaultdict(lambda: ({}, {}, target.for_triton(), backend, binder))
        self._kernel._do_compile = self._intercept

    def __call__(self, arguments: Mapping[str, Any]) -> Specialisation:
        return self.of_call(*as_call(self._kernel, arguments))

    def of_call(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Specialisation:
        # The real driver would first spend half a second in gcc.
        with stand_in_driver(self._target):
            found: Specialisation = JITFunction.run(self._kernel, *args, grid=None, warmup=True, **kwargs)
        return found

    def _intercept(
        self, key: str, signature: Any, device: int, constexprs: Any, options: Any, attrs: Any, warmup: bool
    ) -> Specialisation:
        found = Specialisation(signature, constexprs, attrs, dict(vars(options)))
        if self._remembers:
            self._kernel.device_caches[device][0][key] = found
        return found


def option_defaults(target: Target) -> dict[str, Any]:
    """Every launch option, with the value that a launch has if it names none."""
    return dict(vars(make_backend(target.for_triton()).parse_options({})))


@functools.cache
def lacking_options(target: Target) -> frozenset[str]:
    return frozenset(name for name, value in UNEVEN_OPTIONS.items() if not _takes_option(target, name, value))


def _takes_option(target: Target, name: str, value: object) -> bool:
    """A target may know an option, and yet refuse or overwrite all but its default."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return bool(vars(make_backend(target.for_triton()).parse_options({name: value})).get(name) == value)
    except ValueError:
        return False


def backend_hash(target: Target) -> str:
    """The part of a cache key that names ptxas. A process keeps its first, even if Inductor then sets another ptxas."""
    return str(make_backend(target.for_triton()).hash())


def compiler_variables() -> dict[str, str]:
    """The environment variables that change what Triton compiles."""
    return dict(get_cache_invalidating_env_vars())


def compiler_name() -> str:
    variables = "".join(f" {name}={value}" for name, value in sorted(compiler_variables().items()))
    return f"triton {triton.__version__}{variables}"


def cache_folder() -> str:
    return str(knobs.cache.dir)


def compiler_hooks() -> list[object]:
    """What this process has added to the compiler's passes, as Proton's instrumentation does. No worker has it."""
    from triton.backends import backends

    found = [getattr(backend.compiler, "instrumentation", None) for backend in backends.values()]
    # Triton 3.9 keeps them in one table.
    found.append(getattr(sys.modules.get("triton._instrumentation"), "_callbacks", None))
    return list(filter(None, [knobs.runtime.add_stages_inspection_hook, *found]))


def compiler_switches() -> dict[str, Any]:
    """Knobs that change the binary, and that a program can set without their variables."""
    return {"TRITON_DEBUG": knobs.runtime.debug, "TRITON_INSTRUMENTATION_MODE": knobs.compilation.instrumentation_mode}


def override_folder() -> str | None:
    """Where Triton looks for files that replace its own IR, if it does."""
    return str(knobs.cache.override_dir) if knobs.compilation.override else None


def is_compiling_anew() -> bool:
    """Whether Triton has been told to pass over its cache, or to replace parts of its IR."""
    return bool(knobs.compilation.always_compile or knobs.compilation.override)


def follow_callers_knobs(spec: Specialisation) -> None:
    """Adopt the caller's instrumentation mode. Triton reads it only on import, and the caller may have set it since."""
    knobs.compilation.instrumentation_mode = spec.options.get("instrumentation_mode", "")


def compile_kernel(
    kernel: JITFunction, spec: Specialisation, target: Target, salt: str = "", callers_backend_hash: str = ""
) -> tuple[CompiledKernel, bool]:
    """The binary, and whether it was cached. Too much shared memory raises `OutOfResources` before LLVM."""
    for function in filter(is_jit, (kernel, *spec.constexprs.values())):
        renew_hash(function)
    backend = compiler_module.make_backend(target.for_triton())
    if callers_backend_hash:
        backend.hash = lambda: callers_backend_hash
    add_stages = backend.add_stages
    was_cached = True

    def add_checked_stages(stages: dict[str, Any], options: Any, *rest: Any) -> None:
        nonlocal was_cached
        was_cached = False
        add_stages(stages, options, *rest)
        lower = stages["llir"]

        def check_then_lower(module: ir.module, metadata: object) -> object:
            needed = _shared_bytes(module.str_nodebug(), module.context, options, target)
            if needed is not None and needed > target.shared_limit:
                raise OutOfResources(needed, target.shared_limit, "shared memory")
            return lower(module, metadata)

        stages["llir"] = check_then_lower

    # Triton's own stage hook would change the cache key.
    backend.add_stages = add_checked_stages
    with patching() as undo, stand_in_driver(target):
        patch(undo, compiler_module, "make_backend", in_this_thread(lambda _: backend, compiler_module.make_backend))
        patch(undo, compiler_module, "get_cache_manager", in_this_thread(checking_cache_manager, get_cache_manager))
        source = source_of(kernel, spec)
        if salt:
            source.hash = functools.partial(str, source.hash() + salt)
        compiled = triton.compiler.compile(source, target=target.for_triton(), options=spec.options)
    return compiled, was_cached


def is_cached(kernel: JITFunction, spec: Specialisation, target: Target) -> bool:
    """Whether Triton's cache has the binary, so that a launch would compile nothing."""
    return cached_files(kernel.__name__, cache_name(kernel, spec, target)) is not None


def cached_files(kernel: str, name: str) -> dict[str, str] | None:
    """The paths of a binary's files, if Triton's cache has them all."""
    try:
        files: dict[str, str] | None = checking_cache_manager(name).get_group(f"{kernel[:150]}.json")
    except (OSError, ValueError):
        return None  # Triton makes the binary's folder before it looks into it, which a read-only cache refuses.
    return files


def cache_name(kernel: JITFunction, spec: Specialisation, target: Target) -> str:
    """The binary's name in Triton's cache."""
    source = source_of(kernel, spec)
    backend = make_backend(target.for_triton())
    options = backend.parse_options(spec.options | source.parse_options())
    key = get_cache_key(source, backend, options, env_vars=get_cache_invalidating_env_vars())
    return hashlib.sha256(key.encode()).hexdigest()


def source_of(kernel: JITFunction, spec: Specialisation) -> ASTSource:
    kind = (
        importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource
        if kernel.is_gluon()
        else triton.compiler.ASTSource
    )
    return kind(kernel, spec.signature, spec.constexprs, spec.attrs)


def _shared_bytes(ttgir: str, context: ir.context, options: object, target: Target) -> int | None:
    """The shared memory needed, from the first lowering passes on a copy. None if this Triton has other passes."""
    if target.backend != "cuda":
        return None
    try:
        from triton._C.libtriton import nvidia
        from triton.backends.nvidia.compiler import get_ptx_version_from_options

        with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
            file.write(ttgir)
            file.flush()
            duplicate = ir.parse_mlir_module(file.name, context)
        manager = ir.pass_manager(context)
        passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        try:
            passes.ttgpuir.add_allocate_warp_groups(manager)
        except TypeError:
            passes.ttgpuir.add_allocate_warp_groups(manager, False)
        passes.convert.add_scf_to_cf(manager)
        passes.gluon.add_inliner(manager)
        ptx_version = get_ptx_version_from_options(options, target.arch)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, ptx_version)
        manager.run(duplicate, "shared_memory")
        return int(duplicate.get_int_attr("ttg.shared"))
    except Exception:
        return None


def registers_and_spills(compiled: CompiledKernel) -> tuple[int | None, int | None]:
    """The counts per thread, as Triton would report them after loading the binary."""
    if "amdgcn" in compiled.asm:
        assembly = compiled.asm["amdgcn"]
        counts = [re.search(rf"\.{name}:\s+(\d+)", assembly) for name in ("vgpr_count", "vgpr_spill_count")]
        registers, spills = (found and int(found[1]) for found in counts)
        return registers, spills
    cubin = next((path for path in compiled.metadata_group.values() if path.endswith(".cubin")), None)
    if cubin is None:
        return None, None
    try:
        command = [knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, RuntimeError, subprocess.CalledProcessError):
        return None, None
    found = re.search(rf"Function {re.escape(compiled.name)}:\s+REG:(\d+) STACK:(\d+)", report)
    return (int(found[1]), int(found[2]) // 4) if found else (None, None)


def read_program(compiled: CompiledKernel, target: Target) -> Program | None:
    """The kernel's TTIR, or None if the cache keeps none."""
    path = next((path for path in compiled.metadata_group.values() if path.endswith(".ttir")), None)
    return None if path is None else Program(path, target)
