"""A summary as HTML: the report, which is one self-contained file, and the simpler view in a notebook's cell.

The report runs the same front end as the TensorBoard tab. It has no server to ask, so all that it can show is embedded
as compressed blobs, within the limits below.
"""

import base64
import contextlib
import gzip
import hashlib
import itertools
import re
from collections.abc import Sequence
from html import escape

import jinja2
import msgspec

from profiler.analysis.lines import FEW_SAMPLES
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import CaptureSummary, Finding, Summary, with_causes
from profiler.analysis.viewing.exploration import Exploration, explore
from profiler.analysis.viewing.timeline import build_timeline
from profiler.common.errors import ProfilerError
from profiler.common.units import counted, duration
from profiler.common.waits import WAIT_NAMES
from profiler.report.page_data import (
    JsonObject,
    capture_overview,
    comparison,
    rank_details,
    ranks_by_interest,
    run_overview,
    script_for,
    web_file,
)
from profiler.storage import file_systems
from profiler.storage.outputs import OutputKind
from profiler.trace.formats import read_trace
from profiler.trace.table import MAX_TIME_NS

KIND = OutputKind("a report of ours", rb"<!DOCTYPE html>.{0,1000}<title>Step profiler")

MAX_EVENTS = 500_000
"""The timelines of a report share this many events."""
MAX_EMBEDDED_TRACE_BYTES = 4_000_000
"""The room for whole trace files in a report."""
_MAX_TIMELINES = 8
_MAX_DETAILED_RANKS = 64
"""Over all captures, this many ranks have their long tables in a report."""
_RANKS_PER_TURN = 2
"""The captures take turns at that room, each with this many ranks: a blamed one, and one to compare it with."""
_MAX_COMPARED_CAPTURES = 8
_MAX_COMPARED_LARGE_CAPTURES = 2
"""This limit applies where a capture has more ranks than a report has details for."""
_EVENTS_PER_KERNEL = 2
"""A kernel counts for more than one event, since it brings its launch and its operator along."""
_COMPRESSION_LEVEL = 3

_JSON_STRING = rb'"[^"\\]*(?:\\.[^"\\]*)*"'
_LOCATION_IN_JSON = re.compile(rb'\{"file":%s,"line":(?:-?\d+|null),"function":%s\}' % (_JSON_STRING, _JSON_STRING))
"""An encoded `Location`. It cannot match inside a string, where quotes are escaped."""

_MAX_NOTEBOOK_ROWS = 15
_MAX_NOTEBOOK_LINES = 5
_MAX_NOTEBOOK_CELL_LENGTH = 120
_NOTEBOOK_TEXT_COLUMNS = 2
"""The first columns of a notebook's table hold text, and are aligned left. The rest hold numbers."""

_Ranks = dict[tuple[int, int], RankSummary]
"""Ranks by the index of their capture and their own number."""


