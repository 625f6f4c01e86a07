"""Several searches at once, on one device and one set of workers."""

import contextlib
import functools
import gc
import itertools
import time
import warnings
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl

import smarttune
from smarttune.calls import on_device
from smarttune.calls.config_set import ConfigSet
from smarttune.calls.kernel import KernelCall
from smarttune.calls.on_device import Inputs
from smarttune.core.checks import Checks
from smarttune.core.settings import resolve_settings
from smarttune.core.trial import GPU_LANE
from smarttune.engine.builds import Builds
from smarttune.engine.result import SearchOptions
from smarttune.engine.session import SESSION
from smarttune.engine.timing_queue import TimingQueue
from tests.kernel.parts import (
    autotuned,
    blocks,
    double,
    doubled,
    doubles,
    faulty,
    over_n,
    run_script,
    statuses,
    tune_double,
    vectors,
    with_faults,
    workers,
)


@triton.constexpr_function
def meet(folder, name):
    """Compiles only while the other search is compiling too."""
    if folder is not None:
        os, time = __import__("os"), __import__("time")
        os.makedirs(f"{folder}/{name}", exist_ok=True)
        while len(os.listdir(folder)) < 2:
            time.sleep(0.01)
    return 0


@triton.jit
def add(x, out, n, STEP: tl.constexpr, BLOCK: tl.constexpr, FOLDER: tl.constexpr = None):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK) + meet(FOLDER, STEP)
    tl.store(out + at, tl.load(x + at, at < n) + STEP, at < n)


@pytest.fixture
def meeting(tmp_path):
    (tmp_path / "meeting").mkdir()
    return [*blocks(), triton.Config({"BLOCK": 512, "FOLDER": str(tmp_path / "meeting")})]


def submit(kernel, args, configs, options=None, **settings):
    call = KernelCall(kernel, args, None, over_n, ConfigSet.read(configs=configs)).prepared()
    return SESSION.submit(call, resolve_settings(**{"compile_timeout": 60} | settings), options)


def overlap(first, second):
    return any(a.start_s < b.end_s and b.start_s < a.end_s for a, b in itertools.product(first, second))


def spans(future, *, on_gpu):
    """Those of the finals are left out, since one stands for several measurements."""
    found = future.result().result._timeline.spans
    return [span for span in found if (span.lane == GPU_LANE) == on_gpu and span.outcome != "finals"]


def test_two_searches_in_one_thread_share_the_workers_and_take_turns_on_the_gpu(device, meeting):
    SESSION.pool.close()
    options = SearchOptions(began=time.perf_counter())
    first, second = (submit(add, (*vectors(device), step), meeting, options) for step in (1, 2))
    assert [statuses(each.result().result) for each in (second, first)] == [["ok"] * 4] * 2
    assert overlap(spans(first, on_gpu=False), spans(second, on_gpu=False))
    assert not overlap(spans(first, on_gpu=True), spans(second, on_gpu=True))
    assert len(workers()) == 2 + 1


def test_a_search_that_waits_for_a_compiler_leaves_the_gpu_to_another_thread(device, meeting):
    def tune(step):
        x, out, n = vectors(device)
        options = {"configs": meeting, "expected": {"out": x + step}, "compile_timeout": 60}
        return statuses(smarttune.optimize(add, (x, out, n, step), over_n, **options))

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(tune, (1, 2))) == [["ok"] * 4] * 2


def test_the_faults_of_one_search_cost_the_other_nothing(device):
    inputs = [vectors(device, n) for n in (1000, 3000)]
    before = [out.clone() for _, out, _ in inputs]
    wild = submit(double, inputs[0], with_faults("wild", "overruns", "abort"))
    wrong = submit(double, inputs[1], with_faults("wrong"))
    with pytest.warns(smarttune.TuningWarning):
        wrong, wild = wrong.result().result, wild.result().result
    assert statuses(wrong) == ["ok", "ok", "ok", "wrong_result"]
    assert statuses(wild).count("ok") == 3
    assert {fault: trial.status for fault, trial in faulty(wild).items()} == {
        "wild": "launch_error",
        "overruns": "launch_error",
        "abort": "compile_error",
    }
    assert all(torch.equal(out, kept) for (_, out, _), kept in zip(inputs, before, strict=True))


