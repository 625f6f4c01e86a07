"""What a call of a function can reach: the tensors in its arguments and result, and the variables that it may read."""

import argparse
import collections
import contextlib
import dataclasses
import dis
import functools
import importlib.util
import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from triton.runtime import Heuristics, KernelInterface

from smarttune.core.concealing import slots_of
from smarttune.core.fingerprints import LIBRARIES, names_in, variables_of
from smarttune.core.syntax import instructions
from smarttune.torch_compat.objects import (
    MODULE_CHILDREN,
    MODULE_HOOKS,
    custom_op_functions,
    inner_tensors,
    is_compiled_function,
    is_compiled_module,
    with_registered_members,
)
from smarttune.triton_compat.shipping import is_users

NAMESPACES = (types.SimpleNamespace, argparse.Namespace)
LRU_CACHE = type(functools.cache(int))
# How far the search goes into objects, and into packages.
_DEPTH = 12
_MODULE_DEPTH = 4
# The value of a variable that does not exist.
UNSET: Any = object()
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (tuple, list, set, frozenset, dict, collections.deque)
# torch and Python use these members, though no code of the user's or of a package names them.
_IMPLIED = {"forward", "backward", "setup_context", "__wrapped__", "__getattr__", MODULE_CHILDREN, *MODULE_HOOKS}
# Names alone lead from one function of a large package to nearly all the others. So many are followed, nearest first.
MAX_PACKAGE_FUNCTIONS = 1500
CONSTRUCTORS = ("__new__", "__init__", "__post_init__")


class Reached(NamedTuple):
    """A tensor, or in a result also a number or a NumPy array."""

    name: str
    value: Any
    # Whether only tuples, lists and dicts lead to it, so that `with_tensors` can put another in its place.
    is_replaceable: bool
    # The dict, list or object that holds it, and its key, index or attribute there.
    holder: Any = None
    key: Any = None

    def put_back(self) -> None:
        """Undo an assignment that has replaced it in its holder."""
        if isinstance(self.holder, MutableMapping | list):
            with contextlib.suppress(IndexError):
                self.holder[self.key] = self.value
        elif isinstance(self.key, str) and getattr(self.holder, self.key, None) is not self.value:
            setattr(self.holder, self.key, self.value)


def reachable(value: object, name: str, *, is_result: bool = False) -> list[Reached]:
    """The tensors in a value, with their gradients. A result has no gradients, but its numbers and arrays count."""
    seen: set[tuple[int, bool]] = set()

    def visit(at: Reached, takes_numbers: bool, depth: int) -> Iterator[Reached]:
        value = at.value
        if isinstance(value, torch.Tensor):
            inner = inner_tensors(value)
            if not (inner and is_result):
                yield at
            for key, item in inner.items():
                yield from visit(Reached(f"{at.name}.{key}", item, False, value, key), False, depth)
            if not is_result and value.is_leaf and value.grad is not None:
                yield from visit(Reached(f"{at.name}.grad", value.grad, at.is_replaceable), False, depth)
        elif isinstance(value, int | float | np.number | np.bool_ | np.ndarray):
            if takes_numbers and np.asarray(value).dtype.kind in "biufc":
                yield at
        elif depth and not isinstance(value, str | bytes) and (id(value), at.is_replaceable) not in seen:
            seen.add((id(value), at.is_replaceable))
            is_data = isinstance(value, tuple | list | Mapping | types.SimpleNamespace)
            takes_numbers &= is_data or dataclasses.is_dataclass(value)
            is_replaceable = at.is_replaceable and _is_container(value)
            for part, item, key in _parts(value, at.name):
                yield from visit(Reached(part, item, is_replaceable, value, key), takes_numbers, depth - 1)

    return list(visit(Reached(name, value, True), is_result, _DEPTH))


