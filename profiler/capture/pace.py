"""Times the job's steps around a window, while nothing is being recorded.

Recording slows a job, so gains are told for the job as it runs unrecorded. `UnrecordedPace` measures that, just before
a window, or after one that comes too early in the job. `LastingSlowdownCheck` notices a job that stays slower after a
capture, as it can while the vendor's tracing library stays attached.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from statistics import fmean, median, quantiles
from typing import NamedTuple

from profiler.capture.guard import Undo
from profiler.capture.probes.probe import Call
from profiler.capture.probes.torch_calls import LOADER_FETCH
from profiler.common.host import CoreMeter
from profiler.records.capture_notes import CoreUse
from profiler.records.manifest import Manifest

TIMED_STEPS = 10
"""How many steps are timed before a window's warm-up."""
TIMED_STEPS_AFTER = 6
"""How many steps are timed after a window that has too few before it."""

# With this many timed steps the pace counts as known, and no more are timed after the window.
_STEPS_FOR_KNOWN_PACE = 4
# With fewer timed steps than this, the manifest gets no pace at all.
_MIN_STEPS_FOR_MANIFEST = 2

# To judge a lasting slowdown, this many steps after a capture are compared with at least that many before it.
_COMPARED_STEPS_AFTER = 20
_MIN_COMPARED_STEPS_BEFORE = 4
# Steps must take at least this many times as long as before for a warning.
_MIN_LASTING_SLOWDOWN = 1.08


class TimedStep(NamedTuple):
    seconds: float
    loader_seconds: float
    """The part of the step that was spent waiting for a DataLoader."""


class UnrecordedPace:
    """Times steps, and their waits for batches. It observes the DataLoader's fetches from `mark` until `pause`."""

    def __init__(self, world_size: int) -> None:
        self.steps: deque[TimedStep] = deque(maxlen=TIMED_STEPS)
        self._world_size = world_size
        self._core_meter: CoreMeter | None = None
        self._open_step: tuple[int, float] | None = None
        """The number of the step that is being timed, and when it began."""
        self._loader_seconds = 0.0
        self._stepping_thread = 0
        self._unsubscribe: Undo | None = None

    @property
    def is_known(self) -> bool:
        """Whether enough steps have been timed."""
        return len(self.steps) >= _STEPS_FOR_KNOWN_PACE

    def mark(self, step: int, counts: bool) -> None:
        """Note that step `step` begins. `counts` is False for a step that is not typical, such as the job's first."""
        now = time.perf_counter()
        if self._open_step:
            previous_step, began = self._open_step
            if previous_step == step - 1:
                self.steps.append(TimedStep(now - began, self._loader_seconds))
        if counts and self._unsubscribe is None:
            self._unsubscribe = LOADER_FETCH.observe("Timing batches before a capture", self._time_fetch)
            self._core_meter = self._core_meter or CoreMeter(os.getpid(), self._world_size)
        # The clock is read again, so that the work above is no part of the step.
        self._open_step = (step, time.perf_counter()) if counts else None
        self._loader_seconds = 0.0
        self._stepping_thread = threading.get_ident()

    def pause(self) -> None:
        """Stop timing until the next `mark`. The steps so far are kept."""
        unsubscribe = self._unsubscribe
        self._unsubscribe = None
        self._open_step = None
        if unsubscribe:
            unsubscribe()

    def core_use(self) -> CoreUse | None:
        """Return how the cores have been used since the first timed step."""
        return self._core_meter.read() if self._core_meter else None

    def write_into(self, manifest: Manifest) -> None:
        """Give the manifest the time of a typical unrecorded step, and of its wait for batches."""
        steps = list(self.steps)
        if len(steps) < _MIN_STEPS_FOR_MANIFEST:
            return
        # Several workers deliver in bursts, so waits are averaged. The longest may be a new epoch's, and is cut down to
        # the second longest.
        waits = sorted(step.loader_seconds for step in steps)
        waits[-1] = waits[-2]
        wait_seconds = fmean(waits)
        work_seconds = median(step.seconds - step.loader_seconds for step in steps)

        if manifest.unrecorded_step_ms is not None:
            # A few steps before the window were timed too. Start-up slows those, and the export slows the ones after.
            earlier_wait_seconds = (manifest.unrecorded_wait_ms or 0) / 1e3
            earlier_work_seconds = manifest.unrecorded_step_ms / 1e3 - earlier_wait_seconds
            work_seconds = min(work_seconds, earlier_work_seconds)
            wait_seconds = max(wait_seconds, earlier_wait_seconds)
        manifest.unrecorded_wait_ms = round(wait_seconds * 1e3, 3)
        manifest.unrecorded_step_ms = round((work_seconds + wait_seconds) * 1e3, 3)

    def _time_fetch(self, _: Call) -> Iterator[None]:
        if threading.get_ident() != self._stepping_thread:
            return
        began = time.perf_counter()
        # One loader may fetch from another. Adding to the total as it is now counts the inner fetch only once.
        seconds_before = self._loader_seconds
        yield
        self._loader_seconds = seconds_before + time.perf_counter() - began


class LastingSlowdownCheck:
    """Compares the steps after a capture with those before it, once."""

    def __init__(self, seconds_before: list[float]) -> None:
        self._seconds_before = seconds_before
        self._step_starts: list[float] = []
        self.is_over = len(seconds_before) < _MIN_COMPARED_STEPS_BEFORE
        """Whether the comparison has been made, or cannot be."""

    def mark(self, is_disturbed: bool) -> str | None:
        """Note that a step begins. After enough steps, return a warning if they are slower than before.

        While `is_disturbed`, our own export competes with the job, and the count starts again.
        """
        if is_disturbed:
            self._step_starts = []
        else:
            self._step_starts.append(time.perf_counter())
        if len(self._step_starts) <= _COMPARED_STEPS_AFTER:
            return None
        self.is_over = True

        before = self._seconds_before
        after = [later - earlier for earlier, later in pairwise(self._step_starts)]
        # A host that runs ahead has mostly short steps, and a rare long one moves the mean. Both tests must agree.
        lower_quartile, _, _ = quantiles(after, n=4)
        most_are_slower = lower_quartile >= _MIN_LASTING_SLOWDOWN * median(before)
        mean_is_slower = fmean(after) >= _MIN_LASTING_SLOWDOWN * fmean(before)
        if not (most_are_slower and mean_is_slower):
            return None
        after_ms = fmean(after) * 1e3
        before_ms = fmean(before) * 1e3
        return (
            f"Steps stay slower after a capture: {after_ms:,.1f} ms, against {before_ms:,.1f} ms before it. "
            "The device's tracing library may still be attached. On CUDA 12.6 or later, leave "
            "TEARDOWN_CUPTI unset or set it to 1. `profiler doctor` measures this."
        )
