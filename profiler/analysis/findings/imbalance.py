"""Waits for which no one rank is to blame: the late rank changes from step to step, or a pipeline fills and drains."""

from dataclasses import dataclass, replace

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import OWN_CODE, SMALL_OPS, Cause, finding_id
from profiler.analysis.findings.fixes import SAVES_ALL, Kept, define_fix
from profiler.analysis.findings.gains import LIKELY, Candidate, Outcome, standard_error, together, towards
from profiler.analysis.findings.problem import Description, Problem
from profiler.analysis.findings.stragglers import (
    BALANCE_BATCHES,
    MAX_COMPARED_RANKS,
    MAX_LISTED_STEPS,
    REMOVE_EXTRA_WORK,
    Lateness,
)
from profiler.analysis.findings.wording import CAUSE_NAMES, Wording, at_place
from profiler.analysis.ids import FindingCause
from profiler.analysis.model.graph import Floats, Scenario
from profiler.analysis.model.peers import Stretches, among, largest_cause, low_median, mean, own_times
from profiler.analysis.model.step_model import RankFacts, StepModel, with_finer_causes
from profiler.analysis.rank_summary import Place

_NEEDED_WORK = ("compute", OWN_CODE, *SMALL_OPS)
"""Time in these causes cannot be removed, only shared more evenly."""

MORE_MICROBATCHES = define_fix(
    "more_microbatches",
    "Split each batch into twice as many microbatches.",
    Kept(0.85, 0.6, 0.45),
)


@dataclass(kw_only=True)
class Imbalance(Lateness):
    last_ranks: list[int]
    """The rank that came last in each step."""
    has_uneven_stages: bool

    def describe(self, wording: Wording) -> Description:
        wait = wording.time_per_step(self.time_us)
        message = f"A different rank is late from step to step, and the others wait {wait} for it."
        if self.cause and self.cause != "unknown":
            message += f" The extra time is in {CAUSE_NAMES[self.cause]}{at_place(self.place)}."
        evidence = [f"The late rank in each step: {', '.join(map(str, self.last_ranks[:MAX_LISTED_STEPS]))}."]
        if self.has_uneven_stages:
            evidence.append("The pipeline's stages have unequal work too, and the gain is for equal work on all ranks.")
        return Description(message, evidence)

    def advice(self, wording: Wording) -> str:
        if self.has_uneven_stages:
            return "Give all ranks equal work: pack the samples by length, and move layers to the lighter stages."
        return super().advice(wording)


@dataclass(kw_only=True)
class Bubble(Problem):
    def describe(self, wording: Wording) -> Description:
        message = f"Even the busiest pipeline stage idles while the pipeline fills and drains. {self.takes(wording)}"
        return Description(message, [])


def find_imbalance(model: StepModel, stragglers: list[Candidate]) -> list[Candidate]:
    """Find the waits that are left once the stragglers are fixed, and each rank's steady difference is set aside."""
    peers = model.graph.component
    has_traces = model.ranks[0].trace is not None
    step_count = model.times.shape[1]
    # Where the groups had to be guessed, one wrong pair would look like a rank that is late once.
    if step_count < 2 or model.has_doubtful_links or len(set(peers.tolist())) == len(peers):
        return []
    if not (model.is_whole or has_traces):
        return []

    levelled = together([straggler.change for straggler in stragglers])(model.job, LIKELY)
    own_us = own_times(model, levelled)
    varying_us = own_us - own_us.mean(1, keepdims=True)
    delays_us = varying_us.sum(2) - among(peers, varying_us.sum(2), low_median)
    last_in_step = delays_us.argmax(0)
    waits_us = delays_us.max(0) - delays_us.mean(0)
    late_ranks = [model.ranks[index] for index in sorted(set(last_in_step.tolist()))]
    min_share = _min_share(model)
    if len(late_ranks) < 2 or waits_us.mean() < model.least_us(min_share):
        return []

    extra_us = varying_us - among(peers, varying_us, low_median)
    cause = largest_cause(extra_us[last_in_step, np.arange(step_count)].mean(0))
    is_needed_work = cause in _NEEDED_WORK

    def target(scenario: Scenario) -> Floats:
        stretches = Stretches(model, scenario)
        if is_needed_work:
            return stretches.shared_among_peers()
        return stretches.levelled(np.ones(len(peers), bool), low_median)

    # In a pipeline, waits pile up from stage to stage, so more is lost than the last rank's delay.
    replayed_us = model.gain(towards(target, SAVES_ALL)(levelled, LIKELY)) - model.gain(levelled)
    lost_us = max(float(waits_us.mean()), replayed_us)
    by_stage_us = among(Stretches(model, levelled).replicas, own_us.sum(2).mean(1), mean)
    stages_differ = float(np.ptp(by_stage_us)) >= model.least_us(thresholds.MIN_COMMON_SHARE)
    is_traced = late_ranks[0].trace is not None
    unnamed_cause: FindingCause = "compute" if is_needed_work and is_traced else "unknown"
    problem = Imbalance(
        id="imbalance",
        ranks=[rank.number for rank in late_ranks],
        share=model.share(lost_us),
        fix=BALANCE_BATCHES if is_needed_work else REMOVE_EXTRA_WORK,
        time_us=lost_us,
        # The monitor has too few samples to say where one step differs from the next.
        place=_most_uneven_place(late_ranks[:MAX_COMPARED_RANKS], cause) if is_traced else None,
        cause=finding_id(cause) or unnamed_cause,
        last_ranks=[model.ranks[index].number for index in last_in_step],
        has_uneven_stages=is_needed_work and stages_differ,
    )
    return [Candidate(problem, towards(target, problem.fix.kept), min_share, standard_error(waits_us))]


def _min_share(model: StepModel) -> float:
    """On a host that is short of cores, ranks take turns at being late whatever their work."""
    return thresholds.MIN_COMMON_SHARE + thresholds.STARVED_SHARE_AS_NOISE * model.starved_share


def _most_uneven_place(ranks: list[RankFacts], cause: Cause) -> Place | None:
    """Return the place whose time differs most from step to step."""
    places = [place for rank in ranks for place in rank.places_of(*with_finer_causes(cause))]

    def unevenness_us(place: Place) -> float:
        return sum(same.time_us - same.least_us for same in places if same.function == place.function)

    return max(places, key=unevenness_us, default=None)


def find_bubble(model: StepModel) -> list[Candidate]:
    """Find how long the busiest stage of a pipeline waits for the others."""
    if not model.graph.has_pipeline:
        return []
    idle_us = model.gain(replace(model.job, bubble=0))
    if idle_us < model.least_us(_min_share(model)):
        return []
    is_stage = np.bincount(model.graph.pipeline)[model.graph.pipeline] > 1
    stages = [model.ranks[index] for index in np.flatnonzero(is_stage).tolist()]

    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        return replace(scenario, bubble=MORE_MICROBATCHES.kept[outcome])

    problem = Bubble(
        id="bubble",
        ranks=[rank.number for rank in stages],
        share=model.share(idle_us),
        fix=MORE_MICROBATCHES,
        time_us=idle_us,
        place=next(iter(stages[0].places_of("communication")), None),
    )
    return [Candidate(problem, change)]
