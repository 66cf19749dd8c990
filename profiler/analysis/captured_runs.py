"""What a run's captures add to what its monitor saw."""

from msgspec.structs import replace

from profiler.analysis.summary import CaptureSummary, Finding, MonitoredRun, Summary
from profiler.report.wording.fixes import FIXES
from profiler.report.wording.memory_over_time import NO_TENSOR_GROWS, kept_tensors


def add_captures_to_runs(summary: Summary) -> Summary:
    for run in summary.runs:
        captures = [capture for capture in summary.captures if capture.ranks and capture.ranks[0].run == run.name]
        for finding in run.findings:
            if finding.id == "memory_growth" and finding.cause in ("process", "device"):
                _explain_growth(finding, captures)
        if captures:
            _share_gains(run, captures[-1])
    return summary


def _share_gains(run: MonitoredRun, capture: CaptureSummary) -> None:
    """One answer has one figure for a fix. A capture sees more than the monitor, so it has the say."""
    mean = next((timer.mean_us for rank in run.ranks[:1] for timer in rank.timers if timer.name == "step"), None)
    if mean and capture.mfu:
        run.mfu = round(capture.mfu * capture.reported_step_us / mean, 4)
    for at, finding in enumerate(run.findings):
        if same := next(filter(finding.is_same_as, capture.findings), None):
            run.findings[at] = replace(same, explains=finding.explains)
            run.verdict = same.message if at == 0 and not run.headline else run.verdict


def _explain_growth(finding: Finding, captures: list[CaptureSummary]) -> None:
    for capture in reversed(captures):
        if seen := next((one for one in capture.findings if one.id == "memory_growth" and one.where), None):
            finding.where, finding.advice = seen.where, seen.advice
            finding.evidence.insert(0, kept_tensors(seen.where or ""))
            return
        # Only the capture that the growth has asked for is sure to have been made while it went on.
        ranks = [rank for rank in capture.ranks if rank.number in finding.ranks and rank.source == "monitor"]
        levels = [memory.bytes_after_step for rank in ranks for memory in rank.memory if memory.device == "cpu"]
        if finding.cause == "process" and levels and all(len(own) >= 3 and own[-1] <= own[0] for own in levels):
            finding.fix, finding.advice = "release_objects", FIXES["release_objects"]
            finding.evidence.insert(0, NO_TENSOR_GROWS)
            return
