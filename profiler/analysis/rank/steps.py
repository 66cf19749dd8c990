"""
When each step begins and ends.

Find the steps of a trace that has no usable step marks.
"""

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.thresholds import MIN_REPETITIONS
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import MAX_TIME_NS, Ints


def find_iterations(activity: Activity) -> tuple[str, Ints] | None:
    """How they were found, and the edges between them. What follows the last edge is no whole step."""
    table = activity.table
    top = activity.top_operators[activity.on_program_thread[activity.top_operators]]
    rows = activity.host.rows[top]
    rows = rows[np.argsort(table.start[rows], kind="stable")]
    layers = rows[table.named(classify.is_layer)[rows]]
    if not len(layers):
        return None
    if len(ends := _optimizer_ends(activity, table.start[layers])) > 1:
        return "optimizer", np.append(table.start[activity.host.rows].min(), ends)
    # Autograd's thread may run backward beside the next forward, so one thread's order is used.
    layers = layers[table.lane[layers] == table.lane[layers[0]]]
    period = _period(table.name[layers].astype(np.int64) * len(table.texts) + table.dims[layers])
    return ("repetition", table.start[layers[::period]]) if period else None


def _optimizer_ends(activity: Activity, layer_starts: Ints) -> Ints:
    """Where optimizers take turns, as in a GAN, the last of a round ends the iteration."""
    table = activity.table
    rows = activity.host.rows[activity.host.outermost(activity.host_named(classify.optimizer_step))]
    ends = np.sort(table.end(rows))
    # One that steps once for each parameter group has no layer in between.
    ends = ends[np.append(np.diff(np.searchsorted(layer_starts, ends)) > 0, True)[: len(ends)]]
    work = np.diff(np.searchsorted(layer_starts, ends))
    turns = _period(work) or 1
    return ends[turns - 1 :: turns]


