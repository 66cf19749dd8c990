"""Change how a process that could not otherwise end cleanly exits."""

import contextlib
import ctypes


def skip_native_destructors_at_exit() -> None:
    """Exit with the same status once Python has shut down, without running C++ destructors.

    In a forked child, torch's would wait for ever for a thread that only the parent has. With a recording that
    could not be stopped, they crash. Needs glibc's on_exit, which passes the status to its handler.
    """
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)
