"""Start the worker: a fresh interpreter that imports neither torch nor the user's script."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil

import profiler

# The job's working folder may hold modules that shadow ours, so it is taken off the path.
_BOOTSTRAP = (
    "import sys; sys.path[:] = [p for p in sys.path if p] + [sys.argv[1]]; "
    "from profiler.worker.main import main; main(sys.argv[2])"
)
NICENESS = 10
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class WorkerProcess:
    def __init__(self, manifests: list[str], copies: list[tuple[str, str, bool]], gives_way: bool) -> None:
        self.was_ended_to_hurry = False
        self._gives_way = gives_way
        self._last_look: tuple[float, float] | None = None
        orders = json.dumps({"job": os.getpid(), "manifests": manifests, "copies": copies})
        package_parent = str(Path(profiler.__file__).parents[1])
        # Not subprocess: it waits on a pipe, which a DataLoader worker forked at that moment would hold open.
        # Its own process group keeps the job's Ctrl-C and SIGTERM from reaching it.
        self._pid: int | None = os.posix_spawn(
            sys.executable,
            [sys.executable, "-c", _BOOTSTRAP, package_parent, orders],
            {**os.environ, **_ONE_THREAD},
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ],
            setpgroup=0,
        )
        if self._gives_way:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._pid, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS)

    def hurry(self) -> None:
        """Called again and again while the job waits. At low priority, the job's own busy threads would starve it."""
        pid = self._pid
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

    def wait(self) -> int:
        """The exit status, negative for a signal."""
        try:
            return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1]) if self._pid else 0
        except ChildProcessError:  # The job reaps its children itself. The manifests tell the rest.
            return 0
        finally:
            self._pid = None

    def kill(self) -> None:
        if pid := self._pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
