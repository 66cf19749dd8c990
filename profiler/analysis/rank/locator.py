"""Find where in the user's code an operator was called, or a moment was spent.

There are three sources. A stack sample of one of our own captures gives a line. Torch's own stacks give only a
function, since the line in their names is not the one that was running, but our own captures add the line of each call
to them. Without either, the range around a moment is the best that a trace has.
"""

import contextlib
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import msgspec
import numpy as np

from profiler.analysis.rank.nesting import NO_NODE, CallTree, on_axis
from profiler.analysis.rank.rank_trace import RankTrace, sorted_by_start
from profiler.common.stack_names import Spot, StackNames
from profiler.common.stacks import FileNames, Location, is_user_code
from profiler.records.capture_notes import Samples
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints, Mask

NOWHERE = -1
"""The index of the spot where none is known."""

# Fewer samples than this may have missed another thread's work.
_MIN_SAMPLES_TO_WORK_ALONE = 5
# A spot from torch's stacks keeps this many of its innermost callers.
_MAX_CALLERS = 6
# Torch names a call of a Python function like `train.py(12): main`.
_PYTHON_FRAME = re.compile(r"(.+\.py)\(\d+\): (.+)")

# What tells a call of an operator from others. It is empty if nothing does.
_CallKey = tuple[int, ...]


@dataclass
class StackSamples:
    """The stack samples of the thread that steps, on the trace's clock. The arrays have one entry for each sample."""

    samples: Samples
    names: StackNames
    at: Ints
    """When the sample was taken."""
    since: Ints
    """When the sample before was taken."""
    weight: Ints
    """The nanoseconds that it stands for."""
    stack: Ints
    warnings: list[str] = field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self.at)

    @property
    def works_alone(self) -> bool:
        """Whether the samples show that no other thread was at work."""
        return self.count >= _MIN_SAMPLES_TO_WORK_ALONE and not self.samples.busy_threads

    def with_stack(self, test: Callable[[int], bool]) -> Mask:
        """Return for each sample whether its stack passes the test."""
        stacks = [stack for stack in set(self.samples.stack) if test(stack)]
        return np.isin(self.stack, stacks)


def read_samples(table: EventTable) -> StackSamples:
    """Return a trace's stack samples. If it has none, or they are damaged, the result is empty."""
    try:
        samples = msgspec.convert(table.meta("stepProfiler", "samples", dict) or {}, Samples)
        return on_trace_clock(samples, table)
    except (ValueError, OverflowError, msgspec.ValidationError) as error:
        sampled = on_trace_clock(Samples(), table)
        sampled.warnings.append(f"Its stack samples are damaged ({error}), so findings name no line.")
        return sampled


def parse_python_frame(name: str) -> Location | None:
    """Return the function that an event of torch's own stacks stands for, or None if it is not a Python function."""
    match = _PYTHON_FRAME.fullmatch(name)
    return Location(match[1], None, match[2]) if match else None


