"""Importing what an installation may lack."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from smarttune.core.errors import TuningError


class MissingExtraError(TuningError, ImportError):
    pass


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise MissingExtraError(
            f"this needs {package}: pip install 'smarttune[{extra}]', or in a clone pip install '.[{extra}]'"
        ) from error


@contextlib.contextmanager
def explaining_missing_triton() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        raise TuningError(
            "Triton is missing: this build of torch has come without it. Run: pip install triton"
        ) from None
