"""Looking inside jit functions."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import triton
from triton import JITFunction, knobs
from triton.runtime import jit

# The global of a shipped function that has, for the interpreter, what its sender has replaced in Triton's language.
REPLACED_MEMBERS = "__replaced_members__"
# The interpreter copies its own globals into the module of a function that it runs. These are the modules and names.
LEFT_BY_INTERPRETER: set[tuple[str, str]] = set()
# The parameters of Triton's `run`. A kernel's own parameter with one of these names can only be passed by position.
_NAMES_OF_RUN = ("self", "grid", "warmup")


class Parameter(NamedTuple):
    """A parameter of a jit function."""

    is_constexpr: bool
    # `inspect.Parameter.empty` if it has none.
    default: Any


def is_interpreted(value: object) -> bool:
    # Another thread may be halfway through importing the module.
    return isinstance(value, getattr(sys.modules.get("triton.runtime.interpreter"), "InterpretedFunction", ()))


def is_jit(value: object) -> bool:
    return isinstance(value, JITFunction | jit.ConstexprFunction) or is_interpreted(value)


def is_jit_callable(value: object) -> bool:
    """Whether Triton's compiler can call it. Unlike `is_jit`, this leaves out interpreted functions."""
    return isinstance(value, jit.JITCallable)


def innermost(kernel: Any) -> JITFunction:
    while not is_jit(kernel) and hasattr(kernel, "fn"):
        kernel = kernel.fn
    return kernel


def variadic_name(function: JITFunction) -> str | None:
    """The name of a jit function's `*args`, if it has one. Triton 3.6 takes it for an ordinary parameter."""
    code = function.fn.__code__
    if code.co_flags & inspect.CO_VARARGS and _binds_variadic_arguments():
        return str(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
    return None


@functools.cache
def _binds_variadic_arguments() -> bool:
    return "VAR_POSITIONAL" in inspect.getsource(jit.create_function_from_signature)


def by_name(function: JITFunction, args: Sequence[Any], names: Sequence[str] | None = None) -> dict[str, Any]:
    """Positional arguments by their parameters' names, with a tuple for `*args`. A wrapper may have its own `names`."""
    names = list(names or function.arg_names)
    variadic = variadic_name(function)
    if variadic is not None and variadic in names[: len(args)]:
        args = (*args[: names.index(variadic)], tuple(args[names.index(variadic) :]))
    return dict(zip(names, args, strict=False))


def as_call(function: JITFunction, arguments: Mapping[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The `args` and `kwargs` of a call. Arguments go by position only up to the last one that cannot be a keyword."""
    variadic = variadic_name(function)
    code = function.fn.__code__
    keywords = dict(arguments)
    names = code.co_varnames[: code.co_argcount]
    rest = keywords.pop(variadic, ()) if variadic else ()
    clashing = [count for count, name in enumerate(names, 1) if name in _NAMES_OF_RUN and name in keywords]
    first = [keywords.pop(name) for name in names[: len(names) if rest else max(clashing, default=0)]]
    return (*first, *rest), keywords


def parameters_of(function: JITFunction) -> dict[str, Parameter]:
    """A jit function's parameters, by name and in order."""
    return {param.name: Parameter(param.is_constexpr, param.default) for param in as_compilable(function).params}


def defaults_of(function: JITFunction) -> dict[str, Any]:
    """The values of the parameters that have a default."""
    return {param.name: param.default for param in as_compilable(function).params if param.has_default}


def launch_hooks(function: JITFunction) -> list[Callable[..., Any]]:
    """What `add_pre_run_hook` has added."""
    return list(function.pre_run_hooks)


def source_text(function: JITFunction) -> str:
    return str(as_compilable(function).src)


def as_compilable(function: JITFunction) -> JITFunction:
    """The function as it would be without TRITON_INTERPRET."""
    return JITFunction(function.fn, **function.kwargs) if is_interpreted(function) else function


def jit_recipe(function: JITFunction) -> tuple[type, dict[str, Any]]:
    """Triton's own class for this function, and the options to construct it with."""
    kind = next(cls for cls in type(function).__mro__ if cls.__module__.startswith("triton."))
    if not isinstance(function, JITFunction):
        return kind, {}
    names = ("do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")
    return kind, {"repr": function._repr, **{name: getattr(function, name) for name in names}}


def is_edited(lines: Sequence[str], source: str) -> bool:
    """Whether a jit function's `src` has been replaced, so that it is no longer what its `lines` say."""
    return not "".join("".join(lines).split()).endswith("".join(source.split()))


def make_jit(kind: type, function: object, options: Mapping[str, Any], source: str, pinned_hash: str | None) -> Any:
    if knobs.runtime.interpret and issubclass(kind, JITFunction):
        return triton.jit(function, **options)
    made = kind(function, **options)
    if made.src != source:
        made._unsafe_update_src(source)
    # On 3.6 the hash depends on the order in which helpers were hashed, so two processes can disagree.
    made.hash = pinned_hash
    return made