class Locator:
    """Places moments, calls and samples in the code. Its `of_...` methods return indexes into `spots`, or `NOWHERE`."""

    def __init__(self, trace: RankTrace, sampled: StackSamples) -> None:
        table = trace.table
        self._trace = trace
        self._table = table
        self._sampled = sampled
        self.spots: list[Spot] = []
        self._spot_indexes: dict[Spot, int] = {}
        self._spots_with_call_line: set[int] = set()
        self.compiled_graphs = _name_compiled_graphs(trace)
        """The spot of each graph of torch.compile, by the index of its name in the trace."""
        self.functions = CallTree(table, table.of_kind(Kind.PYTHON) & table.named(_is_user_frame))
        """The calls of the user's functions in torch's own stacks."""
        self._ranges = CallTree(table, table.of_kind(Kind.ANNOTATION) & ~table.named(classify.is_wait_range))
        stepping_lanes = np.unique(table.lane[table.of_kind(Kind.STEP)]).tolist()
        self._main_lanes = stepping_lanes or trace.program_lanes.tolist()

    @property
    def knows_code(self) -> bool:
        """Whether the trace has torch's stacks or samples, and not only ranges."""
        return bool(len(self.functions) or self._sampled.count)

    def of_stacks(self, stacks: Ints) -> Ints:
        """Return the spot of each sampled stack."""
        distinct, index = np.unique(stacks, return_inverse=True)
        spots = [self._index_of(self._sampled.names.spot(stack)) for stack in distinct.tolist()]
        return np.array(spots, np.int64)[index]

    def of_moments(self, times: Ints, lanes: Ints | None = None) -> Ints:
        """Return the spot of the function around each time, or else of the range around it.

        Each is looked for on its own lane if `lanes` is given, and then on the thread that steps, which autograd's
        threads work for.
        """
        spots = np.full(len(times), NOWHERE)
        candidates = [np.full(len(times), lane) for lane in self._main_lanes]
        if lanes is not None:
            candidates.insert(0, lanes)
        for tree, locate in ((self.functions, self._in_functions), (self._ranges, self._in_ranges)):
            if not len(tree):
                continue
            for lane in candidates:
                pending = np.flatnonzero(spots == NOWHERE)
                positions = on_axis(lane[pending], times[pending])
                nodes = tree.enclosing(positions)
                is_inside = nodes >= 0
                spots[pending[is_inside]] = locate(nodes[is_inside], positions[is_inside])
        return spots

    def of_calls(self, nodes: Ints) -> Ints:
        """Return the spot at which each host node was called.

        A call whose line was not noted still gets one if samples found the same call, in this step or another, and
        always on that line.
        """
        trace = self._trace
        rows = trace.host.rows[nodes]
        spots = self.of_moments(self._table.start[rows], self._table.lane[rows])
        if not self._sampled.count or not len(trace.top_operators):
            return spots
        keys = self._call_keys(trace.callers(nodes))
        sampled_spots = np.array([self._sampled_spot_of_call.get(key, NOWHERE) for key in keys], np.int64)
        keeps_spot = (sampled_spots == NOWHERE) | np.isin(spots, list(self._spots_with_call_line))
        return np.where(keeps_spot, spots, sampled_spots)

    def of_launches(self) -> Ints:
        """Return the spot at which each device event was launched."""
        launch = self._trace.launch
        is_linked = launch >= 0
        spots = np.full(len(launch), NOWHERE)
        nodes, index = np.unique(launch[is_linked], return_inverse=True)
        spots[is_linked] = self.of_calls(nodes)[index]
        return spots

    @cached_property
    def sampled_operators(self) -> Ints:
        """For each sample, the host node of the innermost operator that was running, or `NO_NODE`."""
        host = self._trace.host
        times = self._sampled.at
        operators = np.full(len(times), NO_NODE)
        if not len(times):
            return operators
        for lane in self._trace.program_lanes.tolist():
            innermost = host.enclosing(on_axis(np.full(len(times), lane), times))
            operators = np.where(operators < 0, host.nearest(innermost, host.kind == Kind.OPERATOR), operators)
        return operators

    def _index_of(self, spot: Spot | None) -> int:
        """Return the spot's index in `spots`, to which it is added if it is new."""
        if spot is None:
            return NOWHERE
        if spot not in self._spot_indexes:
            self._spot_indexes[spot] = len(self.spots)
            self.spots.append(spot)
        return self._spot_indexes[spot]

    def _spots_by_name(self, tree: CallTree, nodes: Ints, describe: Callable[[int], Spot]) -> Ints:
        """Return a spot for each node. Of the nodes that have one name, the first stands for all."""
        _, first, index = np.unique(tree.name[nodes], return_index=True, return_inverse=True)
        spots = [self._index_of(describe(node)) for node in nodes[first].tolist()]
        return np.array(spots, np.int64)[index]

    # Lines from samples.

    @cached_property
    def _sampled_spot_of_call(self) -> dict[_CallKey, int]:
        """The spot of each call that samples found, if they always found it on the same line."""
        in_operator = self.sampled_operators >= 0
        keys = self._call_keys(self._trace.callers(self.sampled_operators[in_operator]))
        spots_by_call = defaultdict(list)
        for key, spot in zip(keys, self.of_stacks(self._sampled.stack[in_operator]).tolist(), strict=True):
            if key and spot != NOWHERE:
                spots_by_call[key].append(spot)
        unambiguous = {}
        for key, spots in spots_by_call.items():
            if len({self.spots[spot].where for spot in spots}) == 1:
                unambiguous[key] = spots[0]
        return unambiguous

    def _call_keys(self, nodes: Ints) -> list[_CallKey]:
        """Return each operator's name and shapes, and with torch's stacks also its function and its turn in that."""
        host = self._trace.host
        names = host.name[nodes]
        dims = self._table.dims[host.rows[nodes]]
        if not len(self.functions):
            return [(name, shape) if shape else () for name, shape in zip(names.tolist(), dims.tolist(), strict=True)]
        function = self.functions.enclosing(host.start[nodes])
        in_function = function >= 0
        top_starts = host.start[self._trace.top_operators]
        before_function = np.searchsorted(top_starts, self.functions.start[function])
        turn = np.searchsorted(top_starts, host.start[nodes]) - before_function
        function_names = np.where(in_function, self.functions.name[function], -1)
        columns = (names, dims, function_names, np.where(in_function, turn, 0))
        return list(zip(*(column.tolist() for column in columns), strict=True))

    # Functions and lines from torch's stacks.

    def _in_functions(self, nodes: Ints, positions: Ints) -> Ints:
        """Return the spots of positions inside these nodes of `functions`.

        Inside a call that the function makes, our own captures know the line of that call.
        """
        spots = self._spots_by_name(self.functions, nodes, self._function_spot)
        calls, line_of_row = self._calls_with_lines
        call = calls.enclosing(positions)
        has_line = np.append(calls.start, -1)[call] > self.functions.start[nodes]
        columns = (spots[has_line], self.functions.name[nodes[has_line]], line_of_row[calls.rows[call[has_line]]])
        keys = list(zip(*(column.tolist() for column in columns), strict=True))
        line_spots = {key: self._add_line_spot(*key) for key in dict.fromkeys(keys)}
        spots[has_line] = [line_spots[key] for key in keys]
        return spots

    def _function_spot(self, node: int) -> Spot:
        frames: list[Location] = []
        while node >= 0 and len(frames) <= _MAX_CALLERS:
            frames.append(self._frames[int(self.functions.name[node])])
            node = self.functions.parent[node]
        name, *callers = map(self._file_names.name_line, frames)
        return Spot(name, name, tuple(reversed(callers)), self._with_full_path(frames[0]))

    def _add_line_spot(self, function_spot: int, function_name: int, line: int) -> int:
        """Return the index of the spot for one line of a function. `function_name` is an index of the trace's names."""
        frame = self._frames[function_name]
        location = Location(frame.file, line, frame.function)
        function = self.spots[function_spot]
        where = self._file_names.name_line(location)
        index = self._index_of(Spot(where, function.function, function.callers, self._with_full_path(location)))
        self._spots_with_call_line.add(index)
        return index

    def _with_full_path(self, location: Location) -> Location:
        """Restore the entry of `sys.path` that torch cuts off a file's path, if exactly one listed file fits."""
        stacks = self._sampled.samples.stacks
        user_files = itertools.compress(stacks.files, stacks.is_user_file)
        paths = {path for path in user_files if path == location.file or path.endswith(f"/{location.file}")}
        if len(paths) != 1:
            return location
        return Location(paths.pop(), location.line, location.function)

    @cached_property
    def _frames(self) -> dict[int, Location]:
        """The user's functions in torch's stacks, by the index of their names, with paths as the trace has them."""
        frames = {}
        for name in np.unique(self.functions.name).tolist():
            if frame := parse_python_frame(self._table.names[name]):
                frames[name] = frame
        return frames

    @cached_property
    def _file_names(self) -> FileNames:
        # Samples know all of the job's files, and the trace only those that ran.
        sampled_files = self._sampled.names.files
        if sampled_files.namesakes:
            return sampled_files
        return FileNames(frame.file for frame in self._frames.values())

    @cached_property
    def _calls_with_lines(self) -> tuple[CallTree, Ints]:
        """The calls in torch's stacks whose line was noted, and for each row of the trace that line or 0."""
        table = self._table
        line_of_row = np.zeros(len(table), np.int64)
        with contextlib.suppress(OverflowError):  # The note may be damaged.
            call_times, call_lines = np.array(self._trace.notes.call_lines, np.int64).reshape(-1, 2).T
            rows = sorted_by_start(table, np.flatnonzero(table.of_kind(Kind.PYTHON)))
            starts = call_times - table.base_ns - table.origin_ns
            rows = rows[np.minimum(np.searchsorted(table.start[rows], starts), len(rows) - 1)]
            line_of_row[rows] = np.where(table.start[rows] == starts, call_lines, 0)
        return CallTree(table, line_of_row > 0), line_of_row

    # Ranges.

    def _in_ranges(self, nodes: Ints, positions: Ints) -> Ints:
        """Return the spots of positions inside these ranges. All positions in a range have the same one."""
        return self._spots_by_name(self._ranges, nodes, self._range_spot)

    def _range_spot(self, node: int) -> Spot:
        name = int(self._ranges.name[node])
        if name in self.compiled_graphs:
            return self.compiled_graphs[name]
        where = f"the range {self._table.names[name]}"
        return Spot(where, where)


