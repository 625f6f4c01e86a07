"""Which edits change the source digest of a function."""

import importlib
import sys

import pytest

from smarttune.calls.function_arguments import BoundFunction

SOURCE = """
import argparse, functools, torch

SETTINGS, CACHE, OPTIONS = {"scale": 1}, {}, argparse.Namespace(width=1)
HELPERS = {"first": lambda x: x + 1}

class Inner(torch.nn.Module):
    def forward(self, x):
        return x - 1

LAYERS = torch.nn.Sequential(Inner())

@torch.library.custom_op("edited::operator", mutates_args=())
def operator(x: torch.Tensor) -> torch.Tensor:
    return x * 1

def read():
    return len(CACHE)

def write(x):
    CACHE[len(x)] = 1

class Model:
    def helper(self, x):
        return x / 1

    def run(self, x, *, BLOCK):
        from edited_helper import imported

        x[0] = read()  # A comment.
        for _ in range(2):
            write(x)
        x = torch.add(x, OPTIONS.width)
        return imported(operator(LAYERS(HELPERS["first"](self.helper(x) * SETTINGS["scale"]))))
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def loaded(source, helper="imported = abs"):
        (tmp_path / "edited.py").write_text(source)
        (tmp_path / "edited_helper.py").write_text(helper)
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        importlib.invalidate_caches()
        return importlib.import_module("edited")

    yield loaded
    sys.modules.pop("edited", None)


def digest(module):
    return BoundFunction(module.Model.run, (module.Model(), [1]), {}).source.digest


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"scale": 1', '"scale": 20'),
        ("width=1", "width=20"),
        ("x + 1", "x + 20"),
        ("x - 1", "x - 20"),
        ("x * 1", "x * 20"),
        ("x / 1", "x / 20"),
        ("        x = torch.add", "            x = torch.add"),
    ],
)
def test_an_edit_to_anything_that_it_runs_counts(load, old, new):
    assert digest(load(SOURCE)) != digest(load(SOURCE.replace(old, new)))


def test_so_does_an_edit_to_a_module_that_its_body_imports(load):
    assert digest(load(SOURCE)) != digest(load(SOURCE, "imported = round"))


def test_comments_line_numbers_and_what_it_has_cached_do_not(load):
    before, module = digest(load(SOURCE)), load("\n" + SOURCE.replace("A comment", "Another one"))
    module.write([1, 2])
    assert digest(module) == before


def test_lambdas_on_one_line_differ():
    first, second = lambda x, A: x + 1, lambda x, A: x - 1
    assert BoundFunction(first, (1,), {}).source.digest != BoundFunction(second, (1,), {}).source.digest
