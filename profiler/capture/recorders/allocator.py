"""`memory_profile`: allocator snapshots for PyTorch's memory viewer. Not run on hardware."""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from profiler.capture.clock import NEVER
from profiler.capture.process.threads import within
from profiler.capture.torch_compat import allocator_history as history
from profiler.config.schema import MemoryProfile
from profiler.errors import describe
from profiler.logs import log
from profiler.store.files import write_atomic
from profiler.store.layout import RANK_NAME
from profiler.store.runs import new_run_name

_WRITE_SECONDS = 10.0


class AllocatorSnapshots:
    """In `memory_profile`, step 0 is set-up, so the profiler's step n is its step n + 1."""

    def __init__(self, options: MemoryProfile, device: Any, rank: int, fault: Callable[[str], None]) -> None:
        self._options = options
        self._device = device
        self._fault = fault
        self._stem = Path(options.save_path).absolute() / f"snapshot_{new_run_name()}_{RANK_NAME.format(rank=rank)}"
        self._is_recording = self._is_done = self._saw_out_of_memory = False

    @property
    def wake(self) -> int:
        if self._options.mem_info:
            return 0
        if self._is_done:
            return NEVER
        return (self._options.end_step if self._is_recording else self._options.start_step) - 1

    def set_up(self) -> None:
        """Call before the model is built, to have its allocations in the snapshot."""
        self._move_to(0)

    def advance(self, step: int) -> None:
        if self._options.mem_info:
            allocated, reserved = self._device.max_memory_allocated(), self._device.max_memory_reserved()
            log.info(
                "Peak device memory up to step %d: %.0f MB allocated, %.0f MB reserved.",
                step,
                allocated / 1e6,
                reserved / 1e6,
            )
        self._move_to(step + 1)

    def close(self) -> None:
        try:
            if self._is_recording:
                self._write("")
        finally:
            self.discard()

    def discard(self) -> None:
        was_recording, self._is_recording, self._is_done = self._is_recording, False, True
        if was_recording:
            history.stop_history(self._device)

    def _move_to(self, step: int) -> None:
        if step >= self._options.end_step:
            self.close()
        elif step >= self._options.start_step and not self._is_recording and not self._is_done:
            self._is_done = True  # If the next call fails, it must not be tried again at every step.
            history.start_history(self._device, self._options.stacks, self._options.max_entries)
            self._is_recording, self._is_done = True, False
            history.on_out_of_memory(self._device, self._on_out_of_memory)

    def _on_out_of_memory(self, *_: object) -> None:
        # Only the first: a job that probes for its batch size runs out of memory many times.
        if not self._saw_out_of_memory:
            self._saw_out_of_memory = True
            try:
                self._write("_oom")
            except Exception as error:
                self._fault(f"The out-of-memory snapshot could not be written: {describe(error)}")

    def _write(self, suffix: str) -> None:
        path = Path(f"{self._stem}{suffix}.pickle")
        data = pickle.dumps(history.take_snapshot(self._device))
        # A stalled mount may hold up the write, but not the job.
        within(_WRITE_SECONDS, lambda: write_atomic(path, data))
        log.info("Memory snapshot: %s . Open it at https://pytorch.org/memory_viz", path)
