"""Call a session back when the process exits, and in the child of a fork.

Torch crashes at exit if its profiler is still running: https://github.com/pytorch/pytorch/issues/156563 .
"""

import atexit
import multiprocessing.util
import os
import signal
import threading
from collections.abc import Callable

from profiler.capture.process import sigterm
from profiler.capture.process.native_exit import skip_native_destructors_at_exit


class ProcessHooks:
    def __init__(self, at_exit: Callable[[], None], in_child: Callable[[], None]) -> None:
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
_forgetting: list[Callable[[], None]] = [sigterm.leave_in_child]
_forking = threading.local()
_children_would_hang = False


def forget_in_child(forget: Callable[[], None]) -> None:
    """For what all sessions share. It is called before any of them, which must not meet a lock that a thread held."""
    _forgetting.append(forget)


def set_children_would_hang(would_hang: bool) -> None:
    """Whether torch's C++ destructors would hang or crash in a child that is forked now."""
    global _children_would_hang
    _children_would_hang = would_hang


def _block_sigterm() -> None:
    _forking.has_blocked = sigterm.block_for_fork()


def _unblock_sigterm() -> None:
    if vars(_forking).pop("has_blocked", False):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _after_fork_in_child() -> None:
    if _children_would_hang:
        skip_native_destructors_at_exit()
    for forget in _forgetting:
        forget()
    for hooks in list(_installed):
        hooks.remove()
        hooks.in_child()
    _unblock_sigterm()


# Python cannot remove a fork hook, so there is one for the life of the process.
os.register_at_fork(before=_block_sigterm, after_in_parent=_unblock_sigterm, after_in_child=_after_fork_in_child)
