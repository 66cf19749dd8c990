"""
A job's wall clock as a bar, for a terminal.

Terminal output in which names from traces stay text: no markup, and no escape codes.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from profiler.analysis.findings.whole_job import ACTIVITY_NAMES, part_text, wall_clock_headline
from profiler.analysis.summary import WallClock
from profiler.common.units import seconds_text

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_PIPE_WIDTH = 150


def strip_control_codes(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def plain(text: str, style: str = "") -> Text:
    return Text(strip_control_codes(text), style)


def new_console(stream: TextIO | None = None) -> Console:
    stream = stream or sys.stdout
    width = None if stream.isatty() else _PIPE_WIDTH
    # In a notebook, rich would display its output there and write nothing.
    return Console(file=stream, markup=False, highlight=False, emoji=False, width=width, force_jupyter=False)


def say(console: Console, text: str, style: str = "") -> None:
    """One line, left for the terminal to wrap, so that paths can be copied and sentences searched for."""
    console.print(plain(text, style), soft_wrap=True)


def new_table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True, header_style="bold")
    for index, header in enumerate(headers):
        table.add_column(plain(header), justify="left" if index < text_columns else "right", overflow="fold")
    for row in rows:
        table.add_row(*(plain(cell if len(cell) <= 70 else cell[:67] + "...") for cell in row))
    return table


_WIDTH, _MIN_SHARE = 60, 0.01
# Each activity has a letter of its own, so the bar can be read without colour.
_MARKS = {
    "training": ("#", "green"),
    "startup": ("s", "yellow"),
    "lost": ("x", "red"),
    "down": ("_", "red"),
    "evaluation": ("e", "blue"),
    "checkpoint": ("c", "magenta"),
    "first_batch": ("b", "yellow"),
    "compile": ("k", "cyan"),
    "stall": ("!", "red"),
    "profiling": ("p", "dim"),
    "idle": ("i", "dim"),
    "other": (".", "dim"),
}


def render_wall_clock(clock: WallClock, console: Console) -> None:
    if not clock.total_seconds:
        return
    say(console, wall_clock_headline(clock), "bold")
    shares = {activity: clock.seconds_in(activity) / clock.total_seconds for activity in ACTIVITY_NAMES}
    bar, reached = Text(), 0.0
    for activity, share in shares.items():
        mark, style = _MARKS[activity]
        reached += share
        bar.append(mark * (round(reached * _WIDTH) - len(bar)), style)
    console.print(bar)
    for activity, share in sorted(shares.items(), key=lambda pair: -pair[1]):
        if share >= _MIN_SHARE:
            largest = next(part for part in clock.parts if part.activity == activity)
            place = f", most of all {part_text(largest)}" if largest.where or largest.detail else ""
            place = f", most of all at {largest.where}" if activity == "compile" and largest.where else place
            time = seconds_text(share * clock.total_seconds)
            say(console, f"{_MARKS[activity][0]} {share:4.0%} {time:>9}  {ACTIVITY_NAMES[activity]}{place}")
    if len(clock.attempts) > 1:
        states = ("no record" if one.last_step is None else one.state for one in clock.attempts[-12:])
        say(console, f"Attempts: {', '.join(states)}.")
