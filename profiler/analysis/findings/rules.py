"""Decide which measurements are worth telling, and say what to do about each."""

from dataclasses import dataclass
from itertools import pairwise

from profiler.analysis.summary import Finding, Memory, RankSummary, Symptom
from profiler.analysis.wording import duration, ranks_label, size

MIN_COST_US = 2000.0
MIN_GROWTH_BYTES = 256 * 1024
_EVIDENCE_RANKS = 4


@dataclass(frozen=True)
class Rule:
    min_share: float
    doing: str
    """Completes "It spends 50% of its step ..."."""
    advice: str
    counted: str
    min_count: float = 0
    """For each step."""


RULES = {
    "data_loading": Rule(
        0.15,
        "waiting for the DataLoader",
        "Try more DataLoader workers (num_workers, persistent_workers=True), move decoding and augmentation out "
        "of __getitem__, or put the data on faster storage.",
        "Waits",
    ),
    "communication": Rule(
        0.15,
        "in communication that no computation hides",
        "Synchronise less often (gradient accumulation with no_sync()), send less (a bf16 communication hook), "
        "or raise the batch on each rank. If the bandwidth is far below the link's, check the network settings.",
        "Collectives",
    ),
    "small_ops": Rule(
        0.4,
        "issuing operators too small to be worth their overhead",
        "Fuse them with torch.compile (on a GPU, with mode='reduce-overhead'), use a fused or foreach optimizer, "
        "replace Python loops by batched operators, or raise the batch size.",
        "Calls under 20 us",
        min_count=100,
    ),
    "host_sync": Rule(
        0.1,
        "blocked on the device, unable to queue more work",
        "Keep values on the device: call .item(), .cpu() and print(tensor) only every N steps, avoid branching "
        "on tensors, and remove explicit synchronize() calls.",
        "Blocking calls",
    ),
    "copies": Rule(
        0.15,
        "copying memory",
        "Keep tensors in one place, type and layout. For transfers to a device, use pin_memory=True with "
        "non_blocking=True, and send fewer and larger tensors.",
        "Copies",
    ),
    "gc_pause": Rule(
        0.05,
        "in Python's garbage collector",
        "Call gc.freeze() after set-up, or gc.disable() and then gc.collect() on all ranks at the same step, "
        "every few hundred steps.",
        "Collections",
    ),
    "recompile": Rule(
        0.05,
        "compiling in torch.compile",
        "Run with TORCH_LOGS=recompiles to see which guard fails. Pad inputs to a few shapes, or use "
        "torch._dynamo.mark_dynamic. If this was the first compilation, capture later steps.",
        "Compilations",
    ),
}
# On the CPU these compete with the computation for the same cores, and a healthy job has more of them.
_CPU_MIN_SHARES = {"copies": 0.3, "communication": 0.25}


def rank_findings(ranks: list[RankSummary]) -> list[Finding]:
    findings = []
    for name, rule in RULES.items():
        symptoms = [(rank, _symptom(rank, name)) for rank in ranks]
        affected = [(rank, symptom) for rank, symptom in symptoms if _is_serious(name, rule, rank, symptom)]
        if affected:
            findings.append(_describe(name, rule, affected, len(ranks)))
    return findings + _memory_growth(ranks)


def share_of(rank: RankSummary, total_us: float) -> float:
    return min(total_us / rank.measured_steps / rank.step_us, 1.0) if rank.step_us else 0.0


def named_ranks(ranks: list[RankSummary]) -> list[int]:
    return sorted(rank.number for rank in ranks)


