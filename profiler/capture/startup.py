"""Account for what a process did before start(), which the monitor puts at the beginning of its wall clock.

Under `profiler run`, a `StartupSampler` breaks that time down by line, and `watch_rendezvous` leaves word of a wait for
the other ranks. Every process that imports torch there loads this file, so it must not import the rest of the monitor.
"""

import contextlib
import functools
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from threading import Event, get_ident
from time import monotonic_ns

from profiler.capture.position import Position, find_position
from profiler.capture.private.distributed import RendezvousFunction, rendezvous_functions
from profiler.capture.private.exit_and_fork import reset_in_forked_child
from profiler.capture.private.green_threads import has_green_threads
from profiler.capture.private.threads import current_frame, stack_of, start_thread
from profiler.capture.probes.probe import Call, Probe
from profiler.capture.sampler import StackReader, sample_stacks
from profiler.common.logs import log
from profiler.common.stacks import Stack, is_user_code, name_line
from profiler.config.schema import ProfilerConfig
from profiler.records.attempt import Spent
from profiler.records.starting import Rendezvous, StartingFile
from profiler.watcher.activities import Activity, activity_at_startup

# Start-up is sampled at this interval, or at its length so far divided by this number if that is longer.
_STARTUP_SAMPLE_INTERVAL_NS = 25_000_000
_MAX_STARTUP_SAMPLES_PER_ELAPSED_TIME = 100
# This many different activities of start-up are timed, and the longest few of them are reported.
_MAX_STARTUP_ACTIVITIES_TIMED = 300
_MAX_STARTUP_ACTIVITIES_REPORTED = 30
# The index of `starttime` among the fields of /proc/PID/stat that follow the command's name.
_START_TIME_FIELD = 19
# A rank at the rendezvous looks this often whether its word is due. When it goes on, it waits this long for the word to
# be removed, and no longer, since storage may stall.
_RENDEZVOUS_POLL_SECONDS = 0.25
_REMOVAL_SECONDS = 1.0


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


def open_starting_file(control: Path) -> StartingFile:
    """Return the file for the word of this process, with the rank that its launcher has given it."""
    position = find_position()
    return StartingFile(control, position.rank, position.world_size)


def watch_rendezvous(load_config: Callable[[], ProfilerConfig]) -> None:
    """From now on, leave word in the control folder while this process waits for the other ranks to come."""

    def observe(function: RendezvousFunction, call: Call) -> Iterator[None]:
        rank, world_size = function.read_position(call.args) or (0, 1)
        if world_size <= 1 or not 0 <= rank < world_size:
            return
        config = load_config()
        if not config.enable or has_green_threads():
            return
        activity = activity_at_startup(stack_of(current_frame()), name_line)
        is_over = Event()
        thread = start_thread("rendezvous", _report_wait, config, Position(rank, world_size), activity, is_over)
        try:
            yield
        finally:
            is_over.set()
            thread.join(_REMOVAL_SECONDS)

    for function in rendezvous_functions():
        probe = Probe(functools.partial(getattr, function, "module"), function.name)
        probe.observe("Watching the rendezvous", functools.partial(observe, function))


def _report_wait(config: ProfilerConfig, position: Position, activity: Activity, is_over: Event) -> None:
    """Keep the word of a rank at the rendezvous up to date until its wait is over. Warn once if that takes too long."""
    hang_seconds = config.monitor.hang_seconds
    control = Path(config.dynamic_param.config_path)
    file = StartingFile(control, position.rank, position.world_size, Rendezvous(hang_seconds, activity.location))
    began_at = time.monotonic()
    has_warned = False
    while not is_over.wait(_RENDEZVOUS_POLL_SECONDS):
        file.report(activity.where)
        if not has_warned and time.monotonic() - began_at > hang_seconds:
            has_warned = True
            log.warning(
                "Rank %d of %d has waited at the rendezvous for %.0f s. To see for which ranks, run profiler status.",
                position.rank,
                position.world_size,
                hang_seconds,
            )
    file.remove()


def time_before_start() -> list[Spent]:
    """End the sampling of start-up, and return how the process has spent its time until now.

    Only a process's first profiler gets any. Nor does one in a notebook, where that time is the user's, not the job's.
    """
    if earlier := _startup.taken_over:
        _startup.taken_over = []
        return [*earlier, Spent("other", max(_seconds_alive() - sum(part.seconds for part in earlier), 0))]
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


def take_over_time(parts: list[Spent]) -> None:
    """Give the next start() the time of a profiler whose record has been deleted."""
    _startup.taken_over = parts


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
        self.taken_over: list[Spent] = []
        self.has_started = False
        """Whether a profiler has already been given the time before its start()."""


def _forget_in_child() -> None:
    """Let the child of a fork account for a start-up of its own."""
    global _startup
    _startup = _Startup()


_startup = _Startup()
reset_in_forked_child(_forget_in_child)
