"""A signal has two handlers: the one in Python's table, and the native one that the kernel calls.

`signal.signal` replaces both. That would remove a native one of the job's, such as `faulthandler.register` installs.
"""

import _signal
import ctypes
from typing import Any

# SA_RESETHAND: the kernel puts the default action back as it delivers the signal.
ONE_SHOT = 0x80000000
_sigaction = ctypes.PyDLL(None).sigaction


class Action(ctypes.Structure):
    """C's `struct sigaction`. A new one is the default action."""

    _fields_ = [
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_ubyte * 128),
        ("flags", ctypes.c_uint),
        ("restorer", ctypes.c_void_p),
    ]


def swap_action(number: int, new: Action | None = None) -> Action:
    """Returns the action as it was. From any thread."""
    old = Action()
    _sigaction(number, new and ctypes.byref(new), ctypes.byref(old))
    return old


def python_handler(number: int) -> Any:
    """The very object, where `signal.getsignal` turns an integer into a constant."""
    return _signal.getsignal(number)


def set_python_handler(number: int, handler: Any) -> None:
    """In place of another Python function. The native action stays as it is. On the main thread."""
    action = swap_action(number)
    _signal.signal(number, handler)
    swap_action(number, action)


def set_both_handlers(number: int, handler: Any) -> Action:
    """Like `signal.signal`, which would take a handler that is an integer for a constant. Returns the new action."""
    _signal.signal(number, handler)
    return swap_action(number)
