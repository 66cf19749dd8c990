"""Keeps one window within its limits on memory, on length, and on the pause at its end.

Torch does not say how many events it holds, so the process is measured, in two ways. Its small allocations show the
events, from which follow the memory and the time that stopping will take. Its resident size shows all that it has
gained, which can be far more: events lie between freed tensors, whose space the allocator then cannot use again.

The job's own tensors come and go within a step, and must not be taken for events. So the window's warm-up, which
records nothing, is measured too, and only what a recorded step holds beyond that counts.
"""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from profiler.capture.private.distributed import shortest_group_timeout
from profiler.capture.private.threads import is_still_in_torch_call, stack_of_thread, start_thread
from profiler.capture.private.torch_state import autograd_nodes_made
from profiler.common import host
from profiler.common.stacks import innermost_user_frame, name_line
from profiler.config.schema import ProfilerConfig, StaticParam

_MB = 1e6

# The limits where the config sets none.
_DEFAULT_WINDOW_SECONDS = 600.0
_MAX_DEFAULT_PAUSE_SECONDS = 300.0
# The other ranks wait in a collective during the pause, so it may take only this part of their timeout.
_PAUSE_SHARE_OF_TIMEOUT = 1 / 3
# A window may use this part of the spare memory, and of the spare address space.
_SHARE_OF_SPARE_MEMORY = 0.8
# What a capture may add if nobody has asked for its steps.
_DEFAULT_CAPTURE_BYTES = 500 * _MB
_DEFAULT_CAPTURE_PAUSE_SECONDS = 5.0

# What stopping costs for a given size of events. These were measured on a job of tiny operators, and rounded up.
_STOP_BYTES_PER_EVENT_BYTE = 6
_STOP_BYTES_PER_EVENT_BYTE_WITH_STACKS = 10
_PAUSE_SECONDS_PER_MB = 0.07
_PAUSE_SECONDS_PER_MB_WITH_STACKS = 0.15

# A backward pass makes about this many times the events of its forward pass.
_BACKWARD_TO_FORWARD_EVENTS = 1.5
# What a training step records for each node of autograd's graph, and a forward pass for each byte of that graph.
_EVENT_BYTES_PER_NODE = 5000
_EVENT_BYTES_PER_GRAPH_BYTE = 3
# Growth beyond this rate cannot be events, so it adds nothing to the stop.
_MAX_EVENT_BYTES_PER_CPU_SECOND = 600 * _MB
# Events pile up from reading to reading, while a large temporary tensor comes at once. So they are never expected to
# reach more than this many times their size at the reading before.
_MAX_EXPECTED_EVENT_GROWTH = 3

# A recorded step takes between these many times as long as the warm-up step, give or take the margin.
_MIN_SLOWDOWN = 0.8
_MAX_SLOWDOWN = 4
_MARGIN_SECONDS = 0.05
_MAX_WARM_UP_READINGS = 4000

# Memory is read at most this often. The smallest operators make 15 MB of events in this time.
_READING_INTERVAL_SECONDS = 0.025
# Asking the allocator takes longer as its heap grows. Readings are between this many times their own length apart.
_MIN_INTERVAL_TO_READING_TIME = 2
_MAX_INTERVAL_TO_READING_TIME = 20
# Between two readings, the fastest job may use up this part of the room that is left.
_SHARE_OF_ROOM_PER_READING = 0.5
# Reading the host's spare memory opens many files, and each read takes the GIL from the job.
_SPARE_MEMORY_INTERVAL_SECONDS = 1.0
# Once the budget is exceeded, the window is asked to end this often.
_ASK_AGAIN_SECONDS = 0.005


def pause_budget(config: ProfilerConfig) -> float:
    """Return for how many seconds the end of a window may pause the job."""
    if config.max_pause_seconds:
        return config.max_pause_seconds
    timeout = shortest_group_timeout()
    if not timeout:
        return _MAX_DEFAULT_PAUSE_SECONDS
    return min(timeout * _PAUSE_SHARE_OF_TIMEOUT, _MAX_DEFAULT_PAUSE_SECONDS)


