"""What `profiler analyse --brief` prints: the answers for the latest capture and the latest run, in under 4 kB."""

from typing import Any

import msgspec
from rich.console import Console

from profiler.analysis.findings.whole_job import ACTIVITY_NAMES, wall_clock_headline
from profiler.analysis.lines import Line
from profiler.analysis.summary import CaptureSummary, Finding, MonitoredRun, Summary, WallClock
from profiler.common.stacks import Location
from profiler.common.units import counted
from profiler.report.console import say
from profiler.report.lines import render_lines
from profiler.report.terminal import render_answer, render_run_answer, render_standstill, unreported

_MAX_BYTES = 3900
_MAX_TEXT_BYTES = 400
"""A longer text is cut, so that it does not take the room of the others."""
_ELLIPSIS = "..."
_MAX_LINES = 3
_MAX_PARTS = 3
_MAX_RANKS = 16
"""A longer list of ranks is cut."""
_LISTS_OF_RANKS = ("ranks", "missing_ranks")
_DETAILS = ("ranks", "critical_path", "notes", "unreadable", "began_at", "heard_at", "wall_clock", "functions")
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


def joined(answers: list[JsonObject], job: JsonObject) -> JsonObject:
    """Return the brief answers for the roles of one job as one, within the same size."""
    brief = answers[0] | {"job": _clipped(job)}
    for key in ("captures", "runs"):
        brief[key] = [section for answer in answers for section in answer[key]]
    _drop_until_it_fits(brief)
    brief["left_out"] += sum(answer["left_out"] for answer in answers)
    return brief


def render(summary: Summary, console: Console) -> None:
    """Print as text what the brief JSON has room for."""
    brief = as_json(summary)
    render_standstill(summary, console)
    for section in (brief, *brief["captures"], *brief["runs"]):
        for warning in section["warnings"]:
            say(console, f"warning: {warning}", "yellow")

    # What the monitor saw comes first. A capture's steps may look well in a job that stalls, or has hung since.
    for fields in brief["runs"]:
        run = summary.runs[-1]
        findings = msgspec.convert(fields["findings"], list[Finding])
        if findings or run.headline or run.requests or not summary.captures:
            say(console, "Over the whole run:", "bold cyan")
            if summary.wall_clock and run.step_on != "none":
                say(console, wall_clock_headline(summary.wall_clock))
            render_run_answer(run, findings, console, has_capture=bool(summary.captures))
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

    # The monitor has sampled the whole run, but a short run may have more samples in its capture.
    answers: list[MonitoredRun | CaptureSummary] = [*summary.runs[-1:], *summary.captures[-1:]]
    with_lines = [answer for answer in answers if answer.lines]
    if with_lines:
        console.print()
        render_lines(max(with_lines, key=lambda answer: answer.samples), console)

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
    fields["lines"] = [_line_fields(line) for line in source.lines[:_MAX_LINES]]
    return fields


def _line_fields(line: Line) -> JsonObject:
    """Return a line's fields without those that are empty, and without the locations of its parts."""
    fields = {key: value for key, value in msgspec.structs.asdict(line).items() if value not in (None, [])}
    fields["location"] = _location_if_short(line.location)
    if line.parts:
        fields["parts"] = [{"name": part.name, "share": part.share} for part in line.parts[:_MAX_PARTS]]
    if line.held_up_by:
        fields["held_up_by"] = {"name": line.held_up_by.name, "where": line.held_up_by.where}
    return fields


def _finding_fields(finding: Finding) -> JsonObject:
    fields = msgspec.structs.asdict(finding)
    del fields["evidence"]
    fields["rank_count"] = len(finding.ranks)
    fields["location"] = _location_if_short(finding.location)
    return fields


def _location_if_short(location: Location | None) -> Location | None:
    """A path that was cut would not open, and a very long one would push its own finding out of the answer."""
    if location and (_is_too_long(location.file) or _is_too_long(location.function)):
        return None
    return location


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
    # Lines make room first: a capture's, of which the run's say the same, and then all but the costliest.
    for section in sections:
        min_lines = 0 if section is not sections[-1] and sections[-1]["lines"] else 1
        while _json_bytes(brief) > _MAX_BYTES and len(section["lines"]) > min_lines:
            section["lines"].pop()
    while _json_bytes(brief) > _MAX_BYTES and any(lists):
        # A list loses its first item only when no list has a second.
        largest = max(lists, key=lambda items: (len(items) > 1, _json_bytes(items)))
        largest.pop()
        brief["left_out"] += 1


def _json_bytes(value: object) -> int:
    return len(msgspec.json.encode(value))
