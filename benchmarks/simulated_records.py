"""The monitor records and statuses of a job that is worked out, in tensor groups of 8 and data groups."""

import time

import msgspec
import numpy as np

from profiler.common.ranks import format_ranks
from profiler.records.control import JobChannel, Status
from profiler.records.monitor_record import (
    Arrivals,
    Call,
    Hang,
    Histogram,
    MonitorRecord,
    RecentStep,
    SampledPlace,
    Stretch,
)
from profiler.storage.file_systems import write_atomic
from profiler.storage.layout import MONITOR_SUFFIX, monitor_folder

STEP_US, LATE_US, TENSOR_CALLS, STEPS = 400_000, 100_000, 31, 8
TIMERS = ("step", "data", "forward", "backward", "optimizer", "gc")


def write_job(folder, size, slow, hung=None):
    """Each record is as full as a long job's: its whole chart, and two sets of arrivals."""
    now, channel = time.time(), JobChannel(folder / "control", "simulated")
    data_groups = [format_ranks(range(first, size, 8)) for first in range(8)]
    histogram = Histogram(51_200, 1e6, 1e3, dict.fromkeys(range(600, 660), 100))
    common = {
        "timers": dict.fromkeys(TIMERS, histogram)
        | {"step": msgspec.structs.replace(histogram, total=51_200 * STEP_US)},
        "stretches": [Stretch(at * 100, 100, 100.0 * STEP_US, 412_345.678, 10**10, 10**10) for at in range(512)],
        "recent": [
            RecentStep(at, now, STEP_US, dict.fromkeys(TIMERS[1:], 1000), "train.py:9 in main") for at in range(12)
        ],
    }
    for rank in range(size):
        first = rank - rank % 8
        groups = [(f"tensor{first}", f"{first}-{first + 7}"), (f"data{rank % 8}", data_groups[rank % 8])]
        record = MonitorRecord(run="simulated", rank=rank, host=f"host{rank // 8}", world_size=size, **common)
        record.began_at, record.written_at = now - 20_000, now
        record.arrivals = [_arrivals(range(at, at + STEPS), groups, rank, slow) for at in (51_100, 51_180)]
        record.hangs = [] if hung is None else [_hang(now, groups, rank, hung)]
        own = monitor_folder(folder, "simulated", rank)
        write_atomic(own / (own.name + MONITOR_SUFFIX), msgspec.json.encode(record))
        fixed = {"pid": 1, "step": 51_200, "steps_per_second": 2.5, "state": "idle", "last_error": None}
        channel.write_status(
            Status(rank=rank, world_size=size, listening_ranks=f"0-{size - 1}", host="h", interval_seconds=600, **fixed)
        )


def _arrivals(steps, groups, rank, slow):
    """The slow rank is late for its first tensor call. Its group is then late for their data groups."""
    is_held_up, rows = rank // 8 == slow // 8, []
    times = [
        9000 * (call + 1) + LATE_US * (rank == slow or (is_held_up and call > 0)) for call in range(TENSOR_CALLS + 1)
    ]
    for index, step in enumerate(steps):
        for call, (at, until) in enumerate(zip(times, [*times[1:], STEP_US], strict=True)):
            is_last = call == TENSOR_CALLS
            rows.append((index, is_last, step if is_last else step * TENSOR_CALLS + call, at, until - at))
    places = [SampledPlace(f"model.py:{line} in f{line}", f"model.py in f{line}", [], 28_000, 9) for line in range(9)]
    places += [SampledPlace("data.py:12 in decode", "data.py in decode", [], LATE_US, 30)] * (rank == slow)
    timers = {name: [1000] * STEPS for name in TIMERS[1:]}
    calls = np.array(rows, "<i4").tobytes()
    return Arrivals(list(steps), [step * STEP_US for step in steps], [STEP_US] * STEPS, timers, groups, calls, places)


def _hang(now, groups, rank, hung):
    is_held_up = rank // 8 == hung // 8
    numbers = (1000 - (rank == hung) if is_held_up else 1030, 99 if is_held_up else 100)
    pending = (is_held_up and rank != hung, not is_held_up)
    calls = [
        Call(now, name, name, members, number, "all_reduce", "", is_pending)
        for (name, members), number, is_pending in zip(groups, numbers, pending, strict=True)
    ]
    where, state = ("data.py:11 in read_shard", "own") if rank == hung else ("train.py:20 in main", "peers")
    return Hang(51_200, where, "", now - 300, now, None, [where], state, calls)
