"""Memory that keeps growing. It costs no time, so it stands outside the model of the step."""

from itertools import pairwise
from statistics import median

from profiler.analysis import thresholds
from profiler.analysis.problems import RunGrowth, StepGrowth
from profiler.analysis.rank_summary import Memory, Place, RankSummary
from profiler.store.monitor_record import MonitorRecord


def find_step_growth(ranks: list[RankSummary]) -> StepGrowth | None:
    every = [(rank.number, memory) for rank in ranks for memory in rank.memory]
    growing = [pair for pair in every if _growth(pair[1]) >= thresholds.LEAST_STEP_GROWTH_BYTES]
    if not growing:
        return None
    growing.sort(key=lambda pair: -_growth(pair[1]))
    return StepGrowth(
        id="memory_growth",
        ranks=sorted({rank for rank, _ in growing}),
        share=0.0,
        place=next((Place.of_line(holder.where) for holder in growing[0][1].holders), None),
        fix="release_tensors",
        bytes=_growth(growing[0][1]),
        growing=growing,
    )


def _growth(memory: Memory) -> int:
    """Bytes that every step adds. The first step is no baseline: it fills what later steps reuse."""
    levels = memory.bytes_after_step
    return min(after - before for before, after in pairwise(levels)) if len(levels) >= 3 else 0


def find_run_growth(records: list[MonitorRecord]) -> RunGrowth | None:
    growing = [
        found for record in records for is_on_device in (False, True) if (found := _of_run(record, is_on_device))
    ]
    if not growing:
        return None
    first = min(growing, key=lambda one: (one.seconds_left is None, one.seconds_left or -one.bytes_per_second))
    first.ranks = sorted({one.ranks[0] for one in growing})
    return first


def _of_run(record: MonitorRecord, is_on_device: bool) -> RunGrowth | None:
    levels = [(one.device_bytes if is_on_device else one.host_bytes) or 0 for one in record.stretches]
    count = len(levels)
    if count < thresholds.LEAST_GROWTH_POINTS or levels[-1] <= levels[0]:
        return None
    # Steady growth shows in every fifth of the run. Start-up and a single capture do not.
    fifths = [median(levels[count * at // 5 : count * (at + 1) // 5]) for at in range(5)]
    if min(after - before for before, after in pairwise(fifths)) < thresholds.LEAST_RUN_GROWTH_BYTES / 4:
        return None
    rate = (fifths[-1] - fifths[0]) / (0.8 * max(sum(one.total_us for one in record.stretches), 1) / 1e6)
    spare = record.spare_device_bytes if is_on_device else record.spare_host_bytes
    return RunGrowth(
        id="memory_growth",
        ranks=[record.rank],
        share=0.0,
        fix="release_tensors",
        is_on_device=is_on_device,
        bytes_per_second=rate,
        seconds_left=None if spare is None else spare / rate,
        levels=fifths,
    )
