"""The comparison of a stored `search` with a call's, for callers that do not pass theirs to the store."""

import importlib


def stands_for(stored: str, present: str, kernel: str = "") -> bool:
    if stored == present or "#" not in stored:
        return stored == present
    return stored in importlib.import_module("smarttune.store.legacy").Aliases(kernel).spellings(present)