def length_budget(config: ProfilerConfig) -> float:
    """Return for how many seconds a window may stay open."""
    return config.max_window_seconds or max(_DEFAULT_WINDOW_SECONDS, shortest_group_timeout() or 0)


def describe_excess_length(max_seconds: float) -> str:
    return f"it reached its budget of {max_seconds:g} s. Raise max_window_seconds, or capture fewer steps"


class WindowBudget:
    """The budget of one window, from the beginning of its warm-up until `close`.

    The thread that steps checks it after each step and before each backward pass. In between, a thread of its own reads
    the memory, and calls `on_excess` with the reason to end the window.
    """

    def __init__(
        self,
        config: ProfilerConfig,
        options: StaticParam,
        is_default_capture: bool,
        world_size: int,
        on_excess: Callable[[str], None],
    ) -> None:
        self._max_pause_seconds = pause_budget(config)
        if is_default_capture and not config.max_pause_seconds:
            self._max_pause_seconds = min(self._max_pause_seconds, _DEFAULT_CAPTURE_PAUSE_SECONDS)
        self._max_seconds = length_budget(config)
        self._configured_bytes = config.max_window_mb * _MB if config.max_window_mb else None
        self._max_default_bytes = _DEFAULT_CAPTURE_BYTES if is_default_capture else float("inf")
        if options.stacks:
            self._stop_bytes_per_event_byte = _STOP_BYTES_PER_EVENT_BYTE_WITH_STACKS
            self._pause_seconds_per_mb = _PAUSE_SECONDS_PER_MB_WITH_STACKS
        else:
            self._stop_bytes_per_event_byte = _STOP_BYTES_PER_EVENT_BYTE
            self._pause_seconds_per_mb = _PAUSE_SECONDS_PER_MB
        self._ranks_on_host = host.ranks_on_host(world_size)
        self._on_excess = on_excess

        self._baseline = _MemoryUse.now()
        self._update_allowed_bytes(gained_bytes=0)
        self._warm_up = _WarmUp(options.warmup_steps)
        self._lowest_use: _MemoryUse | None = None
        """Set for a step that is known not to fit. Its own graph could hide the events, so all growth counts."""
        self._step_began = time.monotonic()
        self._last_step_check = self._step_began
        self._event_bytes_after_backward = 0.0
        self._recording_began: _Moment | None = None
        """None during the warm-up."""
        self._recorded_steps = 0
        self._closed = threading.Event()
        start_thread("budget", self._watch)

    def end_warm_up(self) -> str | None:
        """Return why the window should be skipped, if one native call alone would exceed the budget.

        No window can end inside a native call, such as a GRU's loop.
        """
        self._warm_up.end()
        needed_bytes = self._warm_up.event_bytes_of_largest_call * (1 + self._stop_bytes_per_event_byte)
        if needed_bytes <= self._allowed_bytes:
            return None
        return (
            f"one call, at {self._warm_up.largest_call}, runs so many operators that recording it would need about "
            f"{needed_bytes / _MB:,.0f} MB of memory, and the budget is {self._allowed_bytes / _MB:,.0f} MB. "
            "Raise max_window_mb and max_pause_seconds"
        )

    def begin_recording(self) -> None:
        """Count memory and time from here, where the first recorded step begins."""
        self._baseline = _MemoryUse.now()
        self._step_began = time.monotonic()
        self._recording_began = _Moment(self._step_began, time.process_time())
        if self._warm_up.event_bytes_per_step * self._stop_bytes_per_event_byte > self._allowed_bytes:
            self._lowest_use = self._baseline

    def excess_after_step(self) -> str | None:
        """Return why the window cannot afford another step like those so far, or None if it can."""
        self._recorded_steps += 1
        self._step_began = time.monotonic()
        if self._step_began - self._last_step_check < _READING_INTERVAL_SECONDS:
            return None
        self._last_step_check = self._step_began
        growth = (self._recorded_steps + 1) / self._recorded_steps
        event_bytes = self._event_bytes_in(_MemoryUse.now().above(self._baseline))
        self._event_bytes_after_backward = event_bytes
        return self._excess(self._baseline, event_bytes * growth, growth)

    def excess_before_backward(self) -> str | None:
        """Return why the window cannot afford the backward pass that is about to begin, or None if it can.

        Nothing can end a window inside a backward pass, so there must be room for all of it.
        """
        if self._recording_began is None:
            self._warm_up.note_backward()
            return None
        usual_use = self._warm_up.use_at_backward
        is_small_step = time.monotonic() - self._step_began < _READING_INTERVAL_SECONDS and self._lowest_use is None
        if is_small_step or usual_use is None:
            return None
        event_bytes = self._event_bytes_in(_MemoryUse.now().above(usual_use))
        forward_bytes = event_bytes - self._event_bytes_after_backward
        # With activation checkpoints, backward runs far more operators than forward has. The warm-up shows that.
        backward_bytes = max(forward_bytes * _BACKWARD_TO_FORWARD_EVENTS, self._warm_up.event_bytes_per_backward)
        self._event_bytes_after_backward = event_bytes + backward_bytes
        return self._excess(usual_use, self._event_bytes_after_backward)

    def close(self) -> None:
        """End the budget's thread."""
        self._closed.set()

    def _watch(self) -> None:
        """Read the memory while steps run, until the budget is closed. This is the budget's thread."""
        interval = _READING_INTERVAL_SECONDS
        previous_event_bytes = 0.0
        while not self._closed.wait(interval):
            reading_began = time.thread_time()
            use = _MemoryUse.now()
            interval = self._seconds_to_next_reading(time.thread_time() - reading_began, previous_event_bytes)
            seconds_into_step = time.monotonic() - self._step_began
            if self._recording_began is None:
                self._warm_up.note_reading(seconds_into_step, use)
                continue

            if time.monotonic() > self._allowed_bytes_expiry:
                self._update_allowed_bytes(use.above(self._baseline).resident)
            if self._lowest_use:
                lowest_allocated = min(self._lowest_use.allocated, use.allocated)
                self._lowest_use = _MemoryUse(self._lowest_use.resident, lowest_allocated)
            # In the middle of a step the job's own tensors are alive, as they were at that point of the warm-up.
            usual_use = self._lowest_use or _highest([self._baseline, *self._warm_up.uses_around(seconds_into_step)])
            event_bytes = self._event_bytes_in(use.above(usual_use))

            # Allow for the events to grow until the next reading as they have since the last.
            growth_bytes = max(event_bytes - previous_event_bytes, 0)
            expected_bytes = min(event_bytes + growth_bytes, _MAX_EXPECTED_EVENT_GROWTH * previous_event_bytes)
            previous_event_bytes = event_bytes
            if reason := self._excess(usual_use, expected_bytes):
                self._ask_to_end_until_closed(reason)

    def _ask_to_end_until_closed(self, reason: str) -> None:
        """Keep asking, since the recording thread may be where it cannot be interrupted, and still adds events."""
        self._on_excess(reason)
        while not self._closed.wait(_ASK_AGAIN_SECONDS):
            self._on_excess(reason)

    def _seconds_to_next_reading(self, reading_seconds: float, event_bytes: float) -> float:
        """Space slow readings out, but not so far that the fastest job could use up its budget in between."""
        room_bytes = self._allowed_bytes / (1 + self._stop_bytes_per_event_byte) - event_bytes
        safe_seconds = room_bytes / _MAX_EVENT_BYTES_PER_CPU_SECOND * _SHARE_OF_ROOM_PER_READING
        wanted_seconds = min(safe_seconds, reading_seconds * _MAX_INTERVAL_TO_READING_TIME)
        return max(wanted_seconds, reading_seconds * _MIN_INTERVAL_TO_READING_TIME, _READING_INTERVAL_SECONDS)

    def _event_bytes_in(self, gained: "_MemoryUse") -> float:
        """Return how much of the memory that the process has gained can be events."""
        cpu_seconds = time.process_time() - self._recording_began.cpu_seconds if self._recording_began else 0
        return min(gained.allocated, cpu_seconds * _MAX_EVENT_BYTES_PER_CPU_SECOND)

    def _update_allowed_bytes(self, gained_bytes: float) -> None:
        """Set how much memory the window may take. What it has gained so far is no longer spare, and is added back."""
        self._allowed_bytes_expiry = time.monotonic() + _SPARE_MEMORY_INTERVAL_SECONDS
        spare_bytes = _SHARE_OF_SPARE_MEMORY * max(host.spare_bytes(self._ranks_on_host), 0)
        self._allowed_bytes = self._configured_bytes or min(gained_bytes + spare_bytes, self._max_default_bytes)

    def _excess(self, usual_use: "_MemoryUse", event_bytes: float, growth: float = 1) -> str | None:
        """Return which limit the window would exceed by the next check, as a reason to end it, or None.

        `usual_use` is what the job would hold if it were not recorded. `event_bytes` is the size of the events by the
        next check, and `growth` is how many times as long the window will be by then.
        """
        return (
            self._excess_length()
            or self._excess_memory(usual_use, event_bytes, growth)
            or self._excess_pause(event_bytes)
        )

    def _excess_length(self) -> str | None:
        if self._recording_began and time.monotonic() - self._recording_began.seconds > self._max_seconds:
            return describe_excess_length(self._max_seconds)
        return None

    def _excess_memory(self, usual_use: "_MemoryUse", event_bytes: float, growth: float) -> str | None:
        stop_bytes = event_bytes * self._stop_bytes_per_event_byte

        def read_needed_bytes() -> float:
            gained_bytes = host.resident_bytes() - usual_use.resident
            return max(gained_bytes * growth, event_bytes) + stop_bytes

        # If the events alone would fit, the rest may be freed memory that the allocator has kept.
        if read_needed_bytes() > self._allowed_bytes >= event_bytes + stop_bytes:
            host.return_freed_memory()
        needed_bytes = read_needed_bytes()

        allowed_bytes = self._allowed_bytes
        # A new thread takes address space that is not resident, so that is read anew each time.
        spare_address_space = host.spare_address_space()
        if spare_address_space is not None:
            future_event_bytes = event_bytes * (1 - 1 / growth)
            room_for_stop = _SHARE_OF_SPARE_MEMORY * spare_address_space - future_event_bytes
            allowed_bytes = min(allowed_bytes, needed_bytes - stop_bytes + room_for_stop)

        if needed_bytes <= allowed_bytes:
            return None
        return (
            f"going on would need about {needed_bytes / _MB:,.0f} MB of memory, "
            f"and its budget is {allowed_bytes / _MB:,.0f} MB. "
            "Capture fewer steps or a lower level, or raise max_window_mb"
        )

    def _excess_pause(self, event_bytes: float) -> str | None:
        pause_seconds = event_bytes / _MB * self._pause_seconds_per_mb
        if pause_seconds <= self._max_pause_seconds:
            return None
        return (
            f"going on would pause the job for about {pause_seconds:.2g} s, "
            f"and its budget is {self._max_pause_seconds:.2g} s. "
            "Capture fewer steps or a lower level, or raise max_pause_seconds and the process groups' timeouts"
        )


