"""Record when this rank reached which collective in its latest usual steps, from which analysis tells who waited.

On CPUs the times of the calls say that. On a GPU the host runs ahead, so neither its stack nor the time of a call says
who waits. The GPU's own times at the edges of the phases do: a stretch between two edges in which no collective is
called is the rank's own work, and in any other it may have waited for other ranks.
"""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Container
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from profiler.records.journal import BACKWARD, FORWARD, LOADER, OPTIMIZER, PHASE_BEGINS, PHASE_ENDS
from profiler.records.journal_notes import Collectives, JobDescription
from profiler.records.monitor_record import Arrivals, Call, SampledPlace
from profiler.watcher.job_process import Process
from profiler.watcher.samples import SampleLog
from profiler.watcher.steps import KEPT_STEPS, Edge, KeptStep, StepLog, StepParser

# Arrivals are recorded once there are this many new usual steps.
_MIN_STEPS = 4
# The steps of which no call is missing are used alone, if there are this many.
_MIN_COMPLETE_STEPS = 2
# Analysis reads all ranks' records, so in a job with more ranks than this each has fewer steps and calls.
_MAX_RANKS_OF_A_SMALL_JOB = 64
_STEPS_OF_A_LARGE_JOB = 8
_CALLS_OF_A_LARGE_JOB = 256
_CUT_STEPS_OF_A_LARGE_JOB = 2
_MAX_GROUPS = 64
_TIMERS = ("data", "forward", "backward", "optimizer", "gc")
# The places come from the samples of this much time, since the kept steps have too few if they are short.
_SAMPLED_NS = 30_000_000_000
# Calls from this long before the first step are kept too, since their times are rounded.
_CALL_MARGIN_SECONDS = 1e-3
# Sends and receives have no numbers of their own. Each step has room for this many.
_MESSAGES_PER_STEP = 1 << 12
# The end of a wait that Python made is recorded as this call, if the rank does nothing for a while after it.
_END_OF_WAIT = Call(0, "", "", "", 0, "", "", False)
_MIN_GAP_AFTER_WAIT_NS = 1_000_000
_MAX_INT32 = (1 << 31) - 1

# With this share of a stretch still queued at its end, the GPU and not the host has set its length.
_QUEUED_SHARE = 0.1
# A kind of stretch is busy in a step if the GPU has set this share of its length.
_BUSY_SHARE = 0.8
# Slow steps are compared with this many usual ones before them.
_USUAL_STEPS = 16
# A stretch counts as at least this long, since a time of zero means that it was not seen.
_MIN_STRETCH_NS = 1000

# The two clocks are read one after the other, and this process may lose its core in between. So the best of several
# readings is taken, and a smaller change than this is no jump.
_CLOCK_READINGS = 3
_MIN_JUMP_NS = 20_000_000
_MAX_CLOCK_SETTINGS = 16

# A process group's name and its members.
_Group = tuple[str, str]
# The kind and the name of a stretch's first edge, and then of its last.
_StretchKind = tuple[int, int, int, int]
_OPTIMIZER_STEP: _StretchKind = (PHASE_BEGINS, OPTIMIZER, PHASE_ENDS, OPTIMIZER)


