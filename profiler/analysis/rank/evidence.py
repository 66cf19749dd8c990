"""Gather what findings say about each cause, apart from its share of the step.

That is its symptom (how long it went on, hidden or not, how often, and the name that has most of it), the places in the
code that have its time, and for `data_loading` the reason why the rank waits for its DataLoader.
"""

import re
from collections import Counter, defaultdict
from statistics import fmean
from typing import NamedTuple

import numpy as np

from profiler.analysis.causes import ON_DEVICE
from profiler.analysis.rank.causes import Causes
from profiler.analysis.rank.host_time import HostTime
from profiler.analysis.rank.intervals import Intervals, last_at_or_before
from profiler.analysis.rank.locator import NOWHERE, Locator, StackSamples
from profiler.analysis.rank.nesting import on_axis
from profiler.analysis.rank.phases import Loops, optimizer_time, python_roles
from profiler.analysis.rank.rank_trace import SMALL_WORK_NS, RankTrace, costliest_event
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank.waits import SampledWaits
from profiler.analysis.rank_summary import Event, LoaderTrouble, Place, PythonRole, Symptom
from profiler.records.capture_notes import NO_STACK
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints

# Without samples, a cause's time is looked at in this many evenly spread moments.
_PROBE_COUNT = 400
# A summary keeps this many places for each cause, and this many lines for each place.
_MAX_PLACES = 8
_MAX_LINES = 3
# A cause with less than this share of the steps gets no places.
_MIN_SHARE_OF_STEP = 0.005
# A sample stands for at most this many times its own interval, so that one cannot speak for a whole cause.
_MAX_SAMPLE_SCALE = 2.0
# These names only ever make advice more careful, so a wrong match does no harm.
_ENVIRONMENT_LIBRARY = re.compile(r"-packages/(gym|gymnasium|pettingzoo|dm_env|dm_control|stable_baselines3|torchrl)/")
_ROLLOUT_FUNCTION = re.compile(
    r"^_?(step|reset)$|(^|_)(envs?|rollouts?|episodes?|simulat[a-z]*|collect|rewards?|(self|re)?play|explore)(_|$)"
)

# One batch is to blame for the wait for a DataLoader if it has this share of the wait.
_ONE_BATCH_SHARE = 0.7
# It takes this many steps to tell one slow sample from a single worker that is always too slow.
_MIN_STEPS_FOR_A_PATTERN = 3
# If less than this share of the other workers is busy during a wait, more workers would not shorten it.
_MIN_BUSY_WORKER_SHARE = 0.5


# Symptoms.


def find_symptoms(
    trace: RankTrace, measured: Intervals, host: HostTime, causes: Causes, sampled: StackSamples, loops: Loops
) -> dict[str, Symptom]:
    """Return the symptom of each cause that has any time. Those of the computation are found in `computation/`."""
    table = trace.table
    host_rows = trace.host.rows

    def symptom(rows: Ints, time: Intervals | None = None, named_by: Ints | None = None) -> Symptom:
        """Describe these events. By default the time is theirs, and the culprit is the costliest of them."""
        if time is None:
            time = Intervals.of(table, rows)
        if named_by is None:
            named_by = rows
        time_us = (time & measured).total / 1e3
        is_measured = measured.within(table.start[rows], table.end(rows) + 1) > 0
        if not is_measured.any():
            return Symptom(time_us)
        event = costliest_event(table, named_by[is_measured], table.duration[rows[is_measured]])
        return Symptom(time_us, int(is_measured.sum()), event.name, event=event)

    compilations = trace.host.outermost(trace.host_named(classify.is_frame_compilation))
    startups = np.append(host.startup_calls, host.one_off_operators)
    copies = np.append(trace.device_rows[trace.is_device_copy], host_rows[host.copying_operators])
    symptoms = {
        "data_loading": symptom(host_rows[_innermost_data_waits(trace)], trace.data_wait),
        "gc_pause": symptom(np.flatnonzero(table.of_kind(Kind.GC))),
        "recompile": symptom(host_rows[compilations], host.compiling),
        "startup": symptom(host_rows[startups], causes.of("startup")),
        "looped_ops": _loop_symptom(trace, loops, measured),
        "allocator": symptom(host_rows[host.allocator_calls]),
        "host_sync": symptom(host_rows[host.blocking_calls], named_by=host_rows[trace.callers(host.blocking_calls)]),
        "copies": symptom(copies),
        "small_ops": _small_ops_symptom(trace, loops, measured, causes.of("small_ops") & measured),
        "host_compute": symptom(host_rows[host.computing_operators], causes.of("host_compute")),
        "python": _python_symptom(trace, causes.of("python") & measured),
        "waiting": _wait_symptom(causes.of("waiting") & measured),
        "contention": _contention_symptom(sampled, causes.of("contention") & measured),
    }
    return {cause: symptoms[cause] for cause in symptoms if symptoms[cause].time_us}