def render(summary: Summary) -> str:
    """Return the report."""
    explorations = [explore(capture) for capture in summary.captures]
    detailed_ranks = _choose_detailed_ranks(summary.captures, explorations)
    drawn_ranks = dict(itertools.islice(detailed_ranks.items(), _MAX_TIMELINES))
    overview = {
        "captures": list(map(capture_overview, summary.captures, explorations)),
        "runs": [run_overview(run) for run in summary.runs],
        "details": {f"{index}/{number}": rank_details(rank) for (index, number), rank in detailed_ranks.items()},
    }
    blobs = {
        "summary": _compressed(_json_without_locations(overview)),
        "comparisons": _compressed(msgspec.json.encode(_comparisons(summary.captures))),
        **_timeline_blobs(drawn_ranks, summary.captures, explorations),
        **_trace_blobs(drawn_ranks),
    }
    script = script_for("source_embedded")
    return jinja2.Template(web_file("page.html"), autoescape=True).render(
        summary=summary,
        style=web_file("style.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        # Base64 cannot close its tag, whatever a trace holds.
        blobs={key: base64.b64encode(data).decode() for key, data in blobs.items()},
    )


def render_for_notebook(capture: CaptureSummary) -> str:
    """Return one capture as plain HTML. It has no script, since notebooks strip those."""
    # The worker writes reports too, and has no other need of rich.
    from profiler.report.terminal import critical_path_text

    rank = capture.ranks[0]
    warnings = "".join(f"<p>Warning: {escape(warning)}</p>" for warning in capture.warnings)
    findings = "".join(_finding_item(finding, cause) for finding, cause in with_causes(capture.findings))
    notes = [f"Not checked: {text}" for text in capture.not_checked]
    notes.append(f"Critical path: {critical_path_text(capture)}")
    notes += capture.notes
    return (
        f"<div>{warnings}<p><b>{escape(capture.verdict)}</b></p><ol>{findings}</ol>{_line_table(capture)}"
        f"<p>{_escaped_lines(notes)}</p>{_operator_table(rank)}{_kernel_table(rank)}</div>"
    )


# The report


def _choose_detailed_ranks(captures: list[CaptureSummary], explorations: list[Exploration]) -> _Ranks:
    """Return the ranks that get their tables in the report, the most wanted first.

    The first two ranks of every capture come before all other ranks, and later captures before earlier ones.
    """
    ranks_of_capture = list(map(ranks_by_interest, captures, explorations))
    most_ranks = max(map(len, ranks_of_capture), default=0)
    wanted = []
    for start in range(0, most_ranks, _RANKS_PER_TURN):
        for index in reversed(range(len(captures))):
            for rank in ranks_of_capture[index][start : start + _RANKS_PER_TURN]:
                wanted.append((index, rank))
    return {(index, rank.number): rank for index, rank in wanted[:_MAX_DETAILED_RANKS]}


def _json_without_locations(data: JsonObject) -> bytes:
    """Encode the data with null for each `Location`.

    People share reports, and a location has the full path of a user's file. The page only shows the short `where`.
    Locations lie at many depths, and one pass over the bytes is quicker than a walk through all tables of all ranks.
    """
    return _LOCATION_IN_JSON.sub(b"null", msgspec.json.encode(data))


def _compressed(data: bytes) -> bytes:
    return gzip.compress(data, compresslevel=_COMPRESSION_LEVEL, mtime=0)


def _comparisons(captures: list[CaptureSummary]) -> dict[str, JsonObject]:
    """Compare each capture with the one before it, and the latest few with each other."""
    has_large_capture = any(len(capture.ranks) > _MAX_DETAILED_RANKS for capture in captures)
    latest_count = _MAX_COMPARED_LARGE_CAPTURES if has_large_capture else _MAX_COMPARED_CAPTURES
    indices = range(len(captures))
    pairs = {*itertools.pairwise(indices), *itertools.permutations(indices[-latest_count:], 2)}
    return {f"{before}/{after}": comparison(captures[before], captures[after]) for before, after in sorted(pairs)}


def _timeline_blobs(ranks: _Ranks, captures: list[CaptureSummary], explorations: list[Exploration]) -> dict[str, bytes]:
    blobs = {}
    for (index, number), rank in ranks.items():
        with contextlib.suppress(ProfilerError, OSError):  # The trace may be on another node. The page says so.
            shown = explorations[index].to_show(captures[index], number)
            timeline = build_timeline(read_trace(rank.trace))
            max_events = MAX_EVENTS // len(ranks)
            if len(timeline.links) * _EVENTS_PER_KERNEL > max_events:
                max_events //= _EVENTS_PER_KERNEL
            window = timeline.window(0, MAX_TIME_NS, max_events, shown)
            blobs[f"timeline/{index}/{number}"] = _compressed(msgspec.json.encode(window))
    return blobs


def _trace_blobs(ranks: _Ranks) -> dict[str, bytes]:
    """Return the JSON traces of these ranks as they are stored, as far as there is room for them."""
    blobs = {}
    room = MAX_EMBEDDED_TRACE_BYTES
    for (index, number), rank in ranks.items():
        if ".json" not in rank.trace:
            continue
        with contextlib.suppress(ProfilerError, OSError):
            size = file_systems.file_size(rank.trace)
            if size <= room:
                room -= size
                blobs[f"trace/{index}/{number}"] = file_systems.read_bytes(rank.trace, size)
    return blobs


# The view in a notebook


def _finding_item(finding: Finding, cause: Finding | None) -> str:
    message = f"{finding.message} {cause.message}" if cause else finding.message
    lines = [f"Fix: {finding.advice} {finding.saving}", *finding.evidence]
    return f"<li><b>{escape(message)}</b><br>{_escaped_lines(lines)}</li>"


def _escaped_lines(lines: list[str]) -> str:
    return "<br>".join(map(escape, lines))


def _line_table(capture: CaptureSummary) -> str:
    rows = []
    for line in capture.lines[:_MAX_NOTEBOOK_LINES]:
        waits_for = WAIT_NAMES[line.waits_for] if line.waits_for else ""
        shares = (line.share, line.python, line.operators, line.waiting, line.kernel)
        rows.append([line.where, waits_for, *(f"{share:.0%}" for share in shares)])
    table = _table(["Line", "Waits for", "Share", "Python", "Operators", "Waiting", "OS kernel"], rows)
    if rows and 0 < capture.samples < FEW_SAMPLES:
        return f"{table}<p>These shares rest on only {counted(capture.samples, 'sample')}.</p>"
    return table


def _operator_table(rank: RankSummary) -> str:
    headers = ["Operator", "Source", "Calls", "Self host", "Total host"]
    if rank.device:
        headers.append("Device")
    operators = [operator for operator in rank.operators if not operator.is_range]
    operators.sort(key=lambda operator: (-operator.self_device_us, -operator.self_host_us))
    rows = []
    for operator in operators[:_MAX_NOTEBOOK_ROWS]:
        times_us = [operator.self_host_us, operator.total_host_us]
        if rank.device:
            times_us.append(operator.self_device_us)
        rows.append([operator.name, operator.source or "", f"{operator.count:,}", *map(duration, times_us)])
    return _table(headers, rows)


def _kernel_table(rank: RankSummary) -> str:
    rows = [
        [kernel.name, kernel.operator or "", f"{kernel.count:,}", duration(kernel.total_us)]
        for kernel in rank.kernels[:_MAX_NOTEBOOK_ROWS]
    ]
    return _table(["Kernel", "Launched by", "Calls", "Time"], rows)


def _table(headers: list[str], rows: Sequence[list[str]]) -> str:
    if not rows:
        return ""
    body = "".join(_table_row("td", row) for row in rows)
    return f"<table><thead>{_table_row('th', headers)}</thead><tbody>{body}</tbody></table>"


def _table_row(tag: str, texts: list[str]) -> str:
    cells = []
    for column, text in enumerate(texts):
        side = "left" if column < _NOTEBOOK_TEXT_COLUMNS else "right"
        cells.append(f'<{tag} style="text-align: {side}">{escape(text[:_MAX_NOTEBOOK_CELL_LENGTH])}</{tag}>')
    return f"<tr>{''.join(cells)}</tr>"
