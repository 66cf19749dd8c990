"""The causes that a moment of a step can have. The model keeps finer ones than the answer shows."""

# A rank whose step began later than its peers', and still ended with theirs, was late with something before it.
BEFORE = "before"
# In a monitored run: time in a function that the samples of no other rank show.
OWN_CODE = "own_code"
# Each finer cause, with the one that it counts as on the critical path.
PART_OF = {
    "unfused": "compute",
    "slow_matmul": "compute",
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
COMPUTE = ("compute", "unfused", "slow_matmul", "optimizer_compute")
SMALL_OPS = ("small_ops", "optimizer_ops", "looped_ops")
# With a device, these are its own time, during which the host goes on issuing work.
ON_DEVICE = (*COMPUTE, "copies", "communication")


def on_path(cause: str) -> str:
    return PART_OF.get(cause, cause)


def columns(*causes: str) -> list[int]:
    return [COLUMN[cause] for cause in causes]
