"""Add up a rank's time by the user's code: by module, by source line, and as a tree of Python calls.

Modules need torch's own stacks. Time goes to source lines where there are samples, and else to functions where there
are stacks. The tree of calls is that of the thread that steps, and is drawn as a flame graph.
"""

import re
from collections import Counter, defaultdict
from typing import Literal, NamedTuple

import numpy as np

from profiler.analysis.rank.intervals import last_at_or_before
from profiler.analysis.rank.locator import NOWHERE, Locator, StackSamples, parse_python_frame
from profiler.analysis.rank.nesting import NO_NODE, CallTree, Floats
from profiler.analysis.rank.rank_trace import RankTrace, heaviest, pack_pairs, unpack_pair
from profiler.analysis.rank_summary import CodeTime, PythonCall
from profiler.common.stacks import Location, name_line
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints, Mask

# A summary keeps this many of the largest modules, source lines and Python calls.
_MAX_MODULES = 1000
_MAX_SOURCES = 300
_MAX_CALLS = 1000
# The tree of calls goes this deep, leaves out calls with this share of the time or less, and cuts names to this length.
_MAX_CALL_DEPTH = 200
_MIN_CALL_SHARE = 0.001
_MAX_CALL_NAME_LENGTH = 200
# A module that calls itself is noticed through this many modules in between, which bounds the work on deep stacks.
_MAX_RECURSION_DISTANCE = 64

# The passes in which a module takes time, as indexes into arrays.
_FORWARD = 0
_BACKWARD = 1
_RECOMPUTE = 2
_PASS_COUNT = 3

_NO_CALLER = -1
_INSTANCE_NUMBER = re.compile(r"_\d+$")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
# Traces of earlier releases have the folder torch_compat.
_OUR_WRAPPERS = re.compile(
    r"/profiler/capture/(private/(torch_|libtorch|distributed)|torch_compat/|probes/|collectors/|monitor|recorders/|spans\.py)"
)


# Modules.


