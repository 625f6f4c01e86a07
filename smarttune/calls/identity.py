"""What a kernel's or a function's stored results are filed under, and the conditions under which they hold.

Kernels that its code names are part of its source digest. Any others are known only once it has launched them, so
their digests are stored with each result, and compared when that is used again.
"""

import ast
import contextlib
import enum
import functools
import hashlib
import importlib.machinery
import importlib.util
import inspect
import numbers
import os
import re
import sys
import tokenize
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl
from triton.runtime import Autotuner, Heuristics

from smarttune.bench.launch import is_descriptor, map_leaves
from smarttune.bench.tensors import dtype_name, is_tensor, unwrap
from smarttune.calls.function_variables import (
    CONSTRUCTORS,
    NAMESPACES,
    Reach,
    assigned_by,
    is_tuned_function,
    is_users_function,
    named_by,
)
from smarttune.calls.kernel_arguments import BoundKernel
from smarttune.core.concealing import Concealed, concealed_name, strings_in, text_digest_of
from smarttune.core.config import Plain, digest, plain, stable_digest
from smarttune.core.fingerprints import LIBRARIES, Walk, exact, fingerprint, inexact_values
from smarttune.core.keys import TensorEntry
from smarttune.core.syntax import MUTATING_METHODS, parse, tree_digest
from smarttune.torch_compat.objects import children_of, custom_op_functions
from smarttune.triton_compat.compiler import compiler_hooks, compiler_switches, override_folder
from smarttune.triton_compat.functions import innermost, is_jit
from smarttune.triton_compat.shipping import is_users_file
from smarttune.triton_compat.sources import Source

# These change the binary. Triton's own list of such variables, which is part of the compiler's name, lacks them.
_VARIABLES = (
    *("TRITON_DEBUG", "TRITON_INSTRUMENTATION_MODE", "TRITON_OVERRIDE_ARCH", "TRITON_MOCK_PTX_VERSION"),
    *("PTXAS_OPTIONS", "TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_LIBDEVICE_PATH"),
    *("TRITON_PASS_PLUGIN_PATH", "TRITON_PLUGIN_PATHS", "AMDGCN_USE_BUFFER_ATOMICS", "AMDGCN_SCALARIZE_PACKED_FOPS"),
)
# Values that a key has as they print. Any other might hold a string, and is concealed.
_SHOWN = (type(None), numbers.Number, np.bool_, enum.Enum, tl.dtype, torch.dtype, torch.device)
_FLAGS = {"0": "", "false": "", "off": "", "no": "", "true": "1", "on": "1", "yes": "1"}
# A kernel's module and qualified name.
Place = tuple[str, str]
_PREFIX = "kernel "
_DEPTH = 16
_TF32_SETTINGS = {"allow_tf32", "fp32_precision", "get_float32_matmul_precision"}


def ordered_arguments(call: BoundKernel) -> tuple[dict[str, Any], list[str]]:
    """The arguments, and the names of the constant ones."""
    parameters = call.parameters
    # The names are put in the kernel's order, so that it does not matter which arguments came by keyword.
    names = sorted(call.given.keys() - parameters.keys()) + [name for name in parameters if name in call.given]
    constants = [name for name in names if name not in parameters or parameters[name].is_constexpr]
    return {name: call.given[name] for name in names}, constants


def describe_arguments(
    arguments: Mapping[str, Any], constants: Collection[str], is_address: Callable[[Any], object]
) -> tuple[dict[str, Plain], str, tuple[int, ...]]:
    """A study's key, specialisation and sizes."""
    key: dict[str, Plain] = {}
    traits: dict[str, Any] = {}
    sizes: list[int] = []

    def note(leaf: Any, name: str, *, constant: bool) -> None:
        if is_tensor(leaf):
            view = unwrap(leaf)
            aligned = leaf.data_ptr() % 16 == 0
            strides = () if view.is_contiguous() else view.stride()
            key[name] = str(TensorEntry(dtype_name(leaf), view.shape, strides, aligned))
            traits[name] = dtype_name(leaf), aligned
            sizes.extend(view.shape)
        elif constant or not isinstance(leaf, int | float):
            key[name] = value = _described(leaf, is_constant=constant)
            traits[name] = getattr(value, "in_clear", value)
        elif isinstance(leaf, float) or is_address(leaf):
            # Scales, rates and addresses change from run to run, and do not move the time.
            key[name] = traits[name] = "float" if isinstance(leaf, float) else "address"
        else:
            key[name] = plain(leaf)
            traits[name] = leaf == 1, leaf % 16 == 0, abs(leaf) >= 1 << 31

    for name, value in arguments.items():
        map_leaves(value, functools.partial(note, constant=name in constants), name)
        if is_descriptor(value):
            key[name] = f"descriptor{list(value.shape)} of {key[name]}"
    return {concealed_name(name): value for name, value in key.items()}, digest(traits), tuple(sizes)


