import shutil
import sys
from xml.etree import ElementTree

import pytest

import smarttune
from smarttune.cli import main
from smarttune.core.trial import GPU_LANE
from smarttune.store.studies import StudyReader
from tests.kernel.parts import tune_double, vectors, with_faults
from tests.test_dashboard import store_search
from tests.test_formats import SAMPLE

PNG = b"\x89PNG"


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))


def test_a_results_sheet_data_frame_and_html(tmp_path):
    result = tune_double(vectors("cpu"), configs=with_faults("endless", "<b>"), compile_timeout=4)
    figure = result.plot(tmp_path / "sheet.png")
    assert (tmp_path / "sheet.png").read_bytes()[:4] == figure._repr_png_()[:4] == PNG
    axes = {each.get_title(): each for each in figure.axes}
    times = [trial.ms for trial in result.trials if trial.ms]
    readings, best = axes["Best time so far"].lines
    assert (sorted(readings.get_ydata()), best.get_ydata()[-1]) == (sorted(times), min(times))
    bars = {each.get_label(): len(each) for each in axes["Compile workers and the GPU"].containers}
    assert bars == {"done": 4 + 4, "killed": 1, "finals": 1}
    (cross,) = axes["Compile workers and the GPU"].lines
    assert list(cross.get_xdata()) == [trial.end_s for trial in result.trials if trial.status == "compile_timeout"]
    compiled, killed, _ = axes["Compile time"].lines
    assert list(compiled.get_xdata()) == [trial.predicted_compile_s for trial in result.trials if trial.ms]
    assert killed.get_ydata()[0] >= 4

    frame = result.to_dataframe()
    assert list(frame.BLOCK) == [trial.config["BLOCK"] for trial in result.trials]
    assert frame.loc[frame.final_ms.idxmin(), "BLOCK"] == result.best_config.kwargs["BLOCK"]
    assert list(frame[frame.ms.isna()].status) == ["compile_timeout"]

    text = "".join(ElementTree.fromstring(result._repr_html_()).itertext())
    assert all(part in text for part in ("no GPU timing", "triton.Config(", "<b>", "1 compile_timeout", "finals"))
    with pytest.raises(smarttune.TuningError, match="cannot write"):
        result.plot(tmp_path / "no" / "sheet.png")


def test_no_lane_of_a_stored_timeline_does_two_things_at_once():
    result = store_search(2048)
    (study,) = StudyReader().changed()
    spans = study.timeline.spans
    assert {span.lane for span in spans} == {GPU_LANE, *range(15)}
    assert [span.outcome for span in spans] == [span.outcome for span in result._timeline.spans]
    for lane in range(GPU_LANE, 15):
        moments = [moment for span in spans if span.lane == lane for moment in (span.start_s, span.end_s)]
        assert moments == sorted(moments)


def test_a_run_with_nothing_new_keeps_the_stored_timeline():
    first, again = tune_double(vectors("cpu")), tune_double(vectors("cpu"))
    assert again.study.user_attrs["timeline"] == first._timeline.to_json() != again._timeline.to_json()


def test_show_plots_the_latest_study_that_fits(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["show", "--plot"]) == 1
    store_search(512)
    store_search(1024)
    assert main(["show", "--plot"]) == main(["show", "matmul(M=512*", "--plot", "other.png"]) == 0
    latest, other = capsys.readouterr().out.splitlines()
    assert latest.startswith("smarttune.png: matmul(M=1024")
    assert other.startswith("other.png: matmul(M=512")
    assert (tmp_path / "smarttune.png").read_bytes()[:4] == PNG


def test_a_study_without_a_timeline_is_still_drawn(tmp_path, empty_store):
    shutil.copytree(SAMPLE / "store", empty_store)
    assert main(["show", "--plot", str(tmp_path / "sheet.png")]) == 0


@pytest.mark.parametrize(
    ("command", "module", "extra"),
    [(["show", "--plot"], "matplotlib", "plots"), (["dashboard"], "optuna_dashboard", "dashboard")],
)
def test_a_missing_extra_names_its_install_command(monkeypatch, capsys, command, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert main(command) == 1
    assert f"pip install 'smarttune[{extra}]'" in capsys.readouterr().err
