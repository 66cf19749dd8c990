"""Tell the watcher when the GPU reaches each step and phase, and what else it needs to know of that GPU.

On a GPU, a step or a phase begins and ends when the device gets there, since a host that runs ahead says little. So an
event is recorded at each, and read at a later step, once it has happened.

Only the job's own threads touch the device. A query of an event from another thread would ruin a graph capture. The
allocator's statistics take its mutex with the GIL held, so from another thread they could stop all of Python behind a
`cudaMalloc` that waits for a dead peer.
"""

import contextlib
import ctypes
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, NamedTuple

from profiler.capture import devices
from profiler.capture.guard import is_meant_for_the_job
from profiler.capture.private.torch_state import (
    call_outside_graph,
    dynamo_callback,
    in_backward,
    never_compile,
    plain_tensors,
)
from profiler.common.logs import log
from profiler.records.journal import LOADER, MODEL_INPUT, STEP_BEGINS, THREAD, TIMER, WriteEntry
from profiler.records.journal_notes import DeviceIdentity, DeviceMemory, Note, OptimizerSize

# How often the device's memory is noted.
_MEMORY_INTERVAL_NS = 2_000_000_000
# Optimizers beyond this many are not counted.
_MAX_OPTIMIZERS = 64
# While this many events are unread, no more are recorded.
_MAX_UNREAD_EVENTS = 4096
# Events are read at each step, and between steps once they have been left for this long.
_MAX_UNREAD_NS = 500_000_000
# An anchor is replaced at this age, since the time between two events is a short float, and the two clocks drift.
_MAX_ANCHOR_AGE_NS = 1_000_000_000
# The part by which the device's clock may run faster than the host's.
_MAX_DRIFT = 1e-4

_OnReached = Callable[[int, int], None]
"""It is given the device's time and the host's. Without events, it is given the host's time and 0."""


class DeviceFacts:
    """Writes the device's memory, its identity and the size of its optimizers into the journal."""

    def __init__(self, device: Any, add_note: Callable[[Note], None]) -> None:
        """`device` is a module such as `torch.cuda`."""
        self.index: int | None = None
        """The device's index, once the job holds tensors on one."""
        self._device = device
        self._add_note = add_note
        self.repeat()

    def repeat(self) -> None:
        """Forget what has been noted, so that all of it is noted again."""
        self._due_ns = 0
        self._is_identified = False
        self._optimizer_sizes: dict[int, int] = {}

    def note_if_due(self, now_ns: int) -> None:
        if now_ns < self._due_ns:
            return
        self._due_ns = now_ns + _MEMORY_INTERVAL_NS
        if self.index is None:
            self.index = devices.device_in_use(self._device)
        if self.index is None:
            return
        self._add_note(self.memory())
        if not self._is_identified:
            self._is_identified = True
            with contextlib.suppress(AttributeError, RuntimeError):
                self._add_note(DeviceIdentity(f"GPU-{self._device.get_device_properties(self.index).uuid}"))

    def memory(self) -> DeviceMemory:
        """Return the allocator's figures. They are None if the job uses no device, or if they cannot be had."""
        # An allocator that the job has plugged in keeps no statistics, and raises.
        with contextlib.suppress(RuntimeError, AttributeError):
            index = self.index
            if index is None:
                index = devices.device_in_use(self._device)
            if index is not None:
                return DeviceMemory(*devices.memory_figures(self._device, index))
        return DeviceMemory(None, None)

    def note_optimizer(self, optimizer: Any) -> None:
        """Note how many values the optimizers update. Two ranks' can only be compared if they update as many."""
        sizes = self._optimizer_sizes
        if self.index is None or id(optimizer) in sizes or len(sizes) >= _MAX_OPTIMIZERS:
            return
        sizes[id(optimizer)] = 0
        with contextlib.suppress(Exception):  # A tensor of the user's own class can refuse any question.
            sizes[id(optimizer)] = _count_updated_values(optimizer)
        self._add_note(OptimizerSize(sum(sizes.values())))


class _Anchor(NamedTuple):
    """An event on a stream with no work, which ties the device's clock to the host's.

    It happens as it is recorded, unless its stream shares a queue with a busy one.
    """

    event: Any
    time_ns: int


