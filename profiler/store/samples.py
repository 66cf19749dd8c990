"""Samples of a job's Python stacks, as they are published with its trace."""

from msgspec import Struct, field

NO_STACK = -1


class Frame(Struct, array_like=True, gc=False):
    """A stack is the index of its innermost frame. A frame comes after its caller."""

    caller: int
    file: int
    line: int
    function: str


class Stacks(Struct):
    files: list[str] = []
    is_user_file: list[bool] = []
    frames: list[Frame] = []


class LoaderWait(Struct, array_like=True, gc=False):
    """A sample at which the thread was waiting for a DataLoader's workers."""

    sample: int
    batch: int
    """Counted from the start of the epoch."""
    workers: int
    busy_workers: int | None
    """None if no worker answered."""
    stack: int
    """Of the worker whose batch is next."""


class BusyThread(Struct, array_like=True, gc=False):
    """The other Python thread that worked most since the sample before."""

    sample: int
    name: str
    stack: int
    stepping_cpu_ns: int
    """What the sampled thread used meanwhile."""
    held_up_ns: int
    """How long the sampled thread waited for the GIL meanwhile."""


class Samples(Struct):
    """Of the thread that steps."""

    began_ns: int = 0
    """Unix time."""
    after_ns: list[int] = []
    weight_ns: list[int] = []
    """How much time each stands for."""
    stack: list[int] = []
    stacks: Stacks = field(default_factory=Stacks)
    loop_stack: int = NO_STACK
    """From where step() was called."""
    loader_waits: list[LoaderWait] = []
    busy_threads: list[BusyThread] = []
