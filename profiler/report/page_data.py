"""The scripts and the data that the front end in web/ is given, by the HTML report and the TensorBoard tab alike.

The scripts read the keys of these dictionaries, so a key cannot be renamed here alone.
"""

from importlib import resources
from typing import Any, Literal

from msgspec.structs import asdict, replace

from profiler.analysis.diff import diff_captures
from profiler.analysis.diff_sides import step_spans
from profiler.analysis.findings.whole_job import activity_names, part_text, wall_clock_headline
from profiler.analysis.findings.wording import between, roughly
from profiler.analysis.lines import FEW_SAMPLES, margin_of_error
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.states import ALIVE
from profiler.analysis.summary import CaptureSummary, Finding, MonitoredRank, MonitoredRun, WallClock, with_causes
from profiler.analysis.viewing.exploration import Exploration, heat_map
from profiler.common.errors import ProfilerError
from profiler.common.waits import WAIT_NAMES
from profiler.report.merged_trace import aligned_starts_us

_SCRIPTS = (
    "dom",
    "format",
    "kernel_names",
    "address",
    "table",
    "stacked_bars",
    "line_chart",
    "heat_map",
    "flame_graph",
    "findings",
    "lines",
    "roofline",
    "wall_clock",
    "job_state",
    "timeline_events",
    "timeline_layout",
    "timeline_drawing",
    "timeline_input",
    "timeline_details",
    "view_overview",
    "view_ranks",
    "view_tables",
    "view_code",
    "view_memory",
    "view_timeline",
    "view_monitor",
    "view_compare",
    "header",
    "app",
)
"""The files in web/, in the order in which they are joined. They share one scope."""
_DETAIL_FIELDS = (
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
"""The long tables of a rank, which the page fetches for one rank at a time."""
_UNSENT_FIELDS = ("skeleton", "places", "lines")
"""The fields of a rank that only analysis needs."""

_MAX_SUGGESTED_RANKS = 4
"""The page is told this many of a capture's most interesting ranks."""
_MAX_CHARTED_RANKS = 16
_MAX_CHARTED_RANKS_OF_FINDING = 4
_MAX_SLOW_STEPS_WITHOUT_CHARTS = 5
_MAX_GAIN_UNCERTAINTY = 10
"""Where a gain may be this many times its likely value, the page shows only its range."""

JsonObject = dict[str, Any]


def web_file(name: str) -> str:
    return (resources.files("profiler.report") / "web" / name).read_text("utf-8")


def script_for(source: Literal["source_embedded", "source_tensorboard"]) -> str:
    """Return the whole front end as one script. `source` is the file that fetches the data and starts the app."""
    return "\n".join(web_file(f"{name}.js") for name in (*_SCRIPTS, source))


def ranks_by_interest(capture: CaptureSummary, exploration: Exploration) -> list[RankSummary]:
    """Return the blamed rank, one to compare it with, those that hold a finding's evidence, and then the rest.

    Where there is a choice, the rank with more time on the critical path comes first.
    """
    blamed = set(capture.findings[0].ranks) if capture.findings else set()
    ranks = sorted(capture.ranks, key=lambda rank: (-exploration.time_on_path(rank.number), rank.number not in blamed))
    blamed_numbers = [rank.number for rank in ranks if rank.number in blamed]
    other_numbers = [rank.number for rank in ranks if rank.number not in blamed]
    with_evidence = {finding.event[0] for finding in capture.findings if finding.event}

    leading = blamed_numbers[:1] + other_numbers[:1]
    leading += sorted(with_evidence - set(leading))
    return sorted(ranks, key=lambda rank: leading.index(rank.number) if rank.number in leading else len(leading))


def capture_overview(capture: CaptureSummary, exploration: Exploration) -> JsonObject:
    """Return a capture without the long tables of its ranks, which `rank_details` has."""
    suggested_ranks = ranks_by_interest(capture, exploration)[:_MAX_SUGGESTED_RANKS]
    return asdict(capture) | {
        "id": capture.name,
        "began_ns": min((rank.origin_ns for rank in capture.ranks), default=0),
        "ranks": list(map(_rank_overview, capture.ranks, aligned_starts_us(capture))),
        "items": _finding_items(capture.findings),
        **_lines_overview(capture),
        "telling": [rank.number for rank in suggested_ranks],
        "reported_step_us": capture.reported_step_us,
        "steps_with_fixes": list(map(roughly, exploration.steps_us)),
        "ranks_on_path": sorted(exploration.on_path, key=exploration.time_on_path, reverse=True),
        "on_ranks": exploration.on_ranks,
        "heat_map": heat_map(capture),
    }


def rank_details(rank: RankSummary) -> JsonObject:
    return {field: getattr(rank, field) for field in _DETAIL_FIELDS}


def comparison(before: CaptureSummary, after: CaptureSummary) -> JsonObject:
    """Return what `profiler diff` would print for the two, or the reason why it would refuse them."""
    warnings = [f"A: {warning}" for warning in before.warnings]
    warnings += [f"B: {warning}" for warning in after.warnings]
    try:
        diff = diff_captures(before, after)
    except ProfilerError as error:
        return {"refusal": str(error), "warnings": warnings}
    return asdict(diff) | {"warnings": diff.warnings + warnings}


def run_overview(run: MonitoredRun) -> JsonObject:
    """Return a monitored run. In a large job, only the first ranks and the blamed ones keep their charts."""
    charted = {rank.rank for rank in run.ranks[:_MAX_CHARTED_RANKS]}
    for finding in run.findings:
        charted.update(finding.ranks[:_MAX_CHARTED_RANKS_OF_FINDING])
    return asdict(run) | {
        "ranks": [rank if rank.rank in charted else _without_charts(rank) for rank in run.ranks],
        "items": _finding_items(run.findings),
        **_lines_overview(run),
        "is_alive": bool(run.ranks) and run.state in ALIVE,
        "wall_clock": _wall_clock_overview(run.wall_clock) if run.wall_clock else None,
    }


def _rank_overview(rank: RankSummary, aligned_start_us: float) -> JsonObject:
    fields = asdict(rank)
    for field in (*_DETAIL_FIELDS, *_UNSENT_FIELDS):
        del fields[field]
    return fields | {"rank": rank.number, "aligned_start_us": aligned_start_us, "step_spans": step_spans(rank)}


def _lines_overview(answer: CaptureSummary | MonitoredRun) -> JsonObject:
    """Return an answer's lines with their waits in words, and how far off their shares can be if samples are few."""
    lines = [asdict(line) | {"waits_for": line.waits_for and WAIT_NAMES[line.waits_for]} for line in answer.lines]
    has_few_samples = 0 < answer.samples < FEW_SAMPLES
    margin = min(margin_of_error(share=0.5, samples=answer.samples), 1)
    return {"lines": lines, "lines_margin": margin if has_few_samples else None}


def _without_charts(rank: MonitoredRank) -> MonitoredRank:
    slow_steps = rank.slow_steps[-_MAX_SLOW_STEPS_WITHOUT_CHARTS:]
    return replace(rank, stretches=[], slow_steps=slow_steps, incidents=[], recent_steps=[], hangs=[], memory=None)


def _wall_clock_overview(clock: WallClock) -> JsonObject:
    parts = []
    for part in clock.parts:
        text = part_text(part) if part.where or part.detail else None
        parts.append(asdict(part) | {"text": text})
    return asdict(clock) | {"parts": parts, "headline": wall_clock_headline(clock), "names": activity_names(clock)}


def _finding_items(findings: list[Finding]) -> list[JsonObject]:
    """Return the items of the page's list of findings. A late rank and the finding that explains it are one item."""
    items = []
    for finding, cause in with_causes(findings):
        evidence = finding.evidence + cause.evidence if cause else finding.evidence
        has_likely_gain = finding.gain_us > finding.gain_high_us / _MAX_GAIN_UNCERTAINTY
        item = {
            "finding": finding,
            "cause": cause,
            "evidence": list(dict.fromkeys(evidence)),
            "gain": roughly(finding.gain_us) if has_likely_gain else None,
            "range": between(finding.gain_low_us, finding.gain_high_us),
        }
        items.append(item)
    return items
