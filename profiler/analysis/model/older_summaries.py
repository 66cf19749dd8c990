"""A skeleton for a summary of the first release, whose trace is gone. It has totals, which are spread evenly."""

import numpy as np

from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.skeleton import build_skeleton
from profiler.analysis.rank_summary import RankSummary, Skeleton


def skeleton_from_totals(rank: RankSummary) -> Skeleton:
    def nanoseconds(microseconds: list[float]) -> np.ndarray:
        return np.rint(np.array(microseconds) * 1e3).astype(np.int64)

    marks = [(step.step, step.start_us, step.duration_us) for step in rank.steps if step.complete] or [
        (0, 0, rank.step_us)
    ]
    steps = Intervals(
        nanoseconds([start for _, start, _ in marks]), nanoseconds([start + length for _, start, length in marks])
    )
    start = nanoseconds([call.start_us for call in rank.collectives])
    end = nanoseconds([call.start_us + call.duration_us for call in rank.collectives])
    waiting = Intervals.covering(end - nanoseconds([call.exposed_us for call in rank.collectives]), end) & steps
    rest = steps - waiting
    skeleton = build_skeleton(
        [mark[0] for mark in marks], steps, {"communication": waiting, "unknown": rest}, start, end
    )
    pieces, left = np.array(skeleton.work_us.pop("unknown", [0.0] * len(skeleton.kinds))), 1.0
    for cause in ("data_loading", "gc_pause", "recompile"):
        if cause in rank.symptoms and rest.total:
            share = min(rank.symptoms[cause].time_us * 1e3 / rest.total, left)
            skeleton.work_us[cause], left = (pieces * share).tolist(), left - share
    skeleton.work_us["unknown"] = (pieces * left).tolist()
    return skeleton
