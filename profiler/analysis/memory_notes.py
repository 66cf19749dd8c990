"""What is said of the memory in a capture or an allocator's snapshot: what takes it, what fits, and what saves some."""

from dataclasses import dataclass

from profiler.analysis.findings.memory import EXPANDABLE_SEGMENTS, HOLD_LESS, PART_NAMES, fragmented, holder_text
from profiler.analysis.findings.problem import Description, Problem
from profiler.analysis.findings.wording import Wording, sentences
from profiler.analysis.rank_summary import PARTS, Holder, Memory, MemoryBudget, Place, RankSummary, Remedy
from profiler.analysis.summary import CaptureSummary
from profiler.common.units import size

_MAX_OTHER_DEVICES = 3
_MAX_DEVICES_WITHOUT_BUDGET = 2
_MAX_LISTED_ACTIVATIONS = 3
_MAX_SNAPSHOT_HOLDERS = 5
_NOTICEABLE_SHARE = 0.02
"""A smaller part of the peak is not worth a sentence."""
_MIN_CHECKPOINTED_SHARE = 0.25
"""Where activations are a smaller part of the peak, checkpointing would save little."""
_MAX_SURE_MULTIPLE = 20
"""Beyond this many times the present batch, small errors in its share of the memory add up."""
_REMEDY_NAMES = {
    "mixed_precision": "torch.autocast in 16 bits",
    "checkpoint_modules": "activation checkpointing of {modules}",
    "shard": "sharding over {ranks} ranks with fully_shard",
    "smaller_optimizer_state": "an optimizer with 8-bit state",
    "fused_optimizer": "an optimizer with fused=True",
}


def memory_notes(ranks: list[RankSummary]) -> list[str]:
    """Describe the memory of the rank with the highest peak."""
    rank = max(ranks, key=lambda rank: (rank.memory_budget and rank.memory_budget.peak_bytes) or 0)
    budgets = [budget for budget in (rank.memory_budget, *rank.other_memory_budgets) if budget]
    of_rank = f" of rank {rank.number}" if len(ranks) > 1 else ""
    lines = []
    for index, budget in enumerate(budgets[: 1 + _MAX_OTHER_DEVICES]):
        if overview := _overview(budget, of_rank):
            lines.append(overview)
        if index == 0:
            lines += _details(budget, rank)

    described = {budget.device for budget in budgets if budget.peak_bytes is not None}
    for memory in rank.memory[:_MAX_DEVICES_WITHOUT_BUDGET]:
        peak = size(memory.peak_bytes)
        if memory.device in described:
            continue
        if memory.device != "cpu":
            lines.append(f"Tensors on {memory.device} peak at {peak}, in {memory.peak_operator}.")
        elif not (described or rank.device):
            lines.append(
                f"The capture itself allocated up to {peak} on cpu, in {memory.peak_operator}. That leaves out what "
                "was there before, such as the weights."
            )
    return lines


def memory_not_checked(ranks: list[RankSummary]) -> str | None:
    """Complete "Not checked: ..." for what the capture does not show of the memory."""
    first = ranks[0]
    budget = first.memory_budget
    devices = {memory.device for rank in ranks for memory in rank.memory}
    if not devices:
        return "memory. Capture with with_memory: true."
    if first.device and devices == {"cpu"}:
        return "the GPU's memory, of which the trace has no events."
    if budget is None or budget.weights_bytes is None:
        if first.source == "record":
            return None
        is_ours = first.run is not None
        remedy = "Call attach(model, optimizer)." if is_ours else "A capture with this profiler counts them."
        return f"the memory of the weights and the optimizer's state. {remedy}"
    if budget.optimizer_bytes is None and budget.gradients_bytes:
        return "the memory of the optimizer's state. Give attach() the optimizer too."
    return None


def _overview(budget: MemoryBudget, of_rank: str) -> str:
    parts = _listed_parts(budget)
    if budget.peak_bytes is not None:
        tensors = f"Tensors{of_rank} on {budget.device} peak at {size(budget.peak_bytes)}: {parts}."
        if budget.reserved_bytes:
            tensors += f" {size(budget.reserved_bytes)} is reserved."
    else:
        tensors = f"Memory{of_rank} on {budget.device}: {parts}." if parts else ""

    process = ""
    process_peak = budget.process_peak_bytes
    if process_peak and budget.device == "cpu":
        process = f"With Python, its libraries and the capture, the process has peaked at {size(process_peak)}."
    elif process_peak and process_peak > (1 + _NOTICEABLE_SHARE) * (budget.peak_bytes or 0):
        process = f"Since the job began, it has had up to {size(process_peak)} allocated there."
    return sentences(tensors, process)


def _details(budget: MemoryBudget, rank: RankSummary) -> list[str]:
    peak = budget.peak_bytes
    if peak is None:
        return []
    lines = []
    if budget.reused_bytes > _NOTICEABLE_SHARE * peak:
        reused = size(budget.reused_bytes)
        lines.append(f"Activations take {reused} more, in the room that gradients take later in the step.")
    if budget.is_fragmented and budget.reserved_bytes:
        lines.append(fragmented(budget.reserved_bytes - peak))

    holders = next(memory.holders for memory in rank.memory if memory.device == budget.device)
    activations = [holder for holder in holders if holder.part == "activations" and (holder.module or holder.where)]
    if activations:
        largest = [f"{size(holder.bytes)} by {holder_text(holder)}" for holder in activations[:_MAX_LISTED_ACTIVATIONS]]
        lines.append(f"The largest activations: {'; '.join(largest)}.")
    if what_fits := _what_fits(budget):
        lines.append(what_fits)
    if budget.remedies:
        lines.append(f"To need less: {'; '.join(map(_remedy_text, budget.remedies))}.")
    activation_bytes = (budget.activations_bytes or 0) + budget.reused_bytes
    if not rank.modules and budget.gradients_bytes and activation_bytes > _MIN_CHECKPOINTED_SHARE * peak:
        lines.append("To learn which modules to checkpoint, capture with with_stack: true.")
    return lines


