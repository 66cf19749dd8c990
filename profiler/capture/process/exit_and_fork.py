"""Call a session back when the process exits, and in the child of a fork.

Torch crashes at exit if its profiler is still running: https://github.com/pytorch/pytorch/issues/156563 .
"""

import atexit
import multiprocessing.util
import os
from collections.abc import Callable

from profiler.capture.process.native_exit import skip_native_destructors_at_exit


class ProcessHooks:
    def __init__(self, at_exit: Callable[[], None], in_child: Callable[[], None], uses_recorder: bool) -> None:
        global _has_used_recorder
        _has_used_recorder |= uses_recorder
        self.in_child = in_child
        self._at_exit = at_exit
        atexit.register(at_exit)
        # A process that multiprocessing forked skips atexit, and runs these finalisers instead.
        is_child = multiprocessing.parent_process() is not None
        self._finaliser = multiprocessing.util.Finalize(None, at_exit, exitpriority=100) if is_child else None
        _installed.append(self)

    def remove(self) -> None:
        if self in _installed:
            _installed.remove(self)
        atexit.unregister(self._at_exit)
        if self._finaliser:
            self._finaliser.cancel()


_installed: list[ProcessHooks] = []
_has_used_recorder = False


def _after_fork_in_child() -> None:
    if _has_used_recorder:
        skip_native_destructors_at_exit()
    for hooks in list(_installed):
        hooks.remove()
        hooks.in_child()


# Python cannot remove a fork hook, so there is one for the life of the process.
os.register_at_fork(after_in_child=_after_fork_in_child)
