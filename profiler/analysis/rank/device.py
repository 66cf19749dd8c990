"""Kernels, and how the device's time was spent."""

from collections import defaultdict

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.locator import NOWHERE, Locator
from profiler.analysis.rank.operators import shape_text
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Device, Kernel, Launcher
from profiler.trace import classify
from profiler.trace.classify import kernel_kind
from profiler.trace.table import EventTable, Ints


def summarise_device(activity: Activity) -> Device | None:
    if not activity.has_device:
        return None
    table, rows, busy = activity.table, activity.device_rows, activity.device_busy
    communication = Intervals.of(table, rows[activity.is_device_communication])
    span = int(busy.end[-1] - busy.start[0])
    return Device(
        kernel_count=int((~activity.is_device_copy).sum()),
        span_us=span / 1e3,
        idle_us=(span - busy.total) / 1e3,
        compute_us=activity.device_compute.total / 1e3,
        communication_us=communication.total / 1e3,
        exposed_communication_us=exposed_communication(activity).total / 1e3,
        copy_us=Intervals.of(table, rows[activity.is_device_copy]).total / 1e3,
    )


def exposed_communication(activity: Activity) -> Intervals:
    kernels = activity.device_rows[activity.is_device_communication]
    return Intervals.of(activity.table, kernels) - activity.device_compute


def summarise_kernels(activity: Activity, windows: StepWindows, locator: Locator) -> list[Kernel]:
    table, rows = activity.table, activity.device_rows
    if not len(rows):
        return []
    name, duration = table.name[rows], table.duration[rows]
    names, first, index = np.unique(name, return_index=True, return_inverse=True)
    count, total, longest = np.bincount(index), np.bincount(index, duration), np.zeros(len(names), np.int64)
    np.maximum.at(longest, index, duration)
    each_step = (
        np.bincount(index, duration * ((activity.issued < windows.cutoff) & (table.end(rows) > windows.own_start[0])))
        / windows.complete.sum()
    )
    is_owned = activity.kernel_operator >= 0
    owners = heaviest(name[is_owned], activity.host.name[activity.kernel_operator[is_owned]], duration[is_owned])
    operator_rows = activity.host.rows[activity.kernel_operator[is_owned]]
    shapes = heaviest(name[is_owned], table.dims[operator_rows], duration[is_owned])
    from_graph = np.append(activity.host_named(classify.is_graph_launch), False)[activity.launch]
    in_graph = np.bincount(index, from_graph) * 2 > count
    kinds = np.where(
        activity.is_device_copy, "copy", np.where(activity.is_device_communication, "communication", "compute")
    )[first]
    launchers = _launchers(activity, locator)
    graph = activity.host.nearest(activity.launch, activity.host_named(classify.is_compiled_graph_call))
    graphs = heaviest(name[graph >= 0], activity.host.name[graph[graph >= 0]], duration[graph >= 0])
    kernels = [
        Kernel(
            table.names[number],
            str(kinds[at]),
            int(count[at]),
            float(total[at] / 1e3),
            float(longest[at] / 1e3),
            table.names[owners[number]] if number in owners else None,
            float(each_step[at] / 1e3),
            kernel_kind(table.names[number]) if kinds[at] == "compute" else str(kinds[at]),
            shape_text(table.texts[shapes.get(number, 0)]) or None,
            bool(in_graph[at]),
            launchers[number],
            locator.compiled.get(graphs.get(number, -1)),
        )
        for at, number in enumerate(names.tolist())
    ]
    return sorted(kernels, key=lambda kernel: -kernel.total_us)


def _launchers(activity: Activity, locator: Locator) -> dict[int, list[Launcher]]:
    """For each kernel's name, largest first."""
    table, rows, found = activity.table, activity.device_rows, defaultdict(list)
    owners = np.append(activity.host.name, -1)[activity.kernel_operator].astype(np.int64) + 1
    pairs, index, counts = np.unique(
        (table.name[rows].astype(np.int64) << 32) + owners, return_inverse=True, return_counts=True
    )
    totals = np.bincount(index, table.duration[rows]) / 1e3
    spots = locator.of_launches() if locator.knows_code else np.full(len(rows), NOWHERE)
    busiest = heaviest(index[spots != NOWHERE], spots[spots != NOWHERE], table.duration[rows[spots != NOWHERE]])
    for at in np.argsort(-totals, kind="stable").tolist():
        kernel, owner = divmod(int(pairs[at]), 1 << 32)
        operator = table.names[owner - 1] if owner else None
        source = locator.spots[busiest[at]].where if at in busiest else None
        found[kernel].append(Launcher(operator, int(counts[at]), float(totals[at]), source))
    return found


def heaviest(keys: Ints, values: Ints, weights: Ints) -> dict[int, int]:
    """For each key, the value that has the most weight with it."""
    pairs, index = np.unique((keys.astype(np.int64) << 32) + values, return_inverse=True)
    ascending = pairs[np.argsort(np.bincount(index, weights, len(pairs)), kind="stable")]
    return dict(zip((ascending >> 32).tolist(), (ascending & 0xFFFFFFFF).tolist(), strict=True))


def device_properties(table: EventTable) -> dict[str, object]:
    """Of the device that ran the first kernel. A trace lists all of its host's."""
    devices = [one for one in table.meta("", "deviceProperties", list) or [] if isinstance(one, dict)]
    lanes = table.lane[table.kind == classify.Kind.KERNEL][:1].tolist()
    used = (one for one in devices for lane in lanes if one.get("id") == table.lanes[lane][0])
    return next(used, devices[0] if devices else {})


def device_name(table: EventTable) -> str | None:
    name = device_properties(table).get("name")
    return name if isinstance(name, str) and name else None


def spare_device_bytes(table: EventTable) -> int | None:
    """From a trace that has memory events."""
    total, reserved = device_properties(table).get("totalGlobalMem"), int(table.allocations.reserved.max(initial=0))
    return max(total - reserved, 0) if type(total) is int and reserved else None
