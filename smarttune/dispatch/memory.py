"""The configs that one tuner's keys launch in this process.

Libraries read and fill a tuner's `.cache`, so that keeps Triton's own keys. Calls that share such a key can still
differ in the rest of their `CacheKey`, and each of these variants has its own config here.
"""

from collections.abc import Callable, Collection
from typing import Any

import triton

from smarttune.dispatch.keys import CacheKey, Key
from smarttune.dispatch.pruning import without_list
from smarttune.store.winner import Winner

# A key whose winner was checked on blank inputs has its tensors looked at in so many calls, and then ever more rarely.
WATCHED_CALLS = 64
Cache = dict[Any, triton.Config]


class Memory:
    """The variants behind one tuner's `.cache`. Whoever changes them holds the dispatcher's lock."""

    def __init__(self) -> None:
        # The inner dicts are replaced and never changed, since launches read them without the lock.
        self._variants: dict[Key, dict[Key, triton.Config]] = {}
        # The keys that have been launched, and whose config has been withdrawn since.
        self.withdrawn: set[CacheKey] = set()
        # The keys whose winners were checked on blank inputs, each with its calls since then.
        self.unchecked: dict[CacheKey, tuple[Winner, int]] = {}

    def get(self, cache: Cache, key: CacheKey) -> triton.Config | None:
        """What a user has put into `.cache`, or has taken out, holds for all variants of the key."""
        config = cache.get(key[0])
        variants = self._variants.get(key[0])
        if variants is None or (own := variants.get(key[1])) is config:
            return config
        return own if id(config) in map(id, variants.values()) else config

    def put(self, cache: Cache, key: CacheKey, config: triton.Config, unchecked: Winner | None) -> None:
        """`unchecked` is the config's winner, if that was checked on blank inputs."""
        earlier = self._variants.get(key[0], {}) if key[0] in cache else {}
        self._variants[key[0]] = {**earlier, key[1]: config}
        cache[key[0]] = config
        self.withdrawn.discard(key)
        self.unchecked.pop(key, None)
        if unchecked is not None:
            self.unchecked[key] = unchecked, 0

    def share_among_lists(self, cache: Cache, key: CacheKey, allowed: Collection[triton.Config]) -> None:
        """Give a new pruned list the config of another list of the same key, if pruning has allowed that too."""
        variants = self._variants.get(key[0], {})
        if key[1] in variants or key[0] not in cache:
            return
        for rest, config in variants.items():
            other = key[0], rest
            if without_list(other) == without_list(key) and other not in self.unchecked and config in allowed:
                self._variants[key[0]] = {**variants, key[1]: config}
                return

    def watch(self, cache: Cache, key: CacheKey, can_check_better: Callable[[Winner], bool]) -> None:
        """Count a call of an unchecked key, and withdraw its winner if the call's inputs can show errors."""
        if key in self.unchecked:
            winner, calls = self.unchecked[key]
            self.unchecked[key] = winner, calls + 1
            if (calls < WATCHED_CALLS or calls.bit_count() == 1) and can_check_better(winner):
                self._withdraw(cache, key[0])

    def withdraw_if(self, cache: Cache, is_doubted: Callable[[triton.Config], bool]) -> None:
        """Have the keys that launch such a config looked up again."""
        for place, variants in list(self._variants.items()):
            if any(map(is_doubted, variants.values())):
                self._withdraw(cache, place)

    def _withdraw(self, cache: Cache, place: Key) -> None:
        """Forget the variants of one key of `.cache`. What a user has put there stays."""
        variants = self._variants.pop(place, {})
        if id(cache.get(place)) in map(id, variants.values()):
            del cache[place]
            self.withdrawn.update((place, rest) for rest in variants)
        for rest in variants:
            self.unchecked.pop((place, rest), None)
