"""The peak rates of well-known devices, from their makers' data sheets."""

import re

# Dense 16-bit TFLOP/s of tensor or matrix cores, by the first pattern that is found in the device's name.
_PEAKS = {
    r"\bB200": 2250,
    r"\bH[12]00 NVL": 835,
    r"\bH100 PCIe": 756,
    r"\b(H100|H200|H800|GH200)": 989,
    r"\bA[18]00\b": 312,
    r"\bV100-PCIE": 112,
    r"\bV100\b": 125,
    r"\bL40S": 362,
    r"\bL4\b": 121,
    r"\bA10\b": 125,
    r"\bT4\b": 65,
    r"\bMI3(00|25)X": 1307,
}


def peak_flops(device_name: str | None) -> float | None:
    return next((peak * 1e12 for pattern, peak in _PEAKS.items() if re.search(pattern, device_name or "")), None)
