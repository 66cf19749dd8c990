"""The text that `profiler analyse` and `profiler diff` print. Each answer comes first, and short tables follow it.

Commands that never compare anything print with this module too, so it must not import numpy or analysis/diff.py.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.console import Console
from rich.text import Text

from profiler.analysis.findings.sampled import is_samples_only
from profiler.analysis.findings.whole_job import ACTIVITY_NAMES, activity_names, part_text, wall_clock_headline
from profiler.analysis.findings.wording import CAUSE_NAMES, shortened
from profiler.analysis.rank_summary import PHASES, Device, Kernel, RankSummary
from profiler.analysis.summary import (
    CaptureSummary,
    Finding,
    MonitoredRank,
    MonitoredRun,
    Summary,
    Timer,
    WallClock,
    with_causes,
)
from profiler.common.ranks import format_ranks
from profiler.common.units import counted, duration, seconds_text, size
from profiler.records.attempt import JobActivity
from profiler.records.step_on import describe_step
from profiler.report.console import new_table, say
from profiler.report.lines import render_lines
from profiler.report.requests import render_requests
from profiler.trace import classify

if TYPE_CHECKING:
    from profiler.analysis.diff import Change, Diff, SizeChange, SnapshotDiff

# These limits keep the text short. The JSON and the HTML report have the rest.
_MAX_CAPTURES = 3
_MAX_RUNS = 3
_MAX_RANKS_OF_CAPTURE = 8
_MAX_RANKS_OF_RUN = 4
_MAX_BLAMED_RANKS_OF_INCIDENT = 2
_MAX_ROWS = 6
_MAX_DIFF_ROWS = 10
_MAX_TIMERS = 10
_MAX_ATTEMPTS = 12
_MAX_KERNEL_NAME_LENGTH = 48
_MAX_LAUNCHER_NAME_LENGTH = 50
"""This leaves room in the cell for the number of other launchers."""

_MIN_CAUSE_SHARE = 0.005
"""A cause with less of the critical path would be shown as 0%."""
_MIN_ACTIVITY_SHARE = 0.01
"""An activity with less of the wall clock gets no line below the bar."""
_LEADING_STARTUP_SECONDS = 20
"""From this length, a slow start may be reported before a slow step. Importing torch alone can take half of it."""

_BAR_WIDTH = 60
_BAR_MARKS = {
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
"""The character and the style of each activity. The characters differ, so that the bar can be read without colour."""

Row = list[str]


def render(summary: Summary, console: Console) -> None:
    """Print the wall clock, and then the latest captures and monitored runs."""
    captures = summary.captures[-_MAX_CAPTURES:]
    runs = summary.runs[-_MAX_RUNS:]
    render_standstill(summary, console)
    if summary.job:
        say(console, summary.job.verdict, "bold")
    if summary.wall_clock:
        render_wall_clock(summary.wall_clock, console)
        console.print()
    if _latest_run_comes_first(summary):
        _render_run(runs.pop(), captures, console)
    for capture in captures:
        _render_capture(capture, console)
    for run in runs:
        _render_run(run, captures, console)
    hidden_count = len(summary.captures) - len(captures)
    if hidden_count:
        say(console, f"--json and the report also have {counted(hidden_count, 'earlier capture')}.", "dim")


def render_standstill(summary: Summary, console: Console) -> None:
    """Say that the latest run stands still, if it does. That comes before all else."""
    if summary.runs and summary.runs[-1].stands_still:
        say(console, summary.runs[-1].headline, "bold red")


def render_answer(verdict: str, findings: list[Finding], not_checked: list[str], console: Console) -> None:
    """Print a capture's verdict, its findings, and what it cannot show."""
    say(console, verdict, "bold")
    if findings:
        console.print()
        render_findings(findings, console)
    if not_checked:
        console.print()
    for text in not_checked:
        say(console, f"Not checked: {text}")


