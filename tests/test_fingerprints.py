"""Different values have different fingerprints, whatever their size, depth and type."""

import argparse
import array
import collections
import dataclasses
import datetime
import functools
import re
import types

import numpy as np
import pytest

from smarttune.calls.identity import FunctionSource, describe_arguments
from smarttune.core.fingerprints import Walk, fingerprint, name_with_data


@dataclasses.dataclass
class Node:
    item: object = dataclasses.field(repr=False)


class Label(str):
    pass


class Base:
    __slots__ = ("item",)


class Derived(Base):
    __slots__ = ()

    def __init__(self, item):
        self.item = item


def nested(wrap, depth, item):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), item)


def with_one_item(item, dtype):
    values = np.zeros(5000, dtype)
    values[2500] = item
    return values


def circular(item):
    values = [item]
    values += [values] * 1000
    return values


# Each makes a value that holds a small number somewhere.
MAKERS = {
    "long list": lambda n: [0] * 300 + [n] + [0] * 300,
    "long dict": lambda n: dict.fromkeys(range(300), 0) | {150: n},
    "long set": lambda n: {*map(str, range(300)), n},
    "length": lambda n: [0] * (300 + n),
    "deep list": lambda n: nested(lambda inner: [inner], 3000, n),
    "deep dict": lambda n: nested(lambda inner: {"next": inner}, 40, n),
    "chain of objects": lambda n: nested(Node, 1500, n),
    "shared parts": lambda n: nested(lambda inner: [inner] * 50, 60, n),
    "circular": circular,
    "long array": lambda n: with_one_item(n, np.int32),
    "array of objects": lambda n: with_one_item(Node(n), object),
    "close floats": lambda n: np.array([1 + n * 1e-12]),
    "long string": lambda n: "a" * 5000 + str(n),
    "bytearray": lambda n: bytearray([0, n]),
    "memoryview": lambda n: memoryview(bytes([n])),
    "array.array": lambda n: array.array("i", [n]),
    "deque": lambda n: collections.deque([n]),
    "mapping proxy": lambda n: types.MappingProxyType({"a": n}),
    "namespace": lambda n: argparse.Namespace(a=n),
    "dataclass": Node,
    "subclass of str": Label,
    "inherited slot": Derived,
    "complex": lambda n: [complex(1, n)],
    "slice": slice,
    "pattern": lambda n: re.compile("a" * 300 + str(n)),
    "date": lambda n: datetime.date(2020, 1, n),
    "type of number": lambda n: [(1, True, 1.0)[n - 1]] * 300,
}


def as_argument(value):
    return describe_arguments({"value": [value]}, (), lambda value: False)[0]["value"]


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("digest_of", [fingerprint, lambda value: FunctionSource(value).digest, as_argument])
def test_equal_values_agree_and_different_ones_do_not(name, digest_of, monkeypatch):
    monkeypatch.setattr("smarttune.core.fingerprints._MAX_SPELLED_OUT", 2000)
    first, *others = (digest_of(MAKERS[name](n)) for n in (1, 1, 2, 3))
    assert first == others[0]
    assert len(set(others)) == 3


def test_each_object_is_visited_once(monkeypatch):
    visits, outline = [], Walk.outline
    monkeypatch.setattr(Walk, "outline", lambda *args: visits.append(None) or outline(*args))
    row = [Node(n) for n in range(1000)]
    Walk(by_bytecode=True).digest_of([row] * 1000)
    assert len(visits) < 6000


@pytest.mark.parametrize("body", ["LOG.append(config)", "LOG[0] = config", "found = []; found.append(config)"])
def test_a_table_counts_beside_a_container_that_the_code_fills(body):
    def made(table, log):
        scope = {"TABLE": table, "LOG": log, "__name__": "kernels"}
        exec(f"def rule(config):\n    {body.replace('; ', chr(10) + '    ')}\n    return config in TABLE", scope)
        return fingerprint(scope["rule"])

    assert made([1], [0]) == made([1], [5, 6]) != made([2], [0])


@pytest.mark.parametrize("make", [lambda n: {n}, lambda n: [[[n]]], Node, bytes, lambda n: np.arange(n)])
def test_a_compilers_name_follows_the_data_that_it_uses(make):
    def names(flags):
        functions = (lambda config: flags), functools.partial(print, flags)
        return list(map(name_with_data, functions))

    assert names(make(1)) == names(make(1))
    assert not set(names(make(1))) & set(names(make(2)))
