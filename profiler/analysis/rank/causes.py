"""Give every moment of a rank's steps one cause.

Without a GPU, the cause is what the host is doing. With one, it is what the GPU is doing, and while the GPU idles, what
keeps the host from feeding it. Causes claim their time in a fixed order, and a moment goes to the first that claims it.
Later passes move time to a finer cause, or to `unknown` where the trace cannot be trusted. `analysis/causes.py` lists
the causes' names.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from profiler.analysis.causes import IDLE
from profiler.analysis.rank.host_time import HostTime
from profiler.analysis.rank.intervals import Intervals, has_any_between, last_at_or_before
from profiler.analysis.rank.locator import StackSamples
from profiler.analysis.rank.rank_trace import LONG_STRETCH_NS, RankTrace, sorted_by_start
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank.waits import SampledWaits
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import MAX_TIME_NS

# A GPU takes up to this long between two kernels that are both in its queue.
_TURNAROUND_NS = 20_000
# A call into the runtime that takes longer than this was held up by the GPU, and was not just issuing work.
_HELD_UP_CALL_NS = 5 * _TURNAROUND_NS
# A gap on the host that ends this close to the end of a long kernel was a wait for that kernel.
_KERNEL_END_SLACK_NS = 5 * _TURNAROUND_NS
# So was a gap that ends within one in this many parts of its own length from the moment when the GPU runs out of work.
_GAP_END_SLACK_PARTS = 50
# The user is warned if the GPU idles with launched work for more than this share of the steps.
_STALLED_WARNING_SHARE = 0.1
# Reading a scalar from the host's memory takes microseconds. With this share of the time in it, a GPU is at work.
_UNSEEN_DEVICE_SHARE = 0.05
# The user is warned of a reason for unknown time once it accounts for either this much time or this share of the steps.
_UNKNOWN_WARNING_NS = 10 * LONG_STRETCH_NS
_UNKNOWN_WARNING_SHARE = 0.02
# A thread that has no core looks much like one that waits for the GIL. The wait must be this many times that time.
_MIN_GIL_WAIT_TO_STARVED = 2
# The thread that steps stood idle between two samples if it used a core for less than this share of that time.
_IDLE_CPU_SHARE = 0.5
# Waits for a model on another thread count as unknown, with a warning, from this share of the steps.
_UNRECORDED_MODEL_SHARE = 0.1
# A process is waiting for requests if that is more than this share of its Python and its waits.
_WAITING_FOR_REQUESTS_SHARE = 0.8


@dataclass
class Causes:
    """The time of each cause. The sets do not overlap, and together they cover the measured steps."""

    unclaimed: Intervals
    times: dict[str, Intervals] = field(default_factory=dict)
    issuing_ns: int = 0
    """On a GPU: the host's time for issuing the steps' work."""
    hidden_ns: dict[str, int] = field(default_factory=dict)
    """On a GPU: the host's other time by cause, whether the GPU was busy meanwhile or not."""
    warnings: list[str] = field(default_factory=list)
    gaps: Intervals = field(default_factory=Intervals.none)
    """The host's time between operators that the trace does not explain."""
    hidden_python: Intervals = field(default_factory=Intervals.none)
    """On a GPU: the time that `hidden_ns` first counts as Python."""

    def waits_for_requests(self, measured: Intervals) -> bool:
        """Return whether nearly all of the Python and the waits in that time are a wait for a request."""
        idle_ns = (self.of(IDLE) & measured).total
        other_ns = ((self.of("python") | self.of("waiting")) & measured).total
        return idle_ns > _WAITING_FOR_REQUESTS_SHARE * (idle_ns + other_ns)

    def of(self, cause: str) -> Intervals:
        return self.times.get(cause, Intervals.none())

    def claim(self, cause: str, time: Intervals) -> None:
        """Give the cause the part of `time` that no other cause has claimed yet."""
        if not len(time.start):
            return
        claimed = time & self.unclaimed
        if claimed.total:
            self.unclaimed -= claimed
            self.times[cause] = self.of(cause) | claimed

    def move(self, time: Intervals, source: str, target: str) -> None:
        """Give the cause `target` the part of `time` that the cause `source` has."""
        if not len(time.start):
            return
        moved = time & self.of(source)
        if moved.total:
            self.times[source] = self.of(source) - moved
            self.times[target] = self.of(target) | moved


