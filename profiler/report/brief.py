"""What `profiler analyse --brief` prints: the answers for the latest capture and the latest run, in under 4 kB."""

from typing import Any

import msgspec
from rich.console import Console

from profiler.analysis.findings.whole_job import ACTIVITY_NAMES, wall_clock_headline
from profiler.analysis.summary import CaptureSummary, Finding, MonitoredRun, Summary, WallClock
from profiler.common.units import counted
from profiler.report.console import say
from profiler.report.terminal import render_answer, render_run_answer, unreported

_MAX_BYTES = 3900
_MAX_TEXT_BYTES = 400
"""A longer text is cut, so that it does not take the room of the others."""
_ELLIPSIS = "..."
_MAX_RANKS = 16
"""A longer list of ranks is cut."""
_LISTS_OF_RANKS = ("ranks", "missing_ranks")
_DETAILS = ("ranks", "critical_path", "notes", "unreadable", "began_at", "heard_at", "wall_clock")
"""The fields of a capture or a run that the brief answer leaves out."""

JsonObject = dict[str, Any]


def as_json(summary: Summary) -> JsonObject:
    """Return the full JSON's keys without the details. `left_out` counts the findings and warnings that had no room."""
    captures = []
    reported: list[Finding] = []
    if summary.captures:
        captures.append(_capture_fields(summary.captures[-1]))
        reported = summary.captures[-1].findings
    runs = []
    if summary.runs:
        run = summary.runs[-1]
        runs.append(_answer_fields(run, unreported(run.findings, reported)))

    answer = {
        "schema_version": summary.schema_version,
        "warnings": summary.warnings,
        "captures": captures,
        "runs": runs,
    }
    if summary.wall_clock:
        answer["wall_clock"] = _wall_clock_fields(summary.wall_clock)
    brief: JsonObject = _clipped(answer)
    _drop_until_it_fits(brief)
    return brief


def render(summary: Summary, console: Console) -> None:
    """Print as text what the brief JSON has room for."""
    brief = as_json(summary)
    for section in (brief, *brief["captures"], *brief["runs"]):
        for warning in section["warnings"]:
            say(console, f"warning: {warning}", "yellow")

    # What the monitor saw comes first. A capture's steps may look well in a job that stalls, or has hung since.
    for fields in brief["runs"]:
        run = summary.runs[-1]
        findings = msgspec.convert(fields["findings"], list[Finding])
        if findings or run.headline or not summary.captures:
            say(console, "Over the whole run:", "bold cyan")
            if summary.wall_clock:
                say(console, wall_clock_headline(summary.wall_clock))
            render_run_answer(run, findings, console)
            if summary.captures:
                console.print()
                say(console, "In the captured steps:", "bold cyan")

    for fields in brief["captures"]:
        findings = msgspec.convert(fields["findings"], list[Finding])
        render_answer(fields["verdict"], findings, fields["not_checked"], console)
        if fields["memory_notes"]:
            console.print()
        for note in fields["memory_notes"]:
            say(console, note)

    if brief["left_out"]:
        say(console, f"Without --brief there is more: {counted(brief['left_out'], 'finding or warning')}.", "dim")


def _capture_fields(capture: CaptureSummary) -> JsonObject:
    fields = _answer_fields(capture, capture.findings)
    if not any(rank.memory for rank in capture.ranks):
        fields["memory_notes"] = []
    return fields


def _answer_fields(source: CaptureSummary | MonitoredRun, findings: list[Finding]) -> JsonObject:
    fields = {key: value for key, value in msgspec.structs.asdict(source).items() if key not in _DETAILS}
    fields["findings"] = [_finding_fields(finding) for finding in findings]
    return fields


def _finding_fields(finding: Finding) -> JsonObject:
    fields = msgspec.structs.asdict(finding)
    del fields["evidence"]
    fields["rank_count"] = len(finding.ranks)
    # A path that was cut would not open, and a very long one would push its own finding out of the answer.
    location = finding.location
    if location and (_is_too_long(location.file) or _is_too_long(location.function)):
        fields["location"] = None
    return fields


def _wall_clock_fields(clock: WallClock) -> JsonObject:
    parts = []
    for activity in ACTIVITY_NAMES:
        seconds = clock.seconds_in(activity)
        if seconds:
            parts.append({"activity": activity, "seconds": round(seconds, 1)})
    return {"total_seconds": clock.total_seconds, "parts": parts}


def _clipped(value: object) -> Any:
    """Return a copy of nested dictionaries and lists, in which long texts and long lists of ranks are cut."""
    if isinstance(value, dict):
        fields = {}
        for key, item in value.items():
            fields[key] = item[:_MAX_RANKS] if key in _LISTS_OF_RANKS else _clipped(item)
        return fields
    if isinstance(value, list):
        return [_clipped(item) for item in value]
    if isinstance(value, str) and _is_too_long(value):
        beginning = value.encode(errors="replace")[: _MAX_TEXT_BYTES - len(_ELLIPSIS)]
        return beginning.decode(errors="ignore") + _ELLIPSIS
    return value


def _is_too_long(text: str) -> bool:
    return len(text.encode(errors="replace")) > _MAX_TEXT_BYTES


def _drop_until_it_fits(brief: JsonObject) -> None:
    """Drop findings, warnings and notes from the ends of their lists, and count them in `left_out`."""
    sections = [*brief["captures"], *brief["runs"]]
    lists = [section["findings"] for section in sections]
    lists += [section["warnings"] for section in (brief, *sections)]
    lists += [capture["memory_notes"] for capture in brief["captures"]]

    brief["left_out"] = 0
    while _json_bytes(brief) > _MAX_BYTES and any(lists):
        # A list loses its first item only when no list has a second.
        largest = max(lists, key=lambda items: (len(items) > 1, _json_bytes(items)))
        largest.pop()
        brief["left_out"] += 1


def _json_bytes(value: object) -> int:
    return len(msgspec.json.encode(value))
