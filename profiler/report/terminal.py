"""
Two captures or runs compared, for a terminal.

The short summary for a terminal, findings first.
"""

from rich.console import Console

from profiler.analysis.diff import Change, Diff, SnapshotDiff
from profiler.analysis.findings.wording import CAUSE_NAMES, shortened
from profiler.analysis.rank_summary import PHASES, Device, Kernel, RankSummary
from profiler.analysis.summary import CaptureSummary, Finding, MonitoredRun, Summary, WallClock, with_causes
from profiler.common.ranks import format_ranks
from profiler.common.units import counted, duration, size
from profiler.report.console import new_table, render_wall_clock, say
from profiler.trace import classify

MAX_CAPTURES = 3
MAX_RANKS = 8
MAX_ROWS = 6
_LEADING_STARTUP_SECONDS = 20
"""From here a slow start may be told before a slow step. Importing torch alone can take half of that."""


def render(summary: Summary, console: Console) -> None:
    clock, captures, runs = summary.wall_clock, summary.captures[-MAX_CAPTURES:], summary.runs[-MAX_CAPTURES:]
    if clock:
        render_wall_clock(clock, console)
        console.print()
    of_capture = [finding for capture in captures[-1:] for finding in capture.findings]
    leading = [run for run in runs[-1:] if run.headline or (clock and _costs_more(run, of_capture, clock))]
    for run in leading:
        _run(run, captures, console)
    for capture in captures:
        _capture(capture, console)
    for run in runs[: len(runs) - len(leading)]:
        _run(run, captures, console)
    if (earlier := len(summary.captures) - MAX_CAPTURES) > 0:
        say(console, f"--json and the report also have {counted(earlier, 'earlier capture')}.", "dim")


def _costs_more(run: MonitoredRun, of_capture: list[Finding], clock: WallClock) -> bool:
    """A start-up of a few seconds is most of a short trial, and nothing in the job that is tried."""
    is_brief = clock.seconds_in("startup", "compile") < _LEADING_STARTUP_SECONDS
    findings = [
        one
        for one in unreported(run.findings, of_capture)
        if not (is_brief and of_capture and one.fix == "prepare_before_the_job")
    ]
    own = max(map(clock.share_of, findings), default=0)
    return own > max(map(clock.share_of, of_capture), default=0)


def render_answer(verdict: str, findings: list[Finding], not_checked: list[str], console: Console) -> None:
    say(console, verdict, "bold")
    if findings:
        console.print()
        render_findings(findings, console)
    if not_checked:
        console.print()
    for text in not_checked:
        say(console, f"Not checked: {text}")


def render_run_answer(run: MonitoredRun, findings: list[Finding], console: Console) -> None:
    """The rest of a run's verdict is only its first finding's message."""
    if run.headline or not run.findings:
        say(console, run.headline or run.verdict, "bold")
    render_findings(findings, console)


def render_findings(findings: list[Finding], console: Console, with_ids: bool = False) -> None:
    """`with_ids` is for `status`, whose metrics and alerts go by them."""
    for number, (finding, cause) in enumerate(with_causes(findings), 1):
        say(console, f"{number}. {f'[{finding.id}] ' * with_ids}{finding.message}", "bold")
        if cause:
            say(console, f"   {cause.message}", "bold")
        say(console, f"   Fix: {finding.advice} {finding.saving}".rstrip())
        for line in dict.fromkeys([*finding.evidence, *(cause.evidence if cause else ())]):
            say(console, f"   {line}", "dim")


def unreported(findings: list[Finding], reported: list[Finding]) -> list[Finding]:
    """Those of a monitored run that a capture of it does not have too."""
    new = [(one, cause) for one, cause in with_causes(findings) if not any(map(one.is_same_as, reported))]
    return [finding for pair in new for finding in pair if finding]


