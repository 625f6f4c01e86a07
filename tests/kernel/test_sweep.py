import json
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import triton

import smarttune
from smarttune.api.install import is_installed
from smarttune.cli import main
from smarttune.engine.session import SESSION
from smarttune.store.winners import stored_winners
from tests.kernel.parts import (
    BLOCKS,
    autotuned,
    blocks,
    double,
    doubles,
    is_running,
    over_n,
    run_script,
    start_script,
    vectors,
    workers,
)

pytestmark = pytest.mark.usefixtures("one_finalist")
without_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="each device is an interpreter")


def test_the_decorator_reads_what_a_sweep_stored_and_a_failing_shape_stops_nothing(
    launch_device, searches, tmp_path, monkeypatch
):
    tuner = autotuned()
    doubles(tuner, launch_device, 100)
    monkeypatch.setenv("SMARTTUNE_DIR", str(tmp_path / "deployment"))

    def launch(n, device, dtype="float32"):
        assert n != 300, "this size is cursed"
        doubles(tuner, device, n, getattr(torch, dtype))

    table = tmp_path / "shapes.csv"
    table.write_text("Our sizes\n\nN;DType\n500;\n300;\n100;\n500;float16\n")
    result = smarttune.sweep(launch, table)
    assert [(row.shape["n"], len(row.winners)) for row in result.rows] == [(500, 1), (300, 0), (100, 1), (500, 1)]
    assert result.failed == [result.rows[1]]
    assert "this size is cursed" in result.rows[1].error and __file__ in result.rows[1].error
    assert "4 shapes in" in str(result) and "3 searched, 0 from the store, 1 failed" in str(result)
    assert sum(result.breakdown.values()) == pytest.approx(result.seconds, abs=0.5)
    assert result.breakdown["finals"] > 0
    assert len(searches) == 4
    for row in (result.rows[0], result.rows[2]):
        assert doubles(autotuned(), launch_device, row.shape["n"]).all_kwargs() == row.winners[0].config
    assert "0 searched, 3 from the store" in str(smarttune.sweep(launch, table))
    assert len(searches) == 4


def test_every_way_to_give_a_launch(launch_device):
    ours, tritons = autotuned(), triton.autotune(blocks(), key=["n"])(double)

    def make_launch(how):
        args = vectors(launch_device, 64)
        call = {"args": args, "grid": over_n}
        return {
            "closure": lambda: tritons[over_n](*args),
            "tuner": {"kernel": ours, **call},
            "optimize": {"kernel": double, "space": BLOCKS, **call},
            "nothing": None,
        }[how]

    rows = smarttune.sweep(make_launch, [{"how": how} for how in ("closure", "tuner", "optimize", "nothing")]).rows
    assert [[each.tried for each in row.winners] for row in rows] == [[3], [3], [3], []]
    assert "launched no autotuned kernel" in rows[3].error
    assert sorted(winner.search for winner in stored_winners()) == ["bayesian", "optimize"]
    assert not is_installed()


@without_gpu
def test_devices_time_at_once_and_share_the_compile_workers():
    SESSION.pool.close()
    both_search = threading.Barrier(2)

    def launch(n):
        def do_bench(call, quantiles):
            # A search calls this while it still holds its workers.
            if n > 100:
                both_search.wait(60)
            return 1.0

        doubles(autotuned(do_bench=do_bench), "cpu", n)

    result = smarttune.sweep(launch, [100, 200, 300], ngpus=2)
    assert [row.error for row in result.rows] == [None] * 3
    assert {row.device for row in result.rows[1:]} == {"interpreter 0", "interpreter 1"}
    assert [row.winners[0].tried for row in result.rows] == [3] * 3
    assert len(workers()) == 2 + 2
    SESSION.pool.close()


SCRIPT = """
    import signal, sys
    import smarttune
    from tests.kernel.parts import *

    # A shell's background job inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    tuner = autotuned(configs=blocks(256, 512))

    def launch(n, device):
        print(n, flush=True)
        if n >= 300 and sys.argv[1] != "whole":
            return smarttune.optimize(double, vectors(device, n), over_n, configs=with_faults("endless")[-2:])
        doubles(tuner, device, n)

    print(smarttune.sweep(launch, [100, 200, 300, 400], ngpus=int(sys.argv[2])))
"""


