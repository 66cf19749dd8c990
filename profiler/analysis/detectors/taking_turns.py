"""Waits for which no one rank is to blame: the late rank changes from step to step, or a pipeline fills and drains."""

from dataclasses import replace

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import OWN_CODE, SMALL_OPS
from profiler.analysis.detectors.costs import FIXABLE, finding_id
from profiler.analysis.detectors.fixes import KEPT, LIKELY, Candidate, Outcome, standard_error, together, towards
from profiler.analysis.detectors.peers import Stretches, among, largest_cause, low_median, mean, own_times
from profiler.analysis.model.graph import Floats, Scenario
from profiler.analysis.model.step_model import RankFacts, StepModel, with_parts
from profiler.analysis.problems import Bubble, Imbalance
from profiler.analysis.rank_summary import Place

_RANKS_COMPARED = 16


def find_imbalance(model: StepModel, stragglers: list[Candidate]) -> Candidate | None:
    """What is left once the stragglers are fixed, and each rank's steady difference is set aside."""
    peers = model.graph.component
    # Where the groups had to be guessed, one wrong pair would look like a rank that is late once.
    if model.times.shape[1] < 2 or model.has_doubtful_links or len(set(peers.tolist())) == len(peers):
        return None
    if not (model.is_whole or model.ranks[0].trace):
        return None
    level = together([one.change for one in stragglers])(model.job, LIKELY)
    own = own_times(model, level)
    moving = own - own.mean(1, keepdims=True)
    swing = moving.sum(2) - among(peers, moving.sum(2), low_median)
    latest, waits = swing.argmax(0), swing.max(0) - swing.mean(0)
    # On a host that is short of cores, ranks take turns at being late whatever their work.
    least_share = thresholds.MIN_COMMON_SHARE + model.starved_share / 2
    if len(set(latest.tolist())) < 2 or waits.mean() < model.least_us(least_share):
        return None
    cause = largest_cause((moving - among(peers, moving, low_median))[latest, np.arange(len(latest))].mean(0))
    is_work = cause in ("compute", OWN_CODE, *SMALL_OPS)
    late = [model.ranks[at] for at in sorted(set(latest.tolist()))]

    def target(scenario: Scenario) -> Floats:
        stretches = Stretches(model, scenario)
        return stretches.shared_among_peers() if is_work else stretches.levelled(np.ones(len(peers), bool), low_median)

    # In a pipeline, waits pile up from stage to stage, so more is lost than the last rank's delay.
    lost = max(float(waits.mean()), model.gain(towards(target, (0, 0, 0))(level, LIKELY)) - model.gain(level))
    by_stage = among(Stretches(model, level).replicas, own.sum(2).mean(1), mean)
    imbalance = Imbalance(
        id="imbalance",
        ranks=[rank.number for rank in late],
        share=model.share(lost),
        time_us=lost,
        # The monitor has too few samples to say where one step differs from the next.
        place=_most_uneven_place(late[:_RANKS_COMPARED], cause) if late[0].trace else None,
        cause=finding_id(cause) if cause in FIXABLE else "compute" if is_work and late[0].trace else "unknown",
        fix="balance_batches" if is_work else "remove_extra_work",
        worst=model.ranks[latest[0]],
        late_in_turn=[model.ranks[at].number for at in latest],
        has_uneven_stages=is_work and float(np.ptp(by_stage)) >= model.least_us(thresholds.MIN_COMMON_SHARE),
    )
    return Candidate(imbalance, towards(target, KEPT[imbalance.fix or ""]), least_share, standard_error(waits))


def _most_uneven_place(ranks: list[RankFacts], cause: str) -> Place | None:
    places = [place for rank in ranks for place in rank.places_of(*with_parts(cause))]

    def unevenness(place: Place) -> float:
        return sum(one.time_us - one.least_us for one in places if one.function == place.function)

    return max(places, key=unevenness, default=None)


def find_bubble(model: StepModel) -> Candidate | None:
    """What the busiest stage waits for the others."""
    if not model.graph.has_pipeline:
        return None
    idle = model.gain(replace(model.job, bubble=0))
    if idle < model.least_us(thresholds.MIN_COMMON_SHARE + model.starved_share / 2):
        return None
    is_stage = np.bincount(model.graph.pipeline)[model.graph.pipeline] > 1
    stages = [rank for rank, is_one in zip(model.ranks, is_stage, strict=True) if is_one]

    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        return replace(scenario, bubble=KEPT["more_microbatches"][outcome])

    bubble = Bubble(
        id="bubble",
        ranks=[rank.number for rank in stages],
        share=model.share(idle),
        time_us=idle,
        place=next(iter(stages[0].places_of("communication")), None),
        fix="more_microbatches",
    )
    return Candidate(bubble, change, thresholds.MIN_GAIN)
