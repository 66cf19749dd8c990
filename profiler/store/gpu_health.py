"""What NVML says of a rank's GPU over the last minute."""

from typing import Literal

from msgspec import Struct

Throttle = Literal["heat", "power_brake", "hardware", "power", "settings"]


class GpuHealth(Struct, kw_only=True, gc=False):
    index: int
    """As nvidia-smi numbers it."""
    clock_mhz: int | None = None
    """The median of its SMs' clock."""
    max_clock_mhz: int | None = None
    throttled_by: list[Throttle] = []
    """In half of the samples or more. The gravest comes first."""
    temperature: int | None = None
    watts: int | None = None
    limit_watts: int | None = None
    memory_errors: int = 0
    """That could not be corrected, since the driver was loaded."""
    other_processes: int = 0
