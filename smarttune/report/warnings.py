"""The warnings with which a search ends."""

from collections.abc import Iterable, Sequence

from smarttune.core.config import format_config
from smarttune.core.errors import log_warning, warn, warn_or_log
from smarttune.core.trial import Status, Trial


def report_compile_errors(kernel: str, trials: Sequence[Trial], *, warns: bool) -> None:
    """It `warns` where Triton's own tuner would have raised, and logs where configs are expected to be refused."""
    failed = [trial for trial in trials if trial.status is Status.COMPILE_ERROR and not trial.resumed]
    # A static assertion is how a kernel's author rules configs out on purpose.
    if failed := [trial for trial in failed if "CompileTimeAssertionFailure" not in (trial.error or "")]:
        message = f"{len(failed)} of {len(trials)} configs of {kernel} failed to compile, such as {_example(failed)}"
        (warn_or_log if warns else log_warning)(message)


def warn_about_results(kernel: str, trials: Sequence[Trial], doubt: str, disputed: Sequence[str]) -> None:
    """`doubt` is why the check cannot vouch for the winner, and `disputed` has the outputs that are at issue."""

    def count(some: Sequence[Trial]) -> str:
        return f"{len(some)} of {len(trials)} configs of {kernel}"

    if troubled := [trial for trial in trials if trial.had_host_trouble]:
        warn_or_log(
            f"{count(troubled)} met trouble with the host, so no winner is stored and the next run tries them again. "
            f"One is {_example(troubled)}"
        )
    if failed := [trial for trial in trials if trial.is_baseline and trial.status not in (Status.OK, Status.SKIPPED)]:
        warn(f"the baseline of {kernel} ended as {failed[0].status}, so there is no speedup. It is {_example(failed)}")
    rejected = [trial for trial in trials if trial.status is Status.WRONG_RESULT and not trial.is_baseline]
    if wrong := [trial for trial in rejected if not trial.differing]:
        warn(f"{count(wrong)} give wrong results and cannot win, such as {_example(wrong)}")
    if differing := [trial for trial in rejected if not set(trial.differing) <= set(disputed)]:
        outputs = [name for trial in differing for name in trial.differing]
        warn(
            f"the output of {count(differing)} differs from the others', so they cannot win. "
            f"One is {_example(differing)}. {_advice(kernel, outputs)}"
        )
    if disputed:
        warn(
            f"the winner of {kernel} may be wrong, because {doubt}. It was chosen from the configs that agree with "
            f"the baseline, or else with the largest group, or else with the list's first. {_advice(kernel, disputed)}"
        )
    elif doubt:
        warn(f"the winner of {kernel} may be wrong, because {doubt}")


def _example(trials: Sequence[Trial]) -> str:
    return f"{format_config(trials[0].config)}: {trials[0].error}"


def _advice(kernel: str, outputs: Iterable[str]) -> str:
    # Arguments that share their memory are compared as one, under the name "a and b".
    names = dict.fromkeys(name for output in outputs for name in output.split(" and "))

    def rules(rule: str) -> str:
        return "{" + ", ".join(f'"{name}": {rule}' for name in names) + "}"

    tolerance, exemption = rules('{"rtol": 0.05}'), rules("False")
    return (
        "Pass expected= to show which configs are right. If the difference is intended, give a tolerance, as in "
        f"check={tolerance}, or a function that returns what must agree. Only for scratch memory that nothing reads, "
        f'write check={exemption}, or install(check={{"{kernel}": {exemption}}}).'
    )
