"""The peak rates of the hardware, in FLOP/s and bytes per second, against which the roofline sets a job's work.

A GPU's rates come from its maker's data sheet, or else are estimated from its architecture. They are dense rates,
without structured sparsity. A CPU has no data sheet that says what torch can reach, so `profiler doctor` measures its
rates and saves them in the user's cache.
"""

import contextlib
import platform
import re
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from profiler.analysis.rank_summary import Rates
from profiler.storage.file_systems import write_atomic

PRECISIONS = ("fp32", "tf32", "16-bit", "fp8")


class _DataSheet(NamedTuple):
    """A GPU's TFLOP/s in each of `PRECISIONS`, and the bandwidth of its memory.

    A precision that the GPU lacks has 0. The 16-bit rates are those that add up in fp32.
    """

    fp32: float
    tf32: float
    sixteen_bit: float
    fp8: float
    terabytes_per_second: float


# The first pattern that is found in a GPU's name decides.
_DATA_SHEETS = {
    r"\bGB[23]00": _DataSheet(80, 1250, 2500, 5000, 8.0),
    r"\bB[23]00": _DataSheet(75, 1100, 2250, 4500, 8.0),
    r"\bGH200 144G": _DataSheet(67, 494, 989, 1979, 4.9),
    r"\bGH200": _DataSheet(67, 494, 989, 1979, 4.0),
    r"\bH200 NVL": _DataSheet(60, 418, 835, 1671, 4.8),
    r"\bH200": _DataSheet(67, 494, 989, 1979, 4.8),
    r"\bH[18]00 NVL": _DataSheet(60, 418, 835, 1671, 3.9),
    r"\bH[18]00[ -]PCIe": _DataSheet(51, 378, 756, 1513, 2.0),
    r"\bH[18]00": _DataSheet(67, 494, 989, 1979, 3.35),
    r"\bH20\b": _DataSheet(44, 74, 148, 296, 4.0),
    r"\bA[18]00.(80GB PCIe|PCIe.80GB)": _DataSheet(19.5, 156, 312, 0, 1.935),
    r"\bA[18]00\b.*80GB": _DataSheet(19.5, 156, 312, 0, 2.039),
    r"\bA[18]00\b": _DataSheet(19.5, 156, 312, 0, 1.555),
    r"\bA40\b": _DataSheet(37.4, 74.8, 149.7, 0, 0.696),
    r"\bA30\b": _DataSheet(10.3, 82, 165, 0, 0.933),
    r"\bA10G\b": _DataSheet(35, 35, 70, 0, 0.6),
    r"\bA10\b": _DataSheet(31.2, 62.5, 125, 0, 0.6),
    r"\bL40S\b": _DataSheet(91.6, 183, 362, 733, 0.864),
    r"\bL40\b": _DataSheet(90.5, 90.5, 181, 362, 0.864),
    r"\bL20\b": _DataSheet(59.8, 59.8, 119.5, 239, 0.864),
    r"\bL4\b": _DataSheet(30.3, 60, 121, 242, 0.3),
    r"\bT4\b": _DataSheet(8.1, 0, 65, 0, 0.32),
    r"\bV100S": _DataSheet(16.4, 0, 130, 0, 1.134),
    r"\bV100-PCIe": _DataSheet(14, 0, 112, 0, 0.9),
    r"\bV100\b": _DataSheet(15.7, 0, 125, 0, 0.9),
    r"RTX 6000 Ada": _DataSheet(91.1, 182, 364, 728, 0.96),
    r"RTX A6000$": _DataSheet(38.7, 77.4, 154.8, 0, 0.768),
    r"RTX A5000$": _DataSheet(27.8, 55.6, 111.1, 0, 0.768),
    r"RTX A4000$": _DataSheet(19.2, 38.4, 76.7, 0, 0.448),
    r"RTX 5090$": _DataSheet(104.8, 104.8, 209.5, 419, 1.792),
    r"RTX 5080$": _DataSheet(56.3, 56.3, 112.6, 225, 0.96),
    r"RTX 4090$": _DataSheet(82.6, 82.6, 165.2, 330.3, 1.008),
    r"RTX 4080$": _DataSheet(48.7, 48.7, 97.5, 195, 0.717),
    r"RTX 4070 Ti$": _DataSheet(40.1, 40.1, 80.2, 160.4, 0.504),
    r"RTX 4070$": _DataSheet(29.1, 29.1, 58.3, 116.6, 0.504),
    r"RTX 3090 Ti$": _DataSheet(40, 40, 80, 0, 1.008),
    r"RTX 3090$": _DataSheet(35.6, 35.6, 71, 0, 0.936),
    r"RTX 3080 Ti$": _DataSheet(34.1, 34.1, 68.2, 0, 0.912),
    r"RTX 3080$": _DataSheet(29.8, 29.8, 59.5, 0, 0.76),
    r"RTX 3070$": _DataSheet(20.3, 20.3, 40.6, 0, 0.448),
    r"RTX 3060$": _DataSheet(12.7, 12.7, 25.5, 0, 0.36),
    r"RTX 2080 Ti$": _DataSheet(13.4, 0, 53.8, 0, 0.616),
    r"\bMI355X": _DataSheet(157.3, 0, 2517, 5033, 8.0),
    r"\bMI350X": _DataSheet(144.2, 0, 2307, 4614, 8.0),
    r"\bMI325X": _DataSheet(163.4, 653.7, 1307, 2615, 6.0),
    r"\bMI300X": _DataSheet(163.4, 653.7, 1307, 2615, 5.3),
    r"\bMI300A": _DataSheet(122.6, 490.3, 980.6, 1961, 5.3),
    # Torch sees each of an MI250's two dies as a device, so these are half of the card's.
    r"\bMI250X": _DataSheet(47.9, 0, 191.5, 0, 1.638),
    r"\bMI2[15]0\b": _DataSheet(45.3, 0, 181, 0, 1.638),
}