def render_run_answer(run: MonitoredRun, findings: list[Finding], console: Console, has_capture: bool) -> None:
    """Print a run's headline and these findings. The rest of its verdict would only repeat its first finding.

    The verdict of a capture says what was taken for a step, so that is only said here if there is none.
    """
    if (run.headline or not run.findings) and not run.stands_still:  # `render_standstill` has printed that one.
        say(console, run.headline or run.verdict, "bold")
    if run.step_on not in (None, "none") and not has_capture:
        say(console, describe_step(run.step_on), "dim")
    render_findings(findings, console)
    render_requests(run.requests, run.verdict, findings, console)


def render_findings(findings: list[Finding], console: Console, with_ids: bool = False) -> None:
    """Print the findings as a numbered list. `status` asks for their ids, since its metrics and alerts go by those."""
    for number, (finding, cause) in enumerate(with_causes(findings), 1):
        label = f"[{finding.id}] " if with_ids else ""
        say(console, f"{number}. {label}{finding.message}", "bold")
        evidence = finding.evidence
        if cause:
            say(console, f"   {cause.message}", "bold")
            evidence = evidence + cause.evidence
        say(console, f"   Fix: {finding.advice} {finding.saving}".rstrip())
        for line in dict.fromkeys(evidence):
            say(console, f"   {line}", "dim")


def render_wall_clock(clock: WallClock, console: Console) -> None:
    """Print a job's time as a bar, with a line for each of its larger activities."""
    if not clock.total_seconds:
        return
    say(console, wall_clock_headline(clock), "bold")
    shares = {activity: clock.seconds_in(activity) / clock.total_seconds for activity in ACTIVITY_NAMES}
    console.print(_bar(shares))
    for activity, share in sorted(shares.items(), key=lambda pair: -pair[1]):
        if share >= _MIN_ACTIVITY_SHARE:
            say(console, _activity_line(clock, activity, share))
    if len(clock.attempts) > 1:
        attempts = clock.attempts[-_MAX_ATTEMPTS:]
        states = ["no record" if attempt.last_step is None else attempt.state for attempt in attempts]
        say(console, f"Attempts: {', '.join(states)}.")


def render_diff(diff: Diff, console: Console) -> None:
    """Print the comparison of two captures or two monitored runs."""
    _render_diff_heading(diff, console)
    tables = {
        "Cause on the critical path": diff.causes,
        "Place": diff.places,
        "Step": diff.steps,
        "Phase": diff.phases,
        "Operator (self host time)": diff.operators,
        "Kernel": diff.kernels,
    }
    for title, changes in tables.items():
        rows = [_time_change_row(change) for change in changes if change.before_us or change.after_us]
        _print_table(console, [title, "A", "B", "Change", "%"], rows[:_MAX_DIFF_ROWS])


def render_snapshots(diff: SnapshotDiff, console: Console) -> None:
    """Print the comparison of two snapshots of the allocator."""
    _render_diff_heading(diff, console)
    tables = {"At the peak": [diff.peak, diff.reserved, *diff.parts], "Holder": diff.holders}
    for title, changes in tables.items():
        rows = [_size_change_row(change) for change in changes[:_MAX_DIFF_ROWS]]
        _print_table(console, [title, "A", "B", "Change"], rows)


def unreported(findings: list[Finding], reported: list[Finding]) -> list[Finding]:
    """Return the findings of a monitored run that are not among those that its captures have reported."""
    remaining = []
    for finding, cause in with_causes(findings):
        if any(finding.is_same_as(other) for other in reported):
            continue
        remaining.append(finding)
        if cause:
            remaining.append(cause)
    return remaining


def critical_path_text(capture: CaptureSummary) -> str:
    """Return the causes on the critical path with their shares, largest first."""
    return ", ".join(
        f"{CAUSE_NAMES[cause]} {share:.0%}" for cause, share in capture.shares_by_cause if share >= _MIN_CAUSE_SHARE
    )


