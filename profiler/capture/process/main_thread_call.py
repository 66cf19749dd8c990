"""Have the main thread run a function between two of its bytecodes, as it would a signal handler."""

import contextlib
import ctypes
from collections import deque
from collections.abc import Callable


class _Calls:
    """Python wants a C function. Its own test of truth is one, and it passes on an exception such as Ctrl-C's."""

    def __init__(self) -> None:
        self.waiting: deque[Callable[[], None]] = deque(maxlen=1)

    def __bool__(self) -> bool:
        action = None
        with contextlib.suppress(IndexError):
            action = self.waiting.pop()
        if action:
            action()
        return False


_calls = _Calls()


def call_on_main_thread(action: Callable[[], None]) -> None:
    """It replaces an action that has not run yet. While the main thread is in native code, none runs."""
    is_asked = bool(_calls.waiting)
    _calls.waiting.append(action)
    if not is_asked and ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(_calls)):
        _calls.waiting.clear()
