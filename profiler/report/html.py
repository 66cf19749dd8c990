"""A summary as one self-contained HTML file."""

import base64
import contextlib
import gzip
import hashlib
from typing import Any

import jinja2
import msgspec

from profiler.analysis.rank.timeline import lay_out
from profiler.analysis.summary import RankSummary, Summary
from profiler.errors import ProfilerError
from profiler.report.page_data import blamed_first, capture_overview, rank_details, script_for, trimmed_run, web_file
from profiler.store import places
from profiler.trace.formats import read_trace
from profiler.trace.table import MAX_TIME_NS

MAX_EVENTS = 500_000
MAX_TIMELINES = 8
MAX_DETAILED_RANKS = 64
MAX_EMBEDDED_TRACE_BYTES = 4_000_000


def render(summary: Summary) -> str:
    ordered = [blamed_first(capture) for capture in summary.captures]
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
                "captures": [capture_overview(capture) for capture in summary.captures],
                "runs": [trimmed_run(run) for run in summary.runs],
                "details": {key: rank_details(rank) for key, rank in ranks.items()},
            }
        ),
        **_timelines(drawn),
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


def _timelines(ranks: dict[str, RankSummary]) -> dict[str, bytes]:
    blobs = {}
    for key, rank in ranks.items():
        with contextlib.suppress(ProfilerError, OSError):  # The trace may be on another node. The page says so.
            blobs[f"timeline/{key}"] = _packed(
                lay_out(read_trace(rank.trace)).window(0, MAX_TIME_NS, MAX_EVENTS // len(ranks))
            )
    return blobs


def _whole_traces(ranks: dict[str, RankSummary]) -> dict[str, bytes]:
    blobs, room = {}, MAX_EMBEDDED_TRACE_BYTES
    for key, rank in ranks.items():
        with contextlib.suppress(ProfilerError, OSError):
            if ".json" in rank.trace and (size := places.file_size(rank.trace)) <= room:
                room -= size
                blobs[f"trace/{key}"] = places.read_bytes(rank.trace)
    return blobs
