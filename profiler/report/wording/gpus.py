"""What is said of a GPU that is slower than its peers, or that NVML finds unwell."""

from profiler.analysis.problems import Straggler
from profiler.figures import ranks_label
from profiler.plurals import counted
from profiler.store.gpu_health import GpuHealth

_THROTTLES = {
    "heat": "is throttled by heat",
    "power_brake": "is throttled by its power supply",
    "hardware": "is throttled by its hardware",
    "power": "is throttled by its power limit",
    "settings": "is held to a set clock",
}
_ADVICE = {
    "heat": "Check that GPU's cooling, or take its host out of the job.",
    "power": "Give that GPU the others' power limit, with nvidia-smi --power-limit.",
    "settings": "Give that GPU the others' clocks, with nvidia-smi --reset-applications-clocks.",
}
_TAKE_OUT = "Take that host out of the job, and have the GPU checked."
_CAPTURE = "To see more, run: profiler trigger"


def slow_device(late: Straggler) -> tuple[str, list[str]]:
    """A sentence for the message, and the evidence."""
    gpu, said, evidence = late.worst.gpu, "", []
    if late.is_slow_device and late.worst.device_slowness:
        work = "the optimizer's step" if late.worst.is_speed_from_optimizer else "the passes that have no collective"
        said = f" Its GPU takes {late.worst.device_slowness - 1:.0%} longer than the others' for {work}."
        evidence.append("The delay is what that speed would cost over all of the step's kernels.")
    if gpu:
        if late.throttle:
            said += f" GPU {gpu.index} {_THROTTLES[late.throttle]}."
        if late.is_shared:
            said += f" GPU {gpu.index} is shared with other processes."
        evidence += filter(None, [_figures(gpu, late.usual_clock_mhz)])
    return said, evidence


def advice(late: Straggler) -> str | None:
    if late.throttle:
        return _ADVICE.get(late.throttle, _TAKE_OUT)
    if late.is_shared:
        return "Move the other processes off that GPU. nvidia-smi lists them."
    return None


def unwell(rank: int, gpu: GpuHealth) -> str | None:
    """Busy GPUs often run at their power limit, so that is no news by itself."""
    faults = [_THROTTLES[one] for one in gpu.throttled_by if one not in ("power", "settings")][:1]
    faults += [f"has had {counted(gpu.memory_errors, 'memory error')} that could not be corrected"] * bool(
        gpu.memory_errors
    )
    return f"GPU {gpu.index} of rank {rank} {' and '.join(faults)}." if faults else None


def not_compared(ranks: list[int]) -> str:
    return (
        f"A slow GPU cannot be seen on {ranks_label(ranks).lower()}: no other rank does the same work, or the GPU "
        f"never sets the pace in a phase without collectives. {_CAPTURE}"
    )


INSIDE_PASSES = (
    "The forward and backward passes have collectives, so the GPUs' speeds are compared in the optimizer's step alone. "
    f"A rank that is slow only inside those passes cannot be seen. {_CAPTURE}"
)


def _figures(gpu: GpuHealth, usual_clock: int | None) -> str:
    others = f", where the others run at {usual_clock:,}" if usual_clock else ""
    figures = [
        gpu.clock_mhz and f"{gpu.clock_mhz:,} MHz{others}",
        gpu.temperature and f"{gpu.temperature} degrees Celsius",
        gpu.watts and gpu.limit_watts and f"{gpu.watts} of {gpu.limit_watts} W",
    ]
    listed = "; ".join(str(one) for one in figures if one)
    return f"NVML has GPU {gpu.index} at {listed}." if listed else ""