class ArrivalLog:
    """Makes `Arrivals` from the job's answers about its collectives.

    Its Unix times go by the host's clock as it stood at start(), so that setting the clock later changes nothing.
    """

    def __init__(
        self,
        job: JobDescription,
        parser: StepParser,
        log: StepLog,
        sample_log: SampleLog,
        device_work: "DeviceWork",
        process: Process,
    ) -> None:
        self.unix_clock = UnixClock(job.began_ns, job.unix_offset_ns)
        self.optimizer_size = 0
        self._job = job
        self._parser = parser
        self._log = log
        self._sample_log = sample_log
        self._device_work = device_work
        self._process = process
        self._is_large_job = job.world_size > _MAX_RANKS_OF_A_SMALL_JOB
        self._next_step = -1
        self._device_groups: dict[_Group, None] = {}
        """The groups that have been seen on a GPU, in their order."""
        self._starved_read_ns = job.began_ns
        self._starved_seconds = job.seconds_without_a_core

    def has_enough_steps(self) -> bool:
        return len(self._new_steps()) >= _MIN_STEPS

    def calls_of(self, answer: Collectives, now: int) -> tuple[list[Call], float]:
        """Return the calls in the order in which they were made, and the Unix time from which none is missing."""
        unix_seconds = self._job.unix_seconds
        sources = [[replace(call, at=unix_seconds(call.at * 1e9)) for call in answer.messages]]
        for recorded in answer.recorded:
            times_ns = self.unix_clock.to_monotonic([call.at for call in recorded], now)
            timed_calls = zip(recorded, times_ns, strict=True)
            sources.append([replace(call, at=unix_seconds(time_ns)) for call, time_ns in timed_calls])

        calls = []
        first_kept_times = []
        for source, has_lost_calls in zip(sources, [answer.has_lost_messages, *answer.has_lost_calls], strict=True):
            calls += source
            if source and has_lost_calls:
                first_kept_times.append(source[0].at)
        calls.sort(key=lambda call: call.at)
        return calls, max(first_kept_times, default=0)

    def take(self, now: int, answer: Collectives, calls: list[Call], complete_from: float) -> Arrivals | None:
        """Return the arrivals in the steps since the last ones, or None while there are too few steps.

        `calls` and `complete_from` are what `calls_of` has returned for the answer.
        """
        max_steps = _STEPS_OF_A_LARGE_JOB if self._is_large_job else KEPT_STEPS
        steps = [kept for kept in self._new_steps() if kept.step < answer.step][-max_steps:]
        on_device = self._parser.on_device
        if on_device and calls:
            self._learn_device_calls(answer.at, calls, complete_from)
        if len(steps) < _MIN_STEPS:
            return None
        self._next_step = steps[-1].step + 1

        if on_device:
            groups = list(self._device_groups)
            rows = b""
            timers = self._device_timers(steps)
        else:
            first_call_at = self._unix_ns(steps[0].began_ns) / 1e9 - _CALL_MARGIN_SECONDS
            calls = [call for call in calls if call.at >= first_call_at]
            steps = self._steps_with_known_calls(steps, calls, complete_from)
            waits = np.array(answer.waits, np.int64).reshape(-1, 2)
            groups, rows = self._call_rows(steps, calls, waits)
            timers = {"waits": _waited_us(steps, waits)}
        for name in _TIMERS:
            timers[name] = [kept.timers.get(name, 0) // 1000 for kept in steps]

        return Arrivals(
            steps=[kept.step for kept in steps],
            began_us=[self._unix_ns(kept.began_ns) // 1000 for kept in steps],
            duration_us=[kept.duration_ns // 1000 for kept in steps],
            timers={name: list(times) for name, times in timers.items() if any(times)},
            groups=groups,
            calls=rows,
            places=self._places(steps),
            starved_share=self._take_starved_share(now, answer.native_thread),
            on_device=on_device,
            optimizer_size=self.optimizer_size,
        )

    def _new_steps(self) -> list[KeptStep]:
        return [kept for kept in self._log.kept if kept.step >= self._next_step and kept.is_usual]

    def _unix_ns(self, monotonic_ns: int) -> int:
        return monotonic_ns + self._job.unix_offset_ns

    def _monotonic_times(self, calls: list[Call]) -> list[int]:
        offset_ns = self._job.unix_offset_ns
        return [int(call.at * 1e9) - offset_ns for call in calls]

    def _learn_device_calls(self, read_ns: int, calls: list[Call], complete_from: float) -> None:
        complete_from_ns = max(int(complete_from * 1e9) - self._job.unix_offset_ns, 0)
        self._device_work.learn(self._monotonic_times(calls), range(complete_from_ns, read_ns))
        if len(self._device_groups) < _MAX_GROUPS:
            self._device_groups |= dict.fromkeys((call.group, call.members) for call in calls)

    def _device_timers(self, steps: list[KeptStep]) -> dict[str, list[int]]:
        """Return each timer's microseconds in each of the steps."""
        work_by_step = self._device_work.work_by_step({kept.step for kept in steps})
        timers_by_step = [work_by_step.get(kept.step, _StepWork()).as_timers() for kept in steps]
        names = {name for timers in timers_by_step for name in timers}
        return {name: [timers.get(name, 0) // 1000 for timers in timers_by_step] for name in names}

    def _steps_with_known_calls(self, steps: list[KeptStep], calls: list[Call], complete_from: float) -> list[KeptStep]:
        if self._is_large_job and len(calls) > _CALLS_OF_A_LARGE_JOB:
            complete_from = max(complete_from, calls[-_CALLS_OF_A_LARGE_JOB].at)
        complete_steps = [kept for kept in steps if self._unix_ns(kept.began_ns) >= complete_from * 1e9]
        if len(complete_steps) >= _MIN_COMPLETE_STEPS:
            return complete_steps
        # Of a step with more calls than the recorder holds, Python's own waits and the last calls are known.
        count = _CUT_STEPS_OF_A_LARGE_JOB if self._is_large_job else _MIN_STEPS
        return steps[-count:]

    def _call_rows(
        self, steps: list[KeptStep], calls: list[Call], waits: NDArray[np.int64]
    ) -> tuple[list[_Group], bytes]:
        """Return `Arrivals.groups` and `Arrivals.calls` on CPUs. A row of `waits` is a start and an end."""
        begins, ends = _begins_and_ends(steps)
        # After a wait of its own, a rank may go on to wait for an earlier call, as DTensor does.
        wait_ends = waits[waits[:, 1] >= begins[0], 1]
        times = np.append(np.array(self._monotonic_times(calls), np.int64), wait_ends)
        calls = calls + [_END_OF_WAIT] * len(wait_ends)
        order = np.argsort(times, kind="stable")
        times = times[order]
        calls = [calls[index] for index in order.tolist()]

        edge_times = np.array([0, *(edge.host_ns for edge in self._parser.phases.edges)], np.int64)
        next_acts = _next_acts(times, np.sort(np.concatenate([edge_times, waits[:, 0], ends])))
        step_indexes = np.searchsorted(begins, times, "right") - 1
        return _encode_rows(steps, calls, step_indexes.tolist(), times.tolist(), next_acts.tolist())

    def _places(self, steps: list[KeptStep]) -> list[SampledPlace]:
        mean_ns = fmean(kept.duration_ns for kept in steps)
        last_step = steps[-1].step
        first_step = min(self._log.kept[0].step, last_step - int(_SAMPLED_NS / max(mean_ns, 1)))
        usual_steps = {
            sample.step
            for sample in self._sample_log.samples
            if first_step <= sample.step <= last_step and sample.is_usual
        }
        return self._sample_log.places_of_own_work(usual_steps, mean_ns / 1e3)

    def _take_starved_share(self, now: int, native_thread: int) -> float:
        """Return the share of the time since the last call in which the thread has had to wait for a core."""
        total_seconds = self._process.seconds_without_a_core(native_thread)
        starved_seconds = max(total_seconds - self._starved_seconds, 0)
        elapsed_ns = max(now - self._starved_read_ns, 1)
        self._starved_read_ns = now
        self._starved_seconds = total_seconds
        return round(min(starved_seconds / elapsed_ns * 1e9, 1), 3)


@dataclass(slots=True)
class _StepWork:
    """The nanoseconds of one step on a GPU. `Arrivals.timers` describes the fields."""

    kernels: int = 0
    host_late: int = 0
    before_call: int = 0
    own: Counter[str] = field(default_factory=Counter)
    busy: Counter[str] = field(default_factory=Counter)

    def as_timers(self) -> dict[str, int]:
        timers = {"kernels": self.kernels, "host_late": self.host_late, "before_call": self.before_call}
        for name, own_ns in self.own.items():
            timers[f"own/{name}"] = own_ns
            if self.busy[name] >= _BUSY_SHARE * own_ns:
                timers[f"busy/{name}"] = own_ns
        return timers


class DeviceWork:
    """Splits a step on a GPU into this rank's own work, and stretches in which it may have waited for other ranks."""

    def __init__(self, edges: deque[Edge], log: StepLog) -> None:
        """The caller keeps `edges` up to date."""
        self._edges = edges
        self._log = log
        self._has_calls: dict[_StretchKind, bool] = {}
        """Whether collectives are called in it, for each kind of stretch that has been seen whole.

        A recorder may hold only a part of a step. Any other kind is taken to have calls, but for the optimizer's step.
        """
        self._call_times_ns: list[int] = []
        self._complete_ns = range(0)

    def learn(self, call_times_ns: list[int], complete_ns: range) -> None:
        """Learn which stretches have collectives, from the host's times of all calls within `complete_ns`."""
        # The GPU has only now reached the edges around the last calls of the time before.
        self._classify_stretches()
        self._call_times_ns = call_times_ns
        self._complete_ns = complete_ns
        self._classify_stretches()
        self._has_calls.setdefault(_OPTIMIZER_STEP, False)

    def work_by_step(self, steps: Container[int]) -> dict[int, _StepWork]:
        """Return the work of those of the steps whose edges are still kept."""
        work_by_step: dict[int, _StepWork] = {}
        for first, last in pairwise(self._edges):
            if first.step in steps:
                if first.step not in work_by_step:
                    work_by_step[first.step] = _StepWork()
                self._add_stretch(work_by_step[first.step], first, last)
        return work_by_step

    def own_extra_ns(self, steps: Container[int], before_step: int) -> float:
        """Return how much more work of its own the rank has in those steps than in the usual ones before a step."""
        earlier_steps = [kept.step for kept in self._log.kept if kept.step < before_step and kept.is_usual]
        return self._median_own_ns(steps) - self._median_own_ns(set(earlier_steps[-_USUAL_STEPS:]))

    def _median_own_ns(self, steps: Container[int]) -> float:
        totals = [work.own.total() for work in self.work_by_step(steps).values()]
        return median(totals) if totals else 0

    def _classify_stretches(self) -> None:
        for first, last in pairwise(self._edges):
            if self._first_call_ns(first, last) is not None:
                self._has_calls[_kind_of(first, last)] = True
            elif first.host_ns in self._complete_ns and last.host_ns in self._complete_ns:
                self._has_calls.setdefault(_kind_of(first, last), False)

    def _add_stretch(self, work: _StepWork, first: Edge, last: Edge) -> None:
        length_ns = last.device_ns - first.device_ns
        part = _part_of_step(first, last)
        kind = _kind_of(first, last)
        if part != "between":
            work.kernels += length_ns

        is_loading = first.kind == PHASE_BEGINS and first.name == LOADER
        if is_loading or not self._has_calls.get(kind, True):
            name = f"{part}/{'.'.join(map(str, kind))}"
            work.own[name] += max(length_ns, _MIN_STRETCH_NS)
            if part == "between":
                work.host_late += max(last.host_ns - first.device_ns, 0)
            elif last.device_ns - last.host_ns > _QUEUED_SHARE * length_ns:
                work.busy[name] += length_ns
        elif part == "between" and first.host_ns in self._complete_ns:
            call_ns = self._first_call_ns(first, last)
            if call_ns:
                work.before_call += max(call_ns - first.device_ns, _MIN_STRETCH_NS)

    def _first_call_ns(self, first: Edge, last: Edge) -> int | None:
        """Return the host's time of the first collective that was called between two edges."""
        index = bisect_left(self._call_times_ns, first.host_ns)
        if index < len(self._call_times_ns) and self._call_times_ns[index] < last.host_ns:
            return self._call_times_ns[index]
        return None


class _ClockSetting(NamedTuple):
    earliest_ns: int
    """The earliest monotonic time at which the clock can have been set."""
    offset_ns: int


class UnixClock:
    """Follows the settings of the host's clock. Torch's flight recorder stamps calls with it, and it can jump."""

    def __init__(self, began_ns: int, offset_ns: int) -> None:
        self._settings = deque([_ClockSetting(0, offset_ns)], maxlen=_MAX_CLOCK_SETTINGS)
        self._observed_ns = began_ns

    def observe(self, now: int) -> None:
        """Note whether the clock has been set since the last call."""
        offset_ns = unix_offset_ns()
        if abs(offset_ns - self._settings[-1].offset_ns) > _MIN_JUMP_NS:
            self._settings.append(_ClockSetting(self._observed_ns, offset_ns))
        self._observed_ns = now

    def to_monotonic(self, stamps: list[float], now: int) -> list[int]:
        """Return the monotonic times of stamps in Unix seconds, which are in the order in which they were made."""
        older_settings = list(self._settings)
        earliest_ns, offset_ns = older_settings.pop()
        times_ns = []
        later_ns = now
        for stamp in reversed(stamps):
            unix_ns = int(stamp * 1e9)
            while older_settings and not earliest_ns <= unix_ns - offset_ns <= later_ns + _MIN_JUMP_NS:
                earliest_ns, offset_ns = older_settings.pop()
            later_ns = unix_ns - offset_ns
            times_ns.append(later_ns)
        return times_ns[::-1]


def unix_offset_ns() -> int:
    """Return what must be added to a monotonic time to give Unix time, as the host's clock stands now."""
    return max(time.clock_gettime_ns(time.CLOCK_REALTIME) - time.monotonic_ns() for _ in range(_CLOCK_READINGS))


def _begins_and_ends(steps: list[KeptStep]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    begins = np.array([kept.began_ns for kept in steps], np.int64)
    ends = np.array([kept.end_ns for kept in steps], np.int64)
    return begins, ends


def _waited_us(steps: list[KeptStep], waits: NDArray[np.int64]) -> list[int]:
    """Return, for each step, the length of the waits that began in it."""
    begins, ends = _begins_and_ends(steps)
    wait_starts = waits[:, 0]
    waited_so_far = np.append(0, np.cumsum(waits[:, 1] - wait_starts))
    waited = waited_so_far[np.searchsorted(wait_starts, ends)] - waited_so_far[np.searchsorted(wait_starts, begins)]
    return (waited // 1000).tolist()


def _next_acts(call_times: NDArray[np.int64], act_times: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return when the rank next did something after each call: another call, or one of the acts. Both are sorted."""
    next_indexes = np.minimum(np.searchsorted(act_times, call_times, "right"), len(act_times) - 1)
    next_calls = np.append(call_times[1:], act_times[-1])[: len(call_times)]
    return np.minimum(act_times[next_indexes], next_calls)


def _encode_rows(
    steps: list[KeptStep], calls: list[Call], step_indexes: list[int], times_ns: list[int], next_acts_ns: list[int]
) -> tuple[list[_Group], bytes]:
    """Return the groups, and a row of CALL_COLUMNS for each call that lies in one of the steps."""
    group_indexes: dict[_Group, int] = {}
    turns = Counter[tuple[str, int]]()
    rows = []
    for call, step_index, time_ns, next_act_ns in zip(calls, step_indexes, times_ns, next_acts_ns, strict=True):
        if step_index < 0 or time_ns >= steps[step_index].end_ns:
            continue
        may_wait_ns = next_act_ns - time_ns
        if not call.group and may_wait_ns <= _MIN_GAP_AFTER_WAIT_NS:
            continue
        kept = steps[step_index]
        # Sends and receives have no numbers. They pair up in order within a step.
        turns[call.group, step_index] += 1
        number = call.number or kept.step * _MESSAGES_PER_STEP + turns[call.group, step_index]
        group_index = group_indexes.setdefault((call.group, call.members), len(group_indexes))
        since_step_began_ns = time_ns - kept.began_ns
        rows.append((step_index, group_index, number & _MAX_INT32, since_step_began_ns // 1000, may_wait_ns // 1000))
    return list(group_indexes), np.clip(np.array(rows, np.int64), 0, _MAX_INT32).astype("<i4").tobytes()


def _kind_of(first: Edge, last: Edge) -> _StretchKind:
    return first.kind, first.name, last.kind, last.name


def _part_of_step(first: Edge, last: Edge) -> Literal["passes", "optimizer", "between"]:
    if first.kind == PHASE_BEGINS and first.name in (FORWARD, BACKWARD):
        return "passes"
    # Without attach(), the forward pass is whatever comes before the backward pass.
    if last.kind == PHASE_BEGINS and last.name == BACKWARD:
        return "passes"
    if last.kind != PHASE_BEGINS and last.name == OPTIMIZER:
        return "optimizer"
    return "between"
