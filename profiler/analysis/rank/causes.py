"""
What the samples say of the trace's gaps: another thread was at work, or a DataLoader was starting.

Give every moment of a rank's steps one cause.

Without a device that is what the host is doing. With one, it is what the device is doing, and while the device idles,
what keeps the host from feeding it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.host_time import HostTime
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.locator import Sampled
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.thresholds import LONG_STRETCH_NS, UNSEEN_DEVICE_SHARE
from profiler.records.capture_notes import BusyThread
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import MAX_TIME_NS

# A device takes up to this long between two kernels that are both in its queue.
_TURNAROUND_NS = 20_000


@dataclass
class Causes:
    """The sets do not overlap, and together they cover the measured steps."""

    unclaimed: Intervals
    times: dict[str, Intervals] = field(default_factory=dict)
    issuing_ns: int = 0
    hidden_ns: dict[str, int] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def claim(self, cause: str, time: Intervals) -> None:
        if len(time.start) and (taken := time & self.unclaimed).total:
            self.unclaimed -= taken
            self.times[cause] = self.of(cause) | taken

    def move(self, time: Intervals, source: str, target: str) -> None:
        if len(time.start) and (moved := time & self.of(source)).total:
            self.times[source], self.times[target] = self.of(source) - moved, self.of(target) | moved

    def of(self, cause: str) -> Intervals:
        return self.times.get(cause, Intervals.none())


def find_causes(activity: Activity, windows: StepWindows, host: HostTime, works_alone: bool) -> Causes:
    """`works_alone` says that samples show no other thread at work."""
    causes = Causes(Intervals.covering(windows.own_start, windows.own_end))
    specific = {
        "gc_pause": activity.garbage_collection,
        "recompile": host.compiling,
        "startup": activity.host_time(host.startup_calls) | host.one_off[0],
        "allocator": activity.host_time(host.allocator_calls),
        "data_loading": activity.data_wait,
    }
    explained = host.in_communication
    for time in specific.values():
        explained |= time
    long_gaps = host.long_gaps(explained) | host.python_inside_operators
    if activity.has_device:
        _claim_device_time(causes, activity, host, long_gaps)
    for cause, time in specific.items():
        causes.claim(cause, time)
    causes.claim("communication", host.in_communication)
    causes.claim("host_sync", activity.host_time(host.blocking_calls))
    causes.claim("copies", host.copying[0])
    causes.claim("host_compute" if activity.has_device else "compute", host.computing)
    causes.claim("python", long_gaps)
    causes.claim("small_ops", causes.unclaimed)
    _doubt_what_is_missing(causes, activity, windows, host, works_alone)
    if activity.has_device:
        _charge_lost_lead(causes, activity, host)
        _doubt_first_wait(causes, activity, host)
    else:
        _doubt_unseen_device(causes, windows, host)
    return causes


def _claim_device_time(causes: Causes, activity: Activity, host: HostTime, long_gaps: Intervals) -> None:
    table, rows, steps_ns = activity.table, activity.device_rows, causes.unclaimed.total
    is_linked = activity.launch >= 0
    launched = table.start[rows]
    launched[is_linked] = np.minimum(table.end(activity.host.rows[activity.launch[is_linked]]), launched[is_linked])

    def queued(is_chosen: np.ndarray) -> Intervals:
        return Intervals.covering(launched[is_chosen], table.start[rows[is_chosen]])

    calls = np.flatnonzero((activity.host.kind == Kind.RUNTIME) & activity.on_program_thread)
    held_up = np.append(host.blocking_calls, calls[activity.host.duration[calls] > 5 * _TURNAROUND_NS])
    issuing = causes.unclaimed - long_gaps - activity.host_time(held_up) - host.in_communication
    # What a fix may take away is kept apart.
    apart = {
        "python": _without_device_waits(activity, long_gaps & causes.unclaimed),
        "data_loading": activity.data_wait,
        "gc_pause": activity.garbage_collection,
    }
    causes.issuing_ns = (issuing - activity.data_wait - activity.garbage_collection - host.one_off[0]).total
    causes.hidden_ns = {cause: (time & causes.unclaimed).total for cause, time in apart.items()}
    causes.claim("compute", activity.device_compute)
    # While the host has yet to launch what comes next, a collective holds nothing up.
    communicating = Intervals.of(table, rows[activity.is_device_communication])
    if len(communicating.start):
        causes.claim("communication", communicating - (issuing - queued(activity.is_device_compute)))
    causes.claim("copies", Intervals.of(table, rows[activity.is_device_copy]))
    # The host is not to blame for idle time while launched work is waiting.
    stalled = queued(is_linked) - activity.device_busy
    is_short = stalled.end - stalled.start <= _TURNAROUND_NS
    # On a device that was idle at the launch, a short wait is the launch's own latency.
    causes.claim("compute", stalled.where(is_short & (~activity.device_busy).has_start(stalled.start)))
    # On Ascend a launch first waits for a thread of the host, which is part of issuing it.
    is_issuing = table.meta("", "hostQueuesLaunches", bool)
    causes.claim("small_ops" if is_issuing else "unknown", stalled.where(~is_short))
    if causes.of("unknown").total > 0.1 * steps_ns:
        causes.warnings.append(
            "Its device stands idle while launched work is waiting, which is counted as unknown. It may be running "
            "work that the trace does not show, such as a graph's kernels or another process's."
        )


def _without_device_waits(activity: Activity, gaps: Intervals) -> Intervals:
    """A host that goes on just as the device's work ends was waiting for it, in a call that the trace does not show."""
    rows = activity.device_rows[activity.table.duration[activity.device_rows] >= LONG_STRETCH_NS]
    ends, slack = activity.table.end(rows), 5 * _TURNAROUND_NS
    ends_with_a_kernel = Intervals.covering(ends - slack, ends + slack).holds(gaps.end)
    idle_from, wide = activity.device_busy.end, (gaps.end - gaps.start) // 50
    ends_with_all = np.searchsorted(idle_from, gaps.end + wide) > np.searchsorted(idle_from, gaps.end - wide)
    return gaps.where(~(ends_with_a_kernel | ends_with_all))


