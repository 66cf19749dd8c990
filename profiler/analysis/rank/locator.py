"""
Where in the code an operator was called, or a moment was spent.

A sample gives a line. Torch's stacks give only a function: the line in their names is not the one that was running.
Our own captures add the line of each call.
Without either, the range around it is the best that a trace has.

Name what torch.compile generates by the function that it was compiled from. Torch names it by a hash.

Why a rank waits for its DataLoader.

The stack samples of one of our own captures, on the trace's clock.
"""

import contextlib
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

import msgspec
import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.nesting import CallTree, on_axis
from profiler.analysis.rank_summary import LoaderTrouble
from profiler.common.stack_names import Spot, StackNames
from profiler.common.stacks import FileNames, Location, is_user_code
from profiler.records.capture_notes import NO_STACK, Samples
from profiler.records.compile_history import CompileHistory
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints

_ENOUGH_SAMPLES = 5
_NEARLY_ALL = 0.8


@dataclass
class Sampled:
    samples: Samples
    names: StackNames
    at: Ints
    since: Ints
    """When the sample before was taken."""
    weight: Ints
    stack: Ints
    warnings: list[str] = field(default_factory=list)

    @property
    def works_alone(self) -> bool:
        return len(self.at) >= _ENOUGH_SAMPLES and not self.samples.busy_threads

    def waits_for_requests(self, time: Intervals) -> bool:
        """Whether nearly all samples in that time stand in a wait for a socket or a queue."""
        weight = self.weight * time.holds(self.at)
        waiting = [stack for stack in np.unique(self.stack).tolist() if self.names.waits_for_requests(stack)]
        return bool(weight[np.isin(self.stack, waiting)].sum() > _NEARLY_ALL * weight.sum())


def read_samples(table: EventTable) -> Sampled:
    """Without samples, or with damaged ones, the result has none."""
    try:
        return _on_clock(msgspec.convert(table.meta("stepProfiler", "samples", dict) or {}, Samples), table)
    except (ValueError, OverflowError, msgspec.ValidationError) as error:
        sampled = _on_clock(Samples(), table)
        sampled.warnings.append(f"Its stack samples are damaged ({error}), so findings name no line.")
        return sampled


def _on_clock(samples: Samples, table: EventTable) -> Sampled:
    count = len(samples.stack)
    noted = [*(wait.sample for wait in samples.loader_waits), *(busy.sample for busy in samples.busy_threads)]
    if {len(samples.after_ns), len(samples.weight_ns)} != {count} or not all(0 <= number < count for number in noted):
        raise ValueError("their columns differ in length")
    times = np.maximum.accumulate(np.array([0, *samples.after_ns], np.int64))
    times += samples.began_ns - table.base_ns - table.origin_ns
    weights = Counter[int]()
    for stack, weight in zip(samples.stack, samples.weight_ns, strict=True):
        weights[stack] += weight
    names = StackNames(samples.stacks, samples.loop_stack, weights)
    return Sampled(samples, names, times[1:], times[:-1], *np.array([samples.weight_ns, samples.stack], np.int64))


_MOST = 0.7
_STEPS_FOR_A_PATTERN = 3


def find_loader_trouble(sampled: Sampled, waiting: Intervals, steps: int) -> LoaderTrouble | None:
    """None unless the samples show that most of the waiting was for workers."""
    is_waiting, weight = waiting.holds(sampled.at), sampled.weight
    waits = [wait for wait in sampled.samples.loader_waits if is_waiting[wait.sample]]
    stacks = [stack for stack in set(sampled.samples.stack) if sampled.names.starts_or_ends_workers(stack)]
    by_batch = Counter[int]({0: int(weight[is_waiting & np.isin(sampled.stack, stacks)].sum())})
    for wait in waits:
        by_batch[wait.batch] += int(weight[wait.sample])
    if 2 * by_batch.total() <= weight[is_waiting].sum():
        return None
    workers = max((wait.workers for wait in waits), default=None)
    if by_batch[0] >= _MOST * by_batch.total():
        return LoaderTrouble("epoch_start", workers)
    answered = [wait for wait in waits if wait.batch and wait.busy_workers is not None]
    if not answered:
        return LoaderTrouble("not_followed", workers)
    if others := [((wait.busy_workers or 0) - 1) / (wait.workers - 1) for wait in answered if wait.workers > 1]:
        # Behind one slow sample, the other workers finish their batches and then stand idle.
        is_one_sample = fmean(others) < 0.5
    elif steps >= _STEPS_FOR_A_PATTERN:
        # A worker that is always a little too slow gets ahead once recording slows the job, after one short wait.
        is_one_sample = max(by_batch.values()) >= max(_MOST * by_batch.total(), weight.sum() / steps)
    else:
        return None
    if 2 * sum(wait.stack == NO_STACK for wait in answered) > len(answered):
        return LoaderTrouble("handing_over", workers)
    return LoaderTrouble("slow_sample" if is_one_sample else "few_workers", workers)


