"""The quick paths of launches whose keys are known: they must launch what the slow ones would."""

import collections
import gc
import random
import subprocess
import sys
import weakref
import zlib

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import smarttune
from smarttune.bench.machine import Machine
from smarttune.dispatch import dispatcher, plain
from smarttune.dispatch.plain_keys import PlainKeys
from smarttune.triton_compat.functions import by_name, variadic_name
from tests.kernel.parts import ROOT, autotuned, blocks, double, doubles, over_n, vectors

pytestmark = pytest.mark.filterwarnings("ignore:.*has no stored winner:smarttune.TuningWarning")
Pair = collections.namedtuple("Pair", ["rows", "columns"])
OPTIONS = ({}, {"num_warps": 2}, {"num_stages": 2, "num_warps": 8}, {"num_warps": 8, "num_stages": 2}, {"maxnreg": 64})


@triton.jit
def mixed(a, b, type, SIZE: tl.constexpr, len=None, FLAG: tl.constexpr = False):
    pass


@triton.jit
def variadic(a, *rest, SIZE: tl.constexpr):
    pass


def any_value(rng):
    size = rng.choice([0, 1, 2, 15, 16, 17, 32, 33, 256, 257, 272, 512, 513])
    dtype = rng.choice([torch.float32, torch.float16])
    makers = [
        *[lambda: size] * 3,
        *[lambda: torch.empty(size, dtype=dtype)] * 3,
        lambda: -size,
        lambda: rng.choice([True, False, None, 1.0, 16.0, "relu", "gelu"]),
        lambda: torch.nn.Parameter(torch.empty(size, dtype=dtype)),
        lambda: (size, torch.empty(16, dtype=dtype), *[16] * rng.randrange(2)),
        lambda: Pair(size, 16),
        lambda: TensorDescriptor.from_tensor(torch.empty(32, 32, dtype=dtype), [rng.choice([16, 32]), 16]),
    ]
    return rng.choice(makers)()


def like(value, rng):
    """Mostly a value of the same type, which is what a shortcut's guard is most likely to let through."""
    others = (any_value(rng) for _ in range(rng.choice([1, 40, 40])))
    return next((other for other in others if type(other) is type(value)), any_value(rng))


def options_for(key):
    """What stands for a winner here: options that the stored key settles, and that differ from key to key."""
    number = zlib.crc32(repr(sorted(key.items())).encode())
    return {"num_warps": 2 ** (number % 6), "num_stages": 1 + number % 5, "maxnreg": 1000 + number % 100_003}


@pytest.fixture
def received(monkeypatch):
    """What plain kernels' launches hand to Triton, when each key has the winner of `options_for`."""
    launches = []

    def launcher(kernel):
        return lambda *args, **kwargs: launches.append((args, kwargs))

    def fallbacks(lookup):
        yield lookup._make_live(options_for(lookup.keys.named(lookup.arguments)))

    def picks(lookup, *_):
        return (dispatcher.Pick(config, "only") for config in fallbacks(lookup))

    for module in (plain, dispatcher):
        monkeypatch.setattr(module, "stand_in_launcher", launcher)
    monkeypatch.setattr(plain.PlainLookup, "picks", picks)
    monkeypatch.setattr(plain.PlainLookup, "fallbacks", fallbacks)
    monkeypatch.setattr("smarttune.dispatch.kernels.machine_of", lambda _: Machine.default())
    return launches


@pytest.fixture
def slow_launches(monkeypatch):
    """Counts the launches that reach a plain kernel's dispatcher."""
    calls = []
    run = plain.PlainDispatcher.run
    monkeypatch.setattr(plain.PlainDispatcher, "run", lambda *args: calls.append(1) or run(*args))
    return calls


@pytest.mark.contract
@pytest.mark.parametrize("seed", range(8))
def test_every_plain_launch_gets_the_options_of_its_own_key(seed, received, slow_launches):
    rng = random.Random(seed)
    kernel = variadic if seed == 0 and variadic_name(variadic) else mixed
    values = {name: any_value(rng) for name in ("a", "b", "type", "len")} | {"SIZE": 16, "FLAG": True}
    count, given, omitted = 3, {}, ()
    history = []
    for _ in range(150):
        change = rng.choice([*values, "a", "b", "count", "given", "omitted"])
        if change in ("SIZE", "FLAG"):
            values[change] = rng.choice([16, 300, 2.5, "silu", None, tl.float16, (1, 2)])
        elif change in values:
            values[change] = like(values[change], rng)
        elif rng.random() < 0.3:
            count = rng.randrange(5) if change == "count" else count
            given = rng.choice(OPTIONS) if change == "given" else given
            omitted = rng.sample(["len", "FLAG"], rng.randrange(3)) if change == "omitted" else omitted
        if kernel is variadic:
            history.append((tuple(values.values())[: count + 1][:4], {"SIZE": values["SIZE"]}, given))
        else:
            keywords = [name for name in kernel.arg_names[count:] if name not in omitted]
            rng.shuffle(keywords)
            args = tuple(values[name] for name in kernel.arg_names[:count])
            history.append((args, {name: values[name] for name in keywords}, given))

    def launch_all():
        for args, kwargs, given in history:
            kernel[(7,)](*args, **kwargs, **given)
            got_args, got = received.pop()
            assert list(map(id, got_args)) == list(map(id, args))
            assert all(got.pop(name) is value for name, value in kwargs.items())
            winner = options_for(PlainKeys(kernel, given).named(by_name(kernel, args) | kwargs))
            assert {"num_warps": 4, "num_stages": 3} | got == {"grid": (7,), "warmup": False, **given, **winner}

    with smarttune.install(plain=True):
        launch_all()
        launch_all()
        slow_launches.clear()
        launch_all()
    assert not slow_launches and not received


