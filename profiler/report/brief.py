"""The answer alone: the latest capture's and the latest run's, in under 4 kB."""

from typing import Any

import msgspec
from rich.console import Console

from profiler.analysis.findings.whole_job import ACTIVITY_NAMES, wall_clock_headline
from profiler.analysis.summary import CaptureSummary, Finding, MonitoredRun, Summary
from profiler.common.units import counted
from profiler.report.console import say
from profiler.report.terminal import render_answer, render_run_answer, unreported

_MAX_BYTES = 3900
_MAX_RANKS, _MAX_TEXT_BYTES = 16, 400
_DETAILS = ("ranks", "critical_path", "notes", "unreadable", "began_at", "heard_at", "wall_clock")


def as_json(summary: Summary) -> dict[str, Any]:
    """The full JSON's keys, without the details. `left_out` counts the findings and warnings that had no room."""

    def fields(part: CaptureSummary | MonitoredRun) -> dict[str, Any]:
        own = {key: value for key, value in msgspec.structs.asdict(part).items() if key not in _DETAILS}
        if isinstance(part, CaptureSummary) and not any(rank.memory for rank in part.ranks):
            own["memory_notes"] = []
        return own | {"findings": list(map(_finding, part.findings))}

    reported = [finding for capture in summary.captures[-1:] for finding in capture.findings]
    captures = list(map(fields, summary.captures[-1:]))
    runs = [
        fields(msgspec.structs.replace(run, findings=unreported(run.findings, reported))) for run in summary.runs[-1:]
    ]
    whole = {"schema_version": summary.schema_version, "warnings": summary.warnings, "captures": captures, "runs": runs}
    if clock := summary.wall_clock:
        spent = [
            {"activity": name, "seconds": round(seconds, 1)}
            for name in ACTIVITY_NAMES
            if (seconds := clock.seconds_in(name))
        ]
        whole["wall_clock"] = {"total_seconds": clock.total_seconds, "parts": spent}
    brief: dict[str, Any] = _clipped(whole) | {"left_out": 0}
    parts = [*brief["captures"], *brief["runs"]]
    lists = [*(part["findings"] for part in parts), *(part["warnings"] for part in (brief, *parts))]
    lists += [capture["memory_notes"] for capture in brief["captures"]]
    while len(msgspec.json.encode(brief)) > _MAX_BYTES and any(lists):
        max(lists, key=lambda items: (len(items) > 1, len(msgspec.json.encode(items)))).pop()
        brief["left_out"] += 1
    return brief


def render(summary: Summary, console: Console) -> None:
    """It shows what the JSON has room for."""
    brief = as_json(summary)
    for part in (brief, *brief["captures"], *brief["runs"]):
        for text in part["warnings"]:
            say(console, f"warning: {text}", "yellow")
    reported = [one for part in brief["captures"] for one in msgspec.convert(part["findings"], list[Finding])]
    of_run = [one for part in brief["runs"] for one in msgspec.convert(part["findings"], list[Finding])]
    # What the monitor saw comes first. A capture's steps may look well in a job that stalls, or has hung since.
    if of_run or any(run.headline or not summary.captures for run in summary.runs[-1:]):
        say(console, "Over the whole run:", "bold cyan")
        if summary.wall_clock:
            say(console, wall_clock_headline(summary.wall_clock))
        render_run_answer(summary.runs[-1], of_run, console)
        if summary.captures:
            console.print()
            say(console, "In the captured steps:", "bold cyan")
    for capture in brief["captures"]:
        render_answer(capture["verdict"], reported, capture["not_checked"], console)
        for line in [""] * bool(capture["memory_notes"]) + capture["memory_notes"]:
            say(console, line)
    if brief["left_out"]:
        say(console, f"Without --brief there is more: {counted(brief['left_out'], 'finding or warning')}.", "dim")


def _finding(finding: Finding) -> dict[str, Any]:
    fields = msgspec.structs.asdict(finding) | {"rank_count": len(finding.ranks)}
    return {key: value for key, value in fields.items() if key != "evidence"}


def _clipped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _clipped(item[:_MAX_RANKS] if key.endswith("ranks") else item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_clipped, value))
    if isinstance(value, str) and len(encoded := value.encode(errors="replace")) > _MAX_TEXT_BYTES:
        return encoded[: _MAX_TEXT_BYTES - 3].decode(errors="ignore") + "..."
    return value