def name_compiled_graphs(activity: Activity) -> dict[int, str]:
    """By the index of each `## Call CompiledFxGraph` name, a label such as `model.py:12 in forward (compiled)`."""
    table, host = activity.table, activity.host
    calls = np.flatnonzero(activity.host_named(classify.is_compiled_graph_call))
    names, first = np.unique(host.name[calls], return_index=True)
    if not len(names):
        return {}
    is_region, sequence = activity.host_named(classify.compiled_region), table.sequence[host.rows]
    is_backward = activity.host_named(classify.is_backward)
    history = table.noted("compiled", CompileHistory)
    wheres = {function.frame: function.where for function in history.functions} if history else {}
    labels = {}
    for name, call, node in zip(names.tolist(), calls[first], host.nearest(calls[first], is_backward), strict=True):
        forward = np.flatnonzero((sequence == sequence[node]) & (sequence >= 0) & ~is_backward) if node >= 0 else [call]
        regions = [region for region in host.nearest(np.array(forward, np.int64), is_region) if region >= 0]
        found = classify.compiled_region(table.names[host.name[regions[-1]]]) if regions else None
        where = (wheres.get(int(found[1])) or f"compiled region {found[1]}") if found else "a compiled function"
        labels[name] = f"{where} (compiled {'backward' if node >= 0 else 'forward'})"
    return labels


NOWHERE = -1
_FRAME = re.compile(r"(.+\.py)\(\d+\): (.+)")
_MAX_CALLERS = 6