def _innermost_data_waits(trace: RankTrace) -> Ints:
    """Return the waits for data that hold no other. A loader's own range says more than ours around it."""
    is_wait = trace.host_named(classify.is_data_wait)
    parents = trace.host.parent[is_wait]
    is_wait[parents[parents >= 0]] = False
    return np.flatnonzero(is_wait)


def _loop_symptom(trace: RankTrace, loops: Loops, measured: Intervals) -> Symptom:
    """Name loops by the operator that picks an element if they go through a tensor, and else by the most frequent."""
    table = trace.table
    rows = trace.host.rows[loops.operators]
    rows = rows[measured.holds(table.start[rows])]
    if not len(rows):
        return Symptom()
    counts = np.bincount(table.name[rows], minlength=len(table.names))
    indexing_counts = np.where(table.name_flags(classify.is_indexing), counts, 0)
    if indexing_counts.any():
        counts = indexing_counts
    event = _typical_event(table, rows, int(counts.argmax()))
    return Symptom((loops.time & measured).total / 1e3, len(rows), event.name, event=event)


def _small_ops_symptom(trace: RankTrace, loops: Loops, measured: Intervals, time: Intervals) -> Symptom:
    """Count the operators outside loops and the optimizer, and name the most frequent. On a GPU each kernel counts."""
    table = trace.table
    if trace.has_device:
        rows = trace.device_rows[trace.is_device_compute]
        is_measured = measured.holds(table.start[rows])
        callers = trace.callers(trace.launching_operator[trace.is_device_compute])
        rows[callers >= 0] = trace.host.rows[callers[callers >= 0]]
    else:
        rows = trace.host.rows[trace.top_operators]
        is_measured = measured.holds(table.start[rows])
    rows = rows[is_measured]
    rows = rows[~(optimizer_time(trace) | loops.time).holds(table.start[rows])]
    if not len(rows):
        return Symptom(time.total / 1e3)
    event = _typical_event(table, rows, int(np.bincount(table.name[rows]).argmax()))
    return Symptom(time.total / 1e3, len(rows), event.name, event=event)