@without_gpu
@pytest.mark.parametrize(("how", "ngpus"), [(signal.SIGKILL, 1), (signal.SIGINT, 2)])
def test_a_killed_sweep_leaves_no_process_and_resumes(tmp_path, how, ngpus):
    process = start_script(tmp_path, SCRIPT, "stuck", str(ngpus), SMARTTUNE_WORKERS="3")
    try:
        for line in process.stdout:
            if line.strip() == ("300" if ngpus == 1 else "400"):
                break
        children, deadline = [], time.monotonic() + 120
        while not any(is_running(each) and each.name() == "sleep" for each in children):
            assert time.monotonic() < deadline
            time.sleep(0.1)
            children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        process.communicate(timeout=60)
    finally:
        process.kill()
    psutil.wait_procs(children, 10)
    assert not any(map(is_running, children))
    result = smarttune.sweep(lambda n: doubles(autotuned(configs=blocks(256, 512)), "cpu", n), [100, 200, 300])
    assert [row.winners[0].searched for row in result.rows] == [False, False, True]


def test_the_command(launch_device, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("deployment.py").write_text(
        "from tests.kernel.parts import *\ndef launch(n, device):\n    doubles(autotuned(), device, n)\n"
    )
    Path("shapes.json").write_text('[{"N": 64}, {"n": -1}]')
    assert main(["sweep", "deployment:launch", "shapes.json", "--ngpus", "cuda:0"]) == 1
    output, errors = capsys.readouterr()
    assert output.split()[:7] == ["shape", "kernel", "winner", "ms", "tried", "seconds", "n=64"]
    assert "n=-1 failed:" in output and "finals" in output
    assert errors == "smarttune: 1 of 2 shapes failed\n"
    Path("shapes.json").write_text("[ 64 ]")
    assert main(["sweep", "deployment.py:launch", "shapes.json", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["shape"], row["winners"][0]["config"]) == ({"n": 64}, stored_winners()[0].config)
    for arguments, message in [
        (["deployment", "shapes.json"], "module:function"),
        (["nowhere:launch", "shapes.json"], "cannot import nowhere"),
        (["deployment:lunch", "shapes.json"], "has no function 'lunch'"),
        (["deployment:launch", "missing.csv"], "cannot read missing.csv"),
        (["deployment:launch", "shapes.json", "--ngpus", "0"], "ngpus must be a whole number of at least 1"),
        (["deployment:launch", "shapes.json", "--ngpus", "0,0"], "each once"),
        (["deployment:launch", "shapes.json", "--ngpus", "all"], "must be an index"),
    ]:
        assert main(["sweep", *arguments]) == 2
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [("SMARTTUNE_MODE", "frozen", "would tune nothing"), ("SMARTTUNE_DIR", "/dev/null/store", "cannot store")],
)
def test_a_sweep_that_could_store_nothing_does_not_start(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(smarttune.TuningError, match=message):
        smarttune.sweep(lambda n: pytest.fail("it started"), [1])


@pytest.mark.gpu
def test_kernels_that_autograd_launches_are_swept_and_missing_gpus_are_refused():
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return 2 * x

        @staticmethod
        def backward(context, gradient):
            doubles(autotuned(), "cuda", len(gradient))
            return 2 * gradient

    def launch(n):
        Doubling.apply(torch.ones(n, device="cuda", requires_grad=True)).sum().backward()

    assert [row.winners[0].tried for row in smarttune.sweep(launch, [64, 128], ngpus=[0]).rows] == [3, 3]
    with pytest.raises(smarttune.TuningError, match="GPUs are visible"):
        smarttune.sweep(launch, [64], ngpus=torch.cuda.device_count() + 1)


def test_after_a_shape_has_ruined_the_context_the_rest_go_on_in_another_process(launch_device, tmp_path):
    source = """
        import sys
        from smarttune.sweeps import one_shape
        from tests.kernel.parts import *

        def launch(n):
            if n % 100 and sys.argv[1] == "cuda":
                torch.zeros(1, device="cuda")[torch.tensor([n], device="cuda")].item()
            elif n == 150:
                one_shape.is_ruined = lambda device: True
                raise RuntimeError("as after a device-side assert")
            elif n == 250:
                os.abort()
            doubles(autotuned(configs=blocks(256, 512)), sys.argv[1], n)

        print([row.error is None for row in smarttune.sweep(launch, [100, 150, 200, 250, 300]).rows])
    """
    output, _ = run_script(tmp_path, source, launch_device)
    assert output.splitlines()[-1] == "[True, False, True, False, True]"
    assert [winner.key["n"] for winner in stored_winners()] == [100, 200, 300]
