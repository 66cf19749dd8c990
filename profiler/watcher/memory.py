"""Follow the memory of a rank's processes and of its GPU, and notice what keeps growing.

A level is one reading of all memory. A holder is one of its parts, such as the process or the DataLoader's workers.
"""

import logging
from collections import deque
from collections.abc import Callable

from profiler.common.ranks import with_rank_prefix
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

# Memory is read no more often than this. The shorter time holds while it rises fast, and when it has run out.
_READ_INTERVAL_SECONDS = 0.9
_HURRIED_READ_INTERVAL_SECONDS = 0.2
_FAST_BYTES_PER_SECOND = 10e6
# The record has the fullest level of this much time.
_LATEST_SECONDS = 30
# These bound the record's size and the watcher's memory.
_MAX_CHART_LEVELS = 120
_MAX_RECENT_LEVELS = 128

# Growth is looked for in at least this many levels. Each further try leaves out one in so many, the oldest.
_MIN_LEVELS = 12
_DROPPED_ONE_IN = 5
# Less than this is never growth.
_MIN_GROWTH_BYTES = 10e6
# Allocators and small caches grow by less than this, or for less time.
_MIN_LASTING_BYTES = 100e6
_MIN_LASTING_SECONDS = 10
# Smaller or shorter growth counts too, once it has taken this share of the room that there was.
_SHARE_OF_ROOM = 0.15
# Memory rises and falls within a step too. So growth must span this many steps, and be this many times a usual drop.
_MIN_STEPS = 10
_NOISE_FACTOR = 3
# Growth that was this many times as fast earlier is levelling off.
_SLOWING_FACTOR = 1.5
# Growth in /dev/shm is the job's if this user's new files there make up this share of it.
_MIN_SHARE_IN_FILES = 0.5
# Growth that would take longer than this to use up the memory does not matter.
_HORIZON_SECONDS = 30 * 86400

_CAPTURING_STATES = ("warming up", "recording", "publishing")
# A capture can show which line holds the memory of these.
_CAPTURABLE_HOLDERS = ("process", "device")


