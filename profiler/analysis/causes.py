"""The causes that a moment of a step can have.

The model keeps finer causes than the answer shows. It stores times in arrays that have one column for each cause.
"""

from typing import Literal, cast, get_args

from profiler.analysis.ids import FindingId

Cause = Literal[
    "compute",
    "small_ops",
    "python",
    "waiting",
    "startup",
    "allocator",
    "data_loading",
    "copies",
    "host_sync",
    "gc_pause",
    "recompile",
    "communication",
    "unknown",
    # The finer causes, which PART_OF assigns to those above.
    "unfused",
    "slow_matmul",
    "misaligned",
    "attention",
    "layout",
    "moved",
    "host_compute",
    "optimizer_compute",
    "optimizer_ops",
    "looped_ops",
    "contention",
    "before",
    "own_code",
    "idle",
]
COLUMNS: tuple[Cause, ...] = get_args(Cause)
COLUMN: dict[str, int] = {cause: index for index, cause in enumerate(COLUMNS)}

BEFORE: Cause = "before"
"""A rank whose step began later than its peers', and still ended with theirs, was late with something before it."""
OWN_CODE: Cause = "own_code"
"""In a monitored run, this is the time in a function that the samples of no other rank show."""
IDLE: Cause = "idle"
"""A process that does not train waits for its next request, which no fix would shorten."""
BETTER_KERNELS: tuple[Cause, ...] = ("slow_matmul", "misaligned", "attention", "layout", "moved")
"""Computation for which there are better kernels."""
COMPUTE: tuple[Cause, ...] = ("compute", "unfused", "optimizer_compute", *BETTER_KERNELS)
SMALL_OPS: tuple[Cause, ...] = ("small_ops", "optimizer_ops", "looped_ops")
ON_DEVICE: tuple[Cause, ...] = (*COMPUTE, "copies", "communication")
"""On a GPU, these are the GPU's own time, during which the CPU goes on launching work."""

PART_OF: dict[str, Cause] = {
    **dict.fromkeys(BETTER_KERNELS, "compute"),
    "unfused": "compute",
    "host_compute": "compute",
    "optimizer_compute": "compute",
    "optimizer_ops": "small_ops",
    "looped_ops": "small_ops",
    "contention": "python",
    IDLE: "waiting",
    BEFORE: "unknown",
    OWN_CODE: "unknown",
}
"""For each finer cause, the one that it counts as on the critical path."""

_FINDING_ID: dict[str, FindingId | None] = {
    "optimizer_ops": "small_ops",
    "looped_ops": "small_ops",
    "optimizer_compute": "unfused",
    "attention": "unfused",
    "misaligned": "slow_matmul",
    "layout": "copies",
    "moved": "copies",
    **dict.fromkeys(("compute", "communication", "unknown", BEFORE, OWN_CODE, IDLE), None),
}
"""Every other cause has the same name as its finding."""


def finding_id(cause: str) -> FindingId | None:
    """Return the id of the finding that reports one rank's time in this cause, or None if there is none."""
    return _FINDING_ID.get(cause, cast(FindingId, cause))


def on_path(cause: str) -> str:
    """Return the cause under which the critical path shows this one."""
    return PART_OF.get(cause, cause)


def columns(*causes: str) -> list[int]:
    return [COLUMN[cause] for cause in causes]