def _capture(capture: CaptureSummary, console: Console) -> None:
    steps = format_ranks({step.step for rank in capture.ranks for step in rank.steps if step.complete})
    count, label = len(capture.ranks), "step" if steps.isdecimal() else "steps"
    is_block = any(rank.source == "record" for rank in capture.ranks)
    held = "one block" if is_block else f"{label} {steps}" if steps else "no step marks"
    say(console, f"{capture.name}: {f'{count} ranks, ' * (count > 1)}{held}", "bold cyan")
    if not capture.ranks:
        return
    if not capture.ranks[0].event_count:  # An allocator's snapshot has no times.
        say(console, capture.verdict, "bold")
        for line in (*(line for one in capture.findings for line in (*one.evidence, one.advice)), *capture.notes, ""):
            say(console, line)
        return
    render_answer(capture.verdict, capture.findings, capture.not_checked, console)
    console.print()
    if parts := [f"{CAUSE_NAMES[cause]} {share:.0%}" for cause, share in capture.shares_by_cause if share >= 0.005]:
        say(console, f"Critical path: {', '.join(parts)}")
    for line in capture.notes:
        say(console, line)
    blamed = [rank for finding in capture.findings for rank in finding.ranks]
    ranks = sorted(capture.ranks, key=lambda rank: blamed.index(rank.number) if rank.number in blamed else len(blamed))[
        :MAX_RANKS
    ]
    shown, has_ranks = sorted(ranks, key=lambda rank: rank.number), count > 1 or ranks[0].number > 0
    phases = [phase.replace("communication", "comm.").capitalize() for phase in PHASES]
    _show_by_rank(
        console, ["Recorded step", *phases, "Waiting"], {one.number: [_phase_row(one)] for one in shown}, has_ranks
    )
    devices = {rank.number: [_device_row(rank.device)] for rank in shown if rank.device}
    _show_by_rank(console, ["Device: compute", "Other work", "Idle"], devices, has_ranks)
    if count > MAX_RANKS:
        say(console, f"--json and the report also have {counted(count - MAX_RANKS, 'more rank')}.", "dim")
    for table in (_kernels, _operators, _modules):
        table(ranks[0], f" of rank {ranks[0].number}" * has_ranks, console)
    if capture.memory_notes:
        console.print()
    for line in capture.memory_notes:
        say(console, line)
    console.print()


def _phase_row(rank: RankSummary) -> list[str]:
    shares = [f"{rank.breakdown.of(phase) / (rank.step_us or 1):.0%}" for phase in PHASES]
    return [
        duration(rank.own_step_us or rank.step_us),
        *shares,
        "-" if rank.wait_us is None else duration(rank.wait_us),
    ]


def _device_row(device: Device) -> list[str]:
    parts = (device.compute_us, device.span_us - device.compute_us - device.idle_us, device.idle_us)
    return [f"{part / (device.span_us or 1):.0%}" for part in parts]


def _kernels(rank: RankSummary, of_rank: str, console: Console) -> None:
    """What the computation consists of: kernels with their shapes, and operators against their limits."""
    rows = [
        [
            shortened(kernel.name, 48),
            _launched_by(kernel),
            kernel.shapes or "-",
            duration(kernel.step_us),
        ]
        for kernel in sorted(rank.kernels, key=lambda kernel: -kernel.step_us)[:MAX_ROWS]
    ]
    _show(console, [f"Kernels{of_rank}", "Launched by", "Shapes", "Each step"], rows, text_columns=3)
    rows = [
        [one.name, one.shapes, duration(one.step_us), one.bound, f"{one.share_of_limit:.0%}"]
        for one in (rank.roofline.operators if rank.roofline else [])[:MAX_ROWS]
    ]
    limit = "Of the best seen" if rank.roofline and rank.roofline.rates.source == "best_seen" else "Of the limit"
    _show(console, [f"Largest operators{of_rank}", "Shapes", "Each step", "Bound by", limit], rows, text_columns=2)


def _launched_by(kernel: Kernel) -> str:
    is_operator = classify.is_tensor_operator(kernel.operator or "")
    if not is_operator and (kernel.source or kernel.in_graph):
        return kernel.source or "(a graph)"
    others = len(kernel.launchers) - 1
    return (kernel.operator or "-")[: 50 if others > 0 else None] + f" and {others} more" * (others > 0)


def _operators(rank: RankSummary, of_rank: str, console: Console) -> None:
    has_rate = rank.options.get("aic_metrics_type") == "ArithmeticUtilization"
    rows = [
        [operator.name, f"{operator.step_count:,.0f}", duration(operator.step_self_host_us)]
        + [duration(operator.step_self_device_us)] * bool(rank.device)
        + [f"{operator.flops_per_second / 1e9:,.1f}" if operator.flops_per_second else "-"] * has_rate
        for operator in [operator for operator in rank.operators if not operator.is_range][:MAX_ROWS]
    ]
    _show(
        console,
        [
            f"Operators{of_rank}, each step",
            "Calls",
            "Self host",
            *["Device"] * bool(rank.device),
            *["GFLOP/s"] * has_rate,
        ],
        rows,
    )


def _modules(rank: RankSummary, of_rank: str, console: Console) -> None:
    side, steps = "device" if rank.device else "host", max(len(rank.steps), 1)
    phases = ("forward", "backward", "recompute")
    rows = [
        [module.name, *(duration(getattr(module, f"{phase}_{side}_us") / steps) for phase in phases)]
        for module in sorted(rank.modules, key=lambda module: -getattr(module, f"{side}_us"))[:MAX_ROWS]
    ]
    _show(console, [f"Modules{of_rank}, each step on the {side}", *map(str.capitalize, phases)], rows)


