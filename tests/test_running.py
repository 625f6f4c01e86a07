"""`smarttune run` and SMARTTUNE_INSTALL, in the processes that a program starts."""

import os
import signal
import subprocess
import sys

import pytest

from smarttune.api import running
from smarttune.core.errors import SettingError
from smarttune.report.tally import Event, Tally
from tests.kernel.parts import ROOT

RUN = [sys.executable, "-m", "smarttune", "run"]
SERVER = """
import multiprocessing, os, signal, subprocess, sys


def serve(n):
    from tests.kernel.parts import blocks, double, doubles, triton

    doubles(triton.autotune(blocks(64, 128), ["n"])(double), "cpu", n)
    if n == 200:
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    killed = multiprocessing.get_context("fork").Process(target=serve, args=(200,))
    killed.start()
    killed.join()
    subprocess.run([sys.executable, "-c", "import server; server.serve(200)"])
    # Python waits for this one only as it exits.
    multiprocessing.get_context("spawn").Process(target=serve, args=(100,)).start()
"""
SAYS_WHAT_IS_INSTALLED = (
    "import sys, triton; from smarttune.api.install import _active; from smarttune.core.modes import read_mode; "
    "print(read_mode(), sorted(_active._switches))"
)


@pytest.fixture
def start(tmp_path):
    def run(*command, path=(), **variables):
        paths = [*map(str, path), str(ROOT), os.environ.get("PYTHONPATH")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=tmp_path, env=environment, text=True, **pipes)

    return run


def test_run_reaches_every_process_and_ends_with_one_summary(start, tmp_path):
    (tmp_path / "server.py").write_text(SERVER)
    errors = start(*RUN, "server.py").communicate()[1]
    assert errors[errors.index("smarttune tuned") :] == (
        "smarttune tuned 1 kernel in 3 processes: 2 searched, 1 from the store\n"
    )


def test_a_program_on_the_path_gets_the_switches_and_keeps_its_status(start):
    script = f'"{sys.executable}" -c "{SAYS_WHAT_IS_INSTALLED}"; exit 3'
    process = start(*RUN, "--plain", "--mode", "frozen", "sh", "-c", script, SMARTTUNE_INSTALL="inductor")
    output, errors = process.communicate()
    assert (process.returncode, output) == (3, "frozen ['Inductor', 'plain']\n")
    assert errors == "smarttune tuned 0 kernels: 0 searched, 0 from the store\n"


def test_a_signal_reaches_the_program_and_the_summary_still_comes(start):
    process = start(*RUN, "sh", "-c", "sleep 0.2; echo up; exec sleep 60")
    process.stdout.readline()
    process.terminate()
    assert "tuned 0 kernels" in process.communicate()[1] and process.returncode == 128 + signal.SIGTERM


def test_a_process_without_triton_imports_nothing_more_and_keeps_its_own_sitecustomize(start, tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "sitecustomize.py").write_text("MARK = 7")
    source = (
        "import sys, sitecustomize, importlib.util as u; u.find_spec('triton'); print(sitecustomize.MARK, *sys.modules)"
    )
    command = "env", sys.executable, "-c", source
    bare, ours = (start(*run, *command, path=[tmp_path / "own"]).communicate()[0].split() for run in ((), RUN))
    assert (ours[0], set(ours) - set(bare) - {"__future__"}) == ("7", {"_smarttune_startup"})


@pytest.mark.contract
def test_inductors_hooks_are_in_place_although_it_imports_triton_itself(start):
    source = "from torch._inductor.runtime.triton_heuristics import CachingAutotuner as A\n"
    source += "print(A._coordinate_descent_tuning.__code__)"
    output, errors = start(*RUN, "--inductor", "env", sys.executable, "-c", source).communicate()
    assert "takeover.py" in output and "TuningWarning" not in errors


def test_the_variable_alone_installs_and_the_process_reports_for_itself(start, tmp_path):
    """The lines of the `.pth` file are run here as Python runs them. No other file may be taken for the report."""
    (tmp_path / "server.py").write_text(SERVER)
    (tmp_path / "data").touch()
    (tmp_path / "link").symlink_to("data")
    for source in (ROOT / "smarttune" / "smarttune.pth", running._STARTUP / "_smarttune_startup.py"):
        (tmp_path / source.name).write_text(source.read_text())
    source = "import site; site.addsitedir('.'); import server; server.serve(100)"
    process = start(sys.executable, "-c", source, SMARTTUNE_INSTALL="1", SMARTTUNE_REPORT=str(tmp_path / "link"))
    assert process.communicate()[1] == "smarttune tuned 1 kernel: 1 searched, 0 from the store\n"
    assert (tmp_path / "data").read_text() == ""


@pytest.mark.parametrize(
    ("text", "call"),
    [("0", None), (" ", None), ("True", (None, [])), ("Plain, helion,frozen,tune", ("tune", ["plain", "helion"]))],
)
def test_the_variables_words(monkeypatch, text, call):
    def install(mode, **switches):
        calls.append((mode, [name for name in switches if switches[name]]))
        return type("Installation", (), {"_tally": Tally()})

    calls = []
    monkeypatch.setattr(running, "install", install)
    monkeypatch.setenv("SMARTTUNE_INSTALL", text)
    running.install_from_environment()
    assert calls == ([call] if call else [])


def test_an_unknown_word_is_refused(monkeypatch):
    monkeypatch.setenv("SMARTTUNE_INSTALL", "plain,inducter")
    with pytest.raises(SettingError, match=r"SMARTTUNE_INSTALL must be .* got 'plain,inducter'"):
        running.install_from_environment()


def test_what_several_processes_say_of_one_kernel_stands_once():
    tally = Tally()
    for process, kind in enumerate(["search", "store", "pending"]):
        tally.add(Event(kind, "norm", "0", "key", "num_warps=8", 1.25), process)
        tally.add(Event("left", "sync", "Triton"), process)
        tally.add(Event("note", "mm", "Inductor", text="mm: 1.10x over ATen"), process)
    assert str(tally).splitlines() == [
        "smarttune tuned 1 kernel in 3 processes: 1 searched, 1 from the store, 1 still to be tuned in the background; "
        "left to Triton: sync",
        "  norm: 1.25x, with num_warps=8",
        "  mm: 1.10x over ATen",
    ]
