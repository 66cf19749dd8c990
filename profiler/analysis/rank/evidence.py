"""
For each cause: how long it went on, hidden or not, how often, and the name that has most of it.

For each cause, the places in the code that have its time.
"""

from collections import Counter, defaultdict

import numpy as np

from profiler.analysis.causes import ON_DEVICE
from profiler.analysis.rank.activity import Activity, costliest_event, typical_event
from profiler.analysis.rank.causes import Causes
from profiler.analysis.rank.host_time import HostTime
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.locator import NOWHERE, Locator, Sampled
from profiler.analysis.rank.nesting import on_axis
from profiler.analysis.rank.phases import Loops, optimizer_time, python_roles
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Place, Symptom
from profiler.analysis.thresholds import SMALL_WORK_NS
from profiler.records.capture_notes import NO_STACK
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints

_PROBES = 400
_MAX_PLACES, _MAX_LINES = 8, 3
_MIN_SHARE_OF_STEP = 0.005
# A sample stands for at most this many times its own interval, so that one cannot speak for a whole cause.
_MAX_SCALE = 2.0
# When, at which spot, and for how many nanoseconds.
Probes = tuple[Ints, Ints, Ints]


def find_places(
    activity: Activity,
    windows: StepWindows,
    host: HostTime,
    times: dict[str, Intervals],
    sampled: Sampled,
    locator: Locator,
) -> dict[str, list[Place]]:
    places = {}
    for cause, whole in times.items():
        time = whole & windows.measured
        if cause == "unknown" or time.total < max(_MIN_SHARE_OF_STEP * windows.measured.total, 1):
            continue
        looked_at = _what_to_change(activity, host, cause, time) & windows.measured
        if activity.has_device and cause in ON_DEVICE:
            probes, is_sampled = _at_launches(activity, locator, time), False
        elif not (is_sampled := len((probes := _from_samples(cause, sampled, locator, looked_at))[0]) > 0):
            moments, weight = _spread_over(looked_at)
            probes = moments, locator.of_moments(moments), weight
        scale = min(time.total / max(probes[2].sum(), 1), _MAX_SCALE)
        roles = python_roles(activity, time) if cause == "python" else {}
        if found := _by_function(locator, windows, probes, scale, is_sampled, roles):
            places[cause] = found
    return places


def _what_to_change(activity: Activity, host: HostTime, cause: str, time: Intervals) -> Intervals:
    """The device idles after a blocking call, and a loop's backward pass runs long after the loop."""
    if cause == "host_sync":
        return activity.host_time(host.blocking_calls)
    if cause == "looped_ops":
        return time - activity.host_time(activity.host_named(classify.is_backward), bridge=SMALL_WORK_NS)
    return time


def _spread_over(time: Intervals) -> tuple[Ints, Ints]:
    if not time.total:
        return time.start[:0], time.start[:0]
    amounts = ((np.arange(_PROBES) + 0.5) / _PROBES * time.total).astype(np.int64)
    return time.time_after(np.full(_PROBES, time.start[0]), amounts), np.full(_PROBES, time.total / _PROBES)


def _from_samples(cause: str, sampled: Sampled, locator: Locator, time: Intervals) -> Probes:
    stack, weight = sampled.stack.copy(), sampled.weight * time.holds(sampled.at)
    if cause == "gc_pause":
        # No sample can be taken during a collection. The next finds the thread still on the line that set it off.
        weight = time.within(sampled.since, sampled.at)
    elif cause == "contention":
        weight = time.within(sampled.since, sampled.at)
        for busy in sampled.samples.busy_threads:
            stack[busy.sample] = busy.stack
    elif cause == "data_loading":
        for wait in sampled.samples.loader_waits:
            if wait.stack != NO_STACK:
                stack[wait.sample] = wait.stack
    return sampled.at[weight > 0], locator.of_stacks(stack[weight > 0]), weight[weight > 0]


def _at_launches(activity: Activity, locator: Locator, time: Intervals) -> Probes:
    """A device's time is placed where its work was launched."""
    table, (moments, weight) = activity.table, _spread_over(time)
    start, end = table.start[activity.device_rows], table.end(activity.device_rows)
    order = np.argsort(start, kind="stable")
    latest = np.maximum(np.searchsorted(start[order], moments, "right") - 1, 0)
    # Where the latest to start has ended, one on another stream is still running.
    reach = np.maximum.accumulate(end[order])
    longest = np.minimum(np.searchsorted(reach, moments), len(order) - 1)
    launch = activity.launch[order[np.where(end[order[latest]] >= moments, latest, longest)]]
    spots = np.full(len(moments), NOWHERE)
    spots[launch >= 0] = locator.of_calls(launch[launch >= 0])
    return moments, spots, weight


def _by_function(
    locator: Locator, windows: StepWindows, probes: Probes, scale: float, is_sampled: bool, roles: dict[str, Intervals]
) -> list[Place]:
    moments, spots, weight = probes
    count = int(windows.complete.sum())
    step = np.minimum(np.searchsorted(windows.own_end, moments), count - 1)
    members = defaultdict(list)
    for at, spot in enumerate(spots.tolist()):
        if spot != NOWHERE:
            members[locator.spots[spot].function].append(at)
    places = []
    for function, own in members.items():
        times, by_line = weight[own] * scale / 1e3, Counter[str]()
        by_spot = np.bincount(spots[own], times / count)
        for spot in np.flatnonzero(by_spot).tolist():
            by_line[locator.spots[spot].where] += by_spot[spot]
        lines = [(where, round(float(time), 3)) for where, time in by_line.most_common(_MAX_LINES)]
        callers = locator.spots[int(by_spot.argmax())].callers
        by_step = np.bincount(step[own], times, count)
        mean, least = round(float(by_step.mean()), 3), round(float(by_step.min()), 3)
        role = next((name for name, time in roles.items() if 2 * time.holds(moments[own]).sum() > len(own)), None)
        if lines:
            places.append(Place(lines[0][0], function, mean, least, list(callers), lines, len(own) * is_sampled, role))
    return sorted(places, key=lambda place: -place.time_us)[:_MAX_PLACES]


