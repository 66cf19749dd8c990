"""Have the main thread run a function between two of its bytecodes, as it would a signal handler."""

import ctypes
from collections.abc import Callable


class _Call:
    """Python wants a C function. Its own test of truth is one, and it passes on an exception such as Ctrl-C's."""

    action: Callable[[], None] | None = None

    def __bool__(self) -> bool:
        try:
            if self.action:
                self.action()
        finally:
            self.action = None
        return False


_call = _Call()


def call_on_main_thread(action: Callable[[], None]) -> None:
    """While the main thread is in native code, it does not run. It is dropped while an earlier one is not over.

    Python cannot run one such call inside another. Under a profile function, 3.11 would keep trying for ever.
    """
    if _call.action is None:
        _call.action = action
        if ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(_call)):
            _call.action = None
