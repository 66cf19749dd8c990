"""What is said of the computation itself: its waste, and how near it is to the hardware's limit."""

from collections import Counter

from profiler.analysis import thresholds
from profiler.analysis.problems import SmallBatch, Waste
from profiler.analysis.rank_summary import RankSummary, Recomputation, Roofline
from profiler.common.units import counted, duration, flop_rate, size
from profiler.report.wording.terms import Job, Words, at, shortened, takes

_LISTED_KINDS, _LISTED_NAMES = 5, 3
_MIN_JUDGED, _MIN_COMPARED = 0.25, 3
_WHAT = {
    "no_tensor_cores": "matmuls, convolutions or attention run in fp32 and leave the tensor cores unused, such as {}",
    "misaligned": "matmuls have sizes that do not suit the tensor cores, such as {}",
    "attention": "attention is computed in separate steps, with its whole matrix of scores in memory",
    "math_attention": "scaled_dot_product_attention falls back to computing in separate steps",
    "conversions": "kernels convert tensors between NCHW and NHWC around the convolutions",
    "channels_first": "convolutions, batch norms and pooling work on NCHW tensors, which is the slower layout",
    "gather": "kernels only gather data, and compute nothing, such as {}",
    "copy": "kernels only copy data, and compute nothing, such as {}",
}
_ESTIMATED = "This GPU is not in our table. Its rates are estimated from its cores, and its bandwidth is the best seen."


def waste(problem: Waste, job: Job) -> Words:
    symptom, trace, evidence = problem.worst.symptom(problem.column), problem.worst.trace, []
    assert trace is not None
    if problem.column == "padding":
        masks = trace.masks
        widest, longest = max(one.width for one in masks), max(one.longest for one in masks)
        what = f"{1 - _real_share(trace):.0%} of the tokens that the model computes on are padding"
        evidence.append(f"Batches are up to {widest:,} tokens wide, and the longest text has {longest:,}.")
        return f"{job.on(problem.ranks, what)}{at(problem.place)}.", evidence
    if trace.recomputation and problem.column == "recomputation":
        is_doubled = trace.recomputation.repeated >= thresholds.MIN_SHARE_OF_CAUSE
        what = "activation checkpointing runs the forward pass again during the backward pass"
        what += ", and for some layers twice" * is_doubled
        evidence.append(_room_for_activations(trace.recomputation))
    else:
        what = _WHAT[symptom.kind or "no_tensor_cores"].format(shortened(symptom.culprit))
    return f"{job.on(problem.ranks, what)}{at(problem.place)}. {takes(problem, job)}", evidence


def _real_share(rank: RankSummary) -> float:
    return sum(mask.real for mask in rank.masks) / sum(mask.rows * mask.width for mask in rank.masks)


def _room_for_activations(facts: Recomputation) -> str:
    needed = (
        f"about {size(facts.activation_bytes)}" if facts.activation_bytes else "an amount that the trace does not show"
    )
    if facts.spare_bytes is None:
        return f"Keeping those activations takes {needed}. Whether memory has room for them is not known."
    return f"Keeping those activations takes {needed}, and {size(facts.spare_bytes)} of memory is free."


def small_batch(problem: SmallBatch, job: Job) -> Words:
    decoding = problem.decoding
    what = f"memory bandwidth bounds decoding, which reads all weights for {counted(decoding.batch, 'token')}"
    of_peak = f", {decoding.bytes_per_second / problem.bandwidth:.0%} of the bandwidth" if problem.bandwidth else ""
    return (
        f"{job.on(problem.ranks, what)}. Those matmuls take {decoding.share_of_decoding:.0%} of decoding.",
        [f"They read {size(decoding.bytes_per_second)} a second{of_peak}."],
    )


def larger_batch(problem: SmallBatch) -> str:
    low, likely, high = problem.decoding.speed_up
    return (
        f"That gives about {likely:g} times the tokens a second ({low:g} to {high:g}). No single request gets faster."
    )


