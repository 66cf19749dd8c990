"""`profiler diff`."""

from typing import Annotated

import typer
from msgspec.structs import replace

from profiler.analysis.diff import (
    TRY_COMPARE,
    Diff,
    SnapshotDiff,
    diff_captures,
    diff_runs,
    diff_snapshots,
    latest_snapshot,
)
from profiler.analysis.loading.captures import Latest, latest_at
from profiler.cli.shared import Gate, Json, analyse_and_warn, leave, print_json, require_percent, tell
from profiler.common.errors import CannotTellError, ProfilerError
from profiler.common.urls import set_credentials_aside
from profiler.report import console, terminal


def command(
    before: Annotated[
        str, typer.Argument(metavar="A", help="The baseline: a trace file, a capture folder or a save_path.")
    ],
    after: Annotated[str, typer.Argument(metavar="B", help="What to compare with it.")],
    fail_above: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            help="Exit with status 1 if B is slower by more than this, and with 3 if that cannot be told.",
        ),
    ] = None,
    monitor: Annotated[
        bool, typer.Option("--monitor", help="Compare the monitored runs, even where both have captures.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Show whether B is slower or faster than A, and why."""
    require_percent("--fail-above", fail_above)
    paths = [set_credentials_aside(path) for path in (before, after)]
    summaries = list(map(analyse_and_warn, paths))
    sides = list(map(latest_at, paths, summaries))
    old, new = (latest_snapshot(summary.captures) for summary in summaries)
    if old and new and not monitor and not all(side.capture or side.run for side in sides):
        _compare_snapshots(diff_snapshots(old, new), fail_above, as_json)
        return
    try:
        diff = _compare(sides, monitor)
    except CannotTellError as error:
        if fail_above is None:
            raise
        leave(Gate.CANNOT_TELL, f"--fail-above cannot tell. {error}")
    for warning in diff.warnings:
        tell(f"warning: {warning}")
    if as_json:
        print_json(diff)
    else:
        terminal.render_diff(diff, console.new_console())
    if fail_above is not None:
        leave(*_judge(diff, fail_above))


def _compare_snapshots(diff: SnapshotDiff, limit: float | None, as_json: bool) -> None:
    if as_json:
        print_json(diff)
    else:
        terminal.render_snapshots(diff, console.new_console())
    if limit is not None:
        gate = Gate.FAILS if diff.change_percent > limit else Gate.PASSES
        leave(gate, f"B's peak differs from A's by {diff.change_percent:+.1f}%, against --fail-above {limit:g}.")


def _compare(sides: list[Latest], wants_runs: bool) -> Diff:
    old, new = sides
    have_captures = all(side.capture and "capture" not in side.outdated for side in sides)
    have_runs = all(side.run and "run" not in side.outdated for side in sides)
    kind = "run" if wants_runs or (have_runs and not have_captures) else "capture"
    for side in sides:
        if kind in side.notes:
            tell(side.notes[kind])
        if kind == "run" and "capture" in side.outdated and not wants_runs:
            tell(f"{side.outdated['capture']} Comparing the monitored runs instead.")
    if kind == "run" and old.run and new.run:
        diff = diff_runs(old.run, new.run)
    elif kind == "run":
        path = new.path if old.run else old.path
        if (new if old.run else old).has_unreadable_files:
            raise CannotTellError(f"{path} holds no monitor record that can be read.")
        raise ProfilerError(f"{path} holds no monitored run. Set monitor.enable, and give the job's save_path.")
    elif old.capture and new.capture:
        diff = diff_captures(old.capture, new.capture)
        if have_runs and diff.outcome == "too_few_steps":
            tell("Both jobs were monitored too. --monitor compares all of their steps.")
    elif (lacking := new if old.capture else old).run:
        raise CannotTellError(
            f"{lacking.path} holds a monitored run but no capture, and the other holds no monitored run. Capture "
            "both, or set monitor.enable in both."
        )
    else:
        raise ProfilerError(f"{lacking.path} holds no trace with a timeline. Give a trace file or a capture folder.")
    outdated = [side.outdated[kind] for side in sides if kind in side.outdated]
    return replace(diff, warnings=outdated + diff.warnings, unfit=outdated + diff.unfit)


def _judge(diff: Diff, limit: float) -> tuple[Gate, str]:
    gate = f"--fail-above {limit:g}"
    if diff.unfit:
        return Gate.CANNOT_TELL, f"{gate} cannot tell. {' '.join(diff.unfit)}"
    if diff.low_percent is None or diff.high_percent is None:
        return Gate.CANNOT_TELL, f"{gate} cannot tell, since there are too few steps. Capture about 20 of each."
    if diff.low_percent > limit:
        return Gate.FAILS, f"B is at least {diff.low_percent:.1f}% slower than A, which is above {gate}."
    if diff.high_percent > limit:
        return (
            Gate.CANNOT_TELL,
            f"{gate} cannot tell: B may be up to {diff.high_percent:.1f}% slower. {TRY_COMPARE}",
        )
    if diff.recurring_percent > limit:
        return Gate.CANNOT_TELL, (
            f"{gate} cannot tell. B's mean step is {diff.step.change_percent:.0f}% longer, from too few slow steps to "
            "tell them from chance. Capture more, or use --monitor."
        )
    return Gate.PASSES, f"{gate} passes: B is at most {max(diff.high_percent, 0):.1f}% slower than A."
