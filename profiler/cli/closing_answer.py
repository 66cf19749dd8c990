"""The brief answer that `profiler run` prints when its job ends, from a process of its own."""

import contextlib
import json
import sys
import time
from pathlib import Path

from profiler.analysis.captured_runs import add_captures_to_runs
from profiler.analysis.loading.collect import analyse
from profiler.analysis.summary import Summary
from profiler.common.errors import ProfilerError
from profiler.common.logs import log
from profiler.common.units import ranks_label
from profiler.records.control import JobChannel
from profiler.report import brief, console
from profiler.storage import file_systems
from profiler.storage.layout import MONITOR_FOLDER

# Other ranks may still be publishing their traces.
_MAX_WAIT_SECONDS, _POLL_SECONDS = 10, 0.5


def summarise_run(save_path: str, run: str) -> Summary:
    """The save_path may hold many earlier runs, which are not read."""
    summary = Summary(captures=[])
    with contextlib.suppress(OSError, ProfilerError):
        names = sorted(
            (name for name in file_systems.list_names(save_path) if name.startswith(f"{run}_")),
            key=lambda name: (len(name), name),
        )
        captures = [capture for name in names[-2:] for capture in analyse(f"{save_path}/{name}", processes=1).captures]
        # The job may have ended in the middle of the latest.
        whole = [capture for capture in captures if not any(rank.partial for rank in capture.ranks)]
        summary.captures = (whole or captures)[-1:]
    with contextlib.suppress(OSError, ProfilerError):
        monitored = analyse(f"{save_path}/{MONITOR_FOLDER}/{run}")
        summary.runs, summary.wall_clock = monitored.runs, monitored.wall_clock
    return add_captures_to_runs(summary)


def _awaited_ranks(summary: Summary, control: Path, run: str) -> list[int]:
    """Those whose traces can still come. A rank that writes to another host's disk has left no status here."""
    missing = {rank for capture in summary.captures for rank in capture.missing_ranks}
    missing |= {bad.rank for capture in summary.captures for bad in capture.unreadable if bad.rank is not None}
    statuses = JobChannel(control, run).read_statuses() if missing else {}
    # Without the monitor no rank leaves one, and so nothing is known of them.
    return sorted(rank for rank in missing if not statuses or (rank in statuses and statuses[rank].alive))


def main(argument: str) -> None:
    """`argument` is the save_path, the control folder and the run, as JSON."""
    save_path, control, run = json.loads(argument)
    deadline = time.monotonic() + _MAX_WAIT_SECONDS
    with contextlib.suppress(KeyboardInterrupt):
        summary = summarise_run(save_path, run)
        if ranks := _awaited_ranks(summary, Path(control), run):
            log.info("Waiting up to %d s for the trace of %s.", _MAX_WAIT_SECONDS, ranks_label(ranks).lower())
        is_waiting = any(capture.missing_ranks or capture.unreadable for capture in summary.captures)
        while is_waiting:
            # A rank's last status comes after its traces, so one more reading follows it.
            is_waiting = bool(_awaited_ranks(summary, Path(control), run)) and time.monotonic() < deadline
            time.sleep(_POLL_SECONDS if is_waiting else 0)
            summary = summarise_run(save_path, run)
        screen = console.new_console(sys.stderr)
        screen.print()
        brief.render(summary, screen)