# For NVIDIA's other GPUs: the FLOPs of one multiprocessor in one clock cycle, in each of PRECISIONS. A row holds from
# its compute capability up to that of the row above.
_FLOPS_PER_CYCLE = {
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
"""A trace does not say how fast a GPU's clock is, so an estimate assumes this."""
_MAX_MULTIPROCESSORS = 10_000
"""A trace that claims this many multiprocessors is not believed."""
_GEFORCE_TENSOR_CORE_SHARE = 0.5
"""A GeForce card's tensor cores add up in fp32 at half of the rate."""
_FIRST_MAJOR_WITH_TENSOR_CORES = 7

# MIG divides a GPU into this many slices of its multiprocessors and of its memory. An A30 has fewer of both.
_MIG_COMPUTE_SLICES = 7
_MIG_MEMORY_SLICES = 8
_MIG_SLICES_OF_A30 = 4
_MIG_MEMORY_OF_COMPUTE_SLICES = {3: 4, 7: 8}
"""Instances of these sizes have more slices of memory than of multiprocessors."""

_Rate = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]


class CpuRates(msgspec.Struct):
    """What torch reaches on a CPU with a certain number of threads."""

    flops_per_second: dict[str, _Rate]
    """By precision."""
    bytes_per_second: _Rate


class MeasuredCpu(msgspec.Struct):
    """What `profiler doctor` has measured of this kind of CPU."""

    one_thread: CpuRates
    all_threads: CpuRates


def gpu_rates(properties: dict[str, object]) -> Rates | None:
    """Return a GPU's rates from its entry in a trace's `deviceProperties`, or None if that says too little."""
    name = str(properties.get("name", "")).strip()
    sheet = _find_data_sheet(name)
    if sheet is None:
        return _estimate_from_architecture(name, properties)
    compute_share, memory_share = _mig_shares(name)
    flops_per_second = {}
    for precision, teraflops in zip(PRECISIONS, sheet, strict=False):
        if teraflops:
            flops_per_second[precision] = teraflops * compute_share * 1e12
    return Rates("data_sheet", flops_per_second, sheet.terabytes_per_second * memory_share * 1e12)


def processor_name() -> str:
    """Return the model name of this host's CPU, or the nearest thing that the platform offers."""
    with contextlib.suppress(OSError):
        if model_name := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return model_name[1]
    return platform.processor() or platform.machine()


