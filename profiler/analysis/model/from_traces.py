"""
The model of a capture, from its ranks' summaries.

Take out what recording added, so that causes and gains are those of the job as it runs unrecorded.

Each recorded event made its cause longer, and the unrecorded pace says by how much. What the events cannot explain is
the machine's drift, and is spread over all of the host's work.
"""

from dataclasses import replace

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import COLUMN, COLUMNS, COMPUTE, ON_DEVICE, SMALL_OPS, columns
from profiler.analysis.model.graph import Floats, Graph, Replay, Scenario, links_of
from profiler.analysis.model.matching import Matching, has_unnamed_groups, match_ranks, with_waits
from profiler.analysis.model.older_summaries import add_savings, skeleton_from_totals
from profiler.analysis.model.step_model import StepModel, facts_of_trace, loader_kind
from profiler.analysis.rank_summary import RankSummary

_DATA, _SMALL = COLUMN["data_loading"], columns(*SMALL_OPS)


def without_recording(graph: Graph, replay: Replay, ranks: list[RankSummary]) -> Scenario | None:
    """None if the steps that were timed cannot have done the work of the recorded ones."""
    means, on_device = graph.means, ranks[0].device is not None
    timed = [at for at, rank in enumerate(ranks) if rank.unrecorded_step_us]
    # The DataLoader's part of the pace was timed by itself, so steps are compared without it.
    timed_wait = np.array([0 if on_device else rank.unrecorded_wait_us or 0 for rank in ranks])
    pace = np.array([rank.unrecorded_step_us or 0 for rank in ranks]) - np.where(
        timed_wait, timed_wait, means[:, _DATA]
    )
    usual, mean, spread = _recorded_steps(graph)

    overhead = _overhead(graph, on_device, float(np.median((usual - pace)[timed])), float(np.median(spread)))
    factors = 1 - np.minimum(overhead / np.maximum(means, 1e-9), thresholds.OVERHEAD_LIMITS[1])
    for at in np.flatnonzero(timed_wait * means[:, _DATA]).tolist():
        factors[at, _DATA] = _wait_factor(ranks[at], timed_wait[at] / means[at, _DATA], factors[at, _DATA])
    issuing = replay.recorded.issuing_us
    issuing = np.maximum(issuing - overhead.sum(1), issuing * (1 - thresholds.OVERHEAD_LIMITS[1]))
    scenario = replace(replay.recorded.scaled(factors), issuing_us=issuing)

    # The timed pace is a median. What only some steps do, such as logging, comes on top of it.
    occasional = np.where(mean - usual > thresholds.UNEVEN_STEPS * mean, mean - usual, 0)
    target = float(np.median((pace + occasional + means[:, _DATA] * factors[:, _DATA])[timed]))
    drifts = np.geomspace(1 / thresholds.MAX_DRIFT, thresholds.MAX_DRIFT, 5)
    steps = [replay.step_us(_drifted(scenario, drift, on_device)) for drift in drifts]
    if not steps[0] * (1 - thresholds.UNEVEN_STEPS) <= target <= steps[-1] * (1 + thresholds.UNEVEN_STEPS):
        return None
    # Steps that were slower than the recorded ones were disturbed. And on a busy device, the host's speed hardly shows.
    if np.median((pace - usual)[timed]) > 0 or steps[-1] - steps[0] < thresholds.UNEVEN_STEPS * target:
        return scenario
    return _drifted(scenario, float(np.interp(target, steps, drifts)), on_device)


def _recorded_steps(graph: Graph) -> tuple[Floats, Floats, Floats]:
    """Each rank's median and mean step without its waits for data, and the spread of its steps."""
    lengths = graph.work.sum(1) - graph.work[:, _DATA] + graph.waited
    figures = []
    for first, beyond in zip(graph.first[:-1], graph.first[1:], strict=True):
        steps = np.bincount(graph.step[first:beyond], lengths[first:beyond])
        usual = np.median(steps)
        figures.append((usual, steps.mean(), 1.5 * np.median(np.abs(steps - usual))))
    usual, mean, spread = np.array(figures).T
    return usual, mean, np.maximum(spread, thresholds.RUN_TO_RUN_NOISE * usual)


