"""When this rank reached which collective in its latest usual steps, from which analysis tells who waited."""

from collections import Counter
from statistics import fmean

import numpy as np
from msgspec.structs import replace

from profiler.store.journal_notes import Collectives, JobDescription
from profiler.store.monitor_record import Arrivals, Call
from profiler.watcher.device_work import DeviceWork
from profiler.watcher.job_process import Process
from profiler.watcher.places import Places
from profiler.watcher.step_log import KEPT_STEPS, KeptStep, StepLog
from profiler.watcher.wall_clock import WallClock

_LEAST_STEPS = 4
_SMALL_JOB_RANKS = 64
_STEPS_OF_A_LARGE_JOB, _CALLS_OF_A_LARGE_JOB = 8, 256
_TIMERS = ("data", "forward", "backward", "optimizer", "gc")
_MESSAGES_IN_A_STEP = 1 << 12
_RESUMED = Call(0, "", "", "", 0, "", "", False)
_SAMPLED_NS = 30_000_000_000
_LEAST_GAP_NS = 1_000_000
_MOST_US, _MOST_GROUPS = (1 << 31) - 1, 64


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
        return len(self._new_steps()) >= _LEAST_STEPS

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
        if len(steps) < _LEAST_STEPS:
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
            steps = whole if len(whole) >= 2 else steps[-(2 if self._is_large else _LEAST_STEPS) :]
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
        self._groups |= {(call.group, call.members): None for call in calls if len(self._groups) < _MOST_GROUPS}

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
            if own >= 0 and arrival < steps[own].end and (call.group or next_act - arrival > _LEAST_GAP_NS):
                # Sends and receives have no numbers. They pair up in order within a step.
                turns[call.group, own] += 1
                number = call.number or steps[own].step * _MESSAGES_IN_A_STEP + turns[call.group, own]
                group = groups.setdefault((call.group, call.members), len(groups))
                since = arrival - steps[own].end + steps[own].duration
                may_wait = next_act - arrival
                rows.append((own, group, number & _MOST_US, since // 1000, may_wait // 1000))
        return list(groups), np.clip(np.array(rows, np.int64), 0, _MOST_US).astype("<i4").tobytes()

    def _starved_share(self, now: int, native_thread: int) -> float:
        (began, before), self._starved = self._starved, (now, self._process.seconds_without_a_core(native_thread))
        return round(min(max(self._starved[1] - before, 0) / max(now - began, 1) * 1e9, 1), 3)