class _Moment(NamedTuple):
    """One moment on the monotonic clock and on the process's CPU clock."""

    seconds: float
    cpu_seconds: float


class _MemoryUse(NamedTuple):
    """The process's memory, in bytes."""

    resident: float
    allocated: float
    """The small allocations, among which the events are. Where the allocator does not say, the resident size."""

    @classmethod
    def now(cls) -> "_MemoryUse":
        resident = host.resident_bytes()
        allocated = host.small_allocations_bytes()
        return cls(resident, resident if allocated is None else allocated)

    def above(self, other: "_MemoryUse") -> "_MemoryUse":
        """Return by how much each figure exceeds the other's, or 0 where it does not."""
        return _MemoryUse(max(self.resident - other.resident, 0), max(self.allocated - other.allocated, 0))


def _highest(uses: list[_MemoryUse]) -> _MemoryUse:
    """Return the highest of each figure."""
    return _MemoryUse(max(use.resident for use in uses), max(use.allocated for use in uses))


class _WarmUp:
    """What a window's warm-up shows of the job's own memory, and of the events that a recorded step will make.

    It is made on the thread that steps, as the warm-up begins. Its predictions are 0 for a step without gradients.
    """

    def __init__(self, steps: int) -> None:
        self.use_at_backward: _MemoryUse | None = None
        """The most that the job held as a backward pass began."""
        self.event_bytes_per_step = 0.0
        self.largest_call = ""
        """The user's line of the native call in which the job gained most."""
        self._steps = max(steps, 1)
        self._thread = threading.get_ident()
        self._nodes_at_start = autograd_nodes_made()
        self._readings: list[tuple[float, _MemoryUse]] = []
        self._backward_passes = 0
        self._allocated_before_call = float("inf")
        self._gained_in_largest_call = 0.0

    @property
    def event_bytes_per_backward(self) -> float:
        backward_share = _BACKWARD_TO_FORWARD_EVENTS / (1 + _BACKWARD_TO_FORWARD_EVENTS)
        passes_per_step = max(self._backward_passes / self._steps, 1)
        return self.event_bytes_per_step * backward_share / passes_per_step

    @property
    def event_bytes_of_largest_call(self) -> float:
        forward_bytes = self.event_bytes_per_step / (1 + _BACKWARD_TO_FORWARD_EVENTS)
        return min(forward_bytes, self._gained_in_largest_call * _EVENT_BYTES_PER_GRAPH_BYTE)

    def note_reading(self, seconds: float, use: _MemoryUse) -> None:
        """Keep a reading that the budget's thread has taken `seconds` after the warm-up began."""
        if len(self._readings) < _MAX_WARM_UP_READINGS:
            self._readings.append((seconds, use))

        # The largest native call is looked for in the first forward pass only.
        if self.use_at_backward is not None:
            return
        if not is_still_in_torch_call(self._thread):
            self._allocated_before_call = use.allocated
        gained_bytes = use.allocated - self._allocated_before_call
        if gained_bytes > self._gained_in_largest_call:
            stack = stack_of_thread(self._thread)
            if stack:
                self._gained_in_largest_call = gained_bytes
                self.largest_call = name_line(innermost_user_frame(stack))

    def note_backward(self) -> None:
        """Count a backward pass that is about to begin, and note the memory at that point."""
        self._backward_passes += 1
        use = _MemoryUse.now()
        if self.use_at_backward is not None:
            use = _highest([use, self.use_at_backward])
        self.use_at_backward = use

    def end(self) -> None:
        """Predict a step's events from the number of nodes that autograd has made during the warm-up."""
        # Autograd counts its nodes for each thread, so another thread's count says nothing.
        if threading.get_ident() == self._thread:
            nodes_per_step = (autograd_nodes_made() - self._nodes_at_start) / self._steps
            self.event_bytes_per_step = nodes_per_step * _EVENT_BYTES_PER_NODE

    def uses_around(self, seconds_into_step: float) -> list[_MemoryUse]:
        """Return what the job held in its warm-up, around where it is likely to be this far into a recorded step."""
        earliest = seconds_into_step / _MAX_SLOWDOWN - _MARGIN_SECONDS
        latest = seconds_into_step / _MIN_SLOWDOWN + _MARGIN_SECONDS
        nearby_uses = [use for seconds, use in self._readings if earliest <= seconds <= latest]
        return nearby_uses or [use for _, use in self._readings]
