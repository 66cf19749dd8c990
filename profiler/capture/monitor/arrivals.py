"""When this rank reached which collective in its latest usual steps, from which analysis tells who waited."""

import contextlib
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np

from profiler.capture.monitor.marks import Marks
from profiler.capture.monitor.sampler import Sampler
from profiler.capture.monitor.step_log import KEPT_STEPS, KeptStep, unix_offset_ns
from profiler.capture.process.threads import kernel_id
from profiler.capture.torch_compat.flight_recorder import recent_calls
from profiler.capture.torch_compat.peer_waits import PeerWaits
from profiler.logs import log
from profiler.store.monitor_record import Arrivals, Call

_LEAST_STEPS = 4
_SMALL_JOB_RANKS = 64
_STEPS_OF_A_LARGE_JOB, _CALLS_OF_A_LARGE_JOB = 8, 256
_MOST_CALLS = 2000
_TIMERS = ("data", "forward", "backward", "optimizer", "gc")
_MESSAGES_IN_A_STEP = 1 << 12
_RESUMED = Call(0, "", "", "", 0, "", "", False)
_LEAST_GAP_NS = 1_000_000
_MOST_US = (1 << 31) - 1


class ArrivalLog:
    def __init__(self, marks: Marks, waits: PeerWaits, sampler: Sampler, world_size: int) -> None:
        self._marks, self._waits, self._sampler = marks, waits, sampler
        self._is_large = world_size > _SMALL_JOB_RANKS
        self._next_step = -1
        self._starved = (time.perf_counter(), _ready_seconds(threading.get_ident()))

    def latest_calls(self, since: float = 0) -> tuple[list[Call], float]:
        """Also returns the Unix time from which none is missing."""
        calls, first = list[Call](), since
        try:
            calls, first = recent_calls(since, _MOST_CALLS)
        except Exception:  # The rest of the record must still be written. Analysis says what is missing.
            log.debug("Torch's flight recorder could not be read.", exc_info=True)
        messages, second = self._waits.messages(since)
        return sorted(calls + messages, key=lambda call: call.at), max(first, second)

    def take(self, kept: list[KeptStep], thread: int) -> Arrivals | None:
        """Of the steps since the last call. None while there are too few."""
        steps = [one for one in kept if one.step >= self._next_step and one.is_counted and not one.is_slow]
        steps = steps[-(_STEPS_OF_A_LARGE_JOB if self._is_large else KEPT_STEPS) :]
        if len(steps) < _LEAST_STEPS:
            return None
        self._next_step, offset = steps[-1].step + 1, unix_offset_ns()
        on_host, on_device = np.array([(0, 0), *self._marks.edges.copy()], np.int64).T
        # A host that runs ahead makes a step's calls before the device begins that step.
        lead = int((on_device - on_host).max())
        calls, whole_from = self.latest_calls((steps[0].end - steps[0].duration - lead + offset) / 1e9 - 1e-3)
        if self._is_large and len(calls) > _CALLS_OF_A_LARGE_JOB:
            whole_from = max(whole_from, calls[-_CALLS_OF_A_LARGE_JOB].at)
        whole = [one for one in steps if one.end - one.duration - lead + offset >= whole_from * 1e9]
        steps = whole if len(whole) >= 2 or not self._is_large else steps[-2:]
        if not steps:
            return None
        ends, durations = np.array([(one.end, one.duration) for one in steps], np.int64).T
        begins, at = ends - durations, np.array([int(call.at * 1e9) - offset for call in calls], np.int64)
        timers = {name: [one.timers.get(name, 0) // 1000 for one in steps] for name in _TIMERS}
        if self._marks.on_device:
            # A call is made on the device no sooner than the edge of a phase before it is reached.
            edge = np.searchsorted(on_host, at, "right") - 1
            at, acts = np.where(edge == len(on_host) - 1, -1, np.maximum(at, on_device[edge])), on_device
        else:
            waits = np.array(self._waits.waits.copy(), np.int64).reshape(-1, 2)
            acts, waited = np.append(on_host, waits[:, 0]), np.append(0, np.cumsum(waits[:, 1] - waits[:, 0]))
            before_end, before_begin = (waited[np.searchsorted(waits[:, 0], times)] for times in (ends, begins))
            timers["waits"] = ((before_end - before_begin) // 1000).tolist()
            # After a wait of its own, a rank may go on to wait for an earlier call, as DTensor does.
            resumed = waits[waits[:, 1] >= begins[0], 1]
            calls, at = calls + [_RESUMED] * len(resumed), np.append(at, resumed)
            order = np.argsort(at, kind="stable")
            calls, at = [calls[index] for index in order.tolist()], at[order]
        groups, rows = self._rows(calls, at, np.sort(np.append(acts, ends)), steps, begins)
        return Arrivals(
            [one.step for one in steps],
            ((begins + offset) // 1000).tolist(),
            (durations // 1000).tolist(),
            {name: list(times) for name, times in timers.items() if any(times)},
            groups,
            rows,
            self._sampler.places(
                {one.step for one in kept if one.is_counted and not one.is_slow}, durations.mean() / 1e3
            ),
            self._starved_share(thread),
            self._marks.on_device,
        )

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

    def _starved_share(self, thread: int) -> float:
        (began, before), self._starved = self._starved, (time.perf_counter(), _ready_seconds(thread))
        return round(min(max(self._starved[1] - before, 0) / (self._starved[0] - began), 1), 3)


def _ready_seconds(ident: int) -> float:
    """How long a thread has been ready to run but has had no core."""
    native = next((kernel_id(thread) for thread in threading.enumerate() if thread.ident == ident), None)
    with contextlib.suppress(OSError, ValueError, IndexError):
        return int(Path(f"/proc/self/task/{native}/schedstat").read_text().split()[1]) / 1e9
    return 0.0
