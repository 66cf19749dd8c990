"""Two snapshots of the allocator compared: their peaks, their parts and their holders."""

from collections import Counter

from msgspec import Struct

from profiler.analysis.rank_summary import Memory
from profiler.analysis.summary import SCHEMA_VERSION, CaptureSummary
from profiler.figures import size
from profiler.report.wording.memory import NAMES


class SizeChange(Struct):
    name: str
    before_bytes: int
    after_bytes: int


class SnapshotDiff(Struct, kw_only=True):
    schema_version: int = SCHEMA_VERSION
    before: str
    after: str
    verdict: str
    peak: SizeChange
    reserved: SizeChange
    parts: list[SizeChange]
    holders: list[SizeChange]
    """The largest change comes first."""

    @property
    def change_percent(self) -> float:
        return 100 * (self.peak.after_bytes - self.peak.before_bytes) / (self.peak.before_bytes or 1)


def latest_snapshot(captures: list[CaptureSummary]) -> CaptureSummary | None:
    return next(
        (one for one in reversed(captures) if any(rank.memory and not rank.event_count for rank in one.ranks)), None
    )


def diff_snapshots(before: CaptureSummary, after: CaptureSummary) -> SnapshotDiff:
    old, new = before.ranks[0].memory[0], after.ranks[0].memory[0]
    (old_parts, old_holders), (new_parts, new_holders) = _sums(old), _sums(new)
    holders, change = _changes(old_holders, new_holders), new.peak_bytes - old.peak_bytes
    verdict = f"Both peak at {size(old.peak_bytes)}."
    if change:
        way = "higher" if change > 0 else "lower"
        verdict = (
            f"B peaks at {size(new.peak_bytes)}, which is {size(abs(change))} {way} than A's {size(old.peak_bytes)}."
        )
    if holders:
        first = holders[0]
        verdict += f" The largest change is {first.name}, from {size(first.before_bytes)} to {size(first.after_bytes)}."
    return SnapshotDiff(
        before=before.name,
        after=after.name,
        verdict=verdict,
        peak=SizeChange("allocated", old.peak_bytes, new.peak_bytes),
        reserved=SizeChange("reserved", old.peak_reserved_bytes, new.peak_reserved_bytes),
        parts=_changes(old_parts, new_parts),
        holders=holders,
    )


def _sums(memory: Memory) -> tuple[Counter[str], Counter[str]]:
    parts, holders = Counter[str](), Counter[str]()
    for holder in memory.holders:
        parts[NAMES[holder.part or "other"]] += holder.bytes
        holders[holder.where or holder.operator] += holder.bytes
    return parts, holders


def _changes(old: Counter[str], new: Counter[str]) -> list[SizeChange]:
    changes = [SizeChange(name, old[name], new[name]) for name in sorted(old | new) if old[name] != new[name]]
    return sorted(changes, key=lambda one: -abs(one.after_bytes - one.before_bytes))
