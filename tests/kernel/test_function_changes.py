"""A tuned function's keys are looked up again when something that it reads has changed."""

import types

import numpy as np
import pytest
import torch

import smarttune
from smarttune import TuningWarning
from smarttune.dispatch.functions import MANY_VERSIONS, Versions

pytestmark = pytest.mark.usefixtures("one_finalist")
WIDTH = 1


class Options:
    width = 1

    def __init__(self):
        self.height, self.unread = 1, 0

    def set_height(self, height):
        self.height = height


def version_after_call(versions, function):
    with versions.around_call() as number:
        function()
    return number


@pytest.fixture
def program(monkeypatch):
    """A function with a variable of each kind, and those variables."""
    options, table, nested, array = Options(), {"read": 1, "unread": 0}, [[1]], np.ones(2)
    scale, calls, log, weights = 1, 0, [], torch.ones(1)

    def helper():
        return WIDTH

    def note(into):
        into.append(0)

    def function():
        nonlocal calls
        calls += 1
        note(log)
        return helper() + scale + options.width + options.height + table["read"] + nested[0][0] + array[0] + weights

    def assign(name, value):
        function.__closure__[function.__code__.co_freevars.index(name)].cell_contents = value

    yield types.SimpleNamespace(**locals())
    torch.use_deterministic_algorithms(False)


CHANGES = {
    "a helper's global": lambda program: program.monkeypatch.setitem(globals(), "WIDTH", 2),
    "a closure variable": lambda program: program.assign("scale", 2),
    "a helper": lambda program: program.assign("helper", lambda: 2),
    "a helper's code": lambda program: setattr(program.helper, "__code__", (lambda: 2).__code__),
    "a class's attribute": lambda program: program.monkeypatch.setattr(Options, "width", 2),
    "an attribute that hides the class's": lambda program: setattr(program.options, "width", 2),
    "an attribute with a setter": lambda program: program.options.set_height(2),
    "a dict's item": lambda program: program.table.update(read=2),
    "a list in a list": lambda program: program.nested[0].insert(0, 2),
    "an array's element": lambda program: program.array.fill(2),
    "deterministic mode": lambda program: torch._C._set_deterministic_algorithms(True),
}
NO_CHANGES = {
    "its own counter and log": lambda program: None,
    "an attribute that it does not read": lambda program: setattr(program.options, "unread", 1),
    "an item that it does not read": lambda program: program.table.update(unread=1),
    "another tensor": lambda program: program.assign("weights", torch.zeros(1)),
}


@pytest.mark.parametrize("name", [*CHANGES, *NO_CHANGES])
def test_what_begins_a_new_version(program, name):
    versions = Versions(program.function, "function")
    assert [version_after_call(versions, program.function) for _ in range(2)] == [0, 0]
    (CHANGES | NO_CHANGES)[name](program)
    assert versions.is_settled() == (name in NO_CHANGES)
    assert [version_after_call(versions, program.function) for _ in range(2)] == [int(name in CHANGES)] * 2


def test_a_variable_that_keeps_changing_is_named(program):
    versions = Versions(program.function, "function")
    with pytest.warns(TuningWarning, match=f"{MANY_VERSIONS} values of scale"):
        for scale in range(MANY_VERSIONS + 1):
            program.assign("scale", scale)
            version_after_call(versions, program.function)


@pytest.mark.parametrize("has_setter", [False, True])
def test_each_value_keeps_its_own_winner(has_setter, searches):
    options = Options()

    @smarttune.autotune(space={"COVERS": [1, 2]}, key=["x"])
    def covered(x, *, COVERS):
        if (options.height if has_setter else options.width) != COVERS:
            raise ValueError("this config does not cover the row")
        return x * COVERS

    for size in (1, 2, 1, 2):
        setattr(options, "height" if has_setter else "width", size)
        assert covered(torch.ones(1)).item() == size
    assert len(searches) == 2
