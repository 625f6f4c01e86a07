"""Tuning inside programs with threads, forks and children of their own."""

import os
import subprocess
import sys

import pytest

from tests.kernel.parts import ROOT, run_script


def test_eight_first_calls_at_once_after_the_main_thread_has_ended(tmp_path, launch_device):
    source = """
        import multiprocessing, sys, threading
        from tests.kernel.parts import *

        def work(n):
            threading.main_thread().join()
            doubles(autotuned(configs=blocks(128, 256)), sys.argv[1], n)
            sys.stdout.write(f"{len(multiprocessing.active_children())}")

        for n in range(100, 108):
            threading.Thread(target=work, args=(n,)).start()
    """
    assert run_script(tmp_path, source, launch_device) == ("0" * 8, "")


def test_a_child_forked_during_a_launch_can_tune(tmp_path):
    source = """
        import os, threading
        from tests.kernel.parts import *

        inside, forked = threading.Event(), threading.Event()

        def grid(meta):
            inside.set()
            forked.wait()
            return over_n(meta)

        torch.set_num_threads(1)
        threading.Thread(target=lambda: autotuned(configs=blocks(128, 256))[grid](*vectors("cpu"))).start()
        inside.wait()
        if os.fork() == 0:
            doubles(autotuned(), "cpu", 77)
            print("tuned", flush=True)
            os._exit(0)
        forked.set()
        os.wait()
    """
    assert run_script(tmp_path, source, CUDA_VISIBLE_DEVICES="")[0] == "tuned\n"


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 cannot start without its working directory")
def test_workers_run_no_file_of_the_working_directory(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "work" / "random.py").write_text("open('ran', 'w').close()")
    (tmp_path / "script.py").write_text("from tests.kernel.parts import *; tune_double(vectors('cpu'))")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    subprocess.run(
        [sys.executable, "../script.py"], cwd=tmp_path / "work", env=os.environ | {"PYTHONPATH": path}, check=True
    )
    assert [each.name for each in (tmp_path / "work").iterdir()] == ["random.py"]
