"""A job's status for a terminal, the verdict first."""

from collections import defaultdict

from rich.console import Console

from profiler.analysis.loading.job_status import JobStatus, RankStatus
from profiler.analysis.states import WELL
from profiler.common.units import ranks_label
from profiler.report.console import new_table, render_wall_clock, say
from profiler.report.terminal import render_findings

_MAX_ROWS, _MAX_PLACES = 16, 4


def render(status: JobStatus, console: Console) -> None:
    say(console, status.verdict, "bold green" if status.is_well else "bold red")
    say(console, f"Job {status.job}", "bold")
    if status.findings:
        render_findings(status.findings, console, with_ids=True)
    for text in status.warnings[:_MAX_ROWS]:
        say(console, f"warning: {text}", "yellow")
    blamed = {rank for finding in status.findings for rank in finding.ranks[:4]}
    telling = sorted(status.ranks, key=lambda rank: (rank.rank not in blamed, rank.state in WELL))
    rows = [
        [
            str(rank.rank),
            rank.host or "-",
            rank.state + f", {rank.capture}" * (rank.capture not in (None, "idle")),
            _figure(rank.step, "d"),
            _figure(rank.steps_per_second, ".3g"),
            _figure(rank.age_seconds, ".0f"),
        ]
        for rank in sorted(telling[:_MAX_ROWS], key=lambda rank: rank.rank)
    ]
    if rows:
        console.print(new_table(["Rank", "Host", "State", "Step", "Steps/s", "Heard (s ago)"], rows, text_columns=3))
    for where, ranks in list(_by(status.ranks, "where").items())[:_MAX_PLACES]:
        say(console, f"{ranks_label(ranks)}: now at {where}.")
    for state, ranks in _by(telling[_MAX_ROWS:], "state").items():
        say(console, f"{ranks_label(ranks)}, not shown: {state}.", "dim")
    for error, ranks in list(_by(status.ranks, "last_error").items())[:_MAX_ROWS]:
        say(console, f"{ranks_label(ranks)}, last error: {error}", "yellow")
    if status.mfu:
        say(console, f"Its MFU is {status.mfu:.1%}.")
    if status.wall_clock:
        render_wall_clock(status.wall_clock, console)


def _by(ranks: list[RankStatus], key: str) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for rank in ranks:
        if value := getattr(rank, key):
            groups[value].append(rank.rank)
    return groups


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
