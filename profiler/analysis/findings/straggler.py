"""The rank that the others wait for, and why it is late.

In synchronous training every rank has the same step time. The late rank is the one that waits least.
"""

from collections import defaultdict
from collections.abc import Callable
from statistics import median

from profiler.analysis.findings.rules import MIN_COST_US, RULES, named_ranks, share_of
from profiler.analysis.summary import Finding, RankSummary
from profiler.analysis.wording import duration, ranks_label
from profiler.trace import classify

MIN_SHARE = 0.1
# A rank that is late in only some steps must cost this much, to stand out from noise.
MIN_OCCASIONAL_SHARE = 0.25
_PEERS_COMPARED = 16
_COMPUTE_ADVICE = (
    "If its batches are larger or longer, balance them across ranks. If the work is equal, check its host for "
    "throttling, a faulty device, or other processes on its cores."
)
_PHASE_CAUSES = {
    "forward": ("in the forward pass", _COMPUTE_ADVICE),
    "backward": ("in the backward pass", _COMPUTE_ADVICE),
    "optimizer": ("in the optimizer", _COMPUTE_ADVICE),
    "other": (
        "outside any PyTorch operator",
        "Look for work that only this rank does, such as logging, checkpoints or file access, and move it off the "
        "training thread. Wrap suspects in prof.span(), or capture at level2, to see where.",
    ),
}


def find_stragglers(ranks: list[RankSummary]) -> list[Finding]:
    matched = [rank for rank in ranks if rank.wait_us is not None]
    if len(matched) < 2:
        return []
    by_wait = sorted(matched, key=lambda rank: rank.wait_us or 0)
    typical = by_wait[len(by_wait) * 3 // 4]

    def lateness(rank: RankSummary) -> float:
        return (typical.wait_us or 0) - (rank.wait_us or 0)

    worst = by_wait[0]
    delay = lateness(worst)
    share = share_of(typical, delay * typical.measured_steps)
    if delay < MIN_COST_US or share < (MIN_SHARE if _is_usually_late(worst, typical) else MIN_OCCASIONAL_SHARE):
        return []
    late = [rank for rank in by_wait if lateness(rank) >= 0.7 * delay]
    on_time = by_wait[len(late) :]
    cause, explanation, advice, evidence = _explain(worst, on_time[:: len(on_time) // _PEERS_COMPARED + 1], delay)
    verb, subject = ("holds", "It") if len(late) == 1 else ("hold", f"Rank {worst.number}")
    hosts = sorted({rank.host for rank in late if rank.host})
    evidence.insert(
        0,
        f"In collectives, rank {typical.number} waits {duration(typical.wait_us or 0)} a step, and rank {worst.number} "
        f"waits {duration(worst.wait_us or 0)}." + (f" Late on host: {', '.join(hosts[:4])}." if hosts else ""),
    )
    numbers = named_ranks(late)
    message = f"{ranks_label(numbers)} {verb} back the others by {duration(delay)} a step. {subject} {explanation}."
    return [Finding("straggler", numbers, share, message, advice, evidence, cause)]


def _is_usually_late(rank: RankSummary, typical: RankSummary) -> bool:
    theirs = {step.step: step for step in typical.steps if step.complete and step.wait_us is not None}
    is_late = [
        (theirs[step.step].wait_us or 0) - (step.wait_us or 0) > MIN_SHARE / 2 * step.duration_us
        for step in rank.steps
        if step.step in theirs
    ]
    return len(is_late) > 1 and sum(is_late) >= 0.75 * len(is_late)


def _explain(rank: RankSummary, peers: list[RankSummary], delay: float) -> tuple[str, str, str, list[str]]:
    def symptom(name: str) -> Callable[[RankSummary], float]:
        return lambda one: one.symptoms[name].time_us / one.measured_steps if name in one.symptoms else 0.0

    def phase(name: str) -> Callable[[RankSummary], float]:
        return lambda one: one.breakdown.of(name)

    def excess(measure: Callable[[RankSummary], float]) -> float:
        return measure(rank) - median(map(measure, peers))

    # A specific cause, if it explains enough, says more than the phase that it falls in.
    specific = {name: symptom(name) for name in ("data_loading", "gc_pause", "recompile", "copies")}
    general = {name: phase(name) for name in _PHASE_CAUSES}
    cause = max(specific, key=lambda name: excess(specific[name]))
    if excess(specific[cause]) >= 0.4 * delay:
        measure, doing, advice = specific[cause], RULES[cause].doing, RULES[cause].advice
    elif rank.device and excess(_kernel_time) >= 0.4 * delay:
        cause, measure, doing, advice = "device_compute", _kernel_time, "running kernels", _COMPUTE_ADVICE
    else:
        cause = max(general, key=lambda name: excess(general[name]))
        measure, (doing, advice) = general[cause], _PHASE_CAUSES[cause]
    evidence = [
        f"Time {doing}: {duration(measure(rank))} a step, against {duration(median(map(measure, peers)))} on the "
        "others."
    ]
    if cause not in specific and (extra := _largest_extra(rank, peers)) and extra[1] >= 0.2 * delay:
        evidence.append(f"The largest difference is {extra[0][:160]}: {duration(extra[1])} more a step.")
    return (
        cause,
        f"spends {share_of(rank, measure(rank) * rank.measured_steps):.0%} of its step {doing}",
        advice,
        evidence,
    )


def _kernel_time(rank: RankSummary) -> float:
    return rank.device.compute_us / rank.measured_steps if rank.device else 0.0


def _largest_extra(rank: RankSummary, peers: list[RankSummary]) -> tuple[str, float] | None:
    extra: defaultdict[str, float] = defaultdict(float)
    for one, weight in [(rank, 1.0), *((peer, -1 / len(peers)) for peer in peers)]:
        for operator in one.operators:
            if not classify.is_communication(operator.name):
                extra[operator.name] += weight * max(operator.step_self_host_us, operator.step_self_device_us)
    return max(extra.items(), key=lambda pair: pair[1], default=None)
