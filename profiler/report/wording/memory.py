"""What is said of the memory in a capture: what takes it, what fits, and what would save some."""

from profiler.analysis.rank_summary import PARTS, Holder, MemoryBudget, RankSummary, Remedy
from profiler.common.units import size

NAMES = dict(zip(PARTS, ("weights", "gradients", "optimizer state", "activations", "other tensors"), strict=True))
_REMEDIES = {
    "mixed_precision": "torch.autocast in 16 bits",
    "checkpoint_modules": "activation checkpointing of {modules}",
    "shard": "sharding over {ranks} ranks with fully_shard",
    "smaller_optimizer_state": "an optimizer with 8-bit state",
    "fused_optimizer": "an optimizer with fused=True",
}
_LISTED_HOLDERS = 3


def memory_lines(ranks: list[RankSummary]) -> list[str]:
    """For the rank with the highest peak."""
    rank = max(ranks, key=lambda rank: (rank.memory_budget and rank.memory_budget.peak_bytes) or 0)
    budgets = [*filter(None, [rank.memory_budget]), *rank.other_memory_budgets]
    of_rank = f" of rank {rank.number}" * (len(ranks) > 1)
    lines = [line for budget in budgets[:1] for line in _account(budget, rank, of_rank)]
    lines += [line for budget in budgets[1:4] for line in _account(budget, rank, of_rank)[:1]]
    whole = {budget.device for budget in budgets if budget.peak_bytes is not None}
    return lines + [
        f"The capture itself allocated up to {size(memory.peak_bytes)} on {memory.device}, in {memory.peak_operator}. "
        "That leaves out what was there before, such as the weights."
        if memory.device == "cpu"
        else f"Tensors on {memory.device} peak at {size(memory.peak_bytes)}, in {memory.peak_operator}."
        for memory in rank.memory[:2]
        if memory.device not in whole and (memory.device != "cpu" or not (whole or rank.device))
    ]


def not_checked(ranks: list[RankSummary]) -> list[str]:
    budget, is_ours = ranks[0].memory_budget, ranks[0].run is not None
    if not any(rank.memory for rank in ranks):
        return ["memory. Capture with with_memory: true."]
    if ranks[0].device and all(memory.device == "cpu" for rank in ranks for memory in rank.memory):
        return ["the GPU's memory, of which the trace has no events."]
    if budget is None or budget.weights_bytes is None:
        remedy = "Call attach(model, optimizer)." if is_ours else "A capture with this profiler counts them."
        return [f"the memory of the weights and the optimizer's state. {remedy}"] * (ranks[0].source != "record")
    if budget.optimizer_bytes is None and budget.gradients_bytes:
        return ["the memory of the optimizer's state. Give attach() the optimizer too."]
    return []


def listed_parts(budget: MemoryBudget) -> str:
    return ", ".join(f"{NAMES[part]} {size(count)}" for part in PARTS if (count := getattr(budget, f"{part}_bytes")))


def holder_text(holder: Holder) -> str:
    return holder.operator + f" of {holder.module}" * bool(holder.module) + f" at {holder.where}" * bool(holder.where)


def _account(budget: MemoryBudget, rank: RankSummary, of_rank: str) -> list[str]:
    is_host, parts = budget.device == "cpu", listed_parts(budget)
    process = ""
    if (most := budget.process_peak_bytes) and is_host:
        process = f" With Python, its libraries and the capture, the process has peaked at {size(most)}."
    elif most and most > 1.02 * (budget.peak_bytes or 0):
        process = f" Since the job began, it has had up to {size(most)} allocated there."
    if budget.peak_bytes is None:
        return [f"Memory{of_rank} on {budget.device}: {parts}.{process}" if parts else process.strip()] * bool(
            parts or process
        )
    reserved = f" {size(budget.reserved_bytes)} is reserved." if budget.reserved_bytes else ""
    lines = [f"Tensors{of_rank} on {budget.device} peak at {size(budget.peak_bytes)}: {parts}.{reserved}{process}"]
    if budget.reused_bytes > 0.02 * budget.peak_bytes:
        lines.append(
            f"Activations take {size(budget.reused_bytes)} more, in the room that gradients take later in the step."
        )
    if budget.is_fragmented and budget.reserved_bytes:
        lines.append(fragmented(budget.reserved_bytes - budget.peak_bytes))
    memory = next(one for one in rank.memory if one.device == budget.device)
    if largest := [one for one in memory.holders if one.part == "activations" and (one.module or one.where)]:
        listed = (f"{size(one.bytes)} by {holder_text(one)}" for one in largest[:_LISTED_HOLDERS])
        lines.append(f"The largest activations: {'; '.join(listed)}.")
    lines += filter(None, [_what_fits(budget)])
    if budget.remedies:
        lines.append(f"To need less: {'; '.join(map(_remedy, budget.remedies))}.")
    if (
        not rank.modules
        and budget.gradients_bytes
        and 4 * ((budget.activations_bytes or 0) + budget.reused_bytes) > budget.peak_bytes
    ):
        lines.append("To learn which modules to checkpoint, capture with with_stack: true.")
    return lines


def fragmented(unused_bytes: int, of_request: bool = False) -> str:
    pieces = ", in pieces too small for the request" * of_request
    return (
        f"Memory is fragmented: {size(unused_bytes)} is reserved but not in use{pieces}. Set "
        "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and keep tensors' sizes the same from step to step."
    )


def _what_fits(budget: MemoryBudget) -> str | None:
    if budget.largest_multiple is None or budget.limit_bytes is None:
        return None
    taken = f", of which {size(budget.outside_bytes)} is not for tensors," if budget.outside_bytes else " of tensors,"
    room = f"In {size(budget.limit_bytes)}{taken}"
    if not budget.largest_multiple or budget.largest_batch == 0:
        return f"{room} no batch fits."
    doubt = " So far beyond the present batch, that is rough." * (budget.largest_multiple > 20)
    if budget.largest_batch:
        return f"{room} a batch of up to {budget.largest_batch:,} fits. It is {budget.batch:,} now.{doubt}"
    return f"{room} up to {budget.largest_multiple:,.{0 if doubt else 2}f} times the present batch fits.{doubt}"


def _remedy(remedy: Remedy) -> str:
    what = _REMEDIES[remedy.fix].format(modules=remedy.modules, ranks=remedy.ranks)
    return f"{what} saves about {size(float(f'{remedy.saved_bytes:.2g}'))}"
