import json
import math
import multiprocessing
import tempfile
from dataclasses import replace
from pathlib import Path
from wsgiref.util import setup_testing_defaults

import pytest
from hypothesis import given
from hypothesis import strategies as st

import smarttune
from smarttune.core.backend import Launches
from smarttune.core.config import plain
from smarttune.core.keys import StudyKey
from smarttune.core.trial import Span, Status, Timeline, Trial
from smarttune.store import studies
from smarttune.store.format import to_record
from smarttune.store.remote import RemoteStore, apply_changes, files_for
from smarttune.store.store import MAX_PAST_SEARCHES, Store, load_past_searches, save_past_search
from smarttune.store.studies import StudyLog, open_journal

STUDY = StudyKey("kernel", "source", "a GPU", "triton 3.6.0", "device", {"n": 1024}, "specialisation", (1024,))
STORE = Store()


def past_searches(key=STUDY):
    return load_past_searches(STORE.folder_of(key), key)


def open_log(storage=None, values=range(100), store=STORE):
    return StudyLog(store.folder_of(STUDY), STUDY, storage, {"A": [plain(value) for value in values]}, Launches())


def store_trials(*trials, **options):
    log = open_log(**options)
    for trial in trials:
        log.add(trial)
    log.flush()


def timed(value, ms=1.0):
    return Trial({"A": value}, Status.OK, ms, reading_ms=ms, compile_s=0.5, built=True)


def stored(storage=None):
    return open_log(storage).earlier_trials(lambda config: {"A": (1, 2)} if config == {"A": "(1, 2)"} else config)


value = st.one_of(st.integers(-5, 10**6), st.booleans(), st.none(), st.floats(), st.text(max_size=3), st.just((1, 2)))
outcome = st.sampled_from([status for status in Status if status is not Status.SKIPPED])


@given(st.lists(st.lists(st.tuples(value, outcome), min_size=1, max_size=4), min_size=1, max_size=3))
def test_the_latest_result_of_every_config_comes_back_however_the_space_changes(searches):
    with tempfile.TemporaryDirectory() as folder:
        path, latest = Path(folder, "journal"), {}
        for results in searches:
            log = open_log(path, [value for value, _ in results])
            for index, (value, status) in enumerate(results):
                trial = timed(value, 1.0 + index)
                if status is not Status.OK:
                    trial.fail(status, "why")
                log.add(trial)
                # Verdicts are kept only from a search in which some config is valid.
                if status is not Status.WRONG_RESULT or any(each is Status.OK for _, each in results):
                    latest[trial.key] = to_record(trial)
            log.flush()
        assert {trial.key: to_record(trial) for trial in stored(path)} == latest


@given(st.floats(0, 1))
def test_a_journal_cut_anywhere_keeps_its_whole_lines_and_takes_new_ones(share):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "journal")
        store_trials(*map(timed, range(4)), storage=path)
        whole = path.read_bytes()
        content = whole[: int(share * len(whole))]
        path.write_bytes(content)
        kept = sum(b'"reading_ms"' in line and line in content for line in whole.splitlines())
        store_trials(timed(99), storage=path)
        assert [trial.config["A"] for trial in stored(path)] == [*range(kept), 99]


def test_trials_are_written_in_batches_once_a_config_works(empty_store, monkeypatch):
    monkeypatch.setattr(studies, "BATCH_SECONDS", 0.0)
    log = open_log()
    log.add(Trial({"A": 1}, Status.COMPILE_ERROR, error="why"))
    log.flush_if_due()
    assert log.seconds_until_due == math.inf
    log.add(timed(2))
    assert log.seconds_until_due == 0
    assert not list(empty_store.rglob("*.journal"))
    log.flush_if_due()
    monkeypatch.setattr(studies, "BATCH_SECONDS", 1000.0)
    log.add(timed(3))
    log.flush_if_due()
    assert 0 < log.seconds_until_due <= 1000
    assert [trial.config["A"] for trial in stored()] == [1, 2]
    assert [trial.params["A"] for trial in log.finish([timed(3)], None, None).trials] == [1, 2, 3]
    assert log.seconds_until_due == math.inf


