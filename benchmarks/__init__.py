"""Our own figures. Each benchmark is the module of its name, and `benchmarks.running` says what it must have."""

NAMES = (
    "field",
    "capture",
    "monitor",
    "always_on",
    "simulated_gpus",
    "wall_clock",
    "memory",
    "analysis",
    "viewing",
    "harness",
    "everyday",
    "comparing",
    "scale",
    "blame",
    "diagnosis",
    "advice",
    "places",
    "soak",
)
