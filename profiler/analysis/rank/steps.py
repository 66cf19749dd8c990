"""Find when each step of a trace begins and ends.

The steps are those that the job has noted for all of its threads, the trace's step marks, or a server's ranges around
each run of its model. Without usable marks they are found from the optimizer's steps or from work that repeats. Failing
that, the whole trace counts as one step.
"""

import numpy as np

from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.rank_trace import RankTrace, sorted_by_start
from profiler.analysis.rank_summary import StepSource
from profiler.analysis.thresholds import MIN_REPETITIONS
from profiler.trace import classify
from profiler.trace.classify import Kind, ServingStepKind
from profiler.trace.table import MAX_TIME_NS, EventTable, Ints

# A last step with no operator is a stub if it is shorter than this fraction of every other step.
_STUB_FRACTION = 0.02
# Marks that overlap by no more than this do so only through the rounding of their times.
_ROUNDING_NS = 1000
# A kernel that starts more than this long after its launch stood in the queue behind other work.
_QUEUED_NS = 1_000_000
# A server had no request in a gap between two marks that is this long, and as long as the step before it.
_SERVER_IDLE_NS = 50_000_000
# Work from before the first step held that step up only if the GPU was busy for this share of the time meanwhile.
_MIN_BUSY_SHARE = 0.5


