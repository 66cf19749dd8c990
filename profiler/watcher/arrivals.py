"""
When this rank reached which collective in its latest usual steps, from which analysis tells who waited.

Split a step on a device into this rank's own work, and stretches in which it may have waited for other ranks.

The host runs ahead of the device, so neither its stack nor the time of a call says who waits. The device's own times at
the edges of the phases do: a stretch between two edges in which no collective is called is the rank's own.

Torch's flight recorder stamps calls with the wall clock, which can be set. This gives their monotonic times.
"""

import time
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Container, Iterator
from itertools import pairwise
from statistics import fmean, median

import numpy as np
from msgspec.structs import replace

from profiler.records.journal import BACKWARD, FORWARD, LOADER, OPTIMIZER, PHASE_BEGINS, PHASE_ENDS
from profiler.records.journal_notes import Collectives, JobDescription
from profiler.records.monitor_record import Arrivals, Call
from profiler.watcher.job_process import Process
from profiler.watcher.samples import Places
from profiler.watcher.steps import KEPT_STEPS, Edge, KeptStep, StepLog

# The two clocks are read one after the other, and this process may lose its core in between.
_MIN_JUMP_NS = 20_000_000


def unix_offset_ns() -> int:
    """The best of three readings."""
    return max(time.clock_gettime_ns(time.CLOCK_REALTIME) - time.monotonic_ns() for _ in range(3))


class WallClock:
    def __init__(self, began_ns: int, offset_ns: int) -> None:
        # For each setting of the clock, the earliest monotonic time at which it can have been made, and its offset.
        self._settings = deque([(0, offset_ns)], maxlen=16)
        self._observed_at = began_ns

    def observe(self, now: int) -> None:
        offset = unix_offset_ns()
        if abs(offset - self._settings[-1][1]) > _MIN_JUMP_NS:
            self._settings.append((self._observed_at, offset))
        self._observed_at = now

    def monotonic(self, stamps: list[float], now: int) -> list[int]:
        """`stamps` are Unix seconds, in the order in which they were made."""
        times, setting, later = [], len(self._settings) - 1, now
        for stamp in reversed(stamps):
            at = int(stamp * 1e9) - self._settings[setting][1]
            while setting and not self._settings[setting][0] <= at <= later + _MIN_JUMP_NS:
                setting -= 1
                at = int(stamp * 1e9) - self._settings[setting][1]
            times.append(later := at)
        return times[::-1]


# With this share of a stretch still queued at its end, the device and not the host has set its length.
_QUEUED_SHARE, _MOSTLY = 0.1, 0.8
_USUAL_STEPS = 16
# A time of zero means that the stretch was not seen.
_SEEN_NS = 1000
_Kind = tuple[int, int, int, int]


class DeviceWork:
    def __init__(self, log: StepLog) -> None:
        self._log = log
        self._has_calls: dict[_Kind, bool] = {}
        """For each kind of stretch that has been seen whole. A recorder may hold only a part of a step.

        Any other is taken to have some, but for the optimizer's step.
        """
        self._calls: list[int] = []
        self._known = range(0)

    def learn(self, calls: list[int], known: range) -> None:
        """`calls` are the host's times of all collectives that were called within `known`."""
        self._sort_stretches()  # The device has only now reached the edges around the last calls of the time before.
        self._calls, self._known = calls, known
        self._sort_stretches()
        self._has_calls.setdefault((PHASE_BEGINS, OPTIMIZER, PHASE_ENDS, OPTIMIZER), False)

    def _sort_stretches(self) -> None:
        for first, last in pairwise(self._log.edges):
            has_calls = self._first_call(first, last) is not None
            if has_calls or (first.on_host in self._known and last.on_host in self._known):
                self._has_calls[_kind(first, last)] = has_calls or self._has_calls.get(_kind(first, last), False)

    def timers(self, steps: Container[int]) -> dict[int, Counter[str]]:
        """By step, in nanoseconds. The names are those of `Arrivals.timers`."""
        found: dict[int, Counter[str]] = {}
        for first, last in self._stretches(steps):
            own, length, part = (
                found.setdefault(first.step, Counter()),
                last.on_device - first.on_device,
                _part(first, last),
            )
            kind = _kind(first, last)
            own["kernels"] += length * (part != "between")
            if (first.kind, first.name) == (PHASE_BEGINS, LOADER) or not self._has_calls.get(kind, True):
                name = f"{part}/{'.'.join(map(str, kind))}"
                own[f"own/{name}"] += max(length, _SEEN_NS)
                if part == "between":
                    own["host_late"] += max(last.on_host - first.on_device, 0)
                elif last.on_device - last.on_host > _QUEUED_SHARE * length:
                    own[f"busy/{name}"] += length
            elif part == "between" and first.on_host in self._known and (call := self._first_call(first, last)):
                own["before_call"] += max(call - first.on_device, _SEEN_NS)
        for own in found.values():
            for name in [one for one in own if one.startswith("busy/")]:
                whole = own[name.replace("busy/", "own/")]
                own[name] = whole * (own[name] >= _MOSTLY * whole)
        return found

    def own_extra_ns(self, steps: Container[int], before: int) -> float:
        """How much more own work those steps have than the usual ones before step `before`."""
        earlier = [one.step for one in self._log.kept if one.step < before and one.is_counted and not one.is_slow]
        usual, chosen = (
            [sum(own[name] for name in own if name.startswith("own/")) for own in self.timers(wanted).values()]
            for wanted in (set(earlier[-_USUAL_STEPS:]), steps)
        )
        return median(chosen or [0]) - median(usual or [0])

    def _stretches(self, steps: Container[int]) -> Iterator[tuple[Edge, Edge]]:
        return (pair for pair in pairwise(self._log.edges) if pair[0].step in steps)

    def _first_call(self, first: Edge, last: Edge) -> int | None:
        at = bisect_left(self._calls, first.on_host)
        return self._calls[at] if at < len(self._calls) and self._calls[at] < last.on_host else None