class DeviceTimes:
    """Delays the journal's entries until the device has reached them, and gives them the device's time."""

    def __init__(self, device: Any, facts: DeviceFacts, write: WriteEntry, slots: memoryview) -> None:
        """`write` and `slots` are the journal's."""
        self.is_following = False
        """The monitor sets this once it has put `write` in place of the journal's."""
        self._device = device
        self._facts = facts
        self._write_to_journal = write
        self._slots = slots
        self._events_work = True
        self._last_read_ns = 0
        self._idle_stream: Any = None
        self._anchor: _Anchor | None = None
        self._last_read_anchor: _Anchor | None = None
        self._unread: deque[tuple[Any, _Anchor, int, _OnReached]] = deque()
        """For each event that has not been read: the event, its anchor, the host's time, and what to call."""
        self._lock = threading.RLock()

    @never_compile
    def write(self, *entry: int) -> None:
        """Stand in for the journal's own `write` while a device is followed."""
        if dynamo_callback() is None:
            self._write_when_reached(*entry)
        else:
            call_outside_graph(self._write_when_reached, *entry)

    def close(self) -> None:
        """Destroy the events now. Left to the garbage collector, they could be destroyed in a later fork."""
        with self._lock:
            if self._events_work and self._unread:
                self._call_when_reached(monotonic_ns(), lambda *_: None, should_read=True)
            self._events_work = False
            self._unread.clear()
            self._anchor = None
            self._last_read_anchor = None
            self._idle_stream = None

    def leave_in_child(self) -> None:
        """Keep the events for good, even as the child exits, since destroying a CUDA event aborts a forked child."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _write_when_reached(self, kind: int, name: int, step: int, thread: int, now_ns: int, value: int) -> None:
        if kind in (TIMER, MODEL_INPUT):
            self._write_to_journal(kind, name, step, thread, now_ns, value)
            return
        is_step = kind == STEP_BEGINS
        if not is_step:
            if in_backward():
                return
            if name == LOADER and thread != self._slots[THREAD]:
                return

        def write_entry(device_ns: int, host_ns: int) -> None:
            self._write_to_journal(kind, name, step, thread, device_ns, host_ns)

        # A long evaluation has no step, and its passes are the sign of its progress.
        should_read = is_step or now_ns - self._last_read_ns > _MAX_UNREAD_NS
        if should_read:
            self._last_read_ns = now_ns
        self._call_when_reached(now_ns, write_entry, should_read)

    def _call_when_reached(self, now_ns: int, on_reached: _OnReached, should_read: bool) -> None:
        """Record an event on the job's stream. With `should_read`, also read the earlier ones that have happened."""
        with self._lock:
            try:
                if should_read:
                    self._facts.note_if_due(now_ns)
                if not self._events_work or self._facts.index is None:
                    on_reached(now_ns, 0)
                elif not self._device.is_current_stream_capturing():
                    if len(self._unread) < _MAX_UNREAD_EVENTS:
                        anchor = self._fresh_anchor(now_ns)
                        event = self._record_event(self._device.current_stream(self._facts.index))
                        self._unread.append((event, anchor, now_ns, on_reached))
                    if should_read:
                        self._read_events()
            except Exception as error:
                if is_meant_for_the_job(error):
                    raise
                log.debug("The device's events failed. The monitor goes on with the host's times.", exc_info=True)
                self._events_work = False
                self._unread.clear()

    def _fresh_anchor(self, now_ns: int) -> _Anchor:
        if self._anchor is None or now_ns - self._anchor.time_ns > _MAX_ANCHOR_AGE_NS:
            self._idle_stream = self._idle_stream or self._device.Stream(self._facts.index)
            self._anchor = _Anchor(self._record_event(self._idle_stream), monotonic_ns())
        return self._anchor

    def _record_event(self, stream: Any) -> Any:
        event = self._device.Event(enable_timing=True)
        event.record(stream)
        return event

    def _read_events(self) -> None:
        """Pass on the times of the events that have happened, oldest first. This never waits."""
        while self._unread and self._has_oldest_event_happened():
            event, anchor, host_ns, on_reached = self._unread.popleft()
            anchor = self._corrected(anchor)
            since_anchor_ns = int(anchor.event.elapsed_time(event) * 1e6)
            # No event happens before the host has recorded it. One that seems to shows that its anchor had to wait.
            device_ns = max(anchor.time_ns + since_anchor_ns, host_ns)
            self._last_read_anchor = _Anchor(anchor.event, device_ns - since_anchor_ns)
            on_reached(device_ns, host_ns)

    def _has_oldest_event_happened(self) -> bool:
        event, anchor, _, _ = self._unread[0]
        return event.query() and anchor.event.query()

    def _corrected(self, anchor: _Anchor) -> _Anchor:
        """Return the anchor with the time at which it really happened.

        With CUDA_DEVICE_MAX_CONNECTIONS=1 an anchor waits for earlier kernels. The anchor before it shows how long.
        """
        previous = self._last_read_anchor or anchor
        if previous.event is anchor.event:
            return previous
        between_ns = previous.event.elapsed_time(anchor.event) * 1e6
        earliest_ns = previous.time_ns + int(between_ns * (1 - _MAX_DRIFT))
        return _Anchor(anchor.event, max(anchor.time_ns, earliest_ns))


def _count_updated_values(optimizer: Any) -> int:
    count = 0
    for group in optimizer.param_groups:
        for weight in group["params"]:
            count += sum(tensor.numel() for tensor in plain_tensors(weight))
    return count
