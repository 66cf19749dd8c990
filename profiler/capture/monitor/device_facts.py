"""What the watcher needs to know of the job's device. Only the job's own threads ask it.

The allocator's statistics take its mutex with the GIL held. From another thread, that could stop all of Python behind a
`cudaMalloc` that waits for a dead peer.
"""

import contextlib
from collections.abc import Callable
from typing import Any

from profiler.capture import devices
from profiler.capture.torch_compat.storages import plain_tensors
from profiler.store.journal_notes import DeviceIdentity, DeviceMemory, Note, OptimizerSize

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
