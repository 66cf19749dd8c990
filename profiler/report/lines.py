"""Print the job's costliest lines."""

from rich.console import Console

from profiler.analysis.summary import CaptureSummary, Lines, MonitoredRun
from profiler.report.console import say

_MAX_LINES = 5


def render_lines(answer: Lines | CaptureSummary | MonitoredRun, console: Console, max_lines: int = _MAX_LINES) -> None:
    """Print the costliest lines of an answer, if it has any."""
    for line in answer.lines[:max_lines]:
        say(console, f"{line.share:5.0%}  {line.where}")