def with_tensors(value: Any, convert: Callable[[torch.Tensor], Any], depth: int = _DEPTH) -> Any:
    """A copy of nested tuples, lists and dicts, with each tensor in them converted."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if not (depth and _is_container(value)):
        return value
    if isinstance(value, dict):
        return {key: with_tensors(item, convert, depth - 1) for key, item in value.items()}
    items = [with_tensors(item, convert, depth - 1) for item in value]
    return type(value)(*items) if is_named_tuple(value) else type(value)(items)


def named_by(function: types.FunctionType, also: Callable[[object], bool] = lambda member: False) -> dict[str, object]:
    """A function's globals and closure, with the members that it names in the user's modules.

    Of an installed package's members, those count that `also` accepts.
    """
    found = variables_of(function)
    names = names_in(function.__code__)
    modules = [(name, each) for name, each in found.items() if isinstance(each, types.ModuleType)]
    for name, module in modules:
        if module.__name__.partition(".")[0] not in LIBRARIES and name.count(".") < _MODULE_DEPTH:
            members = {f"{name}.{member}": vars(module)[member] for member in sorted(names & vars(module).keys())}
            found |= {name: each for name, each in members.items() if is_users(module) or also(each)}
            modules += [(name, each) for name, each in members.items() if isinstance(each, types.ModuleType)]
    return found


def is_users_function(function: types.FunctionType) -> bool:
    return is_users_module(function.__globals__.get("__name__"))


def is_tuned_function(value: object) -> bool:
    """Whether it is what `smarttune.autotune` makes of a plain function, which is its `__wrapped__`."""
    return str(type(value).__module__).startswith("smarttune.") and hasattr(value, "__wrapped__")


def is_named_tuple(value: object) -> bool:
    return issubclass(type(value), tuple) and hasattr(type(value), "_fields")


def _is_container(value: object) -> bool:
    return type(value) in (tuple, list, dict) or is_named_tuple(value)


def _parts(value: Any, name: str) -> list[tuple[str, Any, Any]]:
    """What a value holds, each with its name and with the key under which it can be assigned."""
    if isinstance(value, Mapping):
        return [(f"{name}[{key!r}]", item, key) for key, item in value.items()]
    if isinstance(value, tuple | list):
        return [(f"{name}[{index}]", item, index) for index, item in enumerate(value)]
    if isinstance(value, functools.partial):
        keywords = [(key, item, None) for key, item in value.keywords.items()]
        return [(name, value.func, None), (f"{name}.args", value.args, None), *keywords]
    if inspect.ismethod(value):
        return [("self", value.__self__, None), (name, value.__func__, None)]
    if inspect.isfunction(value):
        defaults = {"defaults": value.__defaults__, **(value.__kwdefaults__ or {})}
        variables = named_by(value) | defaults if is_users_function(value) else {}
        return [(key, item, None) for key, item in variables.items()]
    if callable(value) and (is_tuned_function(value) or isinstance(value, staticmethod | LRU_CACHE)):
        return [(name, value.__wrapped__, None)]
    kind = value if isinstance(value, type) else type(value)
    is_standard = str(kind.__module__).partition(".")[0] in sys.stdlib_module_names
    if isinstance(value, KernelInterface) or (is_standard and not isinstance(value, NAMESPACES)):
        return []
    own_classes = [each for each in kind.__mro__ if is_users_module(each.__module__)]
    if isinstance(value, type):
        return [
            (f"{each.__name__}.{key}", item, key if each is value else None)
            for each in own_classes
            for key, item in vars(each).items()
        ]
    members = dict(getattr(value, "__dict__", {})) | slots_of(value)
    if isinstance(value, torch.nn.Module):
        members = with_registered_members(members)
    parts = [(f"{name}.{key}", item, key) for key, item in members.items()]
    return [*parts, (name, own_classes[0], None)] if own_classes else parts


def as_tensor(value: Any) -> torch.Tensor:
    """A reached value, in the form in which it is compared."""
    tensor = value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value))
    dense = tensor.detach().to_dense().resolve_conj()
    return torch.view_as_real(dense) if dense.is_complex() else dense


class Variable(NamedTuple):
    """A name in a module's dict, an attribute of a class or an object, or the content of a closure's cell."""

    owner: Any
    name: str

    def read(self) -> Any:
        if isinstance(self.owner, dict):
            return self.owner.get(self.name, UNSET)
        if isinstance(self.owner, type):
            return vars(self.owner).get(self.name, UNSET)
        try:
            return getattr(self.owner, self.attribute, UNSET)
        except ValueError:  # An empty cell.
            return UNSET

    def write(self, value: Any) -> None:
        if isinstance(self.owner, dict) and value is UNSET:
            del self.owner[self.name]
        elif isinstance(self.owner, dict):
            self.owner[self.name] = value
        elif value is UNSET:
            delattr(self.owner, self.attribute)
        else:
            setattr(self.owner, self.attribute, value)

    @property
    def attribute(self) -> str:
        return "cell_contents" if isinstance(self.owner, types.CellType) else self.name

    @property
    def key(self) -> tuple[int, str]:
        return id(self.owner), self.name


class Overlay:
    """Other values for some variables. They are in force inside `applied`, and go on from one use to the next."""

    def __init__(self, values: Iterable[tuple[Variable, Any]] = ()) -> None:
        self._values = list(values)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        self._exchange()
        try:
            yield
        finally:
            self._exchange()

    def _exchange(self) -> None:
        values = self._values
        self._values = [(variable, variable.read()) for variable, _ in values]
        for (variable, value), (_, present) in zip(values, self._values, strict=True):
            if value is not present:
                variable.write(value)


class Reach:
    """All that the code of some roots may use, found without running it.

    A member of a module, a class or an object counts if any of that code has its name. Libraries are not entered.
    """

    def __init__(self, *roots: object, enters_packages: bool = True, ignored: Collection[str] = ()) -> None:
        self._enters_packages = enters_packages
        self._ignored = ignored
        # The names and the strings in the code.
        self.names: set[str] = set(_IMPLIED)
        self.functions: list[types.FunctionType] = []
        # Each with the name of the variable that holds it, if one does.
        self.containers: list[tuple[str, Any]] = []
        # The objects whose attributes count.
        self.objects: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        # Each variable with its value.
        self.variables: list[tuple[Variable, Any]] = []
        self.uses_torch_compile = False
        self._unnamed: dict[str, list[Variable]] = collections.defaultdict(list)
        self._seen: dict[object, object] = {}
        self._packages_functions = 0
        self._queue = collections.deque[tuple[str, Iterable[Any]]]([("", roots)])
        while self._queue:
            name, values = self._queue.popleft()
            for value in values:
                if type(value) not in SCALARS and self._is_new(id(value), value):
                    self._visit(value, name)

    def _is_new(self, key: object, value: object) -> bool:
        is_new = key not in self._seen
        self._seen[key] = value
        return is_new

    def _enters(self, module: object) -> bool:
        return not is_library_module(module) and (self._enters_packages or is_users_module(module))

    def _visit(self, value: Any, name: str) -> None:
        kind = type(value)
        if issubclass(kind, types.FunctionType):
            self._visit_function(value)
        elif issubclass(kind, types.ModuleType):
            if self._enters(value.__name__):
                self._add_members(vars(value))
        elif issubclass(kind, type):
            self._visit_class(value)
            self._queue += [("", map(vars(each).get, CONSTRUCTORS)) for each in value.__mro__]
        elif issubclass(kind, torch.Tensor):
            self.tensors.append(value)
            self._visit_class(kind)
        elif (inner := wrapped_by(value)) is not None:
            self._queue.append((name, inner))
        elif not issubclass(kind, KernelInterface):
            self._visit_object(value, name)

    def _visit_object(self, value: Any, name: str) -> None:
        kind = type(value)
        self._visit_class(kind)
        self.uses_torch_compile |= is_compiled_module(value)
        if issubclass(kind, CONTAINERS):
            self.containers.append((name, value))
            self._queue.append((name, list(dict.values(value) if issubclass(kind, dict) else value)))
        if issubclass(kind, (torch.nn.Module, *NAMESPACES)) or not is_library_module(kind.__module__):
            self.objects.append(value)
            self._add_members(attributes_of(value))
            for slot in slots_of(value):
                self._add_member(Variable(value, slot))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        scope = function.__globals__
        self.uses_torch_compile |= function is torch.compile or is_compiled_function(function)
        self._add_members(vars(function))
        if not self._enters(scope.get("__name__")):
            return
        names, strings = words_in(code)
        if not is_users_module(scope.get("__name__")):
            self._packages_functions += 1
            if self._packages_functions > MAX_PACKAGE_FUNCTIONS:
                return
            if names.isdisjoint({"getattr", "environ", "getenv"}):
                strings = frozenset()
        self.functions.append(function)
        self.uses_torch_compile |= {"torch", "compile"} <= names
        for name in (names | strings) - self.names:
            self.names.add(name)
            for variable in self._unnamed.pop(name, ()):
                self._add(variable)
        for variable in variables_named_by(function):
            self._add(variable)
        self._queue.append(("", [function.__defaults__, function.__kwdefaults__, *imported_by(function)]))

    def _visit_class(self, kind: type) -> None:
        for each in kind.__mro__:
            if self._enters(each.__module__) and self._is_new(("members", id(each)), each):
                for name, member in list(vars(each).items()):
                    if not name.startswith("__"):
                        self._add_member(Variable(each, name))
                    elif inspect.isfunction(member) and name not in CONSTRUCTORS:
                        self._add(Variable(each, name))

    def _add_members(self, members: dict[str, Any]) -> None:
        for name in list(members):
            self._add_member(Variable(members, name))

    def _add_member(self, variable: Variable) -> None:
        if variable.name in self.names:
            self._add(variable)
        else:
            self._unnamed[variable.name].append(variable)

    def _add(self, variable: Variable) -> None:
        if variable.name in self._ignored or not self._is_new(variable.key, variable):
            return
        value = variable.read()
        if value is not UNSET:
            self.variables.append((variable, value))
            self._queue.append((variable.name, [value]))


def is_library_module(name: object) -> bool:
    return str(name).partition(".")[0] in LIBRARIES


def is_users_module(name: object) -> bool:
    module = sys.modules.get(str(name))
    return module is None or is_users(module)


def wrapped_by(value: Any) -> list[Any] | None:
    """What a method, a partial function or another wrapper passes its calls on to. None for anything else."""
    kind = type(value)
    if issubclass(kind, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if kind is types.MethodType:
        return [value.__func__, value.__self__]
    if issubclass(kind, staticmethod | classmethod):
        return [value.__func__]
    if issubclass(kind, property):
        return [value.fget, value.fset]
    if kind is functools.cached_property:
        return [value.func]
    if issubclass(kind, Heuristics):
        return [value.fn, *value.values.values()]
    if issubclass(kind, torch.library.CustomOpDef):
        return custom_op_functions(value)
    if is_tuned_function(value) or (is_library_module(kind.__module__) and "__wrapped__" in attributes_of(value)):
        return [value.__wrapped__]
    return None


def attributes_of(value: object) -> dict[str, Any]:
    """The object's own dict. None of its class's code runs, as a proxy's `__getattr__` would."""
    try:
        members = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return members if type(members) is dict else {}


