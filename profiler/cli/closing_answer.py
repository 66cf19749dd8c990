"""The brief answer that `profiler run` prints when its job ends, from a process of its own."""

import contextlib
import json
import sys
import time

from profiler.analysis.captured_runs import add_captures_to_runs
from profiler.analysis.loading.collect import analyse
from profiler.analysis.summary import Summary
from profiler.errors import ProfilerError
from profiler.report import brief, console
from profiler.store import places
from profiler.store.layout import MONITOR_FOLDER

# Other ranks may still be publishing their traces.
_MOST_WAIT_SECONDS, _POLL_SECONDS = 30, 0.5


def summarise_run(save_path: str, run: str) -> Summary:
    """The save_path may hold many earlier runs, which are not read."""
    summary = Summary(captures=[])
    with contextlib.suppress(OSError, ProfilerError):
        names = sorted(
            (name for name in places.list_names(save_path) if name.startswith(f"{run}_")),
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


def main(argument: str) -> None:
    """`argument` is the save_path and the run, as JSON."""
    save_path, run = json.loads(argument)
    deadline = time.monotonic() + _MOST_WAIT_SECONDS
    with contextlib.suppress(KeyboardInterrupt):
        summary = summarise_run(save_path, run)
        while any(one.missing_ranks or one.unreadable for one in summary.captures) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            summary = summarise_run(save_path, run)
        screen = console.new_console(sys.stderr)
        screen.print()
        brief.render(summary, screen)