def nearness(rank: RankSummary, job: Job) -> str:
    """A sentence on the roofline. Empty if too little could be judged."""
    roofline = rank.roofline
    if roofline is None or roofline.judged_us <= _MIN_JUDGED * roofline.unjudged_us:
        return ""
    if roofline.rates.source == "best_seen" and len(roofline.operators) < _MIN_COMPARED:
        return ""
    whole, device = roofline.judged_us + roofline.unjudged_us, _device(rank, job)
    which = (
        "The computation"
        if roofline.judged_us > 0.95 * whole
        else f"The {roofline.judged_us / whole:.0%} of the computation that could be judged"
    )
    is_compute = roofline.compute_bound_us >= roofline.memory_bound_us
    bound = max(roofline.compute_bound_us, roofline.memory_bound_us) / roofline.judged_us
    limit = "the best rates seen" if roofline.rates.source == "best_seen" else f"the limit of the {device}"
    text = f"{which} runs at {roofline.least_us / roofline.judged_us:.0%} of {limit}"
    recording = "" if rank.device or not rank.unrecorded_step_us else " while recording"
    return f"{text}{recording}. {bound:.0%} of it is {'compute' if is_compute else 'memory'}-bound."


def largest_kernels(rank: RankSummary) -> str:
    times = Counter[str]()
    for kernel in rank.kernels:
        times[kernel.name] += round(kernel.step_us) * (kernel.kind == "compute")
    for operator in () if rank.device else rank.operators:
        times[operator.name] += round(operator.step_self_host_us) * (not operator.is_range)
    names = ", ".join(
        f"{shortened(name, 60)} ({duration(time)})" for name, time in times.most_common(_LISTED_NAMES) if time
    )
    return f"The largest {'kernels' if rank.device else 'operators'}: {names}." if names else ""


def not_checked(rank: RankSummary, job: Job) -> list[str]:
    """Each completes "Not checked: ..."."""
    roofline, lines = rank.roofline, []
    if roofline and roofline.unjudged_us >= thresholds.MIN_COMMON_SHARE * (
        whole := roofline.judged_us + roofline.unjudged_us
    ):
        names = ", ".join(shortened(name, 50) for name, _ in roofline.unjudged[:2])
        remedy = "" if rank.shapes else " Capture with record_shapes: true."
        lines.append(
            f"how near the limit {roofline.unjudged_us / whole:.0%} of the computation is, such as {names}.{remedy}"
        )
    if roofline and roofline.judged_us and roofline.rates.source == "best_seen":
        remedy = "It is not in our table." if rank.device else "`profiler doctor` measures them, for later captures."
        lines.append(
            f"the true rates of this {job.device if rank.device else 'CPU'}, which may be far higher. {remedy}"
        )
    if not rank.device:
        lines.append("whether bfloat16 would be faster on this CPU.")
    has_attention = any(one.category == "attention" for one in rank.kernels) or any(
        one.name in ("aten::scaled_dot_product_attention", "aten::embedding") for one in rank.operators
    )
    if (has_attention or "attention" in rank.symptoms) and not rank.masks:
        remedy = " Give attach() the model that takes it, or its compiled form." * bool(rank.run)
        lines.append(f"padding, since no attention mask of two dimensions could be read.{remedy}")
    return lines


def notes(rank: RankSummary, mfu: float | None, step_us: float, reported: set[str], job: Job) -> list[str]:
    """`reported` are the ids of the findings."""
    lines, kinds = [], Counter[str]()
    for kernel in rank.kernels:
        kinds[kernel.category or kernel.kind] += round(kernel.step_us * 1e3)
    if total := kinds.total():
        shares = ", ".join(f"{kind} {time / total:.0%}" for kind, time in kinds.most_common(_LISTED_KINDS) if time)
        lines.append(f"The {job.device}'s time by kind of kernel: {shares}.")
    if rank.roofline:
        lines += _rate(rank, rank.roofline, mfu, step_us, job)
    if rank.masks and "padding" not in reported and _real_share(rank) < 1:
        lines.append(f"{1 - _real_share(rank):.0%} of the tokens are padding.")
    if rank.recomputation and "recomputation" not in reported and (again := rank.symptoms.get("recomputation")):
        time = job.time(again.time_us / rank.measured_steps)
        lines.append(f"Activation checkpointing takes {time}. {_room_for_activations(rank.recomputation)}")
    return lines


def _rate(rank: RankSummary, roofline: Roofline, mfu: float | None, step_us: float, job: Job) -> list[str]:
    lines = [_ESTIMATED] * (roofline.rates.source == "architecture")
    if (rate := (roofline.model_flops or 0) / max(step_us, 1e-9) * 1e6) >= 1e9:
        peak = "dense 16-bit peak" if rank.device else "fp32 rate"
        of_peak = f", an MFU of {mfu:.1%} of the {peak} of the {_device(rank, job)}" if mfu else ""
        lines.append(f"{job.subject([rank.number])} achieves {flop_rate(rate)} over the whole {job.unit}{of_peak}.")
    return lines


def _device(rank: RankSummary, job: Job) -> str:
    return rank.device_name or job.device if rank.device else "CPU"
