"""The answer alone: the latest capture's and the latest run's, in under 4 kB."""

from typing import Any

import msgspec
from rich.console import Console

from profiler.analysis.summary import CaptureSummary, Finding, MonitoredRun, Summary
from profiler.plurals import counted
from profiler.report.console import say
from profiler.report.terminal import render_answer, render_run_answer, unreported

_MOST_BYTES = 3900
_MOST_RANKS, _MOST_TEXT_BYTES = 16, 400
_DETAILS = ("ranks", "critical_path", "notes", "unreadable", "began_at")


def as_json(summary: Summary) -> dict[str, Any]:
    """The full JSON's keys, without the details. `left_out` counts the findings and warnings that had no room."""

    def fields(part: CaptureSummary | MonitoredRun) -> dict[str, Any]:
        own = {key: value for key, value in msgspec.structs.asdict(part).items() if key not in _DETAILS}
        return own | {"findings": list(map(_finding, part.findings))}

    captures, runs = list(map(fields, summary.captures[-1:])), list(map(fields, summary.runs[-1:]))
    whole = {"schema_version": summary.schema_version, "warnings": summary.warnings, "captures": captures, "runs": runs}
    brief: dict[str, Any] = _clipped(whole) | {"left_out": 0}
    parts = [*brief["captures"], *brief["runs"]]
    lists = [*(part["findings"] for part in parts), *(part["warnings"] for part in (brief, *parts))]
    while len(msgspec.json.encode(brief)) > _MOST_BYTES and any(lists):
        max(lists, key=lambda items: (len(items) > 1, len(msgspec.json.encode(items)))).pop()
        brief["left_out"] += 1
    return brief


def render(summary: Summary, console: Console) -> None:
    """It shows what the JSON has room for."""
    brief, reported = as_json(summary), list[Finding]()
    for part in (brief, *brief["captures"], *brief["runs"]):
        for text in part["warnings"]:
            say(console, f"warning: {text}", "yellow")
    for capture in brief["captures"]:
        reported = msgspec.convert(capture["findings"], list[Finding])
        render_answer(capture["verdict"], reported, capture["not_checked"], console)
    for run in brief["runs"]:
        findings = unreported(msgspec.convert(run["findings"], list[Finding]), reported)
        if brief["captures"] and (findings or run["has_died"]):
            console.print()
            say(console, "Over the whole run:", "bold")
        if findings or run["has_died"] or not brief["captures"]:
            render_run_answer(summary.runs[-1], findings, console)
    if brief["left_out"]:
        say(console, f"Without --brief there is more: {counted(brief['left_out'], 'finding or warning')}.", "dim")


def _finding(finding: Finding) -> dict[str, Any]:
    fields = msgspec.structs.asdict(finding) | {"rank_count": len(finding.ranks)}
    return {key: value for key, value in fields.items() if key != "evidence"}


def _clipped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _clipped(item[:_MOST_RANKS] if key.endswith("ranks") else item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_clipped, value))
    if isinstance(value, str) and len(encoded := value.encode(errors="replace")) > _MOST_TEXT_BYTES:
        return encoded[: _MOST_TEXT_BYTES - 3].decode(errors="ignore") + "..."
    return value
