"""Each step's length, and where it went."""

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.summary import Breakdown, Step
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import MAX_TIME_NS, Ints

# Operators this close belong to one phase, with the Python between them.
_PHASE_GAP_NS = 1_000_000
_STUB_FRACTION = 0.02


class StepWindows:
    """The steps of a trace. Without marks, the whole trace is the one window."""

    def __init__(self, activity: Activity) -> None:
        table = activity.table
        rows = np.flatnonzero(table.of_kind(Kind.STEP))
        rows = rows[np.argsort(table.start[rows], kind="stable")]
        self.numbers = [classify.step_number(table.names[name]) for name in table.name[rows]]
        if self.numbers:
            self.start, self.end = table.start[rows], table.end(rows)
        else:
            self.start, self.end = (
                np.zeros(1, np.int64),
                np.array([table.end(table.kind != Kind.IGNORED).max(initial=0)]),
            )
        self.complete = np.ones(len(self.start), bool)
        if len(rows) > 1:
            # Stopping torch's profiler right after step() leaves the stub of one more step.
            lengths = self.end - self.start
            is_stub = (
                lengths[-1] < _STUB_FRACTION * lengths[:-1].min()
                and not (table.start[activity.host.rows[activity.top_operators]] >= self.start[-1]).any()
            )
            self.complete[-1] = (
                not is_stub
                and not table.is_cut
                and self.numbers[-1] != table.meta("stepProfiler", "unfinished_step", int)
            )
        self.cutoff = MAX_TIME_NS if self.complete[-1] else int(self.start[-1])
        """What begins from here on is left out of figures for each step."""
        self.measured = Intervals.covering(self.start[self.complete], self.end[self.complete])

    def number_at(self, times: Ints) -> list[int | None]:
        index = np.searchsorted(self.start, times, "right") - 1
        return [self.numbers[at] if self.numbers and at >= 0 else None for at in index.tolist()]


def split_steps(activity: Activity, windows: StepWindows) -> list[Step]:
    """Each instant goes to the first phase that claims it."""
    lengths = windows.end - windows.start
    claimed = Intervals(lengths[:0], lengths[:0])
    parts, before = {}, np.zeros_like(lengths)
    for phase, time in _phases(activity).items():
        claimed |= time
        so_far = claimed.within(windows.start, windows.end)
        parts[f"{phase}_us"], before = (so_far - before) / 1e3, so_far
    parts["other_us"] = (lengths - before) / 1e3
    collecting = activity.garbage_collection.within(windows.start, windows.end) / 1e3
    return [
        Step(
            step=number,
            duration_us=float(lengths[index] / 1e3),
            start_us=float(windows.start[index] / 1e3),
            complete=bool(windows.complete[index]),
            breakdown=Breakdown(**{name: float(values[index]) for name, values in parts.items()}),
            gc_us=float(collecting[index]),
        )
        for index, number in enumerate(windows.numbers or [0])
    ]


def _phases(activity: Activity) -> dict[str, Intervals]:
    host = activity.host
    data, optimizer = activity.data_wait, activity.host_time(activity.host_named(classify.is_optimizer))
    backward = activity.host_time(activity.host_named(classify.is_backward), _PHASE_GAP_NS)
    if len(backward.end):
        # With a closure, as under Lightning, forward and backward run inside the optimizer's range.
        last = backward.end[np.maximum(np.searchsorted(backward.end, optimizer.end, "right") - 1, 0)]
        optimizer = Intervals(
            np.where((optimizer.start < last) & (last <= optimizer.end), last, optimizer.start), optimizer.end
        )
    # Whatever else computes is the forward pass, the loss included.
    operators = activity.host_time(
        host.outermost((host.kind == Kind.OPERATOR) & activity.on_working_thread), _PHASE_GAP_NS
    )
    forward = operators | activity.host_time(activity.host_named(classify.is_forward_range))
    return {
        "communication": activity.exposed_communication,
        "data": data,
        "optimizer": optimizer,
        "backward": backward,
        "forward": forward,
    }
