"""Find the operators of a CUDA graph's kernels. A replay runs none, but the trace may hold an earlier run of them."""

from collections import defaultdict

import numpy as np

from profiler.analysis.rank.nesting import NO_NODE, CallTree
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints


def operators_of_replays(table: EventTable, host: CallTree, rows: Ints, launch: Ints, operator: Ints) -> Ints:
    """`rows` are the device's events, with the host nodes of their `launch` and their `operator`.

    Returns `operator`, changed for each replayed kernel whose origin is found.
    """
    is_kernel = table.kind[rows] == Kind.KERNEL
    is_replayed = np.append(table.name_flags(classify.is_graph_launch)[host.name], False)[launch] & is_kernel
    if not is_replayed.any():
        return operator
    in_order = np.argsort(table.start[rows], kind="stable")
    is_eager = is_kernel & ~is_replayed & np.append(host.kind == Kind.OPERATOR, False)[operator]
    eager, replayed = in_order[is_eager[in_order]], in_order[is_replayed[in_order]]
    names, captures = table.name[rows].astype(np.int32), _captures(table, host)
    eager_names, by_name = (
        names[eager].tobytes(),
        _only_operator_of_each_kernel(table, host, names[eager], operator[eager]),
    )
    found, origins = operator.copy(), dict[bytes, Ints]()
    replayed = replayed[np.argsort(launch[replayed], kind="stable")]
    for own in np.split(replayed, np.flatnonzero(np.diff(launch[replayed])) + 1):
        sequence = names[own].tobytes()
        if sequence not in origins:
            first, offset = divmod(eager_names.find(sequence), names.itemsize)
            same_length = [one for one in captures if len(one) == len(own)]
            if offset == 0:
                origins[sequence] = operator[eager[first : first + len(own)]]
            elif len(same_length) == 1:
                origins[sequence] = same_length[0]
            else:
                origins[sequence] = np.array([by_name.get(name, NO_NODE) for name in names[own].tolist()])
        found[own] = np.where(origins[sequence] >= 0, origins[sequence], operator[own])
    return found


def _captures(table: EventTable, host: CallTree) -> list[Ints]:
    """For each capture of a graph, the operator of each of its launches, in order."""

    def starts_of(pattern: classify.NameTest) -> tuple[Ints, Ints]:
        nodes = np.flatnonzero(table.name_flags(pattern)[host.name])
        nodes = nodes[np.argsort(table.start[host.rows[nodes]], kind="stable")]
        return nodes, table.start[host.rows[nodes]]

    (launches, at), (_, begins), (_, ends) = map(
        starts_of, (classify.is_launch_call, classify.begins_graph_capture, classify.ends_graph_capture)
    )
    spans = zip(np.searchsorted(at, begins), np.searchsorted(at, ends), strict=False)
    return [host.nearest(launches[first:last], host.kind == Kind.OPERATOR) for first, last in spans]


def _only_operator_of_each_kernel(table: EventTable, host: CallTree, names: Ints, operators: Ints) -> dict[int, int]:
    """One kernel can serve many shapes, and its name then says nothing of which."""
    calls: defaultdict[int, dict[tuple[int, int], int]] = defaultdict(dict)
    columns = (names, host.name[operators], table.dims[host.rows[operators]], operators)
    for kernel, name, dims, node in zip(*(column.tolist() for column in columns), strict=True):
        calls[kernel][name, dims] = node
    return {kernel: next(iter(own.values())) for kernel, own in calls.items() if len(own) == 1}
