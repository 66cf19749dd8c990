"""One rank's collectives, with their sizes."""

import json
from math import prod

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.summary import Collective
from profiler.trace import classify
from profiler.trace.table import EventTable, Transfer

_ELEMENT_BYTES = {
    **dict.fromkeys(("double", "long", "long int", "int64"), 8),
    **dict.fromkeys(("float", "int", "int32"), 4),
    **dict.fromkeys(("half", "bfloat16", "short", "short int"), 2),
    **dict.fromkeys(("byte", "char", "bool", "signed char", "unsigned char", "float8_e4m3fn", "float8_e5m2"), 1),
}
_NO_TRANSFER = Transfer("", "", 0, "", b"")


def list_collectives(activity: Activity, windows: StepWindows) -> list[Collective]:
    table, rows = activity.table, activity.collective_rows
    if not len(rows):
        return []
    start, end = table.start[rows], table.end(rows)
    # Where collectives overlap, the time goes to the one that began first.
    own_start = np.minimum(np.maximum(start, np.append(0, np.maximum.accumulate(end)[:-1])), end)
    exposed = activity.exposed_communication.within(own_start, end)
    launches = dict(
        zip(
            activity.device_rows[activity.is_device_communication].tolist(),
            activity.launch[activity.is_device_communication].tolist(),
            strict=True,
        )
    )
    nodes = [launches.get(row, -1) for row in rows.tolist()]
    # A kernel belongs to the step that launched it, and may run during the next.
    issued = np.array(
        [table.start[activity.host.rows[node] if node >= 0 else row] for row, node in zip(rows, nodes, strict=True)]
    )
    collectives = []
    for row, node, step, exposed_ns in zip(
        rows.tolist(), nodes, windows.number_at(issued), exposed.tolist(), strict=True
    ):
        name, group, size = _identify(activity, row, node)
        duration = int(table.duration[row])
        rate = size / duration * 1e9 if size and duration else None
        collectives.append(
            Collective(name, group, step, int(table.start[row]) / 1e3, duration / 1e3, exposed_ns / 1e3, size, rate)
        )
    return collectives


def _identify(activity: Activity, row: int, launch: int) -> tuple[str, str, int | None]:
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
    size = said.elements * _element_bytes(said.dtype) or (_input_bytes(table, labelled) if labelled is not None else 0)
    return name, said.group, size or None


def _element_bytes(dtype: str) -> int:
    return _ELEMENT_BYTES.get(dtype.lower().removeprefix("c10::"), 0)


def _input_bytes(table: EventTable, row: int) -> int:
    try:
        inputs = zip(
            json.loads(table.texts[table.dims[row]]), json.loads(table.transfers[row].input_types), strict=False
        )
        size = sum(prod(map(int, dims)) * _element_bytes(str(dtype)) for dims, dtype in inputs)
    except (ValueError, TypeError, OverflowError, RecursionError):
        return 0
    return size if 0 < size < 1 << 60 else 0
