"""
Notice a job that stays slower after a capture, as it can while the vendor's tracing library stays attached.

Time the steps just before a window, or after an early one. Gains are told for the job as it runs unrecorded.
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
from profiler.records.manifest import CoreUse, Manifest

# This many steps are timed before a window's warm-up, or after a window that has too few before it.
TIMED_STEPS, STEPS_AFTER = 10, 6
_ENOUGH_STEPS, _MIN_STEPS = 4, 2


class TimedStep(NamedTuple):
    seconds: float
    loader_seconds: float


class UnrecordedPace:
    """It subscribes to the DataLoader's fetches from its first mark until `pause`."""

    def __init__(self, world_size: int) -> None:
        self.steps: deque[TimedStep] = deque(maxlen=TIMED_STEPS)
        self._world_size = world_size
        self._cores: CoreMeter | None = None
        self._latest: tuple[int, float] | None = None
        self._waited, self._thread = 0.0, 0
        self._unsubscribe: Undo | None = None

    @property
    def is_known(self) -> bool:
        return len(self.steps) >= _ENOUGH_STEPS

    def mark(self, step: int, counts: bool) -> None:
        """Step `step` begins. `counts` is False for one that is no guide, such as the job's first."""
        now = time.perf_counter()
        if self._latest and self._latest[0] == step - 1:
            self.steps.append(TimedStep(now - self._latest[1], self._waited))
        if counts and self._unsubscribe is None:
            self._unsubscribe = LOADER_FETCH.observe("Timing batches before a capture", self._time_fetch)
            self._cores = self._cores or CoreMeter(os.getpid(), self._world_size)
        self._latest = (step, time.perf_counter()) if counts else None
        self._waited, self._thread = 0.0, threading.get_ident()

    def pause(self) -> None:
        unsubscribe, self._unsubscribe, self._latest = self._unsubscribe, None, None
        if unsubscribe:
            unsubscribe()

    def core_use(self) -> CoreUse | None:
        return self._cores.read() if self._cores else None

    def write_into(self, manifest: Manifest) -> None:
        if len(steps := list(self.steps)) < _MIN_STEPS:
            return
        # Several workers deliver in bursts, so waits are averaged. The longest may be a new epoch's, and is cut down.
        waits = sorted(step.loader_seconds for step in steps)
        wait = fmean([*waits[:-1], waits[-2]])
        rest = median(one.seconds - one.loader_seconds for one in steps)
        if manifest.unrecorded_step_ms is not None:
            # A few steps before the window were timed too. Start-up slows those, and the export slows the ones after.
            earlier_wait = (manifest.unrecorded_wait_ms or 0) / 1e3
            rest, wait = min(rest, manifest.unrecorded_step_ms / 1e3 - earlier_wait), max(wait, earlier_wait)
        manifest.unrecorded_wait_ms = round(wait * 1e3, 3)
        manifest.unrecorded_step_ms = round((rest + wait) * 1e3, 3)

    def _time_fetch(self, _: Call) -> Iterator[None]:
        if threading.get_ident() != self._thread:
            return
        began = time.perf_counter()
        waited_before = self._waited
        yield
        self._waited = waited_before + time.perf_counter() - began  # One loader may fetch from another.


_STEPS, _MIN_STEPS_BEFORE = 20, 4
_SLOWER = 1.08


class PaceAfter:
    def __init__(self, seconds_before: list[float]) -> None:
        self._before, self._marks = seconds_before, list[float]()
        self.is_over = len(seconds_before) < _MIN_STEPS_BEFORE

    def mark(self, is_disturbed: bool) -> str | None:
        """At each step. While `is_disturbed`, our own export competes with the job. Returns a warning, once."""
        self._marks = [] if is_disturbed else [*self._marks, time.perf_counter()]
        if len(self._marks) <= _STEPS:
            return None
        self.is_over = True
        after = [later - earlier for earlier, later in pairwise(self._marks)]
        # A host that runs ahead has mostly short steps, and a rare long one moves the mean. Both must agree.
        if quantiles(after, n=4)[0] < _SLOWER * median(self._before) or fmean(after) < _SLOWER * fmean(self._before):
            return None
        now, then = fmean(after) * 1e3, fmean(self._before) * 1e3
        return (
            f"Steps stay slower after a capture: {now:,.1f} ms, against {then:,.1f} ms before it. "
            "The device's tracing library may still be attached. On CUDA 12.6 or later, leave "
            "TEARDOWN_CUPTI unset or set it to 1. `profiler doctor` measures this."
        )
