"""Which ranks the others wait for: a steady straggler, one that moves, and a pipeline's fill and drain.

A rank's own work is its step less its communication. Ranks are only set against those that they are joined to by
matched collectives, and a rank is only blamed if a replay with it brought level is shorter.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from profiler.analysis.across_ranks.graph import BEFORE, COLUMN, COLUMNS
from profiler.analysis.findings.causes import CAUSES, LEAST_COMMON_GAIN, LEAST_GAIN, advice_for
from profiler.analysis.findings.model import Model
from profiler.analysis.summary import Finding, RankSummary
from profiler.analysis.wording import duration, ranks_label
from profiler.trace import classify

_COMPUTE = [COLUMN[name] for name in ("compute", "unfused", "slow_matmul")]
# Time that a trace does not explain may be a wait, so it is nobody's work.
_IS_OWN = np.array([name not in ("communication", "unknown") for name in COLUMNS])
_ALIKE = 0.7
_USUALLY = 0.75
_PEERS_COMPARED = 16
_MOST_STRAGGLERS = 3
_COMPUTE_ADVICE = (
    "If its batches are larger or longer, balance them across ranks. If the work is equal, check its host for "
    "throttling, a faulty device, or other processes on its cores."
)
_STAGE_ADVICE = "Move layers from this stage to the lighter ones, until all stages take about equally long."
_BEFORE_ADVICE = (
    "The delay arises before the capture, so this trace cannot say why. Capture several steps in a row, with the data "
    "loading inside them."
)


def find_blame(model: Model) -> list[Finding]:
    graph = model.graph
    if len(set(graph.component.tolist())) == len(model.ranks):
        return []
    own = _own_times(model)
    usual = _among_peers(model, own, _low_median)
    excess = own.sum(2) - _among_peers(model, own.sum(2), _low_median)
    lateness, is_steady = _lateness(model, excess)
    findings, level = [], np.ones_like(own)
    for _ in range(_MOST_STRAGGLERS):
        worst = int(np.where(is_steady, lateness, -np.inf).argmax())
        if not is_steady[worst] or not model.is_worth_telling(lateness[worst], LEAST_COMMON_GAIN):
            break
        is_late = is_steady & (lateness >= _ALIKE * lateness[worst])
        factors = _levelling(own, usual, excess * is_late[:, None])
        gain = model.replay.gain(model.replay.recorded.scaled(factors))
        if model.is_worth_telling(gain, LEAST_GAIN):
            findings.append(_straggler(model, worst, is_late, lateness[worst], (own - usual)[worst].mean(0), gain))
        level *= factors
        is_steady &= ~is_late
    return findings + _imbalance(model, own * level, level) + _bubble(model)


def all_level(model: Model, but: str) -> Any:
    """Factors that bring every rank down to its peers in each cause but one."""
    own = _own_times(model)
    factors = np.minimum(_among_peers(model, own, _low_median) / np.maximum(own, 1e-9), 1)
    factors[:, :, ~_IS_OWN] = factors[:, :, COLUMN[but]] = 1
    return factors


def _own_times(model: Model) -> Any:
    own = model.times * _IS_OWN
    if any(rank.skeleton is None for rank in model.ranks):
        # In the first release's summaries, waits are known and most of the work is not.
        own[:, :, COLUMN["unknown"]] = model.times[:, :, COLUMN["unknown"]]
    return own


def _low_median(values: Any) -> Any:
    return np.sort(values, 0)[(len(values) - 1) // 2]


def _among_peers(model: Model, values: Any, summarise: Any) -> Any:
    """For each rank, a summary of `values` over the ranks that it is joined to."""
    result, members = np.empty_like(values), defaultdict(list)
    for rank, component in enumerate(model.graph.component.tolist()):
        members[component].append(rank)
    for ranks in members.values():
        result[ranks] = summarise(values[ranks])
    return result


def _lateness(model: Model, excess: Any) -> tuple[Any, Any]:
    """Each rank's mean excess, and whether that is its own habit: it is late in most steps, or nobody else ever is."""
    late, step = np.maximum(excess, 0), model.step_us
    mean = late.mean(1)
    is_usual = (excess > np.maximum(mean[:, None] / 3, LEAST_GAIN * step)).mean(1) >= _USUALLY
    of_all = _among_peers(model, late.sum(1), np.sum)
    is_alone = (late.sum(1) >= 0.85 * of_all) & (mean >= 2 * LEAST_COMMON_GAIN * step)
    return mean, is_usual | is_alone


