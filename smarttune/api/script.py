"""`smarttune run`."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

from smarttune.api.install import install


def run_script(target: str, arguments: Sequence[str], *, is_module: bool) -> None:
    """As `python` would, with smarttune installed, and with a report at the end."""
    installation = install()
    sys.argv = [target, *arguments]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(target).resolve().parent))
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(target, run_name="__main__")
    finally:
        print(installation, file=sys.stderr)
