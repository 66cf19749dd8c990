"""Notice gevent's and eventlet's monkey-patching, beside which the profiler cannot run.

It turns our threads into greenlets, which sample nothing and hang the job when they block. A real thread that is
running at that moment breaks too, since its locks and its id change under it.

Helper processes load this file, so it must not import torch.
"""

import socket
import threading

GREEN_THREADS_MESSAGE = "The profiler needs real threads and sockets, and gevent or eventlet replaces Python's."
PATCHING_FUNCTIONS = {
    "gevent.monkey": ("patch_all", "patch_thread", "patch_socket"),
    "eventlet": ("monkey_patch",),
    "eventlet.patcher": ("monkey_patch",),
}
"""The functions that do the patching, by their module. Neither library has a hook that both share."""


def has_green_threads() -> bool:
    """Return whether Python's threads or sockets have been replaced."""
    modules = (getattr(replaceable, "__module__", None) for replaceable in (threading.get_ident, socket.socket))
    return any(str(module).startswith(("gevent", "eventlet")) for module in modules)