class Modules:
    """The calls of `nn.Module`s, with the parts of the backward pass that belong to each."""

    def __init__(self, trace: RankTrace) -> None:
        table = trace.table
        self._trace = trace
        self._table = table
        is_chosen = table.of_kind(Kind.PYTHON) & table.named(classify.is_module_call)
        if is_chosen.any():
            is_chosen |= table.of_kind(Kind.OPERATOR) & table.named(classify.is_autograd_node)
        tree = CallTree(table, is_chosen)
        self._tree = tree
        """The calls of modules and the nodes of autograd. The arrays below have one entry for each."""
        self._is_call = tree.kind == Kind.PYTHON
        nodes = np.arange(len(tree))
        in_backward = tree.nearest(nodes, ~self._is_call) >= 0
        self._pass = np.where(in_backward, _RECOMPUTE, _FORWARD)
        self._pass[~self._is_call] = _BACKWARD
        self._call = np.where(self._is_call, nodes, NO_NODE)
        """For each node, the call of a module that it is, or that it differentiates."""
        if len(tree):
            self._call[~self._is_call] = self._differentiated_calls(np.flatnonzero(~self._is_call))

    def names_at(self, positions: Ints) -> list[str | None]:
        """Return the name of the innermost module at each position of `on_axis`."""
        calls = np.append(self._call, NO_NODE)[self._tree.enclosing(positions)]
        names = np.append(self._tree.name, -1)[calls].tolist()
        labels = {name: self._label(name) for name in set(names) if name >= 0}
        return [labels.get(name) for name in names]

    def summarise(self) -> list[CodeTime]:
        """Return the largest modules. A module's time includes that of the modules which it calls."""
        tree = self._tree
        if not len(tree):
            return []
        callers = self._callers()
        totals_us = np.round(self._inclusive_ns(callers) / 1e3, 3)
        call_counts = np.bincount(tree.name[self._pass == _FORWARD], minlength=len(self._table.names))
        has_parent = self._is_call & (callers >= 0) & (tree.name[callers] != tree.name)
        parents = heaviest(tree.name[has_parent], tree.name[callers[has_parent]], tree.duration[has_parent])
        names = np.unique(tree.name[self._is_call])
        names = names[np.argsort(-totals_us.sum((0, 1))[names], kind="stable")]
        modules = []
        for name in names[:_MAX_MODULES].tolist():
            host_us, device_us = np.round(totals_us[:, :, name].sum(1), 3).tolist()
            host_by_pass, device_by_pass = totals_us[:, :, name].tolist()
            module = CodeTime(
                name=self._label(name),
                count=int(call_counts[name]),
                host_us=host_us,
                device_us=device_us,
                kind=self._class_name(name),
                forward_host_us=host_by_pass[_FORWARD],
                backward_host_us=host_by_pass[_BACKWARD],
                recompute_host_us=host_by_pass[_RECOMPUTE],
                forward_device_us=device_by_pass[_FORWARD],
                backward_device_us=device_by_pass[_BACKWARD],
                recompute_device_us=device_by_pass[_RECOMPUTE],
                parent=self._label(parents[name]) if name in parents else None,
                event=self._table.names[name],
            )
            modules.append(module)
        return modules

    def _inclusive_ns(self, callers: Ints) -> Floats:
        """Return the modules' times, indexed by host (0) or device (1), then by pass, and then by name."""
        trace = self._trace
        tree = self._tree
        is_linked = trace.launch >= 0
        launched_in = tree.enclosing(trace.host.start[trace.launch[is_linked]])
        device_ns = np.bincount(launched_in + 1, self._table.duration[trace.device_rows[is_linked]], len(tree) + 1)[1:]
        self_times = (tree.self_time(), device_ns)
        totals = np.zeros((len(self_times), _PASS_COUNT, len(self._table.names)))

        # Each round gives the nodes' self time to their modules, and then goes on to the callers of those.
        nodes = np.flatnonzero(self._call >= 0)
        calls = self._call[nodes]
        counted_names = [np.full(len(nodes), -1)]
        while len(nodes):
            names = tree.name[calls]
            # A module that calls itself would otherwise count that time twice.
            is_new = (np.array(counted_names) != names).all(0)
            for total, self_time in zip(totals, self_times, strict=True):
                np.add.at(total, (self._pass[nodes], names), self_time[nodes] * is_new)
            has_caller = callers[calls] >= 0
            counted_names = [counted[has_caller] for counted in (*counted_names[-_MAX_RECURSION_DISTANCE:], names)]
            nodes = nodes[has_caller]
            calls = callers[calls][has_caller]
        return totals

    def _callers(self) -> Ints:
        """Return the module call around each node. A recomputed module has the caller of its first forward pass."""
        tree = self._tree
        has_caller = (tree.parent >= 0) & self._is_call[tree.parent]
        callers = np.where(has_caller, tree.parent, NO_NODE)
        last_to_first = np.flatnonzero(self._pass == _FORWARD)[::-1]
        forward_caller_by_name = np.full(len(self._table.names), NO_NODE)
        forward_caller_by_name[tree.name[last_to_first]] = callers[last_to_first]
        return np.where(~has_caller & (self._pass == _RECOMPUTE), forward_caller_by_name[tree.name], callers)

    def _differentiated_calls(self, autograd_nodes: Ints) -> Ints:
        """Return for each autograd node the call of the module in which the forward pass made it."""
        trace = self._trace
        sequence = self._table.sequence[trace.host.rows]
        forward = np.flatnonzero((sequence >= 0) & ~trace.host_named(classify.is_backward))
        if not len(forward):
            return np.full(len(autograd_nodes), NO_NODE)
        forward = forward[np.lexsort((trace.host_start(forward), sequence[forward]))]
        wanted = self._table.sequence[self._tree.rows[autograd_nodes]]
        # Several operators see one sequence number, and the last of them made the node.
        made_by = forward[last_at_or_before(sequence[forward], wanted)]
        call = self._tree.enclosing(trace.host.start[made_by])
        return np.where((sequence[made_by] == wanted) & (call >= 0) & self._is_call[call], call, NO_NODE)

    def _label(self, name: int) -> str:
        """Return the user's name for a module, such as `layers.0.mlp`, or else torch's, such as `Mlp_0`."""
        torch_label = self._torch_label(name)
        user_name = self._trace.notes.module_names.get(torch_label)
        if not user_name:
            return torch_label
        # An index says little by itself, so the class then follows it.
        if user_name.rpartition(".")[2].isdecimal():
            return f"{user_name} ({self._class_name(name)})"
        return user_name

    def _class_name(self, name: int) -> str:
        return _INSTANCE_NUMBER.sub("", self._torch_label(name))

    def _torch_label(self, name: int) -> str:
        return self._table.names[name].removeprefix(classify.MODULE_PREFIX)