def _charge_lost_lead(causes: Causes, activity: Activity, host: HostTime) -> None:
    """Had it not waited for the device, the host would be that far ahead, and would have hidden that much idle time."""
    rows = activity.host.rows[host.blocking_calls]
    rows = rows[np.argsort(activity.table.start[rows], kind="stable")]
    start, end = activity.table.start[rows], activity.table.end(rows)
    lead = activity.device_compute.within(start, end)
    start, end, lead = start[lead > 0], end[lead > 0], lead[lead > 0]
    if not len(lead):
        return
    python = causes.of("python")
    # A stretch of Python that the lead would not have covered is a trouble of its own.
    lead_before = lead[np.maximum(np.searchsorted(end, python.start, "right") - 1, 0)]
    covered = python.where(python.end - python.start <= lead_before)
    until = np.minimum((causes.of("small_ops") | covered).time_after(end, lead), np.append(start[1:], MAX_TIME_NS))
    lost = Intervals.covering(end, np.maximum(until, end))
    causes.move(lost, "small_ops", "host_sync")
    causes.move(lost & covered, "python", "host_sync")


def _doubt_first_wait(causes: Causes, activity: Activity, host: HostTime) -> None:
    """A call that blocks before the trace's first device event waits for kernels from before the capture."""
    first = activity.table.start[activity.device_rows].min()
    causes.move(
        activity.host_time(host.blocking_calls) & Intervals(first[None] * 0, first[None]), "host_sync", "unknown"
    )


def _doubt_unseen_device(causes: Causes, windows: StepWindows, host: HostTime) -> None:
    """Torch records no kernel of some devices, such as Apple's. An operator's time is then only that of issuing it."""
    share = (host.reading_scalars & windows.measured).total / max(windows.measured.total, 1)
    if share >= UNSEEN_DEVICE_SHARE:
        for cause in ("compute", "copies", "small_ops"):
            causes.move(causes.of(cause), cause, "unknown")
        causes.warnings.append(
            f"{share:.0%} of the time goes to waits in aten::item, so the work runs on a GPU whose kernels are not in "
            "the trace, as on Apple's. What that GPU does cannot be told."
        )


def _idle_edges(activity: Activity, windows: StepWindows) -> Intervals:
    """In another tool's trace, the profiler's own start and stop look like Python before and after all work."""
    table, host = activity.table, activity.host
    rows = host.rows[activity.on_program_thread & ~activity.host_named(classify.is_synchronize_call)]
    if table.meta("stepProfiler", "run", str) or not len(rows):
        return Intervals.none()
    if not windows.numbers or windows.found_by:
        return ~Intervals(table.start[rows].min()[None], table.end(rows).max()[None])
    ends = np.sort(table.end(rows))
    pauses = windows.end - ends[np.maximum(np.searchsorted(ends, windows.end, "right") - 1, 0)]
    if len(pauses) < 2 or pauses[-1] <= pauses[:-1].max():
        return Intervals.none()
    return Intervals(windows.end[-1:] - pauses[-1] + pauses[:-1].max(), windows.end[-1:])