class StepWindows:
    """The steps of a trace. The arrays have one entry for each step, and there is always at least one."""

    start: Ints
    end: Ints
    """`start` and `end` are each step's edges on the host."""
    numbers: list[int]
    """The steps' numbers. The list is empty if the whole trace counts as one step."""

    def __init__(self, trace: RankTrace, of_all_threads: bool = True) -> None:
        """Without `of_all_threads`, a server's steps are only those of the thread whose operators torch recorded."""
        table = trace.table
        marks = np.flatnonzero(table.of_kind(Kind.STEP))
        is_serving_range = table.of_kind(Kind.ANNOTATION, Kind.OPERATOR) & table.named(classify.serving_step_kind)
        serving_ranges = np.flatnonzero(is_serving_range)
        is_server = not len(marks)
        if is_server:
            marks = serving_ranges
        usable_marks = _distinct_marks(table, marks)
        self.has_odd_marks = len(usable_marks) < len(marks)
        """Whether marks that are empty or overlap were dropped or cut."""
        self.found_by: StepSource | None = None
        """How the steps were found, if the trace has no usable marks."""

        has_marks = len(usable_marks) > 0 and _covers_work(trace, usable_marks)
        thread_steps = _steps_of_all_threads(trace)
        self.spans_threads = of_all_threads and len(thread_steps) > 0
        """Whether several threads have made these steps."""
        if self.spans_threads:
            has_marks = False
            self.has_odd_marks = False
            self.numbers = thread_steps[:, 0].tolist()
            self.start = thread_steps[:, 1]
            self.end = thread_steps[:, 2]
        elif has_marks:
            self._use_marks(table, usable_marks, is_server)
        else:
            self._infer_steps(trace)
        self.kinds = self._serving_kinds(table, serving_ranges)
        """For each step of a server: `prefill`, `decode` or `mixed`."""

        self.complete = np.ones(len(self.start), bool)
        """False for a last step that was cut short. The steps that are complete are the measured ones."""
        if has_marks and len(usable_marks) > 1:
            self.complete[-1] = self._is_last_mark_complete(trace)
        elif self.found_by == "repetition":
            # The last repetition lacks whatever comes between two.
            self.complete[-1] = False
        self.measured_count = int(self.complete.sum())
        self.is_part_of_a_step = self.numbers == [trace.notes.unfinished_step]
        """Whether the capture ended inside its first step."""
        self.cutoff = MAX_TIME_NS if self.complete[-1] else int(self.start[-1])
        """What begins from here on is left out of the figures for each step."""
        if self.spans_threads:
            self.cutoff = int(self.end[-1])  # Torch goes on recording until its thread comes back.
        self.real_start, self.real_end = self._follow_device(trace)
        """When each step really begins and ends, which on a GPU is later than its mark."""
        self.measured = Intervals.covering(self.real_start[self.complete], self.real_end[self.complete])

    def number_at(self, times: Ints) -> list[int | None]:
        """Return the number of the latest step that began by each time."""
        steps = np.searchsorted(self.start, times, "right") - 1
        return [self.numbers[step] if self.numbers and step >= 0 else None for step in steps.tolist()]

    def _use_marks(self, table: EventTable, marks: Ints, is_server: bool) -> None:
        self.start = table.start[marks]
        self.end = table.end(marks)
        if (self.end[:-1] > self.start[1:] + _ROUNDING_NS).any():
            self.has_odd_marks = True
        self.end[:-1] = np.minimum(self.end[:-1], self.start[1:])
        if is_server:
            self.numbers = list(range(len(marks)))
            # Sampling and scheduling come between two marks. A long gap is a server that has no request.
            gaps = self.start[1:] - self.end[:-1]
            is_busy = gaps < np.maximum(_SERVER_IDLE_NS, (self.end - self.start)[:-1])
            self.end[:-1] = np.where(is_busy, self.start[1:], self.end[:-1])
        else:
            self.numbers = [classify.step_number(table.names[name]) for name in table.name[marks]]

    def _infer_steps(self, trace: RankTrace) -> None:
        iterations = _find_iterations(trace)
        if iterations is None:
            self.start = np.zeros(1, np.int64)
            self.end = np.array([trace.end_ns])
            self.numbers = []
            return
        self.found_by, edges = iterations
        self.start = edges[:-1]
        self.end = edges[1:]
        self.numbers = list(range(len(edges) - 1))

    def _serving_kinds(self, table: EventTable, serving_ranges: Ints) -> list[ServingStepKind | None]:
        kinds: list[ServingStepKind | None] = [None] * len(self.start)
        steps = np.searchsorted(self.start, table.start[serving_ranges], "right") - 1
        for step, row in zip(steps.tolist(), serving_ranges, strict=True):
            if step >= 0:
                kind = classify.serving_step_kind(table.names[table.name[row]])
                kinds[step] = kind if kinds[step] in (None, kind) else "mixed"
        return kinds

    def _is_last_mark_complete(self, trace: RankTrace) -> bool:
        # Stopping torch's profiler right after step() leaves the stub of one more step.
        lengths = self.end - self.start
        is_short = lengths[-1] < _STUB_FRACTION * lengths[:-1].min()
        if is_short and not (trace.host_start(trace.top_operators) >= self.start[-1]).any():
            return False
        return not trace.table.is_cut and self.numbers[-1] != trace.notes.unfinished_step

    def _follow_device(self, trace: RankTrace) -> tuple[Ints, Ints]:
        """Return each step's start and end, where a step lasts until the GPU work that it launched ends."""
        if not trace.has_device:
            return self.start, self.end
        table = trace.table
        rows = trace.device_rows
        step = self._launching_steps(trace)
        # The first entry is for work launched before the first step, and the last for work launched after all steps.
        work_end = np.zeros(len(self.start) + 2, np.int64)
        np.maximum.at(work_end, step + 1, table.end(rows))
        busy_ns = trace.device_busy.within(self.start[:1], work_end[:1])[0]
        if busy_ns < _MIN_BUSY_SHARE * (work_end[0] - self.start[0]):
            work_end[0] = 0  # The GPU mostly idled meanwhile, so that work held nothing up.
        # A first kernel that stood in the queue for long was behind work that the trace does not show.
        first = int(np.where(step >= 0, table.start[rows], MAX_TIME_NS).argmin())
        if trace.launch[first] >= 0 and step[first] >= 0 and not trace.host_queues_launches:
            launch_end = table.end(trace.host.rows[trace.launch[first : first + 1]])[0]
            if table.start[rows[first]] - launch_end > _QUEUED_NS:
                work_end[0] = max(work_end[0], table.start[rows[first]])
        ends = np.maximum.accumulate(np.maximum(np.append(0, self.end), work_end[:-1]))
        return np.maximum(self.start, ends[:-1]), ends[1:]

    def _launching_steps(self, trace: RankTrace) -> Ints:
        """Return the index of the step that launched each device event: -1 before all steps, and their count after."""
        table = trace.table
        rows = trace.device_rows
        is_linked = trace.launch >= 0
        step = np.searchsorted(self.start, trace.launch_time, "right") - 1
        if is_linked.any():
            # An event with no launch that comes before all that have one was launched before the trace began.
            first_correlation = table.correlation[rows[is_linked]].min()
            first_kernel_start = table.start[rows[is_linked & ~trace.is_device_copy]].min(initial=MAX_TIME_NS)
            correlation = table.correlation[rows]
            is_earlier = np.where(
                correlation >= 0, correlation < first_correlation, table.start[rows] < first_kernel_start
            )
            if first_kernel_start < MAX_TIME_NS:
                step[~is_linked & is_earlier] = -1
        step[trace.launch_time >= self.end[-1]] = len(self.start)
        return step