def _overhead(graph: Graph, on_device: bool, added_us: float, spread_us: float) -> Floats:
    """By rank and column, for one step. Recorded steps took `added_us` longer, give or take `spread_us`."""
    means = graph.means
    events = np.array([[skeleton.events.get(cause, 0.0) for cause in COLUMNS] for skeleton in graph.skeletons])
    if on_device:
        # An event that is recorded while the device is busy costs the step nothing.
        events[:, columns(*ON_DEVICE)] = 0
    small_us, small_events = max(means[:, _SMALL].sum(1).mean(), 1), max(events[:, _SMALL].sum(1).mean(), 1)
    # The time of small operators that all of the events would stand for.
    exposed_us = small_us * max((events.sum(1) - events[:, _DATA]).mean() / small_events, 1)
    usual, doubt = thresholds.USUAL_OVERHEAD
    # The noisier the steps, and the more other work has had room to drift, the less their difference says.
    other_us = 0 if on_device else means[:, columns(*COMPUTE)].sum(1).mean()
    weight = 1 / (1 + (spread_us**2 + (thresholds.CORE_SPEED_NOISE * other_us) ** 2) / (doubt * exposed_us) ** 2)
    share = np.clip(usual + weight * (added_us / exposed_us - usual), *thresholds.OVERHEAD_LIMITS)
    overhead = events * min(share * small_us / small_events, thresholds.MAX_EVENT_COST_US)
    # Operators that take longer to dispatch have more inputs, and so also take longer to record.
    overhead[:, _SMALL] = np.sqrt(overhead[:, _SMALL] * share * means[:, _SMALL])
    return overhead


def _wait_factor(rank: RankSummary, timed_over_recorded: float, without_events: float) -> float:
    """Workers get ahead while recording slows the job, or pauses it. So of two waits for them, the longer is true."""
    if loader_kind(rank) != "no_workers":
        return max(timed_over_recorded, 1)
    return timed_over_recorded if timed_over_recorded * thresholds.MAX_DRIFT >= without_events else without_events


def _drifted(scenario: Scenario, drift: float, on_device: bool) -> Scenario:
    factors = np.full(scenario.hidden_us.shape, drift)
    factors[:, columns("data_loading", "communication", *(ON_DEVICE if on_device else ()))] = 1
    drifted = replace(scenario.scaled(factors), issuing_us=scenario.issuing_us * drift)
    return drifted if on_device else drifted.with_communication(drift)


def model_of_capture(ranks: list[RankSummary]) -> tuple[StepModel, Matching]:
    """Each of its ranks has a copy of the summary that also says how long it waited for the others."""
    for rank in ranks:
        add_savings(rank)
    matching = match_ranks(ranks)
    graph = Graph([rank.skeleton or skeleton_from_totals(rank) for rank in ranks], links_of(matching), matching.shifts)
    replay = Replay(graph)
    is_timed = any(rank.unrecorded_step_us for rank in ranks) and graph.step_us > 0
    unrecorded = without_recording(graph, replay, ranks) if is_timed else None
    model = StepModel(
        ranks=[facts_of_trace(rank) for rank in with_waits(ranks, matching, graph.component.tolist())],
        graph=graph,
        replay=replay,
        job=unrecorded or replay.recorded,
        is_whole=len(ranks) >= max(rank.world_size or 1 for rank in ranks),
        is_unrecorded=unrecorded is not None,
        has_doubtful_links=bool(matching.contradicted) and any(map(has_unnamed_groups, ranks)),
        core_speed_noise=_core_speed_noise(ranks, graph),
    )
    return model, matching


def _core_speed_noise(ranks: list[RankSummary], graph: Graph) -> float:
    work = {(rank.step_flops, sum(one.count for one in rank.operators if one.flops)) for rank in ranks}
    is_same_work = len(work) == 1 and bool(ranks[0].step_flops)
    is_short = graph.step_us * graph.steps.max() < thresholds.CORE_SPEED_LASTS_US
    return thresholds.CORE_SPEED_NOISE if is_same_work and is_short and ranks[0].device is None else 0.0
