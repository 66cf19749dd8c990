"""Follow the memory of a rank's processes and of its device, and notice what keeps growing."""

import logging
from collections import deque
from collections.abc import Callable

from profiler.common.ranks import said_by_rank
from profiler.common.units import growth_text
from profiler.records.journal_notes import (
    CaptureState,
    DeviceMemory,
    HeldAtError,
    JobDescription,
    LogLine,
    Message,
    News,
    Note,
)
from profiler.records.memory import HOLDERS, Growth, Holder, Level, MemoryHistory, steady_growth, usual_drop
from profiler.records.monitor_record import MonitorRecord
from profiler.watcher.job_process import Process

_MAX_POINTS, _RECENT_POINTS, _MIN_POINTS = 120, 128, 12
_USUAL_SECONDS, _HURRIED_SECONDS, _LATE_SECONDS = 0.9, 0.2, 30
_FAST_BYTES_PER_SECOND = 10e6
# Allocators and small caches grow by less, or for less time. That counts from this share of the room.
_MIN_BYTES, _MIN_SECONDS = 100e6, 10
_SHARE_OF_ROOM, _MIN_BYTES_IN_SMALL_ROOM = 0.15, 10e6
# Memory rises and falls within a step too.
_MIN_STEPS, _TIMES_THE_NOISE = 10, 3
_SLOWING_FACTOR = 1.5
_HORIZON_SECONDS = 30 * 86400


