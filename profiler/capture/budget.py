"""
Limits on one window: its memory, its length, and the pause at its end.

How much memory the job holds, and what a window's warm-up shows of how much of that is its own.

Torch does not say how many events it holds, so the process is measured, in two ways. Its small allocations show the
events, from which follow the memory and the time that stopping will take. Its resident size shows all that it has
gained, which can be far more: events lie between freed tensors, whose space the allocator then cannot use again.
"""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from profiler.capture.private.distributed import shortest_group_timeout
from profiler.capture.private.threads import is_still_in_torch_call, stack_of_thread, start_thread
from profiler.capture.private.torch_state import autograd_nodes_made
from profiler.common import host
from profiler.common import host as memory
from profiler.common.stacks import name_line, own_line
from profiler.config.schema import ProfilerConfig, StaticParam

# A backward pass makes about this many times the events of its forward pass.
BACKWARD_EVENTS = 1.5
# What a training step records for each node of autograd's graph, and a forward pass for each byte of that graph.
_EVENT_BYTES_PER_NODE = 5000
_EVENT_BYTES_PER_GRAPH_BYTE = 3
# A recorded step takes between these many times as long as the warm-up step.
_MIN_SLOWDOWN = 0.8
_MAX_SLOWDOWN = 4
_MARGIN_SECONDS = 0.05
_MAX_LOOKS = 4000


class Level(NamedTuple):
    resident: float
    allocated: float

    @classmethod
    def now(cls) -> "Level":
        resident = host.resident_bytes()
        allocated = host.small_allocations_bytes()
        return cls(resident, resident if allocated is None else allocated)

    def above(self, other: "Level") -> "Level":
        return Level(max(self.resident - other.resident, 0), max(self.allocated - other.allocated, 0))


def highest(levels: list[Level]) -> Level:
    return Level(max(level.resident for level in levels), max(level.allocated for level in levels))


class WarmUp:
    """Made on the thread that steps, as the warm-up begins. Its predictions are 0 for a step without gradients."""

    def __init__(self, steps: int) -> None:
        self.at_backward: Level | None = None
        """The most that the job held as a backward pass began."""
        self.events_of_a_step = 0.0
        self.largest_call = ""
        """The user's line of the native call in which the job gained most."""
        self._steps = max(steps, 1)
        self._thread = threading.get_ident()
        self._nodes_at_first = autograd_nodes_made()
        self._looks: list[tuple[float, Level]] = []
        self._backward_passes = 0
        self._allocated_before_call = float("inf")
        self._gained_in_largest_call = 0.0

    @property
    def events_of_a_backward_pass(self) -> float:
        share = BACKWARD_EVENTS / (1 + BACKWARD_EVENTS)
        return self.events_of_a_step * share / max(self._backward_passes / self._steps, 1)

    @property
    def events_of_largest_call(self) -> float:
        of_forward = self.events_of_a_step / (1 + BACKWARD_EVENTS)
        return min(of_forward, self._gained_in_largest_call * _EVENT_BYTES_PER_GRAPH_BYTE)

    def note_look(self, seconds: float, level: Level) -> None:
        """From another thread, that long after the warm-up began."""
        if len(self._looks) < _MAX_LOOKS:
            self._looks.append((seconds, level))
        if self.at_backward is not None:
            return
        if not is_still_in_torch_call(self._thread):
            self._allocated_before_call = level.allocated
        gained = level.allocated - self._allocated_before_call
        if gained > self._gained_in_largest_call and (stack := stack_of_thread(self._thread)):
            self._gained_in_largest_call = gained
            self.largest_call = name_line(own_line(stack))

    def note_backward(self) -> None:
        self._backward_passes += 1
        level = Level.now()
        self.at_backward = highest([level, self.at_backward or level])

    def end(self) -> None:
        """Autograd counts its nodes for each thread, so another thread's count says nothing."""
        if threading.get_ident() == self._thread:
            nodes = (autograd_nodes_made() - self._nodes_at_first) / self._steps
            self.events_of_a_step = nodes * _EVENT_BYTES_PER_NODE

    def levels_around(self, seconds: float) -> list[Level]:
        """What the job held in its warm-up, around where it is likely to be this far into a recorded step."""
        earliest = seconds / _MAX_SLOWDOWN - _MARGIN_SECONDS
        latest = seconds / _MIN_SLOWDOWN + _MARGIN_SECONDS
        near = [level for at, level in self._looks if earliest <= at <= latest]
        return near or [level for _, level in self._looks]


MB = 1e6
# What a capture may add if nobody has asked for its steps.
_DEFAULT_CAPTURE_BYTES = 500 * MB
_DEFAULT_CAPTURE_PAUSE_SECONDS = 5.0