class Locator:
    """Its methods return indexes into `spots`."""

    def __init__(self, activity: Activity, sampled: Sampled) -> None:
        self.compiled = name_compiled_graphs(activity)
        self.spots: list[Spot] = []
        self._numbers: dict[Spot, int] = {}
        self._exact: set[int] = set()
        self._activity, self._table, self._sampled = activity, activity.table, sampled
        table = activity.table
        self.functions = CallTree(table, table.of_kind(Kind.PYTHON) & table.named(_user_frame))
        self._ranges = CallTree(table, table.of_kind(Kind.ANNOTATION) & ~table.named(classify.is_range_of_a_wait))
        stepping = np.unique(table.lane[table.of_kind(Kind.STEP)]).tolist()
        self._working = np.flatnonzero(np.bincount(table.lane[activity.host.rows[activity.on_program_thread]])).tolist()
        self._lanes = stepping or self._working

    def number(self, spot: Spot | None) -> int:
        if spot is None:
            return NOWHERE
        if spot not in self._numbers:
            self._numbers[spot] = len(self.spots)
            self.spots.append(spot)
        return self._numbers[spot]

    def of_stacks(self, stacks: Ints) -> Ints:
        distinct, index = np.unique(stacks, return_inverse=True)
        return np.array([self.number(self._sampled.names.spot(stack)) for stack in distinct.tolist()], np.int64)[index]

    def of_moments(self, times: Ints, lanes: Ints | None = None) -> Ints:
        """On these lanes, or else on the thread that steps, which autograd's threads work for."""
        found = np.full(len(times), NOWHERE)
        candidates = [*([] if lanes is None else [lanes]), *(np.full(len(times), lane) for lane in self._lanes)]
        for tree, describe in ((self.functions, self._function), (self._ranges, self._range)):
            for lane in candidates if len(tree) else ():
                open_ = np.flatnonzero(found == NOWHERE)
                nodes = tree.enclosing(positions := on_axis(lane[open_], times[open_]))
                # Of the calls of one function, the first stands for all.
                is_inside = nodes >= 0
                _, first, index = np.unique(tree.name[nodes[is_inside]], return_index=True, return_inverse=True)
                spots = [self.number(describe(node)) for node in nodes[is_inside][first].tolist()]
                found[open_[is_inside]] = np.array(spots, np.int64)[index]
                if tree is self.functions:
                    self._add_lines(found, open_[is_inside], positions[is_inside], nodes[is_inside])
        return found

    def of_calls(self, nodes: Ints) -> Ints:
        """For host nodes. A line if samples found the same call, in this step or another, and always on that line."""
        rows = self._activity.host.rows[nodes]
        found = self.of_moments(self._table.start[rows], self._table.lane[rows])
        if len(self._sampled.at) and len(self._activity.top_operators):
            lines = [self._line_of_call.get(key, NOWHERE) for key in self._call_keys(self._activity.callers(nodes))]
            found = np.where(
                (np.array(lines, np.int64) == NOWHERE) | np.isin(found, [*self._exact]), found, lines
            ).astype(np.int64)
        return found

    def of_launches(self) -> Ints:
        """For each event on the device."""
        launch = self._activity.launch
        found = np.full(len(launch), NOWHERE)
        nodes, index = np.unique(launch[launch >= 0], return_inverse=True)
        found[launch >= 0] = self.of_calls(nodes)[index]
        return found

    @property
    def knows_code(self) -> bool:
        return bool(len(self.functions) or len(self._sampled.at))

    @cached_property
    def sampled_operators(self) -> Ints:
        """For each sample, the innermost host node that was running, or a negative number."""
        host, times = self._activity.host, self._sampled.at
        found = np.full(len(times), -1)
        for lane in self._working if len(times) else ():
            node = host.nearest(host.enclosing(on_axis(np.full(len(times), lane), times)), host.kind == Kind.OPERATOR)
            found = np.where(found < 0, node, found)
        return found

    @cached_property
    def _line_of_call(self) -> dict[tuple[int, ...], int]:
        is_inside, seen = self.sampled_operators >= 0, defaultdict(list)
        keys = self._call_keys(self._activity.callers(self.sampled_operators[is_inside]))
        for key, spot in zip(keys, self.of_stacks(self._sampled.stack[is_inside]).tolist(), strict=True):
            if key and spot != NOWHERE:
                seen[key].append(spot)
        return {key: own[0] for key, own in seen.items() if len({self.spots[spot].where for spot in own}) == 1}

    def _call_keys(self, nodes: Ints) -> list[tuple[int, ...]]:
        """What tells a call from others: its name, its shapes, and its turn in its function. It may be empty."""
        host, functions = self._activity.host, self.functions
        name, dims = host.name[nodes], self._table.dims[host.rows[nodes]]
        if not len(functions):
            return [key if key[1] else () for key in zip(name.tolist(), dims.tolist(), strict=True)]
        call, top = functions.enclosing(host.start[nodes]), host.start[self._activity.top_operators]
        turn = np.searchsorted(top, host.start[nodes]) - np.searchsorted(top, functions.start[call])
        columns = (name, dims, np.where(call >= 0, functions.name[call], -1), turn * (call >= 0))
        return list(zip(*(column.tolist() for column in columns), strict=True))

    def _add_lines(self, found: Ints, chosen: Ints, positions: Ints, functions: Ints) -> None:
        """Inside a call that a function makes, our own captures know the line of that call."""
        calls, lines = self._calls_with_lines
        nodes = calls.enclosing(positions)
        is_own = np.append(calls.start, -1)[nodes] > self.functions.start[functions]
        for at, row in zip(chosen[is_own].tolist(), calls.rows[nodes[is_own]].tolist(), strict=True):
            spot = self.spots[found[at]]
            file, _, function = spot.where.rpartition(" in ")
            found[at] = self.number(Spot(f"{file}:{lines[row]} in {function}", spot.function, spot.callers))
            self._exact.add(int(found[at]))

    @cached_property
    def _calls_with_lines(self) -> tuple[CallTree, Ints]:
        """With each row's line."""
        table, lines = self._table, np.zeros(len(self._table), np.int64)
        with contextlib.suppress(ValueError, TypeError, OverflowError):
            noted = np.array(table.meta("stepProfiler", "call_lines", list) or [], np.int64).reshape(-1, 2)
            rows = np.flatnonzero(table.of_kind(Kind.PYTHON))
            rows = rows[np.argsort(table.start[rows], kind="stable")]
            starts = noted[:, 0] - table.base_ns - table.origin_ns
            rows = rows[np.minimum(np.searchsorted(table.start[rows], starts), len(rows) - 1)]
            lines[rows] = noted[:, 1] * (table.start[rows] == starts)
        return CallTree(table, lines > 0), lines

    @cached_property
    def _files(self) -> FileNames:
        """Samples know all of the job's files, and the trace only those that ran."""
        sampled = self._sampled.names.files
        frames = (_user_frame(self._table.names[name]) for name in np.unique(self.functions.name).tolist())
        return sampled if sampled.namesakes else FileNames(frame[1] for frame in frames if frame)

    def _function(self, node: int) -> Spot:
        names: list[str] = []
        while node >= 0 and len(names) <= _MAX_CALLERS:
            if frame := _user_frame(self._table.names[self.functions.name[node]]):
                names.append(self._files.name_line(Location(frame[1], None, frame[2])))
            node = self.functions.parent[node]
        return Spot(names[0], names[0], tuple(names[:0:-1]))

    def _range(self, node: int) -> Spot:
        number = int(self._ranges.name[node])
        name = self.compiled.get(number) or f"the range {self._table.names[number]}"
        return Spot(name, name)


def _user_frame(name: str) -> re.Match[str] | None:
    frame = _FRAME.fullmatch(name)
    return frame if frame and is_user_code(frame[1]) else None
