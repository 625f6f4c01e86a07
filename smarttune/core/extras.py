"""Importing what only an extra installs."""

import importlib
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