def _period(keys: Ints) -> int | None:
    """The shortest stretch that the whole sequence repeats. A model's equal layers are none, for its first and last."""
    for period in np.flatnonzero(keys[: len(keys) // MIN_REPETITIONS + 1] == keys[:1])[1:].tolist():
        # The end is tried first, since that is where most candidates fail.
        if keys[-1] == keys[(len(keys) - 1) % period] and np.array_equal(keys[period:], keys[:-period]):
            return int(period)
    return None


_STUB_FRACTION = 0.02
_ROUNDING_NS = 1000
_QUEUED_NS = 1_000_000
_IDLE_NS = 50_000_000


class StepWindows:
    """The steps of a trace. Without marks or work that repeats, the whole trace is the one window."""

    def __init__(self, activity: Activity) -> None:
        table = activity.table
        rows = np.flatnonzero(table.of_kind(Kind.STEP))
        serving = np.flatnonzero(
            table.of_kind(Kind.ANNOTATION, Kind.OPERATOR) & table.named(classify.serving_step_kind)
        )
        is_served, rows = not len(rows), rows if len(rows) else serving
        rows = rows[np.lexsort((-table.duration[rows], table.start[rows]))]
        # Two profilers in one job, or a damaged file, can leave marks that are empty or lie inside another.
        is_distinct = (table.duration[rows] > 0) & (
            table.end(rows) > np.append(-1, np.maximum.accumulate(table.end(rows))[:-1])
        )
        self.odd_marks, rows = int((~is_distinct).sum()), rows[is_distinct]
        self.numbers = [
            turn if is_served else classify.step_number(table.names[name]) for turn, name in enumerate(table.name[rows])
        ]
        self.found_by: str | None = None
        has_marks = bool(self.numbers) and _covers_work(activity, rows)
        if not has_marks and (found := _iterations(activity)):
            self.found_by, edges = found
            # Optimizer steps end their iterations. The last repetition lacks whatever comes between two.
            edges = edges if self.found_by == "optimizer" else np.append(edges, _end_of(activity))
            self.start, self.end, self.numbers, rows = edges[:-1], edges[1:], list(range(len(edges) - 1)), rows[:0]
        elif has_marks:
            self.start, self.end = table.start[rows], table.end(rows)
            self.odd_marks += int((self.end[:-1] > self.start[1:] + _ROUNDING_NS).sum())
            self.end[:-1] = np.minimum(self.end[:-1], self.start[1:])
            if is_served:
                # Sampling and scheduling come between two marks. A long gap is a server that has no request.
                is_busy = self.start[1:] - self.end[:-1] < np.maximum(_IDLE_NS, (self.end - self.start)[:-1])
                self.end[:-1] = np.where(is_busy, self.start[1:], self.end[:-1])
        else:
            self.start, self.end = np.zeros(1, np.int64), np.array([_end_of(activity)])
            self.numbers, rows = [], rows[:0]
        self.kinds: list[str | None] = [None] * len(self.start)
        """In a server: `prefill`, `decode` or `mixed`."""
        for at, row in zip(np.searchsorted(self.start, table.start[serving], "right").tolist(), serving, strict=True):
            if at:
                kind = classify.serving_step_kind(table.names[table.name[row]])
                self.kinds[at - 1] = kind if self.kinds[at - 1] in (None, kind) else "mixed"
        self.complete = np.ones(len(self.start), bool)
        self.complete[-1] = self.found_by != "repetition"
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
        self.is_part_of_a_step = self.numbers == [table.meta("stepProfiler", "unfinished_step", int)]
        self.cutoff = MAX_TIME_NS if self.complete[-1] else int(self.start[-1])
        """What begins from here on is left out of figures for each step."""
        self.own_start, self.own_end = self._follow_device(activity)
        """When each step really begins and ends, which on a device is later than its mark."""
        self.measured = Intervals.covering(self.own_start[self.complete], self.own_end[self.complete])

    def _follow_device(self, activity: Activity) -> tuple[Ints, Ints]:
        """A step lasts until the device work that it launched ends. Work launched before the first is not its own."""
        if not activity.has_device:
            return self.start, self.end
        table, rows, is_linked = activity.table, activity.device_rows, activity.launch >= 0
        step = np.searchsorted(self.start, activity.issued, "right") - 1
        if is_linked.any():
            known = table.correlation[rows[is_linked]].min()
            first_own = table.start[rows[is_linked & ~activity.is_device_copy]].min(initial=MAX_TIME_NS)
            is_earlier = np.where(
                table.correlation[rows] >= 0, table.correlation[rows] < known, table.start[rows] < first_own
            )
            step[~is_linked & is_earlier & (first_own < MAX_TIME_NS)] = -1
        step[activity.issued >= self.end[-1]] = len(self.start)
        last_work = np.zeros(len(self.start) + 2, np.int64)
        np.maximum.at(last_work, step + 1, table.end(rows))
        if 2 * activity.device_busy.within(self.start[:1], last_work[:1])[0] < last_work[0] - self.start[0]:
            last_work[0] = 0  # The device mostly idled meanwhile, so that work held nothing up.
        # A first kernel that stood in the queue for long was behind work that the trace does not show.
        first = int(np.where(step >= 0, table.start[rows], MAX_TIME_NS).argmin())
        if is_linked[first] and step[first] >= 0 and not table.meta("", "hostQueuesLaunches", bool):
            launched = table.end(activity.host.rows[activity.launch[first : first + 1]])[0]
            if table.start[rows[first]] - launched > _QUEUED_NS:
                last_work[0] = max(last_work[0], table.start[rows[first]])
        ends = np.maximum.accumulate(np.maximum(np.append(0, self.end), last_work[:-1]))
        return np.maximum(self.start, ends[:-1]), ends[1:]

    def number_at(self, times: Ints) -> list[int | None]:
        index = np.searchsorted(self.start, times, "right") - 1
        return [self.numbers[at] if self.numbers and at >= 0 else None for at in index.tolist()]


def _end_of(activity: Activity) -> int:
    return int(activity.table.end(activity.table.kind != Kind.IGNORED).max(initial=0))


def _iterations(activity: Activity) -> tuple[str, Ints] | None:
    """The block that `record()` was given is the one thing that its user asked about."""
    return None if activity.table.meta("stepProfiler", "source", str) == "record" else find_iterations(activity)


def _covers_work(activity: Activity, marks: Ints) -> bool:
    """A script that calls step() before its loop, or only after it, leaves marks beside all of its operators."""
    replays = np.flatnonzero(activity.host_named(classify.is_graph_launch))
    starts = activity.table.start[activity.host.rows[np.append(activity.top_operators, replays)]]
    return not len(starts) or bool(Intervals.of(activity.table, marks).holds(starts).any())
