"""A socket that a native signal handler writes to, and a thread that reads it.

A forked child inherits both the handler and the socket. The kernel stamps each message with its sender, so a child's
signal is never taken for ours.
"""

import contextlib
import os
import socket
import struct
import threading
from collections.abc import Callable

_CREDENTIALS = struct.Struct("iII")


class SignalSocket:
    def __init__(self, on_message: Callable[[bytes], None]) -> None:
        reader, self._writer = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        reader.setblocking(True)
        self._writer.setblocking(False)
        self._owner = os.getpid()
        threading.Thread(target=self._read, args=(reader, on_message), name="profiler-sigterm", daemon=True).start()

    def fileno(self) -> int:
        return self._writer.fileno()

    def close(self) -> None:
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                self._writer.shutdown(socket.SHUT_WR)
        self._writer.close()

    def _read(self, reader: socket.socket, on_message: Callable[[bytes], None]) -> None:
        with reader:
            while True:
                message, stamps, _, _ = reader.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
                if not message:
                    return
                if stamps and _CREDENTIALS.unpack(stamps[0][2])[0] == self._owner:
                    on_message(message)
