"""What is recorded of a rank's memory, and the test for memory that grows steadily.

`HeldMemory` is what the job knows of its own memory at one moment: the model's tensors, and the limit. `MemoryHistory`
is what the monitor keeps of the memory of a rank, and of the processes that it has started, over the whole run.
"""

from collections.abc import Sequence
from itertools import pairwise
from math import inf
from statistics import median_low
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from profiler.records.attempt import Seconds

Bytes = Annotated[int, Meta(ge=0, le=1 << 60)]
_Address = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
_Point = tuple[int, float]
"""A size in bytes, and its time in seconds. Points compare by their size."""

Holder = Literal["process", "shared", "workers", "children", "dev_shm", "device"]
"""What can hold memory. Each is a field of `Level`."""
HOLDERS: tuple[Holder, ...] = get_args(Holder)

_PERIODS = 5
"""Growth is judged over this many periods, which have equal numbers of levels."""
_MIN_LEVELS_IN_PERIOD = 2
_LATEST_LEVELS = 3
"""The present size is the median of this many levels, so that one odd sample does not decide."""
# Steady growth has a third of its mean rate in each period, and half of it in the last.
_MIN_SHARE_OF_RATE = 1 / 3
_MIN_SHARE_OF_RATE_NOW = 1 / 2
_COMPARED_PERIODS = 2
"""To see whether growth is slowing, this many of the first periods are set against as many of the last."""
_USUAL_DROP_PERCENTILE = 90
"""One drop in ten is larger than the usual drop."""


class Tensors(Struct, kw_only=True):
    """The bytes of the model's and the optimizer's tensors on one device.

    Storage that several tensors share counts once, and of a sharded tensor only this rank's part counts.
    """

    weights: Bytes = 0
    gradients: Bytes = 0
    """The gradients that exist at this moment."""
    trainable: Bytes = 0
    """The weights that get gradients."""
    optimizer: Bytes | None = None
    """The optimizer's state, or None if no optimizer is known."""
    in_fp32: Bytes = 0
    """The weights that are in fp32."""
    is_sharded: bool = False
    whole_sizes: list[Bytes] = []
    """The sizes that the weights have before sharding."""
    storages: dict[str, list[tuple[_Address, Bytes]]] = {}
    """For `weights`, `gradients` and `optimizer`, each address and size. Only a trace with memory events gets them."""


class HeldMemory(Struct, kw_only=True):
    """The memory of one device, or of the host, at one moment."""

    device: str
    tensors: Tensors | None = None
    limit: Bytes | None = None
    """A device's memory, or this rank's part of what the host and its cgroups allow."""
    in_use: Bytes = 0
    """On the host, the resident size. On a device, what others and the driver take, outside torch's allocator."""
    peak: Bytes | None = None
    """The most since the process began: its resident size, or what it had allocated on the device."""
    retries: Bytes = 0
    """How often the device's allocator had to give back its cache to serve a request."""


class Level(Struct, array_like=True, gc=False):
    """The bytes in use at one moment."""

    seconds: Seconds
    """The time since start()."""
    step: int
    process: Bytes = 0
    shared: Bytes = 0
    """The shared memory that the process has mapped, such as batches from its workers."""
    workers: Bytes = 0
    """What the DataLoader's workers hold and share with no other process."""
    children: Bytes = 0
    """The same for all other processes that the rank has started."""
    dev_shm: Bytes = 0
    """What is used of /dev/shm, by all processes that see the same one."""
    device: Bytes = 0

    @property
    def host(self) -> int:
        """What the rank and its processes take of the host's memory."""
        return self.process + self.shared + self.workers + self.children


class Growth(Struct):
    """Memory that keeps growing."""

    holder: Holder
    bytes_per_second: float
    levels: list[Bytes]
    """Its size at even intervals, until now."""
    spare_bytes: Bytes | None = None
    """What is left of its limit. On the host, all ranks share that."""


class MemoryHistory(Struct, kw_only=True):
    """A rank's memory over a monitored run, with its limits."""

    chart: list[Level] = []
    """The fullest moment in each stretch of time."""
    fullest_of_late: Level | None = None
    """The fullest moment in the last half minute. Once a worker is killed, the latest level no longer shows why."""
    growth: list[Growth] = []
    """What is still growing."""
    host_limit: Bytes | None = None
    """This rank's memory and all that is still free, on the host and in its cgroups."""
    dev_shm_limit: Annotated[int, Meta(ge=0)] | None = None
    """It has no upper bound, since gVisor gives a size of nearly 2**63 where /dev/shm has no limit."""
    device_limit: Bytes | None = None
    device_reserved: Bytes | None = None
    has_oom_counter: bool = False
    """The cgroup's count of kills by the kernel's OOM killer can be read."""
    oom_kill_at: Seconds | None = None
    """When that count last rose."""
    held_at_error: list[HeldMemory] = []
    """What held the memory when the job ran out of it."""


def steady_growth(levels: Sequence[Level], holder: Holder, max_slowing: float = inf) -> Growth | None:
    """Return the growth of a holder's memory, if it shows in each period of the time and still goes on.

    Growth that began more than `max_slowing` times as fast as it ends does not count. Each period is judged by its
    lowest level, so that memory which comes and goes within a step plays no part.
    """
    # The periods end with the first of the latest levels.
    count = len(levels) - (_LATEST_LEVELS - 1)
    if count < _MIN_LEVELS_IN_PERIOD * _PERIODS:
        return None
    points: list[_Point] = [(getattr(level, holder), level.seconds) for level in levels]
    edges = [count * period // _PERIODS for period in range(_PERIODS + 1)]
    floors = [min(points[start:end]) for start, end in pairwise(edges)]
    floors.append(median_low(points[-_LATEST_LEVELS:]))
    if any(later <= earlier for (_, earlier), (_, later) in pairwise(floors)):
        return None

    mean_rate = _bytes_per_second(floors[0], floors[-1])
    rates = [_bytes_per_second(before, after) for before, after in pairwise(floors)]
    grows_throughout = mean_rate > 0 and min(rates) >= _MIN_SHARE_OF_RATE * mean_rate
    still_grows = rates[-1] >= _MIN_SHARE_OF_RATE_NOW * mean_rate
    is_slowing = sum(rates[:_COMPARED_PERIODS]) > max_slowing * sum(rates[-_COMPARED_PERIODS:])
    if grows_throughout and still_grows and not is_slowing:
        return Growth(holder, mean_rate, [size for size, _ in floors])
    return None


def usual_drop(levels: Sequence[Level], holder: Holder) -> int:
    """Return how far a holder's memory falls between two samples, as it does within a step."""
    drops = sorted(getattr(before, holder) - getattr(after, holder) for before, after in pairwise(levels))
    if not drops:
        return 0
    drop: int = drops[len(drops) * _USUAL_DROP_PERCENTILE // 100]
    return max(drop, 0)


def _bytes_per_second(before: _Point, after: _Point) -> float:
    bytes_before, seconds_before = before
    bytes_after, seconds_after = after
    return (bytes_after - bytes_before) / (seconds_after - seconds_before)
