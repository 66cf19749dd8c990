"""Start the worker: a fresh interpreter that imports neither torch nor the user's script."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import profiler

# The job's working folder may hold modules that shadow ours, so it is taken off the path.
_BOOTSTRAP = (
    "import sys; sys.path[:] = [p for p in sys.path if p] + [sys.argv[1]]; "
    "from profiler.worker.main import main; main(sys.argv[2])"
)
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class WorkerProcess:
    def __init__(self, manifests: list[str], copies: list[tuple[str, str]]) -> None:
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