# Source lines.


def summarise_sources(
    trace: RankTrace, sampled: StackSamples, locator: Locator
) -> tuple[list[CodeTime], dict[int, str]]:
    """Return the largest lines or functions, and for each operator's name the one that has most of its time."""
    host = trace.host
    totals = defaultdict[str, Counter[str]](Counter)

    def add(column: Literal["count", "host_ns", "device_ns"], spots: Ints, values: Ints | Floats) -> None:
        for spot, total in enumerate(np.bincount(spots + 1, values)[1:].tolist()):
            if total:
                totals[locator.spots[spot].where][column] += total

    busiest_spots: dict[int, int] = {}
    if len(locator.functions) or (sampled.count and trace.has_device):
        outermost = host.outermost(host.kind == Kind.OPERATOR)
        spots = locator.of_calls(outermost)
        add("device_ns", spots, trace.device_time[outermost])
        if not sampled.count:
            add("count", spots, np.ones(len(outermost)))
            add("host_ns", spots, host.duration[outermost])
        busiest_spots = _busiest_spots_of_calls(host, outermost, spots)
    if sampled.count:
        spots = locator.of_stacks(sampled.stack)
        add("count", spots, np.ones(len(spots)))
        add("host_ns", spots, sampled.weight)
        busiest_spots |= _busiest_spots_of_samples(host, locator.sampled_operators, spots, sampled.weight)

    sources = [
        CodeTime(where, round(total["count"]), round(total["host_ns"] / 1e3, 3), round(total["device_ns"] / 1e3, 3))
        for where, total in totals.items()
    ]
    sources.sort(key=lambda source: -source.host_us - source.device_us)
    return sources[:_MAX_SOURCES], {name: locator.spots[spot].where for name, spot in busiest_spots.items()}


def _busiest_spots_of_calls(host: CallTree, outermost: Ints, outermost_spots: Ints) -> dict[int, int]:
    """Return the spot with most time for each operator's name. An operator has the spot of the outermost around it."""
    operators = np.flatnonzero(host.kind == Kind.OPERATOR)
    spots = outermost_spots[np.searchsorted(outermost, operators, "right") - 1]
    placed = operators[spots != NOWHERE]
    return heaviest(host.name[placed], spots[spots != NOWHERE], host.duration[placed])


def _busiest_spots_of_samples(host: CallTree, operators: Ints, spots: Ints, weights: Ints) -> dict[int, int]:
    """Return the spot with most time for each name. A sample counts for its operator and for all nodes around that."""
    nodes = np.where(spots == NOWHERE, NO_NODE, operators)
    levels = []
    while (has_node := nodes >= 0).any():
        levels.append((host.name[nodes[has_node]], spots[has_node], weights[has_node]))
        nodes = np.where(has_node, host.parent[nodes], NO_NODE)
    if not levels:
        return {}
    all_names, all_spots, all_weights = map(np.concatenate, zip(*levels, strict=True))
    return heaviest(all_names, all_spots, all_weights)


# The tree of Python calls.