def test_a_size_that_never_repeats_stays_on_the_quick_path_and_no_tensor_is_kept(received, slow_launches):
    with smarttune.install(plain=True):
        for seed in range(1025, 2048, 2):
            x = torch.empty(seed)
            mixed[(1,)](x, seed, (seed, x), 16)
        assert len(slow_launches) == 2
        tensor = weakref.ref(x)
        del x, received[:]
        gc.collect()
        assert tensor() is None


def test_a_race_withdraws_the_winners_also_from_a_launcher_that_the_caller_has_kept(received, slow_launches):
    with smarttune.install(plain=True) as installation:
        mixed[(1,)](1, 2, 3, 16)
        kept = mixed[(1,)]
        kept(100, 2, 3, 16)
        kept(1, 2, 3, 16)
        assert len(slow_launches) == 2
        installation._plain[id(mixed)]._forget_winners()
        kept(1, 2, 3, 16)
        assert len(slow_launches) == 3


def test_later_launches_pass_their_options_as_the_first_did(received):
    with smarttune.install(plain=True):
        for _ in range(2):
            mixed[(1,)](1, 2, 3, num_stages=2, SIZE=16, debug=True)
    first, second = ([name for name in kwargs if name not in ("SIZE", "grid", "warmup")] for _, kwargs in received)
    assert first == second and "maxnreg" in first


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((1, 2, 3, 16), {"a": 1}),
        ((1, 2, 3, 16, None, False, 7), {}),
        ((1, 2, 3, 16), {"no name": 1}),
        ((1, 2, 3, 16), {"extern_libs": {"libdevice": "here"}}),
        ((1, 2, 3, [16]), {}),
    ],
)
def test_a_wrong_launch_or_one_without_a_key_goes_to_triton_as_it_is(received, args, kwargs):
    with smarttune.install(plain=True):
        mixed[(1,)](1, 2, 3, 16)
        for _ in range(2):
            mixed[(1,)](*args, **kwargs)
            assert received.pop() == (args, {"grid": (1,), "warmup": False, **kwargs})


def test_a_plain_key_in_the_background_gets_its_winner(launch_device, searches, slow_launches, monkeypatch):
    monkeypatch.setattr(plain, "VALUES", {"num_warps": (2,), "num_stages": (), "maxnreg": ()})
    monkeypatch.setenv("SMARTTUNE_SNAPSHOT_MB", "0")
    x, out, n = vectors(launch_device)
    with smarttune.install("background", plain=True):
        with pytest.warns(smarttune.TuningWarning, match="is not tuned"):
            for _ in range(3):
                assert double[over_n](x, out, n, BLOCK=64, num_warps=1).metadata.num_warps == 1
        assert len(slow_launches) == 1 and not searches
        with smarttune.install("tune"):
            for _ in range(2):
                launched = double[over_n](x, out, n, BLOCK=64, num_warps=1)
                assert launched.metadata.num_warps == searches[0].best_config.num_warps
    assert len(slow_launches) == 2 and torch.equal(out, 2 * x)


@pytest.mark.parametrize("is_callable", [False, True])
def test_repeated_empty_launches_look_nothing_up_and_one_with_work_is_tuned(
    launch_device, searches, monkeypatch, is_callable, one_finalist
):
    lookups = []
    make = dispatcher.KernelLookup
    monkeypatch.setattr(dispatcher, "KernelLookup", lambda *args: lookups.append(1) or make(*args))
    tuner = autotuned()
    x, out, n = vectors(launch_device, 64)
    for programs in (0, 0, 0, 1):
        assert not torch.equal(out, 2 * x)
        tuner[(lambda _, programs=programs: (programs,)) if is_callable else (programs,)](x, out, n)
        assert len(lookups) == 1 + programs
    assert torch.equal(out, 2 * x) and tuner.best_config is searches[-1].best_config


def test_a_launch_that_is_empty_under_one_config_only_is_no_empty_launch(launch_device, one_finalist):
    tuner = autotuned(configs=blocks(256, 64), key=[], check=False)
    doubles(tuner, launch_device, 0)
    x, out, n = vectors(launch_device, 128)
    tuner[lambda meta: (meta["n"] // meta["BLOCK"],)](x, out, n)
    assert torch.equal(out, 2 * x)


@pytest.mark.contract
def test_the_benchmark_launches_on_every_path():
    command = [sys.executable, "-m", "experiments.benchmarks.launch", "--seconds", "0"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| `plain`, strict | a bare launch | " in done.stdout and "inf" not in done.stdout
