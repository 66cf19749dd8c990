"""The monitor's figures, under the names that they have in TensorBoard."""

from profiler.store.monitor_record import Histogram


def scalars_of(
    timers: dict[str, Histogram], samples_per_step: float | None, memory: dict[str, int | None]
) -> dict[str, float]:
    values = {f"memory/{name}_mb": size / 1e6 for name, size in memory.items() if size is not None}
    for name, histogram in timers.items():
        values |= {f"{name}_ms/p{percent}": histogram.percentile(percent) / 1e3 for percent in (50, 90, 99)}
    if (steps := timers.get("step")) and steps.total:
        values["throughput/steps_per_second"] = speed = steps.count / steps.total * 1e6
        if samples_per_step:
            values["throughput/samples_per_second"] = speed * samples_per_step
    return values