def _doubt_what_is_missing(
    causes: Causes, activity: Activity, windows: StepWindows, host: HostTime, works_alone: bool
) -> None:
    """Time that shows no work is only the program's if the trace would have shown the work."""
    table, steps = activity.table, Intervals(windows.own_start, windows.own_end)
    doubts = {"events are missing from the trace": steps if table.is_damaged else host.with_missing_events}
    is_empty = (~host.between_operators | activity.data_wait).within(windows.start, windows.end) == 0
    doubts["the trace shows no work of the host there. It may be on a thread that was not recorded"] = steps.where(
        is_empty & (activity.has_device or not works_alone)
    )
    doubts["it lies at the capture's edge, and may be the profiler's own start or stop"] = _idle_edges(
        activity, windows
    )
    is_backward = activity.host_named(classify.is_backward)
    if not (is_backward & (activity.host.kind == Kind.OPERATOR)).any():
        doubts["the thread that runs its backward pass was not recorded"] = activity.host_time(is_backward)
    launches = np.flatnonzero(activity.host_named(classify.is_launch_call) & (activity.host.kind == Kind.RUNTIME))
    is_lost = np.bincount(activity.launch + 1, minlength=len(activity.host) + 1)[launches + 1] == 0
    if is_lost.any():
        since = table.start[activity.host.rows[launches[is_lost]]]
        # Such a kernel may have run at any time before one that was launched after it.
        order = np.argsort(activity.issued, kind="stable")
        ran = np.append(table.start[activity.device_rows[order]], MAX_TIME_NS)
        lost = Intervals.covering(since, np.maximum(ran[np.searchsorted(activity.issued[order], since)], since))
        doubts["kernels were launched that the trace does not hold"] = lost
    if activity.has_device and (activity.launch < 0).any():
        idle = ~activity.device_busy
        doubts["the trace does not show what launched some kernels"] = idle.where(
            np.isin(idle.end, table.start[activity.device_rows[activity.launch < 0]])
        )
    for reason, time in doubts.items():
        before = (causes.of("unknown") & windows.measured).total
        for cause in ("python", "small_ops", "host_sync") if len(time.start) else ():
            causes.move(time, cause, "unknown")
        doubted = (causes.of("unknown") & windows.measured).total - before
        if doubted >= min(LONG_STRETCH_NS * 10, 0.02 * windows.measured.total) > 0:
            causes.warnings.append(f"{doubted / windows.measured.total:.0%} of its time is unknown, since {reason}.")


_WORTH_A_WARNING = 0.1


def explain_gaps(causes: Causes, sampled: Sampled, measured: Intervals, starved_share: float) -> None:
    busy = sampled.samples.busy_threads
    held = [one for one in busy if one.held_up_ns > 0]
    amounts = np.array([min(one.held_up_ns, measured.total) for one in held], np.int64)
    # A thread that has no core looks much like one that waits for the lock.
    if amounts.sum() > 2 * starved_share * measured.total:
        numbers, gaps = [one.sample for one in held], causes.of("python") | causes.of("small_ops")
        since = sampled.since[numbers]
        lost = Intervals.covering(since, np.minimum(gaps.time_after(since, amounts), sampled.at[numbers]))
        causes.move(lost, "python", "contention")
        causes.move(lost, "small_ops", "contention")
    _doubt_unrecorded_work(causes, sampled, measured, [one for one in busy if sampled.names.runs_torch(one.stack)])
    # Torch marks each fetch, but not the start of an epoch, in which it makes the workers.
    _move_python(causes, sampled, sampled.names.starts_or_ends_workers, "data_loading")
    # The profiler's own time is nothing that the user could fix.
    _move_python(causes, sampled, sampled.names.is_in_our_step, "unknown")


def _move_python(causes: Causes, sampled: Sampled, is_chosen: Callable[[int], bool], cause: str) -> None:
    stacks = list(filter(is_chosen, set(sampled.samples.stack)))
    chosen = np.isin(sampled.stack, stacks) & causes.of("python").holds(sampled.at)
    # With the sample's own moment, or the Python that is left would be placed by that sample.
    causes.move(Intervals.covering(sampled.since[chosen], sampled.at[chosen] + 1), "python", cause)


def _doubt_unrecorded_work(causes: Causes, sampled: Sampled, measured: Intervals, running: list[BusyThread]) -> None:
    """Wherever the recorded thread once stood idle while a model ran elsewhere, it is taken to be waiting for that.

    So may it be in any gap that no sample fell into.
    """
    lengths = (sampled.at - sampled.since).tolist()
    running = [one for one in running if 2 * one.stepping_cpu_ns < lengths[one.sample]]
    waited_at = sampled.at[np.isin(sampled.stack, sampled.stack[[one.sample for one in running]])]
    gaps = causes.of("python") | causes.of("contention") | causes.of("unknown")
    waits = gaps.where(np.searchsorted(waited_at, gaps.end) > np.searchsorted(waited_at, gaps.start))
    if running and (waits & measured).total >= _WORTH_A_WARNING * measured.total:
        waits |= gaps.where(np.searchsorted(sampled.at, gaps.end) == np.searchsorted(sampled.at, gaps.start))
        causes.move(waits, "python", "unknown")
        causes.move(waits, "contention", "unknown")
        name, stack = Counter((one.name, one.stack) for one in running).most_common(1)[0][0]
        spot = sampled.names.spot(stack)
        causes.warnings.append(
            f"A model runs on the thread {name}{f', at {spot.where}' if spot else ''}, whose operators are not in the "
            "trace, so that time is unknown. Torch records only the thread that begins a capture. Call start() and "
            "step() on the thread that runs the model."
        )
