"""Start the watcher, start it again if it dies, and pass on what it says."""

import contextlib
import ctypes
import logging
import os
import re
import socket
import threading
from collections.abc import Callable
from pathlib import Path

import msgspec

from profiler.capture.process.threads import Deadline, start_thread
from profiler.helper_process import HelperProcess, calling_main
from profiler.store.journal import WATCHER_IS_UP, Journal
from profiler.store.journal_notes import LogLine, Message
from profiler.watcher.py_spy import find_py_spy

_MOST_MESSAGE_BYTES = 1 << 18
_MOST_FAILURES = 3
_RESTART_SECONDS = 0.2
_PR_SET_PTRACER = 0x59616D61
_decode = msgspec.msgpack.Decoder(Message).decode


class WatcherProcess:
    def __init__(self, journal: Journal, receive: Callable[[Message], object], on_restart: Callable[[], None]) -> None:
        self._journal, self._receive, self._on_restart = journal, receive, on_restart
        self._closing, self._lock = threading.Event(), threading.Lock()
        self._process: HelperProcess | None = None
        self._socket: socket.socket | None = None
        self._has_finished = False
        try:
            self._start()
        except OSError as error:
            self._give_up(error)
        self._thread = start_thread("watcher", self._run)

    def wake(self) -> None:
        """Have it read the journal now. Safe in a signal handler."""
        with contextlib.suppress(OSError):
            if self._socket:
                self._socket.send(b"!", socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def close(self, deadline: Deadline) -> bool:
        """Once the journal has its last note. False if the watcher has left its work to the caller."""
        with self._lock:
            self._closing.set()
            # A watcher that is still starting would take longer than the work does.
            if self._journal.words[WATCHER_IS_UP]:
                self.wake()
            else:
                self._kill()
        self._thread.join(deadline.left)
        if self._thread.is_alive():
            self._kill()
            raise TimeoutError
        return self._has_finished

    def leave_in_child(self) -> None:
        if self._socket:
            self._socket.close()

    def _kill(self) -> None:
        if self._process:
            self._process.kill()

    def _start(self) -> None:
        self._journal.words[WATCHER_IS_UP], self._has_finished = 0, False
        self._socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(True)  # The job may have set a default timeout.
        with theirs, contextlib.ExitStack() as stack:
            theirs.setblocking(True)
            files = [self._journal.fileno()]
            with contextlib.suppress(OSError, AttributeError):  # Before Linux 5.3, or where a container refuses it.
                files.append(os.pidfd_open(os.getpid()))
                stack.callback(os.close, files[-1])
            socket.send_fds(self._socket, [b"!"], files)
            self._process = HelperProcess(
                calling_main("profiler.watcher.main", str(self._journal.path)), theirs.fileno()
            )
        _allow_py_spy(self._process.pid or 0)

    def _run(self) -> None:
        failures = 0
        while self._process and self._socket:
            with self._socket, contextlib.suppress(OSError):
                while message := self._socket.recv(_MOST_MESSAGE_BYTES):
                    self._receive(_decode(message))
            status = self._process.wait()
            self._has_finished = status == 0 and self._closing.is_set() and not self._journal.path.exists()
            failures += status > 0
            if self._closing.wait(_RESTART_SECONDS):
                return
            try:
                if failures >= _MOST_FAILURES:
                    raise ChildProcessError(f"it ended with status {status}")
                with self._lock:
                    if self._closing.is_set():
                        return
                    self._on_restart()
                    self._start()
            except OSError as error:
                self._give_up(error)

    def _give_up(self, error: OSError) -> None:
        self._process = None
        text = f"The watcher cannot be started ({error}). The job goes on, and its figures are written at stop()."
        self._receive(LogLine(logging.WARNING, text))


def _allow_py_spy(watcher: int) -> None:
    """Under Yama, a process must name the one that may read its stacks.

    It can only name one, and cannot ask which it has named. MPI and its transports need that for themselves.
    """
    with contextlib.suppress(OSError):
        is_needed = Path("/proc/sys/kernel/yama/ptrace_scope").read_text().strip() == "1" and find_py_spy()
        if is_needed and not re.search(rb"/lib(mpi|uc[st]|fabric)", Path("/proc/self/maps").read_bytes()):
            ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(watcher), 0, 0, 0)
