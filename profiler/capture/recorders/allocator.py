"""Take the snapshots of the device's allocator that `memory_profile` asks for, for PyTorch's memory viewer.

`memory_profile` counts its steps in its own way. Its step 0 is the job's set-up, so the profiler's step n is its step
n + 1. This has not been run on hardware.
"""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from profiler.capture import devices
from profiler.capture.clock import NEVER
from profiler.capture.position import find_position
from profiler.capture.private import torch_state
from profiler.capture.private.threads import call_with_timeout
from profiler.common.errors import describe
from profiler.common.logs import log
from profiler.common.ranks import is_selected
from profiler.config.schema import MemoryProfile
from profiler.storage.file_systems import require_writable, write_atomic
from profiler.storage.layout import RANK_NAME, new_run_name

# A stalled mount may hold up the write of a snapshot, but the job only for this long.
_WRITE_SECONDS = 10.0


class AllocatorSnapshots:
    """Records the allocator's history over `memory_profile`'s steps, and writes it out at their end.

    It also writes a snapshot when the device first runs out of memory, and with `mem_info` logs each step's peak.
    """

    def __init__(self, options: MemoryProfile, device: Any, rank: int, fault: Callable[[str], None]) -> None:
        """`device` is a module such as `torch.cuda`. `fault` is told of what goes wrong."""
        self._options = options
        self._device = device
        self._fault = fault
        self._stem = Path(options.save_path).absolute() / f"snapshot_{new_run_name()}_{RANK_NAME.format(rank=rank)}"
        self._is_in_window = False
        self._has_history = False
        """Whether the allocator is recording. Inside the window that waits for the job's first use of the device."""
        self._is_done = False
        self._saw_out_of_memory = False
        self._logs_peaks = options.mem_info

    @property
    def wake(self) -> int:
        """The profiler's step from which `advance` must be called."""
        if self._logs_peaks:
            return 0
        if self._is_done:
            return NEVER
        if self._is_in_window:
            return self._options.end_step - 1
        return self._options.start_step - 1

    def set_up(self) -> None:
        """Begin step 0. Call this once, and before the model is built if its allocations are to be in the snapshot."""
        self._move_to(0)
        torch_state.after_device_initialises(self._device, self._watch_for_out_of_memory)

    def advance(self, step: int) -> None:
        """Move on to the profiler's step `step`, which is beginning."""
        if self._logs_peaks:
            self._log_peak(ended_step=step)
        self._move_to(step + 1)

    def close(self) -> None:
        """Write the snapshot if there is a history, and stop recording."""
        try:
            if self._has_history:
                self._write_snapshot("")
            elif self._is_in_window:
                log.warning("memory_profile has no snapshot, since the job had not used its device by end_step.")
        finally:
            self.discard()

    def discard(self) -> None:
        """Stop recording for good, without a snapshot."""
        had_history = self._has_history
        self._has_history = False
        self._is_in_window = False
        self._is_done = True
        if had_history:
            torch_state.stop_allocator_history(self._device)

    def _move_to(self, step: int) -> None:
        """Open or close the window at `step`, which is in `memory_profile`'s count."""
        if step >= self._options.end_step:
            self.close()
        elif step >= self._options.start_step and not self._is_in_window and not self._is_done:
            self._is_in_window = True
            torch_state.after_device_initialises(self._device, self._begin_history)

    def _begin_history(self) -> None:
        # This may run inside the job's first use of the device, which an exception would fail.
        try:
            if self._is_in_window:
                torch_state.start_allocator_history(self._device, self._options.stacks, self._options.max_entries)
                self._has_history = True
        except Exception as error:
            self._is_in_window = self._has_history
            self._is_done = not self._has_history
            self._fault(f"Recording the allocator failed: {describe(error)}.")

    def _watch_for_out_of_memory(self) -> None:
        try:
            torch_state.add_out_of_memory_observer(self._device, self._on_out_of_memory)
        except Exception as error:
            self._fault(f"There will be no out-of-memory snapshot: {describe(error)}.")

    def _on_out_of_memory(self, *_: object) -> None:
        # Only the first is written, since a job that probes for its batch size runs out of memory many times.
        if self._saw_out_of_memory:
            return
        self._saw_out_of_memory = True
        try:
            self._write_snapshot("_oom")
        except Exception as error:
            self._fault(f"The out-of-memory snapshot could not be written: {describe(error)}")

    def _log_peak(self, ended_step: int) -> None:
        """Log and reset the peak of the step that has just ended, which is in `memory_profile`'s count."""
        index = devices.device_in_use(self._device)
        if index is None:
            return
        try:
            allocated_mb = self._device.max_memory_allocated(index) / 1e6
            reserved_mb = self._device.max_memory_reserved(index) / 1e6
            self._device.reset_peak_memory_stats(index)
        except RuntimeError as error:
            self._logs_peaks = False
            self._fault(f"mem_info is off, since this allocator keeps no statistics: {describe(error)}.")
            return
        log.info(
            "Peak device memory in step %d: %.0f MB allocated, %.0f MB reserved.", ended_step, allocated_mb, reserved_mb
        )

    def _write_snapshot(self, suffix: str) -> None:
        path = Path(f"{self._stem}{suffix}.pickle")
        data = pickle.dumps(torch_state.take_allocator_snapshot(self._device))
        call_with_timeout(_WRITE_SECONDS, lambda: write_atomic(path, data))
        log.info("Memory snapshot: %s . Open it at https://pytorch.org/memory_viz", path)


class MemoryProfiling:
    """Decides whether `memory_profile` runs on this rank, as early as that can be known.

    Its step 0 comes before start(), so it begins when the profiler is built, for the rank that the process seems to
    have then.
    """

    def __init__(self, options: MemoryProfile, fault: Callable[[str], None]) -> None:
        self._options = options
        self._fault = fault
        self._device = devices.accelerator() if options.enable else None
        self._early_snapshots: AllocatorSnapshots | None = None
        self._early_rank = -1
        if not options.enable:
            return
        rank = find_position().rank
        # Only the first of the selected ranks warns. -1 selects them all.
        if self._device is None and rank == max(options.dump_ranks[0], 0):
            log.warning(
                "memory_profile needs an accelerator, and this machine has none. For host memory, set "
                "static_param.with_memory."
            )
        snapshots = self._make_snapshots(rank)
        if snapshots and options.start_step == 0:
            self._early_snapshots = snapshots
            self._early_rank = rank
            snapshots.set_up()

    def take(self, rank: int) -> AllocatorSnapshots | None:
        """Return this rank's snapshots, if it takes any. This is called at start(), when the rank is settled."""
        early = self._early_snapshots
        self._early_snapshots = None
        if early and rank != self._early_rank:
            early.discard()
            early = None
        snapshots = early or self._make_snapshots(rank)
        if snapshots:
            require_writable(Path(self._options.save_path), "memory_profile.save_path")
            if not early:
                snapshots.set_up()
        return snapshots

    def _make_snapshots(self, rank: int) -> AllocatorSnapshots | None:
        if self._device is None or not is_selected(self._options.dump_ranks, rank):
            return None
        return AllocatorSnapshots(self._options, self._device, rank, self._fault)
