"""`profiler diff`."""

from collections import Counter
from typing import Annotated

import typer

from profiler.analysis.diff import diff_captures
from profiler.cli.shared import Json, load_latest_capture, print_json, tell
from profiler.errors import ProfilerError
from profiler.report import console, diff_terminal


def command(
    before: Annotated[
        str, typer.Argument(metavar="A", help="The baseline: a trace file, a capture folder or a save_path.")
    ],
    after: Annotated[str, typer.Argument(metavar="B", help="What to compare with it.")],
    fail_above: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="Exit with status 1 if B's mean step is slower by more than this."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show what got slower or faster, for each step, operator and kernel."""
    if fail_above is not None and not fail_above >= 0:
        raise ProfilerError(f"--fail-above cannot be {fail_above}: use a percentage, 0 or more.")
    captures = load_latest_capture(before), load_latest_capture(after)
    if len({bool(capture.ranks[0].steps) for capture in captures}) > 1:
        raise ProfilerError(
            "Only one of the two has step marks, so they have no step to compare. Capture both the same way."
        )
    if fail_above is not None and any(rank.is_cut for capture in captures for rank in capture.ranks):
        raise ProfilerError("A trace is cut short, so --fail-above could pass wrongly. Capture it again.")
    mixes = [Counter(step.kind for step in capture.ranks[0].steps if step.complete) for capture in captures]
    if any(abs(mixes[0][kind] / mixes[0].total() - mixes[1][kind] / mixes[1].total()) > 0.01 for kind in mixes[0]):
        cause = "The two have different shares of prefill and decode steps, so their mean steps differ for that alone."
        if fail_above is not None:
            raise ProfilerError(f"{cause} Capture the same requests in both.")
        tell(f"warning: {cause}")
    diff = diff_captures(*captures)
    if as_json:
        print_json(diff)
    else:
        diff_terminal.render(diff, console.new_console())
    if fail_above is not None and (diff.step.change_percent or 0) > fail_above:
        tell(f"The step is {diff.step.change_percent:.1f}% slower, which is above --fail-above {fail_above:g}.")
        raise typer.Exit(1)
