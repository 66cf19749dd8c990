"""Set all ranks' arrivals at collectives side by side, to see how long each rank waited in each step."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from profiler.analysis.model.device_waits import DeviceSpeeds, device_delays
from profiler.analysis.model.links import Floats, Indexes, join
from profiler.store.monitor_record import CALL_COLUMNS, Arrivals, MonitorRecord

# Ranks times steps. A large job is judged on fewer steps.
_MOST_CELLS = 16_384
_LEAST_STEPS = 2


@dataclass
class Waits:
    """Arrays are by rank and step, in microseconds."""

    records: list[MonitorRecord]
    steps: list[int]
    duration: Floats
    waited: Floats
    timers: dict[str, Floats]
    component: Indexes
    """Ranks have the same number here if a chain of groups joins them."""
    has_pipeline: bool
    speeds: DeviceSpeeds | None = None


def work_out_waits(records: list[MonitorRecord]) -> Waits | None:
    """Over the latest steps that most ranks have. Raises ValueError or LookupError if arrivals are damaged."""
    counts = Counter(step for record in records for part in record.arrivals for step in part.steps)
    by_count = Counter(counts.values())
    most = max((count for count, steps in by_count.items() if steps >= _LEAST_STEPS), default=0)
    steps = sorted(step for step, count in counts.items() if count >= most)[-max(_MOST_CELLS // len(records), 4) :]
    records = [one for one in records if {step for part in one.arrivals for step in part.steps}.issuperset(steps)]
    if len(records) < 2 or not steps:
        return None
    column, shape = {step: at for at, step in enumerate(steps)}, (len(records), len(steps) + 1)
    duration, timers, groups, calls = np.zeros(shape), dict[str, Floats](), dict[tuple[str, str], int](), []
    for index, record in enumerate(records):
        for part in (one for one in record.arrivals if not column.keys().isdisjoint(one.steps)):
            # Steps that are not wanted go to a last column.
            columns = np.array([column.get(step, len(steps)) for step in part.steps], np.int64)
            duration[index, columns] = part.duration_us
            for name, times in part.timers.items():
                (timers[name] if name in timers else timers.setdefault(name, np.zeros(shape)))[index, columns] = times
            calls.append(_calls(part, record.rank, index * shape[1] + columns, groups))
    timers = {name: times[:, :-1] for name, times in timers.items()}
    duration, speeds, waited = duration[:, :-1], None, timers.pop("waits", 0)
    component = _components(records, has_calls=any(name for name, _ in groups))
    # Before 0.5, a device's ranks had their calls' times too.
    if all(record.arrivals[-1].on_device and not record.arrivals[-1].calls for record in records) and timers:
        delays, speeds = device_delays(records, timers)
        waited = delays.max(0) - delays
    else:
        waited = waited + _waits_in_calls(np.concatenate(calls, 1), shape)[:, :-1]
    has_pipeline = any("->" in name for name, _ in groups)
    return Waits(records, steps, duration, np.minimum(waited, duration), timers, component, has_pipeline, speeds)


def _waits_in_calls(calls: Indexes, shape: tuple[int, int]) -> Floats:
    cell, group, number, at, quiet, may_block = calls
    _, call = np.unique((group << 32) + number, return_inverse=True)
    last = np.zeros(len(call), np.int64)
    np.maximum.at(last, call, at)
    # A rank has waited from its latest act before the last rank came, which need not be the call itself.
    began, rank = at.min(initial=1 << 62), cell // shape[1]
    position, due = ((rank << 48) + times - began for times in (at, np.where(may_block, last[call], at)))
    order = np.argsort(position, kind="stable")
    act = order[np.searchsorted(position[order], due, "right") - 1]
    late_by, in_gap = due - position[act], np.zeros(len(call))
    np.maximum.at(in_gap, act, late_by * (late_by <= quiet[act]))
    return np.bincount(cell, in_gap, shape[0] * shape[1]).reshape(shape).astype(float)


def _calls(part: Arrivals, rank: int, cells: Indexes, groups: dict[tuple[str, str], int]) -> Indexes:
    step, group, number, since, quiet = np.frombuffer(part.calls, "<i4").reshape(-1, len(CALL_COLUMNS)).T
    numbers = np.array([groups.setdefault(one, len(groups)) for one in part.groups], np.int64)
    # A sender does not wait. On the host, neither does a receiver, other than in the waits that are timed.
    may_block = [
        bool(name) and ("->" not in name or (part.on_device and name.endswith(f"->{rank}"))) for name, _ in part.groups
    ]
    at = np.array(part.began_us, np.int64)[step] + since
    return np.stack([cells[step], numbers[group], number, at, quiet, np.array(may_block, bool)[group]])


def _components(records: list[MonitorRecord], has_calls: bool) -> Indexes:
    """Without a flight recorder, ranks that wait are taken to wait for each other."""
    members = defaultdict(list)
    for index, record in enumerate(records):
        groups = {group for part in record.arrivals for group in part.groups if group[0]}
        if not has_calls and any("waits" in part.timers for part in record.arrivals):
            groups = {("", "")}
        for group in groups:
            members[group].append(index)
    return join(len(records), list(members.values()))
