"""Memory that keeps growing, or that has run out. It costs no time, so it stands outside the model of the step."""

from collections import Counter, defaultdict
from itertools import accumulate, pairwise

from profiler.analysis import thresholds
from profiler.analysis.problems import RanOut, RunGrowth, StepGrowth
from profiler.analysis.rank_summary import Memory, Place, RankSummary
from profiler.records.journal_notes import GOT_SIGTERM
from profiler.records.memory import Growth, Level, steady_growth
from profiler.records.monitor_record import MonitorRecord

_FIX_FOR_HOLDER = {
    "process": "release_tensors",
    "device": "release_tensors",
    "shared": "copy_kept_batches",
    "workers": "bound_dataset_memory",
    "children": "bound_child_memory",
    "dev_shm": "unlink_shared_memory",
}
_FIX_FOR_SHORTAGE = {"device": "hold_less", "dev_shm": "enlarge_dev_shm"}


def find_step_growth(ranks: list[RankSummary]) -> StepGrowth | None:
    every = [(rank.number, memory) for rank in ranks for memory in rank.memory]
    growing = [pair for pair in every if _growth(pair[1]) >= thresholds.MIN_STEP_GROWTH_BYTES]
    if not growing:
        return None
    growing.sort(key=lambda pair: -_growth(pair[1]))
    fastest, by_line = growing[0][1], Counter[str]()
    for holder in fastest.kept or fastest.holders[:1]:
        by_line.update({holder.where: holder.bytes} if holder.where else {})
    return StepGrowth(
        id="memory_growth",
        ranks=sorted({rank for rank, _ in growing}),
        share=0.0,
        place=Place.of_line(max(by_line, key=by_line.__getitem__, default=None)),
        fix="release_tensors",
        bytes=_growth(fastest),
        growing=growing,
    )


def _growth(memory: Memory) -> int:
    """Bytes that every step adds. The first step is no baseline: it fills what later steps reuse."""
    levels = memory.bytes_after_step
    return min(after - before for before, after in pairwise(levels)) if len(levels) >= 3 else 0


def find_run_growth(records: list[MonitorRecord]) -> list[RunGrowth]:
    """One for each kind of holder, with the figures of the rank that runs out first."""
    every = [(record, growth) for record in records for growth in _growth_in(record)]
    # A launcher can start the other ranks from the first, and all ranks on a host see one /dev/shm.
    own = {(record.host, record.rank) for record, growth in every if growth.holder not in ("children", "dev_shm")}
    every = [
        (record, growth)
        for record, growth in every
        if growth.holder not in ("children", "dev_shm")
        or not any(host == record.host and rank != record.rank for host, rank in own)
    ]
    on_host = defaultdict[str, float](float)
    for record, growth in every:
        on_host[record.host] += growth.bytes_per_second * (growth.holder not in ("device", "dev_shm"))
    found: dict[str, RunGrowth] = {}
    for record, growth in every:
        rate = growth.bytes_per_second if growth.holder in ("device", "dev_shm") else on_host[record.host]
        left = growth.spare_bytes / rate if growth.spare_bytes is not None and rate > 0 else None
        left = None if record.failure and record.failure.shortage in ("host", "device", "dev_shm") else left
        first = found.setdefault(
            growth.holder,
            RunGrowth(
                id="memory_growth",
                ranks=[],
                share=0.0,
                cause=growth.holder,
                fix=_FIX_FOR_HOLDER[growth.holder],
                growth=growth,
                seconds_left=left,
            ),
        )
        first.ranks.append(record.rank)
        if left is not None and (first.seconds_left is None or left < first.seconds_left):
            first.growth, first.seconds_left = growth, left
    return sorted(found.values(), key=lambda one: -one.growth.bytes_per_second)


def _growth_in(record: MonitorRecord) -> list[Growth]:
    """A record from before 0.5 has only the chart of its own process."""
    if record.memory:
        return record.memory.growth
    seconds = accumulate(one.total_us / 1e6 for one in record.stretches)
    levels = [
        Level(at, one.first_step, one.host_bytes, device=one.device_bytes or 0)
        for at, one in zip(seconds, record.stretches, strict=True)
    ]
    found = list(filter(None, (steady_growth(levels, "process"), steady_growth(levels, "device"))))
    for growth in found:
        growth.spare_bytes = record.spare_device_bytes if growth.holder == "device" else record.spare_host_bytes
    return [one for one in found if one.levels[-1] - one.levels[0] >= thresholds.MIN_RUN_GROWTH_BYTES]


def is_killed_from_outside(record: MonitorRecord) -> bool:
    """By SIGKILL, or in a way that left no word."""
    return record.was_killed and record.ending == "killed" and record.ended != GOT_SIGTERM


def find_shortage(failed: MonitorRecord | None) -> RanOut | None:
    """`failed` is the first rank that did. A kill alone is no sign of a shortage."""
    if failed is None or (memory := failed.memory) is None:
        return None
    shortage, last = failed.failure.shortage if failed.failure else None, memory.fullest_of_late
    is_by_kernel = failed.written_at - (memory.oom_kill_at or 0) < thresholds.OOM_KILL_SECONDS
    is_full = bool(last and memory.host_limit and last.host > thresholds.NEARLY_FULL * memory.host_limit)
    if not shortage and not (is_killed_from_outside(failed) and (is_by_kernel or is_full)):
        return None
    is_short = shortage != "worker_killed" or is_by_kernel or is_full
    allocated, reserved = memory.chart[-1].device if memory.chart else 0, memory.device_reserved or 0
    is_fragmented = (
        shortage == "device" and allocated > 0 and reserved - allocated > thresholds.UNUSED_RESERVE * reserved
    )
    leaks = (_FIX_FOR_HOLDER[one.holder] for one in memory.growth if (one.holder == "device") == (shortage == "device"))
    return RanOut(
        id="out_of_memory" if is_short else "worker_killed",
        ranks=[failed.rank],
        share=0.0,
        place=Place.of_line(failed.failure.where) if failed.failure and shortage != "worker_killed" else None,
        fix=next(leaks, _FIX_FOR_SHORTAGE.get(shortage or "", "hold_less_on_host")) if is_short else "find_killer",
        shortage=shortage,
        memory=memory,
        is_by_kernel=is_by_kernel,
        is_fragmented=is_fragmented,
    )
