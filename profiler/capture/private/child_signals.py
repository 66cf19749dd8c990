"""Note the signals that a job sends to its own children, so that their watchers do not take that for a failure.

The kernel does not tell a third process who has sent a signal. Before Linux 6.15, it does not even keep which one it
was once the parent has waited for the child, as a pool does at once.
"""

import functools
import multiprocessing.popen_fork
import subprocess
from collections.abc import Callable
from typing import Any

from profiler.capture.guard import Guard, patch
from profiler.records.script import inherited_script

# Each terminate() and kill() goes through one of these methods, and so does the end of a daemon process.
_SENDERS = ((multiprocessing.popen_fork.Popen, "_send_signal"), (subprocess.Popen, "send_signal"))


def note_signals_to_children() -> None:
    """From now on, leave a note in the script's folder before a child that is profiled is sent a signal."""
    script = inherited_script()
    if script is None:
        return
    for owner, name in _SENDERS:
        if hasattr(owner, name):
            patch(owner, name, _noting(getattr(owner, name), script.note_signal))


def _noting(send: Callable[[Any, int], None], note: Callable[[int, int], None]) -> Callable[[Any, int], None]:
    guard = Guard("Noting a signal to a child")

    @functools.wraps(send)
    def send_signal(self: Any, sig: int) -> None:
        guard.run(lambda: note(self.pid, int(sig)))
        send(self, sig)

    return send_signal
