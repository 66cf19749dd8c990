"""Read the GPU's clocks, throttling, power, errors and processes. NVML can block, so it has a thread of its own."""

import threading
import time
from collections import deque
from collections.abc import Callable
from statistics import median_low
from typing import Any

from profiler.records.monitor_record import GpuHealth, Throttle

_EVERY_SECONDS, _SAMPLES = 5.0, 12
# The bits of nvmlDeviceGetCurrentClocksEventReasons. A hardware slowdown also comes with the two before it.
_REASONS: dict[Throttle, int] = {"heat": 0x60, "power_brake": 0x80, "hardware": 0x08, "power": 0x04, "settings": 0x02}


class GpuWatch:
    def __init__(self, uuid: str) -> None:
        self.health: GpuHealth | None = None
        self._uuid, self._samples = uuid, deque[tuple[int | None, int]](maxlen=_SAMPLES)
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        import pynvml

        try:
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            while True:
                self.health = self._read(pynvml, handle)
                time.sleep(_EVERY_SECONDS)
        except pynvml.NVMLError:
            return  # There is no NVIDIA driver, or it does not know this device, as with a MIG slice.

    def _read(self, nvml: Any, handle: Any) -> GpuHealth:
        def ask(question: Callable[..., Any], *arguments: int) -> Any:
            try:
                return question(handle, *arguments)
            except nvml.NVMLError:  # Cards and containers differ in what they tell.
                return None

        self._samples.append(
            (
                ask(nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),
                ask(nvml.nvmlDeviceGetCurrentClocksEventReasons) or 0,
            )
        )
        clocks = [clock for clock, _ in self._samples if clock]
        milliwatts, limit = ask(nvml.nvmlDeviceGetPowerUsage), ask(nvml.nvmlDeviceGetEnforcedPowerLimit)
        uncorrected = (nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
        return GpuHealth(
            index=nvml.nvmlDeviceGetIndex(handle),
            clock_mhz=median_low(clocks) if clocks else None,
            max_clock_mhz=ask(nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM),
            throttled_by=[
                reason
                for reason, bits in _REASONS.items()
                if 2 * sum(bool(own & bits) for _, own in self._samples) >= len(self._samples)
            ],
            temperature=ask(nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU),
            watts=milliwatts and milliwatts // 1000,
            limit_watts=limit and limit // 1000,
            memory_errors=ask(nvml.nvmlDeviceGetTotalEccErrors, *uncorrected) or 0,
            # In a container the ids are the host's, so they can only be counted.
            other_processes=max(len(ask(nvml.nvmlDeviceGetComputeRunningProcesses) or ()) - 1, 0),
        )