def find_causes(trace: RankTrace, windows: StepWindows, host: HostTime, works_alone: bool) -> Causes:
    """Split the steps' time among the causes. `works_alone` says that samples show no other thread at work."""
    causes = Causes(Intervals.covering(windows.real_start, windows.real_end))
    specific_causes = {
        "gc_pause": trace.garbage_collection,
        "recompile": host.compiling,
        "startup": trace.host_time(host.startup_calls) | host.one_off,
        "allocator": trace.host_time(host.allocator_calls),
        "data_loading": trace.data_wait,
    }
    explained = host.in_communication
    for time in specific_causes.values():
        explained |= time
    python = host.long_gaps(explained) | host.python_inside_operators
    causes.gaps = (host.between_operators - explained) & causes.unclaimed

    if trace.has_device:
        _claim_device_time(causes, trace, host, python)
    for cause, time in specific_causes.items():
        causes.claim(cause, time)
    causes.claim("communication", host.in_communication)
    causes.claim("host_sync", trace.host_time(host.blocking_calls))
    causes.claim("copies", host.copying)
    causes.claim("host_compute" if trace.has_device else "compute", host.computing)
    causes.claim("python", python)
    causes.claim("small_ops", causes.unclaimed)

    _mark_untraced_time_unknown(causes, trace, windows, host, works_alone)
    if trace.has_device:
        _charge_lost_lead_to_syncs(causes, trace, host)
        _mark_first_wait_unknown(causes, trace, host)
    else:
        _mark_unseen_device_unknown(causes, windows, host)
    return causes


def explain_gaps(
    causes: Causes, sampled: StackSamples, waits: SampledWaits, measured: Intervals, starved_share: float
) -> None:
    """Use the samples to explain the trace's gaps: the thread was blocked, another was at work, or a loader started.

    `starved_share` is the part of the capture in which the thread was ready to run but had no core.
    """
    _move_waits(causes, waits)
    _move_gil_waits(causes, sampled, measured, starved_share)
    _mark_unrecorded_model_unknown(causes, sampled, measured, waits.is_training)
    # Torch marks each fetch, but not the start of an epoch, in which it makes the workers.
    _move_sampled_python(causes, sampled, sampled.names.starts_or_ends_workers, "data_loading")
    # The profiler's own time is nothing that the user could fix.
    _move_sampled_python(causes, sampled, sampled.names.is_in_our_step, "unknown")


# The time of a GPU.


def _claim_device_time(causes: Causes, trace: RankTrace, host: HostTime, python: Intervals) -> None:
    """Claim the time in which the GPU works or has work waiting, and note what the host did during all steps."""
    steps = causes.unclaimed
    calls = np.flatnonzero((trace.host.kind == Kind.RUNTIME) & trace.on_program_thread)
    held_up_calls = np.append(host.blocking_calls, calls[trace.host.duration[calls] > _HELD_UP_CALL_NS])
    issuing = steps - python - trace.host_time(held_up_calls) - host.in_communication
    causes.issuing_ns = (issuing - trace.data_wait - trace.garbage_collection - host.one_off).total
    # What a fix may take away is counted apart from the time for issuing.
    causes.hidden_python = _without_device_waits(trace, python & steps)
    removable = {
        "python": causes.hidden_python,
        "data_loading": trace.data_wait,
        "gc_pause": trace.garbage_collection,
    }
    causes.hidden_ns = {cause: (time & steps).total for cause, time in removable.items()}

    is_linked = trace.launch >= 0
    start = trace.table.start[trace.device_rows]
    queued_since = start.copy()
    queued_since[is_linked] = np.minimum(trace.table.end(trace.host.rows[trace.launch[is_linked]]), start[is_linked])

    causes.claim("compute", trace.device_compute)
    communicating = trace.time_on_device(trace.is_device_communication)
    if len(communicating.start):
        # While the host has yet to launch what comes next, a collective holds nothing up.
        compute_queued = Intervals.covering(queued_since[trace.is_device_compute], start[trace.is_device_compute])
        causes.claim("communication", communicating - (issuing - compute_queued))
    causes.claim("copies", trace.time_on_device(trace.is_device_copy))

    # The host is not to blame for idle time while launched work is waiting.
    stalled = Intervals.covering(queued_since[is_linked], start[is_linked]) - trace.device_busy
    is_short = stalled.lengths <= _TURNAROUND_NS
    # On a GPU that was idle at the launch, a short wait is the launch's own latency, and is left to the host.
    follows_work = (~trace.device_busy).has_start(stalled.start)
    causes.claim("compute", stalled.where(is_short & follows_work))
    # On Ascend a launch first waits for a thread of the host, which is part of issuing it.
    causes.claim("small_ops" if trace.host_queues_launches else "unknown", stalled.where(~is_short))
    if causes.of("unknown").total > _STALLED_WARNING_SHARE * steps.total:
        causes.warnings.append(
            "Its device stands idle while launched work is waiting, which is counted as unknown. It may be running "
            "work that the trace does not show, such as a graph's kernels or another process's."
        )


