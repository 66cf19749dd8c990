"""Summarise a rank's GPU: which one it is, how its time was spent, and its kernels by name."""

from collections import defaultdict

import numpy as np

from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.locator import NOWHERE, Locator
from profiler.analysis.rank.operators import shape_text
from profiler.analysis.rank.rank_trace import RankTrace, heaviest, pack_pairs, unpack_pair
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Device, Kernel, KernelKind, Launcher
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable


def device_properties(table: EventTable) -> dict[str, object]:
    """Return the properties of the GPU that ran the first kernel. A trace lists all GPUs of its host."""
    devices = [device for device in table.meta("", "deviceProperties", list) or [] if isinstance(device, dict)]
    kernel_lanes = table.lane[table.kind == Kind.KERNEL]
    if len(kernel_lanes):
        device_id, _stream = table.lanes[kernel_lanes[0]]
        for device in devices:
            if device.get("id") == device_id:
                return device
    return devices[0] if devices else {}


def device_name(table: EventTable) -> str | None:
    name = device_properties(table).get("name")
    return name if isinstance(name, str) and name else None


def total_device_bytes(table: EventTable) -> int | None:
    total = device_properties(table).get("totalGlobalMem")
    return total if type(total) is int else None


def spare_device_bytes(table: EventTable) -> int | None:
    """Return the GPU's memory that the allocator never reserved. Only a trace with memory events tells."""
    total = total_device_bytes(table)
    reserved = int(table.allocations.reserved.max(initial=0))
    if total is None or not reserved:
        return None
    return max(total - reserved, 0)


def exposed_communication(trace: RankTrace) -> Intervals:
    """Return the time in which the GPU communicates and does not compute."""
    return trace.time_on_device(trace.is_device_communication) - trace.device_compute


def summarise_device(trace: RankTrace) -> Device | None:
    if not trace.has_device:
        return None
    busy = trace.device_busy
    span_ns = int(busy.end[-1] - busy.start[0])
    return Device(
        kernel_count=int((~trace.is_device_copy).sum()),
        span_us=span_ns / 1e3,
        idle_us=(span_ns - busy.total) / 1e3,
        compute_us=trace.device_compute.total / 1e3,
        communication_us=trace.time_on_device(trace.is_device_communication).total / 1e3,
        exposed_communication_us=exposed_communication(trace).total / 1e3,
        copy_us=trace.time_on_device(trace.is_device_copy).total / 1e3,
    )


def summarise_kernels(trace: RankTrace, windows: StepWindows, locator: Locator) -> list[Kernel]:
    """Return the kernels and copies by name, those with most time first."""
    if not trace.has_device:
        return []
    table = trace.table
    rows = trace.device_rows
    event_names = table.name[rows]
    duration = table.duration[rows]
    names, first_event, name_index = np.unique(event_names, return_index=True, return_inverse=True)
    count = np.bincount(name_index)
    total_ns = np.bincount(name_index, duration)
    longest_ns = np.zeros(len(names), np.int64)
    np.maximum.at(longest_ns, name_index, duration)
    is_measured = (trace.launch_time < windows.cutoff) & (table.end(rows) > windows.real_start[0])
    step_ns = np.bincount(name_index, duration * is_measured) / windows.measured_count
    replayed_count = np.bincount(name_index, trace.is_from_graph)
    is_mostly_replayed = replayed_count > count - replayed_count

    has_operator = trace.kernel_operator >= 0
    operators = trace.kernel_operator[has_operator]
    operator_names = heaviest(event_names[has_operator], trace.host.name[operators], duration[has_operator])
    shapes = heaviest(event_names[has_operator], table.dims[trace.host.rows[operators]], duration[has_operator])
    launchers = _launchers(trace, locator)
    sources = _compiled_sources(trace, locator)

    kernels = []
    for index, name in enumerate(names.tolist()):
        if trace.is_device_copy[first_event[index]]:
            kind: KernelKind = "copy"
        elif trace.is_device_communication[first_event[index]]:
            kind = "communication"
        else:
            kind = "compute"
        kernel = Kernel(
            name=table.names[name],
            kind=kind,
            count=int(count[index]),
            total_us=float(total_ns[index] / 1e3),
            max_us=float(longest_ns[index] / 1e3),
            operator=table.names[operator_names[name]] if name in operator_names else None,
            step_us=float(step_ns[index] / 1e3),
            category=classify.kernel_kind(table.names[name]) if kind == "compute" else kind,
            shapes=shape_text(table.texts[shapes.get(name, 0)]) or None,
            in_graph=bool(is_mostly_replayed[index]),
            launchers=launchers[name],
            source=sources.get(name),
        )
        kernels.append(kernel)
    return sorted(kernels, key=lambda kernel: -kernel.total_us)


def _launchers(trace: RankTrace, locator: Locator) -> dict[int, list[Launcher]]:
    """Return for each kernel's name the operators that launch it, those with most time first."""
    table = trace.table
    rows = trace.device_rows
    duration = table.duration[rows]
    # The names are shifted by one, so that 0 can stand for a kernel that has no operator.
    shifted_names = np.append(trace.host.name, -1)[trace.kernel_operator].astype(np.int64) + 1
    keys = pack_pairs(table.name[rows], shifted_names)
    pairs, pair_index, counts = np.unique(keys, return_inverse=True, return_counts=True)
    totals_us = np.bincount(pair_index, duration) / 1e3
    spots = locator.of_launches() if locator.knows_code else np.full(len(rows), NOWHERE)
    is_placed = spots != NOWHERE
    busiest_spots = heaviest(pair_index[is_placed], spots[is_placed], duration[is_placed])
    launchers = defaultdict(list)
    for index in np.argsort(-totals_us, kind="stable").tolist():
        kernel, shifted_name = unpack_pair(int(pairs[index]))
        operator = table.names[shifted_name - 1] if shifted_name else None
        source = locator.spots[busiest_spots[index]].where if index in busiest_spots else None
        launchers[kernel].append(Launcher(operator, int(counts[index]), float(totals_us[index]), source))
    return launchers


def _compiled_sources(trace: RankTrace, locator: Locator) -> dict[int, str]:
    """Return for the name of each kernel of compiled code the function that it was compiled from."""
    graph_calls = trace.host.nearest(trace.launch, trace.host_named(classify.is_compiled_graph_call))
    is_compiled = graph_calls >= 0
    rows = trace.device_rows[is_compiled]
    graphs = heaviest(trace.table.name[rows], trace.host.name[graph_calls[is_compiled]], trace.table.duration[rows])
    return {kernel: locator.compiled_graphs[graph].where for kernel, graph in graphs.items()}
