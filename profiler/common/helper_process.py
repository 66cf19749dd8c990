"""
Start the worker, which publishes exports and copies folders.

Start a process beside the job: a fresh interpreter that imports neither torch nor the user's script.

Helpers are not the job's children. `helper_parent.py` starts them, and says why.
"""

import array
import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from profiler.common import helper_parent

# Native libraries leave their sockets open to children. Holding them would hide the job's death from its peers.
# The job's working folder may hold modules that shadow ours, so it is taken off the path.
_BOOTSTRAP = (
    "import os, sys; os.closerange(3, 1 << 16); sys.path[:] = [p for p in sys.path if p] + [sys.argv[1]]; "
    "from {module} import main; main(sys.argv[2])"
)
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_START_SECONDS = 20.0
_LOOK_SECONDS = 0.05


def calling_main(module: str, argument: str) -> list[str]:
    """Python's arguments for calling `main(argument)` in one of our modules."""
    return ["-c", _BOOTSTRAP.format(module=module), str(Path(__file__).parents[2]), argument]


def is_running(process: int) -> bool:
    try:
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


class HelperProcess:
    """Raises OSError if it cannot be started."""

    def __init__(self, python_arguments: list[str], stdin: int | None = None) -> None:
        self._job = os.getpid()
        self._socket, theirs = socket.socketpair()
        self._answers = self._socket.makefile("rb", buffering=0)
        command = [[sys.executable, *python_arguments], {**os.environ, **_ONE_THREAD}]
        try:
            with theirs, open(os.devnull, "rb") as no_input, _parent.in_use():
                theirs.setblocking(True)  # The job may have set a default timeout.
                _parent.send([theirs.fileno(), no_input.fileno() if stdin is None else stdin])
            self._socket.settimeout(_START_SECONDS)
            self._socket.sendall(json.dumps(command).encode() + b"\n", socket.MSG_NOSIGNAL)
            answer = self._answers.readline()
            if not answer:
                raise ChildProcessError("the process that starts it has died")
            if int(answer) < 0:
                raise OSError(-int(answer), os.strerror(-int(answer)), sys.executable)
        except BaseException:
            self._close()
            raise
        self._socket.settimeout(None)
        self.pid: int | None = int(answer)

    def wait(self) -> int:
        """The exit status, negative for a signal. In a forked child of the job, this returns 0 at once."""
        try:
            if self.pid is None or os.getpid() != self._job:
                return 0
            with contextlib.suppress(OSError):
                if answer := self._answers.readline():
                    return int(answer)
            # Its parent has been killed, and so its status is lost.
            while is_running(self.pid):
                time.sleep(_LOOK_SECONDS)
            return -signal.SIGKILL
        finally:
            self.pid = None
            if os.getpid() == self._job:
                self._close()

    def kill(self) -> None:
        """In a forked child of the job, this does nothing."""
        if (pid := self.pid) and os.getpid() == self._job:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _close(self) -> None:
        self._answers.close()
        self._socket.close()


class _Parent:
    """The job's link to the helpers' parent, which runs for as long as anything here has a use for it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._link: socket.socket | None = None
        self._users = 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self.hang_up()

    def send(self, files: list[int]) -> None:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", files))]
        with self._lock:
            try:
                self.link().sendmsg([b"!"], rights, socket.MSG_NOSIGNAL)
            except ConnectionError:  # It has been killed.
                self.hang_up()
                self.link().sendmsg([b"!"], rights, socket.MSG_NOSIGNAL)

    def link(self) -> socket.socket:
        with self._lock:
            self._link = self._link or _start_parent()
            return self._link

    def hang_up(self) -> None:
        if self._link:
            self._link.close()
            self._link = None

    def leave_in_child(self) -> None:
        self._lock = threading.RLock()
        self.hang_up()


def _start_parent() -> socket.socket:
    link, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with theirs, contextlib.ExitStack() as on_error:
        on_error.callback(link.close)
        link.setblocking(True)
        theirs.setblocking(True)
        # Not subprocess: it waits on a pipe, which a DataLoader worker forked at that moment would hold open.
        first_process = os.posix_spawn(
            sys.executable,
            [sys.executable, "-I", "-S", helper_parent.__file__],
            os.environ,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ],
            setpgroup=0,
            setsigmask=[signal.Signals[name] for name in helper_parent.SIGNALS_FOR_THE_JOB],
            setsigdef=[signal.SIGCHLD],  # If the job ignores it, exit statuses would be lost.
        )
        with contextlib.suppress(ChildProcessError):  # The job reaps its children itself.
            os.waitpid(first_process, 0)
        on_error.pop_all()
    return link


@contextlib.contextmanager
def ready_for_helpers() -> Iterator[None]:
    """The helpers' parent is the job's child for a moment. So it starts now, while the job cannot be in `os.wait`."""
    with _parent.in_use():
        with contextlib.suppress(OSError):  # The first helper says what is wrong.
            _parent.link()
        yield


_parent = _Parent()
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_parent.leave_in_child)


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
