"""The text that `profiler status` prints: the verdict first, then the findings and the ranks."""

from collections import Counter, defaultdict
from collections.abc import Callable

from rich.console import Console

from profiler.analysis.loading.job_status import JobStatus, RankStatus
from profiler.analysis.states import WELL
from profiler.common.units import ranks_label
from profiler.report.console import new_table, say
from profiler.report.lines import render_lines
from profiler.report.requests import render_requests
from profiler.report.terminal import render_findings, render_wall_clock

# These limits keep the status of a large job short.
_MAX_RANKS = 16
_MAX_WARNINGS = 16
_MAX_ERRORS = 16
_MAX_PLACES = 4
_MAX_LINES = 3
_MAX_BLAMED_RANKS = 4
"""This many ranks of each finding get a row before the other ranks do."""


def render(status: JobStatus, console: Console) -> None:
    say(console, status.verdict, "bold green" if status.is_well else "bold red")
    if status.runs:
        say(console, f"Job {status.job}", "bold")
        _render_findings_by_role(status.runs, console)
    else:
        say(console, f"Job {status.job} ({status.role})" if status.role else f"Job {status.job}", "bold")
        render_findings(status.findings, console, with_ids=True)
    render_requests(status.requests, status.verdict, status.findings, console)
    for warning in status.warnings[:_MAX_WARNINGS]:
        say(console, f"warning: {warning}", "yellow")
    if status.runs:
        _render_processes(status, console)
    else:
        _render_ranks(status, console)
    if status.mfu:
        say(console, f"Its MFU is {status.mfu:.1%}.")
    if status.wall_clock:
        if status.runs:
            say(console, f"In {status.role}:", "bold cyan")
        render_wall_clock(status.wall_clock, console)
    render_lines(status.lines, console, _MAX_LINES)


def _render_findings_by_role(runs: list[JobStatus], console: Console) -> None:
    """Print the findings of one run for each role. Those of its siblings would mostly repeat them."""
    shown_roles = set()
    for run in runs:
        if run.findings and run.role not in shown_roles:
            shown_roles.add(run.role)
            say(console, f"In {run.role}, run {run.job}:", "bold cyan")
            render_findings(run.findings, console, with_ids=True)


def _render_processes(status: JobStatus, console: Console) -> None:
    """Print a table of a job's processes. Their runs come in the order of urgency, so the last ones are left out."""
    ranks = sorted(status.ranks, key=lambda rank: rank.state in WELL)
    shown = ranks[:_MAX_RANKS]
    headers = ["Role", "Run", "Rank", "State", "Step", "Steps/s"]
    rows = []
    for rank in shown:
        number, _host, state, step, pace, _age = _rank_row(rank)
        rows.append([rank.role, rank.run, number, state, step, pace])
    console.print(new_table(headers, rows, text_columns=4))

    for role, where in list(dict.fromkeys((rank.role, rank.where) for rank in ranks if rank.where))[:_MAX_PLACES]:
        say(console, f"{role}: now at {where}.")
    for state, count in Counter(rank.state for rank in ranks[_MAX_RANKS:]).items():
        say(console, f"{count} more, not shown: {state}.", "dim")
    errors = dict.fromkeys((rank.role, rank.last_error) for rank in ranks if rank.last_error)
    for role, error in list(errors)[:_MAX_ERRORS]:
        say(console, f"{role}, last error: {error}", "yellow")


def _render_ranks(status: JobStatus, console: Console) -> None:
    """Print a table of the ranks. If not all fit, those that are blamed or not well are preferred."""
    blamed = {rank for finding in status.findings for rank in finding.ranks[:_MAX_BLAMED_RANKS]}
    ranks = sorted(status.ranks, key=lambda rank: (rank.rank not in blamed, rank.state in WELL))
    shown = sorted(ranks[:_MAX_RANKS], key=lambda rank: rank.rank)
    hidden = ranks[_MAX_RANKS:]
    if shown:
        headers = ["Rank", "Host", "State", "Step", "Steps/s", "Heard (s ago)"]
        console.print(new_table(headers, map(_rank_row, shown), text_columns=3))

    for where, numbers in _group(status.ranks, lambda rank: rank.where)[:_MAX_PLACES]:
        say(console, f"{ranks_label(numbers)}: now at {where}.")
    for state, numbers in _group(hidden, lambda rank: rank.state):
        say(console, f"{ranks_label(numbers)}, not shown: {state}.", "dim")
    for error, numbers in _group(status.ranks, lambda rank: rank.last_error)[:_MAX_ERRORS]:
        say(console, f"{ranks_label(numbers)}, last error: {error}", "yellow")


def _rank_row(rank: RankStatus) -> list[str]:
    state: str = rank.state
    if rank.capture not in (None, "idle"):
        state += f", {rank.capture}"
    return [
        str(rank.rank),
        rank.host or "-",
        state,
        _number_or_dash(rank.step, "d"),
        _number_or_dash(rank.steps_per_second, ".3g"),
        _number_or_dash(rank.age_seconds, ".0f"),
    ]


def _group(ranks: list[RankStatus], text_of: Callable[[RankStatus], str | None]) -> list[tuple[str, list[int]]]:
    """Return each text with the numbers of the ranks that have it. Ranks without a text are left out."""
    groups = defaultdict(list)
    for rank in ranks:
        text = text_of(rank)
        if text:
            groups[text].append(rank.rank)
    return list(groups.items())


def _number_or_dash(value: float | None, format_spec: str) -> str:
    return "-" if value is None else format(value, format_spec)
