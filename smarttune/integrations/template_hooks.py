"""Inductor's private API around its templates: the kernels that it renders from a text, with their tiles as constants.

A rendered template is another source for each config, and rendering needs the graph. So smarttune takes one rendering,
and turns those constants into parameters. Any process can then compile that kernel for any config.
"""

import ast
import contextlib
import copy
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch._inductor import codecache, config

from smarttune.core.config import Config, stable_digest
from smarttune.integrations.ahead_hooks import MARK, use_inductors_tools
from smarttune.integrations.inductor_hooks import GeneratedKernel
from smarttune.integrations.takeover import hooked

LAUNCH_OPTIONS = ("num_warps", "num_stages")


class Template(GeneratedKernel):
    """A rendered template, of which the values with these names are tuned. The rendered ones are the baseline."""

    def __init__(self, name: str, source: str, tuned: Collection[str]) -> None:
        constants = [each for each in tuned if each not in LAUNCH_OPTIONS]
        tree = _with_parameters(source, name, constants)
        use_inductors_tools()
        autotuner = getattr(codecache.PyCodeCache.load(ast.unparse(tree)), name)
        meta = autotuner.triton_meta
        meta["signature"] |= dict.fromkeys(constants, "constexpr")
        self.signature: Mapping[str, str] = meta["signature"]
        own = copy.copy(autotuner.configs[0])
        launch_options = {each: getattr(own, each) for each in LAUNCH_OPTIONS}
        # All constants of the rendering, and its launch options.
        self.options: Mapping[str, Any] = autotuner.inductor_meta["config_args"] | launch_options
        own.kwargs = {each: self.options[each] for each in constants}
        super().__init__(autotuner, [own], tuned)
        # The arguments of a launch, which the grid follows.
        self.parameters = [param.name for param in self.function.params if not param.is_constexpr]
        fixed = {each: value for each, value in launch_options.items() if each not in tuned}
        self._code = _code_of(tree, name)
        # It has the shapes and strides that are static, and neither the config nor the kernel's name in its graph.
        self.digest = stable_digest(self._code, str(meta["signature"]), str(meta["configs"]), fixed)

    def is_rendered_in(self, source: str) -> bool:
        """Whether the source is the same kernel, with whatever config."""
        return _code_of(_with_parameters(source, self.name, self._own.kwargs), self.name) == self._code

    def launcher(self, values: Config) -> Callable[..., Any]:
        """A function of the arguments, the grid and `stream=`. Raises if the config does not fit the GPU."""
        autotuner = copy.copy(self._autotuner)
        vars(autotuner).update(configs=[self.as_own(values)], compile_results=[], launchers=[])
        autotuner.precompile()
        launch: Callable[..., Any] = autotuner.run
        return launch


def _with_parameters(source: str, kernel: str, names: Collection[str]) -> ast.Module:
    """The module with parameters in place of lines such as `BLOCK_M: tl.constexpr = 64`, which helpers repeat."""

    def defined(line: ast.stmt) -> str:
        return line.target.id if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name) else ""

    tree = ast.parse(source)
    functions = [each for each in tree.body if isinstance(each, ast.FunctionDef)]
    changed = {each.name: each for each in functions if "INDEX_DTYPE" in map(defined, each.body)}
    for function in changed.values():
        function.body = [line for line in function.body if defined(line) not in (*names, MARK)]
        # Inductor describes the kernel's arguments by their places, and a helper's last ones may have defaults.
        place = len(function.args.args) if function.name == kernel else 0
        function.args.args[place:place] = [ast.arg(name, ast.Name("tl.constexpr")) for name in names]
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id in changed:
            call.args[:0] = map(ast.Name, names)
    return tree


def _code_of(tree: ast.Module, kernel: str) -> list[tuple[str, str]]:
    functions = (each for each in tree.body if isinstance(each, ast.FunctionDef))
    return [
        ("" if each.name == kernel else each.name, "\n".join(map(ast.unparse, [each.args, *each.body])))
        for each in functions
    ]


def current_stream(device: torch.device) -> int | None:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None


@contextlib.contextmanager
def in_keys_of_graphs(describe: Callable[[], str | None]) -> Iterator[None]:
    """Meanwhile, the key of a graph with tuned templates has what `describe` gives. With None, no cached graph fits.

    A graph from Inductor's cache is not lowered again, so it would keep what an earlier process has left untuned.
    """

    def init(inductors_init: Callable[..., None], details: Any, *args: Any, **kwargs: Any) -> None:
        inductors_init(details, *args, **kwargs)
        if config.max_autotune or config.max_autotune_gemm:
            details.smarttune = describe() or uuid.uuid4().hex

    with hooked(codecache.FxGraphHashDetails, "__init__", init):
        yield