def _typical_event(table: EventTable, rows: Ints, name: int) -> Event:
    """Return the middle one of the rows with this name, to stand for many calls that are each small."""
    rows = rows[table.name[rows] == name]
    return Event(table.names[name], float(table.start[rows[len(rows) // 2]] / 1e3))


def _python_symptom(trace: RankTrace, python: Intervals) -> Symptom:
    """Name the longest stretch of Python by the range around it, or else by the operator that comes next."""
    if not len(python.start):
        return Symptom()
    host = trace.host
    names = trace.table.names
    time_us = python.total / 1e3
    count = len(python.start)
    longest = int(python.lengths.argmax())
    middle = (python.start[longest] + python.end[longest]) // 2
    around = host.enclosing(on_axis(trace.program_lanes, np.full(len(trace.program_lanes), middle)))
    around = around[around >= 0]
    if len(around):
        return Symptom(time_us, count, names[host.name[around[0]]], "inside")
    starts = trace.host_start(trace.top_operators)
    is_later = starts >= python.end[longest]
    if is_later.any():
        following = trace.top_operators[is_later][starts[is_later].argmin()]
        return Symptom(time_us, count, names[host.name[following]], "before")
    return Symptom(time_us, count)


def _wait_symptom(time: Intervals) -> Symptom:
    return Symptom(time.total / 1e3, len(time.start))


def _contention_symptom(sampled: StackSamples, time: Intervals) -> Symptom:
    """Name the thread that held the GIL for longest."""
    held_ns = Counter[str]()
    for thread in sampled.samples.busy_threads:
        held_ns[thread.name] += thread.held_up_ns
    return Symptom(time.total / 1e3, len(time.start), max(held_ns, key=held_ns.__getitem__, default=""))


# Places.


class _Probes(NamedTuple):
    """Moments in one cause's time, each with its spot in the code and the nanoseconds that it stands for."""

    times: Ints
    spots: Ints
    weights: Ints
    are_samples: bool = False


def find_places(
    trace: RankTrace,
    windows: StepWindows,
    host: HostTime,
    times: dict[str, Intervals],
    sampled: StackSamples,
    waits: SampledWaits,
    locator: Locator,
) -> dict[str, list[Place]]:
    """Return for each cause in `times` the places in the code that have its time, largest first."""
    measured = windows.measured
    places = {}
    for cause, whole_time in times.items():
        time = whole_time & measured
        if cause == "unknown" or time.total < max(_MIN_SHARE_OF_STEP * measured.total, 1):
            continue
        if trace.has_device and cause in ON_DEVICE:
            probes = _probes_at_launches(trace, locator, time)
        else:
            in_culprit = _time_in_code_to_change(trace, host, cause, time) & measured
            probes = _probes_from_samples(cause, sampled, locator, in_culprit)
            if not len(probes.times):
                moments, weights = _spread_over(in_culprit)
                probes = _Probes(moments, locator.of_moments(moments), weights)
        scale = min(time.total / max(probes.weights.sum(), 1), _MAX_SAMPLE_SCALE)
        # Advice by role is about batches and about what training needs.
        roles = python_roles(trace, time) if cause == "python" and trace.has_backward else {}
        largest = _largest_places(locator, windows, probes._replace(weights=probes.weights * scale), roles)
        for place in largest:
            if cause == "waiting":
                place.wait = waits.describe(_samples_at(place, sampled, time))
            elif place.role and _is_rollout(place, sampled, time):
                place.role = None
        if largest:
            places[cause] = largest
    return places


def _samples_at(place: Place, sampled: StackSamples, time: Intervals) -> Ints:
    """Return the samples in that time that are at a place's costliest line."""

    def is_at_line(stack: int) -> bool:
        spot = sampled.names.spot(stack)
        return spot is not None and spot.where == place.where

    return np.flatnonzero(sampled.with_stack(is_at_line) & time.holds(sampled.at))


def _is_rollout(place: Place, sampled: StackSamples, time: Intervals) -> bool:
    """Return whether the names around a place say that it steps an environment, whose results differ each time."""
    stacks = sampled.samples.stacks
    user_files = stacks.user_files()
    loop_stack = sampled.samples.loop_stack
    loop = stacks.stack(loop_stack) if 0 <= loop_stack < len(stacks.frames) else []
    loop_functions = {(frame.file, frame.function) for frame in loop}
    frames = [place.location] if place.location else []
    for stack in set(sampled.stack[_samples_at(place, sampled, time)].tolist()):
        frames += stacks.stack(stack)
    if any(_ENVIRONMENT_LIBRARY.search(frame.file) for frame in frames):
        return True
    return any(
        _ROLLOUT_FUNCTION.search(frame.function)
        for frame in frames
        if (frame.file in user_files or frame is place.location) and (frame.file, frame.function) not in loop_functions
    )


def _time_in_code_to_change(trace: RankTrace, host: HostTime, cause: str, time: Intervals) -> Intervals:
    """Return when the host ran the code that brings a cause about, which is not always when the time is lost."""
    if cause == "host_sync":
        # The GPU idles after a blocking call.
        return trace.host_time(host.blocking_calls)
    if cause == "looped_ops":
        # A loop's backward pass runs long after the loop.
        return time - trace.time_named(classify.is_backward, bridge=SMALL_WORK_NS)
    return time


def _spread_over(time: Intervals) -> tuple[Ints, Ints]:
    """Return moments in the middle of equal parts of the time, and the length of each part."""
    if not time.total:
        return time.start[:0], time.start[:0]
    offsets = ((np.arange(_PROBE_COUNT) + 0.5) / _PROBE_COUNT * time.total).astype(np.int64)
    moments = time.time_after(np.full(_PROBE_COUNT, time.start[0]), offsets)
    return moments, np.full(_PROBE_COUNT, time.total / _PROBE_COUNT)


def _probes_from_samples(cause: str, sampled: StackSamples, locator: Locator, time: Intervals) -> _Probes:
    """Return the samples in that time. In a wait for another thread or a worker, that one's stack counts."""
    stacks = sampled.stack.copy()
    weights = sampled.weight * time.holds(sampled.at)
    if cause == "gc_pause":
        # No sample can be taken during a collection. The next finds the thread still on the line that set it off.
        weights = time.within(sampled.since, sampled.at)
    elif cause == "contention":
        weights = time.within(sampled.since, sampled.at)
        for thread in sampled.samples.busy_threads:
            stacks[thread.sample] = thread.stack
    elif cause == "data_loading":
        for wait in sampled.samples.loader_waits:
            if wait.stack != NO_STACK:
                stacks[wait.sample] = wait.stack
    is_used = weights > 0
    return _Probes(sampled.at[is_used], locator.of_stacks(stacks[is_used]), weights[is_used], are_samples=True)


def _probes_at_launches(trace: RankTrace, locator: Locator, time: Intervals) -> _Probes:
    """Return probes of a GPU's time, each placed where the work that was running had been launched."""
    moments, weights = _spread_over(time)
    start = trace.table.start[trace.device_rows]
    order = np.argsort(start, kind="stable")
    end = trace.table.end(trace.device_rows)[order]
    latest = last_at_or_before(start[order], moments)
    # Where the latest event to start has ended, one on another stream is still running.
    still_running = np.minimum(np.searchsorted(np.maximum.accumulate(end), moments), len(order) - 1)
    launch = trace.launch[order[np.where(end[latest] >= moments, latest, still_running)]]
    spots = np.full(len(moments), NOWHERE)
    spots[launch >= 0] = locator.of_calls(launch[launch >= 0])
    return _Probes(moments, spots, weights)


def _largest_places(
    locator: Locator, windows: StepWindows, probes: _Probes, roles: dict[PythonRole, Intervals]
) -> list[Place]:
    """Add the probes up by function."""
    probes_by_function = defaultdict(list)
    for index, spot in enumerate(probes.spots.tolist()):
        if spot != NOWHERE:
            probes_by_function[locator.spots[spot].function].append(index)
    places = []
    for indexes in probes_by_function.values():
        in_function = _Probes(probes.times[indexes], probes.spots[indexes], probes.weights[indexes], probes.are_samples)
        if place := _describe_place(locator, windows, in_function, roles):
            places.append(place)
    places.sort(key=lambda place: -place.time_us)
    return places[:_MAX_PLACES]


def _describe_place(
    locator: Locator, windows: StepWindows, probes: _Probes, roles: dict[PythonRole, Intervals]
) -> Place | None:
    """Return the place that these probes of one function make, or None if they have no time."""
    step_count = windows.measured_count
    weights_us = probes.weights / 1e3
    spot_us = np.bincount(probes.spots, weights_us / step_count)
    spots = np.flatnonzero(spot_us).tolist()
    if not spots:
        return None
    # One line has several spots if it is reached through different callers.
    line_us = Counter[str]()
    location_of_line = {}
    for spot in spots:
        line_us[locator.spots[spot].where] += spot_us[spot]
    for spot in sorted(spots, key=spot_us.__getitem__):
        location_of_line[locator.spots[spot].where] = locator.spots[spot].location
    lines = [(where, round(float(time_us), 3)) for where, time_us in line_us.most_common(_MAX_LINES)]
    costliest_line = lines[0][0]
    costliest_spot = locator.spots[int(spot_us.argmax())]
    steps = np.minimum(np.searchsorted(windows.real_end, probes.times), step_count - 1)
    step_us = np.bincount(steps, weights_us, step_count)
    return Place(
        where=costliest_line,
        function=costliest_spot.function,
        time_us=round(float(step_us.mean()), 3),
        least_us=round(float(step_us.min()), 3),
        callers=list(costliest_spot.callers),
        lines=lines,
        samples=len(probes.times) if probes.are_samples else 0,
        role=_role_of_most(probes.times, roles),
        location=location_of_line[costliest_line],
    )


def _role_of_most(moments: Ints, roles: dict[PythonRole, Intervals]) -> PythonRole | None:
    for role, time in roles.items():
        inside = time.holds(moments).sum()
        if inside > len(moments) - inside:
            return role
    return None


# The DataLoader.


def find_loader_trouble(sampled: StackSamples, waiting: Intervals, steps: int) -> LoaderTrouble | None:
    """Return why a rank waits for its DataLoader, or None unless the samples show that most of it was for workers."""
    is_waiting = waiting.holds(sampled.at)
    waits = [wait for wait in sampled.samples.loader_waits if is_waiting[wait.sample]]
    # Starting and ending the workers counts as a wait for an epoch's first batch.
    is_between_epochs = is_waiting & sampled.with_stack(sampled.names.starts_or_ends_workers)
    ns_by_batch = Counter[int]({0: int(sampled.weight[is_between_epochs].sum())})
    for wait in waits:
        ns_by_batch[wait.batch] += int(sampled.weight[wait.sample])
    for_workers_ns = ns_by_batch.total()
    other_waiting_ns = int(sampled.weight[is_waiting].sum()) - for_workers_ns
    if for_workers_ns <= other_waiting_ns:
        return None

    workers = max((wait.workers for wait in waits), default=None)
    if ns_by_batch[0] >= _ONE_BATCH_SHARE * for_workers_ns:
        return LoaderTrouble("epoch_start", workers)
    answered = [wait for wait in waits if wait.batch and wait.busy_workers is not None]
    if not answered:
        return LoaderTrouble("not_followed", workers)

    busy_shares = [((wait.busy_workers or 0) - 1) / (wait.workers - 1) for wait in answered if wait.workers > 1]
    if busy_shares:
        # Behind one slow sample, the other workers finish their batches and then stand idle.
        is_one_sample = fmean(busy_shares) < _MIN_BUSY_WORKER_SHARE
    elif steps >= _MIN_STEPS_FOR_A_PATTERN:
        # A worker that is always a little too slow gets ahead once recording slows the job, after one short wait.
        step_ns = sampled.weight.sum() / steps
        is_one_sample = max(ns_by_batch.values()) >= max(_ONE_BATCH_SHARE * for_workers_ns, step_ns)
    else:
        return None
    without_stack = sum(wait.stack == NO_STACK for wait in answered)
    if without_stack > len(answered) - without_stack:
        return LoaderTrouble("handing_over", workers)
    return LoaderTrouble("slow_sample" if is_one_sample else "few_workers", workers)
