"""
The peak rates of devices, from their makers' data sheets. Rates are dense, without structured sparsity.

What `profiler doctor` has measured of this kind of CPU. A CPU has no data sheet that says what torch can reach.
"""

import contextlib
import platform
import re
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from profiler.analysis.rank_summary import Rates
from profiler.storage.file_systems import write_atomic

_Rate = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]


class CpuRates(msgspec.Struct):
    flops_per_second: dict[str, _Rate]
    """By precision."""
    bytes_per_second: _Rate


class MeasuredCpu(msgspec.Struct):
    one_thread: CpuRates
    all_threads: CpuRates


def processor_name() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def save_cpu_rates(measured: MeasuredCpu) -> Path:
    path = _path()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, msgspec.json.encode(measured))
    return path


def cpu_rates(threads: int) -> CpuRates | None:
    """For an operator that has so many threads. None until the doctor has run."""
    try:
        measured = msgspec.json.decode(_path().read_bytes(), type=MeasuredCpu)
    except (OSError, RuntimeError, msgspec.DecodeError):
        return None
    one, every = measured.one_thread, measured.all_threads
    flops = {name: rate * threads for name, rate in one.flops_per_second.items()}
    return CpuRates(flops, min(one.bytes_per_second * threads, max(every.bytes_per_second, one.bytes_per_second)))


def _path() -> Path:
    """Hosts of several kinds may share a home folder."""
    from platformdirs import user_cache_path

    return user_cache_path("step-profiler") / f"{re.sub(r'[^A-Za-z0-9]+', '-', processor_name())}.rates.json"


class _Sheet(NamedTuple):
    """TFLOP/s, and 0 for a precision that the device lacks. 16-bit rates are those that add up in fp32."""

    fp32: float
    tf32: float
    sixteen: float
    fp8: float
    terabytes_per_second: float


# The first pattern that is found in a device's name decides.
_SHEETS = {
    r"\bGB[23]00": _Sheet(80, 1250, 2500, 5000, 8.0),
    r"\bB[23]00": _Sheet(75, 1100, 2250, 4500, 8.0),
    r"\bGH200 144G": _Sheet(67, 494, 989, 1979, 4.9),
    r"\bGH200": _Sheet(67, 494, 989, 1979, 4.0),
    r"\bH200 NVL": _Sheet(60, 418, 835, 1671, 4.8),
    r"\bH200": _Sheet(67, 494, 989, 1979, 4.8),
    r"\bH[18]00 NVL": _Sheet(60, 418, 835, 1671, 3.9),
    r"\bH[18]00[ -]PCIe": _Sheet(51, 378, 756, 1513, 2.0),
    r"\bH[18]00": _Sheet(67, 494, 989, 1979, 3.35),
    r"\bH20\b": _Sheet(44, 74, 148, 296, 4.0),
    r"\bA[18]00.(80GB PCIe|PCIe.80GB)": _Sheet(19.5, 156, 312, 0, 1.935),
    r"\bA[18]00\b.*80GB": _Sheet(19.5, 156, 312, 0, 2.039),
    r"\bA[18]00\b": _Sheet(19.5, 156, 312, 0, 1.555),
    r"\bA40\b": _Sheet(37.4, 74.8, 149.7, 0, 0.696),
    r"\bA30\b": _Sheet(10.3, 82, 165, 0, 0.933),
    r"\bA10G\b": _Sheet(35, 35, 70, 0, 0.6),
    r"\bA10\b": _Sheet(31.2, 62.5, 125, 0, 0.6),
    r"\bL40S\b": _Sheet(91.6, 183, 362, 733, 0.864),
    r"\bL40\b": _Sheet(90.5, 90.5, 181, 362, 0.864),
    r"\bL20\b": _Sheet(59.8, 59.8, 119.5, 239, 0.864),
    r"\bL4\b": _Sheet(30.3, 60, 121, 242, 0.3),
    r"\bT4\b": _Sheet(8.1, 0, 65, 0, 0.32),
    r"\bV100S": _Sheet(16.4, 0, 130, 0, 1.134),
    r"\bV100-PCIe": _Sheet(14, 0, 112, 0, 0.9),
    r"\bV100\b": _Sheet(15.7, 0, 125, 0, 0.9),
    r"RTX 6000 Ada": _Sheet(91.1, 182, 364, 728, 0.96),
    r"RTX A6000$": _Sheet(38.7, 77.4, 154.8, 0, 0.768),
    r"RTX A5000$": _Sheet(27.8, 55.6, 111.1, 0, 0.768),
    r"RTX A4000$": _Sheet(19.2, 38.4, 76.7, 0, 0.448),
    r"RTX 5090$": _Sheet(104.8, 104.8, 209.5, 419, 1.792),
    r"RTX 5080$": _Sheet(56.3, 56.3, 112.6, 225, 0.96),
    r"RTX 4090$": _Sheet(82.6, 82.6, 165.2, 330.3, 1.008),
    r"RTX 4080$": _Sheet(48.7, 48.7, 97.5, 195, 0.717),
    r"RTX 4070 Ti$": _Sheet(40.1, 40.1, 80.2, 160.4, 0.504),
    r"RTX 4070$": _Sheet(29.1, 29.1, 58.3, 116.6, 0.504),
    r"RTX 3090 Ti$": _Sheet(40, 40, 80, 0, 1.008),
    r"RTX 3090$": _Sheet(35.6, 35.6, 71, 0, 0.936),
    r"RTX 3080 Ti$": _Sheet(34.1, 34.1, 68.2, 0, 0.912),
    r"RTX 3080$": _Sheet(29.8, 29.8, 59.5, 0, 0.76),
    r"RTX 3070$": _Sheet(20.3, 20.3, 40.6, 0, 0.448),
    r"RTX 3060$": _Sheet(12.7, 12.7, 25.5, 0, 0.36),
    r"RTX 2080 Ti$": _Sheet(13.4, 0, 53.8, 0, 0.616),
    r"\bMI355X": _Sheet(157.3, 0, 2517, 5033, 8.0),
    r"\bMI350X": _Sheet(144.2, 0, 2307, 4614, 8.0),
    r"\bMI325X": _Sheet(163.4, 653.7, 1307, 2615, 6.0),
    r"\bMI300X": _Sheet(163.4, 653.7, 1307, 2615, 5.3),
    r"\bMI300A": _Sheet(122.6, 490.3, 980.6, 1961, 5.3),
    # Torch sees each of an MI250's two dies as a device, so these are half of the card's.
    r"\bMI250X": _Sheet(47.9, 0, 191.5, 0, 1.638),
    r"\bMI2[15]0\b": _Sheet(45.3, 0, 181, 0, 1.638),
}
# For NVIDIA's other GPUs, by the least compute capability: FLOPs for each multiprocessor and clock cycle.
_ARCHITECTURES = {
    (12, 0): (256, 512, 1024, 2048),
    (10, 0): (256, 4096, 8192, 16384),
    (9, 0): (256, 2048, 4096, 8192),
    (8, 9): (256, 512, 1024, 2048),
    (8, 6): (256, 512, 1024, 0),
    (8, 0): (128, 1024, 2048, 0),
    (7, 0): (128, 0, 1024, 0),
    (3, 0): (256, 0, 256, 0),
}
_USUAL_CLOCK_HZ = 1.8e9
PRECISIONS = ("fp32", "tf32", "16-bit", "fp8")


