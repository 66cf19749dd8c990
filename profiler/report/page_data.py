"""What the front end is given, by the single file and by the TensorBoard tab alike."""

from importlib import resources
from typing import Any

import msgspec

from profiler.analysis.diff import diff_captures
from profiler.analysis.diff_sides import step_spans
from profiler.analysis.findings.whole_job import ACTIVITY_NAMES, part_text, wall_clock_headline
from profiler.analysis.findings.wording import between, roughly
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.states import ALIVE
from profiler.analysis.summary import CaptureSummary, Finding, MonitoredRun, WallClock, with_causes
from profiler.analysis.viewing.exploration import Exploration, heat_map
from profiler.common.errors import ProfilerError
from profiler.report.merged_trace import aligned_starts_us

DETAILS = (
    "operators",
    "shapes",
    "kernels",
    "collectives",
    "roofline",
    "memory",
    "memory_budget",
    "other_memory_budgets",
    "modules",
    "sources",
    "python_calls",
)
_SCRIPTS = (
    *("dom", "format", "kernel_names", "address", "table", "stacked_bars", "line_chart", "heat_map", "flame_graph"),
    *("findings", "roofline", "wall_clock", "job_state"),
    *("timeline_events", "timeline_layout", "timeline_drawing", "timeline_input", "timeline_details"),
    *("view_overview", "view_ranks", "view_tables", "view_code", "view_memory", "view_timeline", "view_monitor"),
    *("view_compare", "header", "app"),
)
_CHARTED_RANKS = 16


def web_file(name: str) -> str:
    return (resources.files("profiler.report") / "web" / name).read_text("utf-8")


def script_for(source: str) -> str:
    """The source files share one scope. `source` is the one that fetches the data and starts the app."""
    return "\n".join(web_file(f"{name}.js") for name in (*_SCRIPTS, source))


def most_telling_first(capture: CaptureSummary, exploration: Exploration) -> list[RankSummary]:
    """The blamed rank, one to compare it with, and then the rest, each by its time on the critical path."""
    blamed = {rank for finding in capture.findings[:1] for rank in finding.ranks}
    with_evidence = {finding.event[0] for finding in capture.findings if finding.event}
    ranks = sorted(
        capture.ranks,
        key=lambda rank: (-exploration.time_on_path(rank.number), rank.number not in blamed),
    )
    first = [rank.number for rank in ranks if rank.number in blamed][:1]
    first += [rank.number for rank in ranks if rank.number not in blamed][:1]
    first += sorted(with_evidence - set(first))
    return sorted(ranks, key=lambda rank: first.index(rank.number) if rank.number in first else len(first))


def capture_overview(capture: CaptureSummary, exploration: Exploration) -> dict[str, Any]:
    """Without the ranks' long tables, which are fetched one rank at a time."""
    return msgspec.structs.asdict(capture) | {
        "id": capture.name,
        "began_ns": min((rank.origin_ns for rank in capture.ranks), default=0),
        "ranks": list(map(_rank_overview, capture.ranks, aligned_starts_us(capture))),
        "items": _items(capture.findings),
        "telling": [rank.number for rank in most_telling_first(capture, exploration)[:4]],
        "reported_step_us": capture.reported_step_us,
        "steps_with_fixes": list(map(roughly, exploration.steps_us)),
        "ranks_on_path": sorted(exploration.on_path, key=exploration.time_on_path, reverse=True),
        "on_ranks": exploration.on_ranks,
        "heat_map": heat_map(capture),
    }


def _rank_overview(rank: RankSummary, aligned_start_us: float) -> dict[str, Any]:
    left_out = (*DETAILS, "skeleton", "places")
    return {key: value for key, value in msgspec.structs.asdict(rank).items() if key not in left_out} | {
        "rank": rank.number,
        "aligned_start_us": aligned_start_us,
        "step_spans": step_spans(rank),
    }


def comparison(before: CaptureSummary, after: CaptureSummary) -> dict[str, Any]:
    """What `profiler diff` would print, its refusal included."""
    warnings = [f"{label}: {text}" for label, one in (("A", before), ("B", after)) for text in one.warnings]
    try:
        diff = diff_captures(before, after)
    except ProfilerError as error:
        return {"refusal": str(error), "warnings": warnings}
    return msgspec.structs.asdict(diff) | {"warnings": diff.warnings + warnings}


def rank_details(rank: RankSummary) -> dict[str, Any]:
    return {key: getattr(rank, key) for key in DETAILS}


def run_overview(run: MonitoredRun) -> dict[str, Any]:
    """In a large job, only the first ranks and the blamed ones keep their charts."""
    charted = [rank for finding in run.findings for rank in finding.ranks[:4]] + [
        rank.rank for rank in run.ranks[:_CHARTED_RANKS]
    ]
    ranks = [
        rank
        if rank.rank in charted
        else msgspec.structs.replace(
            rank, stretches=[], slow_steps=rank.slow_steps[-5:], incidents=[], recent_steps=[], hangs=[], memory=None
        )
        for rank in run.ranks
    ]
    return msgspec.structs.asdict(run) | {
        "ranks": ranks,
        "items": _items(run.findings),
        "is_alive": bool(run.ranks) and run.state in ALIVE,
        "wall_clock": run.wall_clock and _wall_clock(run.wall_clock),
    }


def _wall_clock(clock: WallClock) -> dict[str, Any]:
    parts = [
        msgspec.structs.asdict(part) | {"text": part_text(part) if part.where or part.detail else None}
        for part in clock.parts
    ]
    return msgspec.structs.asdict(clock) | {
        "parts": parts,
        "headline": wall_clock_headline(clock),
        "names": ACTIVITY_NAMES,
    }


def _items(findings: list[Finding]) -> list[dict[str, Any]]:
    return [
        {
            "finding": finding,
            "cause": cause,
            "evidence": list(dict.fromkeys([*finding.evidence, *(cause.evidence if cause else ())])),
            "gain": roughly(finding.gain_us) if finding.gain_us > finding.gain_high_us / 10 else None,
            "range": between(finding.gain_low_us, finding.gain_high_us),
        }
        for finding, cause in with_causes(findings)
    ]
