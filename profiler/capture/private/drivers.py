"""Tell whether asking torch for the machine's accelerators would start a driver, which no release says publicly."""

import glob

import torch

from profiler.common.accelerators import used_accelerators

# A GPU's driver has one of these: NVIDIA's own, a Jetson's, the one of WSL, or AMD's.
_DEVICE_FILES = ("/dev/nvidia*", "/dev/nvhost*", "/dev/nvgpu*", "/dev/dxg", "/dev/kfd")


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
    # Torch's usual build has CUDA, also on a host that has no GPU and so no driver to start.
    return bool(count >= 0) or not any(map(glob.glob, _DEVICE_FILES))
