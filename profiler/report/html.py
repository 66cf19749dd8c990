"""
One capture as plain HTML, for a notebook's cell. It has no script, which notebooks strip.

A summary as one self-contained HTML file.
"""

import base64
import contextlib
import gzip
import hashlib
import itertools
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

import jinja2
import msgspec

from profiler.analysis.findings.wording import CAUSE_NAMES
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import CaptureSummary, Finding, Summary, with_causes
from profiler.analysis.viewing.exploration import Exploration, explore
from profiler.analysis.viewing.timeline import build_timeline
from profiler.common.errors import ProfilerError
from profiler.common.units import duration
from profiler.report.page_data import (
    capture_overview,
    comparison,
    most_telling_first,
    rank_details,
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
MAX_TIMELINES = 8
MAX_COMPARED = 8
MAX_DETAILED_RANKS = 64
MAX_EMBEDDED_TRACE_BYTES = 4_000_000


def render(summary: Summary) -> str:
    explorations = list(map(explore, summary.captures))
    ordered = list(map(most_telling_first, summary.captures, explorations))
    # The first two ranks of every capture come before all other ranks, and later captures before earlier ones.
    wanted = sorted(
        ((position // 2, -index, position) for index, ranks in enumerate(ordered) for position in range(len(ranks)))
    )
    ranks = {
        f"{-index}/{ordered[-index][position].number}": ordered[-index][position]
        for _, index, position in wanted[:MAX_DETAILED_RANKS]
    }
    drawn = dict(list(ranks.items())[:MAX_TIMELINES])
    blobs = {
        "summary": _packed(
            {
                "captures": list(map(capture_overview, summary.captures, explorations)),
                "runs": [run_overview(run) for run in summary.runs],
                "details": {key: rank_details(rank) for key, rank in ranks.items()},
            }
        ),
        "comparisons": _packed(_comparisons(summary.captures)),
        **_timelines(drawn, summary.captures, explorations),
        **_whole_traces(drawn),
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


def _packed(data: Any) -> bytes:
    return gzip.compress(msgspec.json.encode(data), compresslevel=3, mtime=0)


def _comparisons(captures: list[CaptureSummary]) -> dict[str, Any]:
    """Each with the one before it, and the latest few with each other."""
    largest = max((len(capture.ranks) for capture in captures), default=0)
    latest = range(len(captures))[-(MAX_COMPARED if largest <= MAX_DETAILED_RANKS else 2) :]
    pairs = {*itertools.pairwise(range(len(captures))), *itertools.permutations(latest, 2)}
    return {f"{before}/{after}": comparison(captures[before], captures[after]) for before, after in sorted(pairs)}


def _timelines(
    ranks: dict[str, RankSummary], captures: list[CaptureSummary], explorations: list[Exploration]
) -> dict[str, bytes]:
    blobs = {}
    for key, rank in ranks.items():
        with contextlib.suppress(ProfilerError, OSError):  # The trace may be on another node. The page says so.
            index = int(key.partition("/")[0])
            shown = explorations[index].to_show(captures[index], rank.number)
            timeline = build_timeline(read_trace(rank.trace))
            # A kernel brings its launch and its operator along.
            limit = MAX_EVENTS // len(ranks) // (2 if len(timeline.links) * 2 > MAX_EVENTS // len(ranks) else 1)
            blobs[f"timeline/{key}"] = _packed(timeline.window(0, MAX_TIME_NS, limit, shown))
    return blobs


def _whole_traces(ranks: dict[str, RankSummary]) -> dict[str, bytes]:
    blobs, room = {}, MAX_EMBEDDED_TRACE_BYTES
    for key, rank in ranks.items():
        with contextlib.suppress(ProfilerError, OSError):
            if ".json" in rank.trace and (size := file_systems.file_size(rank.trace)) <= room:
                room -= size
                blobs[f"trace/{key}"] = file_systems.read_bytes(rank.trace, size)
    return blobs


_MAX_ROWS = 15


def render_for_notebook(capture: CaptureSummary) -> str:
    rank = capture.ranks[0]
    path = ", ".join(f"{CAUSE_NAMES[cause]} {share:.0%}" for cause, share in capture.shares_by_cause if share >= 0.005)
    findings = "".join(_item(*pair) for pair in with_causes(capture.findings))
    warnings = "".join(f"<p>Warning: {escape(text)}</p>" for text in capture.warnings)
    lines = [*(f"Not checked: {text}" for text in capture.not_checked), f"Critical path: {path}", *capture.notes]
    kernels = [
        [kernel.name, kernel.operator or "", f"{kernel.count:,}", duration(kernel.total_us)]
        for kernel in rank.kernels[:_MAX_ROWS]
    ]
    return (
        f"<div>{warnings}<p><b>{escape(capture.verdict)}</b></p><ol>{findings}</ol>"
        f"<p>{'<br>'.join(map(escape, lines))}</p>"
        f"{_operators(rank)}{_table(['Kernel', 'Launched by', 'Calls', 'Time'], kernels, text_columns=2)}</div>"
    )


def _item(finding: Finding, cause: Finding | None) -> str:
    message = f"{finding.message} {cause.message}" if cause else finding.message
    lines = [f"Fix: {finding.advice} {finding.saving}", *finding.evidence]
    return f"<li><b>{escape(message)}</b><br>{'<br>'.join(map(escape, lines))}</li>"


def _operators(rank: RankSummary) -> str:
    operators = sorted(
        (operator for operator in rank.operators if not operator.is_range),
        key=lambda operator: (-operator.self_device_us, -operator.self_host_us),
    )
    rows = [
        [one.name, one.source or "", f"{one.count:,}", duration(one.self_host_us), duration(one.total_host_us)]
        + [duration(one.self_device_us)] * bool(rank.device)
        for one in operators[:_MAX_ROWS]
    ]
    headers = ["Operator", "Source", "Calls", "Self host", "Total host", *["Device"] * bool(rank.device)]
    return _table(headers, rows, text_columns=2)


def _table(headers: list[str], rows: Sequence[list[str]], text_columns: int) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        sides = ["left"] * text_columns + ["right"] * len(headers)
        pairs = zip(cells, sides, strict=False)
        return "".join(f'<{tag} style="text-align: {side}">{escape(cell[:120])}</{tag}>' for cell, side in pairs)

    body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
    return f"<table><thead><tr>{line('th', headers)}</tr></thead><tbody>{body}</tbody></table>" if rows else ""
