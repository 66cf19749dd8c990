"""What is said of an allocator's snapshot."""

from profiler.analysis.problems import MemoryAtPeak
from profiler.analysis.rank_summary import Holder, RankSummary
from profiler.analysis.summary import CaptureSummary, Finding
from profiler.common.units import size
from profiler.report.wording.memory import fragmented, listed_parts

_MAX_HOLDERS = 5


def describe_snapshot(name: str, rank: RankSummary, peak: MemoryAtPeak | None) -> CaptureSummary:
    capture = CaptureSummary(name=name, ranks=[rank], verdict="The allocator held no memory, and has no history.")
    if peak is None:
        return capture
    holders = peak.memory.holders
    held = [f"{size(holder.bytes)} {_origin(holder)}." for holder in holders[:_MAX_HOLDERS]]
    if any(holder.part != "other" for holder in holders):
        held.insert(0, f"As far as its stacks tell: {listed_parts(peak.budget)}.")
    if not any(holder.where for holder in holders):
        capture.warnings.append(
            "It has no stacks. Call torch.cuda.memory._record_memory_history() first, or use memory_profile."
        )
    if peak.allocated > peak.reserved:
        capture.warnings.append("Its history has more allocated than was reserved, so the peak is in doubt.")
    state = f"{size(peak.allocated)} was allocated and {size(peak.reserved)} reserved on {peak.memory.device}"
    at_the_end = (
        f"When the snapshot was taken, {size(peak.allocated_at_end)} was allocated ({peak.allocated_at_end:,} bytes) "
        f"and {size(peak.reserved_at_end)} reserved ({peak.reserved_at_end:,} bytes). Its history has "
        f"{peak.entries:,} entries."
    )
    if peak.failed_bytes is None:
        capture.verdict = f"At the {'peak' if peak.memory.timeline else 'snapshot'}, {state}."
        capture.notes = [*held, at_the_end, _advice(peak)]
        return capture
    where = f" at {peak.failed_at}" * bool(peak.failed_at)
    capture.verdict = f"Memory ran out on a request for {size(peak.failed_bytes)}{where}, when {state}."
    capture.notes = [at_the_end]
    capture.findings = [
        Finding(
            id="out_of_memory",
            fix="expandable_segments" if peak.is_fragmented else "hold_less",
            ranks=[rank.number],
            where=peak.failed_at,
            share=0.0,
            message=capture.verdict,
            advice=_advice(peak),
            evidence=held,
        )
    ]
    return capture


def _origin(holder: Holder) -> str:
    if holder.where:
        return f"was allocated at {holder.where}" + f", by {holder.operator}" * ("Backward" in holder.operator)
    return "has no stack" if holder.part == "other" else f"was allocated in the backward pass, by {holder.operator}"


def _advice(peak: MemoryAtPeak) -> str:
    if peak.is_fragmented:
        return fragmented(peak.reserved - peak.allocated, of_request=peak.failed_bytes is not None)
    return (
        "To need less, shrink the largest holders: a smaller batch or activation checkpointing for activations, a "
        "16-bit type or sharding for weights and the optimizer's state, and detach() for what outlives its step."
    )
