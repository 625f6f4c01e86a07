"""A bad config costs one worker, and nothing outlives the caller."""

import signal
import time

import optuna
import psutil
import pytest
import torch
import triton

import smarttune
from smarttune.demo import matmul
from smarttune.store.studies import open_journal
from tests.kernel.parts import (
    double,
    faulty,
    is_running,
    over_n,
    run_script,
    start_script,
    statuses,
    tune_double,
    vectors,
    with_faults,
)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def sleepers(store):
    """The children of compilations that never end, found by the store that they inherited."""
    found = []
    for process in psutil.process_iter(["cmdline", "environ"]):
        if process.info["cmdline"] == ["sleep", "299"] and (process.info["environ"] or {}).get("SMARTTUNE_DIR") == str(
            store
        ):
            found.append(process)
    return found


def test_a_compiler_that_aborts_or_never_ends(empty_store):
    result = tune_double(vectors("cpu"), configs=with_faults("abort", "endless"), compile_timeout=3)
    found = faulty(result)
    assert (found["abort"].status, found["endless"].status) == ("compile_error", "compile_timeout")
    assert "Aborted" in found["abort"].error
    assert "compile_timeout" in found["endless"].error
    assert found["endless"].compile_s >= 3
    assert statuses(result).count("ok") == 3
    wait_until(lambda: not sleepers(empty_store), 10)


def test_launches_that_write_out_of_bounds_or_spin(device):
    x, out, n = vectors(device)
    before = out.clone()
    result = tune_double((x, out, n), configs=with_faults("wild", "overruns", "spins"), run_timeout=2)
    assert {fault: trial.status for fault, trial in faulty(result).items()} == {
        "wild": "launch_error",
        "overruns": "launch_error",
        "spins": "run_timeout",
    }
    assert "32 bytes past the memory of out" in faulty(result)["overruns"].error
    assert statuses(result).count("ok") == 3
    assert torch.equal(out, before)
    if device == "cuda":
        double[over_n](x, out, n, **result.best_config.all_kwargs())
        assert torch.equal(out, 2 * x)


def test_no_config_fits(device, empty_store):
    a, b, c = (torch.randn(256, 256, device=device, dtype=torch.float16) for _ in range(3))
    space = {"BLOCK_M": [128, 256, 100], "BLOCK_N": [256], "BLOCK_K": [256], "num_stages": [4]}
    with pytest.raises(smarttune.TuningError) as caught:
        smarttune.optimize(matmul.matmul, (a, b, c, 256, 256, 256), matmul.grid, space=space)
    for part in ("2 out_of_resources, such as BLOCK_M=", "bytes of shared memory", "1 compile_error", "power of 2"):
        assert part in str(caught.value)
    assert not empty_store.exists()


INTERRUPTED = """
    import signal, sys
    from tests.kernel.parts import *

    signal.signal(signal.SIGINT, signal.default_int_handler)
    tune_double(vectors(sys.argv[1]), configs=with_faults("endless"), compile_timeout=250)
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_search_leaves_no_process_and_resumes(tmp_path, empty_store, device, how):
    def stored():
        journals = list(empty_store.glob("*/*/*.journal"))
        names = optuna.get_all_study_names(open_journal(journals[0])) if journals else []
        return optuna.load_study(study_name=names[0], storage=open_journal(journals[0])).trials if names else []

    scratch = tmp_path / "scratch"
    scratch.mkdir()
    process = start_script(tmp_path, INTERRUPTED, device, TMPDIR=str(scratch))
    try:
        wait_until(lambda: len(stored()) == 3 and sleepers(empty_store))
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        _, errors = process.communicate(timeout=60)
    finally:
        process.kill()
    assert ("KeyboardInterrupt" in errors) == (how == signal.SIGINT)
    wait_until(lambda: not any(map(is_running, family)), 20)
    assert not list(scratch.glob("smarttune-*"))

    times = sorted(trial.value for trial in stored())
    result = tune_double(vectors(device), configs=[*with_faults(), triton.Config({"BLOCK": 512})])
    assert sorted(trial.ms for trial in result.trials if trial.resumed) == times
    assert len(result.study.trials) == 4


def test_every_kind_of_caller(tmp_path):
    """A script with no main guard; a notebook's cell; two threads; a forked daemon. None may print, hang or leak."""
    output, errors = run_script(
        tmp_path,
        """
        import linecache, multiprocessing, os, threading
        from tests.kernel.parts import *

        @triton.jit
        def in_main(x, out, n, BLOCK: tl.constexpr):
            double(x, out, n, BLOCK)

        def tune(kernel, n=200):
            x, out, n = vectors("cpu", n)
            result = smarttune.optimize(kernel, (x, out, n), over_n, space=BLOCKS, expected={"out": 2 * x})
            os.write(1, f"{statuses(result).count('ok')} ok, {len(workers())} workers\\n".encode())

        tune(in_main)

        cell = "@triton.jit\\ndef in_cell(x, out, n, BLOCK: tl.constexpr):\\n    in_main(x, out, n, BLOCK)\\n"
        linecache.cache["<cell 1>"] = len(cell), None, cell.splitlines(True), "<cell 1>"
        exec(compile(cell, "<cell 1>", "exec"))
        threads = [threading.Thread(target=tune, args=(in_cell, n)) for n in (500, 600)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]

        daemon = multiprocessing.get_context("fork").Process(target=tune, args=(in_main, 700), daemon=True)
        daemon.start()
        daemon.join()
        assert daemon.exitcode == 0
        tune(in_main, 800)
        """,
        PYTHONWARNINGS="ignore::DeprecationWarning",
    )
    assert output.splitlines() == ["3 ok, 3 workers"] * 5
    assert errors == ""


def test_the_callers_tensors_are_freed_as_soon_as_it_drops_them(tmp_path, device):
    """The first search of a process imports libraries, which must not hold on to its frames."""
    source = """
        import gc, sys, weakref
        from tests.kernel.parts import *

        gc.disable()
        wide = {"BLOCK": [64, 128, 256, 512], "num_warps": [1, 2, 4], "num_stages": [1, 2, 3]}
        for options in ({"configs": with_faults("wild")}, {"space": wide, "max_trials": 8}):
            args = vectors(sys.argv[1])
            alive = weakref.ref(args[0])
            result = tune_double(args, **options)
            del args
            print(alive() is None)
    """
    assert run_script(tmp_path, source, device)[0] == "True\nTrue\n"


def test_a_caller_that_is_itself_interpreted(tmp_path):
    source = """
        from tests.kernel.parts import *
        from experiments.kernels import PROBLEMS

        launch = PROBLEMS["column_sum"].launch((20, 30), "cpu")
        space = {"XBLOCK": [16, 32], "RBLOCK": [16]}
        result = smarttune.optimize(
            PROBLEMS["column_sum"].kernel, launch.args, launch.grid, space=space, expected={"out": launch.expected()}
        )
        print(statuses(result), all(trial.registers for trial in result.trials))
    """
    assert run_script(tmp_path, source, TRITON_INTERPRET="1")[0] == "['ok', 'ok'] True\n"


def test_no_public_name_imports_optuna_on_the_callers_stack(tmp_path):
    """It would keep the caller's frames for good, and delay the workers' start."""
    source = """
        import sys, smarttune

        print([name for name in smarttune.__all__ if getattr(smarttune, name) and "optuna" in sys.modules])
    """
    assert run_script(tmp_path, source)[0] == "[]\n"
