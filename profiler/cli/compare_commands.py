"""`profiler compare --command`."""

import contextlib
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from profiler.cli.gate import Gate, leave
from profiler.cli.shared import print_json, tell
from profiler.comparison import rendering
from profiler.comparison.compare import compare_jobs
from profiler.comparison.launch import Command, CommandFailedError
from profiler.comparison.result import JobResult, is_clear
from profiler.comparison.user_files import UserFiles
from profiler.errors import ProfilerError
from profiler.report.console import new_console


@dataclass(frozen=True)
class Gates:
    fail_above: float | None
    expect_faster: float | None
    checks_losses: bool

    @property
    def is_any_set(self) -> bool:
        return self.fail_above is not None or self.expect_faster is not None

    def is_decided(self, result: JobResult) -> bool:
        return self.judge(result)[0] != Gate.CANNOT_TELL if self.is_any_set else is_clear(result)

    def judge(self, result: JobResult) -> tuple[Gate, str]:
        """A step that is short enough for --expect-faster is short enough for --fail-above."""
        if self.expect_faster is None:
            gate, limit = f"--fail-above {self.fail_above:g}", 1 + (self.fail_above or 0) / 100
        else:
            gate, limit = f"--expect-faster {self.expect_faster:g}", 1 - self.expect_faster / 100
            if self.checks_losses and result.losses and result.losses.verdict == "differ":
                return Gate.FAILS, f"{gate} fails: the losses of `{result.name}` differ. To allow that, add --no-check."
        change = f"the step of `{result.name}` changes by {rendering.change_of(result)}"
        if result.low > limit:
            return Gate.FAILS, f"{gate} fails: {change}."
        if result.high > limit:
            return Gate.CANNOT_TELL, f"{gate} cannot tell: {change}. Give more --seconds."
        is_unchecked = self.expect_faster is not None and result.losses and result.losses.verdict != "agree"
        return Gate.PASSES, f"{gate} passes: {change}." + " Its losses were not seen to agree." * bool(is_unchecked)


def run(
    commands: list[Command],
    gates: Gates,
    seconds: float,
    seed: int,
    keep_in: Path | None,
    form: str,
    allows_writes: bool,
) -> None:
    """`form` is `text`, `json` or `markdown`."""
    for command in commands:
        if re.search(r"(?<![\w$])PYTHONPATH=(?!\S*\$\{?PYTHONPATH)", command.text):
            raise ProfilerError(
                f"`{command.name}` replaces PYTHONPATH, through which the comparison reaches the job. Add to it "
                "instead, as in PYTHONPATH=src:$PYTHONPATH"
            )
    if allows_writes:
        writes = "Whatever they write, such as checkpoints, is written."
    else:
        writes = "Files that they change are put back afterwards, and trackers such as W&B are offline."
    tell(f"These commands really run, several times each, until they end or are killed. {writes}")
    with _ending_by_exception(), contextlib.ExitStack() as stack:
        files = None if allows_writes else UserFiles()
        if files:
            stack.callback(files.close, tell)
        temporary = stack.enter_context(tempfile.TemporaryDirectory(prefix="compare-"))
        try:
            captures_folder = str(keep_in or temporary)
            comparison = compare_jobs(commands, seconds, seed, files, captures_folder, gates.is_decided, tell)
        except CommandFailedError as error:
            for line in ["The end of its output:", *(f"  {line}" for line in error.output)] * bool(error.output):
                tell(line)
            raise ProfilerError(str(error)) from None
    for warning in comparison.warnings:
        tell(f"warning: {warning}")
    if form == "json":
        print_json(comparison)
    elif form == "markdown":
        print(rendering.markdown(comparison))
    else:
        rendering.render(comparison, new_console())
    if gates.is_any_set:
        outcomes = [gates.judge(result) for result in list(comparison.results.values())[1:]]
        leave(*min(outcomes, key=lambda one: (Gate.FAILS, Gate.CANNOT_TELL, Gate.PASSES).index(one[0])))


@contextlib.contextmanager
def _ending_by_exception() -> Iterator[None]:
    """So that the jobs are ended first. A second signal must not cut that short."""

    def end(number: int, _frame: object) -> None:
        for one in before:
            signal.signal(one, signal.SIG_IGN)
        sys.exit(128 + number)

    numbers = [one for one in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if signal.getsignal(one) != signal.SIG_IGN]
    before = {number: signal.signal(number, end) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
