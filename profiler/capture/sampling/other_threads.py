"""Which other Python thread is busy, and whether it keeps the GIL from the thread that steps."""

import sys
import threading
import time
from collections import deque
from typing import NamedTuple

from profiler.capture.process.threads import kernel_id

# A thread counts as busy from this share of the time.
_BUSY_SHARE = 0.2
_LOOKS_REMEMBERED = 4


class Rival(NamedTuple):
    thread: threading.Thread
    stepping_cpu_ns: int
    held_up_ns: int


class OtherThreads:
    def __init__(self) -> None:
        self._cpu_ns: dict[threading.Thread, int] = {}
        self._looked_at = time.perf_counter_ns()
        self._was_kept_waiting: deque[bool] = deque(maxlen=_LOOKS_REMEMBERED)
        self.busiest(0, 0)

    def busiest(self, stepping: int, waited_ns: float) -> Rival | None:
        """Since the last call. `waited_ns` is how long the caller has just had to wait for the lock itself."""
        now, before = time.perf_counter_ns(), self._cpu_ns
        elapsed, self._looked_at = now - self._looked_at, now
        threads = threading.enumerate()
        self._cpu_ns = {thread: _cpu_ns(thread) for thread in threads} if len(threads) > 1 else {}
        own, rival, most = 0, None, _BUSY_SHARE * elapsed
        for thread, total in self._cpu_ns.items():
            used = total - before.get(thread, 0 if before else total)
            if thread.ident == stepping:
                own = used
            elif used > most:
                rival, most = thread, used
        if rival is None:
            self._was_kept_waiting.clear()
            return None
        # A thread that works in native code leaves the lock free. One that holds it may still pass it on by luck.
        self._was_kept_waiting.append(waited_ns >= sys.getswitchinterval() * 1e9 / 2)
        # A thread that waits for the lock wakes up again and again. One that waits for something else uses no time.
        is_held_up = own > 0 and any(self._was_kept_waiting)
        return Rival(rival, own, int(max(min(elapsed - own, most), 0)) * is_held_up)


def _cpu_ns(thread: threading.Thread) -> int:
    """Linux numbers a thread's clock like this. Asking through its pthread id would crash if it has just ended."""
    try:
        return time.clock_gettime_ns(~kernel_id(thread) << 3 | 6)
    except OSError:
        return 0
