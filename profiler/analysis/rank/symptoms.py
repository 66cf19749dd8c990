"""Measure, on one rank, the time in each kind of trouble. Whether that is worth a finding is decided elsewhere."""

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.summary import Symptom
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import Ints

SMALL_OPERATOR_NS = 20_000
SMALL_KERNEL_NS = 20_000


def measure_symptoms(activity: Activity, windows: StepWindows) -> dict[str, Symptom]:
    gauge = _Gauge(activity, windows.measured)
    host, table = activity.host, activity.table
    compiling = activity.host_named(classify.is_compilation)
    frames = host.rows[host.outermost(activity.host_named(classify.is_frame_compilation))]
    # Waiting for data costs nothing while the device still has work.
    starved = activity.data_wait - activity.device_busy
    symptoms = {
        "data_loading": gauge.read(host.rows[host.outermost(activity.host_named(classify.is_data_wait))], starved),
        "gc_pause": gauge.read(np.flatnonzero(table.of_kind(Kind.GC))),
        "recompile": gauge.read(frames, activity.host_time(compiling)),
    }
    explained = activity.data_wait | activity.garbage_collection | activity.host_time(compiling)
    if activity.has_device:
        symptoms |= _device_symptoms(activity, gauge, explained)
    else:
        symptoms |= _host_symptoms(activity, gauge, explained)
    return {name: symptom for name, symptom in symptoms.items() if symptom.time_us}


class _Gauge:
    def __init__(self, activity: Activity, measured: Intervals) -> None:
        self._table = activity.table
        self._measured = measured

    def read(self, rows: Ints, time: Intervals | None = None, blamed: Ints | None = None) -> Symptom:
        """`time` is the rows' own unless given. `blamed` has another row to name for each row."""
        table = self._table
        inside = self._measured.holds(table.start[rows])
        total = ((time or Intervals.of(table, rows)) & self._measured).total
        weights = np.bincount(
            table.name[(rows if blamed is None else blamed)[inside]], table.duration[rows[inside]] + 1
        )
        return Symptom(total / 1e3, int(inside.sum()), table.names[int(weights.argmax())] if len(weights) else "")


def _host_symptoms(activity: Activity, gauge: _Gauge, explained: Intervals) -> dict[str, Symptom]:
    host, table = activity.host, activity.table
    top = activity.top_operators
    small = host.rows[top[host.duration[top] < SMALL_OPERATOR_NS]]
    large = activity.host_time(top[host.duration[top] >= SMALL_OPERATOR_NS])
    # The dispatch between small operators is part of their cost.
    small_runs = Intervals.of(table, small, bridge=SMALL_OPERATOR_NS) - large - explained
    # Copies inside a matrix product or the like are that operator's own business.
    copying = top[activity.host_named(classify.is_copy_operator)[top]]
    copying = copying[host.duration[copying] >= SMALL_OPERATOR_NS]
    return {
        "small_ops": gauge.read(small, small_runs),
        "copies": gauge.read(host.rows[copying], activity.host_time(copying) - explained),
    }


def _device_symptoms(activity: Activity, gauge: _Gauge, explained: Intervals) -> dict[str, Symptom]:
    host, table, rows = activity.host, activity.table, activity.device_rows
    is_call = host.kind == Kind.RUNTIME
    reads_back = host.nearest(np.arange(len(host)), activity.host_named(classify.is_read_back)) >= 0
    waits = np.flatnonzero(
        is_call
        & (activity.host_named(classify.is_blocking_call) | (activity.host_named(classify.is_copy_call) & reads_back))
    )
    is_top = np.zeros(len(host), bool)
    is_top[activity.top_operators] = True
    callers = host.nearest(waits, is_top)
    copies = rows[activity.is_device_copy]
    copying = Intervals.of(table, copies) - activity.device_compute
    blocked = activity.host_time(waits)
    kernels = rows[activity.is_device_compute]
    small = kernels[table.duration[kernels] < SMALL_KERNEL_NS]
    symptoms = {
        "host_sync": gauge.read(host.rows[waits], blocked - copying, host.rows[np.where(callers >= 0, callers, waits)]),
        "copies": gauge.read(copies, copying),
    }
    if 2 * len(small) >= len(kernels):
        # The device is starved if it idles while the host is busy issuing work.
        issuing = activity.host_time(host.kind != Kind.ANNOTATION, bridge=5 * SMALL_KERNEL_NS)
        symptoms["small_ops"] = gauge.read(small, issuing - activity.device_busy - blocked - explained)
    return symptoms
