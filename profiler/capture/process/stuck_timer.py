"""Write all stacks to a file if the thread that made this cannot get the interpreter lock for a given time.

No Python code can run then. So a timer of the kernel signals that thread alone, and faulthandler answers natively.
`faulthandler.dump_traceback_later` would be simpler, but a process has only one, which the job may be using.
"""

import contextlib
import ctypes
import faulthandler
import signal
import threading
import time
from pathlib import Path

from profiler.capture.process.sigterm import native_handler

_SIGEV_THREAD_ID = 4
_CANDIDATES = range(signal.SIGRTMAX - 2, signal.SIGRTMAX - 10, -1)


class _SignalEvent(ctypes.Structure):
    _fields_ = [
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 11),
    ]


class StuckTimer:
    """Raises OSError where it cannot be had."""

    def __init__(self, path: Path) -> None:
        self._path, self._timer = path, ctypes.c_void_p()
        # These calls keep the interpreter lock, and so cost the job no hand-over.
        self._library = ctypes.PyDLL("librt.so.1")
        self._signal = next((number for number in _CANDIDATES if not native_handler(number)), 0)
        event = _SignalEvent(None, self._signal, _SIGEV_THREAD_ID, threading.get_native_id())
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab+", buffering=0)
        if not self._signal or self._library.timer_create(
            time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)
        ):
            self._file.close()
            raise OSError("no signal or timer is free")
        faulthandler.register(self._signal, self._file, all_threads=True)
        self._due = 0.0

    def set(self, seconds: float) -> None:
        """0 turns it off."""
        self._due = seconds and time.monotonic() + seconds
        when = (ctypes.c_long * 4)(0, 0, int(seconds), int(seconds % 1 * 1e9))
        self._library.timer_settime(self._timer, 0, when, None)

    def take_dump(self) -> bytes:
        """What has been written since the last call."""
        if not self._due or time.monotonic() < self._due:
            return b""
        self.set(0)
        self._file.seek(0)
        dump = self._file.read()
        self._file.truncate(0)
        return dump

    def close(self) -> None:
        self._library.timer_delete(self._timer)
        faulthandler.unregister(self._signal)
        self._file.close()
        with contextlib.suppress(OSError):
            self._path.unlink()
