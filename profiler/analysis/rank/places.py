"""For each cause, the places in the code that have its time."""

from collections import Counter, defaultdict

import numpy as np

from profiler.analysis.causes import ON_DEVICE
from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.host_time import HostTime
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.locator import NOWHERE, Locator
from profiler.analysis.rank.program_parts import python_roles
from profiler.analysis.rank.sampled import Sampled
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Place
from profiler.analysis.thresholds import SMALL_WORK_NS
from profiler.store.samples import NO_STACK
from profiler.trace import classify
from profiler.trace.table import Ints

_PROBES = 400
_MOST_PLACES, _MOST_LINES = 8, 3
_LEAST_SHARE_OF_STEP = 0.005
# A sample stands for at most this many times its own interval, so that one cannot speak for a whole cause.
_MOST_SCALE = 2.0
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
        if cause == "unknown" or time.total < max(_LEAST_SHARE_OF_STEP * windows.measured.total, 1):
            continue
        looked_at = _what_to_change(activity, host, cause, time) & windows.measured
        if activity.has_device and cause in ON_DEVICE:
            probes, is_sampled = _at_launches(activity, locator, time), False
        elif not (is_sampled := len((probes := _from_samples(cause, sampled, locator, looked_at))[0]) > 0):
            moments, weight = _spread_over(looked_at)
            probes = moments, locator.of_moments(moments), weight
        scale = min(time.total / max(probes[2].sum(), 1), _MOST_SCALE)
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
        lines = [(where, round(float(time), 3)) for where, time in by_line.most_common(_MOST_LINES)]
        callers = locator.spots[int(by_spot.argmax())].callers
        by_step = np.bincount(step[own], times, count)
        mean, least = round(float(by_step.mean()), 3), round(float(by_step.min()), 3)
        role = next((name for name, time in roles.items() if 2 * time.holds(moments[own]).sum() > len(own)), None)
        if lines:
            places.append(Place(lines[0][0], function, mean, least, list(callers), lines, len(own) * is_sampled, role))
    return sorted(places, key=lambda place: -place.time_us)[:_MOST_PLACES]
