"""
Beside a device, a step or a phase begins and ends when the device gets there: a host that runs ahead says little.

The device's events are read at a later step, once they have happened. Only the job's own threads touch them, since a
query from another would ruin a graph capture.

What the watcher needs to know of the job's device. Only the job's own threads ask it.

The allocator's statistics take its mutex with the GIL held. From another thread, that could stop all of Python behind a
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
from profiler.records.journal import LOADER, STEP_BEGINS, THREAD, TIMER, WriteEntry
from profiler.records.journal_notes import DeviceIdentity, DeviceMemory, Note, OptimizerSize

_EVERY_NS = 2_000_000_000


class DeviceFacts:
    def __init__(self, device: Any, add_note: Callable[[Note], None]) -> None:
        self.index: int | None = None
        """Once the job holds tensors on a device."""
        self._device, self._add_note = device, add_note
        self.repeat()

    def repeat(self) -> None:
        self._due_at, self._is_identified, self._optimizers = 0, False, dict[int, int]()

    def note_if_due(self, now: int) -> None:
        if now < self._due_at:
            return
        self._due_at = now + _EVERY_NS
        if self.index is None:
            self.index = devices.device_in_use(self._device)
        if self.index is not None:
            self._add_note(self.memory())
            if not self._is_identified:
                self._is_identified = True
                with contextlib.suppress(AttributeError, RuntimeError):
                    self._add_note(DeviceIdentity(f"GPU-{self._device.get_device_properties(self.index).uuid}"))

    def memory(self) -> DeviceMemory:
        # An allocator that the job has plugged in keeps no statistics, and raises.
        with contextlib.suppress(RuntimeError, AttributeError):
            if (index := devices.device_in_use(self._device) if self.index is None else self.index) is not None:
                return DeviceMemory(*devices.memory_figures(self._device, index))
        return DeviceMemory(None, None)

    def note_optimizer(self, optimizer: Any) -> None:
        """Two ranks' optimizers can only be compared if they update as much."""
        if self.index is not None and id(optimizer) not in self._optimizers and len(self._optimizers) < 64:
            self._optimizers[id(optimizer)] = 0
            with contextlib.suppress(Exception):  # A tensor of the user's own class can refuse any question.
                weights = [one for group in optimizer.param_groups for one in group["params"]]
                self._optimizers[id(optimizer)] = sum(plain.numel() for one in weights for plain in plain_tensors(one))
            self._add_note(OptimizerSize(sum(self._optimizers.values())))


_MAX_UNREAD, _MAX_UNREAD_NS = 4096, 500_000_000
_ANCHOR_NS = 1_000_000_000
_MAX_DRIFT = 1e-4


class _Anchor(NamedTuple):
    """An event on a stream with no work. It happens as it is recorded, unless it shares a queue with a busy one."""

    event: Any
    at: int


class DeviceTimes:
    def __init__(self, device: Any, facts: DeviceFacts, write: WriteEntry, words: memoryview) -> None:
        self.is_following, self._is_working = False, True
        self._write, self._words = write, words
        self._device, self._facts, self._read_at = device, facts, 0
        self._idle_stream: Any = None
        self._anchor: _Anchor | None = None
        self._read_anchor: _Anchor | None = None
        self._unread: deque[tuple[Any, _Anchor, int, Callable[[int, int], None]]] = deque()
        self._lock = threading.RLock()

    @never_compile
    def write(self, *entry: int) -> None:
        """Stands in for the journal's own while a device is followed."""
        if dynamo_callback() is None:
            self._write_when_reached(*entry)
        else:
            call_outside_graph(self._write_when_reached, *entry)

    def close(self) -> None:
        """Destroy the events now. Left to the garbage collector, they could be destroyed in a later fork."""
        with self._lock:
            if self._is_working and self._unread:
                self._when_reached(monotonic_ns(), lambda *_: None, reads=True)
            self._is_working = False
            self._unread.clear()
            self._anchor = self._read_anchor = self._idle_stream = None

    def leave_in_child(self) -> None:
        """Destroying a CUDA event aborts a forked child. So the child keeps them for good, even as it exits."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

    def _write_when_reached(self, kind: int, name: int, step: int, thread: int, at: int, value: int) -> None:
        is_step = kind == STEP_BEGINS
        if kind == TIMER:
            self._write(kind, name, step, thread, at, value)
        elif is_step or (not in_backward() and (name != LOADER or thread == self._words[THREAD])):
            # A long evaluation has no step, and its passes are the sign of its progress.
            reads = is_step or at - self._read_at > _MAX_UNREAD_NS
            self._read_at = at if reads else self._read_at
            self._when_reached(at, lambda at, on_host: self._write(kind, name, step, thread, at, on_host), reads)

    def _when_reached(self, now: int, action: Callable[[int, int], None], reads: bool) -> None:
        """`action` is given the device's time and the host's."""
        with self._lock:
            try:
                if reads:
                    self._facts.note_if_due(now)
                if not self._is_working or self._facts.index is None:
                    action(now, 0)
                elif not self._device.is_current_stream_capturing():
                    if len(self._unread) < _MAX_UNREAD:
                        anchor = self._fresh_anchor(now)
                        self._unread.append(
                            (self._record(self._device.current_stream(self._facts.index)), anchor, now, action)
                        )
                    if reads:
                        self._read()
            except Exception as error:
                if is_meant_for_the_job(error):
                    raise
                log.debug("The device's events failed. The monitor goes on with the host's times.", exc_info=True)
                self._is_working = False
                self._unread.clear()

    def _fresh_anchor(self, now: int) -> _Anchor:
        """The time between two events is a short float, and the two clocks drift."""
        if self._anchor is None or now - self._anchor.at > _ANCHOR_NS:
            self._idle_stream = self._idle_stream or self._device.Stream(self._facts.index)
            self._anchor = _Anchor(self._record(self._idle_stream), monotonic_ns())
        return self._anchor

    def _record(self, stream: Any) -> Any:
        event = self._device.Event(enable_timing=True)
        event.record(stream)
        return event

    def _read(self) -> None:
        while self._unread and self._unread[0][0].query() and self._unread[0][1].event.query():
            event, anchor, on_host, action = self._unread.popleft()
            anchor = self._corrected(anchor)
            since_anchor = int(anchor.event.elapsed_time(event) * 1e6)
            at = max(anchor.at + since_anchor, on_host)
            # No event happens before the host has recorded it. One that seems to shows that its anchor had to wait.
            self._read_anchor = _Anchor(anchor.event, at - since_anchor)
            action(at, on_host)

    def _corrected(self, anchor: _Anchor) -> _Anchor:
        """With CUDA_DEVICE_MAX_CONNECTIONS=1 an anchor waits for earlier kernels. The one before it shows how long."""
        before = self._read_anchor or anchor
        if before.event is not anchor.event:
            between = before.event.elapsed_time(anchor.event) * 1e6
            before = _Anchor(anchor.event, max(anchor.at, before.at + int(between * (1 - _MAX_DRIFT))))
        return before
