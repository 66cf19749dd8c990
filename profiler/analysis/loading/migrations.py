"""Upgrade a rank's stored summary from version 1. That is only needed where its trace is gone."""

import numpy as np
from numpy.typing import NDArray

from profiler.analysis.rank.collectives import build_skeleton
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank_summary import RankSummary, Saving, Skeleton

_CAUSES_WITH_TOTALS = ("data_loading", "gc_pause", "recompile")
_KEPT_OF_SLOW_MATMULS = (0.6, 0.1, 0.0)
"""At worst, most likely and at best. Before 0.5, their time was only the part that better kernels would save."""


def upgrade_rank_summary(rank: RankSummary) -> None:
    if rank.skeleton is None:
        rank.skeleton = _skeleton_from_totals(rank)
        rank.warnings.append(
            "Its summary is from an earlier release and its trace is gone, so much of its time is unknown."
        )
    slow_matmuls = rank.symptoms.get("slow_matmul")
    if slow_matmuls and not slow_matmuls.savings:
        fix = "pad_sizes" if slow_matmuls.kind == "misaligned" else "mixed_precision"
        slow_matmuls.savings = [Saving(fix, {"slow_matmul": _KEPT_OF_SLOW_MATMULS})]


def _skeleton_from_totals(rank: RankSummary) -> Skeleton:
    """The first release stored only each cause's total, which is spread evenly over the steps."""
    complete = [step for step in rank.steps if step.complete]
    numbers = [step.step for step in complete] or [0]
    starts_us = [step.start_us for step in complete] or [0]
    ends_us = [step.start_us + step.duration_us for step in complete] or [rank.step_us]
    steps = Intervals(_nanoseconds(starts_us), _nanoseconds(ends_us))

    call_starts = _nanoseconds([call.start_us for call in rank.collectives])
    call_ends = _nanoseconds([call.start_us + call.duration_us for call in rank.collectives])
    exposed = _nanoseconds([call.exposed_us for call in rank.collectives])
    waiting = Intervals.covering(call_ends - exposed, call_ends) & steps
    working = steps - waiting
    skeleton = build_skeleton(numbers, steps, {"communication": waiting, "unknown": working}, call_starts, call_ends)

    work_us = np.array(skeleton.work_us.pop("unknown", [0.0] * len(skeleton.kinds)))
    unknown_share = 1.0
    for cause in _CAUSES_WITH_TOTALS:
        if cause in rank.symptoms and working.total:
            share = min(rank.symptoms[cause].time_us * 1e3 / working.total, unknown_share)
            skeleton.work_us[cause] = (work_us * share).tolist()
            unknown_share -= share
    skeleton.work_us["unknown"] = (work_us * unknown_share).tolist()
    skeleton.is_from_totals = True
    return skeleton


def _nanoseconds(microseconds: list[float]) -> NDArray[np.int64]:
    return np.rint(np.array(microseconds) * 1e3).astype(np.int64)
