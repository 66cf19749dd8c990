"""Read a job's stacks from outside with py-spy, where that is installed and allowed."""

import os
import shutil
import subprocess
import sys

import msgspec

from profiler.user_code import Frame, Stack

_MOST_SECONDS = 5


class _Frame(msgspec.Struct):
    filename: str
    line: int
    name: str


class _Thread(msgspec.Struct):
    thread_id: int
    frames: list[_Frame]
    """Innermost first."""


def find_py_spy() -> str | None:
    """A job is often started by the path of its environment's Python, whose folder is then not on PATH."""
    return shutil.which("py-spy", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))


def read_stacks(process: int) -> dict[int, Stack]:
    """Empty without py-spy, where the kernel refuses it, and on a release of Python that it does not know."""
    program = find_py_spy()
    if program is None:
        return {}
    command = [program, "dump", "--json", "--nonblocking", "--pid", str(process)]
    try:
        output = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_MOST_SECONDS).stdout
        threads = msgspec.json.decode(output, type=list[_Thread])
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return {}
    return {
        thread.thread_id: [Frame(frame.filename, frame.line, frame.name) for frame in reversed(thread.frames)]
        for thread in threads
    }
