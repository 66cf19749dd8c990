"""
Decide whether `memory_profile` runs on this rank, as early as that can be known.

`memory_profile`: allocator snapshots for PyTorch's memory viewer. Not run on hardware.
"""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from profiler.capture import devices
from profiler.capture.clock import NEVER
from profiler.capture.position import find_position
from profiler.capture.private import torch_state as history
from profiler.capture.private.threads import within
from profiler.common.errors import describe
from profiler.common.logs import log
from profiler.common.ranks import is_selected
from profiler.config.schema import MemoryProfile
from profiler.storage.file_systems import require_writable, write_atomic
from profiler.storage.layout import RANK_NAME, new_run_name

_WRITE_SECONDS = 10.0


class AllocatorSnapshots:
    """In `memory_profile`, step 0 is set-up, so the profiler's step n is its step n + 1."""

    def __init__(self, options: MemoryProfile, device: Any, rank: int, fault: Callable[[str], None]) -> None:
        self._options = options
        self._device = device
        self._fault = fault
        self._stem = Path(options.save_path).absolute() / f"snapshot_{new_run_name()}_{RANK_NAME.format(rank=rank)}"
        self._is_recording = self._is_done = self._saw_out_of_memory = self._has_history = False
        self._tells_peaks = options.mem_info

    @property
    def wake(self) -> int:
        if self._tells_peaks:
            return 0
        if self._is_done:
            return NEVER
        return (self._options.end_step if self._is_recording else self._options.start_step) - 1

    def set_up(self) -> None:
        """Call once: before the model is built, if its allocations are to be in the snapshot."""
        self._move_to(0)
        history.once_initialised(self._device, self._watch_for_out_of_memory)

    def advance(self, step: int) -> None:
        if self._tells_peaks:
            self._tell_peak(step)
        self._move_to(step + 1)

    def close(self) -> None:
        try:
            if self._has_history:
                self._write("")
            elif self._is_recording:
                log.warning("memory_profile has no snapshot, since the job had not used its device by end_step.")
        finally:
            self.discard()

    def discard(self) -> None:
        had_history, self._has_history, self._is_recording, self._is_done = self._has_history, False, False, True
        if had_history:
            history.stop_history(self._device)

    def _move_to(self, step: int) -> None:
        if step >= self._options.end_step:
            self.close()
        elif step >= self._options.start_step and not self._is_recording and not self._is_done:
            self._is_recording = True
            history.once_initialised(self._device, self._begin_history)

    def _begin_history(self) -> None:
        """This may run inside the job's first use of the device, which an exception would fail."""
        try:
            if self._is_recording:
                history.start_history(self._device, self._options.stacks, self._options.max_entries)
                self._has_history = True
        except Exception as error:
            self._is_recording, self._is_done = self._has_history, not self._has_history
            self._fault(f"Recording the allocator failed: {describe(error)}.")

    def _watch_for_out_of_memory(self) -> None:
        try:
            history.on_out_of_memory(self._device, self._on_out_of_memory)
        except Exception as error:
            self._fault(f"There will be no out-of-memory snapshot: {describe(error)}.")

    def _tell_peak(self, step: int) -> None:
        """The profiler's step `step` begins, so in `memory_profile`'s count that one has just ended."""
        if (index := devices.device_in_use(self._device)) is None:
            return
        try:
            peaks = self._device.max_memory_allocated(index) / 1e6, self._device.max_memory_reserved(index) / 1e6
            self._device.reset_peak_memory_stats(index)
        except RuntimeError as error:
            self._tells_peaks = False
            self._fault(f"mem_info is off, since this allocator keeps no statistics: {describe(error)}.")
        else:
            log.info("Peak device memory in step %d: %.0f MB allocated, %.0f MB reserved.", step, *peaks)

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


class MemoryProfiling:
    """Its step 0 is set-up, which comes before start(). So it begins when the profiler is built."""

    def __init__(self, options: MemoryProfile, fault: Callable[[str], None]) -> None:
        self._options = options
        self._fault = fault
        self._device = devices.accelerator() if options.enable else None
        self._early: AllocatorSnapshots | None = None
        self._early_rank = -1
        if not options.enable:
            return
        rank = find_position().rank
        if self._device is None and rank == max(options.dump_ranks[0], 0):
            log.warning(
                "memory_profile needs an accelerator, and this machine has none. For host memory, set "
                "static_param.with_memory."
            )
        if (snapshots := self._for_rank(rank)) and options.start_step == 0:
            self._early, self._early_rank = snapshots, rank
            snapshots.set_up()

    def take(self, rank: int) -> AllocatorSnapshots | None:
        """At start(), when the rank is settled."""
        early, self._early = self._early, None
        if early and rank != self._early_rank:
            early.discard()
            early = None
        snapshots = early or self._for_rank(rank)
        if snapshots:
            require_writable(Path(self._options.save_path), "memory_profile.save_path")
            if not early:
                snapshots.set_up()
        return snapshots

    def _for_rank(self, rank: int) -> AllocatorSnapshots | None:
        if self._device is None or not is_selected(self._options.dump_ranks, rank):
            return None
        return AllocatorSnapshots(self._options, self._device, rank, self._fault)