def _without_device_waits(trace: RankTrace, gaps: Intervals) -> Intervals:
    """Return the host's gaps without those that end just as the GPU's work does.

    In those the host was waiting for the GPU, in a call that the trace does not show.
    """
    long_events = trace.device_rows[trace.table.duration[trace.device_rows] >= LONG_STRETCH_NS]
    ends = trace.table.end(long_events)
    near_an_end = Intervals.covering(ends - _KERNEL_END_SLACK_NS, ends + _KERNEL_END_SLACK_NS)
    slack = gaps.lengths // _GAP_END_SLACK_PARTS
    ends_with_all_work = has_any_between(trace.device_busy.end, gaps.end - slack, gaps.end + slack)
    return gaps.where(~(near_an_end.holds(gaps.end) | ends_with_all_work))


def _charge_lost_lead_to_syncs(causes: Causes, trace: RankTrace, host: HostTime) -> None:
    """Count the idle time that follows a blocking call as `host_sync`, up to the length of its wait.

    Had it not waited for the GPU, the host would be that far ahead, and would have hidden that much idle time.
    """
    table = trace.table
    rows = sorted_by_start(table, trace.host.rows[host.blocking_calls])
    lead = trace.device_compute.within(table.start[rows], table.end(rows))
    rows = rows[lead > 0]
    lead = lead[lead > 0]
    if not len(lead):
        return
    end = table.end(rows)
    python = causes.of("python")
    # A stretch of Python that the lead would not have covered is a trouble of its own.
    covered_python = python.where(python.lengths <= lead[last_at_or_before(end, python.start)])
    lead_used_up = (causes.of("small_ops") | covered_python).time_after(end, lead)
    next_call = np.append(table.start[rows[1:]], MAX_TIME_NS)
    lost = Intervals.covering(end, np.maximum(np.minimum(lead_used_up, next_call), end))
    causes.move(lost, "small_ops", "host_sync")
    causes.move(lost & covered_python, "python", "host_sync")


# Time that the trace cannot explain.


def _mark_first_wait_unknown(causes: Causes, trace: RankTrace, host: HostTime) -> None:
    """Count blocking before the first device event as unknown, since it waits for kernels from before the capture."""
    first_start = trace.table.start[trace.device_rows].min()
    before_device = Intervals(np.zeros(1, np.int64), np.array([first_start]))
    causes.move(trace.host_time(host.blocking_calls) & before_device, "host_sync", "unknown")


def _mark_unseen_device_unknown(causes: Causes, windows: StepWindows, host: HostTime) -> None:
    """Count the operators' time as unknown if they run on a GPU whose kernels torch does not record, such as Apple's.

    An operator's time is then only that of issuing it.
    """
    share = (host.reading_scalars & windows.measured).total / max(windows.measured.total, 1)
    if share >= _UNSEEN_DEVICE_SHARE:
        for cause in ("compute", "copies", "small_ops"):
            causes.move(causes.of(cause), cause, "unknown")
        causes.warnings.append(
            f"{share:.0%} of the time goes to waits in aten::item, so the work runs on a GPU whose kernels are not in "
            "the trace, as on Apple's. What that GPU does cannot be told."
        )


