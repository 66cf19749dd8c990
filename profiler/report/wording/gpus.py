"""What is said of a GPU that is slower than its peers, or that NVML finds unwell."""

from profiler.analysis.problems import Straggler
from profiler.common.units import counted, ranks_label
from profiler.records.monitor_record import GpuHealth, Throttle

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
_CAPTURE = "A capture sees more, and `profiler trigger` asks a running job for one."


def slow_device(late: Straggler) -> tuple[str, list[str]]:
    """A sentence for the message, and the evidence."""
    gpu, said, evidence = late.worst.gpu, "", list[str]()
    if late.is_slow_device and late.worst.device_slowness:
        work = "the optimizer's step" if late.worst.is_speed_from_optimizer else "the passes that have no collective"
        said = f" Its GPU takes {late.worst.device_slowness - 1:.0%} longer than the others' for {work}."
        said += " The delay assumes that all of its kernels are that slow."
    if gpu:
        if late.throttle:
            said += f" GPU {gpu.index} {_THROTTLES[late.throttle]}."
        if late.is_shared:
            said += f" GPU {gpu.index} is shared with other processes."
        evidence += filter(None, [_figures(gpu, late.usual_clock_mhz)])
    return said, evidence


def advice(late: Straggler) -> str:
    if late.throttle:
        return _ADVICE.get(late.throttle, _TAKE_OUT)
    if late.is_shared:
        return "Move the other processes off that GPU. nvidia-smi lists them."
    if late.usual_clock_mhz:
        return f"NVML shows no throttling that sets that GPU apart. {_TAKE_OUT}"
    return "Check that GPU for throttling and for other processes, with nvidia-smi, or take its host out of the job."


def unwell(rank: int, gpu: GpuHealth, throttle: Throttle | None, is_shared: bool) -> str | None:
    """`throttle` and `is_shared` set it apart from the others. Busy GPUs often all run at their power limit."""
    throttle = next((one for one in gpu.throttled_by if one not in ("power", "settings")), throttle)
    faults = [_THROTTLES[throttle]] if throttle else []
    faults += ["is shared with other processes"] * is_shared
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
