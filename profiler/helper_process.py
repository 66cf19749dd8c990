"""Start a process beside the job: a fresh interpreter that imports neither torch nor the user's script."""

import contextlib
import os
import signal
import sys
from pathlib import Path

# Native libraries leave their sockets open to children. Holding them would hide the job's death from its peers.
# The job's working folder may hold modules that shadow ours, so it is taken off the path.
_BOOTSTRAP = (
    "import os, sys; os.closerange(3, 1 << 16); sys.path[:] = [p for p in sys.path if p] + [sys.argv[1]]; "
    "from {module} import main; main(sys.argv[2])"
)
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# Schedulers send these to every process of a job. A helper has work left then, and ends by itself after the job.
_MEANT_FOR_THE_JOB = ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGTTOU")


def calling_main(module: str, argument: str) -> list[str]:
    """Python's arguments for calling `main(argument)` in one of our modules."""
    return ["-c", _BOOTSTRAP.format(module=module), str(Path(__file__).parents[1]), argument]


class HelperProcess:
    """Raises OSError if it cannot be started."""

    def __init__(self, python_arguments: list[str], stdin: int | None = None) -> None:
        no_input = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
        self._parent = os.getpid()
        # Not subprocess: it waits on a pipe, which a DataLoader worker forked at that moment would hold open.
        self.pid: int | None = os.posix_spawn(
            sys.executable,
            [sys.executable, *python_arguments],
            {**os.environ, **_ONE_THREAD},
            file_actions=[
                no_input if stdin is None else (os.POSIX_SPAWN_DUP2, stdin, 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ],
            setpgroup=0,
            setsigmask=[signal.Signals[name] for name in _MEANT_FOR_THE_JOB],
        )

    def wait(self) -> int:
        """The exit status, negative for a signal."""
        try:
            return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) if (pid := self.pid) else 0
        except ChildProcessError:  # The job reaps its children itself.
            return 0
        finally:
            self.pid = None

    def kill(self) -> None:
        """In a forked child of the job, this does nothing."""
        if (pid := self.pid) and os.getpid() == self._parent:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
