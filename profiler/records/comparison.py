"""What `profiler compare --command` and the processes of a job tell each other, over a socket and in a file."""

import contextlib
import fcntl
import mmap
import os
import time
from collections.abc import Iterator

from msgspec import Struct

SOCKET_NAME = "socket"
LOSS_STEPS = 10


class LaunchOrders(Struct):
    """In the environment of one launch."""

    folder: str
    """It has the socket, and the file of the job's clock."""
    on_forward: bool
    only: str | None
    will_capture: bool


class Turn(Struct):
    steps: int
    capture_to: str | None = None


class Report(Struct, kw_only=True):
    """From each process that steps: after its first step, and after each turn. It then waits for the next."""

    process: int
    process_group: int
    ranks_on_host: int
    step_ends_ns: list[int]
    """Monotonic times. The last is when the device had finished too."""
    losses: list[float | None]
    """Of the first steps."""
    peak_device_bytes: int | None
    group_timeout_seconds: float | None
    has_busy_threads: bool
    """Other threads are running the user's code."""


class JobClock:
    """A clock that runs only in a job's turns. It is one number in a file, so that it changes all at once.

    While the job runs, that is how far the clock is behind the monotonic one. Otherwise it is minus its reading.
    """

    def __init__(self, folder: str) -> None:
        self._file = open(os.path.join(folder, "clock"), "ab+", buffering=0)  # noqa: SIM115
        self._file.truncate(8)
        self._word = memoryview(mmap.mmap(self._file.fileno(), 8)).cast("q")

    def running_ns(self) -> int:
        word = self._word[0]
        return -word if word < 0 else time.monotonic_ns() - word

    def resume(self) -> None:
        self._word[0] = time.monotonic_ns() - self.running_ns()

    def stop(self, patience_seconds: float) -> None:
        """Returns once the fetches that have begun are over, so that they take nothing from another job's turn."""
        self._word[0], until = -self.running_ns(), time.monotonic() + patience_seconds
        while time.monotonic() < until:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(self._file, fcntl.LOCK_UN)
                return
            time.sleep(0.001)

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """It begins only while the job runs."""
        while self._word[0] < 0:
            time.sleep(0.001)
        fcntl.flock(self._file, fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def close(self) -> None:
        self._file.close()
