"""What `profiler compare --command` and the processes of a job tell each other.

The job gets its `LaunchOrders` in an environment variable. After that, `Report`s and `Turn`s go back and forth over a
Unix socket. The job's DataLoader workers follow its turns through a `JobClock`, which is a file.
"""

import contextlib
import fcntl
import mmap
import os
import time
from collections.abc import Iterator

from msgspec import Struct

from profiler.records.step_on import StepChoice, StepEnd

SOCKET_NAME = "socket"
LOSS_STEPS = 10
"""The losses of this many first steps are compared."""

_CLOCK_NAME = "clock"
_CLOCK_BYTES = 8
_POLL_SECONDS = 0.001


class LaunchOrders(Struct):
    """What the processes of one launch find in their environment."""

    folder: str
    """It has the socket, and the file of the job's clock."""
    step_on: StepChoice
    only: str | None
    """The value of --only, which names the one optimizer or model whose calls count."""
    will_capture: bool
    """Whether this launch is for captures, and not for timing."""


class Turn(Struct):
    """Permission for a process to make some more steps."""

    steps: int
    capture_to: str | None = None
    """The folder for a capture of this turn, if one is wanted."""


class Report(Struct, kw_only=True):
    """What each process that steps sends after its first step, and after each turn. It then waits for the next."""

    process: int
    """The id of the process."""
    process_group: int
    ranks_on_host: int
    step_ends_ns: list[int]
    """When each step ended, on the monotonic clock. The last time is when the GPU had finished too."""
    losses: list[float | None]
    """The losses of the first steps."""
    peak_device_bytes: int | None
    group_timeout_seconds: float | None
    """The shortest timeout among the process groups of torch.distributed."""
    has_busy_threads: bool
    """Whether other threads are running the user's code."""
    step_on: StepEnd | None = None
    """What has ended the steps, unless the script calls step() itself."""


class JobClock:
    """A clock that runs only in a job's turns, and that several processes share.

    It is one number in a file, so that it changes all at once. While the job runs, that number is how far the clock is
    behind the monotonic one. While the job is stopped, it is the clock's reading, negated. Each fetch of a DataLoader's
    worker holds a shared lock on the file.
    """

    def __init__(self, folder: str) -> None:
        self._file = open(os.path.join(folder, _CLOCK_NAME), "ab+", buffering=0)  # noqa: SIM115
        self._file.truncate(_CLOCK_BYTES)
        self._shared_number = memoryview(mmap.mmap(self._file.fileno(), _CLOCK_BYTES)).cast("q")

    def running_ns(self) -> int:
        """Return the clock's reading."""
        number = self._shared_number[0]
        if number < 0:
            return -number
        return time.monotonic_ns() - number

    def resume(self) -> None:
        self._shared_number[0] = time.monotonic_ns() - self.running_ns()

    def stop(self, timeout_seconds: float) -> None:
        """Stop the clock, and wait for the fetches that have begun, so that they take nothing from another's turn."""
        self._shared_number[0] = -self.running_ns()
        deadline = time.monotonic() + timeout_seconds
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                fcntl.flock(self._file, fcntl.LOCK_UN)
                return
            time.sleep(_POLL_SECONDS)

    @contextlib.contextmanager
    def fetching(self) -> Iterator[None]:
        """Wait until the job runs, and then mark the block as a fetch, which `stop` waits for."""
        while self._shared_number[0] < 0:
            time.sleep(_POLL_SECONDS)
        fcntl.flock(self._file, fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def close(self) -> None:
        self._file.close()
