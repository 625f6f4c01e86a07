"""Switching Triton's interpreter on and off, working around its bugs, and explaining what it cannot run."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import pickle
import traceback
import types
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import triton
from triton import JITFunction, knobs

from smarttune.core.errors import TuningError, root_cause
from smarttune.triton_compat.functions import (
    LEFT_BY_INTERPRETER,
    REPLACED_MEMBERS,
    as_call,
    is_interpreted,
    variadic_name,
)
from smarttune.triton_compat.patches import patch, patching

# What will undo each `interpreting` that is in force.
_interpreting: list[contextlib.ExitStack] = []


def interpret_on_bare_addresses(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    """Launch without copying the arguments to the host and back, which the interpreter can do only for tensors."""
    from triton.runtime import interpreter

    with patching() as undo:
        patch(undo, interpreter.GridExecutor, "_init_args_hst", lambda self, args, kwargs: (args, kwargs))
        patch(undo, interpreter.GridExecutor, "_restore_args_dev", lambda self, *_: None)
        if not is_interpreted(kernel):
            undo.enter_context(interpreting())
            kernel = interpreter.InterpretedFunction(kernel.fn)
        kernel.run(*args, grid=grid, warmup=False, **kwargs)


def _as_method(function: Any, owner: Any, _: Any = None) -> Any:
    is_bound = isinstance(owner, triton.language.tensor) or getattr(owner, "__triton_aggregate__", False)
    return functools.partial(function, owner) if is_bound else function


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Run jit functions, Triton's own too, in the interpreter, and then leave the language fit for compiling."""
    from triton.runtime import interpreter, jit

    # Its first call imports Gluon, which would keep the interpreter's functions for good if that came later.
    jit.mangle_type(0)
    patch_language = interpreter._patch_lang

    def patch_and_remember(function: object) -> object:
        undo.callback(patch_language(function).restore)
        return types.SimpleNamespace(restore=lambda: None)

    def call(function: JITFunction, *args: Any, **kwargs: Any) -> Any:
        made = interpreter.InterpretedFunction(function.fn)
        scope = function.fn.__globals__
        if function.fn not in made.rewritten_fn:
            before = set(scope)
            made.rewrite()
            LEFT_BY_INTERPRETER.update((scope.get("__name__"), name) for name in scope.keys() - before)
        return made(*args, **kwargs)

    with patching() as undo:
        _interpreting.append(undo)
        undo.callback(_interpreting.pop)
        patch(undo, interpreter, "_patch_lang", patch_and_remember)
        patch(undo, JITFunction, "__call__", call)
        patch(undo, JITFunction, "__get__", _as_method)
        # Setting the knob would also set TRITON_INTERPRET, for every process that another thread starts meanwhile.
        settings = vars(knobs.runtime)
        if "interpret" in settings:
            undo.callback(settings.update, interpret=settings["interpret"])
        else:
            undo.callback(settings.pop, "interpret", None)
        settings["interpret"] = True
        yield


@contextlib.contextmanager
def explaining_limits(files: Mapping[str, str]) -> Iterator[None]:
    """If the interpreter fails on something that only a GPU can run, say so. `files` are the compiled kernel's."""
    try:
        yield
    except Exception as error:
        cause = root_cause(error)
        if (feature := _gpu_only_feature(cause, files)) is None:
            raise
        raise TuningError(
            f"Triton's interpreter cannot run {feature}, so this kernel's tensors must be on a GPU.\n"
            f"The interpreter failed with {cause!r}"
        ).with_traceback(cause.__traceback__) from None


def _gpu_only_feature(error: BaseException, files: Mapping[str, str]) -> str | None:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("triton.experimental.gluon"):
            return "Gluon"
        if frame.f_code.co_name == "inline_asm_elementwise":
            return "inline assembly"
        # A vendor's libdevice function fails in Triton's wrapper around it, which knows it as `fn`.
        if str(getattr(frame.f_locals.get("fn"), "__module__", "")).endswith(".libdevice"):
            return "libdevice functions"
    # The functions of `triton.language.extra.libdevice` are stubs. They return None, which fails where it is used.
    ir = (Path(path).read_text() for path in files.values() if path.endswith(".ttir") and Path(path).exists())
    if "None" in str(error) and any("tt.extern_elementwise" in text for text in ir):
        return "libdevice functions"
    return None