class _RawCall(NamedTuple):
    """An entry in a list of calls in which callers come first."""

    caller: int
    """Its caller's index in the same list, or `_NO_CALLER`."""
    name: str
    """It is empty for a call that is to be passed over."""
    time_ns: float


def python_calls(table: EventTable, sampled: StackSamples) -> list[PythonCall]:
    """Return the calls of the thread that steps: from torch's stacks if they were recorded, and else from samples."""
    is_call = table.of_kind(Kind.PYTHON)
    if is_call.any():
        on_stepping_thread = is_call & np.isin(table.lane, table.lane[table.of_kind(Kind.STEP)])
        calls = _calls_from_stacks(table, on_stepping_thread if on_stepping_thread.any() else is_call)
    else:
        calls = _calls_from_samples(sampled)
    return _keep_largest(_merge_calls(calls))


def _calls_from_stacks(table: EventTable, is_chosen: Mask) -> list[_RawCall]:
    tree = CallTree(table, is_chosen)
    depth = tree.depth()
    calls: list[_RawCall] = []
    # The extra entry at the end is what a node without a parent looks up.
    call_of_node = np.full(len(tree) + 1, _NO_CALLER, np.int64)
    for level in range(min(int(depth.max()) + 1, _MAX_CALL_DEPTH)):
        nodes = np.flatnonzero(depth == level)
        pairs, index = np.unique(pack_pairs(call_of_node[tree.parent[nodes]], tree.name[nodes]), return_inverse=True)
        call_of_node[nodes] = len(calls) + index
        for pair, time_ns in zip(pairs.tolist(), np.bincount(index, tree.duration[nodes]).tolist(), strict=True):
            caller, name = unpack_pair(pair)
            frame = parse_python_frame(table.names[name])
            label = name_line(frame) if frame else _ADDRESS.sub("", table.names[name])
            calls.append(_RawCall(caller, label, time_ns))
    return calls


def _calls_from_samples(sampled: StackSamples) -> list[_RawCall]:
    stacks = sampled.samples.stacks
    is_shown = [bool(file) and not _OUR_WRAPPERS.search(file) for file in stacks.files]
    calls = []
    for index, frame in enumerate(stacks.frames):
        name = ""
        if is_shown[frame.file]:
            name = sampled.names.files.name_line(Location(stacks.files[frame.file], None, frame.function))
        calls.append(_RawCall(frame.caller, name, sampled.names.time_through(index)))
    return calls


def _merge_calls(raw_calls: list[_RawCall]) -> list[PythonCall]:
    """Make one call of those that have the same name and caller. What a nameless call calls goes to its caller."""
    calls: list[PythonCall] = []
    index_by_key: dict[tuple[int, str], int] = {}
    merged_index: list[int] = []
    for raw_call in raw_calls:
        caller = merged_index[raw_call.caller] if raw_call.caller >= 0 else _NO_CALLER
        if not raw_call.name:
            merged_index.append(caller)
            continue
        key = (caller, raw_call.name)
        if key not in index_by_key:
            index_by_key[key] = len(calls)
            calls.append(PythonCall(caller, raw_call.name, 0.0))
        merged_index.append(index_by_key[key])
        calls[index_by_key[key]].time_us += raw_call.time_ns / 1e3
    return calls


def _keep_largest(calls: list[PythonCall]) -> list[PythonCall]:
    min_us = _MIN_CALL_SHARE * sum(call.time_us for call in calls if call.caller < 0)
    by_time = sorted(range(len(calls)), key=lambda index: -calls[index].time_us)
    largest = set(by_time[:_MAX_CALLS])
    kept: list[PythonCall] = []
    new_index = {_NO_CALLER: _NO_CALLER}
    for index, call in enumerate(calls):
        if index in largest and call.time_us > min_us and call.caller in new_index:
            new_index[index] = len(kept)
            kept.append(PythonCall(new_index[call.caller], call.name[:_MAX_CALL_NAME_LENGTH], round(call.time_us, 1)))
    return kept