def variables_named_by(function: types.FunctionType) -> list[Variable]:
    """A function's closure, and the globals whose names it has."""
    names = sorted(words_in(function.__code__)[0] & function.__globals__.keys())
    cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
    return [Variable(function.__globals__, name) for name in names] + [Variable(*cell) for cell in cells]


def empty_copy(function: types.FunctionType, scope: dict[str, Any]) -> types.FunctionType:
    """A copy with these globals, for `fill_copy`. Its code is new too, since Dynamo ties what it compiles to that."""
    cells = tuple(types.CellType() for _ in function.__closure__ or ())
    made = types.FunctionType(function.__code__.replace(), scope, function.__name__, None, cells)
    made.__qualname__ = function.__qualname__
    return made


def fill_copy(made: types.FunctionType, function: types.FunctionType, convert: Callable[[Any], Any]) -> None:
    """Give the copy the function's variables, defaults and attributes, each converted."""
    for ours, theirs in zip(variables_named_by(made), variables_named_by(function), strict=True):
        value = theirs.read()
        if value is not UNSET:
            ours.write(convert(value))
    made.__defaults__ = convert(function.__defaults__)
    made.__kwdefaults__ = {name: convert(value) for name, value in (function.__kwdefaults__ or {}).items()}
    vars(made).update({name: convert(value) for name, value in vars(function).items()})