@contextlib.contextmanager
def _as_in_the_caller(replaced: bytes | str | None) -> Iterator[None]:
    """Meanwhile, the language has the members that the caller has replaced. A text says why they were not sent."""
    if isinstance(replaced, str):
        raise TuningError(f"this program has changed Triton in a way that cannot reach its interpreter: {replaced}")
    with patching() if replaced else contextlib.ExitStack() as own:
        # The interpreter patches these members in turn, which has to be undone first.
        undo = _interpreting[-1] if _interpreting else own
        for (module, qualifier, name), value in pickle.loads(replaced).items() if replaced else ():
            owner = importlib.import_module(module)
            patch(undo, getattr(owner, qualifier) if qualifier else owner, name, value)
        yield


class _ByKeyword:
    """An adapter for a kernel with `*args`, because the interpreter passes every argument by keyword."""

    def __init__(self, function: Any) -> None:
        self.fn = function
        self.__name__ = function.__name__
        self.__globals__ = function.__globals__
        self.__signature__ = inspect.signature(function)

    def __call__(self, /, **arguments: Any) -> Any:
        args, kwargs = as_call(self, arguments)
        return self.fn(*args, **kwargs)


@functools.cache
def patch_interpreter() -> None:
    """Work around the interpreter's bugs, for the rest of the process."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor
    dot = interpreter.InterpreterBuilder.create_dot

    def patch_tensor_and_index(tensor: type, scope: Any) -> None:
        # With numpy 2.4, 3.6 fails on every loop with a run-time bound.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def widen(handle: interpreter.TensorHandle) -> interpreter.TensorHandle:
        # Otherwise the bit patterns of bf16 are multiplied as integers.
        if handle.dtype.scalar != tl.bfloat16:
            return handle
        return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    @functools.wraps(to_tensor := interpreter.TritonSemantic.to_tensor)
    def unwrap_then_convert(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        # On 3.9, a global constexpr times a tensor gives a constexpr that holds a tensor, which is then refused.
        holds_tensor = isinstance(value, tl.constexpr) and isinstance(value.value, tl.tensor)
        return value.value if holds_tensor else to_tensor(self, value, *args, **kwargs)

    def callable_here(value: object) -> object:
        # The interpreter swaps `tl.exp` in its module, which does nothing for one that is passed as a constexpr.
        if not (inspect.isfunction(value) and tl.core.is_builtin(value)):
            return value
        return functools.partial(value, _semantic=interpreter.TritonSemantic(interpreter.interpreter_builder))

    def launch_with_builtins(self: interpreter.GridExecutor, *args: Any, **kwargs: Any) -> Any:
        if inspect.isfunction(self.fn) and variadic_name(self) is not None:
            self.fn = _ByKeyword(self.fn)
        with _as_in_the_caller(self.fn.__globals__.get(REPLACED_MEMBERS)):
            return launch(self, *map(callable_here, args), **{name: callable_here(v) for name, v in kwargs.items()})

    launch = interpreter.GridExecutor.__call__
    interpreter.GridExecutor.__call__ = launch_with_builtins
    # Without this, an aggregate's methods get no `self`.
    interpreter.InterpretedFunction.__get__ = _as_method
    interpreter.TritonSemantic.to_tensor = unwrap_then_convert
    interpreter._patch_lang_tensor = patch_tensor_and_index
    interpreter.InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)
    _skip_needless_work()


def _skip_needless_work() -> None:
    """Make the interpreter faster, with the same results."""
    import triton.language as tl
    from triton.runtime import interpreter

    # It checks each integer operation for overflow, and then drops the answer unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the language anew for each call of a helper, such as `tl.sum`. Once in a launch is enough.
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched: list[set[types.ModuleType]] = []

    def launch_unpatched(self: interpreter.GridExecutor, *args: Any, **kwargs: Any) -> Any:
        patched.append(set())
        try:
            return launch(self, *args, **kwargs)
        finally:
            patched.pop()

    def patch_once(function: Any) -> Any:
        modules = {value for value in function.__globals__.values() if value is tl or value is tl.core}
        done = patched[-1] if patched else set()
        if modules and modules <= done:
            return interpreter._LangPatchScope()
        done |= modules
        return patch_language(function)

    interpreter.GridExecutor.__call__ = launch_unpatched
    interpreter._patch_lang = patch_once
