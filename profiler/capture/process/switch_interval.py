"""Shorten the time for which a thread may keep the GIL from another.

With Python's 5 ms, a sampler would never get the lock inside a shorter stretch of Python. Beside other busy threads the
interval decides how fast the job runs, so the sampler then puts it back.
"""

import sys

_SHORT_SECONDS = 0.0005


class SwitchInterval:
    def __init__(self) -> None:
        self._original: float | None = None
        self._ours = 0.0

    def shorten(self) -> None:
        if self._original is None and (original := sys.getswitchinterval()) > _SHORT_SECONDS:
            self._original = original
            sys.setswitchinterval(_SHORT_SECONDS)
            self._ours = sys.getswitchinterval()

    def restore(self) -> None:
        original, self._original = self._original, None
        if original is not None and sys.getswitchinterval() == self._ours:
            # Python rounds down to whole microseconds.
            sys.setswitchinterval(original + 1e-7)