def test_a_search_without_overlap_runs_alone(device):
    options = SearchOptions(began=time.perf_counter())
    futures = [submit(double, vectors(device, n), blocks(), options, overlap=n != 200) for n in (100, 200, 300)]
    timelines = [future.result().result._timeline.spans for future in futures]
    for earlier, later in itertools.pairwise(timelines):
        assert max(span.end_s for span in earlier) <= min(span.start_s for span in later)


def test_a_policy_that_waits_keeps_the_other_searches_going(device, meeting):
    def policy(measure):
        return min(measure(ConfigSet.read(configs=meeting).configs), key=lambda trial: trial.ms).config

    other = submit(add, (*vectors(device), 1), meeting)
    own = submit(add, (*vectors(device), 2), meeting, SearchOptions(policy=policy))
    assert [statuses(each.result().result) for each in (own, other)] == [["ok"] * 4] * 2


def test_a_cancelled_search_gives_its_workers_back(device):
    endless = [triton.Config({"BLOCK": block, "FAULT": "endless"}) for block in (64, 128)]
    quick, stuck = submit(double, vectors(device, 100), blocks(64)), submit(double, vectors(device), endless)
    quick.result()
    stuck.cancel()
    with pytest.raises(CancelledError):
        stuck.result()
    assert statuses(tune_double(vectors(device))) == ["ok"] * 3


def test_a_search_with_no_room_for_copies_waits_for_the_other(device, monkeypatch):
    first = submit(double, vectors(device, 100), blocks())
    is_first_done = first.done
    monkeypatch.setattr(
        KernelCall, "lack_of_room", lambda self: None if is_first_done() or 100 in self.study_key.sizes else "full"
    )
    assert statuses(submit(double, vectors(device, 200), blocks()).result().result) == ["ok"] * 3


def test_a_search_that_fails_does_not_keep_the_tensors_alive(device):
    args = vectors(device)
    alive = weakref.ref(args[0])
    gc.disable()
    try:
        with contextlib.suppress(smarttune.TuningError):
            tune_double(args, configs=[triton.Config({"BLOCK": 1024, "FAULT": "overruns"})])
            pytest.fail("the only config writes out of bounds")
        del args
        assert alive() is None
    finally:
        gc.enable()


def test_a_search_cannot_start_inside_one_that_holds_workers(device):
    def grid(meta):
        if SESSION.engine.turns.on(place):
            tune_double(vectors(device, 100))
        return over_n(meta)

    place = Inputs.read({"x": vectors(device)[0]}, "device", None, Checks()).machine.place
    result = smarttune.optimize(double, vectors(device), grid, configs=blocks())
    assert sum("cannot be started from inside" in (trial.error or "") for trial in result.trials) == 2


@pytest.fixture
def builds(monkeypatch):
    """The function and the answer of each build that a worker has run."""
    found, finish = [], Builds._finish

    def note(table, build, result):
        found.append((build.task.function.__name__, result.answer))
        finish(table, build, result)

    monkeypatch.setattr(Builds, "_finish", note)
    return found


def test_32_searches_that_are_submitted_together_compile_each_binary_once(device, empty_cache, builds):
    jobs = [submit(double, vectors(device, 16 * (2 + at)), blocks(256, 512), top_k=1) for at in range(32)]
    assert [statuses(job.result().result) for job in jobs] == [["ok"] * 2] * 32
    assert [answer.cached for name, answer in builds if name == "compile_job"] == [False, False]
    assert len(builds) <= 2 + (device == "cuda")
    assert len(list(empty_cache.glob("*/double.cubin"))) == 2


def test_searches_in_many_threads_and_in_the_background_share_their_builds(launch_device, empty_cache, builds):
    blocking, behind = (autotuned(triton.jit(double.fn), mode=mode) for mode in ("tune", "background"))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: doubles(blocking if n % 32 else behind, launch_device, n), range(32, 160, 16)))
    assert smarttune.wait(60) and len(blocking.cache) == len(behind.cache) == 4
    assert sum(not answer.cached for name, answer in builds if name == "compile_job") == 3