def on_trace_clock(samples: Samples, table: EventTable) -> StackSamples:
    count = len(samples.stack)
    references = [wait.sample for wait in samples.loader_waits] + [thread.sample for thread in samples.busy_threads]
    has_equal_columns = len(samples.after_ns) == len(samples.weight_ns) == count
    if not has_equal_columns or not all(0 <= sample < count for sample in references):
        raise ValueError("their columns differ in length")
    times = np.maximum.accumulate(np.array([0, *samples.after_ns], np.int64))
    times += samples.began_ns - table.base_ns - table.origin_ns
    weight_by_stack = Counter[int]()
    for stack, weight in zip(samples.stack, samples.weight_ns, strict=True):
        weight_by_stack[stack] += weight
    return StackSamples(
        samples=samples,
        names=StackNames(samples.stacks, samples.loop_stack, weight_by_stack),
        at=times[1:],
        since=times[:-1],
        weight=np.array(samples.weight_ns, np.int64),
        stack=np.array(samples.stack, np.int64),
    )


def _is_user_frame(name: str) -> bool:
    match = _PYTHON_FRAME.fullmatch(name)
    return match is not None and is_user_code(match[1])


def _name_compiled_graphs(trace: RankTrace) -> dict[int, Spot]:
    """Name what torch.compile generates by the function that it was compiled from. Torch names it by a hash.

    The keys are the indexes of the `## Call CompiledFxGraph` names, and a spot reads like
    `model.py:12 in forward (compiled forward)`.
    """
    host = trace.host
    calls = np.flatnonzero(trace.host_named(classify.is_compiled_graph_call))
    if not len(calls):
        return {}
    names, first = np.unique(host.name[calls], return_index=True)
    calls = calls[first]
    is_region = trace.host_named(classify.compiled_region)
    is_backward = trace.host_named(classify.is_backward)
    sequence = trace.table.sequence[host.rows]
    spots = {}
    for name, call, backward_node in zip(names.tolist(), calls, host.nearest(calls, is_backward), strict=True):
        if backward_node >= 0:
            # Only the forward pass runs inside the region's range. Autograd's sequence number leads back to it.
            direction = "backward"
            forward_nodes = np.flatnonzero((sequence == sequence[backward_node]) & (sequence >= 0) & ~is_backward)
        else:
            direction = "forward"
            forward_nodes = np.array([call], np.int64)
        regions = host.nearest(forward_nodes, is_region)
        source, location = _compiled_source(trace, regions[regions >= 0])
        where = f"{source} (compiled {direction})"
        spots[name] = Spot(where, where, location=location)
    return spots


def _compiled_source(trace: RankTrace, regions: Ints) -> tuple[str, Location | None]:
    """Return the name and the location of the function that the last of these regions was compiled from."""
    match = None
    if len(regions):
        match = classify.compiled_region(trace.table.names[trace.host.name[regions[-1]]])
    if not match:
        return "a compiled function", None
    history = trace.notes.compiled
    by_frame = {function.frame: function for function in history.functions} if history else {}
    function = by_frame.get(int(match[1]))
    if function is None or not function.where:
        return f"compiled region {match[1]}", None
    return function.where, function.location
