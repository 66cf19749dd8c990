"""Where in the code an operator was called, or a moment was spent.

A sample gives a line. Torch's stacks give only a function: the line in their names is not the one that was running.
Our own captures add the line of each call.
Without either, the range around it is the best that a trace has.
"""

import contextlib
import re
from collections import defaultdict
from functools import cached_property

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.compiled_code import name_compiled_graphs
from profiler.analysis.rank.nesting import CallTree, on_axis
from profiler.analysis.rank.sampled import Sampled
from profiler.analysis.stack_names import Spot
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import Ints
from profiler.user_code import FileNames, is_user_code

NOWHERE = -1
_FRAME = re.compile(r"(.+\.py)\(\d+\): (.+)")
_MOST_CALLERS = 6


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
        while node >= 0 and len(names) <= _MOST_CALLERS:
            if frame := _user_frame(self._table.names[self.functions.name[node]]):
                names.append(self._files.name_line(frame[1], None, frame[2]))
            node = self.functions.parent[node]
        return Spot(names[0], names[0], tuple(names[:0:-1]))

    def _range(self, node: int) -> Spot:
        number = int(self._ranges.name[node])
        name = self.compiled.get(number) or f"the range {self._table.names[number]}"
        return Spot(name, name)


def _user_frame(name: str) -> re.Match[str] | None:
    frame = _FRAME.fullmatch(name)
    return frame if frame and is_user_code(frame[1]) else None
