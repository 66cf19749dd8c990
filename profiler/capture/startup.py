"""Account for what a process did before start(), which the monitor puts at the beginning of its wall clock.

Under `profiler run`, a `StartupSampler` breaks that time down by line. Every process that imports torch there loads
this file, so it must not import the rest of the monitor.
"""

import contextlib
import os
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from threading import get_ident
from time import monotonic_ns

from profiler.capture.private.exit_and_fork import reset_in_forked_child
from profiler.capture.private.threads import current_frame, stack_of
from profiler.capture.sampler import StackReader, sample_stacks
from profiler.common.stacks import Stack, is_user_code, name_line
from profiler.records.attempt import Spent
from profiler.watcher.activities import Activity, activity_at_startup

# Start-up is sampled at this interval, or at its length so far divided by this number if that is longer.
_STARTUP_SAMPLE_INTERVAL_NS = 25_000_000
_MAX_STARTUP_SAMPLES_PER_ELAPSED_TIME = 100
# This many different activities of start-up are timed, and the longest few of them are reported.
_MAX_STARTUP_ACTIVITIES_TIMED = 300
_MAX_STARTUP_ACTIVITIES_REPORTED = 30
# The index of `starttime` among the fields of /proc/PID/stat that follow the command's name.
_START_TIME_FIELD = 19


class StartupSampler:
    """Samples what a script does under `profiler run`, from the import of torch until start()."""

    def __init__(self, on_sample: Callable[[str | None], None]) -> None:
        """Begin to sample this thread. `on_sample` is given each sample's line, on the sampler's thread."""
        self.ns_by_activity = Counter[Activity]()
        self._thread = get_ident()
        self._on_sample = on_sample
        self._began_ns = monotonic_ns()
        self._last_sample_ns = self._began_ns
        _startup.torch_imported_ns = self._began_ns
        self._unsubscribe = sample_stacks(self, self._began_ns + _STARTUP_SAMPLE_INTERVAL_NS)
        _startup.sampler = self

    def when_due(self, reader: StackReader, late_ns: int) -> int:
        """Take a sample, and return when the next is due."""
        sample = reader.read(self._thread, late_ns)
        activity = activity_at_startup(sample.stack, name_line)
        if activity in self.ns_by_activity or len(self.ns_by_activity) < _MAX_STARTUP_ACTIVITIES_TIMED:
            self.ns_by_activity[activity] += sample.at - self._last_sample_ns
        self._last_sample_ns = sample.at
        self._on_sample(activity.where)
        elapsed_ns = sample.at - self._began_ns
        return sample.at + max(_STARTUP_SAMPLE_INTERVAL_NS, elapsed_ns // _MAX_STARTUP_SAMPLES_PER_ELAPSED_TIME)

    def close(self) -> None:
        self._unsubscribe()


def time_before_start() -> list[Spent]:
    """End the sampling of start-up, and return how the process has spent its time until now.

    Only a process's first profiler gets any. Nor does one in a notebook, where that time is the user's, not the job's.
    """
    has_started_before = _startup.has_started
    _startup.has_started = True
    sampler = _startup.sampler
    _startup.sampler = None
    if sampler:
        sampler.close()
    is_interactive = "ipykernel" in sys.modules or hasattr(sys, "ps1")
    if has_started_before or is_interactive:
        return []

    seconds_alive = _seconds_alive()
    seconds_since_import = min((monotonic_ns() - _startup.torch_imported_ns) / 1e9, seconds_alive)
    imports = Spent("startup", seconds_alive - seconds_since_import, detail="imports")
    if sampler is None:
        return [imports, _unsampled_startup(seconds_since_import, stack_of(current_frame()))]

    sampled_parts = [
        Spent(activity.activity, nanoseconds / 1e9, activity.where, activity.detail, activity.location)
        for activity, nanoseconds in sampler.ns_by_activity.most_common(_MAX_STARTUP_ACTIVITIES_REPORTED)
    ]
    other_seconds = max(seconds_since_import - sum(part.seconds for part in sampled_parts), 0)
    return [imports, *sampled_parts, Spent("startup", other_seconds)]


def _unsampled_startup(seconds: float, stack: Stack) -> Spent:
    """Return start-up that nothing has sampled, as the time before the user's line that has called start()."""
    for location in reversed(stack):
        if is_user_code(location.file):
            return Spent("startup", seconds, f"before {name_line(location)}", location=location, is_before_line=True)
    return Spent("startup", seconds)


def _seconds_alive() -> float:
    """Return the age of this process, or 0 if the kernel does not say."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        _, _, after_name = Path("/proc/self/stat").read_bytes().rpartition(b")")
        start_ticks = int(after_name.split()[_START_TIME_FIELD])
        start_seconds = start_ticks / os.sysconf("SC_CLK_TCK")
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - start_seconds, 0)
    return 0.0


class _Startup:
    """What is known of this process's start-up."""

    def __init__(self) -> None:
        self.torch_imported_ns = monotonic_ns()
        """A time by which torch had been imported."""
        self.sampler: StartupSampler | None = None
        self.has_started = False
        """Whether a profiler has already been given the time before its start()."""


def _forget_in_child() -> None:
    """Let the child of a fork account for a start-up of its own."""
    global _startup
    _startup = _Startup()


_startup = _Startup()
reset_in_forked_child(_forget_in_child)
