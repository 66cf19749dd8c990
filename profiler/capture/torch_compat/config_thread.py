"""End the thread that Kineto starts to poll its own config file.

At exit Kineto waits for that thread. The child of a fork does not have it, and would wait for ever. Recording works
without it. Every supported release needs this.
"""

import ctypes
import functools
import os
import threading

from profiler.capture.process.threads import start_thread
from profiler.capture.torch_compat.native import native_function

_loader = native_function("_ZN9libkineto12ConfigLoader8instanceEv", ctypes.c_void_p)
_stop_thread = native_function("_ZN9libkineto12ConfigLoader10stopThreadEv")


def end_config_thread() -> bool:
    """Whether it has ended. It stays for users of Kineto's daemon or config file, whose requests it serves."""
    is_in_use = {"KINETO_USE_DAEMON", "KINETO_CONFIG"} & os.environ.keys() or os.path.exists("/etc/libkineto.conf")
    if is_in_use or not (_loader and _stop_thread):
        return False
    try:
        ending = _start_ending(os.getpid())
    except RuntimeError:  # Python starts no thread while it is exiting.
        return False
    return not ending.is_alive()


@functools.cache
def _start_ending(_process: int) -> threading.Thread:
    # Kineto's thread can miss the call to end, and then sleeps for minutes. So the job does not make the call itself.
    ending = start_thread("kineto-config", _stop_thread, ctypes.c_void_p(_loader()))
    ending.join(0.5)
    return ending