def _described(value: Any, *, is_constant: bool) -> Plain:
    """What stands in a key for a value that is no tensor. It shows no string, and no other value has the same.

    Constants that print alike are told apart by the condition "constants".
    """
    if isinstance(value, Concealed):
        return value
    if isinstance(value, _SHOWN) or (callable(value) and hasattr(value, "__name__")):
        return exact(value) if inspect.isfunction(value) and not is_constant else plain(value)
    strings = strings_in(value)
    if is_constant and not strings and type(value).__module__.startswith("triton."):
        return plain(value)
    if is_constant or _prints_in_full(value, depth=4):
        text = str(plain(value))
        return Concealed(text_digest_of(text), in_clear=text, strings=strings)
    whole = fingerprint(value, by_bytecode=True) if isinstance(value, list | dict | set) else exact(value)
    return Concealed(f"{type(value).__name__}#{stable_digest(whole)}", strings=strings)


def _prints_in_full(value: Any, depth: int) -> bool:
    if type(value) in (list, tuple, dict):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return depth > 0 and all(_prints_in_full(item, depth - 1) for item in items)
    return type(value) in (bool, int, float, str, bytes, type(None)) or isinstance(value, PurePath)


def conditions_of(call: BoundKernel, constants: Mapping[str, Any]) -> dict[str, str]:
    """What a time depends on besides its key. A stored result is used again only under the same conditions.

    `constants` are the arguments whose values are part of the key.
    """
    inexact = inexact_values(constants)
    found = {
        "variables": binary_variables(),
        "definitions": call.source.definitions,
        "heuristics": fingerprint(tuple(call.heuristics)) if call.heuristics else "",
        "constants": digest(inexact) if inexact else "",
    }
    return {name: value for name, value in found.items() if value}


def heuristic_values(call: BoundKernel, tuned: Mapping[str, Any]) -> str | None:
    """A digest of what the heuristics give for a config, or None if they need more than the tensors' shapes."""

    def without_memory(leaf: Any, name: str) -> Any:
        if not is_tensor(leaf):
            return leaf
        view = unwrap(leaf)
        return torch.empty_strided(view.shape, view.stride(), dtype=view.dtype, device="meta")

    arguments = {name: map_leaves(value, without_memory, name) for name, value in call.given.items()} | dict(tuned)
    try:
        for name, heuristic in call.heuristics:
            arguments[name] = heuristic(dict(arguments))
    except Exception:
        return None
    return outline_digest({name: arguments[name] for name, _ in call.heuristics})


def outline_digest(arguments: Mapping[str, Any]) -> str:
    """A digest of the arguments, in which a tensor counts by its dtype, shape and strides."""
    found = {}

    def note(leaf: Any, name: str) -> None:
        found[name] = (
            [dtype_name(leaf), *unwrap(leaf).shape, *unwrap(leaf).stride()] if is_tensor(leaf) else exact(leaf)
        )

    for name, value in arguments.items():
        map_leaves(value, note, name)
    return digest(found)


def binary_variables() -> str:
    """The settings of this process that change what is compiled, as text."""
    switches = {name: str(value) for name, value in compiler_switches().items() if value}
    values = {name: os.environ.get(name, "").strip() for name in _VARIABLES} | switches
    found = {name: _FLAGS.get(value.lower(), value) for name, value in values.items()}
    # A tool counts by its content, so that winners hold on a machine that has it in another place.
    found |= {name: file_digest(path)[:8] or path for name, path in values.items() if path and name.endswith("_PATH")}
    if hooks := compiler_hooks():
        found["hooks"] = fingerprint(tuple(hooks))
    if folder := override_folder():
        found["overrides"] = digest([file_digest(path) for path in sorted(Path(folder).glob("*/*"))])
    return " ".join(f"{name}={value}" for name, value in found.items() if value)


