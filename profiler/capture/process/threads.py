"""Which thread this is, and a hook for the end of one.

Torch crashes if a recording is stopped from another thread (https://github.com/pytorch/pytorch/issues/64795), so a
thread that ends must stop its own.
"""

import os
import threading
from collections.abc import Callable


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class AtThreadExit:
    """Kept in thread-local storage, it is finalised on its own thread as that thread ends."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action
        self._owner = (os.getpid(), threading.get_ident())

    def __del__(
        self, getpid: Callable[[], int] = os.getpid, get_ident: Callable[[], int] = threading.get_ident
    ) -> None:
        # The defaults keep these reachable while the interpreter shuts down.
        if self._owner == (getpid(), get_ident()):
            self._action()
