"""Installing smarttune in a process once that imports Triton, as SMARTTUNE_INSTALL asks.

Python runs this as it starts, so it lies outside the package and imports nothing that takes time. It may also be run
by a Python that is too old for smarttune.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# These import Triton half-way through themselves, when it would be too late to wait for their modules.
_COMPILERS = ("helion", "torch._inductor")


class _Finder:
    """An import hook that finds nothing itself."""

    _is_looking = False

    def find_spec(self, name: str, *_: object, **__: object) -> Any:
        if self._is_looking or name not in ("triton", *_COMPILERS):
            return None
        from importlib.util import find_spec

        if name in _COMPILERS:
            self._install()
            return find_spec(name)
        # torch looks for Triton, and may never import it.
        self._is_looking = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_looking = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_install(module: object) -> None:
                execute(module)
                self._install()

            spec.loader.exec_module = execute_then_install
        return spec

    def _install(self) -> None:
        if self not in sys.meta_path:
            return
        sys.meta_path.remove(self)
        try:
            from smarttune.api.running import install_from_environment
        except ImportError as error:
            print(f"smarttune does not reach a process of {sys.executable}: {error}", file=sys.stderr)
        else:
            install_from_environment()


sys.meta_path.insert(0, _Finder())