def file_digest(path: str | Path) -> str:
    with contextlib.suppress(OSError):
        found = Path(path).stat()
        return _content_digest(Path(path), found.st_size, found.st_mtime_ns)
    return ""


@functools.lru_cache(maxsize=256)
def _content_digest(path: Path, size: int, modified: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


class FunctionSource(Walk):
    """The digest of a function with its helpers, constants and kernels, and the places of those kernels.

    A variable or attribute that the code assigns or fills is state, such as a cache, and does not count.
    """

    def __init__(self, function: object) -> None:
        super().__init__(by_bytecode=True)
        self.places: set[Place] = set()
        # All names in the code.
        self.names: set[str] = set()
        # The first walk finds the state, which some other function may read before the one that fills it is met.
        self.outline(function, _DEPTH)
        self._seen.clear()
        self.digest = stable_digest(self.outline(function, _DEPTH))

    @property
    def left_out(self) -> set[str]:
        """The names of the variables and attributes that do not count."""
        return self._assigned

    def _container(self, value: Any, depth: int) -> object:
        self._fills_containers = False
        return super()._container(value, depth)

    def _object(self, value: Any, depth: int) -> object:
        if is_jit(value):
            self.places.add(place_of(value))
            return _source_digest(value)
        # A tuner counts without what it has learned so far.
        if isinstance(value, Autotuner):
            return self.outline((value.fn, tuple(value.keys or ())), depth + 1)
        if isinstance(value, Heuristics):
            return self.outline((value.fn, tuple(value.values.items())), depth + 1)
        if is_tuned_function(value):
            return self.outline(value.__wrapped__, depth + 1)
        if isinstance(value, torch.library.CustomOpDef):
            return self.outline(custom_op_functions(value)[0], depth + 1)
        if isinstance(value, torch.nn.Module):
            settings = {name: item for name, item in vars(value).items() if not name.startswith("_")}
            return [self.outline(type(value), depth), self._named(settings | children_of(vars(value)), depth)]
        if isinstance(value, NAMESPACES):
            return self._named(vars(value), depth)
        return super()._object(value, depth)

    def _function(self, function: types.FunctionType, source: str | None, depth: int) -> object:
        self.names.update(function.__code__.co_names)
        definition = _definition_of(function)
        if definition is None:
            return super()._function(function, source, depth)
        self._assigned |= definition.filled
        imported = [_imported_digest(name, function) for name in definition.imports if is_users_function(function)]
        return [super()._function(function, definition.digest, depth), imported]

    def _variables(self, function: types.FunctionType) -> dict[str, object]:
        """Of an installed package only code counts, since its data is mostly state."""
        found = named_by(function, _is_code)
        is_users = is_users_function(function)
        return {
            name: each
            for name, each in found.items()
            if (is_users or _is_code(each)) and name.rpartition(".")[2] not in self._assigned
        }


def settings_of(source: FunctionSource) -> dict[str, str]:
    """The settings of torch that a winner depends on. Other ones count only for the times of a study."""
    found = {"deterministic": "on"} if torch.are_deterministic_algorithms_enabled() else {}
    if source.names & _TF32_SETTINGS:
        found["tf32"] = "on" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "off"
    return found


def state_in(reach: Reach) -> set[str]:
    """The names of the variables and attributes that the user's part of the code assigns or fills."""
    users = (each for each in filter(is_users_function, reach.functions) if each.__name__ not in CONSTRUCTORS)
    return {name for each in users for name in (*assigned_by(each, "GLOBAL", "DEREF", "ATTR"), *filled_by(each))}


def call_traits(roots: Sequence[object], source: FunctionSource) -> dict[str, str]:
    """What a winner depends on, though its key does not.

    A source's digest leaves out an attribute that any method assigns, even a setter that the function never calls.
    """
    traits = {name: value for name, value in settings_of(source).items() if name == "tf32"}
    reach = Reach(*roots, enters_packages=False)
    names = source.left_out - state_in(reach)
    values = [(each.name, FunctionSource(value).digest) for each, value in reach.variables if each.name in names]
    return traits | ({"attributes": stable_digest(sorted(values))} if values else {})


def filled_by(function: types.FunctionType) -> set[str]:
    """The variables and attributes whose containers it changes."""
    definition = _definition_of(function)
    return definition.filled if definition else set()


def _is_code(value: object) -> bool:
    return inspect.isfunction(value) or isinstance(value, Autotuner | Heuristics) or is_jit(value)


class _Definition(NamedTuple):
    """What a function's `def` says."""

    # Without decorators: `@autotune` has the space, which may change without making stored times useless.
    digest: str
    # The variables and attributes whose containers it changes.
    filled: set[str]
    # What its body imports, as dotted names that may be modules.
    imports: list[str]


def _definition_of(function: types.FunctionType) -> _Definition | None:
    """The function's `def`, or None for a lambda, a library's function and one without source."""
    is_library = function.__globals__.get("__name__", "").partition(".")[0] in LIBRARIES
    if is_library or function.__code__.co_name == "<lambda>":
        return None
    try:
        return _read_definition(inspect.getsource(function.__code__))
    except (OSError, TypeError, SyntaxError, tokenize.TokenError):
        return None


@functools.lru_cache(maxsize=1024)
def _read_definition(source: str) -> _Definition:
    definition = next((node for node in parse(source) if isinstance(node, ast.FunctionDef)), None)
    if definition is None:
        raise SyntaxError(source)
    definition.decorator_list = []
    changed = []
    imports = []
    for node in ast.walk(definition):
        if (isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load)) or (
            isinstance(node, ast.Attribute) and node.attr in MUTATING_METHODS
        ):
            changed.append(node.value)
        elif isinstance(node, ast.Import):
            imports += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (node.module or "")
            prefix = f"{package}." if node.module else package
            imports += [package, *(prefix + alias.name for alias in node.names)]
    # In `self.cache[a][b] = c`, it is `cache` that is filled.
    filled = {re.sub(r"\[.*", "", ast.unparse(node)).rpartition(".")[2] for node in changed}
    return _Definition(tree_digest(definition), filled, imports)