def gather_evidence(
    activity: Activity,
    measured: Intervals,
    host: HostTime,
    causes: Causes,
    sampled: Sampled,
    loops: Loops,
) -> dict[str, Symptom]:
    table, tree = activity.table, activity.host

    def symptom(rows: Ints, time: Intervals | None = None, named_by: Ints | None = None) -> Symptom:
        inside = measured.within(table.start[rows], table.end(rows) + 1) > 0
        total = ((time or Intervals.of(table, rows)) & measured).total
        if not inside.any():
            return Symptom(total / 1e3)
        event = costliest_event(table, (rows if named_by is None else named_by)[inside], table.duration[rows[inside]])
        return Symptom(total / 1e3, int(inside.sum()), event.name, event=event)

    def calls(nodes: Ints) -> Symptom:
        return symptom(tree.rows[nodes], named_by=tree.rows[activity.callers(nodes)])

    is_wait = activity.host_named(classify.is_data_wait)
    # A loader's own range says more than ours around it.
    parents = tree.parent[is_wait]
    is_wait[parents[parents >= 0]] = False
    waits = np.flatnonzero(is_wait)
    issued = (
        activity.device_rows[activity.is_device_compute] if activity.has_device else tree.rows[activity.top_operators]
    )
    is_measured, issuers = measured.holds(table.start[issued]), issued.copy()
    if activity.has_device:
        callers = activity.callers(activity.launching_operator[activity.is_device_compute])
        issuers[callers >= 0] = tree.rows[callers[callers >= 0]]
    issued = issuers[is_measured]
    issued = issued[~(optimizer_time(activity) | loops.time).holds(table.start[issued])]
    copies = np.append(activity.device_rows[activity.is_device_copy], tree.rows[host.copying[1]])
    symptoms = {
        "data_loading": symptom(tree.rows[waits], activity.data_wait),
        "gc_pause": symptom(np.flatnonzero(table.of_kind(Kind.GC))),
        "recompile": symptom(
            tree.rows[tree.outermost(activity.host_named(classify.is_frame_compilation))], host.compiling
        ),
        "startup": symptom(tree.rows[np.append(host.startup_calls, host.one_off[1])], causes.of("startup")),
        "looped_ops": _loops(activity, loops, measured),
        "allocator": symptom(tree.rows[host.allocator_calls]),
        "host_sync": calls(host.blocking_calls),
        "copies": symptom(copies),
        "small_ops": _most_frequent(table, issued, (causes.of("small_ops") & measured).total),
        "host_compute": symptom(tree.rows[host.computing_operators], causes.of("host_compute")),
        "python": _longest_stretch(activity, causes.of("python") & measured),
        "contention": _lock_holder(sampled, causes.of("contention") & measured),
    }
    return {name: found for name, found in symptoms.items() if found.time_us}


def _loops(activity: Activity, loops: Loops, measured: Intervals) -> Symptom:
    """Named by the operator that picks an element, if they go through a tensor, and else by the most frequent."""
    table = activity.table
    rows = activity.host.rows[loops.operators]
    rows = rows[measured.holds(table.start[rows])]
    if not len(rows):
        return Symptom()
    counts = np.bincount(table.name[rows], minlength=len(table.names))
    picking = counts * table.name_flags(classify.is_indexing)
    name = int((picking if picking.any() else counts).argmax())
    event = typical_event(table, rows[table.name[rows] == name])
    return Symptom((loops.time & measured).total / 1e3, len(rows), event.name, event=event)


def _most_frequent(table: EventTable, rows: Ints, time_ns: int) -> Symptom:
    if not len(rows):
        return Symptom(time_ns / 1e3)
    event = typical_event(table, rows[table.name[rows] == np.bincount(table.name[rows]).argmax()])
    return Symptom(time_ns / 1e3, len(rows), event.name, event=event)


def _lock_holder(sampled: Sampled, time: Intervals) -> Symptom:
    threads = Counter[str]()
    for busy in sampled.samples.busy_threads:
        threads[busy.name] += busy.held_up_ns
    return Symptom(time.total / 1e3, len(time.start), max(threads, key=threads.__getitem__, default=""))


def _longest_stretch(activity: Activity, python: Intervals) -> Symptom:
    """Placed by the range around it, or else by the operator that comes next."""
    if not len(python.start):
        return Symptom()
    table, tree = activity.table, activity.host
    longest = int((python.end - python.start).argmax())
    lanes = np.flatnonzero(np.bincount(table.lane[tree.rows[activity.on_program_thread]]))
    around = tree.enclosing(on_axis(lanes, np.full(len(lanes), (python.start[longest] + python.end[longest]) // 2)))
    starts = table.start[tree.rows[activity.top_operators]]
    if (around >= 0).any():
        kind, name = "inside", table.names[tree.name[around[around >= 0][0]]]
    elif (is_later := starts >= python.end[longest]).any():
        kind, name = "before", table.names[tree.name[activity.top_operators[is_later][starts[is_later].argmin()]]]
    else:
        kind, name = None, ""
    return Symptom(python.total / 1e3, len(python.start), name, kind)
