"""Limits on one window: its memory, its length, and the pause at its end.

Torch does not say how many events it holds, so the process is measured, in two ways. Its small allocations show the
events, from which follow the memory and the time that stopping will take. Its resident size shows all that it has
gained, which can be far more: events lie between freed tensors, whose space the allocator then cannot use again.
"""

import operator
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from profiler import host_memory as memory
from profiler.capture.process.frames import current_frames, is_still_in_torch_call, stack_of
from profiler.capture.process.threads import start_thread
from profiler.capture.torch_compat.backward import autograd_nodes_made
from profiler.capture.torch_compat.process_groups import shortest_group_timeout
from profiler.config.schema import ProfilerConfig, StaticParam
from profiler.user_code import name_line, own_line

MB = 1e6
# What a capture may add if nobody has asked for its steps.
DEFAULT_CAPTURE_BYTES = 500 * MB
DEFAULT_CAPTURE_PAUSE_SECONDS = 5.0

# The smallest operators make 15 MB of events in this time.
_LOOK_SECONDS = 0.025
_ASK_AGAIN_SECONDS = 0.005
# Asking the allocator takes longer as its heap grows. Looks are between this many times their length apart.
_TIMES_A_LOOK = (2, 20)
# Reading the host's spare memory opens many files, and each read takes the GIL from the job.
_SPARE_MEMORY_SECONDS = 1.0
_DEFAULT_WINDOW_SECONDS = 600.0
_MAX_DEFAULT_PAUSE_SECONDS = 300.0
_SHARE_OF_TIMEOUT = 1 / 3
_SHARE_OF_SPARE_MEMORY = 0.8
# Measured on a job of tiny operators, and rounded up. The second figure of each pair is for a window with stacks.
_STOP_BYTES_PER_BYTE = (6, 10)
_PAUSE_SECONDS_PER_MB = (0.07, 0.15)
# Growth beyond this rate cannot be events, so it adds nothing to the stop.
_MAX_EVENT_BYTES_PER_CPU_SECOND = 600 * MB
# What a training step records for each node of autograd's graph.
_EVENT_BYTES_PER_NODE = 5000
_EVENT_BYTES_PER_GRAPH_BYTE = 3
# A backward pass makes about this many times the events of its forward pass.
_BACKWARD_EVENTS = 1.5
# Recording makes a step take at most about this many times as long.
_MAX_SLOWDOWN = 4
_MAX_WARM_UP_LOOKS = 4000
_allocated = operator.attrgetter("allocated")


class _Level(NamedTuple):
    resident: float
    allocated: float

    @classmethod
    def now(cls) -> "_Level":
        resident = memory.resident_bytes()
        allocated = memory.small_allocations_bytes()
        return cls(resident, resident if allocated is None else allocated)

    def above(self, other: "_Level") -> "_Level":
        return _Level(max(self.resident - other.resident, 0), max(self.allocated - other.allocated, 0))


