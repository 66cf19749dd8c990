"""Two captures or runs compared, for a terminal."""

from rich.console import Console

from profiler.analysis.diff import Change, Diff
from profiler.analysis.snapshot_diff import SnapshotDiff
from profiler.figures import duration, size
from profiler.report.console import new_table, say

MAX_ROWS = 10


def render(diff: Diff, console: Console) -> None:
    say(console, f"A, the baseline: {diff.before}", "dim")
    say(console, f"B: {diff.after}", "dim")
    say(console, diff.verdict, "bold")
    for title, changes in {
        "Cause on the critical path": diff.causes,
        "Place": diff.places,
        "Step": diff.steps,
        "Phase": diff.phases,
        "Operator (self host time)": diff.operators,
        "Kernel": diff.kernels,
    }.items():
        if rows := [_row(change) for change in changes if change.before_us or change.after_us][:MAX_ROWS]:
            console.print()
            console.print(new_table([title, "A", "B", "Change", "%"], rows))


def render_snapshots(diff: SnapshotDiff, console: Console) -> None:
    say(console, f"A, the baseline: {diff.before}", "dim")
    say(console, f"B: {diff.after}", "dim")
    say(console, diff.verdict, "bold")
    for title, changes in {"At the peak": [diff.peak, diff.reserved, *diff.parts], "Holder": diff.holders}.items():
        rows = [
            [
                one.name,
                size(one.before_bytes),
                size(one.after_bytes),
                "+" * (one.after_bytes > one.before_bytes) + size(one.after_bytes - one.before_bytes),
            ]
            for one in changes[:MAX_ROWS]
        ]
        if rows:
            console.print()
            console.print(new_table([title, "A", "B", "Change"], rows))


def _row(change: Change) -> list[str]:
    percent = "new" if change.change_percent is None else f"{change.change_percent:+.1f}"
    return [
        change.name,
        duration(change.before_us),
        duration(change.after_us),
        "+" * (change.change_us > 0) + duration(change.change_us),
        percent,
    ]
