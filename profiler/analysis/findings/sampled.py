"""The answer for a capture of stack samples alone. It has no findings, since those need torch's operators."""

from profiler.analysis.findings.wording import Wording, agreeing, sentences
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import CaptureSummary
from profiler.common.units import counted, duration

_MIN_WORKING_SHARE = 0.02
"""A process that works for less of the time only wakes up to look for work."""
_MIN_SAMPLES = 5
"""Fewer may all fall into waits, or all into work, by chance."""
_MAX_LISTED_RANKS = 8


def is_samples_only(rank: RankSummary) -> bool:
    return rank.threads is not None and rank.threads.is_samples_only


def describe_samples(capture: CaptureSummary, leading_rank: RankSummary, wording: Wording) -> None:
    """Fill in the verdict, the notes and what is not checked, for a capture in which some rank has only samples."""
    ranks = list(filter(is_samples_only, capture.ranks))
    ranks.sort(key=lambda rank: rank is not leading_rank)
    capture.verdict = _describe_rank(ranks[0], wording)
    capture.notes = [_describe_rank(rank, wording) for rank in ranks[1:_MAX_LISTED_RANKS]]
    unchecked = "which operators take the time, what a GPU does, and memory, since this capture has only stack samples."
    if ranks[0].threads and ranks[0].threads.steps_made:
        unchecked += " For those, capture with --steps."
    capture.not_checked = [unchecked]


def _describe_rank(rank: RankSummary, wording: Wording) -> str:
    threads = rank.threads
    assert threads is not None
    length_us = rank.step_us * rank.measured_steps
    step_count = rank.measured_steps if rank.steps else threads.steps_made
    subject = wording.subject([rank.number])
    if step_count and step_count > 1:
        steps = f"{counted(step_count, 'step')} in {duration(length_us)}, one every {duration(length_us / step_count)}"
        extent = f"{subject} finished {steps}."
    elif step_count:
        extent = f"{subject} finished one step in {duration(length_us)}."
    else:
        extent = f"{subject} was sampled for {duration(length_us)}, in which it finished no step."

    if threads.samples < _MIN_SAMPLES:
        return sentences(extent, "That is too short for stack samples to show where the time goes. Capture for longer.")
    working_share = threads.operators_share + threads.python_share
    if working_share < _MIN_WORKING_SHARE:
        return sentences(extent, "Its threads did almost nothing but wait. If it is a server, capture it under load.")
    thread_count = threads.working_threads
    return sentences(
        extent,
        f"{counted(thread_count, 'thread')} {agreeing(thread_count, 'was', 'were')} seen at work: "
        f"in operators or other native code for {threads.operators_share:.0%} of the time, "
        f"and in Python for {threads.python_share:.0%}.",
        f"All threads waited for {1 - working_share:.0%}." if working_share < 1 - _MIN_WORKING_SHARE else None,
    )
