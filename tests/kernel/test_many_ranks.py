"""Jobs of real processes with `torch.distributed` over loopback, and with a store for each rank."""

import json

import pytest

from tests.kernel.parts import run_script

JOB = """
import json, multiprocessing, os, signal, sys, warnings
import torch.distributed as dist
from smarttune.engine.events import Listener
from smarttune.engine.session import SESSION
from smarttune.store import locks
from smarttune.store.winners import stored_winners
from tests.kernel.parts import *

device, world, fate = sys.argv[1], int(sys.argv[2]), sys.argv[3]
locks.HEARTBEAT_SECONDS, locks.SILENCE_SECONDS = 0.2, 6.0


def train(rank, port, results):
    def own_choice(bench, configs, args, kwargs):
        if fate == "killed" and store.add("searches", 1) == 1:
            results.put(None)
            results.close()
            results.join_thread()
            os.kill(os.getpid(), signal.SIGKILL)
        return configs[rank % len(configs)], bench.many(configs)

    os.environ["SMARTTUNE_DIR"] += str(rank)
    warnings.simplefilter("ignore")
    store = dist.TCPStore("127.0.0.1", port.get())
    if fate == "tuned before":
        doubles(autotuned(policy=own_choice), device, 100)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    tuner, searched = autotuned(policy=own_choice), []
    # The last key is this stage's own, which the others never meet.
    sizes = [100, 200, 300 + rank % 2]
    listener = Listener(on_decision=lambda decision: decision.origin == "search" and searched.append(decision.key["n"]))
    with SESSION.listening(listener):
        launched = {n: doubles(tuner, device, n).kwargs["BLOCK"] for n in sizes}
    results.put({"launched": launched, "searched": searched, "stored": len(stored_winners())})


context = multiprocessing.get_context("fork")
port, results = context.Queue(), context.Queue()
ranks = [context.Process(target=train, args=(rank, port, results)) for rank in range(world)]
for rank in ranks:
    rank.start()
server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
for _ in ranks:
    port.put(server.port)
print(json.dumps([results.get(timeout=200) for _ in ranks]))
"""


@pytest.mark.parametrize(
    ("world", "fate"), [(8, "killed"), pytest.param(2, "tuned before", marks=pytest.mark.contract)]
)
def test_ranks_search_each_key_once_and_launch_the_same_configs(launch_device, tmp_path, world, fate):
    output, _ = run_script(tmp_path, JOB, launch_device, str(world), fate, GLOO_SOCKET_IFNAME="lo")
    ranks = list(filter(None, json.loads(output)))
    assert len(ranks) == world - (fate == "killed")
    assert len({pair for rank in ranks for pair in rank["launched"].items()}) == 4
    assert sorted(n for rank in ranks for n in rank["searched"]) == [100, 200, 300, 301][fate == "tuned before" :]
    assert {rank["stored"] for rank in ranks} == {3}


COMPILING = """
import multiprocessing, os, sys
from smarttune.engine.events import Listener
from smarttune.engine.session import SESSION
from tests.kernel.parts import *


def report(_, result):
    os.write(1, b"%d " % sum(not each.cached for each in result.trials))


def launch(rank):
    tuner = autotuned(configs=blocks(32, 64, 128, 256))
    os.environ["SMARTTUNE_DIR"] += str(rank)
    with SESSION.listening(Listener(on_search=report)):
        together.wait()
        doubles(tuner, sys.argv[1])


context = multiprocessing.get_context("fork")
together = context.Barrier(3)
for rank in range(3):
    context.Process(target=launch, args=(rank,)).start()
"""


def test_each_binary_is_compiled_once_for_the_host(launch_device, tmp_path, empty_cache):
    output, errors = run_script(tmp_path, COMPILING, launch_device)
    counts = list(map(int, output.split()))
    assert (len(counts), sum(counts)) == (3, 4), errors
