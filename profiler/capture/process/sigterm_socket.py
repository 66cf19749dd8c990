"""A socket that a native signal handler and the timer's process write to, and a thread that reads it.

A forked child inherits both the handler and the socket. The kernel stamps each message with its sender, so a child's
signal is never taken for ours.
"""

import contextlib
import os
import socket
import struct
from collections.abc import Callable

from profiler.capture.process import sigterm_timer
from profiler.capture.process.threads import start_thread
from profiler.helper_process import HelperProcess

_CREDENTIALS = struct.Struct("iII")


class SigtermSocket:
    """`on_message` is also told whether the sender is the timer. Raises OSError if that cannot be started."""

    def __init__(self, on_message: Callable[[bytes, bool], None], timer_seconds: float | None) -> None:
        self._reader, self._writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        self._reader.setblocking(True)
        self._writer.setblocking(False)
        self._owner, self._timer = os.getpid(), None
        if timer_seconds is not None:
            arguments = ["-I", "-S", sigterm_timer.__file__, str(self._owner), str(timer_seconds)]
            self._timer = HelperProcess(arguments, self._writer.fileno())
        start_thread("sigterm", self._read, on_message)

    def fileno(self) -> int:
        return self._writer.fileno()

    def start_timer(self) -> None:
        with contextlib.suppress(OSError):
            self._reader.send(sigterm_timer.HAS_COME, socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT)

    def end_timer(self) -> None:
        timer, self._timer = self._timer, None
        if timer:
            timer.kill()
            timer.wait()

    def close(self) -> None:
        self.end_timer()
        if os.getpid() != self._owner:
            self._reader.close()
        else:
            with contextlib.suppress(OSError):
                self._writer.shutdown(socket.SHUT_WR)
        self._writer.close()

    def _read(self, on_message: Callable[[bytes, bool], None]) -> None:
        with self._reader, contextlib.suppress(ConnectionError):
            while True:
                message, stamps, _, _ = self._reader.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
                if not message:
                    return
                sender = _CREDENTIALS.unpack(stamps[0][2])[0] if stamps else 0
                if sender == self._owner or ((timer := self._timer) and sender == timer.pid):
                    on_message(message, sender != self._owner)
