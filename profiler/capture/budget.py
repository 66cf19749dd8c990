"""Limits on one window: its memory, its length, and the pause at its end.

The process is measured, and events are not counted, since torch also keeps tensors and shapes alive.
"""

import itertools
import threading
import time
from collections.abc import Callable

from profiler import host_memory as memory
from profiler.capture.torch_compat.process_groups import shortest_group_timeout
from profiler.config.schema import ProfilerConfig, StaticParam

MB = 1e6
_LOOK_SECONDS, _LOOKS_FOR_EACH_READING = 0.1, 10
_LEAST_SECONDS_BETWEEN_CHECKS = 0.02
_DEFAULT_WINDOW_SECONDS = 600.0
_MOST_DEFAULT_PAUSE_SECONDS = 300.0
_SHARE_OF_TIMEOUT = 1 / 3
_SHARE_OF_SPARE_MEMORY = 0.8
# Measured on a job of tiny operators, and rounded up. The second figure of each pair is for a window with stacks.
_STOP_BYTES_PER_BYTE = (6, 10)
_PAUSE_SECONDS_PER_MB = (0.07, 0.15)
_PAUSE_SECONDS_PER_CPU_SECOND = (6, 15)
# Growth beyond this rate cannot be events, so it is held once and adds nothing to the stop.
_MOST_RECORDED_BYTES_PER_CPU_SECOND = 400 * MB


class WindowBudget:
    """Begins with the warm-up. While a step runs, a thread looks, and calls `on_excess` with the reason to end."""

    def __init__(
        self, config: ProfilerConfig, options: StaticParam, world_size: int, on_excess: Callable[[str], None]
    ) -> None:
        timeout = shortest_group_timeout()
        self._pause_seconds = pause_budget(config)
        self._seconds = config.max_window_seconds or max(_DEFAULT_WINDOW_SECONDS, timeout or 0)
        self._bytes = config.max_window_mb and config.max_window_mb * MB
        self._stacks, self._ranks_on_host = options.stacks, memory.ranks_on_host(world_size)
        self._on_excess = on_excess
        self._baseline = self._warm_up_peak = 0
        self._began: tuple[float, float] | None = None
        self._steps = 0
        self._checked_at = 0.0
        self._allowed = self._bytes or self._spare()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, name="profiler-budget", daemon=True).start()

    def begin_recording(self) -> None:
        self._baseline = memory.resident_bytes()
        self._began = (time.monotonic(), time.process_time())

    def excess_after_step(self) -> str | None:
        """Why the window cannot afford another step like those so far, if it cannot."""
        self._steps += 1
        if time.monotonic() - self._checked_at < _LEAST_SECONDS_BETWEEN_CHECKS:
            return None
        self._checked_at = time.monotonic()
        return self._excess(self._baseline, (self._steps + 1) / self._steps)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        looks = itertools.count(1)
        while not self._closed.wait(_LOOK_SECONDS):
            if self._began is None:
                self._warm_up_peak = max(self._warm_up_peak, memory.resident_bytes())
                continue
            # This reads many files, and each read takes the GIL from the job.
            if next(looks) % _LOOKS_FOR_EACH_READING == 0:
                self._allowed = self._bytes or max(memory.resident_bytes() - self._baseline, 0) + self._spare()
            # In the middle of a step the job's own tensors are alive, as they were during the warm-up.
            if reason := self._excess(max(self._baseline, self._warm_up_peak), 1):
                self._on_excess(reason)

    def _spare(self) -> float:
        return _SHARE_OF_SPARE_MEMORY * max(memory.spare_bytes(self._ranks_on_host), 0)

    def _excess(self, baseline: int, scale: float) -> str | None:
        """`scale` is how many times as long the window would be by the next check."""
        if self._began is None:
            return None
        if time.monotonic() - self._began[0] > self._seconds:
            return f"it reached its budget of {self._seconds:g} s. Raise max_window_seconds, or capture fewer steps"
        cpu_seconds = (time.process_time() - self._began[1]) * scale
        held = max(memory.resident_bytes() - baseline, 0)
        recorded = min(held * scale, cpu_seconds * _MOST_RECORDED_BYTES_PER_CPU_SECOND)
        needed = held * scale + recorded * _STOP_BYTES_PER_BYTE[self._stacks]
        allowed = self._allowed
        if needed > allowed:
            return (
                f"going on would need about {needed / MB:,.0f} MB of memory, and its budget is {allowed / MB:,.0f} MB. "
                "Capture fewer steps or a lower level, or raise max_window_mb"
            )
        pause = min(
            recorded / MB * _PAUSE_SECONDS_PER_MB[self._stacks],
            cpu_seconds * _PAUSE_SECONDS_PER_CPU_SECOND[self._stacks],
        )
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
    return min(timeout * _SHARE_OF_TIMEOUT if timeout else float("inf"), _MOST_DEFAULT_PAUSE_SECONDS)
