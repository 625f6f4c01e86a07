"""Stores that are filled without a search."""

import json
import time

from smarttune.core.config import digest
from smarttune.core.keys import StoreKey
from smarttune.store.store import Store, note_use
from smarttune.store.winner import Winner

FIELDS = {
    "kernel": "matmul",
    "source": "a" * 16,
    "device": "NVIDIA H100",
    "compiler": "triton 3.6.0",
    "timer": "device",
}


def defined(where):
    """A function that claims to be defined at `module:qualified name`."""

    def function():
        pass

    function.__module__, function.__qualname__ = where.split(":")
    return function


def key_of(winner):
    return StoreKey(*(getattr(winner, name) for name in FIELDS), winner.key, conditions=winner.conditions or {})


def publish(key, config, *, at=None, days_ago=0, **fields):
    """Store a winner with a study and a past search. `config` may be just a block size."""
    config = config if isinstance(config, dict) else {"BLOCK": config}
    usual = {"space": "list", "search": "bayesian", "conditions": {}, "study": digest(key, repr(fields))}
    timings = {json.dumps(config, sort_keys=True): 1.0}
    found = {"config": config, "ms": 1.0, "timings": timings, "published": time.time() - days_ago * 86400}
    winner = Winner(**FIELDS | usual | found | fields, key=key)
    Store().winners_of(key_of(winner)).publish(winner, replace=False)
    for suffix in (".journal", ".jsonl"):
        (folder_of(winner) / f"{winner.study}{suffix}").write_text("{}\n")
    if at is not None:
        note_use(Store(), key_of(winner), winner, defined(at), is_new=True)
    return winner


def use(winner, at):
    note_use(Store(), key_of(winner), winner, defined(at), is_new=False)


def folder_of(winner):
    return Store().folder_of(key_of(winner))