def save_cpu_rates(measured: MeasuredCpu) -> Path:
    """Save the rates for this kind of CPU, and return the path of their file."""
    path = _cpu_rates_path()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomic(path, msgspec.json.encode(measured))
    return path


def cpu_rates(threads: int) -> CpuRates | None:
    """Return this CPU's rates for an operator that has so many threads, or None until the doctor has run."""
    try:
        measured = msgspec.json.decode(_cpu_rates_path().read_bytes(), type=MeasuredCpu)
    except (OSError, RuntimeError, msgspec.DecodeError):
        return None
    one_thread = measured.one_thread
    flops_per_second = {precision: rate * threads for precision, rate in one_thread.flops_per_second.items()}
    # The threads share the memory's bandwidth, so it does not grow beyond the best that was measured.
    best_bandwidth = max(measured.all_threads.bytes_per_second, one_thread.bytes_per_second)
    return CpuRates(flops_per_second, min(one_thread.bytes_per_second * threads, best_bandwidth))


def _cpu_rates_path() -> Path:
    """Return a path with the CPU's name in it, since hosts of several kinds may share a home folder."""
    from platformdirs import user_cache_path

    cpu = re.sub(r"[^A-Za-z0-9]+", "-", processor_name())
    return user_cache_path("step-profiler") / f"{cpu}.rates.json"


def _find_data_sheet(name: str) -> _DataSheet | None:
    for pattern, sheet in _DATA_SHEETS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return sheet
    return None


def _mig_shares(name: str) -> tuple[float, float]:
    """Return the shares that a device has of its GPU's multiprocessors and of its bandwidth.

    An instance such as `MIG 3g.20gb` has three sevenths of the multiprocessors, and bandwidth by its share of memory.
    """
    instance = re.search(r"MIG ([1-7])g\.(\d{1,3})gb", name)
    if not instance:
        return 1, 1
    compute_slices = int(instance[1])
    if "A30" in name:
        share = compute_slices / _MIG_SLICES_OF_A30
        return share, share
    memory_slices = _MIG_MEMORY_OF_COMPUTE_SLICES.get(compute_slices, compute_slices)
    memory_share = memory_slices / _MIG_MEMORY_SLICES
    if whole_gigabytes := re.search(r"([1-9]\d{1,2})GB", name):
        memory_share = max(int(instance[2]) / int(whole_gigabytes[1]), memory_share)
    return compute_slices / _MIG_COMPUTE_SLICES, min(memory_share, 1)


def _estimate_from_architecture(name: str, properties: dict[str, object]) -> Rates | None:
    """Estimate an NVIDIA GPU's FLOP/s from its compute capability and multiprocessors. Its bandwidth stays unknown."""
    if not re.search("NVIDIA|Tesla|GeForce|Quadro|RTX|GRID", name):
        return None
    major = properties.get("computeMajor")
    minor = properties.get("computeMinor")
    multiprocessors = properties.get("numSms")
    if type(major) is not int or type(minor) is not int or type(multiprocessors) is not int:
        return None
    if not 0 < multiprocessors < _MAX_MULTIPROCESSORS:
        return None

    has_slow_tensor_cores = "GeForce" in name and major >= _FIRST_MAJOR_WITH_TENSOR_CORES
    flops_per_second = {}
    for precision, flops_per_cycle in zip(PRECISIONS, _flops_per_cycle(major, minor), strict=False):
        if not flops_per_cycle:
            continue
        rate = flops_per_cycle * multiprocessors * _USUAL_CLOCK_HZ
        if has_slow_tensor_cores and precision != "fp32":
            rate *= _GEFORCE_TENSOR_CORE_SHARE
        flops_per_second[precision] = rate
    if not flops_per_second:
        return None
    return Rates("architecture", flops_per_second, None)


def _flops_per_cycle(major: int, minor: int) -> tuple[int, ...]:
    for least_capability, flops in _FLOPS_PER_CYCLE.items():
        if (major, minor) >= least_capability:
            return flops
    return ()
