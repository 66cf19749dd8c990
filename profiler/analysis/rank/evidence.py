"""For each cause: how long it went on, hidden or not, how often, and the name that has most of it."""

from collections import Counter

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.causes import Causes
from profiler.analysis.rank.culprits import costliest_event, typical_event
from profiler.analysis.rank.host_time import HostTime
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.nesting import on_axis
from profiler.analysis.rank.phases import optimizer_time
from profiler.analysis.rank.program_parts import Loops
from profiler.analysis.rank.sampled import Sampled
from profiler.analysis.rank_summary import Symptom
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints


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