def _mark_untraced_time_unknown(
    causes: Causes, trace: RankTrace, windows: StepWindows, host: HostTime, works_alone: bool
) -> None:
    """Count time that shows no work as unknown, wherever the trace would not have shown the work."""
    measured = windows.measured
    min_warned_ns = min(_UNKNOWN_WARNING_NS, _UNKNOWN_WARNING_SHARE * measured.total)
    for reason, time in _untraced_time(trace, windows, host, works_alone):
        unknown_before = (causes.of("unknown") & measured).total
        for cause in ("python", "small_ops", "host_sync"):
            causes.move(time, cause, "unknown")
        moved_ns = (causes.of("unknown") & measured).total - unknown_before
        if moved_ns >= min_warned_ns > 0:
            causes.warnings.append(f"{moved_ns / measured.total:.0%} of its time is unknown, since {reason}.")


def _untraced_time(
    trace: RankTrace, windows: StepWindows, host: HostTime, works_alone: bool
) -> Iterator[tuple[str, Intervals]]:
    """Yield each reason why the trace may not show work, with the time that it applies to."""
    table = trace.table
    steps = Intervals(windows.real_start, windows.real_end)
    yield "events are missing from the trace", steps if table.is_damaged else host.with_missing_events

    if trace.has_device or not works_alone:
        is_empty = (~host.between_operators | trace.data_wait).within(windows.start, windows.end) == 0
        reason = "the trace shows no work of the host there. It may be on a thread that was not recorded"
        yield reason, steps.where(is_empty)

    yield "it lies at the capture's edge, and may be the profiler's own start or stop", _idle_edges(trace, windows)

    is_backward = trace.host_named(classify.is_backward)
    if not (is_backward & (trace.host.kind == Kind.OPERATOR)).any():
        yield "the thread that runs its backward pass was not recorded", trace.host_time(is_backward)

    yield "kernels were launched that the trace does not hold", _time_of_lost_kernels(trace)

    unlinked = trace.device_rows[trace.launch < 0]
    if len(unlinked):
        idle = ~trace.device_busy
        before_unlinked = idle.where(np.isin(idle.end, table.start[unlinked]))
        yield "the trace does not show what launched some kernels", before_unlinked


def _idle_edges(trace: RankTrace, windows: StepWindows) -> Intervals:
    """Return the time before and after all work in another tool's trace, where its start and stop look like Python."""
    table = trace.table
    rows = trace.host.rows[trace.on_program_thread & ~trace.host_named(classify.is_synchronize_call)]
    if trace.notes.run or not len(rows):
        return Intervals.none()
    if not windows.numbers or windows.found_by:
        return ~Intervals(np.array([table.start[rows].min()]), np.array([table.end(rows).max()]))
    # With step marks, it is as much of the pause at the last step's end as no other step has.
    ends = np.sort(table.end(rows))
    pauses = windows.end - ends[last_at_or_before(ends, windows.end)]
    if len(pauses) < 2:
        return Intervals.none()
    excess = pauses[-1] - pauses[:-1].max()
    if excess <= 0:
        return Intervals.none()
    return Intervals(windows.end[-1:] - excess, windows.end[-1:])


def _time_of_lost_kernels(trace: RankTrace) -> Intervals:
    """Return the time in which kernels may have run whose launch is in the trace while they are not."""
    launches = np.flatnonzero(trace.host_named(classify.is_launch_call) & (trace.host.kind == Kind.RUNTIME))
    has_event = trace.host.mask_of(trace.launch[trace.launch >= 0])
    launch_times = trace.host_start(launches[~has_event[launches]])
    if not len(launch_times):
        return Intervals.none()
    # Such a kernel may have run at any time before one that was launched after it.
    order = np.argsort(trace.launch_time, kind="stable")
    starts = np.append(trace.table.start[trace.device_rows[order]], MAX_TIME_NS)
    next_start = starts[np.searchsorted(trace.launch_time[order], launch_times)]
    return Intervals.covering(launch_times, np.maximum(next_start, launch_times))