def _steps_of_all_threads(trace: RankTrace) -> Ints:
    """Return a row with the number, start and end of each step, where several threads stepped, and otherwise none.

    Torch's marks then span all the steps between two of one thread's.
    """
    no_steps = np.zeros((0, 3), np.int64)
    try:
        steps = np.array(trace.notes.thread_steps, np.int64).reshape(-1, 3)
        steps[:, 1:] = np.maximum(steps[:, 1:] - (trace.table.base_ns + trace.table.origin_ns), 0)
    except OverflowError:
        return no_steps
    edges = steps[:, 1:].ravel()
    is_in_order = (np.diff(edges) >= 0).all() and (edges < MAX_TIME_NS).all()
    return steps if is_in_order else no_steps


def _distinct_marks(table: EventTable, marks: Ints) -> Ints:
    """Return the marks by start, without those that are empty or lie inside another.

    Two profilers in one job, or a damaged file, can leave such marks.
    """
    marks = marks[np.lexsort((-table.duration[marks], table.start[marks]))]
    end = table.end(marks)
    ends_later = end > np.append(-1, np.maximum.accumulate(end)[:-1])
    return marks[(table.duration[marks] > 0) & ends_later]


def _covers_work(trace: RankTrace, marks: Ints) -> bool:
    """Return whether the marks hold any of the work. They do not if a script calls step() only outside its loop."""
    replays = np.flatnonzero(trace.host_named(classify.is_graph_launch))
    starts = trace.host_start(np.append(trace.top_operators, replays))
    return not len(starts) or bool(Intervals.of(trace.table, marks).holds(starts).any())


def _find_iterations(trace: RankTrace) -> tuple[StepSource, Ints] | None:
    """Return how the iterations of a trace without marks were found, and the edges between them."""
    # The block that `record()` was given is the one thing that its user asked about.
    if trace.notes.source == "record":
        return None
    table = trace.table
    operators = trace.top_operators[trace.on_program_thread[trace.top_operators]]
    rows = sorted_by_start(table, trace.host.rows[operators])
    layers = rows[table.named(classify.is_layer)[rows]]
    if not len(layers):
        return None
    ends = _optimizer_ends(trace, table.start[layers])
    if len(ends) > 1:
        # An optimizer's step ends its iteration, so what follows the last is no whole step.
        return "optimizer", np.append(table.start[trace.host.rows].min(), ends)
    # Autograd's thread may run backward during the next forward pass, so one thread's order is used.
    layers = layers[table.lane[layers] == table.lane[layers[0]]]
    period = _period(table.name[layers].astype(np.int64) * len(table.texts) + table.dims[layers])
    if not period:
        return None
    return "repetition", np.append(table.start[layers[::period]], trace.end_ns)


def _optimizer_ends(trace: RankTrace, layer_starts: Ints) -> Ints:
    """Return the ends of the optimizer steps that end an iteration."""
    rows = trace.host.rows[trace.host.outermost(trace.host_named(classify.optimizer_step))]
    ends = np.sort(trace.table.end(rows))
    # An optimizer that steps once for each parameter group has no layer in between.
    has_layer_after = np.diff(np.searchsorted(layer_starts, ends)) > 0
    ends = ends[np.append(has_layer_after, True)[: len(ends)]]
    # Where optimizers take turns, as in a GAN, the last of a round ends the iteration.
    layers_between = np.diff(np.searchsorted(layer_starts, ends))
    turns = _period(layers_between) or 1
    return ends[turns - 1 :: turns]


def _period(keys: Ints) -> int | None:
    """Return the length of the shortest stretch that the whole sequence repeats.

    A model's equal layers are no such stretch, because its first and last layers differ from them.
    """
    longest = len(keys) // MIN_REPETITIONS
    candidates = np.flatnonzero(keys[: longest + 1] == keys[:1])[1:]
    for period in candidates.tolist():
        # The end is tried first, since that is where most candidates fail.
        if keys[-1] == keys[(len(keys) - 1) % period] and np.array_equal(keys[period:], keys[:-period]):
            return int(period)
    return None
