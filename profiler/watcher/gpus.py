"""Read the GPU's clocks, throttling, power, errors and processes from NVML."""

import threading
import time
from collections import deque
from collections.abc import Callable
from statistics import median_low
from types import ModuleType
from typing import NamedTuple, TypeVar

from profiler.records.monitor_record import GpuHealth, Throttle

# The clock and the throttling are judged over the last minute.
_READ_INTERVAL_SECONDS = 5.0
_KEPT_READINGS = 12
# A reason for throttling is reported if it shows in this share of the readings.
_THROTTLED_SHARE = 0.5
# These are the bits of nvmlDeviceGetCurrentClocksEventReasons. A hardware slowdown also comes with the two before it.
_THROTTLE_BITS: dict[Throttle, int] = {
    "heat": 0x60,
    "power_brake": 0x80,
    "hardware": 0x08,
    "power": 0x04,
    "settings": 0x02,
}

_Answer = TypeVar("_Answer")


class _Reading(NamedTuple):
    clock_mhz: int | None
    throttle_bits: int


class GpuWatch:
    """Keeps `health` up to date. NVML can block, so this has a thread of its own."""

    def __init__(self, uuid: str) -> None:
        self.health: GpuHealth | None = None
        self._uuid = uuid
        self._readings: deque[_Reading] = deque(maxlen=_KEPT_READINGS)
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        import pynvml

        try:
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            while True:
                self.health = self._read(pynvml, handle)
                time.sleep(_READ_INTERVAL_SECONDS)
        except pynvml.NVMLError:
            # There is no NVIDIA driver, or it does not know this device, as with a MIG slice.
            return

    def _read(self, nvml: ModuleType, handle: object) -> GpuHealth:
        def ask(query: Callable[..., _Answer], *arguments: int) -> _Answer | None:
            """Return NVML's answer, or None if it has none. Cards and containers differ in what they tell."""
            try:
                return query(handle, *arguments)
            except nvml.NVMLError:
                return None

        clock_mhz = ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM)
        throttle_bits = ask(nvml.nvmlDeviceGetCurrentClocksEventReasons) or 0
        self._readings.append(_Reading(clock_mhz, throttle_bits))
        clocks = [reading.clock_mhz for reading in self._readings if reading.clock_mhz]
        milliwatts = ask(nvml.nvmlDeviceGetPowerUsage)
        limit_milliwatts = ask(nvml.nvmlDeviceGetEnforcedPowerLimit)
        uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
        return GpuHealth(
            index=nvml.nvmlDeviceGetIndex(handle),
            clock_mhz=median_low(clocks) if clocks else None,
            max_clock_mhz=ask(nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM),
            throttled_by=self._throttle_reasons(),
            temperature=ask(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU),
            watts=_watts(milliwatts),
            limit_watts=_watts(limit_milliwatts),
            memory_errors=ask(nvml.nvmlDeviceGetTotalEccErrors, *uncorrected) or 0,
            # In a container the ids are the host's, so they can only be counted. One of them is the job's.
            other_processes=max(len(ask(nvml.nvmlDeviceGetComputeRunningProcesses) or ()) - 1, 0),
        )

    def _throttle_reasons(self) -> list[Throttle]:
        reasons = []
        for reason, bits in _THROTTLE_BITS.items():
            count = sum(1 for reading in self._readings if reading.throttle_bits & bits)
            if count >= _THROTTLED_SHARE * len(self._readings):
                reasons.append(reason)
        return reasons


def _watts(milliwatts: int | None) -> int | None:
    return None if milliwatts is None else milliwatts // 1000