@functools.lru_cache(maxsize=16384)
def words_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The names in the code and in the functions inside it, and those of its strings that could be names."""
    # pytest adds names such as "@pytest_ar" to the code of a test, for the messages of its assertions.
    names = {name for name in code.co_names if not name.startswith("@")}
    strings = {each for each in code.co_consts if isinstance(each, str) and each.isidentifier()}
    for inner_names, inner_strings in map(words_in, filter(inspect.iscode, code.co_consts)):
        names |= inner_names
        strings |= inner_strings
    return frozenset(names), frozenset(strings)


def imported_by(function: types.FunctionType) -> list[types.ModuleType]:
    """The modules that its body imports, as far as the program has imported them already."""
    if not _has_imports(function.__code__):
        return []
    found = []
    steps = [step for step in instructions(function.__code__) if step.opname != "EXTENDED_ARG"]
    for place, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):
                relative = "." * steps[place - 2].argval + step.argval
                name = importlib.util.resolve_name(relative, function.__globals__.get("__package__"))
                found += [sys.modules.get(name), sys.modules.get(name.partition(".")[0])]
    return list(filter(None, found))


def _has_imports(code: types.CodeType) -> bool:
    """Whether the code imports anything. This is far quicker than disassembling it."""
    inner = filter(inspect.iscode, code.co_consts)
    return dis.opmap["IMPORT_NAME"] in code.co_code[::2] or any(map(_has_imports, inner))


def assigned_by(function: types.FunctionType, *kinds: str) -> set[str]:
    """The names that it assigns or deletes. The kinds are "GLOBAL", "DEREF" for closure variables, and "ATTR"."""
    operations = {f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in kinds}
    names = {step.argval for step in instructions(function.__code__) if step.opname in operations}
    return names - set(function.__code__.co_cellvars)
