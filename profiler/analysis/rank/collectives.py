"""One rank's collectives, with their sizes."""

import json
from math import prod

import numpy as np

from profiler.analysis.hardware.operator_costs import element_bytes
from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.device import exposed_communication
from profiler.analysis.rank.groups import Groups
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.skeleton import waits_for_each
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Collective
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Transfer

_NO_TRANSFER = Transfer("", "", 0, "", b"")


def list_collectives(
    activity: Activity, windows: StepWindows, communication: Intervals
) -> tuple[list[Collective], list[str]]:
    """Also returns the different sets of ranks that the process groups have."""
    table, host, rows = activity.table, activity.host, activity.collective_rows
    groups = Groups(table, rows[table.kind[rows] != Kind.KERNEL].tolist())
    if not len(rows):
        return [], groups.labels
    starts, ends = activity.collective_starts, table.end(rows)
    on_path = exposed = waits_for_each(communication, starts, ends)[1]
    if activity.is_device_communication.any():
        exposed = waits_for_each(exposed_communication(activity), starts, ends)[1]
    is_kernel = activity.is_device_communication
    nodes = dict(zip(activity.device_rows[is_kernel].tolist(), activity.launch[is_kernel].tolist(), strict=True))
    # A kernel belongs to the step that launched it, and may run during the next.
    issued = np.array([table.start[host.rows[nodes[row]] if nodes.get(row, -1) >= 0 else row] for row in rows.tolist()])
    collectives = []
    columns = (rows, activity.collective_callers, starts, exposed, on_path)
    for step, row, caller, start, exposed_ns, on_path_ns in zip(
        windows.number_at(issued), *(one.tolist() for one in columns), strict=True
    ):
        name, said, size, is_input_size = _identify(activity, row, nodes.get(row, -1))
        group, members, peer = groups.identify(row, said.group, said.members, table.transfers.get(caller, said).peer)
        duration = int(table.start[row] + table.duration[row]) - start
        collectives.append(
            Collective(
                name=name,
                group=group,
                step=step,
                start_us=start / 1e3,
                duration_us=duration / 1e3,
                exposed_us=exposed_ns / 1e3,
                on_path_us=None if on_path_ns == exposed_ns else on_path_ns / 1e3,
                bytes=size,
                bytes_per_second=size / duration * 1e9 if size and duration else None,
                members=members,
                peer=peer if classify.collective_kind(name) in ("send", "recv") else None,
                is_input_size=is_input_size,
            )
        )
    return collectives, groups.labels


def _identify(activity: Activity, row: int, launch: int) -> tuple[str, Transfer, int | None, bool]:
    """Newer kernels describe themselves. For older ones, the ranges around their launch do."""
    table, host = activity.table, activity.host
    rows = [row]
    while launch >= 0 and len(rows) < 5:
        rows.append(int(host.rows[launch]))
        launch = int(host.parent[launch])
    said = next((found for at in rows if (found := table.transfers.get(at)) and found.collective), _NO_TRANSFER)
    labelled = next((at for at in rows if classify.is_backend_range(table.names[table.name[at]])), None)
    name = said.collective or classify.collective_in_name(
        table.names[table.name[row if labelled is None else labelled]]
    )
    size = said.elements * element_bytes(said.dtype)
    input_size = _input_bytes(table, labelled) if labelled is not None and not size else 0
    return name, said, size or input_size or None, bool(input_size)


def _input_bytes(table: EventTable, row: int) -> int:
    try:
        inputs = zip(
            json.loads(table.texts[table.dims[row]]), json.loads(table.transfers[row].input_types), strict=False
        )
        size = sum(prod(map(int, dims)) * element_bytes(str(dtype)) for dims, dtype in inputs)
    except (ValueError, TypeError, OverflowError, RecursionError):
        return 0
    return size if 0 < size < 1 << 60 else 0
