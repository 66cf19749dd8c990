"""Peak memory on each device, and who allocated it."""

from collections import Counter
from itertools import pairwise

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.locator import NOWHERE, Locator
from profiler.analysis.rank.modules import Modules
from profiler.analysis.rank.nesting import on_axis
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Holder, Memory
from profiler.trace.classify import Kind
from profiler.trace.table import Ints

OUTSIDE_OPERATORS = "(outside any operator)"
BEFORE_CAPTURE = "(allocated before the capture)"
_TIMELINE_POINTS = 400
_HOLDERS = 40


def summarise_memory(activity: Activity, windows: StepWindows, locator: Locator, modules: Modules) -> list[Memory]:
    allocations = activity.table.allocations
    devices = [
        _device_memory(activity, windows, locator, modules, name, np.flatnonzero(allocations.device == at))
        for at, name in enumerate(allocations.devices[:64])
    ]
    return sorted(devices, key=lambda memory: -memory.peak_bytes)


def allocating_operators(activity: Activity, events: Ints) -> Ints:
    """Names of the operators that the program called: the innermost one would nearly always be `aten::empty`."""
    allocations, host = activity.table.allocations, activity.host
    inner = host.enclosing(on_axis(allocations.lane[events], allocations.time[events]))
    is_top = np.zeros(len(host), bool)
    is_top[activity.top_operators] = True
    top = host.nearest(inner, is_top)
    node = np.where(top >= 0, top, host.nearest(inner, host.kind != Kind.RUNTIME))
    return np.append(host.name, -1)[node]


def _device_memory(
    activity: Activity, windows: StepWindows, locator: Locator, modules: Modules, device: str, events: Ints
) -> Memory:
    allocations, names = activity.table.allocations, [*activity.table.names, OUTSIDE_OPERATORS]
    time, allocated = allocations.time[events], allocations.allocated[events]
    peak = int(allocated.argmax())
    backwards = events[peak::-1]
    latest = backwards[np.unique(allocations.address[backwards], return_index=True)[1]]
    alive = latest[allocations.size[latest] > 0]
    holders = _holders(activity, locator, modules, alive)
    if (earlier := int(allocated[peak]) - int(allocations.size[alive].sum())) > 0:
        holders.append(Holder(BEFORE_CAPTURE, earlier))
    after_step = np.searchsorted(time, windows.end[windows.complete], "right") - 1
    if not allocations.address[events].any():
        after_step = after_step[:0]  # A release cannot be paired with its allocation, so growth cannot be told.
    return Memory(
        device=device,
        peak_bytes=int(allocated[peak]),
        peak_reserved_bytes=int(allocations.reserved[events].max()),
        peak_at_us=float(time[peak] / 1e3),
        peak_operator=names[allocating_operators(activity, events[peak : peak + 1])[0]],
        holders=sorted(holders, key=lambda holder: -holder.bytes),
        bytes_after_step=allocated[after_step[after_step >= 0]].tolist(),
        timeline=_thin(time, allocated),
    )


def _holders(activity: Activity, locator: Locator, modules: Modules, alive: Ints) -> list[Holder]:
    allocations, names = activity.table.allocations, [*activity.table.names, OUTSIDE_OPERATORS]
    time, lane = allocations.time[alive], allocations.lane[alive]
    spots, nodes = locator.of_moments(time, lane), activity.host.enclosing(on_axis(lane, time))
    is_inside = np.append(activity.host.kind == Kind.OPERATOR, False)[nodes]
    spots[is_inside] = locator.of_calls(nodes[is_inside])
    held = Counter[tuple[int, str | None, str | None]]()
    columns = (allocating_operators(activity, alive), spots, allocations.size[alive])
    for module, operator, spot, size in zip(
        modules.names_at(on_axis(lane, time)), *(column.tolist() for column in columns), strict=True
    ):
        held[operator, module, None if spot == NOWHERE else locator.spots[spot].where] += size
    return [Holder(names[operator], size, *place) for (operator, *place), size in held.most_common(_HOLDERS)]


def _thin(time: Ints, allocated: Ints) -> list[tuple[float, int]]:
    """The highest and the last point of each slice of time, so that no peak is lost."""
    edges = np.unique(
        np.append(np.searchsorted(time, np.linspace(time[0], time[-1], _TIMELINE_POINTS // 2)[1:-1]), [0, len(time)])
    ).tolist()
    kept = sorted({at for low, high in pairwise(edges) for at in (low + int(allocated[low:high].argmax()), high - 1)})
    return [(float(time[at] / 1e3), int(allocated[at])) for at in kept]