def _symptom(rank: RankSummary, name: str) -> Symptom:
    if name != "communication":
        return rank.symptoms.get(name, Symptom())
    if not rank.collectives:
        return Symptom()
    longest = max(rank.collectives, key=lambda collective: collective.exposed_us - (collective.wait_us or 0))
    culprit = longest.name
    if longest.bytes and longest.bytes_per_second:
        culprit += f" of {size(longest.bytes)} at {size(longest.bytes_per_second)}/s"
    if rank.wait_us is None:
        culprit += ". Without other ranks' traces, this includes waiting for them"
    known = [
        max(step.breakdown.communication_us - step.wait_us, 0)
        for step in rank.steps
        if step.complete and step.wait_us is not None
    ]
    transfer = sum(known) / len(known) if known else max(rank.breakdown.communication_us - (rank.wait_us or 0), 0)
    return Symptom(transfer * rank.measured_steps, len(rank.collectives), culprit)


def _is_serious(name: str, rule: Rule, rank: RankSummary, symptom: Symptom) -> bool:
    steps, device = rank.measured_steps, rank.device
    if name == "host_sync" and device and device.idle_us < 0.05 * device.span_us:
        return False  # Waiting for a device that never runs dry costs nothing.
    min_share = rule.min_share if device else _CPU_MIN_SHARES.get(name, rule.min_share)
    min_cost = MIN_COST_US / 4 if device else MIN_COST_US
    return (
        share_of(rank, symptom.time_us) >= min_share
        and symptom.time_us / steps >= min_cost
        and symptom.count / steps >= rule.min_count
    )


def _describe(name: str, rule: Rule, affected: list[tuple[RankSummary, Symptom]], rank_count: int) -> Finding:
    affected.sort(key=lambda pair: -share_of(pair[0], pair[1].time_us))
    worst, symptom = affected[0]
    numbers = named_ranks([rank for rank, _ in affected])
    share, unit = share_of(worst, symptom.time_us), "step" if worst.steps else "trace"
    if len(affected) > 1:
        subject = f"{ranks_label(numbers)} spend up to {share:.0%} of their {unit}"
    else:
        subject = (
            f"{'The job' if rank_count == 1 and not worst.rank else ranks_label(numbers)} spends {share:.0%} of its "
            f"{unit}"
        )
    evidence = [
        f"Rank {rank.number}: {duration(seen.time_us / rank.measured_steps)} of a {duration(rank.step_us)} {unit}. "
        f"{rule.counted} in each: {round(seen.count / rank.measured_steps, 1):,g}."
        + (f" Largest: {seen.culprit[:160]}." if seen.culprit else "")
        for rank, seen in affected[:_EVIDENCE_RANKS]
    ]
    return Finding(name, numbers, share, f"{subject} {rule.doing}.", rule.advice, evidence)


def _growth(memory: Memory) -> int:
    """Bytes that every step adds. The first step is no baseline: it fills what later steps reuse."""
    levels = memory.bytes_after_step
    return min(after - before for before, after in pairwise(levels)) if len(levels) >= 3 else 0


def _memory_growth(ranks: list[RankSummary]) -> list[Finding]:
    growing = sorted(
        ((rank, memory) for rank in ranks for memory in rank.memory if _growth(memory) >= MIN_GROWTH_BYTES),
        key=lambda pair: -_growth(pair[1]),
    )
    if not growing:
        return []
    numbers, worst = sorted({rank.number for rank, _ in growing}), growing[0][1]
    evidence = [
        f"Rank {rank.number}, {memory.device}, after each step: {', '.join(map(size, memory.bytes_after_step[-6:]))}. "
        f"Held at the peak by: {', '.join(holder.operator for holder in memory.holders[:3])}."
        for rank, memory in growing[:_EVIDENCE_RANKS]
    ]
    message = (
        f"{ranks_label(numbers)}: allocated {worst.device} memory grows by at least {size(_growth(worst))} in every "
        "step."
    )
    return [Finding("memory_growth", numbers, 0.0, message, GROWTH_ADVICE, evidence)]


GROWTH_ADVICE = (
    "Look for tensors that outlive their step, such as a list of losses or outputs. Store loss.item() or "
    "tensor.detach(), and bound caches."
)
