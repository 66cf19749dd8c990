"""Tell from its stack that a worker of a pool or of Ray has nothing to do. That is no hang, and no slow step."""

import re

from profiler.common.stacks import Stack

# Each of these functions is a worker's loop, which takes a task and runs it.
_POOL_FILES = re.compile(r".*/(multiprocessing/pool|concurrent/futures/process|loky/process_executor)\.py$")
_POOL_LOOPS = ("worker", "_process_worker")
_QUEUE_FILES = re.compile(r".*/(multiprocessing|loky/backend)/queues\.py$")
# Ray waits in native code, directly below this function.
_RAY_FILE = "/ray/_private/worker.py"
_RAY_LOOP = "main_loop"


def awaits_a_task(stack: Stack) -> bool:
    """Return whether a worker's own loop is waiting for its next task. A task that waits does not count."""
    if stack and stack[-1].function == _RAY_LOOP and stack[-1].file.endswith(_RAY_FILE):
        return True
    # A pool may be forked by another pool's task, so only the innermost loop counts.
    for depth in reversed(range(len(stack) - 1)):
        frame = stack[depth]
        if frame.function in _POOL_LOOPS and _POOL_FILES.match(frame.file):
            called = stack[depth + 1]
            return called.function == "get" and _QUEUE_FILES.match(called.file) is not None
    return False


def is_idle_thread_of_ray(stack: Stack) -> bool:
    """Return whether a thread of a threaded or an async actor is between two calls."""
    return not stack or stack[-1].function in ("select", "run_forever")
