"""A job's wall clock as a bar, for a terminal."""

from rich.console import Console
from rich.text import Text

from profiler.analysis.summary import WallClock
from profiler.figures import seconds_text
from profiler.report.console import say
from profiler.report.wording.whole_job import ACTIVITIES, headline, part_text

_WIDTH, _LEAST_SHARE = 60, 0.01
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
    say(console, headline(clock), "bold")
    shares = {activity: clock.seconds_in(activity) / clock.total_seconds for activity in ACTIVITIES}
    bar, reached = Text(), 0.0
    for activity, share in shares.items():
        mark, style = _MARKS[activity]
        reached += share
        bar.append(mark * (round(reached * _WIDTH) - len(bar)), style)
    console.print(bar)
    for activity, share in sorted(shares.items(), key=lambda pair: -pair[1]):
        if share >= _LEAST_SHARE:
            largest = next(part for part in clock.parts if part.activity == activity)
            place = f", most of all {part_text(largest)}" if largest.where or largest.detail else ""
            place = f", most of all at {largest.where}" if activity == "compile" and largest.where else place
            time = seconds_text(share * clock.total_seconds)
            say(console, f"{_MARKS[activity][0]} {share:4.0%} {time:>9}  {ACTIVITIES[activity]}{place}")
    if len(clock.attempts) > 1:
        states = ("no record" if one.last_step is None else one.state for one in clock.attempts[-12:])
        say(console, f"Attempts: {', '.join(states)}.")