def test_a_damaged_journal_is_set_aside(empty_store):
    store_trials(timed(1))
    (path,) = empty_store.rglob("*.journal")
    damaged = b"\0\0\0\n" + path.read_bytes()
    path.write_bytes(damaged)
    with pytest.warns(smarttune.TuningWarning, match="damaged"):
        store_trials(timed(2))
    assert [trial.config for trial in stored()] == [{"A": 2}]
    assert [each.read_bytes() for each in empty_store.rglob("*.damaged-*")] == [damaged]


def write_five(start):
    log = open_log()
    for index in range(start, start + 5):
        log.add(timed(index))
        log.flush()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_many_processes_write_one_study():
    with multiprocessing.get_context("fork").Pool(8) as pool:
        pool.map(write_five, range(0, 40, 5))
    assert sorted(trial.config["A"] for trial in stored()) == list(range(40))


def test_only_the_nearest_readable_past_searches_are_loaded(empty_store):
    for size in (2**power for power in range(20)):
        save_past_search(STORE.folder_of(STUDY), replace(STUDY, key={"n": size}, sizes=(size,)), [timed(size)])
    next(empty_store.rglob("*.jsonl")).with_name("other.jsonl").write_text('{"sizes": ')
    found = past_searches()
    assert len(found) == MAX_PAST_SEARCHES
    assert found[0].trials[0].config == {"A": 1024}
    assert all(64 <= each.sizes[0] <= 16384 for each in found)
    assert past_searches(replace(STUDY, source="edited")) == []


def test_optuna_dashboard_opens_the_journal(empty_store):
    import optuna_dashboard

    store_trials(timed(64), Trial({"A": 32}, Status.COMPILE_ERROR, error="why"))
    application = optuna_dashboard.wsgi(open_journal(next(empty_store.rglob("*.journal"))))
    request = {"PATH_INFO": "/api/studies/0"}
    setup_testing_defaults(request)
    study = json.loads(b"".join(application(request, lambda *_: None)))
    assert study["name"].startswith("kernel(n=1024)")
    shown = [(trial["state"], trial["params"][0]["param_external_value"]) for trial in study["trials"]]
    assert shown == [("Complete", "64"), ("Fail", "32")]


def test_a_long_timeline_fits_an_attribute_of_mysql():
    spans = [Span(at % 31, at / 7, at / 7 + (at == 5) + 0.3, "ok") for at in range(20_000)]
    log = open_log()
    log.add(timed(1))
    study = log.finish([timed(1)] * 3000, None, Timeline(spans, [(at / 7, 1 + 1 / (at + 1)) for at in range(9000)]))
    assert max(len(json.dumps(value)) for value in study.user_attrs.values()) < 65_535
    kept = Timeline.from_json(study.user_attrs["timeline"])
    assert kept.readings[-1][1] == 1 + 1 / 9000
    assert max(span.end_s - span.start_s for span in kept.spans) > 1


@pytest.mark.parametrize("sent", [True, False])
def test_results_from_a_cluster_join_those_appended_meanwhile(empty_store, tmp_path, sent):
    def add(value, store=STORE):
        store_trials(timed(value), store=store)
        save_past_search(store.folder_of(STUDY), STUDY, [timed(value)])

    if sent:
        add(1)
    files = files_for(empty_store, STUDY)
    add(2, remote := RemoteStore(tmp_path / "remote", lambda key: files, STORE))
    add(3)
    assert apply_changes(empty_store, remote.changes())
    for trials in (stored(), past_searches()[0].trials):
        assert sorted(trial.config["A"] for trial in trials) == [1, 2, 3][not sent :]