def _run(run: MonitoredRun, captures: list[CaptureSummary], console: Console) -> None:
    reported = [finding for one in captures if one.ranks and one.ranks[0].run == run.name for finding in one.findings]
    has_ranks = len(run.ranks) + len(run.missing_ranks) > 1
    title = f"{'Monitor' if run.ranks else 'Flight recorder'} of {run.name}"
    say(
        console,
        title + f": {counted(len(run.ranks), 'rank')}" * has_ranks + f", {run.state}" * bool(run.ranks),
        "bold cyan",
    )
    findings = unreported(run.findings, reported)
    render_run_answer(run, findings, console)
    if len(findings) < len(run.findings):
        say(
            console,
            "It also saw what its capture reports." if findings else "What it found is reported for its capture.",
        )
    if run.mfu:
        say(console, f"Its MFU is {run.mfu:.1%}.")
    _incident(run, has_ranks, console)
    slow_steps = sorted((slow for rank in run.ranks for slow in rank.slow_steps), key=lambda slow: -slow.duration_us)[
        :MAX_ROWS
    ]
    rows = [
        [
            slow.where,
            *[str(slow.rank)] * has_ranks,
            str(slow.step),
            duration(slow.duration_us),
            duration(slow.normal_us),
        ]
        for slow in slow_steps
    ]
    _show(console, ["Slowest steps: where", *["Rank"] * has_ranks, "Step", "Took", "Normal"], rows)
    timers = {
        rank.rank: [
            [timer.name, f"{timer.count:,}", *map(duration, (timer.p50_us, timer.p90_us, timer.p99_us, timer.max_us))]
            for timer in rank.timers[:10]
        ]
        for rank in run.ranks[: MAX_RANKS // 2]
    }
    _show_by_rank(console, ["Timer", "Steps", "p50", "p90", "p99", "Max"], timers, has_ranks)
    for rank in run.ranks[: MAX_RANKS // 2]:
        samples = f", {rank.samples_per_second:,.1f} samples/s" if rank.samples_per_second else ""
        who = f"Rank {rank.rank}: " * has_ranks
        pace = f"{rank.steps_per_second:,.2f} steps/s{samples}" if rank.steps_per_second else "No counted step"
        say(
            console,
            f"{who}{pace}, peak host memory {size(rank.peak_host_bytes)}.",
        )
    console.print()


def _incident(run: MonitoredRun, has_ranks: bool, console: Console) -> None:
    """The steps before the latest, side by side for the blamed ranks and a few more."""
    latest = max((one for rank in run.ranks for one in rank.incidents), key=lambda one: one.step, default=None)
    if latest is None:
        return
    blamed = {rank for finding in run.findings[:1] for rank in finding.ranks[:2]}
    ranks = sorted(sorted(run.ranks, key=lambda rank: rank.rank not in blamed)[:4], key=lambda rank: rank.rank)
    columns = [
        {one.step: one for steps in (rank.recent_steps, *(own.steps for own in rank.incidents)) for one in steps}
        for rank in ranks
    ]
    rows = [
        [str(step), *(duration(column[step].duration_us) if step in column else "-" for column in columns)]
        for step in range(latest.step - MAX_ROWS + 1, latest.step + 1)
        if any(step in column for column in columns)
    ]
    _show(
        console,
        [
            f"Steps up to {latest.step}: {latest.reason}",
            *(f"Rank {rank.rank}" if has_ranks else "Took" for rank in ranks),
        ],
        rows,
    )


def _show(console: Console, headers: list[str], rows: list[list[str]], text_columns: int = 1) -> None:
    if rows:
        console.print()
        console.print(new_table(headers, rows, text_columns))


def _show_by_rank(console: Console, headers: list[str], rows: dict[int, list[list[str]]], has_ranks: bool) -> None:
    lines = [[str(rank)] * has_ranks + row for rank, own in rows.items() for row in own]
    _show(console, ["Rank"] * has_ranks + headers, lines, text_columns=1 + has_ranks)


MAX_ROWS_OF_DIFF_TERMINAL = 10


def render_diff(diff: Diff, console: Console) -> None:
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
        if rows := [_row(change) for change in changes if change.before_us or change.after_us][
            :MAX_ROWS_OF_DIFF_TERMINAL
        ]:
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
            for one in changes[:MAX_ROWS_OF_DIFF_TERMINAL]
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