# What the samples add.


def _move_waits(causes: Causes, waits: SampledWaits) -> None:
    """Take the time in which the thread was blocked from Python and from the dispatch of operators."""
    for cause, time in waits.time_by_cause(causes.gaps).items():
        causes.move(time, "python", cause)
        causes.move(time, "small_ops", cause)
        hidden_ns = (time & causes.hidden_python).total
        if hidden_ns and cause in ("waiting", IDLE):
            causes.hidden_ns["python"] -= hidden_ns
            causes.hidden_ns[cause] = hidden_ns


def _move_gil_waits(causes: Causes, sampled: StackSamples, measured: Intervals, starved_share: float) -> None:
    """Count the time in which another thread held the GIL as `contention`."""
    holders = [thread for thread in sampled.samples.busy_threads if thread.held_up_ns > 0]
    waited_ns = np.array([min(thread.held_up_ns, measured.total) for thread in holders], np.int64)
    if waited_ns.sum() <= _MIN_GIL_WAIT_TO_STARVED * starved_share * measured.total:
        return
    samples = [thread.sample for thread in holders]
    gaps = causes.of("python") | causes.of("small_ops")
    since = sampled.since[samples]
    waits = Intervals.covering(since, np.minimum(gaps.time_after(since, waited_ns), sampled.at[samples]))
    causes.move(waits, "python", "contention")
    causes.move(waits, "small_ops", "contention")


def _mark_unrecorded_model_unknown(
    causes: Causes, sampled: StackSamples, measured: Intervals, is_training: bool
) -> None:
    """Count the waits for a model that runs on another thread as unknown.

    On any line where the recorded thread once stood idle while a model ran elsewhere, it is taken to be waiting for
    that. So may it be in any gap that no sample fell into. Where the recorded thread trains a model itself, the other
    thread is a helper, such as an actor, and a wait for it stays one.
    """
    sample_lengths = (sampled.at - sampled.since).tolist()
    model_threads = []
    for thread in sampled.samples.busy_threads:
        stood_idle = thread.stepping_cpu_ns < _IDLE_CPU_SHARE * sample_lengths[thread.sample]
        if stood_idle and sampled.names.runs_torch(thread.stack):
            model_threads.append(thread)
    if not model_threads:
        return
    waiting_stacks = sampled.stack[[thread.sample for thread in model_threads]]
    waiting_times = sampled.at[np.isin(sampled.stack, waiting_stacks)]
    doubtful_causes = ["python", "contention"] if is_training else ["python", "contention", "waiting", IDLE]
    gaps = causes.of("unknown")
    for cause in doubtful_causes:
        gaps |= causes.of(cause)
    waits = gaps.where(has_any_between(waiting_times, gaps.start, gaps.end))
    if (waits & measured).total < _UNRECORDED_MODEL_SHARE * measured.total:
        return
    waits |= gaps.where(~has_any_between(sampled.at, gaps.start, gaps.end))
    for cause in doubtful_causes:
        causes.move(waits, cause, "unknown")

    name, stack = Counter((thread.name, thread.stack) for thread in model_threads).most_common(1)[0][0]
    spot = sampled.names.spot(stack)
    place = f", at {spot.where}" if spot else ""
    causes.warnings.append(
        f"A model runs on the thread {name}{place}, whose operators are not in the "
        "trace, so that time is unknown. Torch records only the thread that begins a capture. Call start() and "
        "step() on the thread that runs the model."
    )


def _move_sampled_python(causes: Causes, sampled: StackSamples, stack_test: Callable[[int], bool], cause: str) -> None:
    """Move the Python time before each sample whose stack passes the test to another cause."""
    is_chosen = sampled.with_stack(stack_test) & causes.of("python").holds(sampled.at)
    # The sample's own moment is included, or the Python that is left would be placed by that sample.
    causes.move(Intervals.covering(sampled.since[is_chosen], sampled.at[is_chosen] + 1), "python", cause)