class MemoryWatch:
    """Keeps `record.memory` up to date, and tells the job of each holder that keeps growing."""

    def __init__(
        self, job: JobDescription, record: MonitorRecord, process: Process, send: Callable[[Message], object]
    ) -> None:
        self.is_rising_fast = False
        self.has_news = False
        """The record has something that should be written out soon."""
        self.wants_capture = False
        self._job = job
        self._record = record
        self._process = process
        self._send = send
        if record.memory is None:
            record.memory = MemoryHistory()
        self._history = record.memory
        self._device = DeviceMemory(None, None)
        self._is_capturing = False
        self._latest_levels: deque[Level] = deque()
        self._chart = _LevelChart(self._history.chart, _fuller)
        # Only levels from steps that go on, outside captures, tell of a leak. These two have no others.
        self._recent_levels: deque[Level] = deque(maxlen=_MAX_RECENT_LEVELS)
        self._floors = _LevelChart([], _lowest_of_each_holder)
        self._reported_holders = {growth.holder for growth in self._history.growth}
        self._oom_kills = process.oom_kills()
        self._history.has_oom_counter = self._oom_kills is not None

    def update(self, now: int, step: int, notes: list[Note]) -> None:
        """Take the job's notes, and read the memory if that is due."""
        is_hurried = self.is_rising_fast
        for note in notes:
            match note:
                case DeviceMemory():
                    self._device = note
                case CaptureState(state):
                    self._is_capturing = state in _CAPTURING_STATES
                case HeldAtError(held):
                    self._history.held_at_error = held
                    is_hurried = True

        seconds = max(now - self._job.began_ns, 0) / 1e9
        previous = self._latest_levels[-1] if self._latest_levels else None
        interval_seconds = _HURRIED_READ_INTERVAL_SECONDS if is_hurried else _READ_INTERVAL_SECONDS
        if previous and seconds - previous.seconds < interval_seconds:
            return
        level = self._process.memory(round(seconds, 2), step)
        if level is None:
            return
        level.device = self._device.allocated_bytes or 0
        self._keep(level)
        if previous is None:
            return

        rise = max(getattr(level, holder) - getattr(previous, holder) for holder in HOLDERS)
        self.is_rising_fast = rise > _FAST_BYTES_PER_SECOND * (seconds - previous.seconds)
        if step > previous.step > self._job.first_step and not self._is_capturing:
            self._recent_levels.append(level)
            self._floors.add(level)
            self._look_for_growth()

    def prepare_writing(self, now: int) -> None:
        """Fill in the parts of the record that are only worked out when it is written."""
        history = self._history
        if self._latest_levels:
            history.fullest_of_late = max(reversed(self._latest_levels), key=_fullness)
            spare_bytes = self._process.spare_bytes()
            if spare_bytes is not None:
                history.host_limit = max(self._latest_levels[-1].host + spare_bytes, history.fullest_of_late.host)
        history.dev_shm_limit = self._process.dev_shm_size()

        device = self._device
        history.device_reserved = device.reserved_bytes
        if device.allocated_bytes and device.spare_bytes is not None:
            history.device_limit = device.allocated_bytes + device.spare_bytes
        if device.peak_bytes:
            self._record.peak_device_bytes = max(self._record.peak_device_bytes or 0, device.peak_bytes)

        earlier_kills = self._oom_kills
        self._oom_kills = self._process.oom_kills()
        if earlier_kills is not None and (self._oom_kills or 0) > earlier_kills:
            history.oom_kill_at = self._job.unix_seconds(now)

    def _keep(self, level: Level) -> None:
        self._latest_levels.append(level)
        while level.seconds - self._latest_levels[0].seconds > _LATEST_SECONDS:
            self._latest_levels.popleft()
        self._chart.add(level)
        self._record.peak_host_bytes = max(self._record.peak_host_bytes, level.host, self._process.peak_bytes())

    def _look_for_growth(self) -> None:
        growth_by_holder = {}
        for holder in HOLDERS:
            growth = self._find_growth(holder)
            if growth:
                growth_by_holder[holder] = growth
        # A batch that the process or its workers keep is in /dev/shm too.
        if "shared" in growth_by_holder or "workers" in growth_by_holder:
            growth_by_holder.pop("dev_shm", None)
        self._history.growth = list(growth_by_holder.values())
        for growth in self._history.growth:
            if growth.holder not in self._reported_holders:
                self._report(growth)

    def _report(self, growth: Growth) -> None:
        # A job gets only one capture for its memory.
        if growth.holder in _CAPTURABLE_HOLDERS and self._reported_holders.isdisjoint(_CAPTURABLE_HOLDERS):
            self.wants_capture = True
        self._reported_holders.add(growth.holder)
        self.has_news = True
        seconds_left = None if growth.spare_bytes is None else growth.spare_bytes / growth.bytes_per_second
        text = growth_text(growth.holder, growth.bytes_per_second, seconds_left)
        sentence = text[0].upper() + text[1:]
        self._send(LogLine(logging.WARNING, with_rank_prefix(self._job.rank, self._job.world_size, sentence)))
        self._send(News("memory_growth", self._recent_levels[-1].step, sentence, None))

    def _find_growth(self, holder: Holder) -> Growth | None:
        """Return a holder's growth over the longest time in which it shows. A leak can begin at any step."""
        floors = self._floors.levels
        lowest_bytes = min(getattr(level, holder) for level in floors)
        if getattr(self._recent_levels[-1], holder) - lowest_bytes < _MIN_GROWTH_BYTES:
            return None
        for levels in (floors, list(self._recent_levels)):
            min_bytes = max(_MIN_GROWTH_BYTES, _NOISE_FACTOR * usual_drop(levels, holder))
            while len(levels) >= _MIN_LEVELS:
                growth = steady_growth(levels, holder, _SLOWING_FACTOR)
                if growth and growth.levels[-1] - growth.levels[0] >= min_bytes and self._matters(growth, levels):
                    return growth
                levels = levels[max(len(levels) // _DROPPED_ONE_IN, 1) :]
        return None

    def _matters(self, growth: Growth, levels: list[Level]) -> bool:
        """Return whether steady growth over these levels is a leak worth reporting, and set its `spare_bytes`."""
        first = levels[0]
        last = levels[-1]
        seconds = last.seconds - first.seconds
        grown_bytes = growth.levels[-1] - self._bytes_before(growth, first)
        if grown_bytes < _MIN_GROWTH_BYTES or last.step - first.step < _MIN_STEPS:
            return False

        # A cache fills ever more slowly, and any short stretch of that looks even. So look as far back again.
        floors = self._floors.levels
        earlier = next((level for level in floors if level.seconds >= first.seconds - seconds), floors[-1])
        if growth.levels[0] - getattr(earlier, growth.holder) > _SLOWING_FACTOR * grown_bytes:
            return False

        # What has no file in /dev/shm is mapped by some process. If that is one of ours, it shows as that process's.
        if growth.holder == "dev_shm":
            since = self._job.unix_seconds(self._job.began_ns) + first.seconds
            if self._process.written_to_dev_shm(since) < _MIN_SHARE_IN_FILES * grown_bytes:
                return False

        spare_bytes = self._spare_bytes(growth.holder, last)
        growth.spare_bytes = spare_bytes
        if spare_bytes is not None and grown_bytes >= _SHARE_OF_ROOM * (grown_bytes + spare_bytes):
            return True
        is_lasting = grown_bytes >= _MIN_LASTING_BYTES and seconds >= _MIN_LASTING_SECONDS
        return is_lasting and (spare_bytes or 0) < _HORIZON_SECONDS * growth.bytes_per_second

    def _bytes_before(self, growth: Growth, first: Level) -> int:
        """Return the size from which growth counts, if `first` is its first level."""
        if growth.holder != "workers":
            return growth.levels[0]
        # Workers that are started anew each epoch grow to the same size again and again.
        earlier_sizes = [level.workers for level in self._chart.levels if level.seconds < first.seconds]
        return max([growth.levels[0], *earlier_sizes])

    def _spare_bytes(self, holder: Holder, level: Level) -> int | None:
        if holder == "device":
            return self._device.spare_bytes
        spare_bytes = self._process.spare_bytes()
        dev_shm_size = self._process.dev_shm_size()
        if holder in ("shared", "dev_shm") and dev_shm_size and spare_bytes is not None:
            return min(spare_bytes, max(dev_shm_size - level.dev_shm, 0))
        return spare_bytes


class _LevelChart:
    """One level for each stretch of time. The stretches get twice as long whenever there are too many."""

    def __init__(self, levels: list[Level], merge: Callable[[Level, Level], Level]) -> None:
        """`levels` is changed in place. It may come from a watcher before this one."""
        self.levels = levels
        self._merge = merge
        self._readings_per_stretch = 1
        if levels:
            # There has been about one reading in each second.
            self._readings_per_stretch = max(round(levels[-1].seconds / _MAX_CHART_LEVELS), 1)
        self._readings_in_last = 0

    def add(self, level: Level) -> None:
        if self._readings_in_last % self._readings_per_stretch:
            self.levels[-1] = self._merge(self.levels[-1], level)
            self._readings_in_last += 1
            return
        if len(self.levels) >= _MAX_CHART_LEVELS:
            self.levels[:] = list(map(self._merge, self.levels[::2], self.levels[1::2]))
            self._readings_per_stretch *= 2
        self.levels.append(level)
        self._readings_in_last = 1


def _fullness(level: Level) -> int:
    return level.host + level.device


def _fuller(earlier: Level, later: Level) -> Level:
    return max(earlier, later, key=_fullness)


def _lowest_of_each_holder(earlier: Level, later: Level) -> Level:
    sizes = [min(getattr(earlier, holder), getattr(later, holder)) for holder in HOLDERS]
    return Level(earlier.seconds, earlier.step, *sizes)