def _imported_digest(name: str, function: types.FunctionType) -> str:
    """A module of the user's that is imported in a function's body counts by its whole file."""
    with contextlib.suppress(ImportError):
        file = _file_of(importlib.util.resolve_name(name, function.__globals__.get("__package__")))
        if is_users_file(file) and name.partition(".")[0] not in LIBRARIES:
            return _module_digest(str(file))
    return ""


def _module_digest(file: str) -> str:
    return _syntax_digest(file, file_digest(file))


@functools.lru_cache(maxsize=256)
def _syntax_digest(file: str, content_digest: str) -> str:
    """A file that is no Python source, such as an extension, counts by its content."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return tree_digest(ast.parse(Path(file).read_bytes()))
    return content_digest[:16]


def place_of(kernel: Any) -> Place:
    return str(kernel.fn.__module__), str(kernel.fn.__qualname__)


def _source_digest(kernel: Any) -> str:
    source = Source.of(kernel)
    return stable_digest(source.digest, source.definitions)


def kernel_traits(places: set[Place]) -> dict[str, str]:
    """For each kernel, digests of its source and of its file, as far as this process can find them."""
    return {f"{_PREFIX}{module}:{name}": "/".join(_digests(module, name)) for module, name in sorted(places)}


def are_kernels_unchanged(traits: Mapping[str, str]) -> bool:
    """The file counts only if the kernel itself cannot be found, as before its module has been imported."""
    for trait, before in traits.items():
        if trait.startswith(_PREFIX):
            module, _, name = trait.removeprefix(_PREFIX).partition(":")
            pairs = zip(str(before).split("/"), _digests(module, name), strict=False)
            if next((old != new for old, new in pairs if old and new), False):
                return False
    return True


def kernel_at(module: str, name: str) -> Any:
    """The jit function with this qualified name, or None if this process has none there."""
    loaded = sys.modules.get(module)
    kernel = innermost(functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), loaded))
    return kernel if is_jit(kernel) else None


def _digests(module: str, name: str) -> tuple[str, str]:
    kernel = kernel_at(module, name)
    return "" if kernel is None else _source_digest(kernel), _module_digest(_file_of(module) or "")


def _file_of(module: str) -> str | None:
    """Nothing is imported, because the name may come from a stored file."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__file__", None)
    path = None
    spec = None
    for part in module.split("."):
        spec = importlib.machinery.PathFinder.find_spec(part, path)
        path = list((spec and spec.submodule_search_locations) or ())
    return spec.origin if spec else None
