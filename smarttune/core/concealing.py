"""Keeping the strings among a call's arguments out of the store, since they may be prompts, paths or passwords.

A key has a digest in place of each. The digest carries the string while it is in memory, so that results which earlier
releases stored in clear are still found, and so that error messages can be cleared of it.
"""

import collections
import hashlib
import inspect
import re
import sys
import types
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from smarttune.core.config import Plain
from smarttune.core.host import is_host_trouble
from smarttune.core.trial import Status, Trial

# A subscript that is no number, and all that follows it, as in `batch['key'].weight`.
_SUBSCRIPT = re.compile(r"\[(?!-?\d+\]|str#[0-9a-f]{16}\]$).*", re.DOTALL)
_WORD = re.compile(r"\w+")
# A word of a message quotes a string if the two have so many letters in a row in common.
_QUOTED_LETTERS = 4


class Concealed(str):
    """The digest that stands for a value in a key."""

    # The value as it prints.
    in_clear: str
    # The strings that the value holds.
    strings: tuple[str, ...]

    def __new__(cls, text: str, *, in_clear: str | None = None, strings: Iterable[str] = ()) -> "Concealed":
        made = super().__new__(cls, text)
        made.in_clear = text if in_clear is None else in_clear
        made.strings = tuple(strings)
        return made


def text_digest_of(text: str) -> str:
    return "str#" + hashlib.sha256(text.encode("utf-8", "surrogatepass")).hexdigest()[:16]


def concealed_name(name: str) -> str:
    """The name of a part of an argument, without the keys of dicts that lead to it."""
    subscript = _SUBSCRIPT.search(name)
    if subscript is None:
        return name
    text = f"{name[: subscript.start()]}[{text_digest_of(subscript[0])}]"
    return Concealed(text, in_clear=name, strings=re.findall(r"""\[b?['"](.*?)['"]\]""", name))


def strings_in(value: object) -> set[str]:
    """The strings, bytes and paths in a value, at any depth, with the keys of its dicts."""
    found: set[str] = set()
    seen = dict[int, object]()
    waiting = [value]
    while waiting:
        each = waiting.pop()
        if isinstance(each, bytes | bytearray):
            found |= {each.decode(errors="replace"), repr(bytes(each))[2:-1]}
        elif isinstance(each, str | PurePath):
            found.add(str(each))
        elif not isinstance(each, int | float) and id(each) not in seen:
            seen[id(each)] = each
            waiting += _parts(each)
    return found


def _parts(value: Any) -> Iterable[object]:
    if isinstance(value, dict | types.MappingProxyType | collections.UserDict):
        return [*value.keys(), *value.values()]
    if isinstance(value, tuple | list | set | frozenset | collections.deque | collections.UserList):
        return value
    if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
        return value.ravel().tolist() if value.dtype.kind in "OSU" else ()
    package = str(type(value).__module__).partition(".")[0]
    # Such objects, as a logger or a module, lead to the whole program.
    if isinstance(value, type) or (package in sys.stdlib_module_names and "Namespace" not in type(value).__name__):
        return ()
    return [*getattr(value, "__dict__", {}).values(), *slots_of(value).values()]


def slots_of(value: object) -> dict[str, object]:
    """The values in an object's `__slots__`, those of its base classes included."""
    members = (item for kind in type(value).__mro__ if "__slots__" in vars(kind) for item in vars(kind).items())
    return {name: getattr(value, name, None) for name, member in members if inspect.ismemberdescriptor(member)}


class Redactor:
    """Strikes a key's concealed strings from texts that are to be stored, even if only a part is quoted."""

    def __init__(self, key: Mapping[str, Plain]) -> None:
        self._strings = [text for each in (*key, *key.values()) for text in getattr(each, "strings", ())]
        self._pieces: set[str] | None = None

    def text(self, text: str) -> str:
        if not (self._strings and text):
            return text
        if self._pieces is None:
            self._pieces = _pieces_of("\n".join(self._strings))
        pieces = self._pieces
        return re.sub(r"\S+", lambda match: match[0] if pieces.isdisjoint(_pieces_of(match[0])) else "...", text)

    def trial(self, trial: Trial) -> Trial:
        """A copy of the trial, if it has anything to hide."""
        if not self._strings or trial.error is None:
            return trial
        error = self.text(trial.error)
        if is_host_trouble(trial.error) and not is_host_trouble(error):
            # It would pass for the config's own failure, and never be tried again.
            return replace(trial, status=Status.SKIPPED, error=None)
        return replace(trial, error=error, differing=tuple(map(concealed_name, trial.differing)))


def _pieces_of(text: str) -> set[str]:
    """Its short words, and each run of a few letters in its longer ones."""
    words = set(_WORD.findall(text.casefold()))
    return {word[at : at + _QUOTED_LETTERS] for word in words for at in range(max(len(word) - _QUOTED_LETTERS, 0) + 1)}