def _latest_run_comes_first(summary: Summary) -> bool:
    """Return whether the latest run has a headline, or a finding that costs more than any of the latest capture's."""
    if not summary.runs:
        return False
    run = summary.runs[-1]
    if run.headline:
        return True
    clock = summary.wall_clock
    if not clock:
        return False

    capture_findings = summary.captures[-1].findings if summary.captures else []
    run_findings = unreported(run.findings, capture_findings)
    # A start-up of a few seconds is most of a short trial, but nothing in the long job that the trial stands for.
    if capture_findings and clock.seconds_in("startup", "compile") < _LEADING_STARTUP_SECONDS:
        of_own_startup = ("prepare_before_the_job", "inspect_startup")
        run_findings = [finding for finding in run_findings if finding.fix not in of_own_startup]
    run_share = max(map(clock.share_of, run_findings), default=0)
    capture_share = max(map(clock.share_of, capture_findings), default=0)
    return run_share > capture_share


# The wall clock


def _bar(shares: dict[JobActivity, float]) -> Text:
    bar = Text()
    share_so_far = 0.0
    for activity, share in shares.items():
        mark, style = _BAR_MARKS[activity]
        share_so_far += share
        bar.append(mark * (round(share_so_far * _BAR_WIDTH) - len(bar)), style)
    return bar


def _activity_line(clock: WallClock, activity: JobActivity, share: float) -> str:
    mark, _ = _BAR_MARKS[activity]
    line = f"{mark} {share:4.0%} {seconds_text(share * clock.total_seconds):>9}  {activity_names(clock)[activity]}"
    largest = next(part for part in clock.parts if part.activity == activity)
    if activity == "compile" and largest.where:
        return f"{line}, most of all at {largest.where}"
    if largest.where or largest.detail:
        return f"{line}, most of all {part_text(largest)}"
    return line


# A capture


def _render_capture(capture: CaptureSummary, console: Console) -> None:
    say(console, _capture_title(capture), "bold cyan")
    if not capture.ranks:
        return
    if not capture.ranks[0].event_count:
        _render_snapshot(capture, console)
        return

    render_answer(capture.verdict, capture.findings, capture.not_checked, console)
    console.print()
    if capture.lines:
        render_lines(capture, console)
        console.print()
    critical_path = critical_path_text(capture)
    if critical_path:
        say(console, f"Critical path: {critical_path}")
    for note in capture.notes:
        say(console, note)
    if not any(map(is_samples_only, capture.ranks)):
        _render_capture_tables(capture, console)
    if capture.memory_notes:
        console.print()
    for note in capture.memory_notes:
        say(console, note)
    console.print()


def _capture_title(capture: CaptureSummary) -> str:
    steps = {step.step for rank in capture.ranks for step in rank.steps if step.complete}
    if any(rank.source == "record" for rank in capture.ranks):
        contents = "one block"
    elif not steps and any(map(is_samples_only, capture.ranks)):
        contents = "stack samples of all threads"
    elif not steps:
        contents = "no step marks"
    elif len(steps) == 1:
        contents = f"step {format_ranks(steps)}"
    else:
        contents = f"steps {format_ranks(steps)}"
    if len(capture.ranks) > 1:
        contents = f"{len(capture.ranks)} ranks, {contents}"
    return f"{capture.name}: {contents}"


def _render_snapshot(capture: CaptureSummary, console: Console) -> None:
    """Print a snapshot of the allocator, which has no times and so no tables."""
    say(console, capture.verdict, "bold")
    for finding in capture.findings:
        for line in finding.evidence:
            say(console, line)
        say(console, finding.advice)
    for note in capture.notes:
        say(console, note)
    console.print()


