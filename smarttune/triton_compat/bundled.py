"""Binaries outside Triton's cache: reading them from it, deriving others from their IR, and loading them again."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import triton
from triton import JITFunction
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget, Language
from triton.compiler import ASTSource, CompiledKernel
from triton.compiler import compiler as compiler_module

from smarttune.triton_compat.compiler import Specialisation, cached_files, compiler_variables, source_of
from smarttune.triton_compat.patches import in_this_thread, patch, patching

# What a launch needs of a binary's files.
_NEEDED = (".json", ".cubin", ".hsaco")
_DIVISIBLE = " {tt.divisibility = 16 : i32}"


def read_binary(files: Mapping[str, str]) -> dict[str, bytes]:
    """By name, the contents of those of a binary's files that a launch needs."""
    contents = {name: Path(path).read_bytes() for name, path in files.items() if name.endswith(_NEEDED)}
    # Only the compiler reads the libraries' paths, and they are this machine's.
    metadata = json.dumps(metadata_of(contents) | {"extern_libs": []}).encode()
    return {name: metadata if name.endswith(".json") else content for name, content in contents.items()}


def metadata_of(contents: Mapping[str, bytes]) -> dict[str, Any]:
    found: dict[str, Any] = json.loads(next(content for name, content in contents.items() if name.endswith(".json")))
    return found


class _MemoryFile:
    """As much of a path as Triton needs to read a binary."""

    def __init__(self, name: str, content: bytes) -> None:
        self.suffix = PurePath(name).suffix
        self.read_bytes = lambda: content
        self.read_text = content.decode


def load_binary(
    function: JITFunction, spec: Specialisation, name: str, contents: Mapping[str, bytes], varying: Mapping[str, str]
) -> CompiledKernel:
    """A compiled kernel that reads no file. It takes the `varying` sizes as arguments of these types."""
    places = {(function.arg_names.index(each),) for each in varying}
    constants = {path: value for path, value in spec.constexprs.items() if path not in places}
    source = source_of(function, Specialisation(spec.signature | dict(varying), constants, spec.attrs, spec.options))
    with patching() as undo:
        opener = in_this_thread(lambda file: _MemoryFile(file, contents[file]), Path)
        patch(undo, compiler_module, "Path", opener)
        return CompiledKernel(source, {file: file for file in contents}, name)


class _EditedSource(ASTSource):  # type: ignore[misc]
    """A kernel as the IR that Triton's front end has made of it, which can be compiled without the kernel's module."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.ext = "ttir"
        self.language = Language.TRITON
        self._text = text

    def hash(self) -> str:
        return hashlib.sha256(self._text.encode()).hexdigest()

    def make_ir(self, *args: Any) -> Any:
        with tempfile.NamedTemporaryFile("w", suffix=".ttir", encoding="utf-8") as file:
            file.write(self._text)
            file.flush()
            module = ir.parse_mlir_module(file.name, args[-1])
        module.context = args[-1]
        return module


def respecialise(kernel: str, binary: str, sizes: Mapping[str, list[Any]]) -> tuple[str, dict[str, bytes]]:
    """Compile a cached binary again with these sizes specialised otherwise. Gives the new one's name and files.

    It is for a worker, whose environment it changes. The sizes must be arguments of the cached binary, and stay so.
    """
    files = cached_files(kernel, binary)
    if files is None or not any(name.endswith(".ttir") for name in files):
        raise ValueError("Triton's cache has no TTIR of it")
    text = Path(next(path for name, path in files.items() if name.endswith(".source"))).read_text(encoding="utf-8")
    for name, argument in sizes.items():
        text = _with_size(text, name, argument)
    metadata = metadata_of({name: Path(path).read_bytes() for name, path in files.items()})
    for name in compiler_variables():
        del os.environ[name]
    # The metadata has the options, and the variables under which the binary was compiled.
    os.environ.update({name: value for name, value in metadata.items() if name.isupper()})
    options = {name: _with_tuples(value) for name, value in metadata.items()}
    target = GPUTarget(**metadata["target"])
    compiled = triton.compiler.compile(_EditedSource(kernel, text), target=target, options=options)
    return compiled.hash, read_binary(compiled.metadata_group)


def _with_size(text: str, name: str, argument: list[Any]) -> str:
    """The IR with a size that is 1, a multiple of 16, or anything. Its helpers have no attributes, and are inlined."""
    header = re.search(r"^ *tt\.func public .*\{\n", text, re.MULTILINE)
    parameter = header and re.search(
        rf'(%[\w$.-]+): (i\d+)(?:{re.escape(_DIVISIBLE)})?( loc\("{re.escape(name)}"\()', header[0]
    )
    if not (header and parameter):
        raise ValueError(f"its IR does not name {name}")
    value, kind, location = parameter.groups()
    if argument[0] == "constexpr":
        edited = header[0].replace(parameter[0], f"{value}.unused: {kind}{location}")
        edited += f"{value} = arith.constant 1 : {kind} loc(unknown)\n"
    else:
        edited = header[0].replace(parameter[0], f"{value}: {kind}{_DIVISIBLE if argument[1] else ''}{location}")
    return text[: header.start()] + edited + text[header.end() :]


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
