"""What is said of an allocator's snapshot."""

from profiler.analysis.problems import MemoryAtPeak
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import CaptureSummary, Finding
from profiler.figures import size

_MOST_HOLDERS = 5


def describe_snapshot(name: str, rank: RankSummary, peak: MemoryAtPeak | None) -> CaptureSummary:
    capture = CaptureSummary(name=name, ranks=[rank], verdict="The allocator held no memory, and has no history.")
    if peak is None:
        return capture
    holders = peak.memory.holders
    held = [
        f"{size(holder.bytes)} {f'was allocated at {holder.where}' if holder.where else 'has no stack'}."
        for holder in holders[:_MOST_HOLDERS]
    ]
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


def _advice(peak: MemoryAtPeak) -> str:
    if peak.is_fragmented:
        pieces = ", in pieces too small for the request" * (peak.failed_bytes is not None)
        return (
            f"{size(peak.reserved - peak.allocated)} was reserved but not in use{pieces}. Set "
            "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and keep tensors' sizes the same from step to step."
        )
    return (
        "To need less, shrink the largest holders: a smaller batch or activation checkpointing for activations, a "
        "16-bit type or sharding for weights and the optimizer's state, and detach() for what outlives its step."
    )