def _render_capture_tables(capture: CaptureSummary, console: Console) -> None:
    """Print an overview of the ranks, and then the details of the one that is blamed first."""
    ranks = _blamed_ranks_first(capture)[:_MAX_RANKS_OF_CAPTURE]
    detailed_rank = ranks[0]
    names_ranks = len(capture.ranks) > 1 or detailed_rank.number > 0
    ranks.sort(key=lambda rank: rank.number)

    phase_headers = ["Comm." if phase == "communication" else phase.capitalize() for phase in PHASES]
    phase_rows = {rank.number: [_phase_row(rank)] for rank in ranks}
    _print_table_by_rank(console, ["Recorded step", *phase_headers, "Waiting"], phase_rows, names_ranks)
    device_rows = {rank.number: [_device_row(rank.device)] for rank in ranks if rank.device}
    _print_table_by_rank(console, ["Device: compute", "Other work", "Idle"], device_rows, names_ranks)
    hidden_count = len(capture.ranks) - len(ranks)
    if hidden_count:
        say(console, f"--json and the report also have {counted(hidden_count, 'more rank')}.", "dim")

    of_rank = f" of rank {detailed_rank.number}" if names_ranks else ""
    _render_kernels(detailed_rank, of_rank, console)
    _render_roofline(detailed_rank, of_rank, console)
    _render_operators(detailed_rank, of_rank, console)
    _render_modules(detailed_rank, of_rank, console)


def _blamed_ranks_first(capture: CaptureSummary) -> list[RankSummary]:
    blamed = [rank for finding in capture.findings for rank in finding.ranks]
    return sorted(capture.ranks, key=lambda rank: blamed.index(rank.number) if rank.number in blamed else len(blamed))


def _phase_row(rank: RankSummary) -> Row:
    shares = [f"{rank.breakdown.of(phase) / (rank.step_us or 1):.0%}" for phase in PHASES]
    waiting = "-" if rank.wait_us is None else duration(rank.wait_us)
    return [duration(rank.own_step_us or rank.step_us), *shares, waiting]


def _device_row(device: Device) -> Row:
    other_us = device.span_us - device.compute_us - device.idle_us
    return [f"{time_us / (device.span_us or 1):.0%}" for time_us in (device.compute_us, other_us, device.idle_us)]


def _render_kernels(rank: RankSummary, of_rank: str, console: Console) -> None:
    rows = []
    for kernel in sorted(rank.kernels, key=lambda kernel: -kernel.step_us)[:_MAX_ROWS]:
        name = shortened(kernel.name, _MAX_KERNEL_NAME_LENGTH)
        rows.append([name, _launched_by(kernel), kernel.shapes or "-", duration(kernel.step_us)])
    _print_table(console, [f"Kernels{of_rank}", "Launched by", "Shapes", "Each step"], rows, text_columns=3)


def _launched_by(kernel: Kernel) -> str:
    has_operator = classify.is_tensor_operator(kernel.operator or "")
    if not has_operator and (kernel.source or kernel.in_graph):
        return kernel.source or "(a graph)"
    operator = kernel.operator or "-"
    if len(kernel.launchers) > 1:
        return f"{operator[:_MAX_LAUNCHER_NAME_LENGTH]} and {len(kernel.launchers) - 1} more"
    return operator


def _render_roofline(rank: RankSummary, of_rank: str, console: Console) -> None:
    """Print the largest operators, each against the limit that the device sets for it."""
    if not rank.roofline:
        return
    rows = [
        [operator.name, operator.shapes, duration(operator.step_us), operator.bound, f"{operator.share_of_limit:.0%}"]
        for operator in rank.roofline.operators[:_MAX_ROWS]
    ]
    limit = "Of the best seen" if rank.roofline.rates.source == "best_seen" else "Of the limit"
    headers = [f"Largest operators{of_rank}", "Shapes", "Each step", "Bound by", limit]
    _print_table(console, headers, rows, text_columns=2)


