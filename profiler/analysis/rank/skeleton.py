"""Cut a rank's steps at its communication, and keep each piece's time by cause."""

import numpy as np

from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank_summary import Skeleton
from profiler.trace.table import Ints


def waits_for_each(communication: Intervals, start: Ints, end: Ints) -> tuple[Intervals, Ints]:
    """When the rank stood still while a collective ran, and how much of that each ended. The first to end gets it."""
    waiting = communication & Intervals.covering(start, end)
    order, waited = np.argsort(end, kind="stable"), np.zeros(len(end), np.int64)
    waited[order] = waiting.within(np.append(0, end[order][:-1])[: len(end)], end[order])
    return waiting, waited


def build_skeleton(
    numbers: list[int], steps: Intervals, times: dict[str, Intervals], start: Ints, end: Ints
) -> Skeleton:
    """`steps` are the complete steps, one for each number. `start` and `end` are those of the rank's collectives."""
    communication = times.get("communication", Intervals.none())
    waiting, waited = waits_for_each(communication, start, end)
    # The trace does not show when a hidden collective was first needed. It was by the next wait, or the step's end.
    later_waits = np.sort(np.append(np.append(communication.start, end[waited > 0]), steps.end))
    next_wait = later_waits[np.minimum(np.searchsorted(later_waits, end), len(later_waits) - 1)]
    own = np.flatnonzero((steps.within(start, np.maximum(end, start + 1)) > 0) & (end > steps.start[0]))
    arrival, need = np.maximum(start, steps.start[0])[own], np.minimum(next_wait, steps.end[-1])[own]
    need = np.where(waited[own] > 0, np.minimum(end[own], steps.end[-1]), need)

    count = len(numbers)
    step = np.concatenate(
        [
            np.arange(count),
            np.minimum(np.searchsorted(steps.end, arrival, "right"), count - 1),
            np.searchsorted(steps.end, need, "left"),
            np.arange(count),
        ]
    )
    at = np.clip(np.concatenate([steps.start, arrival, need, steps.end]), steps.start[step], steps.end[step])
    kind = np.repeat(np.arange(4), [count, len(own), len(own), count])
    # At one instant, a collective that is over is needed before the next is arrived at.
    turn = np.concatenate([np.zeros(count), np.full(len(own), 2), np.where(need > arrival, 1, 3), np.full(count, 4)])
    order = np.lexsort((turn, at, step))
    at, kind, refers_to = at[order], kind[order], np.concatenate([numbers, own, own, numbers])[order]
    before = np.where(kind == 0, at, np.append(0, at[:-1]))

    # Waiting belongs to the next point of need in its step, or else it is a fixed cost.
    stood, is_need = waiting.within(before, at), kind == 2
    closes = np.flatnonzero(kind >= 2)
    stood_until = np.zeros(len(at), np.int64)
    stood_until[closes] = np.diff(np.cumsum(stood)[closes], prepend=0)
    work = {cause: time.within(before, at) for cause, time in times.items()}
    work["communication"] = communication.within(before, at) - stood + stood_until * ~is_need
    return Skeleton(
        kinds="".join(np.array(list("bane"))[kind]),
        refers_to=refers_to.tolist(),
        at_us=(at / 1e3).tolist(),
        waited_us=(stood_until * is_need / 1e3).tolist(),
        work_us={cause: (time / 1e3).tolist() for cause, time in work.items() if time.any()},
    )