class WindowBudget:
    """Begins with the warm-up. While a step runs, a thread looks, and calls `on_excess` with the reason to end."""

    def __init__(
        self,
        config: ProfilerConfig,
        options: StaticParam,
        is_default_capture: bool,
        world_size: int,
        on_excess: Callable[[str], None],
    ) -> None:
        self._pause_seconds = pause_budget(config)
        if is_default_capture and not config.max_pause_seconds:
            self._pause_seconds = min(self._pause_seconds, DEFAULT_CAPTURE_PAUSE_SECONDS)
        self._seconds = config.max_window_seconds or max(_DEFAULT_WINDOW_SECONDS, shortest_group_timeout() or 0)
        self._given_bytes = config.max_window_mb and config.max_window_mb * MB
        self._max_bytes = DEFAULT_CAPTURE_BYTES if is_default_capture else float("inf")
        self._stacks = options.stacks
        self._ranks_on_host = memory.ranks_on_host(world_size)
        self._on_excess = on_excess
        self._baseline = _Level.now()
        self._read_spare_memory(gained=0)
        # In the middle of a step the job's own tensors are alive, as they were at that point of the warm-up.
        self._warm_up: list[tuple[float, _Level]] = []
        self._warm_up_at_backward: _Level | None = None
        self._step_began = self._checked_at = time.monotonic()
        self._lowest: _Level | None = None
        """For a step that is known not to fit. Its own graph could hide the events, so all growth counts."""
        self._nodes_at_first = autograd_nodes_made()
        self._thread = threading.get_ident()
        self._allocated_at_call = self._baseline.allocated
        self._most_gained_in_one_call = 0.0
        self._largest_call = ""
        self._backward_passes = 0
        self._events_of_a_backward_pass = 0.0
        self._events_after_backward = 0.0
        self._began: tuple[float, float] | None = None
        self._steps = 0
        self._closed = threading.Event()
        start_thread("budget", self._watch)

    def why_nothing_fits(self) -> str | None:
        """After the warm-up. No window can end inside a native call, such as a GRU's loop over a long sequence."""
        of_forward = self._events_of_warm_up() / (1 + _BACKWARD_EVENTS)
        events = min(of_forward, self._most_gained_in_one_call * _EVENT_BYTES_PER_GRAPH_BYTE)
        needed = events * (1 + _STOP_BYTES_PER_BYTE[self._stacks])
        if needed <= self._allowed:
            return None
        return (
            f"one call, at {self._largest_call}, runs so many operators that recording it would need about "
            f"{needed / MB:,.0f} MB of memory, and the budget is {self._allowed / MB:,.0f} MB. "
            "Raise max_window_mb and max_pause_seconds"
        )

    def begin_recording(self) -> None:
        self._baseline = _Level.now()
        self._step_began = time.monotonic()
        self._began = (self._step_began, time.process_time())
        in_backward = self._events_of_warm_up() * _BACKWARD_EVENTS / (1 + _BACKWARD_EVENTS)
        self._events_of_a_backward_pass = in_backward / max(self._backward_passes, 1)
        if self._events_of_warm_up() * _STOP_BYTES_PER_BYTE[self._stacks] > self._allowed:
            self._lowest = self._baseline

    def excess_after_step(self) -> str | None:
        """Why the window cannot afford another step like those so far, if it cannot."""
        self._steps += 1
        self._step_began = time.monotonic()
        if self._step_began - self._checked_at < _LOOK_SECONDS:
            return None
        self._checked_at = self._step_began
        scale = (self._steps + 1) / self._steps
        events = self._events(_Level.now().above(self._baseline))
        self._events_after_backward = events
        return self._excess(self._baseline, events * scale, scale)

    def excess_before_backward(self) -> str | None:
        """Nothing can end a window inside a backward pass, so there must be room for all of it."""
        if self._began is None:
            self._backward_passes += 1
            if self._warm_up_at_backward is None or time.monotonic() - self._step_began > _LOOK_SECONDS:
                level = _Level.now()
                self._warm_up_at_backward = max(level, self._warm_up_at_backward or level, key=_allocated)
            return None
        is_small = time.monotonic() - self._step_began < _LOOK_SECONDS and self._lowest is None
        if is_small or self._warm_up_at_backward is None:
            return None
        level = _Level.now()
        events = self._events(level.above(self._warm_up_at_backward))
        # With activation checkpoints, it runs far more operators than the forward pass has.
        of_backward = max((events - self._events_after_backward) * _BACKWARD_EVENTS, self._events_of_a_backward_pass)
        self._events_after_backward = events + of_backward
        return self._excess(self._warm_up_at_backward, events + of_backward)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        interval = _LOOK_SECONDS
        events_before = 0.0
        while not self._closed.wait(interval):
            began = time.thread_time()
            level = _Level.now()
            interval = self._until_next_look(time.thread_time() - began, events_before)
            in_step = time.monotonic() - self._step_began
            if self._began is None:
                self._note_warm_up(in_step, level)
                continue
            if time.monotonic() > self._read_spare_at:
                self._read_spare_memory(level.above(self._baseline).resident)
            if self._lowest:
                self._lowest = _Level(self._lowest.resident, min(self._lowest.allocated, level.allocated))
            usual = self._lowest or self._usual_level(in_step)
            events = self._events(level.above(usual))
            # Events pile up from look to look, while a large temporary comes at once. Allow for one more look.
            by_next_look = min(2 * events - min(events_before, events), 3 * events_before)
            events_before = events
            if reason := self._excess(usual, by_next_look):
                self._on_excess(reason)
                # The thread may be where it cannot be interrupted, and adds events until it is caught elsewhere.
                while not self._closed.wait(_ASK_AGAIN_SECONDS):
                    self._on_excess(reason)

    def _note_warm_up(self, in_step: float, level: _Level) -> None:
        if len(self._warm_up) < _MAX_WARM_UP_LOOKS:
            self._warm_up.append((in_step, level))
        if self._warm_up_at_backward is None:
            if not is_still_in_torch_call(self._thread):
                self._allocated_at_call = level.allocated
            gained = level.allocated - self._allocated_at_call
            if gained > self._most_gained_in_one_call and (stack := stack_of(current_frames().get(self._thread))):
                self._most_gained_in_one_call = gained
                self._largest_call = name_line(*own_line(stack))

    def _events_of_warm_up(self) -> float:
        """On the thread that steps. It is 0 for a step without gradients."""
        return (autograd_nodes_made() - self._nodes_at_first) * _EVENT_BYTES_PER_NODE

    def _until_next_look(self, look_seconds: float, events: float) -> float:
        """Slow looks are spaced out, but not so far that the fastest job could use up its budget in between."""
        room = self._allowed / (1 + _STOP_BYTES_PER_BYTE[self._stacks]) - events
        safe_seconds = room / _MAX_EVENT_BYTES_PER_CPU_SECOND / 2
        least, most = (look_seconds * times for times in _TIMES_A_LOOK)
        return max(min(safe_seconds, most), least, _LOOK_SECONDS)

    def _usual_level(self, in_step: float) -> _Level:
        """The most that the job held in its warm-up, around where it is likely to be this far into a recorded step."""
        margin = 2 * _LOOK_SECONDS
        earliest = in_step / _MAX_SLOWDOWN - margin
        latest = in_step * 1.25 + margin
        levels = [level for at, level in self._warm_up if earliest <= at <= latest]
        levels = [self._baseline, *(levels or (level for _, level in self._warm_up))]
        return _Level(max(level.resident for level in levels), max(level.allocated for level in levels))

    def _events(self, gained: _Level) -> float:
        cpu_seconds = time.process_time() - self._began[1] if self._began else 0
        return min(gained.allocated, cpu_seconds * _MAX_EVENT_BYTES_PER_CPU_SECOND)

    def _read_spare_memory(self, gained: float) -> None:
        self._read_spare_at = time.monotonic() + _SPARE_MEMORY_SECONDS
        spare = _SHARE_OF_SPARE_MEMORY * max(memory.spare_bytes(self._ranks_on_host), 0)
        self._allowed = self._given_bytes or min(gained + spare, self._max_bytes)

    def _excess(self, usual: _Level, events: float, scale: float = 1) -> str | None:
        """`events` is their size by the next check, and `scale` how many times as long the window will be by then."""
        if self._began and time.monotonic() - self._began[0] > self._seconds:
            return f"it reached its budget of {self._seconds:g} s. Raise max_window_seconds, or capture fewer steps"
        for_the_stop = events * _STOP_BYTES_PER_BYTE[self._stacks]

        def needed_bytes() -> float:
            return max((memory.resident_bytes() - usual.resident) * scale, events) + for_the_stop

        if needed_bytes() > self._allowed >= events + for_the_stop:
            memory.return_freed_memory()
        needed = needed_bytes()
        allowed = self._allowed
        # A new thread takes address space that is not resident, so that is read anew each time.
        if (room := memory.spare_address_space()) is not None:
            allowed = min(allowed, needed - for_the_stop + _SHARE_OF_SPARE_MEMORY * room - events * (1 - 1 / scale))
        if needed > allowed:
            return (
                f"going on would need about {needed / MB:,.0f} MB of memory, and its budget is {allowed / MB:,.0f} MB. "
                "Capture fewer steps or a lower level, or raise max_window_mb"
            )
        pause = events / MB * _PAUSE_SECONDS_PER_MB[self._stacks]
        if pause > self._pause_seconds:
            return (
                f"going on would pause the job for about {pause:.2g} s, and its budget is {self._pause_seconds:.2g} s. "
                "Capture fewer steps or a lower level, or raise max_pause_seconds and the process groups' timeouts"
            )
        return None


def pause_budget(config: ProfilerConfig) -> float:
    if config.max_pause_seconds:
        return config.max_pause_seconds
    timeout = shortest_group_timeout()
    return min(timeout * _SHARE_OF_TIMEOUT if timeout else float("inf"), _MAX_DEFAULT_PAUSE_SECONDS)