def _levelling(own: Any, usual: Any, excess: Any) -> Any:
    """Factors that take `excess` off each rank's steps, from the causes in which it is above its peers."""
    above = np.maximum(own - usual, 0)
    removed = above * np.minimum(np.maximum(excess, 0) / np.maximum(above.sum(2), 1e-9), 1)[:, :, None]
    return 1 - removed / np.maximum(own, 1e-9)


def _straggler(model: Model, worst: int, is_late: Any, delay: float, extra: Any, gain: float) -> Finding:
    rank, late = model.ranks[worst], np.flatnonzero(is_late)
    on_time = np.flatnonzero(~is_late & (model.graph.component == model.graph.component[worst]))
    on_time = on_time[:: len(on_time) // _PEERS_COMPARED + 1]
    peers, name = [model.ranks[at] for at in on_time], _largest_cause(extra)
    spent = model.times[:, :, _COMPUTE if name == "compute" else [COLUMN[name]]].sum((1, 2)) / model.graph.steps
    is_stage = len(late) * _stage_count(model, worst) >= len(on_time) + len(late) and _stage_count(model, worst) > 1
    if name == "compute":
        cause, doing = _where_it_computes(rank, peers)
        advice = _STAGE_ADVICE if is_stage else _COMPUTE_ADVICE
    elif name in (BEFORE, "unknown"):
        cause, doing, advice = "unknown", "on something that the trace does not show", _BEFORE_ADVICE
    else:
        cause, doing, advice = name, CAUSES[name].doing, advice_for(name, rank)
    numbers, share = model.numbers(late), min(float(delay) / model.step_us, 1.0)
    subject, is_one = "It" if len(late) == 1 else f"Rank {rank.number}", len(late) == 1
    if is_stage:
        who = f"{ranks_label(numbers)} {'is' if is_one else 'are'} a heavy pipeline stage, by {duration(delay)} a step."
    else:
        who = f"{ranks_label(numbers)} {'holds' if is_one else 'hold'} back the others by {duration(delay)} a step."
    if name == BEFORE:
        why, evidence = f"{subject} begins its step {duration(spent[worst])} after the first rank.", []
    else:
        why = f"{subject} spends {spent[worst] / model.step_us:.0%} of its step {doing}."
        evidence = [
            f"That is {duration(spent[worst])} a step, against {duration(np.median(spent[on_time]))} on the others."
        ]
    if hosts := sorted({model.ranks[at].host or "" for at in late} - {""}):
        evidence.append(f"Late on host: {', '.join(hosts[:4])}.")
    if model.times.shape[1] == 1:
        evidence.append("One step cannot show whether the same rank is late in every step.")
    if name == "compute" and (largest := _largest_extra(rank, peers)) and largest[1] >= 0.2 * delay:
        evidence.append(f"The largest difference is {largest[0][:160]}: {duration(largest[1])} more a step.")
    return Finding("straggler", numbers, share, f"{who} {why}", advice, [model.mending(gain), *evidence], cause, gain)


def _largest_cause(extra: Any) -> str:
    by_cause = {name: extra[column] for name, column in COLUMN.items() if column not in _COMPUTE}
    by_cause["compute"] = extra[_COMPUTE].sum()
    return max(by_cause, key=lambda name: by_cause[name])


def _where_it_computes(rank: RankSummary, peers: list[RankSummary]) -> tuple[str, str]:
    if rank.device:
        return "device_compute", "running kernels"
    phase = max(
        ("forward", "backward", "optimizer"),
        key=lambda name: rank.breakdown.of(name) - np.median([peer.breakdown.of(name) for peer in peers]),
    )
    return phase, f"computing, and most of the excess is in the {phase}{' pass' * (phase != 'optimizer')}"


def _largest_extra(rank: RankSummary, peers: list[RankSummary]) -> tuple[str, float] | None:
    extra: defaultdict[str, float] = defaultdict(float)
    for one, weight in [(rank, 1.0), *((peer, -1 / len(peers)) for peer in peers)]:
        for operator in one.operators:
            if not classify.is_communication(operator.name) and not operator.is_range:
                extra[operator.name] += weight * (
                    operator.step_self_device_us if one.device else operator.step_self_host_us
                )
    return max(extra.items(), key=lambda pair: pair[1], default=None)


def _stage_count(model: Model, rank: int) -> int:
    """How many ranks are in a chain of sends and receives with this one."""
    neighbours = defaultdict(set)
    for match in model.graph.matches:
        if match.kind == "send":
            sender, receiver = (member.rank for member in match.members)
            neighbours[sender].add(receiver)
            neighbours[receiver].add(sender)
    chain, new = set[int](), {rank}
    while new:
        chain |= new
        new = {neighbour for one in new for neighbour in neighbours[one]} - chain
    return len(chain)


def _imbalance(model: Model, own: Any, level: Any) -> list[Finding]:
    """What is left once the steady stragglers are level, and each rank's steady difference is set aside."""
    total = own.sum(2)
    if total.shape[1] < 2:
        return []
    moving = own - own.mean(1, keepdims=True)
    swing = moving.sum(2) - _among_peers(model, moving.sum(2), _low_median)
    latest = swing.argmax(0)
    extra = (moving - _among_peers(model, moving, _low_median))[latest, np.arange(len(latest))].mean(0)
    name = _largest_cause(extra)
    if name in ("compute", "small_ops"):
        # The work must still be done, so it is shared out evenly.
        even = total.mean(1, keepdims=True) + _among_peers(model, moving.sum(2), lambda values: values.mean(0))
        factors = np.where(_IS_OWN, (np.maximum(even, 0) / np.maximum(total, 1e-9))[:, :, None], 1)
    else:
        factors = _levelling(
            own, _among_peers(model, own, _low_median), total - _among_peers(model, total, _low_median)
        )
    levelled = model.replay.recorded.scaled(level)
    gain = model.replay.gain(levelled.scaled(factors)) - model.replay.gain(levelled)
    # On a host that is short of cores, ranks take turns at being late whatever their work.
    if len(set(latest.tolist())) < 2 or not model.is_worth_telling(gain, LEAST_COMMON_GAIN + model.starved_share / 2):
        return []
    share = min(float((swing.max(0) - swing.mean(0)).mean()) / model.step_us, 1.0)
    doing = CAUSES[name].doing if name in CAUSES else "computing" if name == "compute" else "on something unknown"
    advice = (
        "Give all ranks equal work in each step: sort or pack samples by length, or balance the tokens of experts."
        if name in ("compute", "small_ops") or name not in CAUSES
        else advice_for(name, model.ranks[latest[0]])
    )
    order = ", ".join(str(model.ranks[at].number) for at in latest[:12])
    message = f"A different rank is late from step to step, and the others wait {share:.0%} of the step for it."
    evidence = [model.mending(gain), f"The late rank in each step: {order}. It spends the extra time {doing}."]
    cause = name if name in CAUSES or name == "compute" else "unknown"
    return [
        Finding(
            "imbalance", model.numbers(set(latest.tolist())), share, message, advice, evidence, cause, round(gain, 3)
        )
    ]


def _bubble(model: Model) -> list[Finding]:
    """What the busiest stage waits for the others. A heavy stage is a finding of its own."""
    stages = {member.rank for match in model.graph.matches if match.kind == "send" for member in match.members}
    if not stages:
        return []
    gain = model.replay.gain(model.replay.recorded.without_waits_for_sends())
    if not model.is_worth_telling(gain, LEAST_COMMON_GAIN + model.starved_share / 2):
        return []
    share = gain / model.step_us
    message = f"Even the busiest pipeline stage idles for {share:.0%} of the step while the pipeline fills and drains."
    advice = "Use more and smaller microbatches, fewer stages, or an interleaved or zero-bubble schedule."
    return [Finding("bubble", model.numbers(stages), share, message, advice, [model.mending(gain)], gain_us=gain)]
