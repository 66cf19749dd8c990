"""Tell whether asking torch for the machine's accelerators would start a driver, which no release says publicly."""

import torch

from profiler.common.accelerators import used_accelerators


def can_count_devices_harmlessly() -> bool:
    """Return whether the accelerators can be counted without starting a driver.

    Once a driver runs, it is too late for the script to choose its devices through the environment, or to fork.
    """
    if any(used_accelerators(torch)):
        return True
    if torch.xpu._is_compiled() or hasattr(torch, "npu") or hasattr(torch, "hpu"):
        return False
    if not torch.backends.cuda.is_built():
        return True
    # Torch asks the driver only where the vendor's management library cannot answer, which it shows by -1.
    count = torch.cuda._device_count_amdsmi() if torch.version.hip else torch.cuda._device_count_nvml()
    return bool(count >= 0)
