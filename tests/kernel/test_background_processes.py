"""Background searches, and the life of the process and the GPU around them."""

import threading

import pytest
import torch

import smarttune
from experiments.processes import fork_servers
from smarttune.engine.session import SESSION
from smarttune.store.winners import stored_winners
from tests.kernel.parts import LARGE_SPACE, autotuned, blocks, doubles, over_n, run_script, tune_double, vectors

SCRIPT = """
    import os, sys, time, torch, triton, smarttune
    from smarttune.store.studies import StudyReader
    from tests.kernel.parts import autotuned, blocks, doubles, workers

    device, interval = sys.argv[1], sys.getswitchinterval()
    configs = [*blocks(64, 128), triton.Config({"BLOCK": 1024, "FAULT": "endless"})]
    tuner = autotuned(configs=configs, mode="background", expected=lambda x: {"out": 2 * x})
    doubles(tuner, device, 100)
    while sum(len(study.trials) for study in StudyReader().changed()) < 2:
        smarttune.wait(0.1)
    before = {worker.pid for worker in workers()}
    if (child := os.fork()) == 0:
        sys.exit(not (smarttune.wait(0) and sys.getswitchinterval() == interval))
    assert os.waitpid(child, 0)[1] == 0
    assert not smarttune.wait(0.2) and before <= {worker.pid for worker in workers()}
"""


def test_exit_does_not_wait_and_the_next_process_resumes(launch_device, tmp_path, empty_store, searches):
    assert run_script(tmp_path, SCRIPT, launch_device, PYTHONWARNINGS="ignore::DeprecationWarning") == ("", "")
    assert (stored_winners(), list(empty_store.rglob("*.lock"))) == ([], [])
    doubles(
        autotuned(configs=blocks(64, 128, 256), mode="background", expected=lambda x: {"out": 2 * x}),
        launch_device,
        100,
    )
    assert smarttune.wait()
    assert sorted(trial.config["BLOCK"] for trial in searches[0].trials if trial.resumed) == [64, 128]


def test_install_starts_the_compiler_early_only_if_a_race_is_to_come():
    def starts(mode):
        SESSION.pool.close()
        with smarttune.install(mode):
            return bool(fork_servers())

    assert (starts("tune"), starts("background")) == (False, True)
    tune_double(vectors("cpu"))
    assert not starts("background")


def test_threads_that_meet_the_same_keys_search_each_once(launch_device, searches):
    tuner, sizes, done = autotuned(mode="background"), [48, 64, 80], []
    threads = [
        threading.Thread(target=lambda: done.extend(doubles(tuner, launch_device, n) for n in sizes * 2))
        for _ in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert smarttune.wait()
    assert (len(done), len(searches), sorted(winner.key["n"] for winner in stored_winners())) == (24, 3, sizes)


@pytest.mark.gpu
def test_searches_do_not_disturb_graph_captures():
    # A hook makes the search allocate, copy and compare on the GPU in this process.
    tuner = autotuned(
        space=LARGE_SPACE,
        mode="background",
        pre_hook=lambda args, **_: args["out"].zero_(),
        expected=lambda x: {"out": 2 * x},
    )
    for n in (1 << 16, 1 << 20, 1 << 22):
        doubles(tuner, "cuda", n)
    waiter, captures = threading.Thread(target=smarttune.wait), 0
    waiter.start()
    while waiter.is_alive():
        (x, out, n), graph = vectors("cuda", 1 << 20), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tuner[over_n](x + 0, out, n)
            waiter.join(0.05)
            total = out + 1
        x.normal_()
        graph.replay()
        assert torch.equal(total, 2 * x + 1)
        captures += 1
    assert (len(stored_winners()), captures > 3) == (3, True)


@pytest.mark.gpu
def test_a_snapshot_has_what_the_callers_stream_was_still_writing():
    seen = []
    tuner = autotuned(mode="background", baseline={"BLOCK": 64}, expected=lambda x: seen.append(x.sum().item()) or {})
    doubles(tuner, "cuda", 512)
    assert smarttune.wait()
    with torch.cuda.stream(torch.cuda.Stream()):
        x, out, n = vectors("cuda", 1024)
        torch.cuda._sleep(500_000_000)
        x.fill_(1)
        tuner[over_n](x, out, n)
        x.fill_(2)
    assert smarttune.wait()
    assert seen[1:] == [1024]


@pytest.mark.gpu
def test_snapshots_are_freed():
    tuner, before = autotuned(mode="background"), torch.cuda.memory_allocated()
    for n in (1 << 20, 1 << 21):
        doubles(tuner, "cuda", n)
    assert smarttune.wait()
    assert torch.cuda.memory_allocated() == before
