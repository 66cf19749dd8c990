"""What things are called, and how an answer speaks of the job."""

import re
from dataclasses import dataclass

from profiler.analysis.model.step_model import RankFacts
from profiler.analysis.problems import Problem
from profiler.analysis.rank_summary import Place, RankSummary
from profiler.common.units import duration, ranks_label

Words = tuple[str, list[str]]
"""A finding's message, and its lines of evidence."""
_NOT_A_GPU = re.compile("Ascend|MTIA|Gaudi", re.IGNORECASE)
_LOWER_CASE_NAMES = ("torch.", "scaled_dot")
CAUSES = {
    "compute": "computation",
    "small_ops": "small operators",
    "python": "Python",
    "data_loading": "data loading",
    "communication": "communication",
    "copies": "memory copies",
    "host_sync": "synchronization",
    "gc_pause": "garbage collection",
    "recompile": "compilation",
    "startup": "one-off start-up",
    "allocator": "the memory allocator",
    "unknown": "unknown",
    "unfused": "operators that are not fused",
    "slow_matmul": "slow matmuls",
    "host_compute": "computation on the CPU",
    "contention": "waits for the GIL",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
    "device_compute": "kernels",
}


@dataclass(frozen=True)
class Job:
    has_ranks: bool
    """A single process is never called rank 0."""
    unit: str = "step"
    """`step`, or `block` for what record() was given, or `trace` where no steps were found, or a part of a step."""
    device: str = "GPU"
    has_traces: bool = True
    basis: str | None = None
    """A sentence on which steps the findings are from."""

    @classmethod
    def of_capture(cls, ranks: list[RankFacts]) -> "Job":
        trace = ranks[0].trace
        assert trace is not None
        return cls(
            has_ranks=len(ranks) > 1 or trace.number > 0 or (trace.world_size or 1) > 1,
            unit=_unit_of(trace),
            device="accelerator" if _NOT_A_GPU.search(trace.device_name or "") else "GPU",
        )

    def each_step(self, text: str) -> str:
        return f"{text} a step" if self.unit == "step" else text

    def time(self, microseconds: float) -> str:
        return self.each_step(duration(microseconds))

    def on(self, ranks: list[int], sentence: str) -> str:
        """`sentence` begins as it would in the middle of another."""
        if self.has_ranks and ranks:
            return f"On {ranks_label(ranks).lower()}, {sentence}"
        return sentence if sentence.startswith(_LOWER_CASE_NAMES) else sentence[0].upper() + sentence[1:]

    def subject(self, ranks: list[int]) -> str:
        return ranks_label(ranks) if self.has_ranks else "The job"


def _unit_of(trace: RankSummary) -> str:
    if trace.source == "record":
        return "block"
    if trace.is_part_of_a_step:
        return "recorded part of the step"
    return "step" if trace.steps else "trace"


def at(place: Place | None) -> str:
    return f", at {place.where}" if place else ""


def shortened(name: str, most: int = 160) -> str:
    """A kernel's name without what all have in common."""
    name = re.sub(r"^void |at::native::|\(anonymous namespace\)::", "", name)
    return name if len(name) <= most else f"{name[: most - 3]}..."


def takes(problem: Problem, job: Job) -> str:
    if problem.gain.with_others_us > 2 * problem.time_us:
        return "Another problem hides most of that time now."
    return f"That takes {'up to ' * (len(problem.ranks) > 1)}{job.time(problem.time_us)} ({problem.share:.0%})."


def agreeing(count: int, singular: str, plural: str) -> str:
    return singular if count == 1 else plural


def roughly(microseconds: float) -> str:
    """A prediction has two digits."""
    return duration(float(f"{microseconds:.2g}"))


def between(low_us: float, high_us: float) -> str:
    """Such as "8 to 12 ms"."""
    figure, unit = roughly(high_us).split()
    low = float(f"{low_us / {'s': 1e6, 'ms': 1e3, 'us': 1}[unit]:.2g}")
    return f"{round(low, 2):,g} to {figure} {unit}"
