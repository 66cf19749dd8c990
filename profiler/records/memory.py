"""
What the monitor keeps of the memory of a rank and of the processes that it has started.

What the job knows of its own memory at one moment: the model's tensors, and the limit.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import inf
from statistics import median_low
from typing import Annotated, Literal

from msgspec import Meta, Struct

from profiler.records.attempt import Seconds

Bytes = Annotated[int, Meta(ge=0, le=1 << 60)]
_Address = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


class Tensors(Struct, kw_only=True):
    """On one device. Storage that several tensors share counts once, and of a sharded tensor only this rank's part."""

    weights: Bytes = 0
    gradients: Bytes = 0
    """Those that exist now."""
    trainable: Bytes = 0
    """The weights that get gradients."""
    optimizer: Bytes | None = None
    """None if no optimizer is known."""
    in_fp32: Bytes = 0
    """Of the weights."""
    is_sharded: bool = False
    whole_sizes: list[Bytes] = []
    """The sizes that the weights have before sharding."""
    storages: dict[str, list[tuple[_Address, Bytes]]] = {}
    """For `weights`, `gradients` and `optimizer`, each address and size. Only beside a trace with memory events."""


class HeldMemory(Struct, kw_only=True):
    device: str
    tensors: Tensors | None = None
    limit: Bytes | None = None
    """A device's memory, or this rank's part of what the host and its cgroups allow."""
    in_use: Bytes = 0
    """On the host, the resident size. On a device, what others and the driver take, outside torch's allocator."""
    peak: Bytes | None = None
    """Since the process began: its resident size, or what it had allocated on the device."""
    retries: Bytes = 0
    """How often the device's allocator had to give back its cache to serve a request."""


Holder = Literal["process", "shared", "workers", "children", "dev_shm", "device"]
HOLDERS: tuple[Holder, ...] = ("process", "shared", "workers", "children", "dev_shm", "device")
_PARTS = 5
# Steady growth has a third of its mean rate in each part of the time, and half of it in the last.
_MIN_OF_RATE, _MIN_OF_RATE_NOW = 1 / 3, 1 / 2


class Level(Struct, array_like=True, gc=False):
    """The bytes in use at one moment."""

    seconds: Seconds
    """Since start()."""
    step: int
    process: Bytes = 0
    shared: Bytes = 0
    """The shared memory that the process has mapped, such as batches from its workers."""
    workers: Bytes = 0
    """What the DataLoader's workers hold and share with no other process. `children` is that of all others."""
    children: Bytes = 0
    dev_shm: Bytes = 0
    """By all processes that see the same /dev/shm."""
    device: Bytes = 0

    @property
    def host(self) -> int:
        return self.process + self.shared + self.workers + self.children


class Growth(Struct):
    holder: Holder
    bytes_per_second: float
    levels: list[Bytes]
    """At even intervals, until now."""
    spare_bytes: Bytes | None = None
    """What is left of its limit. On the host, all ranks share that."""


class MemoryHistory(Struct, kw_only=True):
    chart: list[Level] = []
    """The fullest moment in each stretch of time."""
    fullest_of_late: Level | None = None
    """In the last half minute. Once a worker has been killed, the latest level no longer shows why."""
    growth: list[Growth] = []
    """What is still growing."""
    host_limit: Bytes | None = None
    """This rank's memory and all that is still free, on the host and in its cgroups."""
    dev_shm_limit: Annotated[int, Meta(ge=0)] | None = None
    """Where /dev/shm has no limit, gVisor gives a size of nearly 2**63."""
    device_limit: Bytes | None = None
    device_reserved: Bytes | None = None
    has_oom_counter: bool = False
    oom_kill_at: Seconds | None = None
    """When the cgroup's count of kills by the kernel's OOM killer last rose."""
    held_at_error: list[HeldMemory] = []


def steady_growth(levels: Sequence[Level], holder: Holder, most_slowing: float = inf) -> Growth | None:
    """Growth that shows in each part of the time, still goes on, and began at most `most_slowing` times as fast."""
    count = len(levels) - 2
    if count < 2 * _PARTS:
        return None
    points = [(getattr(level, holder), level.seconds) for level in levels]
    parts = [points[count * at // _PARTS : count * (at + 1) // _PARTS] for at in range(_PARTS)]
    floors = [*map(min, parts), median_low(points[-3:])]
    if any(later <= earlier for (_, earlier), (_, later) in pairwise(floors)):
        return None
    mean, *rates = [(b - a) / (then - when) for (a, when), (b, then) in [(floors[0], floors[-1]), *pairwise(floors)]]
    is_steady = mean > 0 and min(rates) >= _MIN_OF_RATE * mean and rates[-1] >= _MIN_OF_RATE_NOW * mean
    is_slowing = sum(rates[:2]) > most_slowing * sum(rates[-2:])
    return Growth(holder, mean, [size for size, _ in floors]) if is_steady and not is_slowing else None


def usual_drop(levels: Sequence[Level], holder: Holder) -> int:
    """How far memory falls between two samples, as it does within a step. One in ten falls further."""
    drops = sorted(getattr(before, holder) - getattr(after, holder) for before, after in pairwise(levels))
    return max(drops[len(drops) * 9 // 10], 0) if drops else 0
