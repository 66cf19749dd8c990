"""What takes one device's memory, and what batch fits in it."""

import math

from msgspec import Struct
from msgspec.structs import replace

from profiler.analysis.thresholds import USABLE_DEVICE_MEMORY, USABLE_HOST_MEMORY

PARTS = ("weights", "gradients", "optimizer", "activations", "other")


class Remedy(Struct):
    fix: str
    """`mixed_precision`, `checkpoint_modules`, `shard`, `smaller_optimizer_state` or `fused_optimizer`."""
    saved_bytes: int
    """Of the peak, at the present batch."""
    modules: str | None = None
    ranks: int | None = None


class MemoryBudget(Struct, kw_only=True):
    """The tensors on one device. The five parts add up to the peak. A figure that is not known is None."""

    device: str
    peak_bytes: int | None = None
    weights_bytes: int | None = None
    gradients_bytes: int | None = None
    optimizer_bytes: int | None = None
    activations_bytes: int | None = None
    other_bytes: int | None = None
    reused_bytes: int = 0
    """More activations at the peak, in the room that gradients take later in the step."""
    limit_bytes: int | None = None
    outside_bytes: int = 0
    """The part of the limit that tensors cannot have: the driver and other processes, or Python and its libraries."""
    batch: int | None = None
    largest_batch: int | None = None
    largest_multiple: float | None = None
    """Of the present batch."""
    reserved_bytes: int | None = None
    is_fragmented: bool = False
    process_peak_bytes: int | None = None
    """Since the process began. On the host it is the resident size, which has more than tensors."""
    remedies: list[Remedy] = []
    fullest_moments: list[tuple[int, int]] = []
    """For each moment that is the peak at some batch: the bytes that do not grow with the batch, and those that do."""
    timeline: list[tuple[float, list[int]]] = []
    """The time, and the bytes of each part then."""

    def with_limit(self, limit: int | None, outside: int) -> "MemoryBudget":
        multiple = None
        if limit and (growing := [pair for pair in self.fullest_moments if pair[1] > 0]):
            usable = (limit - outside) * (USABLE_HOST_MEMORY if self.device == "cpu" else USABLE_DEVICE_MEMORY)
            fits_at_all = all(fixed <= usable for fixed, _ in self.fullest_moments)
            multiple = min((usable - fixed) / each for fixed, each in growing) if fits_at_all else 0.0
            # What is running does fit.
            multiple = (
                max(multiple, 1.0) if (self.reserved_bytes or self.peak_bytes or 0) + outside <= limit else multiple
            )
        return replace(
            self,
            limit_bytes=limit,
            outside_bytes=outside,
            largest_multiple=multiple and math.floor(multiple * 100) / 100,
            largest_batch=None if multiple is None or not self.batch else int(multiple * self.batch),
        )
