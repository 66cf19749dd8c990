"""Start a helper beside the job: a fresh interpreter that imports neither torch nor the user's script.

The helpers are the watcher, the SIGTERM timer, and the worker, which publishes exports and copies folders. They are not
the job's children. `helper_parent.py` starts them, and says why and how.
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
from typing import NamedTuple

import psutil

from profiler.common import helper_parent

# Native libraries leave their sockets open to children. Holding them would hide the job's death from its peers.
# The job's working folder may hold modules that shadow ours, so it is taken off the path.
_BOOTSTRAP = (
    "import os, sys; os.closerange(3, 1 << 16); sys.path[:] = [p for p in sys.path if p] + [sys.argv[1]]; "
    "from {module} import main; main(sys.argv[2])"
)
_ONE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_START_TIMEOUT_SECONDS = 20.0
_POLL_SECONDS = 0.05
# A worker at low priority is this much nicer than the job.
_WORKER_NICENESS = 10
# A worker that is ready to run, and gets less than this share of a core, counts as starved.
_MIN_SHARE_OF_A_CORE = 0.3


def arguments_to_call_main(module: str, argument: str) -> list[str]:
    """Return Python's arguments for calling `main(argument)` in one of our modules."""
    folder_of_package = Path(__file__).parents[2]
    return ["-c", _BOOTSTRAP.format(module=module), str(folder_of_package), argument]


def is_running(process: int) -> bool:
    """Return whether the process with this id exists, and is no zombie."""
    try:
        return bool(psutil.Process(process).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


@contextlib.contextmanager
def ready_for_helpers() -> Iterator[None]:
    """Start the helpers' parent, and keep it running during the block.

    It is the job's child for a moment. So it starts now, while the job cannot be in `os.wait`.
    """
    with _parent.in_use():
        with contextlib.suppress(OSError):  # The first helper says what is wrong.
            _parent.connect()
        yield


class HelperProcess:
    """A running helper. Making one raises OSError if it cannot be started."""

    def __init__(self, python_arguments: list[str], stdin: int | None = None) -> None:
        self._job_pid = os.getpid()
        self._socket, parents_socket = socket.socketpair()
        self._answers = self._socket.makefile("rb", buffering=0)
        arguments = [sys.executable, *python_arguments]
        environment = {**os.environ, **_ONE_THREAD_ENVIRONMENT}
        try:
            with parents_socket, open(os.devnull, "rb") as no_input, _parent.in_use():
                parents_socket.setblocking(True)  # The job may have set a default timeout.
                helpers_stdin = no_input.fileno() if stdin is None else stdin
                _parent.send([parents_socket.fileno(), helpers_stdin])
            pid = self._request_start(arguments, environment)
        except BaseException:
            self._close()
            raise
        self._socket.settimeout(None)
        self.pid: int | None = pid
        """None once it has been waited for."""

    def wait(self) -> int:
        """Return the exit status, negative for a signal. In a forked child of the job, return 0 at once."""
        try:
            if self.pid is None or os.getpid() != self._job_pid:
                return 0
            with contextlib.suppress(OSError):
                answer = self._answers.readline()
                if answer:
                    return int(answer)
            # Its parent has been killed, and so its status is lost.
            while is_running(self.pid):
                time.sleep(_POLL_SECONDS)
            return -signal.SIGKILL
        finally:
            self.pid = None
            if os.getpid() == self._job_pid:
                self._close()

    def kill(self) -> None:
        """Send SIGKILL. In a forked child of the job, do nothing."""
        pid = self.pid  # Another thread's `wait` may clear it.
        if pid and os.getpid() == self._job_pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def _request_start(self, arguments: list[str], environment: dict[str, str]) -> int:
        """Send the command to the helpers' parent, and return the id of the process that it has started."""
        self._socket.settimeout(_START_TIMEOUT_SECONDS)
        self._socket.sendall(json.dumps([arguments, environment]).encode() + b"\n", socket.MSG_NOSIGNAL)
        answer = self._answers.readline()
        if not answer:
            raise ChildProcessError("the process that starts it has died")
        pid = int(answer)
        if pid < 0:
            error_number = -pid
            raise OSError(error_number, os.strerror(error_number), sys.executable)
        return pid

    def _close(self) -> None:
        self._answers.close()
        self._socket.close()


class WorkerProcess(HelperProcess):
    """The worker, which publishes the exports of these manifests and copies these folders.

    With `low_priority`, it runs at a lower priority than the job.
    """

    def __init__(self, manifests: list[str], copies: list[tuple[str, str, bool]], low_priority: bool) -> None:
        self.was_ended_to_hurry = False
        """`hurry` has killed it, so that a new worker at the job's priority can take over."""
        self._has_low_priority = low_priority
        self._last_reading: _CpuReading | None = None
        orders = json.dumps({"job": os.getpid(), "manifests": manifests, "copies": copies})
        super().__init__(arguments_to_call_main("profiler.worker.main", orders))
        if self._has_low_priority and self.pid:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self.pid, os.getpriority(os.PRIO_PROCESS, 0) + _WORKER_NICENESS)

    def hurry(self) -> None:
        """Give the worker the job's priority, if the job's own busy threads starve it.

        The job calls this again and again while it waits for the worker.
        """
        pid = self.pid
        if not pid or not self._has_low_priority or not self._is_starved(pid):
            return
        try:
            os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0))
            self._has_low_priority = False
        except PermissionError:
            # Most users cannot raise a priority again. A new worker can repeat any stage of this one.
            self.was_ended_to_hurry = True
            self.kill()
        except OSError:
            pass  # It has just ended.

    def _is_starved(self, pid: int) -> bool:
        """Return whether the worker is ready to run, and has had little CPU time since the last call."""
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            now = time.monotonic()
            cpu_times = process.cpu_times()
            reading = _CpuReading(now, cpu_times.user + cpu_times.system)
            previous = self._last_reading
            self._last_reading = reading
            if previous and process.status() == psutil.STATUS_RUNNING:
                used_seconds = reading.cpu_seconds - previous.cpu_seconds
                elapsed_seconds = reading.taken_at - previous.taken_at
                return used_seconds < _MIN_SHARE_OF_A_CORE * elapsed_seconds
        return False


