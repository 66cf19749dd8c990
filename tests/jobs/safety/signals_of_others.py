"""Its children get signals and exit, and it installs handlers of its own. None of that may be taken for ours."""

import ctypes
import multiprocessing
import os
import signal
import sys
import time

from common import loop, make, show

from profiler.capture.private import sigterm

sigterm.TIMER_SECONDS = 0
libc = ctypes.PyDLL(None)

with make(0, 3) as prof:
    for _ in range(10):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start(), child.terminate(), child.join()
        assert child.exitcode == -signal.SIGTERM
    # A fork from native code runs no hook of Python's, so its child keeps our handler and our socket.
    # The child runs no Python, which would wait for ever if one of our threads had just asked for the GIL.
    stack = ctypes.create_string_buffer(1 << 20)
    os.waitpid(libc.clone(libc["raise"], ctypes.byref(stack, len(stack)), signal.SIGCHLD, signal.SIGTERM), 0)
    loop(prof, 4)
show(prof)

# A C exit handler that was there first runs in a child, and the child does not hang.
libc.strdup.restype = ctypes.c_void_p
libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"exit handler ran")), None)
if (pid := os.fork()) == 0:
    sys.exit(5)
assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 5

for ranks in (0, 1):  # One that listens for the signal, and one that only absorbs it.
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)
    with make(top={"profile_type": "dynamic", "ranks": ranks, "dynamic_param": {"signal": "SIGUSR1"}}):
        signal.signal(signal.SIGUSR1, print)
    assert signal.getsignal(signal.SIGUSR1) is print
