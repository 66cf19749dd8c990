"""How much memory the job holds, and what a window's warm-up shows of how much of that is its own.

Torch does not say how many events it holds, so the process is measured, in two ways. Its small allocations show the
events, from which follow the memory and the time that stopping will take. Its resident size shows all that it has
gained, which can be far more: events lie between freed tensors, whose space the allocator then cannot use again.
"""

import threading
from typing import NamedTuple

from profiler import host_memory
from profiler.capture.process.frames import is_still_in_torch_call, stack_of_thread
from profiler.capture.torch_compat.backward import autograd_nodes_made
from profiler.user_code import name_line, own_line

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
        resident = host_memory.resident_bytes()
        allocated = host_memory.small_allocations_bytes()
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
            self.largest_call = name_line(*own_line(stack))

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
