"""What NVML says of one GPU beside the others: why it is slower, or that it is unwell."""

import math
from statistics import median
from typing import NamedTuple

from profiler.analysis import thresholds
from profiler.common.units import counted
from profiler.records.monitor_record import GpuHealth, MonitorRecord, Throttle

_MAX_WARNINGS = 4
_MAX_COMPARED_GPUS = 32
"""Each GPU is set against about this many others, so that a large job takes no quadratic time."""
_USUAL_THROTTLES = ("power", "settings")
"""Busy GPUs often all run at their power limit or at a set clock, so these only count where they set one apart."""

_THROTTLE_CLAUSES = {
    "heat": "is throttled by heat",
    "power_brake": "is throttled by its power supply",
    "hardware": "is throttled by its hardware",
    "power": "is throttled by its power limit",
    "settings": "is held to a set clock",
}
_THROTTLE_ADVICE = {
    "heat": "Check that GPU's cooling, or take its host out of the job.",
    "power": "Give that GPU the others' power limit, with nvidia-smi --power-limit.",
    "settings": "Give that GPU the others' clocks, with nvidia-smi --reset-applications-clocks.",
}
_TAKE_OUT = "Take that host out of the job, and have the GPU checked."


class GpuAnomaly(NamedTuple):
    """What sets a GPU apart from the others. Only that can explain why it is slower."""

    throttle: Throttle | None = None
    is_shared: bool = False
    """It has more processes than the others."""
    usual_clock_mhz: int | None = None
    has_lower_clock: bool = False

    def describe(self, gpu: GpuHealth) -> list[str]:
        lines = []
        if self.throttle:
            lines.append(f"GPU {gpu.index} {_THROTTLE_CLAUSES[self.throttle]}.")
        if self.is_shared:
            lines.append(f"GPU {gpu.index} is shared with other processes.")
        return lines

    def evidence(self, gpu: GpuHealth) -> list[str]:
        figures = []
        if gpu.clock_mhz and self.usual_clock_mhz:
            figures.append(f"{gpu.clock_mhz:,} MHz, where the others run at {self.usual_clock_mhz:,}")
        elif gpu.clock_mhz:
            figures.append(f"{gpu.clock_mhz:,} MHz")
        if gpu.temperature:
            figures.append(f"{gpu.temperature} degrees Celsius")
        if gpu.watts and gpu.limit_watts:
            figures.append(f"{gpu.watts} of {gpu.limit_watts} W")
        return [f"NVML has GPU {gpu.index} at {'; '.join(figures)}."] if figures else []

    def advice(self) -> str:
        if self.throttle:
            return _THROTTLE_ADVICE.get(self.throttle, _TAKE_OUT)
        if self.is_shared:
            return "Move the other processes off that GPU. nvidia-smi lists them."
        if self.usual_clock_mhz:
            return f"NVML shows no throttling that sets that GPU apart. {_TAKE_OUT}"
        return (
            "Check that GPU for throttling and for other processes, with nvidia-smi, or take its host out of the job."
        )


def find_anomaly(gpu: GpuHealth, others: list[GpuHealth]) -> GpuAnomaly:
    usual_clock_mhz = int(median([other.clock_mhz for other in others if other.clock_mhz] or [0]))
    has_lower_clock = usual_clock_mhz >= (1 + thresholds.RUN_TO_RUN_NOISE) * (gpu.clock_mhz or math.inf)
    throttles_of_others = {throttle for other in others for throttle in other.throttled_by}
    throttles = [throttle for throttle in gpu.throttled_by if has_lower_clock or throttle not in throttles_of_others]
    return GpuAnomaly(
        throttle=throttles[0] if throttles else None,
        is_shared=gpu.other_processes > median([other.other_processes for other in others] or [0]),
        usual_clock_mhz=usual_clock_mhz or None,
        has_lower_clock=has_lower_clock,
    )


def warn_of_unwell_gpus(records: list[MonitorRecord], blamed_ranks: set[int]) -> list[str]:
    """Return a warning for each GPU with a fault. The finding on a blamed rank has all but its memory errors."""
    gpus = [record.gpu for record in records if record.gpu]
    compared = gpus[:: max(len(gpus) // _MAX_COMPARED_GPUS, 1)]
    warnings = []
    for record in records:
        gpu = record.gpu
        if gpu is None or (record.rank in blamed_ranks and not gpu.memory_errors):
            continue
        others = [other for other in compared if other is not gpu]
        if faults := _faults(gpu, find_anomaly(gpu, others or [gpu])):
            warnings.append(f"GPU {gpu.index} of rank {record.rank} {' and '.join(faults)}.")
    return warnings[:_MAX_WARNINGS]


def _faults(gpu: GpuHealth, anomaly: GpuAnomaly) -> list[str]:
    faults = []
    grave_throttles = [throttle for throttle in gpu.throttled_by if throttle not in _USUAL_THROTTLES]
    if grave_throttles:
        faults.append(_THROTTLE_CLAUSES[grave_throttles[0]])
    elif anomaly.throttle and anomaly.has_lower_clock:
        faults.append(_THROTTLE_CLAUSES[anomaly.throttle])
    if anomaly.is_shared:
        faults.append("is shared with other processes")
    if gpu.memory_errors:
        faults.append(f"has had {counted(gpu.memory_errors, 'memory error')} that could not be corrected")
    return faults
