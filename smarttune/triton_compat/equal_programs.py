"""Compiling equal programs once.

Many configs give the same TTGIR: `num_stages` does nothing to a kernel without a loop, for one. The stages after TTGIR
are three quarters of a compilation. A note in Triton's cache leads from a TTGIR to a compilation that has been through
them, and the next config copies its files. Each config still gets its own entry in the cache, where its launch looks.
"""

import contextlib
import dataclasses
import hashlib
import json
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.compiler import CompiledKernel
from triton.runtime.cache import CacheManager, get_cache_key, get_cache_manager

Stage = Callable[[Any, dict[str, Any]], Any]
_NOTE = "smarttune-program"


class EqualPrograms:
    """One compilation's look for an equal program, and the note that it leaves for others."""

    def __init__(self, backend: Any, options: Any, stages_digest: str) -> None:
        """Only compilations with the same `stages_digest` copy from each other."""
        self._backend = backend
        self._options = options
        self._stages_digest = stages_digest
        # The stages must get this in place of the options. It shows whether the later ones read `num_stages`.
        self.watched_options = _Watched(options)
        # What the copied stages took when they were compiled.
        self.saved_seconds = 0.0
        self._notes: CacheManager | None = None
        self._later: list[str] = []
        self._copied: dict[str, str | bytes] = {}
        self._metadata: dict[str, Any] = {}
        self._metadata_before = self._metadata
        self._began = 0.0

    @staticmethod
    def are_allowed(options: Any) -> bool:
        """These settings are there to watch or to change a compilation, so all of it has to run."""
        names = "always_compile", "override", "dump_ir", "use_ir_loc", "store_binary_only"
        return not (any(getattr(knobs.compilation, name) for name in names) or getattr(options, "ir_override", None))

    def take_over(self, stages: dict[str, Stage]) -> None:
        """Have the stages after TTGIR copy their results where they can."""
        self._later = list(stages)[list(stages).index("llir") :]

        def copying(name: str, compile_stage: Stage) -> Stage:
            def stage(module: Any, metadata: dict[str, Any]) -> Any:
                if name == "llir":
                    self._look_up(module, metadata)
                return self._copied[name] if self._copied else compile_stage(module, metadata)

            return stage

        stages |= {name: copying(name, stages[name]) for name in self._later}

    def leave_note(self, compiled: CompiledKernel) -> None:
        if self._notes is None or self._copied or "num_stages" in self.watched_options.names_read:
            return
        before = self._metadata_before
        note = {
            "hash": compiled.hash,
            "files": {Path(name).suffix[1:]: name for name in compiled.metadata_group},
            "binary": hashlib.sha256(compiled.kernel).hexdigest(),
            "metadata": {name: value for name, value in self._metadata.items() if before.get(name, ...) != value},
            "seconds": time.perf_counter() - self._began,
        }
        with contextlib.suppress(OSError):
            self._notes.put(json.dumps(note, default=vars), _NOTE, binary=False)

    def _look_up(self, module: ir.module, metadata: dict[str, Any]) -> None:
        # This is Triton's own key, with the TTGIR and its line numbers in place of the source.
        program = types.SimpleNamespace(hash=lambda: f"{module}{self._stages_digest}")
        options = dataclasses.replace(self._options, num_stages=1)
        key = get_cache_key(program, self._backend, options, env_vars=get_cache_invalidating_env_vars())
        self._notes = get_cache_manager(hashlib.sha256(key.encode()).hexdigest())
        self._metadata = metadata
        self._metadata_before = dict(metadata)
        self._began = time.perf_counter()
        self.watched_options.names_read.clear()
        # Part of the cache may have been removed or damaged. The program is then compiled anew.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if path := self._notes.get_file(_NOTE):
                self._copy(json.loads(Path(path).read_text()), metadata)

    def _copy(self, note: dict[str, Any], metadata: dict[str, Any]) -> None:
        group = get_cache_manager(note["hash"]).get_group(note["files"]["json"])
        *texts, binary = (Path(group[note["files"][stage]]).read_bytes() for stage in self._later)
        if hashlib.sha256(binary).hexdigest() == note["binary"]:
            contents: list[str | bytes] = [*map(bytes.decode, texts), binary]
            seconds = float(note["seconds"])
            metadata.update(note["metadata"])
            self._copied = dict(zip(self._later, contents, strict=True))
            self.saved_seconds = seconds


class _Watched:
    def __init__(self, options: Any) -> None:
        self._options = options
        self.names_read = set[str]()

    def __getattr__(self, name: str) -> Any:
        self.names_read.add(name)
        return getattr(self._options, name)