def _kind(first: Edge, last: Edge) -> _Kind:
    return first.kind, first.name, last.kind, last.name


def _part(first: Edge, last: Edge) -> str:
    """Without attach(), the forward pass is whatever comes before the backward pass."""
    if (last.kind, last.name) == (PHASE_BEGINS, BACKWARD) or (
        first.kind == PHASE_BEGINS and first.name in (FORWARD, BACKWARD)
    ):
        return "passes"
    return "optimizer" if last.name == OPTIMIZER and last.kind != PHASE_BEGINS else "between"


_MIN_STEPS = 4
_SMALL_JOB_RANKS = 64
_STEPS_OF_A_LARGE_JOB, _CALLS_OF_A_LARGE_JOB = 8, 256
_TIMERS = ("data", "forward", "backward", "optimizer", "gc")
_MESSAGES_IN_A_STEP = 1 << 12
_RESUMED = Call(0, "", "", "", 0, "", "", False)
_SAMPLED_NS = 30_000_000_000
_MIN_GAP_NS = 1_000_000
_MAX_US, _MAX_GROUPS = (1 << 31) - 1, 64


class ArrivalLog:
    """Its Unix times go by the host's clock as it stood at start(), so that setting the clock later changes nothing."""

    def __init__(
        self, job: JobDescription, log: StepLog, places: Places, device_work: DeviceWork, process: Process
    ) -> None:
        self.wall_clock = WallClock(job.began_ns, job.unix_offset_ns)
        self._job, self._log, self._places, self._process = job, log, places, process
        self._is_large = job.world_size > _SMALL_JOB_RANKS
        self.optimizer_size, self._next_step = 0, -1
        self._device_work, self._groups = device_work, dict[tuple[str, str], None]()
        self._starved = (job.began_ns, job.seconds_without_a_core)

    def has_enough_steps(self) -> bool:
        return len(self._new_steps()) >= _MIN_STEPS

    def calls_of(self, answer: Collectives, now: int) -> tuple[list[Call], float]:
        """In the order in which they were made. Also returns the Unix time from which none is missing."""
        unix_seconds = self._job.unix_seconds
        parts = [[replace(call, at=unix_seconds(call.at * 1e9)) for call in answer.messages]]
        for recorded in answer.recorded:
            times = self.wall_clock.monotonic([call.at for call in recorded], now)
            parts.append([replace(call, at=unix_seconds(at)) for call, at in zip(recorded, times, strict=True)])
        has_lost = [answer.has_lost_messages, *answer.has_lost_calls]
        whole_from = max(
            (part[0].at for part, is_cut in zip(parts, has_lost, strict=True) if part and is_cut), default=0
        )
        return sorted((call for part in parts for call in part), key=lambda call: call.at), whole_from

    def take(self, now: int, answer: Collectives, calls: list[Call], whole_from: float) -> Arrivals | None:
        """Of the steps since the last call. None while there are too few."""
        steps = [one for one in self._new_steps() if one.step < answer.step]
        steps = steps[-(_STEPS_OF_A_LARGE_JOB if self._is_large else KEPT_STEPS) :]
        if self._log.on_device and calls:
            self._learn(answer.at, calls, whole_from)
        if len(steps) < _MIN_STEPS:
            return None
        self._next_step, offset = steps[-1].step + 1, self._job.unix_offset_ns
        if self._log.on_device:
            groups, rows, by_step = list(self._groups), b"", self._device_work.timers({one.step for one in steps})
            names = {name for own in by_step.values() for name in own}
            timers = {name: [by_step.get(one.step, Counter())[name] // 1000 for one in steps] for name in names}
        else:
            calls = [call for call in calls if call.at >= (steps[0].end - steps[0].duration + offset) / 1e9 - 1e-3]
            if self._is_large and len(calls) > _CALLS_OF_A_LARGE_JOB:
                whole_from = max(whole_from, calls[-_CALLS_OF_A_LARGE_JOB].at)
            whole = [one for one in steps if one.end - one.duration + offset >= whole_from * 1e9]
            # Of a step with more calls than the recorder holds, Python's own waits and the last calls are known.
            steps = whole if len(whole) >= 2 else steps[-(2 if self._is_large else _MIN_STEPS) :]
            groups, rows, timers = self._on_host(steps, answer, calls)
        timers |= {name: [one.timers.get(name, 0) // 1000 for one in steps] for name in _TIMERS}
        mean_ns = fmean(one.duration for one in steps)
        # Of short steps, the kept ones have too few samples.
        first = min(self._log.kept[0].step, steps[-1].step - int(_SAMPLED_NS / max(mean_ns, 1)))
        usual_steps = {one.step for one in self._places.samples if first <= one.step <= steps[-1].step and one.is_usual}
        return Arrivals(
            steps=[one.step for one in steps],
            began_us=[(one.end - one.duration + offset) // 1000 for one in steps],
            duration_us=[one.duration // 1000 for one in steps],
            timers={name: list(times) for name, times in timers.items() if any(times)},
            groups=groups,
            calls=rows,
            places=self._places.of_own_work(usual_steps, mean_ns / 1e3),
            starved_share=self._starved_share(now, answer.native_thread),
            on_device=self._log.on_device,
            optimizer_size=self.optimizer_size,
        )

    def _learn(self, read_at: int, calls: list[Call], whole_from: float) -> None:
        offset = self._job.unix_offset_ns
        times = [int(call.at * 1e9) - offset for call in calls]
        self._device_work.learn(times, range(max(int(whole_from * 1e9) - offset, 0), read_at))
        self._groups |= {(call.group, call.members): None for call in calls if len(self._groups) < _MAX_GROUPS}

    def _on_host(
        self, steps: list[KeptStep], answer: Collectives, calls: list[Call]
    ) -> tuple[list[tuple[str, str]], bytes, dict[str, list[int]]]:
        ends, durations = np.array([(one.end, one.duration) for one in steps], np.int64).T
        begins, at = (
            ends - durations,
            np.array([int(call.at * 1e9) - self._job.unix_offset_ns for call in calls], np.int64),
        )
        waits = np.array(answer.waits, np.int64).reshape(-1, 2)
        acts = np.concatenate([np.array([0, *(edge.on_host for edge in self._log.edges)], np.int64), waits[:, 0], ends])
        waited = np.append(0, np.cumsum(waits[:, 1] - waits[:, 0]))
        before_end, before_begin = (waited[np.searchsorted(waits[:, 0], times)] for times in (ends, begins))
        # After a wait of its own, a rank may go on to wait for an earlier call, as DTensor does.
        resumed = waits[waits[:, 1] >= begins[0], 1]
        calls, at = calls + [_RESUMED] * len(resumed), np.append(at, resumed)
        order = np.argsort(at, kind="stable")
        groups, rows = self._rows([calls[index] for index in order.tolist()], at[order], np.sort(acts), steps, begins)
        return groups, rows, {"waits": ((before_end - before_begin) // 1000).tolist()}

    def _new_steps(self) -> list[KeptStep]:
        return [one for one in self._log.kept if one.step >= self._next_step and one.is_counted and not one.is_slow]

    def _rows(
        self, calls: list[Call], at: np.ndarray, acts: np.ndarray, steps: list[KeptStep], begins: np.ndarray
    ) -> tuple[list[tuple[str, str]], bytes]:
        index = np.searchsorted(begins, at, "right") - 1
        following = acts[np.minimum(np.searchsorted(acts, at, "right"), len(acts) - 1)]
        until = np.minimum(following, np.append(np.maximum(at[1:], at[:-1]), acts[-1])[: len(at)])
        groups, turns, rows = dict[tuple[str, str], int](), Counter[tuple[str, int]](), []
        for call, own, arrival, next_act in zip(calls, index.tolist(), at.tolist(), until.tolist(), strict=True):
            if own >= 0 and arrival < steps[own].end and (call.group or next_act - arrival > _MIN_GAP_NS):
                # Sends and receives have no numbers. They pair up in order within a step.
                turns[call.group, own] += 1
                number = call.number or steps[own].step * _MESSAGES_IN_A_STEP + turns[call.group, own]
                group = groups.setdefault((call.group, call.members), len(groups))
                since = arrival - steps[own].end + steps[own].duration
                may_wait = next_act - arrival
                rows.append((own, group, number & _MAX_US, since // 1000, may_wait // 1000))
        return list(groups), np.clip(np.array(rows, np.int64), 0, _MAX_US).astype("<i4").tobytes()

    def _starved_share(self, now: int, native_thread: int) -> float:
        (began, before), self._starved = self._starved, (now, self._process.seconds_without_a_core(native_thread))
        return round(min(max(self._starved[1] - before, 0) / max(now - began, 1) * 1e9, 1), 3)
