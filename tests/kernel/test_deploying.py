"""A program is tuned once, and then starts in new processes from its record, an export or a bundle."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
import triton

import smarttune
from smarttune.cli import main
from smarttune.store.bundles import Bundle
from tests.kernel import cuda_stand_in
from tests.kernel.parts import run_script

pytestmark = pytest.mark.contract
PROGRAM = "import logging; logging.basicConfig(level='INFO'); from tests.kernel.deployed import main; main()"


class Deployment:
    """The store and the cache of a tuning run with the sizes 2048 and 4096, and the two exports of that."""

    def __init__(self, folder):
        self.folder = folder
        self.driver = {} if torch.cuda.is_available() else cuda_stand_in.build(folder)
        self.caches = {"SMARTTUNE_DIR": str(folder / "store"), "TRITON_CACHE_DIR": str(folder / "cache")}
        self.caches |= {"SMARTTUNE_WORKERS": "2", "TRITON_DEFAULT_FP_FUSION": "1"}
        assert self.run(folder, "2048", "4096", **self.caches)[0]["searches"] == 1
        self.notes = self.export("app.bundle", "--format", "bundle")
        self.export("winners.json")

    def run(self, folder, *calls, **environment):
        output, log = run_script(folder, PROGRAM, *calls, **self.driver | environment)
        return json.loads(output), log

    def export(self, name, *options):
        command = [sys.executable, "-m", "smarttune", "export", str(self.folder / name), *options]
        environment = os.environ | self.driver | self.caches
        return subprocess.run(command, env=environment, check=True, capture_output=True, text=True).stderr


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    # As for each test, the variables that Inductor has set for the whole process are removed.
    with pytest.MonkeyPatch.context() as patch:
        for name in ("TRITON_PTXAS_PATH", "TRITON_LIBDEVICE_PATH"):
            patch.delenv(name, raising=False)
        return Deployment(tmp_path_factory.mktemp("tuned"))


@pytest.fixture
def deployed(launch_device, empty_cache, tuned):
    return tuned


@pytest.mark.parametrize("source", ["store", "export"])
def test_a_new_node_compiles_the_recorded_launches_ahead(deployed, source, tmp_path, empty_store):
    if source == "store":
        shutil.copytree(deployed.folder / "store", empty_store)
    winners = {"SMARTTUNE_WINNERS": str(deployed.folder / "winners.json")} if source == "export" else {}
    report, log = deployed.run(tmp_path, "2048", **winners)
    assert report["searches"] == 0 and not report["errors"]
    # Triton 3.6 also builds a launcher for each.
    assert f"compiling ahead {6 if triton.__version__.startswith('3.6') else 3} builds" in log


def test_a_bundle_serves_every_way_of_a_size_with_no_compiler_and_nothing_to_write_to(deployed, tmp_path):
    assert "1 winner and 9 binaries written" in deployed.notes and "lacks" not in deployed.notes
    moved = shutil.copy(deployed.folder / "app.bundle", tmp_path / "moved here.bundle")
    (file := tmp_path / "file").touch()
    nowhere = dict.fromkeys(["SMARTTUNE_DIR", "TRITON_CACHE_DIR"], str(file / "below"))
    calls = "2048", "1000", "1", "48", "2048,32", "2048,32", "2048"
    report, log = deployed.run(
        tmp_path, *calls, SMARTTUNE_WINNERS=str(moved), SMARTTUNE_MODE="strict", CC="false", **nowhere
    )
    assert report["compiled"] == [] and report["searches"] == 0 and "TuningWarning" not in log
    # The step has never varied, so it is the one argument that can make a call new.
    first, second = report["errors"]
    assert first == second and "add_size would have to be compiled: step is an i32 that is a multiple of 16" in first


def test_a_bundle_for_another_triton_is_a_miss_that_says_why(deployed, tmp_path):
    variables = {"SMARTTUNE_WINNERS": str(deployed.folder / "app.bundle"), "TRITON_DISABLE_LINE_INFO": "1"}
    report, log = deployed.run(tmp_path, "2048", SMARTTUNE_MODE="frozen", **variables)
    assert "double" in report["compiled"] and not report["errors"]
    assert log.count("no bundled binary can be used") == 1 and "app.bundle is for another Triton" in log


def test_a_kernel_that_triton_cannot_hash_raises_and_is_not_compiled(deployed, tmp_path, empty_cache):
    source = """
        import functools, pytest, torch, triton, triton.language as tl, smarttune
        from tests.kernel import cuda_stand_in
        smarttune.install()
        unsupported = functools.partial(print)
        @triton.jit
        def kernel(x, FLAG: tl.constexpr):
            if FLAG:
                unsupported()
        with pytest.raises(RuntimeError, match="Unsupported function referenced"):
            kernel[(1,)](torch.ones(1, device=cuda_stand_in.activate()), False)
    """
    run_script(tmp_path, source, **deployed.driver)
    assert not list(empty_cache.glob("*/*.cubin"))


def test_exporting_again_keeps_all_of_a_bundle_and_gives_the_same_bytes(deployed, tmp_path, capsys):
    path = shutil.copy(deployed.folder / "app.bundle", tmp_path)
    assert main(["export", path, "--format", "bundle"]) == 0
    assert (tmp_path / "app.bundle").read_bytes() == (deployed.folder / "app.bundle").read_bytes()
    os.rename(path, other := str(tmp_path / "app.json"))  # noqa: PTH104
    assert main(["export", other]) == 2 and "whose binaries --format json would lose" in capsys.readouterr().err


def test_neither_a_record_nor_an_export_has_a_string_argument_or_a_path(deployed):
    (record,) = (deployed.folder / "store" / "launches").iterdir()
    with zipfile.ZipFile(deployed.folder / "app.bundle") as bundle:
        texts = (
            record.read_text(),
            (deployed.folder / "winners.json").read_text(),
            bundle.read("binaries.json").decode(),
        )
    for text in texts:
        assert "KIND" in text and "relu" not in text and str(deployed.folder) not in text


@pytest.mark.parametrize("damage", ["cut off", "flipped", "no start", "line breaks", "other zip"])
def test_a_damaged_bundle_gets_a_clear_error_and_is_not_replaced(deployed, damage, tmp_path, capsys):
    content = (deployed.folder / "app.bundle").read_bytes()
    middle = len(content) // 2
    path = tmp_path / "app.bundle"
    damaged = {
        "cut off": content[:middle],
        "flipped": content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :],
        "no start": content[1:],
        "line breaks": content.replace(b"\n", b"\r\n"),
        "other zip": content[:-81],
    }[damage]
    path.write_bytes(damaged)
    assert Bundle(deployed.folder / "app.bundle").binaries
    with pytest.raises(smarttune.TuningError, match=r"app\.bundle is damaged"):
        smarttune.load_winners(path)
    assert main(["export", str(path), "--format", "bundle"]) == 2 and path.read_bytes() == damaged
