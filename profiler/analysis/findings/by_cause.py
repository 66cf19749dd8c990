"""One finding for each cause that the step would be shorter without."""

from typing import Any

import numpy as np

from profiler.analysis.across_ranks.replay import Scenario
from profiler.analysis.findings.causes import CAUSES, LEAST_COMMON_GAIN, LEAST_GAIN, advice_for
from profiler.analysis.findings.model import Model
from profiler.analysis.findings.peers import all_level
from profiler.analysis.summary import Finding, RankSummary
from profiler.analysis.wording import counted, duration, ranks_label

_EVIDENCE_RANKS = 2


def find_by_cause(model: Model, of_stragglers: set[str]) -> list[Finding]:
    """A straggler's cause is always told, since it says why."""
    present = [
        name
        for name, cause in CAUSES.items()
        if name != "communication"
        and (name in of_stragglers or model.is_worth_telling(model.mean(name).max(), cause.least_share))
    ]
    findings = []
    for name in present:
        gain = model.replay.gain(model.replay.recorded.without(name))
        if name in of_stragglers or model.is_worth_telling(gain, LEAST_GAIN):
            findings.append(_describe(model, name, gain, model.mending(gain)))
        elif together := _gain_with_the_rest(model, name):
            findings.append(_describe(model, name, gain, model.mending_both(gain, together)))
    return findings


def _gain_with_the_rest(model: Model, name: str) -> float | None:
    """Two troubles on different ranks can hide each other."""
    own = model.mean(name)
    if own.min() > own.max() / 2:
        return None
    rest: Scenario = model.replay.recorded.scaled(all_level(model, but=name))
    before, after = model.replay.gain(rest), model.replay.gain(rest.without(name))
    return after if model.is_worth_telling(after - before, LEAST_COMMON_GAIN) else None


def _describe(model: Model, name: str, gain: float, mending: str) -> Finding:
    own: Any = model.mean(name)
    affected = [int(at) for at in np.argsort(-own, kind="stable") if own[at] >= own.max() / 2]
    worst, numbers = model.ranks[affected[0]], model.numbers(affected)
    share = min(float(own.max()) / model.step_us, 1.0)
    if len(affected) > 1:
        subject = f"{ranks_label(numbers)} spend up to {share:.0%} of their"
    else:
        who = "The job" if len(model.ranks) == 1 and not worst.rank else ranks_label(numbers)
        subject = f"{who} spends {share:.0%} of its"
    if name == "host_sync" and name in worst.symptoms:
        share = max(share, min(worst.symptoms[name].time_us / worst.measured_steps / model.step_us, 1.0))
    evidence = [_evidence(model.ranks[at], name, own[at], model.unit) for at in affected[:_EVIDENCE_RANKS]]
    message = f"{subject} {model.unit} {CAUSES[name].doing}."
    return Finding(name, numbers, share, message, advice_for(name, worst), [mending, *evidence], gain_us=gain)


def _evidence(rank: RankSummary, name: str, time_us: float, unit: str) -> str:
    text = f"Rank {rank.number} loses {duration(time_us)} in {'each step' if unit == 'step' else 'the trace'}"
    if (seen := rank.symptoms.get(name)) and seen.count:
        if seen.count < rank.measured_steps:
            text += f" on average, with {counted(seen.count, CAUSES[name].counted)} in {rank.measured_steps} steps"
        else:
            text += f", with {counted(seen.count / rank.measured_steps, CAUSES[name].counted)}"
        if seen.culprit:
            lead = {"python": "The longest is", "small_ops": "The most frequent is"}.get(name, "Most of it is in")
            text += f". {lead} {seen.culprit[:160]}"
    return f"{text}."
