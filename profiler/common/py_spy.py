"""Find and run py-spy, which reads the stacks of a Python process from outside. The watcher and `attach` use it.

It always runs with `--nonblocking`, so that it only reads the process's memory, and never pauses it.
"""

import os
import re
import shutil
import signal
import site
import subprocess
import sys
from typing import Literal, NamedTuple

import msgspec

from profiler.common.stacks import Location, Stack

Failure = Literal["missing", "refused", "version", "other"]

_TIMEOUT_SECONDS = 5
_FAILURE_OF_MESSAGE: dict[str, Failure] = {
    r"(?i)permission denied|operation not permitted": "refused",
    r"Unsupported (free-threaded )?version": "version",
}
# A line of a recording is `thread (ID): NAME;FUNCTION (FILE:LINE);... COUNT`.
_RECORDED_LINE = re.compile(r"thread \((?P<id>\w+)\)(?:: (?P<name>.*?))?;(?P<frames>[^; ]+ \(.*\)) (?P<samples>\d+)")
_RECORDED_FRAME = re.compile(r"(?P<function>[^;]+?) \((?P<file>.*?)(?::(?P<line>-?\d+))?\)(?:;|$)")


class PySpyError(Exception):
    """py-spy has not read the process. The message is its own."""

    def __init__(self, failure: Failure, message: str) -> None:
        super().__init__(message)
        self.failure = failure


class _Frame(msgspec.Struct):
    filename: str
    line: int
    name: str


class DumpedThread(msgspec.Struct):
    """A thread at one moment."""

    thread_id: int
    """Python's id."""
    frames: list[_Frame]
    """The innermost comes first."""
    thread_name: str | None = None
    os_thread_id: int | None = None
    """The kernel's id, as the process itself sees it. Python 3.10 does not keep it."""
    active: bool = True
    """Whether it runs or is ready to. Without the kernel's id, this is a guess."""
    owns_gil: bool = False

    @property
    def id(self) -> int:
        """The id that a recording has for this thread."""
        return self.os_thread_id or self.thread_id

    def stack(self) -> Stack:
        return [_location(frame.filename, frame.line, frame.name) for frame in reversed(self.frames)]


class RecordedStack(NamedTuple):
    thread: int
    thread_name: str | None
    stack: Stack
    samples: int


def find_py_spy() -> str | None:
    """Return the path of py-spy, if it is installed.

    A job is often started by the path of its environment's Python, whose folder is then not on PATH.
    """
    folders = [os.path.dirname(sys.executable), *os.get_exec_path(), os.path.join(site.getuserbase(), "bin")]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def dump_threads(pid: int) -> list[DumpedThread]:
    """Return the threads of a process as they are now, the oldest last. Raises PySpyError."""
    command = _command("dump", pid, "--json")
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_SECONDS)
        if result.returncode:
            raise _error_from(result.stderr.decode(errors="replace"))
        return msgspec.json.decode(result.stdout, type=list[DumpedThread])
    except (OSError, ValueError, msgspec.DecodeError, subprocess.TimeoutExpired) as error:
        raise PySpyError("other", str(error)) from error


class Recording:
    """A py-spy that counts the stacks of a process's threads. A sample costs it far less than a dump does."""

    def __init__(self, pid: int, samples_per_second: int, max_seconds: int, only_with_gil: bool = False) -> None:
        """After `max_seconds` it ends by itself, even if we have been killed. Raises PySpyError or OSError."""
        self._output = os.memfd_create("py-spy")
        options = [
            "--format=raw",
            "--gil" if only_with_gil else "--idle",
            "--threads",
            f"--rate={samples_per_second}",
            f"--duration={max_seconds}",
            f"--output=/proc/self/fd/{self._output}",
        ]
        try:
            self._process = subprocess.Popen(
                _command("record", pid, *options),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[self._output],
            )
        except BaseException:
            os.close(self._output)
            raise

    def ask_to_stop(self) -> None:
        self._process.send_signal(signal.SIGINT)

    def finish(self) -> list[RecordedStack]:
        """Wait for it to stop, and return what it has counted. That is nothing if it has failed."""
        try:
            self._process.wait(_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        with open(self._output, encoding="utf-8", errors="replace") as output:
            return parse_recording(output.read())


def parse_recording(text: str) -> list[RecordedStack]:
    """Return the stacks in py-spy's raw format. Threads that have no Python frames are left out."""
    stacks = []
    for line in text.splitlines():
        match = _RECORDED_LINE.fullmatch(line)
        if match:
            frames = _RECORDED_FRAME.finditer(match["frames"])
            stack = [_location(frame["file"], int(frame["line"] or 0), frame["function"]) for frame in frames]
            stacks.append(RecordedStack(int(match["id"], 0), match["name"], stack, int(match["samples"])))
    return stacks


def _command(action: str, pid: int, *options: str) -> list[str]:
    program = find_py_spy()
    if program is None:
        raise PySpyError("missing", "py-spy is not installed")
    return [program, action, "--nonblocking", "--full-filenames", f"--pid={pid}", *options]


def _location(file: str, line: int, qualified_name: str) -> Location:
    """Name the function without its class, as stacks from inside a job do."""
    return Location(file, line, qualified_name.rpartition(".")[2])


def _error_from(output: str) -> PySpyError:
    message = output.strip().partition("\n")[0].removeprefix("Error: ")
    for pattern, failure in _FAILURE_OF_MESSAGE.items():
        if re.search(pattern, output):
            return PySpyError(failure, message)
    return PySpyError("other", message)
