"""What `profiler compare --command` and the processes of a job tell each other, over a socket."""

from msgspec import Struct

SOCKET_NAME, WAITED_NAME = "socket", "waited"
LOSS_STEPS = 10


class LaunchOrders(Struct):
    """In the environment of one launch."""

    folder: str
    """It has the socket, and a file with the nanoseconds for which the launch has been stopped so far."""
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
