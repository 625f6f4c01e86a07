"""The former names of digests of code.

Earlier releases took digests of code as it was written, with its comments and formatting. Such a digest is an alias of
the present one. Whatever takes a digest of code works out both and notes the pair here, and `digest` does the same for
everything that is derived from one. The store then finds old results under the aliases, and renames what it reads.

A pair is true whichever store it is used with, so the whole process shares them.

An alias may be that of several digests: earlier releases gave all lambdas in one line the text of that line. Such an
alias is never renamed, and only `stands_for` sees through it.
"""

import itertools
import re
from collections.abc import Mapping
from typing import Any

# A whole digest, or its first half.
_DIGEST = re.compile(r"\b[0-9a-f]{8}(?:[0-9a-f]{8})?\b")
# A text with several digests, each with several aliases, has many former forms. So many are tried.
MAX_FORMS = 32

# By alias, its present digests.
_present: dict[str, tuple[str, ...]] = {}
# By present digest: its alias for the code as this process has it, and those that have come from a store.
_as_written: dict[str, str] = {}
_stored: dict[str, tuple[str, ...]] = {}
# The present digests of values that hold code, such as a jit function in a config.
_of_values: set[str] = set()


def note_alias(present: str, alias: str, *, is_as_written: bool = True) -> str:
    """Gives `present`. An alias that is not `is_as_written` has come from a store, or is derived from one that has."""
    for new, old in ((present, alias), (present[:8], alias[:8])) if present != alias else ():
        if new not in _present.get(old, ()):
            _present[old] = (*_present.get(old, ()), new)
        if is_as_written:
            _as_written[new] = old
        elif old not in _stored.get(new, ()):
            _stored[new] = (old, *_stored.get(new, ()))
    return present


def note_value(form: str) -> str:
    """Gives `form`, which stands for a value. Results hold its digests only inside others, where none can be seen."""
    _of_values.update(each for each in digests_in(form) if each in _as_written)
    return form


def digests_of_values() -> set[str]:
    return _of_values.copy()


def digests_in(text: str) -> set[str]:
    return set(_DIGEST.findall(text))


def alias_as_written(present: str) -> str | None:
    return _as_written.get(present)


def present_digests_of(alias: str) -> tuple[str, ...]:
    """Empty if it is not known to be an alias."""
    return _present.get(alias, ())


def renamed(text: str) -> str:
    """The text, with the present digest in place of each alias that has just one."""
    return _DIGEST.sub(lambda match: found[0] if len(found := _present.get(match[0], ())) == 1 else match[0], text)


def stands_for(stored: str, present: str) -> bool:
    """Whether a stored text is the present one, but for aliases in place of any of its digests."""
    if stored == present:
        return True
    pairs = zip(_DIGEST.findall(stored), _DIGEST.findall(present), strict=True)
    is_alike = _DIGEST.split(stored) == _DIGEST.split(present)
    return is_alike and all(old == new or new in _present.get(old, ()) for old, new in pairs)


def renamed_values(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: renamed(value) if isinstance(value, str) else value for name, value in values.items()}


def former_forms(text: str) -> list[str]:
    """The text as earlier releases may have had it, first for the code as it is now written. Empty if no different."""
    found = sorted(each for each in digests_in(text) if each in _as_written or each in _stored)
    if not found:
        return []
    stored = itertools.product(*(_stored.get(each) or [_as_written[each]] for each in found))
    choices = [tuple(_as_written.get(each) or _stored[each][0] for each in found), *itertools.islice(stored, MAX_FORMS)]
    return [_replaced(text, dict(zip(found, choice, strict=True))) for choice in dict.fromkeys(choices)]


def _replaced(text: str, replacements: Mapping[str, str]) -> str:
    return _DIGEST.sub(lambda match: replacements.get(match[0], match[0]), text)