class _CpuReading(NamedTuple):
    taken_at: float
    cpu_seconds: float


class _ParentLink:
    """The job's link to the helpers' parent, which runs for as long as anything here has a use for it."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._socket: socket.socket | None = None
        self._users = 0

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the link open during the block. The last block to end closes it."""
        with self._lock:
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self.disconnect()

    def send(self, descriptors: list[int]) -> None:
        """Pass open files to the parent, which is started if it is not running."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors))]
        with self._lock:
            try:
                self.connect().sendmsg([b"!"], rights, socket.MSG_NOSIGNAL)
            except ConnectionError:  # It has been killed.
                self.disconnect()
                self.connect().sendmsg([b"!"], rights, socket.MSG_NOSIGNAL)

    def connect(self) -> socket.socket:
        """Return the socket to the parent, and start a parent if there is no socket."""
        with self._lock:
            self._socket = self._socket or _start_parent()
            return self._socket

    def disconnect(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None

    def reset_after_fork(self) -> None:
        """Close a forked child's copy of the socket, and replace the lock, which another thread may have held."""
        self._lock = threading.RLock()
        self.disconnect()


def _start_parent() -> socket.socket:
    """Start `helper_parent.py`, and return the socket to it."""
    link, parents_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with parents_socket, contextlib.ExitStack() as on_error:
        on_error.callback(link.close)
        link.setblocking(True)
        parents_socket.setblocking(True)
        # `subprocess` is no use here: it waits on a pipe, which a DataLoader worker forked at that moment would hold.
        first_pid = os.posix_spawn(
            sys.executable,
            [sys.executable, "-I", "-S", helper_parent.__file__],
            os.environ,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, parents_socket.fileno(), 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            ],
            setpgroup=0,
            setsigmask=[signal.Signals[name] for name in helper_parent.SIGNALS_FOR_THE_JOB],
            setsigdef=[signal.SIGCHLD],  # If the job ignores it, exit statuses would be lost.
        )
        # That process forks the real parent, and ends at once.
        with contextlib.suppress(ChildProcessError):  # The job reaps its children itself.
            os.waitpid(first_pid, 0)
        on_error.pop_all()
    return link


_parent = _ParentLink()
if sys.platform == "linux":
    os.register_at_fork(after_in_child=_parent.reset_after_fork)