# The smallest operators make 15 MB of events in this time.
_LOOK_SECONDS = 0.025
_ASK_AGAIN_SECONDS = 0.005
# Asking the allocator takes longer as its heap grows. Looks are between this many times their length apart.
_MIN_TIMES_A_LOOK = 2
_MAX_TIMES_A_LOOK = 20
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
            self._pause_seconds = min(self._pause_seconds, _DEFAULT_CAPTURE_PAUSE_SECONDS)
        self._seconds = config.max_window_seconds or max(_DEFAULT_WINDOW_SECONDS, shortest_group_timeout() or 0)
        self._given_bytes = config.max_window_mb and config.max_window_mb * MB
        self._max_bytes = _DEFAULT_CAPTURE_BYTES if is_default_capture else float("inf")
        self._stacks = options.stacks
        self._ranks_on_host = memory.ranks_on_host(world_size)
        self._on_excess = on_excess
        self._baseline = Level.now()
        self._read_spare_memory(gained=0)
        self._warm_up = WarmUp(options.warmup_steps)
        self._lowest: Level | None = None
        """For a step that is known not to fit. Its own graph could hide the events, so all growth counts."""
        self._step_began = self._checked_at = time.monotonic()
        self._events_after_backward = 0.0
        self._began: tuple[float, float] | None = None
        self._steps = 0
        self._closed = threading.Event()
        start_thread("budget", self._watch)

    def end_warm_up(self) -> str | None:
        """Returns why nothing fits, if so. No window can end inside a native call, such as a GRU's loop."""
        self._warm_up.end()
        needed = self._warm_up.events_of_largest_call * (1 + _STOP_BYTES_PER_BYTE[self._stacks])
        if needed <= self._allowed:
            return None
        return (
            f"one call, at {self._warm_up.largest_call}, runs so many operators that recording it would need about "
            f"{needed / MB:,.0f} MB of memory, and the budget is {self._allowed / MB:,.0f} MB. "
            "Raise max_window_mb and max_pause_seconds"
        )

    def begin_recording(self) -> None:
        self._baseline = Level.now()
        self._step_began = time.monotonic()
        self._began = (self._step_began, time.process_time())
        if self._warm_up.events_of_a_step * _STOP_BYTES_PER_BYTE[self._stacks] > self._allowed:
            self._lowest = self._baseline

    def excess_after_step(self) -> str | None:
        """Why the window cannot afford another step like those so far, if it cannot."""
        self._steps += 1
        self._step_began = time.monotonic()
        if self._step_began - self._checked_at < _LOOK_SECONDS:
            return None
        self._checked_at = self._step_began
        scale = (self._steps + 1) / self._steps
        events = self._events(Level.now().above(self._baseline))
        self._events_after_backward = events
        return self._excess(self._baseline, events * scale, scale)

    def excess_before_backward(self) -> str | None:
        """Nothing can end a window inside a backward pass, so there must be room for all of it."""
        if self._began is None:
            self._warm_up.note_backward()
            return None
        usual = self._warm_up.at_backward
        is_small = time.monotonic() - self._step_began < _LOOK_SECONDS and self._lowest is None
        if is_small or usual is None:
            return None
        events = self._events(Level.now().above(usual))
        of_backward = (events - self._events_after_backward) * BACKWARD_EVENTS
        # With activation checkpoints, it runs far more operators than the forward pass has.
        self._events_after_backward = events + max(of_backward, self._warm_up.events_of_a_backward_pass)
        return self._excess(usual, self._events_after_backward)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        interval = _LOOK_SECONDS
        events_before = 0.0
        while not self._closed.wait(interval):
            began = time.thread_time()
            level = Level.now()
            interval = self._until_next_look(time.thread_time() - began, events_before)
            in_step = time.monotonic() - self._step_began
            if self._began is None:
                self._warm_up.note_look(in_step, level)
                continue
            if time.monotonic() > self._read_spare_at:
                self._read_spare_memory(level.above(self._baseline).resident)
            if self._lowest:
                self._lowest = Level(self._lowest.resident, min(self._lowest.allocated, level.allocated))
            # In the middle of a step the job's own tensors are alive, as they were at that point of the warm-up.
            usual = self._lowest or highest([self._baseline, *self._warm_up.levels_around(in_step)])
            events = self._events(level.above(usual))
            # Events pile up from look to look, while a large temporary comes at once. Allow for one more look.
            by_next_look = min(2 * events - min(events_before, events), 3 * events_before)
            events_before = events
            if reason := self._excess(usual, by_next_look):
                self._on_excess(reason)
                # The thread may be where it cannot be interrupted, and adds events until it is caught elsewhere.
                while not self._closed.wait(_ASK_AGAIN_SECONDS):
                    self._on_excess(reason)

    def _until_next_look(self, look_seconds: float, events: float) -> float:
        """Slow looks are spaced out, but not so far that the fastest job could use up its budget in between."""
        room = self._allowed / (1 + _STOP_BYTES_PER_BYTE[self._stacks]) - events
        safe_seconds = room / _MAX_EVENT_BYTES_PER_CPU_SECOND / 2
        affordable = min(safe_seconds, look_seconds * _MAX_TIMES_A_LOOK)
        return max(affordable, look_seconds * _MIN_TIMES_A_LOOK, _LOOK_SECONDS)

    def _events(self, gained: Level) -> float:
        cpu_seconds = time.process_time() - self._began[1] if self._began else 0
        return min(gained.allocated, cpu_seconds * _MAX_EVENT_BYTES_PER_CPU_SECOND)

    def _read_spare_memory(self, gained: float) -> None:
        self._read_spare_at = time.monotonic() + _SPARE_MEMORY_SECONDS
        spare = _SHARE_OF_SPARE_MEMORY * max(memory.spare_bytes(self._ranks_on_host), 0)
        self._allowed = self._given_bytes or min(gained + spare, self._max_bytes)

    def _excess(self, usual: Level, events: float, scale: float = 1) -> str | None:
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
