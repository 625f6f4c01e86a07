"""What a compile worker runs while the IR model's data is recorded."""

import json
import pickle
import resource
from pathlib import Path

from smarttune.triton_compat.compile_worker import CompileJob, unpack
from smarttune.triton_compat.compiler import compile_kernel


def cpu_seconds() -> float:
    """With ptxas. Other work on the host changes this less than it changes the wall time."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def compile_and_watch(job: CompileJob, report: str, to_the_end: bool) -> float | None:
    """Gives the seconds, or None after an error. The TTGIR goes into the file `report`, so that it survives a kill."""

    def before_llvm(ttgir: str) -> None:
        Path(report).write_text(json.dumps({"ttgir": ttgir, "before_llir_s": cpu_seconds() - began}))
        if not to_the_end:
            raise StopIteration

    job.environment.apply()
    kernel, spec, began = unpack(job.kernel), pickle.loads(job.specialisation), cpu_seconds()
    try:
        compile_kernel(kernel, spec, job.target, before_llvm=before_llvm)
    except Exception as error:
        if not isinstance(error, StopIteration):
            return None
    return cpu_seconds() - began
