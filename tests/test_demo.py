import os
import pty
import shutil
import subprocess
import sys

import pytest

from tests.kernel.parts import ROOT


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_installed_copy_outside_the_checkout(tmp_path, source):
    copy = tmp_path / "copy"
    shutil.copytree(ROOT / "smarttune", copy / "smarttune", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    pip, build = [sys.executable, "-m", "pip", "-q"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "git":
        git = ["git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add the package"]):
            subprocess.run([*git, *command], check=True)
        package = f"git+file://{copy}"
    else:
        subprocess.run([*pip, "wheel", *build, "-w", tmp_path, copy], check=True)
        package = next(tmp_path.glob("*.whl"))
    subprocess.run([*pip, "install", *build, "--target", tmp_path / "site", package], check=True)
    shutil.rmtree(copy)
    variables = {
        "PYTHONPATH": str(tmp_path / "site"),
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = ["site/bin/smarttune", "demo", "--max-trials", "2"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True, check=True)
    assert "No GPU here" in done.stdout
    assert 'triton.Config({"BLOCK_M": ' in done.stdout
    assert any(str(tmp_path / "site") in path.read_text() for path in (tmp_path / "triton").glob("*/matmul.ttir"))
    assert list((tmp_path / "triton").glob("*/matmul.cubin"))


def test_a_terminal_gets_a_progress_bar_and_the_summary():
    reader, terminal = pty.openpty()
    source = "from tests.kernel.parts import *; tune_double(vectors('cpu'))"
    process = subprocess.Popen(
        [sys.executable, "-c", source], cwd=ROOT, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}, stderr=terminal
    )
    os.close(terminal)
    shown = b""
    while b"timing the top k again" not in shown:
        shown += os.read(reader, 1 << 16)
    assert process.wait() == 0
    os.close(reader)
    assert b"tuning double" in shown
    assert b"3/3" in shown
    assert b'triton.Config({"BLOCK": ' in shown