def _listed_parts(budget: MemoryBudget) -> str:
    sizes = {part: getattr(budget, f"{part}_bytes") for part in PARTS}
    return ", ".join(f"{PART_NAMES[part]} {size(count)}" for part, count in sizes.items() if count)


def _what_fits(budget: MemoryBudget) -> str | None:
    multiple = budget.largest_multiple
    if multiple is None or budget.limit_bytes is None:
        return None
    if budget.outside_bytes:
        room = f"In {size(budget.limit_bytes)}, of which {size(budget.outside_bytes)} is not for tensors,"
    else:
        room = f"In {size(budget.limit_bytes)} of tensors,"
    if not multiple or budget.largest_batch == 0:
        return f"{room} no batch fits."

    is_rough = multiple > _MAX_SURE_MULTIPLE
    if budget.largest_batch:
        text = f"{room} a batch of up to {budget.largest_batch:,} fits. It is {budget.batch:,} now."
    else:
        decimals = 0 if is_rough else 2
        text = f"{room} up to {multiple:,.{decimals}f} times the present batch fits."
    if is_rough:
        text += " So far beyond the present batch, that is rough."
    return text


def _remedy_text(remedy: Remedy) -> str:
    what = _REMEDY_NAMES[remedy.fix].format(modules=remedy.modules, ranks=remedy.ranks)
    rounded_bytes = float(f"{remedy.saved_bytes:.2g}")
    return f"{what} saves about {size(rounded_bytes)}"


@dataclass(kw_only=True)
class MemoryAtPeak:
    """One device in an allocator's snapshot, at its peak or when it ran out."""

    memory: Memory
    budget: MemoryBudget
    allocated: int
    reserved: int
    failed_bytes: int | None
    """The size of the request that could not be served, if there was one."""
    failed_at: Place | None
    is_fragmented: bool
    allocated_at_end: int
    reserved_at_end: int
    entries: int

    @property
    def levels(self) -> str:
        return f"{size(self.allocated)} was allocated and {size(self.reserved)} reserved on {self.memory.device}"

    def largest_holders(self) -> list[str]:
        holders = self.memory.holders
        lines = [f"{size(holder.bytes)} {_origin(holder)}." for holder in holders[:_MAX_SNAPSHOT_HOLDERS]]
        if any(holder.part != "other" for holder in holders):
            lines.insert(0, f"As far as its stacks tell: {_listed_parts(self.budget)}.")
        return lines

    def advice(self) -> str:
        if self.is_fragmented:
            return fragmented(self.reserved - self.allocated, has_request_failed=self.failed_bytes is not None)
        return (
            "To need less, shrink the largest holders: a smaller batch or activation checkpointing for activations, a "
            "16-bit type or sharding for weights and the optimizer's state, and detach() for what outlives its step."
        )


@dataclass(kw_only=True)
class _FailedRequest(Problem):
    peak: MemoryAtPeak

    def describe(self, wording: Wording) -> Description:
        request = size(self.peak.failed_bytes or 0)
        if self.place:
            request += f" at {self.place.where}"
        message = f"Memory ran out on a request for {request}, when {self.peak.levels}."
        return Description(message, self.peak.largest_holders())

    def advice(self, wording: Wording) -> str:
        return self.peak.advice()


def describe_snapshot(name: str, rank: RankSummary, peak: MemoryAtPeak | None) -> CaptureSummary:
    capture = CaptureSummary(name=name, ranks=[rank])
    if peak is None:
        capture.verdict = "The allocator held no memory, and has no history."
        return capture
    if not any(holder.where for holder in peak.memory.holders):
        capture.warnings.append(
            "It has no stacks. Call torch.cuda.memory._record_memory_history() first, or use memory_profile."
        )
    if peak.allocated > peak.reserved:
        capture.warnings.append("Its history has more allocated than was reserved, so the peak is in doubt.")
    at_the_end = (
        f"When the snapshot was taken, {size(peak.allocated_at_end)} was allocated ({peak.allocated_at_end:,} bytes) "
        f"and {size(peak.reserved_at_end)} reserved ({peak.reserved_at_end:,} bytes). Its history has "
        f"{peak.entries:,} entries."
    )
    if peak.failed_bytes is None:
        moment = "peak" if peak.memory.timeline else "snapshot"
        capture.verdict = f"At the {moment}, {peak.levels}."
        capture.notes = [*peak.largest_holders(), at_the_end, peak.advice()]
        return capture

    problem = _FailedRequest(
        id="out_of_memory",
        ranks=[rank.number],
        share=0.0,
        fix=EXPANDABLE_SEGMENTS if peak.is_fragmented else HOLD_LESS,
        place=peak.failed_at,
        peak=peak,
    )
    finding = problem.to_finding(Wording(has_ranks=False))
    capture.verdict = finding.message
    capture.findings = [finding]
    capture.notes = [at_the_end]
    return capture


def _origin(holder: Holder) -> str:
    if not holder.where:
        return "has no stack" if holder.part == "other" else f"was allocated in the backward pass, by {holder.operator}"
    is_autograd_node = "Backward" in holder.operator
    if is_autograd_node:
        return f"was allocated at {holder.where}, by {holder.operator}"
    return f"was allocated at {holder.where}"
