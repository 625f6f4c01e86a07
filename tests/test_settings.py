import pytest

import smarttune
from smarttune.core.settings import resolve_settings


@pytest.mark.parametrize(
    ("variable", "options", "overlap"),
    [
        ("", {}, True),
        ("0", {}, False),
        (" False ", {}, False),
        ("0", {"overlap": True}, True),
        ("", {"timer": "wall"}, False),
        ("1", {"timer": "wall"}, True),
        ("", {"timer": "wall", "overlap": True}, True),
    ],
)
def test_overlap(monkeypatch, variable, options, overlap):
    monkeypatch.setenv("SMARTTUNE_OVERLAP_COMPILATION", variable)
    assert resolve_settings(**options).overlap is overlap


def test_an_argument_overrules_the_environment(monkeypatch):
    monkeypatch.setenv("SMARTTUNE_WORKERS", "7")
    assert (resolve_settings().workers, resolve_settings(workers=3).workers) == (7, 3)


@pytest.mark.parametrize(
    ("name", "text"), [("WORKERS", "0"), ("WORKERS", "-1"), ("WORKERS", "many"), ("OVERLAP_COMPILATION", "2")]
)
def test_a_bad_variable_is_named(monkeypatch, name, text):
    monkeypatch.setenv(f"SMARTTUNE_{name}", text)
    with pytest.raises(smarttune.TuningError, match=f"SMARTTUNE_{name} must be"):
        resolve_settings()
