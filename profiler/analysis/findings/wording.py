"""The words and phrases that all findings share."""

import re
from dataclasses import dataclass
from typing import Literal

from profiler.analysis.rank_summary import Place, RankSummary
from profiler.common.units import duration, ranks_label

CAUSE_NAMES = {
    "compute": "computation",
    "small_ops": "small operators",
    "python": "Python",
    "waiting": "waiting",
    "data_loading": "data loading",
    "communication": "communication",
    "copies": "memory copies",
    "host_sync": "synchronization",
    "gc_pause": "garbage collection",
    "recompile": "compilation",
    "startup": "one-off start-up",
    "allocator": "the memory allocator",
    "unknown": "unknown",
    "uncaptured": "work outside the captured steps",
    "unfused": "operators that are not fused",
    "slow_matmul": "slow matmuls",
    "host_compute": "computation on the CPU",
    "contention": "waits for the GIL",
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer",
    "device_compute": "kernels",
}
MAX_NAME_LENGTH = 160
"""A templated kernel's name can fill a screen."""
_NOT_A_GPU = re.compile("Ascend|MTIA|Gaudi", re.IGNORECASE)
_KERNEL_BOILERPLATE = re.compile(r"^void |at::native::|\(anonymous namespace\)::")
_LOWER_CASE_NAMES = ("torch.", "scaled_dot")
"""A sentence that begins with such a name gets no capital letter."""
_MICROSECONDS_IN = {"s": 1e6, "ms": 1e3, "us": 1}

Unit = Literal["step", "block", "trace", "recorded part of the step"]


@dataclass(frozen=True)
class Wording:
    """How an answer speaks of one job."""

    has_ranks: bool
    """This is False for a single process, which is never called rank 0."""
    unit: Unit = "step"
    """What the times refer to. A `block` is what record() was given, and a `trace` has no steps that could be found."""
    device: Literal["GPU", "accelerator"] = "GPU"
    compared_steps: tuple[int, int] | None = None
    """The first and the last of the steps in which the monitor has compared the ranks."""

    @classmethod
    def of_capture(cls, ranks: list[RankSummary]) -> "Wording":
        first = ranks[0]
        return cls(
            has_ranks=len(ranks) > 1 or first.number > 0 or (first.world_size or 1) > 1,
            unit=_unit_of(first),
            device="accelerator" if _NOT_A_GPU.search(first.device_name or "") else "GPU",
        )

    def per_step(self, amount: str) -> str:
        """Turn "3 calls" into "3 calls a step", if the job has steps."""
        return f"{amount} a step" if self.unit == "step" else amount

    def time_per_step(self, microseconds: float) -> str:
        return self.per_step(duration(microseconds))

    def on_ranks(self, ranks: list[int], clause: str) -> str:
        """Begin a sentence with the ranks, if the job has several. `clause` starts with a small letter."""
        if self.has_ranks and ranks:
            return f"On {ranks_label(ranks).lower()}, {clause}"
        if clause.startswith(_LOWER_CASE_NAMES):
            return clause
        return clause[0].upper() + clause[1:]

    def subject(self, ranks: list[int]) -> str:
        """Return "Ranks 3-5", or "The job" for a single process."""
        return ranks_label(ranks) if self.has_ranks else "The job"

    def note_on_steps(self) -> list[str]:
        """Return a line of evidence on which steps the monitor has compared, if it has."""
        if self.compared_steps is None:
            return []
        first, last = self.compared_steps
        return [f"This is from steps {first} to {last}."]


def _unit_of(trace: RankSummary) -> Unit:
    if trace.source == "record":
        return "block"
    if trace.is_part_of_a_step:
        return "recorded part of the step"
    return "step" if trace.steps else "trace"


def at_place(place: Place | None) -> str:
    """Return ", at train.py:12 in main", or nothing if the place is not known."""
    return f", at {place.where}" if place else ""


def shortened(name: str, max_length: int = MAX_NAME_LENGTH) -> str:
    """Return a kernel's name without the parts that all kernels have in common."""
    name = _KERNEL_BOILERPLATE.sub("", name)
    if len(name) <= max_length:
        return name
    return name[: max_length - len("...")] + "..."


def agreeing(count: int, singular: str, plural: str) -> str:
    """Return the form of a verb or a pronoun that agrees with the count."""
    return singular if count == 1 else plural


def roughly(microseconds: float) -> str:
    """Format a predicted time, which deserves only two digits."""
    return duration(float(f"{microseconds:.2g}"))


def between(low_us: float, high_us: float) -> str:
    """Format a range of predicted times, such as "8 to 12 ms"."""
    high, unit = roughly(high_us).split()
    low = float(f"{low_us / _MICROSECONDS_IN[unit]:.2g}")
    return f"{round(low, 2):,g} to {high} {unit}"


def sentences(*parts: str | None) -> str:
    """Join the sentences that are not empty."""
    return " ".join(part for part in parts if part)
