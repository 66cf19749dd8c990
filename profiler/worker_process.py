"""Start the worker, which publishes exports and copies folders."""

import contextlib
import json
import os
import time

import psutil

from profiler.helper_process import HelperProcess, calling_main

NICENESS = 10


class WorkerProcess(HelperProcess):
    def __init__(self, manifests: list[str], copies: list[tuple[str, str, bool]], gives_way: bool) -> None:
        self.was_ended_to_hurry = False
        self._gives_way = gives_way
        self._last_look: tuple[float, float] | None = None
        orders = json.dumps({"job": os.getpid(), "manifests": manifests, "copies": copies})
        super().__init__(calling_main("profiler.worker.main", orders))
        if self._gives_way and self.pid:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self.pid, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS)

    def hurry(self) -> None:
        """Called again and again while the job waits. At low priority, the job's own busy threads would starve it."""
        pid = self.pid
        if not pid or not self._gives_way or not self._is_starved(pid):
            return
        try:
            os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0))
            self._gives_way = False
        except PermissionError:
            # Most users cannot raise a priority again. A new worker can repeat any stage of this one.
            self.was_ended_to_hurry = True
            self.kill()
        except OSError:
            pass  # It has just ended.

    def _is_starved(self, pid: int) -> bool:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            before, self._last_look = self._last_look, (time.monotonic(), sum(process.cpu_times()[:2]))
            if before and process.status() == psutil.STATUS_RUNNING:
                return self._last_look[1] - before[1] < 0.3 * (self._last_look[0] - before[0])
        return False
