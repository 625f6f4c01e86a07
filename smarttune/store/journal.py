"""Looking things up in a stored journal without Optuna, which would replay every line of thousands of files."""

import functools
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from smarttune.core.trial import Trial
from smarttune.store.format import from_record
from smarttune.store.index import read_file
from smarttune.store.legacy import Aliases
from smarttune.store.winner import stored_config_key

# JSON escapes the quotes inside strings, so no user's text can look like these. A line that was cut off has no end.
_RECORD = re.compile(r'"user_attrs":(\{"config":(\{.*?\}),"status":.*)\n')
_DECODER = json.JSONDecoder()


class Journal:
    """One of the store's own journals, which has one study. Only what is asked for is parsed.

    If the file is damaged, anything may raise one of `UNREADABLE`.
    """

    def __init__(self, path: Path, aliases: Aliases) -> None:
        text = aliases.renamed(read_file(path).decode())
        self._text = text[: text.rfind("\n") + 1]
        # By config key, where its latest record starts.
        self._starts = {_key_of(found[2]): found.start(1) for found in _RECORD.finditer(self._text)}

    @property
    def identity(self) -> Mapping[str, Any]:
        return dict(self._latest('"user_attr":{"smarttune":') or {})

    @property
    def finals(self) -> dict[str, float]:
        """By config key, the finalists' times. The winner comes first. Empty if no search has come to its end."""
        finals = self._latest('"user_attr":{"finals":') or ()
        return {stored_config_key(**each["config"]): float(each["ms"]) for each in finals if each["ms"]}

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        """The least and the greatest value of each numeric parameter, in all spaces that the study has searched."""
        distributions = dict(self._latest('"distributions":') or {})
        return {name: bounds for name, text in distributions.items() if (bounds := _bounds(text))}

    @property
    def keys(self) -> list[str]:
        return list(self._starts)

    def trial(self, key: str) -> Trial | None:
        """The latest trial of the config with this key."""
        start = self._starts.get(key)
        return None if start is None else from_record(_DECODER.raw_decode(self._text, start)[0])

    def _latest(self, prefix: str) -> Any:
        start = self._text.rfind(prefix)
        return None if start < 0 else _DECODER.raw_decode(self._text, start + len(prefix))[0]


@functools.lru_cache(maxsize=1 << 14)
def _key_of(config: str) -> str:
    return stored_config_key(**json.loads(config))


@functools.lru_cache(maxsize=1024)
def _bounds(distribution: str) -> tuple[float, float] | None:
    attributes = json.loads(distribution)["attributes"]
    return (attributes["low"], attributes["high"]) if "low" in attributes else None
