"""What `profiler doctor` has measured of this kind of CPU. A CPU has no data sheet that says what torch can reach."""

import contextlib
import platform
import re
from pathlib import Path
from typing import Annotated

import msgspec

from profiler.store.files import write_atomic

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
