"""The causes that a moment of a step can have. The model keeps finer ones than the answer shows."""

# A rank whose step began later than its peers', and still ended with theirs, was late with something before it.
BEFORE = "before"
# In a monitored run: time in a function that the samples of no other rank show.
OWN_CODE = "own_code"
# Computation for which there are better kernels, with the id of its finding.
BETTER_KERNELS = {
    "slow_matmul": "slow_matmul",
    "misaligned": "slow_matmul",
    "attention": "unfused",
    "layout": "copies",
    "moved": "copies",
}
# Padding and recomputation are no causes of their own, since they take a part of every kind of kernel.
FINDING_OF_WASTE = {**BETTER_KERNELS, "padding": "padding", "recomputation": "recomputation"}
# Each finer cause, with the one that it counts as on the critical path.
PART_OF = {
    "unfused": "compute",
    **dict.fromkeys(BETTER_KERNELS, "compute"),
    "host_compute": "compute",
    "optimizer_compute": "compute",
    "optimizer_ops": "small_ops",
    "looped_ops": "small_ops",
    "contention": "python",
    BEFORE: "unknown",
    OWN_CODE: "unknown",
}
COLUMNS = (
    *("compute", "small_ops", "python", "startup", "allocator", "data_loading", "copies", "host_sync", "gc_pause"),
    *("recompile", "communication", "unknown", *PART_OF),
)
COLUMN = {name: index for index, name in enumerate(COLUMNS)}
COMPUTE = ("compute", "unfused", "optimizer_compute", *BETTER_KERNELS)
SMALL_OPS = ("small_ops", "optimizer_ops", "looped_ops")
# With a device, these are its own time, during which the host goes on issuing work.
ON_DEVICE = (*COMPUTE, "copies", "communication")


def on_path(cause: str) -> str:
    return PART_OF.get(cause, cause)


def columns(*causes: str) -> list[int]:
    return [COLUMN[cause] for cause in causes]
