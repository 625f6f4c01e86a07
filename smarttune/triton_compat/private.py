"""Every use of Triton's private API. A new Triton release should need changes here alone."""

import contextlib
import copy
import functools
import importlib
import inspect
import os
import re
import subprocess
import sys
import tempfile
import threading
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import triton
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir, passes
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.compiler import compiler as compiler_module
from triton.runtime import cache, jit
from triton.runtime.driver import driver

from smarttune.core.threads import fork_safe_lock
from smarttune.triton_compat.access import Operation, Program

JITFunction = jit.JITFunction


@dataclass(frozen=True)
class Target:
    backend: str
    arch: int | str
    warp_size: int
    shared_limit: int

    @property
    def name(self) -> str:
        return f"sm_{self.arch}" if self.backend == "cuda" else str(self.arch)

    @property
    def most_registers(self) -> int:
        """For one thread. AMD's CDNA, with its waves of 64, counts the accumulation registers too."""
        return 512 if self.warp_size == 64 else 255

    def for_triton(self) -> Any:
        return GPUTarget(self.backend, self.arch, self.warp_size)


@dataclass(frozen=True)
class Specialisation:
    """What a launch would hand to the compiler."""

    signature: dict[str, Any]
    constexprs: dict[tuple[int, ...], Any]
    attrs: dict[tuple[int, ...], Any]
    options: dict[str, Any]

    @property
    def plain_signature(self) -> dict[str, Any]:
        """With plain tuples for the user's named ones, whose module a worker would have to import."""

        def plain(kind: Any) -> Any:
            return tuple(map(plain, kind)) if isinstance(kind, tuple) else kind

        return {name: plain(kind) for name, kind in self.signature.items()}


# Jit functions


def is_interpreted(value: Any) -> bool:
    # Another thread may be halfway through importing the module.
    return isinstance(value, getattr(sys.modules.get("triton.runtime.interpreter"), "InterpretedFunction", ()))


def is_jit(value: Any) -> bool:
    return isinstance(value, JITFunction | jit.ConstexprFunction) or is_interpreted(value)