def _render_operators(rank: RankSummary, of_rank: str, console: Console) -> None:
    shows_flops = rank.options.get("aic_metrics_type") == "ArithmeticUtilization"
    headers = [f"Operators{of_rank}, each step", "Calls", "Self host"]
    if rank.device:
        headers.append("Device")
    if shows_flops:
        headers.append("GFLOP/s")

    operators = [operator for operator in rank.operators if not operator.is_range]
    rows = []
    for operator in operators[:_MAX_ROWS]:
        row = [operator.name, f"{operator.step_count:,.0f}", duration(operator.step_self_host_us)]
        if rank.device:
            row.append(duration(operator.step_self_device_us))
        if shows_flops:
            row.append(f"{operator.flops_per_second / 1e9:,.1f}" if operator.flops_per_second else "-")
        rows.append(row)
    _print_table(console, headers, rows)


def _render_modules(rank: RankSummary, of_rank: str, console: Console) -> None:
    side = "device" if rank.device else "host"
    step_count = max(len(rank.steps), 1)
    modules = sorted(rank.modules, key=lambda module: -(module.device_us if rank.device else module.host_us))
    rows = []
    for module in modules[:_MAX_ROWS]:
        if rank.device:
            times_us = (module.forward_device_us, module.backward_device_us, module.recompute_device_us)
        else:
            times_us = (module.forward_host_us, module.backward_host_us, module.recompute_host_us)
        rows.append([module.name, *(duration(time_us / step_count) for time_us in times_us)])
    _print_table(console, [f"Modules{of_rank}, each step on the {side}", "Forward", "Backward", "Recompute"], rows)


# A monitored run


def _render_run(run: MonitoredRun, captures: list[CaptureSummary], console: Console) -> None:
    """Print a run, without the findings that one of these captures has too."""
    names_ranks = len(run.ranks) + len(run.missing_ranks) > 1
    say(console, _run_title(run, names_ranks), "bold cyan")

    reported = []
    own_captures = [capture for capture in captures if capture.ranks and capture.ranks[0].run == run.name]
    for capture in own_captures:
        reported += capture.findings
    findings = unreported(run.findings, reported)
    render_run_answer(run, findings, console, has_capture=bool(own_captures))
    if len(findings) < len(run.findings):
        if findings:
            say(console, "It also saw what its capture reports.")
        else:
            say(console, "What it found is reported for its capture.")
    if run.mfu:
        say(console, f"Its MFU is {run.mfu:.1%}.")
    render_lines(run, console)

    _render_latest_incident(run, names_ranks, console)
    _render_slowest_steps(run, names_ranks, console)
    ranks = run.ranks[:_MAX_RANKS_OF_RUN]
    timer_rows = {rank.rank: list(map(_timer_row, rank.timers[:_MAX_TIMERS])) for rank in ranks}
    _print_table_by_rank(console, ["Timer", "Steps", "p50", "p90", "p99", "Max"], timer_rows, names_ranks)
    for rank in ranks:
        label = f"Rank {rank.rank}: " if names_ranks else ""
        say(console, f"{label}{_pace(rank)}, peak host memory {size(rank.peak_host_bytes)}.")
    console.print()


def _run_title(run: MonitoredRun, names_ranks: bool) -> str:
    source = "Monitor" if run.ranks else "Flight recorder"
    title = f"{source} of {run.name}"
    if run.role:
        title += f" ({run.role})"
    if names_ranks:
        title += f": {counted(len(run.ranks), 'rank')}"
    if run.ranks:
        title += f", {run.state}"
    return title


