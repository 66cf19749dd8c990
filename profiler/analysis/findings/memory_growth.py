"""Memory that grows in every step. It costs no time, so it stands outside the model of the step."""

from itertools import pairwise

from profiler.analysis.summary import Finding, Holder, Memory, RankSummary
from profiler.analysis.wording import ranks_label, size

MIN_GROWTH_BYTES = 256 * 1024
_EVIDENCE_RANKS = 4
GROWTH_ADVICE = (
    "Look for tensors that outlive their step, such as a list of losses or outputs. Store loss.item() or "
    "tensor.detach(), and bound caches."
)


def _growth(memory: Memory) -> int:
    """Bytes that every step adds. The first step is no baseline: it fills what later steps reuse."""
    levels = memory.bytes_after_step
    return min(after - before for before, after in pairwise(levels)) if len(levels) >= 3 else 0


def find_memory_growth(ranks: list[RankSummary]) -> list[Finding]:
    growing = sorted(
        ((rank, memory) for rank in ranks for memory in rank.memory if _growth(memory) >= MIN_GROWTH_BYTES),
        key=lambda pair: -_growth(pair[1]),
    )
    if not growing:
        return []
    numbers, worst = sorted({rank.number for rank, _ in growing}), growing[0][1]
    evidence = [
        f"Rank {rank.number}, {memory.device}, after each step: {', '.join(map(size, memory.bytes_after_step[-6:]))}. "
        f"Held at the peak by: {', '.join(map(_name, memory.holders[:3]))}."
        for rank, memory in growing[:_EVIDENCE_RANKS]
    ]
    message = (
        f"{ranks_label(numbers)}: allocated {worst.device} memory grows by at least {size(_growth(worst))} in every "
        "step."
    )
    where = next((holder.where for holder in worst.holders[:1]), None)
    return [Finding("memory_growth", numbers, 0.0, message, GROWTH_ADVICE, evidence, where=where)]


def _name(holder: Holder) -> str:
    return holder.operator + f" of {holder.module}" * bool(holder.module) + f" at {holder.where}" * bool(holder.where)
