"""Two captures compared, for a terminal."""

from rich.console import Console

from profiler.analysis.diff import Change, Diff
from profiler.analysis.wording import duration
from profiler.report.console import new_table, say

MAX_ROWS = 10


def render(diff: Diff, console: Console) -> None:
    step = diff.step
    verdict = "slower" if step.change_us > 0 else "faster" if step.change_us < 0 else "different"
    say(console, f"A: {diff.before}", "dim")
    say(console, f"B: {diff.after}", "dim")
    say(
        console,
        f"A step is {abs(step.change_percent or 0):.1f}% {verdict}: {duration(step.before_us)} -> "
        f"{duration(step.after_us)}.",
        "bold",
    )
    for title, changes in {
        "Step": diff.steps,
        "Phase": diff.phases,
        "Operator (self host time)": diff.operators,
        "Kernel": diff.kernels,
    }.items():
        if rows := [_row(change) for change in changes if change.before_us or change.after_us][:MAX_ROWS]:
            console.print()
            console.print(new_table([title, "A", "B", "Change", "%"], rows))


def _row(change: Change) -> list[str]:
    percent = "new" if change.change_percent is None else f"{change.change_percent:+.1f}"
    return [
        change.name,
        duration(change.before_us),
        duration(change.after_us),
        "+" * (change.change_us > 0) + duration(change.change_us),
        percent,
    ]
