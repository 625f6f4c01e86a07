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


def warn_about_results(kernel: str, trials: Sequence[Trial], undecided: Sequence[str], unstable: Sequence[str]) -> None:
    """`undecided` outputs had no majority in the vote, and `unstable` ones vary between launches of every config."""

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
    if differing := [trial for trial in rejected if trial.differing]:
        outputs = [name for trial in differing for name in trial.differing]
        warn(
            f"the output of {count(differing)} differs from the others', so they cannot win. "
            f"One is {_example(differing)}. If it may differ, {_how_to_exempt(kernel, outputs)}"
        )
    if undecided:
        warn(
            f"the configs of {kernel} disagree on {', '.join(undecided)} with no clear majority, so that output is not "
            f"checked. If it should not depend on the config, pass expected=. If it may, "
            f"{_how_to_exempt(kernel, undecided)}"
        )
    if unstable:
        warn(
            f"{', '.join(unstable)} of {kernel} differs from launch to launch with every config, which may be a race. "
            f"If that is meant, {_how_to_exempt(kernel, unstable)}"
        )


def _example(trials: Sequence[Trial]) -> str:
    return f"{format_config(trials[0].config)}: {trials[0].error}"


def _how_to_exempt(kernel: str, outputs: Iterable[str]) -> str:
    # Arguments that share their memory are compared as one, under the name "a and b".
    names = dict.fromkeys(name for output in outputs for name in output.split(" and "))
    rules = "{" + ", ".join(f'"{name}": False' for name in names) + "}"
    return (
        f'write check={rules}, or install(check={{"{kernel}": {rules}}}). '
        "In place of False, a tolerance or a function keeps it checked."
    )