def rates_of(properties: dict[str, object]) -> Rates | None:
    """`properties` are one entry of a trace's `deviceProperties`. None if they say too little."""
    name = str(properties.get("name", "")).strip()
    sheet = next((sheet for pattern, sheet in _SHEETS.items() if re.search(pattern, name, re.IGNORECASE)), None)
    if sheet is None:
        return _from_architecture(name, properties)
    compute, memory = _mig_shares(name)
    flops = {precision: rate * compute * 1e12 for precision, rate in zip(PRECISIONS, sheet, strict=False) if rate}
    return Rates("data_sheet", flops, sheet.terabytes_per_second * memory * 1e12)


def _mig_shares(name: str) -> tuple[float, float]:
    """A slice such as `MIG 3g.20gb` has three sevenths of the multiprocessors, and bandwidth by its memory."""
    found = re.search(r"MIG ([1-7])g\.(\d{1,3})gb", name)
    if not found:
        return 1, 1
    slices, whole = int(found[1]), re.search(r"([1-9]\d{1,2})GB", name)
    if "A30" in name:
        return slices / 4, slices / 4
    eighths = {3: 4, 7: 8}.get(slices, slices)
    return slices / 7, min(max(int(found[2]) / int(whole[1]) if whole else 0, eighths / 8), 1)


def _from_architecture(name: str, properties: dict[str, object]) -> Rates | None:
    major, minor, count = (properties.get(key) for key in ("computeMajor", "computeMinor", "numSms"))
    is_nvidia = re.search("NVIDIA|Tesla|GeForce|Quadro|RTX|GRID", name)
    if not (is_nvidia and type(major) is int and type(minor) is int and type(count) is int and 0 < count < 10_000):
        return None
    each = next((rates for least, rates in _ARCHITECTURES.items() if (major, minor) >= least), ())
    # A GeForce card's tensor cores add up in fp32 at half of the rate.
    tensor = 0.5 if "GeForce" in name and major >= 7 else 1
    flops = {
        precision: rate * count * _USUAL_CLOCK_HZ * (1 if precision == "fp32" else tensor)
        for precision, rate in zip(PRECISIONS, each, strict=False)
        if rate
    }
    return Rates("architecture", flops, None) if flops else None