def innermost(kernel: Any) -> Any:
    while not is_jit(kernel) and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def variadic_name(function: Any) -> str | None:
    """The name of a jit function's `*args`, if it has one. Triton 3.6 takes it for an ordinary parameter."""
    code = function.fn.__code__
    if code.co_flags & inspect.CO_VARARGS and _binds_variadic_arguments():
        return str(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
    return None


@functools.cache
def _binds_variadic_arguments() -> bool:
    return "VAR_POSITIONAL" in inspect.getsource(jit.create_function_from_signature)


def by_name(function: Any, args: Sequence[Any], names: Sequence[str] | None = None) -> dict[str, Any]:
    """Positional arguments by their parameters' names, with a tuple for `*args`. A wrapper may have its own `names`."""
    names, variadic = list(names or function.arg_names), variadic_name(function)
    if variadic is not None and variadic in names[: len(args)]:
        args = (*args[: names.index(variadic)], tuple(args[names.index(variadic) :]))
    return dict(zip(names, args, strict=False))


def as_call(function: Any, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments by keyword, except `*args` and the parameters before it."""
    variadic, code, keywords = variadic_name(function), function.fn.__code__, dict(arguments)
    rest = keywords.pop(variadic, ()) if variadic else ()
    first = [keywords.pop(name) for name in code.co_varnames[: code.co_argcount]] if rest else []
    return (*first, *rest), keywords


def as_compilable(function: Any) -> Any:
    """The function as it would be without TRITON_INTERPRET."""
    return JITFunction(function.fn, **function.kwargs) if is_interpreted(function) else function


def jit_recipe(function: Any) -> tuple[type, dict[str, Any]]:
    """Triton's own class for this function, and the options to construct it with."""
    kind = next(cls for cls in type(function).__mro__ if cls.__module__.startswith("triton."))
    if not isinstance(function, JITFunction):
        return kind, {}
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    return kind, {"repr": function._repr, **{name: getattr(function, name) for name in names}}


def make_jit(kind: type, function: Any, options: Mapping[str, Any], source: str, pinned_hash: str | None) -> Any:
    if knobs.runtime.interpret and issubclass(kind, JITFunction):
        return triton.jit(function, **options)
    made = kind(function, **options)
    if made.src != source:
        made._unsafe_update_src(source)
    # On 3.6 the hash depends on the order in which helpers were hashed, so two processes can disagree.
    made.hash = pinned_hash
    return made


# The caller's side


class _StandInDriver:
    """Enough of a driver to specialise and compile for any target. Other threads keep the real one."""

    def __init__(self, target: Target, real: Any) -> None:
        self._real, self._thread = real, threading.get_ident()
        self._answers = {"get_current_device": 0, "get_current_stream": 0, "get_current_target": target.for_triton()}

    def __getattr__(self, name: str) -> Any:
        if name in self._answers and threading.get_ident() == self._thread:
            return lambda *_: self._answers[name]
        return getattr(self._real or driver.default, name)


# Held while the driver is a stand-in, or the language is the interpreter's.
PATCH_LOCK = fork_safe_lock()
# The patches in force, each with the thread that will undo it.
_patches: list[tuple[int, contextlib.ExitStack]] = []


@contextlib.contextmanager
def _patching() -> Iterator[contextlib.ExitStack]:
    with PATCH_LOCK, contextlib.ExitStack() as undo:
        _patches.append((threading.get_ident(), undo))
        undo.callback(_patches.pop)
        yield undo


def _undo_other_threads_patches() -> None:
    while _patches and _patches[-1][0] != threading.get_ident():
        _patches[-1][1].close()


os.register_at_fork(after_in_child=_undo_other_threads_patches)


def _replace(undo: contextlib.ExitStack, owner: Any, name: str, value: Any) -> None:
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _in_this_thread(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    thread = threading.get_ident()
    return lambda *args, **kwargs: (replacement if threading.get_ident() == thread else original)(*args, **kwargs)


@contextlib.contextmanager
def stand_in_driver(target: Target) -> Iterator[None]:
    with _patching() as undo:
        _replace(undo, driver, "_active", _StandInDriver(target, driver._active))
        yield


@contextlib.contextmanager
def intercepted(function: Any, run: Callable[..., Any]) -> Iterator[None]:
    """This thread's launches of a jit function go to `run`, whatever wrappers they have come through."""
    with _patching() as undo:
        _replace(undo, function, "run", _in_this_thread(run, function.run))
        yield


class Specialiser:
    """Follows a real launch up to the point where it would compile, so that both get one cache key."""

    def __init__(self, kernel: Any, target: Target) -> None:
        backend = make_backend(target.for_triton())
        binder = jit.create_function_from_signature(kernel.signature, kernel.params, backend)
        self._target = target
        self._found: Specialisation | None = None
        # A twin, because the kernel's own in-memory cache would hide configs that it has already launched.
        self._twin = copy.copy(kernel)
        self._twin.pre_run_hooks, self._twin.used_global_vals = [], {}
        self._twin.device_caches = defaultdict(lambda: ({}, {}, target.for_triton(), backend, binder))
        self._twin._do_compile = self._intercept

    def __call__(self, arguments: Mapping[str, Any]) -> Specialisation:
        # The real driver would first spend half a second in gcc.
        args, kwargs = as_call(self._twin, arguments)
        with stand_in_driver(self._target):
            JITFunction.run(self._twin, *args, grid=None, warmup=True, **kwargs)
        assert self._found is not None
        return self._found

    def _intercept(
        self, key: str, signature: Any, device: int, constexprs: Any, options: Any, attrs: Any, warmup: bool
    ) -> None:
        self._found = Specialisation(signature, constexprs, attrs, dict(vars(options)))


def option_names(target: Target) -> frozenset[str]:
    return frozenset(vars(make_backend(target.for_triton()).parse_options({})))


def takes_option(target: Target, name: str, value: Any) -> bool:
    """A target may know an option, and yet refuse or overwrite all but its default."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return bool(vars(make_backend(target.for_triton()).parse_options({name: value})).get(name) == value)
    except ValueError:
        return False


def hip_library() -> str:
    from triton.backends.amd.driver import _get_path_to_hip_runtime_dylib

    return str(_get_path_to_hip_runtime_dylib())


def amd_target(device: int) -> Target:
    found = driver.active.utils.get_device_properties(device)
    arch = knobs.runtime.override_arch or found["arch"]
    return Target("hip", arch.partition(":")[0], found["warpSize"], found["max_shared_mem"])


def compiler_variables() -> dict[str, str]:
    """The environment variables that change what Triton compiles."""
    return dict(get_cache_invalidating_env_vars())


def compiler_hooks() -> list[Any]:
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


def follow_callers_knobs(spec: Specialisation) -> None:
    """Triton reads this one when it is imported, and the caller may have set it since."""
    knobs.compilation.instrumentation_mode = spec.options.get("instrumentation_mode", "")


# Autotuners


def users_do_bench(tuner: Any) -> Any:
    """The timer that the tuner was given, or None if it has Triton's."""
    assigned = vars(tuner).get("do_bench")
    return tuner._do_bench if getattr(assigned, "__module__", "triton.testing") == "triton.testing" else assigned


def tell_listener(tuner: Any, function: Any, key: Any, *, searched: bool) -> None:
    listener = getattr(knobs.autotuning, "listener", None)
    if listener is not None:
        found = {"best_config": tuner.cache[key], "configs_timings": tuner.configs_timings}
        listener(fn=function, key=key, **found, duration=tuner.bench_time if searched else None, cache_hit=not searched)


# Compile workers


class SharedMemoryExceeded(Exception):
    def __init__(self, needed: int) -> None:
        self.needed = needed


def hash_triton() -> None:
    cache.triton_key()


def warm_up_compiler() -> None:
    hash_triton()
    importlib.import_module("triton.compiler.code_generator")


def compile_kernel(kernel: Any, spec: Specialisation, target: Target, salt: str = "") -> tuple[Any, bool]:
    """The compiled kernel, and whether it was in Triton's cache. Raises `SharedMemoryExceeded` before LLVM runs."""
    source_class = ASTSource
    if kernel.is_gluon():
        source_class = importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource
    backend = make_backend(target.for_triton())
    add_stages, lowered = backend.add_stages, []

    def add_checked_stages(stages: dict[str, Any], options: Any, *rest: Any) -> None:
        add_stages(stages, options, *rest)
        lower = stages["llir"]

        def check_then_lower(module: Any, metadata: Any) -> Any:
            lowered.append(True)
            needed = _shared_bytes(module, options, target)
            if needed is not None and needed > target.shared_limit:
                raise SharedMemoryExceeded(needed)
            return lower(module, metadata)

        stages["llir"] = check_then_lower

    # Triton's own stage hook would change the cache key.
    backend.add_stages = add_checked_stages
    with _patching() as undo, stand_in_driver(target):
        _replace(undo, compiler_module, "make_backend", _in_this_thread(lambda _: backend, make_backend))
        source = source_class(kernel, spec.signature, spec.constexprs, spec.attrs)
        if salt:
            source.hash = functools.partial(str, source.hash() + salt)
        return triton.compile(source, target=target.for_triton(), options=spec.options), not lowered


def _shared_bytes(module: Any, options: Any, target: Target) -> int | None:
    """Run the first passes of lowering on a copy. None where their bindings differ: the binary then tells."""
    if target.backend != "cuda":
        return None
    try:
        from triton._C.libtriton import nvidia
        from triton.backends.nvidia.compiler import get_ptx_version_from_options

        with tempfile.NamedTemporaryFile("w", suffix=".ttgir") as file:
            file.write(module.str_nodebug())
            file.flush()
            twin = ir.parse_mlir_module(file.name, module.context)
        manager = ir.pass_manager(module.context)
        passes.ttgpuir.add_combine_tensor_select_and_if(manager)
        try:
            passes.ttgpuir.add_allocate_warp_groups(manager)
        except TypeError:
            passes.ttgpuir.add_allocate_warp_groups(manager, False)
        passes.convert.add_scf_to_cf(manager)
        passes.gluon.add_inliner(manager)
        ptx_version = get_ptx_version_from_options(options, target.arch)
        nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, target.arch, ptx_version)
        manager.run(twin, "shared_memory")
        return int(twin.get_int_attr("ttg.shared"))
    except Exception:
        return None


def registers_and_spills(compiled: Any) -> tuple[int | None, int | None]:
    """Per thread, as Triton counts them once a binary is loaded."""
    if "amdgcn" in compiled.asm:
        counts = [
            re.search(rf"\.{name}:\s+(\d+)", compiled.asm["amdgcn"]) for name in ("vgpr_count", "vgpr_spill_count")
        ]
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


def read_program(compiled: Any, target: Target) -> Program | None:
    """How pointers flow through the kernel's TTIR, or None if the cache keeps no TTIR."""
    path = next((path for path in compiled.metadata_group.values() if path.endswith(".ttir")), None)
    if path is None:
        return None
    context = ir.context()
    ir.load_dialects(context)
    make_backend(target.for_triton()).load_dialects(context)
    module = ir.parse_mlir_module(path, context)

    def pointers(get: Callable[[int], Any], count: int) -> tuple[int | None, ...]:
        values = map(get, range(count))
        return tuple(
            value.id() if re.search(r"!tt\.(ptr|tensordesc)", str(value.get_type())) else None for value in values
        )

    operations, region_arguments = [], {}

    def visit(op: Any) -> None:
        block = op.get_block()
        if block is None:
            return
        region = block.get_parent().id()
        if region not in region_arguments:
            region_arguments[region] = pointers(block.get_argument, block.get_num_arguments())
        operands, results = (
            pointers(op.get_operand, op.get_num_operands()),
            pointers(op.get_result, op.get_num_results()),
        )
        regions = tuple(op.get_region(index).id() for index in range(op.get_num_regions()))
        kinds = (str(op.get_operand(index).get_type()) for index in range(op.get_num_operands()))
        takes_words = "elementwise" in op.get_name() and any(re.search(r"(^|x)i64\b", kind) for kind in kinds)
        operations.append(Operation(op.get_name(), operands, results, region, regions, takes_words))

    module.walk(visit)
    entry = module.get_function(module.get_entry_func_name())
    parameters = tuple(value for value in pointers(entry.args, entry.get_num_args()) if value is not None)
    return Program(parameters, tuple(operations), region_arguments)


# Timing workers


def keep_torch_out() -> None:
    """Triton 3.6 imports torch when it first types an argument, which takes seconds. It does without if that fails."""

    class Refuser:
        @staticmethod
        def find_spec(name: str, *_: Any) -> None:
            if name == "torch":
                raise ModuleNotFoundError(name)

    refuser: Any = Refuser
    sys.meta_path.insert(0, refuser)
    try:
        jit.mangle_type(1)
    finally:
        sys.meta_path.remove(refuser)


def build_cuda_utilities() -> Any:
    from triton.backends.nvidia.driver import CudaUtils

    return CudaUtils()


def use_cuda_without_torch(utilities: Any, device: int, stream: int, capability: tuple[int, int]) -> None:
    from triton.backends.nvidia.driver import CudaDriver, CudaLauncher

    made = CudaDriver.__new__(CudaDriver)
    made.utils, made.launcher_cls = utilities, CudaLauncher
    made.get_current_device = lambda: device
    made.get_current_stream = lambda _: stream
    made.get_device_capability = lambda _: capability
    driver.set_active(made)


def set_profile_allocator(allocate: Callable[..., Any]) -> None:
    """An instrumented binary writes its measurements to memory that this gives."""
    from triton.runtime import _allocation

    _allocation.set_profile_allocator(allocate)


def current_device_and_stream() -> tuple[int, int]:
    device = driver.active.get_current_device()
    return device, driver.active.get_current_stream(device)


def load_kernel(files: Mapping[str, str], name: str, signature: dict[str, Any]) -> Any:
    """Load a binary from the files of Triton's cache. Nothing on this path can compile."""
    source = types.SimpleNamespace(signature=signature, constants={})
    kernel = CompiledKernel(source, dict(files), name)
    kernel._init_handles()
    return kernel


def build_launcher(signature: dict[str, Any]) -> None:
    """Triton 3.6 runs gcc for each signature, which need not wait for a binary. The caller's launch finds it cached."""
    from triton.backends.nvidia import driver as nvidia

    if hasattr(nvidia, "make_launcher") and "tensordesc" not in str(signature):
        source = nvidia.make_launcher({}, signature, None)
        nvidia.compile_module_from_src(
            source, "__triton_launcher", nvidia.library_dirs(), nvidia.include_dirs, nvidia.libraries
        )


def release_module(kernel: Any) -> int:
    """The handle of the kernel's module, which is then the caller's to unload: 3.6 never does."""
    module, kernel.module = kernel.module, None
    return int(module)


# The interpreter


def interpret_on_bare_addresses() -> None:
    from triton.runtime import interpreter

    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda self, *_: None


def _as_method(function: Any, owner: Any, _: Any = None) -> Any:
    is_bound = isinstance(owner, triton.language.tensor) or getattr(owner, "__triton_aggregate__", False)
    return functools.partial(function, owner) if is_bound else function


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Run jit functions, Triton's own too, in the interpreter, and then leave the language fit for compiling."""
    from triton.runtime import interpreter

    patch_language = interpreter._patch_lang

    def patch_and_remember(function: Any) -> Any:
        undo.callback(patch_language(function).restore)
        return types.SimpleNamespace(restore=lambda: None)

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreter.InterpretedFunction(function.fn)(*args, **kwargs)

    with _patching() as undo:
        undo.enter_context(knobs.runtime.scope())
        _replace(undo, interpreter, "_patch_lang", patch_and_remember)
        _replace(undo, JITFunction, "__call__", call)
        _replace(undo, JITFunction, "__get__", _as_method)
        knobs.runtime.interpret = True
        yield


class _ByKeyword:
    """A kernel with `*args`, for the interpreter, which passes every argument by keyword."""

    def __init__(self, function: Any) -> None:
        self.fn, self.__name__, self.__globals__ = function, function.__name__, function.__globals__
        self.__signature__ = inspect.signature(function)

    def __call__(self, **arguments: Any) -> Any:
        args, kwargs = as_call(self, arguments)
        return self.fn(*args, **kwargs)


@functools.cache
def mend_interpreter() -> None:
    """Correct some of the interpreter's faults."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    patch_tensor, dot = interpreter._patch_lang_tensor, interpreter.InterpreterBuilder.create_dot

    def patch_tensor_and_index(tensor: Any, scope: Any) -> None:
        # With numpy 2.4, 3.6 fails on every loop with a run-time bound.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def widen(handle: Any) -> Any:
        # Otherwise the bit patterns of bf16 are multiplied as integers.
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def unwrap_then_convert(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        # On 3.9, a global constexpr times a tensor gives a constexpr that holds a tensor, which is then refused.
        holds_tensor = isinstance(value, tl.constexpr) and isinstance(value.value, tl.tensor)
        return value.value if holds_tensor else to_tensor(self, value, *args, **kwargs)

    def callable_here(value: Any) -> Any:
        # The interpreter swaps `tl.exp` in its module, which does nothing for one that is passed as a constexpr.
        if not (inspect.isfunction(value) and tl.core.is_builtin(value)):
            return value
        return functools.partial(value, _semantic=interpreter.TritonSemantic(interpreter.interpreter_builder))

    def launch_with_builtins(self: Any, *args: Any, **kwargs: Any) -> Any:
        if inspect.isfunction(self.fn) and variadic_name(self) is not None:
            self.fn = _ByKeyword(self.fn)
        return launch(self, *map(callable_here, args), **{name: callable_here(v) for name, v in kwargs.items()})

    to_tensor, launch = interpreter.TritonSemantic.to_tensor, interpreter.GridExecutor.__call__
    interpreter.GridExecutor.__call__ = launch_with_builtins
    # Without this, an aggregate's methods get no `self`.
    interpreter.InterpretedFunction.__get__ = _as_method
    interpreter.TritonSemantic.to_tensor = unwrap_then_convert
    interpreter._patch_lang_tensor = patch_tensor_and_index
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