class MemoryWatch:
    def __init__(
        self, job: JobDescription, record: MonitorRecord, process: Process, send: Callable[[Message], object]
    ) -> None:
        self.history = record.memory = record.memory or MemoryHistory()
        self.is_rising_fast = self.has_news = self.wants_capture = False
        self._job, self._record, self._process, self._send = job, record, process, send
        self._device, self._is_capturing = DeviceMemory(None, None), False
        self._late: deque[Level] = deque()
        self._chart = _Stretches(self.history.chart, lambda one, other: max(one, other, key=_fullness))
        # Only levels from steps that go on, outside captures, tell of a leak.
        self._recent, self._floors = deque[Level](maxlen=_RECENT_POINTS), _Stretches([], _lower)
        self._told = {growth.holder for growth in self.history.growth}
        self._oom_kills = process.oom_kills()
        self.history.has_oom_counter = self._oom_kills is not None

    def update(self, now: int, step: int, notes: list[Note]) -> None:
        for note in notes:
            match note:
                case DeviceMemory():
                    self._device = note
                case CaptureState(state):
                    self._is_capturing = state in ("warming up", "recording", "publishing")
                case HeldAtError(held):
                    self.history.held_at_error = held
        seconds, before = max(now - self._job.began_ns, 0) / 1e9, self._late[-1] if self._late else None
        is_hurried = self.is_rising_fast or any(isinstance(note, HeldAtError) for note in notes)
        if before and seconds - before.seconds < (_HURRIED_SECONDS if is_hurried else _USUAL_SECONDS):
            return
        if (level := self._process.memory(round(seconds, 2), step)) is None:
            return
        level.device = self._device.allocated_bytes or 0
        self._keep(level)
        has_stepped = before is not None and step > before.step > self._job.first_step
        if before:
            rise = max(getattr(level, holder) - getattr(before, holder) for holder in HOLDERS)
            self.is_rising_fast = rise > _FAST_BYTES_PER_SECOND * (seconds - before.seconds)
        if has_stepped and not self._is_capturing:
            self._recent.append(level)
            self._floors.add(level)
            self._look_for_growth()

    def prepare_writing(self, now: int) -> None:
        history, device = self.history, self._device
        if self._late:
            latest = self._late[-1]
            history.fullest_of_late = max(reversed(self._late), key=_fullness)
            if (spare := self._process.spare_bytes()) is not None:
                history.host_limit = max(latest.host + spare, history.fullest_of_late.host)
        history.dev_shm_limit, history.device_reserved = self._process.dev_shm_size(), device.reserved_bytes
        if device.allocated_bytes and device.spare_bytes is not None:
            history.device_limit = device.allocated_bytes + device.spare_bytes
        if device.peak_bytes:
            self._record.peak_device_bytes = max(self._record.peak_device_bytes or 0, device.peak_bytes)
        kills, self._oom_kills = self._oom_kills, self._process.oom_kills()
        if kills is not None and (self._oom_kills or 0) > kills:
            history.oom_kill_at = self._job.unix_seconds(now)

    def _keep(self, level: Level) -> None:
        self._late.append(level)
        while level.seconds - self._late[0].seconds > _LATE_SECONDS:
            self._late.popleft()
        self._chart.add(level)
        self._record.peak_host_bytes = max(self._record.peak_host_bytes, level.host, self._process.peak_bytes())

    def _look_for_growth(self) -> None:
        # A batch that the process keeps is in /dev/shm too.
        found = {holder: growth for holder in HOLDERS if (growth := self._growth_of(holder))}
        self.history.growth = [
            one for holder, one in found.items() if holder != "dev_shm" or not found.keys() & {"shared", "workers"}
        ]
        for growth in (one for one in self.history.growth if one.holder not in self._told):
            self.wants_capture |= growth.holder in ("process", "device") and self._told.isdisjoint(
                ("process", "device")
            )
            self._told.add(growth.holder)
            self.has_news, job = True, self._job
            left = None if growth.spare_bytes is None else growth.spare_bytes / growth.bytes_per_second
            text = growth_text(growth.holder, growth.bytes_per_second, left)
            text = text[0].upper() + text[1:]
            self._send(LogLine(logging.WARNING, said_by_rank(job.rank, job.world_size, text)))
            self._send(News("memory_growth", self._recent[-1].step, text, None))

    def _growth_of(self, holder: Holder) -> Growth | None:
        """Over the longest time in which it shows. A leak can begin at any step."""
        floors, now = self._floors.levels, getattr(self._recent[-1], holder)
        if now - min(getattr(level, holder) for level in floors) < _MIN_BYTES_IN_SMALL_ROOM:
            return None
        for levels in (floors, list(self._recent)):
            least = max(_MIN_BYTES_IN_SMALL_ROOM, _TIMES_THE_NOISE * usual_drop(levels, holder))
            while len(levels) >= _MIN_POINTS:
                growth = steady_growth(levels, holder, _SLOWING_FACTOR)
                if growth and growth.levels[-1] - growth.levels[0] >= least and self._matters(growth, levels):
                    return growth
                levels = levels[max(len(levels) // 5, 1) :]
        return None

    def _matters(self, growth: Growth, levels: list[Level]) -> bool:
        first, last = levels[0], levels[-1]
        # Workers that are started anew each epoch grow to the same size again and again.
        earlier = (one for one in self._chart.levels if one.seconds < first.seconds and growth.holder == "workers")
        grown = growth.levels[-1] - max([growth.levels[0], *(one.workers for one in earlier)])
        if grown < _MIN_BYTES_IN_SMALL_ROOM or last.step - first.step < _MIN_STEPS:
            return False
        # A cache fills ever more slowly, and any short stretch of that looks even.
        began = first.seconds - (last.seconds - first.seconds)
        before = next(one for one in self._floors.levels if one.seconds >= began or one is self._floors.levels[-1])
        if growth.levels[0] - getattr(before, growth.holder) > _SLOWING_FACTOR * grown:
            return False
        # What has no file there is mapped by some process. If that is one of ours, it shows as that process's.
        since = self._job.unix_seconds(self._job.began_ns) + first.seconds
        if growth.holder == "dev_shm" and 2 * self._process.written_to_dev_shm(since) < grown:
            return False
        spare = growth.spare_bytes = self._spare(growth.holder, last)
        if spare is not None and grown >= _SHARE_OF_ROOM * (grown + spare):
            return True
        is_lasting = grown >= _MIN_BYTES and last.seconds - first.seconds >= _MIN_SECONDS
        return is_lasting and (spare or 0) < _HORIZON_SECONDS * growth.bytes_per_second

    def _spare(self, holder: Holder, level: Level) -> int | None:
        if holder == "device":
            return self._device.spare_bytes
        spare, size = self._process.spare_bytes(), self._process.dev_shm_size()
        if holder in ("shared", "dev_shm") and size and spare is not None:
            return min(spare, max(size - level.dev_shm, 0))
        return spare


class _Stretches:
    """One level for each stretch of time. The stretches get twice as long whenever there are too many."""

    def __init__(self, levels: list[Level], merge: Callable[[Level, Level], Level]) -> None:
        self.levels, self._merge = levels, merge
        self._each, self._in_last = max(round(levels[-1].seconds / _MAX_POINTS), 1) if levels else 1, 0

    def add(self, level: Level) -> None:
        if self._in_last % self._each:
            self.levels[-1] = self._merge(self.levels[-1], level)
        else:
            if len(self.levels) >= _MAX_POINTS:
                self.levels[:] = list(map(self._merge, self.levels[::2], self.levels[1::2]))
                self._each *= 2
            self.levels.append(level)
            self._in_last = 0
        self._in_last += 1


def _fullness(level: Level) -> int:
    return level.host + level.device


def _lower(one: Level, later: Level) -> Level:
    return Level(one.seconds, one.step, *(min(getattr(one, holder), getattr(later, holder)) for holder in HOLDERS))
