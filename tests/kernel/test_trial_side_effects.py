"""A function's trials leave nothing behind: in the program's objects, in its files, or on other ranks."""

import collections
import dataclasses
import itertools
import pickle
import queue
import random
import threading

import numpy as np
import pytest
import torch

import smarttune
from smarttune import TuningError, TuningWarning
from tests.kernel.parts import double, doubled, over_n, start_script

CALLS, SEEN = 0, []
TWO_CONFIGS = {"space": {"A": [1, 2]}}


@dataclasses.dataclass(slots=True)
class Total:
    value: int = 0


class Server:
    instances_called = 0

    def __init__(self):
        self.lock, self.steps, self.jobs, self.total = threading.Lock(), 0, queue.Queue(), Total()

    def note(self):
        global CALLS
        CALLS += 1
        SEEN.append(CALLS)
        type(self).instances_called += 1
        with self.lock:
            self.steps += 1
            self.total.value += 1
            self.jobs.put("job")


@pytest.mark.contract
def test_one_call_has_its_effects_once(monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)
    monkeypatch.setitem(globals(), "SEEN", [])
    monkeypatch.setattr(Server, "instances_called", 0)
    counts, recent, generator = collections.Counter(), collections.deque(maxlen=3), np.random.default_rng(0)
    numbers, items, whole, closed_over = itertools.count(), iter([1, 2]), np.zeros(3), 0
    draws = random.Random(1).random(), np.random.RandomState(1).rand(), np.random.default_rng(0).random()

    @smarttune.autotune(**TWO_CONFIGS)
    def step(x, server, part, memo=[], *, A):  # noqa: B006
        nonlocal closed_over
        closed_over += 1
        server.note()
        counts["calls"] += 1
        recent.append(next(items, None))
        memo.append(next(numbers))
        part += 1
        assert whole[1] == part[0] and SEEN[-1] == CALLS
        torch.backends.cudnn.benchmark = not torch.backends.cudnn.benchmark
        drawn = random.random(), np.random.rand(), generator.random()
        return x + 1, str((memo, drawn == draws))

    server = Server()
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    random.seed(1)
    np.random.seed(1)
    with pytest.warns(TuningWarning, match="runs in this process"):
        assert step(torch.ones(1), server, whole[1:])[1] == "([0], True)"
    assert (CALLS, SEEN, Server.instances_called, closed_over) == (1, [1], 1, 1)
    assert (server.steps, server.total.value, server.jobs.qsize()) == (1, 1, 1)
    assert (counts, list(recent), whole.tolist()) == ({"calls": 1}, [1], [0, 1, 1])
    assert torch.backends.cudnn.benchmark


def test_what_another_thread_adds_during_a_trial_is_kept():
    lock, requests = threading.Lock(), []
    asked, added = threading.Event(), threading.Event()

    def serve():
        asked.wait(60)
        requests.append("another thread's")
        added.set()

    def step(x, *, A):
        asked.set()
        added.wait(60)
        with lock:
            requests.append("a trial's")
        return x + 1

    threading.Thread(target=serve).start()
    with pytest.warns(TuningWarning, match="runs in this process"):
        smarttune.optimize(step, (torch.ones(1),), **TWO_CONFIGS)
    assert requests == ["another thread's"]


def test_a_trial_takes_nothing_from_a_generator():
    batches = (torch.full((1,), number) for number in range(3))
    with pytest.warns(TuningWarning), pytest.raises(TuningError, match="cannot take items from <generator"):
        smarttune.optimize(lambda x, A: x + next(batches), (torch.ones(1),), **TWO_CONFIGS)
    assert next(batches).item() == 0


def packed(x, block):
    return doubled(x, BLOCK=block)


def into_open_file(x, block, path):
    with path.open("wb") as file:
        pickle.dump(packed(x, block).tolist(), file)


def into_memory_map(x, block, path):
    mapped = np.memmap(path, np.float32, "w+", shape=len(x))
    mapped[:] = packed(x, block).cpu().numpy()