def _render_latest_incident(run: MonitoredRun, names_ranks: bool, console: Console) -> None:
    """Print the steps up to the latest incident, side by side for the blamed ranks and a few more."""
    incidents = [incident for rank in run.ranks for incident in rank.incidents]
    if not incidents:
        return
    latest = max(incidents, key=lambda incident: incident.step)
    blamed = run.findings[0].ranks[:_MAX_BLAMED_RANKS_OF_INCIDENT] if run.findings else []
    ranks = sorted(run.ranks, key=lambda rank: rank.rank not in blamed)[:_MAX_RANKS_OF_RUN]
    ranks.sort(key=lambda rank: rank.rank)

    columns = [_known_step_times(rank) for rank in ranks]
    rows = []
    for step in range(latest.step - _MAX_ROWS + 1, latest.step + 1):
        if any(step in column for column in columns):
            cells = [duration(column[step]) if step in column else "-" for column in columns]
            rows.append([str(step), *cells])
    rank_headers = [f"Rank {rank.rank}" if names_ranks else "Took" for rank in ranks]
    _print_table(console, [f"Steps up to {latest.step}: {latest.reason}", *rank_headers], rows)


def _known_step_times(rank: MonitoredRank) -> dict[int, float]:
    """Return the time of each step that the rank's record has singly: its last steps, and those of its incidents."""
    steps = list(rank.recent_steps)
    for incident in rank.incidents:
        steps += incident.steps
    return {step.step: step.duration_us for step in steps}


def _render_slowest_steps(run: MonitoredRun, names_ranks: bool, console: Console) -> None:
    slow_steps = [step for rank in run.ranks for step in rank.slow_steps]
    slow_steps.sort(key=lambda step: -step.duration_us)
    rows = []
    for step in slow_steps[:_MAX_ROWS]:
        row = [step.where]
        if names_ranks:
            row.append(str(step.rank))
        row += [str(step.step), duration(step.duration_us), duration(step.normal_us)]
        rows.append(row)
    headers = ["Slowest steps: where"]
    if names_ranks:
        headers.append("Rank")
    headers += ["Step", "Took", "Normal"]
    _print_table(console, headers, rows)


def _timer_row(timer: Timer) -> Row:
    times_us = (timer.p50_us, timer.p90_us, timer.p99_us, timer.max_us)
    return [timer.name, f"{timer.count:,}", *map(duration, times_us)]


def _pace(rank: MonitoredRank) -> str:
    if not rank.steps_per_second:
        return "No counted step"
    pace = f"{rank.steps_per_second:,.2f} steps/s"
    if rank.samples_per_second:
        pace += f", {rank.samples_per_second:,.1f} samples/s"
    return pace


# A diff


def _render_diff_heading(diff: Diff | SnapshotDiff, console: Console) -> None:
    say(console, f"A, the baseline: {diff.before}", "dim")
    say(console, f"B: {diff.after}", "dim")
    say(console, diff.verdict, "bold")


def _time_change_row(change: Change) -> Row:
    sign = "+" if change.change_us > 0 else ""
    percent = "new" if change.change_percent is None else f"{change.change_percent:+.1f}"
    difference = sign + duration(change.change_us)
    return [change.name, duration(change.before_us), duration(change.after_us), difference, percent]


def _size_change_row(change: SizeChange) -> Row:
    change_bytes = change.after_bytes - change.before_bytes
    sign = "+" if change_bytes > 0 else ""
    return [change.name, size(change.before_bytes), size(change.after_bytes), sign + size(change_bytes)]


# Tables


def _print_table(console: Console, headers: Row, rows: list[Row], text_columns: int = 1) -> None:
    """Print an empty line and the table, unless it has no rows."""
    if rows:
        console.print()
        console.print(new_table(headers, rows, text_columns))


def _print_table_by_rank(console: Console, headers: Row, rows_by_rank: dict[int, list[Row]], names_ranks: bool) -> None:
    """Print the rows of all ranks as one table. With `names_ranks`, its first column is the rank."""
    if names_ranks:
        numbered_rows = [[str(rank), *row] for rank, rows in rows_by_rank.items() for row in rows]
        _print_table(console, ["Rank", *headers], numbered_rows, text_columns=2)
    else:
        _print_table(console, headers, [row for rows in rows_by_rank.values() for row in rows])
