"""The time of the thread that steps, as a tree of Python functions, for a flame graph."""

import re
from collections.abc import Iterable

import numpy as np

from profiler.analysis.rank.nesting import CallTree
from profiler.analysis.rank.sampled import Sampled
from profiler.analysis.rank_summary import PythonCall
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable
from profiler.user_code import name_line

_MOST_CALLS, _MOST_DEPTH, _LEAST_SHARE = 1000, 200, 0.001
_FRAME = re.compile(r"(.+\.py)\(\d+\): (.+)")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_is_our_wrapper = re.compile(r"/profiler/capture/(torch_compat/|probes/|monitor/|recorders/|spans\.py)").search
# The number of its caller, its name, and its nanoseconds. Callers come first. One without a name is passed over.
_Node = tuple[int, str, float]


def python_calls(table: EventTable, sampled: Sampled) -> list[PythonCall]:
    is_call = table.of_kind(Kind.PYTHON)
    on_stepping_thread = is_call & np.isin(table.lane, table.lane[table.of_kind(Kind.STEP)])
    if is_call.any():
        return _merged(_from_stacks(table, on_stepping_thread if on_stepping_thread.any() else is_call))
    stacks = sampled.samples.stacks
    files = ["" if _is_our_wrapper(file) else file for file in stacks.files]
    return _merged(
        (
            frame.caller,
            files[frame.file] and sampled.names.files.name_line(files[frame.file], None, frame.function),
            sampled.names.time_through(at),
        )
        for at, frame in enumerate(stacks.frames)
    )


def _from_stacks(table: EventTable, chosen: np.ndarray) -> list[_Node]:
    tree, nodes = CallTree(table, chosen), list[_Node]()
    depth, numbers = tree.depth(), np.full(len(tree) + 1, -1, np.int64)
    for level in range(min(int(depth.max()) + 1, _MOST_DEPTH)):
        own = np.flatnonzero(depth == level)
        pairs, index = np.unique(((numbers[tree.parent[own]] + 1) << 32) + tree.name[own], return_inverse=True)
        numbers[own] = len(nodes) + index
        for pair, time in zip(pairs.tolist(), np.bincount(index, tree.duration[own]).tolist(), strict=True):
            name = table.names[pair & 0xFFFFFFFF]
            frame = _FRAME.fullmatch(name)
            nodes.append(
                ((pair >> 32) - 1, name_line(frame[1], None, frame[2]) if frame else _ADDRESS.sub("", name), time)
            )
    return nodes


def _merged(nodes: Iterable[_Node]) -> list[PythonCall]:
    """Those with one name and one caller become one, and the smallest are left out."""
    merged: dict[tuple[int, str], int] = {}
    calls, numbers = list[PythonCall](), list[int]()
    for caller, name, time in nodes:
        key = (numbers[caller] if caller >= 0 else -1, name)
        if not name:
            numbers.append(key[0])
            continue
        if key not in merged:
            merged[key] = len(calls)
            calls.append(PythonCall(*key, 0.0))
        numbers.append(merged[key])
        calls[merged[key]].time_us += time / 1e3
    least = _LEAST_SHARE * sum(call.time_us for call in calls if call.caller < 0)
    largest = set(sorted(range(len(calls)), key=lambda at: -calls[at].time_us)[:_MOST_CALLS])
    kept, places = list[PythonCall](), {-1: -1}
    for at, call in enumerate(calls):
        if at in largest and call.time_us > least and call.caller in places:
            places[at] = len(kept)
            kept.append(PythonCall(places[call.caller], call.name[:200], round(call.time_us, 1)))
    return kept
