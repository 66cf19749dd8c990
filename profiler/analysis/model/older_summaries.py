"""What the model needs, for a summary of an earlier release whose trace is gone."""

import numpy as np

from profiler.analysis.rank.collectives import build_skeleton
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank_summary import RankSummary, Saving, Skeleton


def skeleton_from_totals(rank: RankSummary) -> Skeleton:
    """The first release stored only totals, which are spread evenly."""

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


def add_savings(rank: RankSummary) -> None:
    """Before 0.5, the time of slow matmuls was only the part that better kernels would save."""
    if (slow := rank.symptoms.get("slow_matmul")) and not slow.savings:
        fix = "pad_sizes" if slow.kind == "misaligned" else "mixed_precision"
        slow.savings = [Saving(fix, {"slow_matmul": (0.6, 0.1, 0.0)})]
