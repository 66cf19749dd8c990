"""What happens after Python has shut down, inside the C library's exit(). It needs glibc's on_exit."""

import contextlib
import ctypes
import os


def write_exit_status_to(path: str) -> None:
    """Call this from an exit handler. on_exit passes the status and one pointer, which is just what fputc takes."""
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        if file := ctypes.c_void_p(libc.fopen(os.fsencode(path), b"we")):
            libc.setbuf(file, None)
            libc.on_exit(libc.fputc, file)


def skip_native_destructors_at_exit() -> None:
    """Exit with the same status once Python has shut down, without running C++ destructors.

    In a forked child, torch's would wait for ever for a thread that only the parent has. With a recording that
    could not be stopped, they crash.
    """
    with contextlib.suppress(OSError, AttributeError):
        libc = ctypes.CDLL(None)
        libc.on_exit(libc["_exit"], None)
        libc["__cxa_atexit"](libc.fflush, None, None)
