"""What NVML says of one GPU beside the others."""

import math
from statistics import median
from typing import NamedTuple

from profiler.analysis import thresholds
from profiler.records.monitor_record import GpuHealth, Throttle


class GpuAnomaly(NamedTuple):
    throttle: Throttle | None
    is_shared: bool
    usual_clock_mhz: int | None
    is_behind: bool
    """Its clock is lower than theirs."""


def set_apart(gpu: GpuHealth, others: list[GpuHealth]) -> GpuAnomaly:
    """Only what sets a GPU apart from the others can explain that it is slower."""
    usual = int(median([one.clock_mhz for one in others if one.clock_mhz] or [0]))
    is_behind = usual >= (1 + thresholds.RUN_TO_RUN_NOISE) * (gpu.clock_mhz or math.inf)
    own = (why for why in gpu.throttled_by if is_behind or not any(why in one.throttled_by for one in others))
    is_shared = gpu.other_processes > median([one.other_processes for one in others] or [0])
    return GpuAnomaly(next(own, None), is_shared, usual or None, is_behind)