def through_an_earlier_view(x, block, path):
    array = np.zeros(len(x), np.float32)
    out = torch.from_numpy(array).to(x.device)
    double[over_n](x, out, len(x), BLOCK=block)
    (out.cpu().numpy() if out.is_cuda else array).tofile(path)


def from_bytes(path):
    return np.fromfile(path, np.float32)


ROUTES = {
    "torch.save": (lambda x, block, path: torch.save(packed(x, block), path), lambda path: torch.load(path).cpu()),
    "tolist": (lambda x, block, path: path.write_text(str(packed(x, block).tolist())), lambda p: eval(p.read_text())),
    "DLPack": (lambda x, block, path: np.from_dlpack(packed(x, block).cpu()).tofile(path), from_bytes),
    "an open file": (into_open_file, lambda path: pickle.loads(path.read_bytes())),
    "a memory map": (into_memory_map, from_bytes),
    "an earlier view": (through_an_earlier_view, from_bytes),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.contract
def test_no_file_gets_the_values_of_a_dry_run(device, route, tmp_path):
    (write, read), path = ROUTES[route], tmp_path / "weights"

    def prepare_once(x, *, BLOCK):
        if not path.exists():
            write(x, BLOCK, path)
        return x + 1

    x = torch.arange(8.0, device=device)
    smarttune.optimize(prepare_once, (x,), space={"BLOCK": [64]}, top_k=1)
    assert list(map(float, read(path))) == (2 * x).tolist()


RANK = """
import datetime, os, sys, warnings, torch, smarttune
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, init_device_mesh

rank, folder = int(sys.argv[1]), sys.argv[2]
os.environ["SMARTTUNE_DIR"] = f"{folder}/store{rank}"
warnings.simplefilter("ignore")
x, options = torch.full((4,), rank + 1.0), {"space": {"A": [1, 2]}}

def summed(x, *, A):
    out = x.clone()
    if dist.is_initialized():
        dist.all_reduce(out, async_op=True).wait()
        dist.barrier()
    return out

# Only this rank has a stored winner.
if rank == 0:
    smarttune.autotune(**options)(summed)(x)
meeting = dist.FileStore(f"{folder}/meeting", 2)
dist.init_process_group("gloo", store=meeting, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=120))
mesh = init_device_mesh("cpu", (2,))

@torch.library.custom_op("ranks::summed", mutates_args=())
def operator(x: torch.Tensor) -> torch.Tensor:
    return summed(x, A=1)

def show(function, *args, **more):
    try:
        print(smarttune.autotune(**options, **more)(function)(*args).tolist())
    except smarttune.TuningError as error:
        print(error)

show(summed, x)
show(lambda x, A: functional.all_reduce(x, "sum", dist.group.WORLD) + 0, x)
show(lambda x, A: x.redistribute(mesh, [Replicate()]).to_local() + 0, DTensor.from_local(x, mesh, [Partial()]))
show(lambda x, A: operator(x), x)
show(lambda x, A: x.full_tensor(), DTensor.from_local(x, mesh, [Shard(0)]))
show(lambda x, A: dist.recv(x, 0) if rank else dist.send(x, 1), x)
show(lambda x, A: torch.cat([summed(part, A=1) for part in x.chunk(A)]), x)
show(lambda x, A: summed(x, A=A), x, expected=lambda x: {"return": summed(x, A=1)})
show(lambda x, A: 1 * summed(x, A=A), x, expected=lambda x: {"return": torch.full_like(x, 3)})
print(summed(x, A=1).tolist())
dist.destroy_process_group()
"""


def test_trials_never_talk_to_other_ranks(tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    ranks = [start_script(tmp_path / rank, RANK, rank, str(tmp_path), GLOO_SOCKET_IFNAME="lo") for rank in "01"]
    for output, errors in [each.communicate(timeout=240) for each in ranks]:
        lines = output.splitlines()
        assert lines[:4] + lines[9:] == [str([3.0] * 4)] * 5, output + errors
        reasons = "allgather", "it talks to other ranks", "depend on the config", "only one rank", "what is `expected`"
        assert all(reason in line for reason, line in zip(reasons, lines[4:9], strict=True)), output