def test_the_copies_of_several_searches_stay_loaded(device, monkeypatch, tmp_path):
    def count_loads(share):
        monkeypatch.setattr(on_device, "RESIDENT_SHARE", share)
        loads.clear()
        # The searches take turns only while they wait for the compiler. It is held until all three have loaded.
        monkeypatch.setattr(Builds, "_may_start", lambda *args: (len(loads) >= 3 or not share) and may_start(*args))
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / str(share)))
        options = SearchOptions(resume=False)
        for job in [submit(double, vectors(device, n), blocks(), options, top_k=1) for n in (48, 64, 80)]:
            assert statuses(job.result().result) == ["ok"] * 3
        return max(map(len, loads))

    tune_double(vectors(device))
    loads, open_task, may_start = [], KernelCall.open_task, Builds._may_start
    monkeypatch.setattr(KernelCall, "open_task", lambda call, kept: loads.append(kept) or open_task(call, kept))
    monkeypatch.setattr(KernelCall, "is_device_crowded", lambda call: False)
    assert (count_loads(0.1), count_loads(0.0)) == (2, 0)


def test_the_callers_process_fits_its_model_without_scikit_learn(tmp_path):
    source = """
        import sys
        from smarttune.engine.session import SESSION
        from smarttune.search.compile_model import CompileModel, Observation, load_prior
        from smarttune.search.features import Encoder
        from smarttune.search.space import Space

        space = Space.of_values({"A": range(1, 9)})
        model = CompileModel(Encoder(space), load_prior(), fitter=SESSION.engine.regressor.fit)
        for point in space.points:
            model.observe(Observation(point, 2.0 ** point[0]))
        model.refit()

        def steps(job):
            while model.version < 2:
                yield 0.01

        SESSION.engine.start(steps).result()
        seconds = model.predict(Encoder(space)(space.points))
        print(seconds[-1] > 20 * seconds[0], "sklearn" in sys.modules)
    """
    assert run_script(tmp_path, source)[0].split() == ["True", "False"]


@pytest.mark.gpu
def test_a_timer_that_only_calls_tritons_is_not_run_again_once_it_has_agreed(whole_gpu):
    def passing_on(call, quantiles):
        calls.append("passing on")
        return triton.testing.do_bench(call, warmup=1, rep=10, quantiles=quantiles)

    def doing_more(call, quantiles):
        calls.append("doing more")
        call()
        return triton.testing.do_bench(call, warmup=1, rep=10, quantiles=quantiles)

    calls = []
    for timer in (passing_on, doing_more):
        tuner = autotuned(configs=blocks(512, 1024, 2048), do_bench=timer)
        for n in (1 << 24, 1 << 25):
            doubles(tuner, "cuda", n)
    assert calls.count("passing on") == 1 and calls.count("doing more") >= 3


def only_the_fault_fails_in_a_batch(tune, args, fault, monkeypatch):
    configs = [*blocks(64, 128), triton.Config({"BLOCK": 1024, "FAULT": fault}), *blocks(256, 512)]
    sizes, start = [], TimingQueue.start
    monkeypatch.setattr(TimingQueue, "start", lambda queue, trials: sizes.append(len(trials)) or start(queue, trials))
    # Nothing is timed until all are compiled.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", smarttune.TuningWarning)
        result = tune(args, configs=configs, workers=5, overlap=False, top_k=1)
    assert max(sizes) > 1
    assert statuses(result) == sorted(["ok"] * 4 + ["wrong_result" if fault == "wrong" else "launch_error"])
    assert faulty(result)[fault].status != "ok"
    return result


@pytest.mark.parametrize("fault", ["wrong", "overruns", "wild"])
def test_a_fault_among_configs_that_are_timed_in_a_batch_is_its_own(device, fault, monkeypatch):
    only_the_fault_fails_in_a_batch(tune_double, vectors(device), fault, monkeypatch)


@pytest.mark.parametrize("fault", ["wrong", "wild"])
def test_a_functions_batch_sorts_out_missing_binaries_and_faults(device, fault, empty_cache, monkeypatch):
    tune = functools.partial(smarttune.optimize, doubled)
    result = only_the_fault_fails_in_a_batch(tune, vectors(device)[:1], fault, monkeypatch)
    assert all(trial.registers for trial in result.trials if trial.status == "ok")


def test_a_background_search_may_compute_its_expected_values_with_another_tuned_kernel(launch_device, one_finalist):
    def expected(x, n):
        out = torch.empty_like(x)
        reference[over_n](x, out, n)
        return {"out": out}

    reference = autotuned(triton.jit(double.fn), configs=blocks(64, 128), mode="background")
    tuner = autotuned(configs=blocks(256, 512), mode="background", expected=expected)
    doubles(tuner, launch_device)
    assert smarttune.wait(60)
    assert len(tuner.cache) == len(reference.cache) == 1
