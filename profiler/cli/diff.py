"""`profiler diff`: compare the latest captures, monitored runs or memory snapshots at two paths."""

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
from profiler.analysis.loading.captures import Latest, ResultKind, latest_at
from profiler.cli.shared import Gate, Json, analyse_and_warn, exit_with, print_json, print_stderr, require_percent, warn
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
    old_path = set_credentials_aside(before)
    new_path = set_credentials_aside(after)
    old_summary = analyse_and_warn(old_path)
    new_summary = analyse_and_warn(new_path)
    old = latest_at(old_path, old_summary)
    new = latest_at(new_path, new_summary)

    old_snapshot = latest_snapshot(old_summary.captures)
    new_snapshot = latest_snapshot(new_summary.captures)
    both_have_steps = all(side.capture or side.run for side in (old, new))
    if old_snapshot and new_snapshot and not monitor and not both_have_steps:
        _report_snapshots(diff_snapshots(old_snapshot, new_snapshot), fail_above, as_json)
        return

    try:
        diff = _diff_steps(old, new, wants_runs=monitor)
    except CannotTellError as error:
        if fail_above is None:
            raise
        exit_with(Gate.CANNOT_TELL, f"--fail-above cannot tell. {error}")
    _report_steps(diff, fail_above, as_json)


def _diff_steps(old: Latest, new: Latest, wants_runs: bool) -> Diff:
    """Compare the captures, or the monitored runs if those are asked for or only they are up to date."""
    sides = (old, new)
    have_captures = all(side.capture and "capture" not in side.outdated for side in sides)
    have_runs = all(side.run and "run" not in side.outdated for side in sides)
    kind: ResultKind = "run" if wants_runs or (have_runs and not have_captures) else "capture"
    for side in sides:
        if kind in side.notes:
            print_stderr(side.notes[kind])
        if kind == "run" and "capture" in side.outdated and not wants_runs:
            print_stderr(f"{side.outdated['capture']} Comparing the monitored runs instead.")
    if kind == "run":
        diff = _diff_latest_runs(old, new)
    else:
        diff = _diff_latest_captures(old, new)
        if have_runs and diff.outcome == "too_few_steps":
            print_stderr("Both jobs were monitored too. --monitor compares all of their steps.")
    outdated = [side.outdated[kind] for side in sides if kind in side.outdated]
    return replace(diff, warnings=outdated + diff.warnings, unfit=outdated + diff.unfit)


def _diff_latest_runs(old: Latest, new: Latest) -> Diff:
    if old.run and new.run:
        return diff_runs(old.run, new.run)
    lacking = new if old.run else old
    if lacking.has_unreadable_files:
        raise CannotTellError(f"{lacking.path} holds no monitor record that can be read.")
    raise ProfilerError(f"{lacking.path} holds no monitored run. Set monitor.enable, and give the job's save_path.")


def _diff_latest_captures(old: Latest, new: Latest) -> Diff:
    if old.capture and new.capture:
        return diff_captures(old.capture, new.capture)
    lacking = new if old.capture else old
    if lacking.run:
        raise CannotTellError(
            f"{lacking.path} holds a monitored run but no capture, and the other holds no monitored run. Capture "
            "both, or set monitor.enable in both."
        )
    raise ProfilerError(f"{lacking.path} holds no trace with a timeline. Give a trace file or a capture folder.")


def _report_snapshots(diff: SnapshotDiff, limit_percent: float | None, as_json: bool) -> None:
    """Print the difference in memory. With a limit, exit with the gate's status."""
    if as_json:
        print_json(diff)
    else:
        terminal.render_snapshots(diff, console.new_console())
    if limit_percent is not None:
        status = Gate.FAILS if diff.change_percent > limit_percent else Gate.PASSES
        reason = f"B's peak differs from A's by {diff.change_percent:+.1f}%, against --fail-above {limit_percent:g}."
        exit_with(status, reason)


def _report_steps(diff: Diff, limit_percent: float | None, as_json: bool) -> None:
    """Print the difference in time. With a limit, exit with the gate's status."""
    for warning in diff.warnings:
        warn(warning)
    if as_json:
        print_json(diff)
    else:
        terminal.render_diff(diff, console.new_console())
    if limit_percent is not None:
        status, reason = _judge(diff, limit_percent)
        exit_with(status, reason)


def _judge(diff: Diff, limit_percent: float) -> tuple[Gate, str]:
    """Return the exit status for --fail-above, and the sentence that gives the reason."""
    option = f"--fail-above {limit_percent:g}"
    if diff.unfit:
        return Gate.CANNOT_TELL, f"{option} cannot tell. {' '.join(diff.unfit)}"
    if diff.low_percent is None or diff.high_percent is None:
        return Gate.CANNOT_TELL, f"{option} cannot tell, since there are too few steps. Capture about 20 of each."
    if diff.low_percent > limit_percent:
        return Gate.FAILS, f"B is at least {diff.low_percent:.1f}% slower than A, which is above {option}."
    if diff.high_percent > limit_percent:
        return Gate.CANNOT_TELL, f"{option} cannot tell: B may be up to {diff.high_percent:.1f}% slower. {TRY_COMPARE}"
    if diff.recurring_percent > limit_percent:
        return Gate.CANNOT_TELL, (
            f"{option} cannot tell. B's mean step is {diff.step.change_percent:.0f}% longer, from too few slow steps "
            "to tell them from chance. Capture more, or use --monitor."
        )
    return Gate.PASSES, f"{option} passes: B is at most {max(diff.high_percent, 0):.1f}% slower than A."
