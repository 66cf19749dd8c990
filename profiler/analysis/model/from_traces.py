"""Build the model of a capture from its ranks' summaries.

Recording slows a job down. What it added is taken out here, so that causes and gains are those of the job as it runs
when it is not recorded. Each recorded event made its cause longer, and the steps that were timed without recording say
by how much. What the events cannot explain is a drift in the machine's speed, and is spread over all of the host's
work.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import COLUMN, COLUMNS, COMPUTE, ON_DEVICE, SMALL_OPS, columns
from profiler.analysis.model.graph import TINY_US, Floats, Graph, Replay, Scenario, links_of
from profiler.analysis.model.matching import Matching, has_unnamed_groups, match_ranks, with_waits
from profiler.analysis.model.step_model import StepModel, facts_of_trace, loader_kind
from profiler.analysis.rank_summary import RankSummary, Skeleton

_MAX_EVENT_COST_US = 5.0
"""No recorded event is taken to cost more than this. With shapes, an event costs about 1 us."""
_MAX_DRIFT = 2.0
"""If the events leave a larger factor between recorded and unrecorded steps, the two did different work."""
_DRIFTS_TRIED = 5
"""The step is replayed with this many drifts, and the drift that fits is interpolated between them."""
_UNEVEN_STEPS = 0.15
"""A mean step that is this far above the median holds work that only some steps do. Less is jitter."""
_SIGMAS_PER_MEDIAN_DEVIATION = 1.5
"""The standard deviation of a normal distribution is about this many times its median absolute deviation."""

_DATA_LOADING = COLUMN["data_loading"]
_SMALL_OPS = columns(*SMALL_OPS)


def model_of_capture(ranks: list[RankSummary]) -> tuple[StepModel, Matching]:
    """Return the model of a capture, and the matching of its collectives.

    Each rank of the model has a copy of its summary that also says how long it waited for the other ranks.
    """
    matching = match_ranks(ranks)
    skeletons = [_skeleton_of(rank) for rank in ranks]
    graph = Graph(skeletons, links_of(matching), matching.shifts_us)
    replay = Replay(graph)

    unrecorded = None
    if graph.step_us > 0 and any(rank.unrecorded_step_us for rank in ranks):
        unrecorded = _without_recording(graph, replay, ranks)

    summaries = with_waits(ranks, matching, graph.component.tolist())
    world_size = max(rank.world_size or 1 for rank in ranks)
    model = StepModel(
        ranks=[facts_of_trace(summary) for summary in summaries],
        graph=graph,
        replay=replay,
        job=unrecorded or replay.recorded,
        is_whole=len(ranks) >= world_size,
        is_unrecorded=unrecorded is not None,
        has_doubtful_links=matching.contradicted > 0 and any(map(has_unnamed_groups, ranks)),
        core_speed_noise=_core_speed_noise(ranks, graph),
    )
    return model, matching


def _skeleton_of(rank: RankSummary) -> Skeleton:
    assert rank.skeleton is not None, "Only an allocator's snapshot has no skeleton, and it has no steps to model."
    return rank.skeleton


def _core_speed_noise(ranks: list[RankSummary], graph: Graph) -> float:
    """Return the share by which a slower core may explain that a rank takes longer than its peers.

    It can do so in a short capture on the CPU, in which all ranks do the same work.
    """
    workloads = set()
    for rank in ranks:
        calls_with_flops = sum(operator.count for operator in rank.operators if operator.flops)
        workloads.add((rank.step_flops, calls_with_flops))
    is_same_work = len(workloads) == 1 and bool(ranks[0].step_flops)
    is_short = graph.step_us * graph.steps.max() < thresholds.CORE_SPEED_LASTS_US
    if is_same_work and is_short and ranks[0].device is None:
        return thresholds.CORE_SPEED_NOISE
    return 0.0


class _RecordedSteps(NamedTuple):
    """The lengths of the recorded steps without their waits for data, by rank."""

    median_us: Floats
    mean_us: Floats
    spread_us: Floats


def _without_recording(graph: Graph, replay: Replay, ranks: list[RankSummary]) -> Scenario | None:
    """Return the job as it runs unrecorded, or None if the timed steps cannot have done the recorded steps' work."""
    on_device = ranks[0].device is not None
    timed_ranks = [index for index, rank in enumerate(ranks) if rank.unrecorded_step_us]

    def median_of_timed(by_rank: Floats) -> float:
        return float(np.median(by_rank[timed_ranks]))

    # The wait for the DataLoader was timed by itself, so steps are compared without it.
    recorded_wait_us = graph.means[:, _DATA_LOADING]
    timed_wait_us = np.zeros(len(ranks))
    if not on_device:
        timed_wait_us[:] = [rank.unrecorded_wait_us or 0 for rank in ranks]
    timed_step_us = np.array([rank.unrecorded_step_us or 0 for rank in ranks])
    pace_us = timed_step_us - np.where(timed_wait_us, timed_wait_us, recorded_wait_us)
    recorded = _recorded_steps(graph)

    added_us = median_of_timed(recorded.median_us - pace_us)
    overhead_us = _recording_overhead(graph, on_device, added_us, float(np.median(recorded.spread_us)))
    factors = 1 - np.minimum(overhead_us / np.maximum(graph.means, TINY_US), thresholds.MAX_OVERHEAD)
    for index in np.flatnonzero(timed_wait_us * recorded_wait_us).tolist():
        timed_factor = timed_wait_us[index] / recorded_wait_us[index]
        factors[index, _DATA_LOADING] = _data_wait_factor(ranks[index], timed_factor, factors[index, _DATA_LOADING])
    issuing_us = replay.recorded.issuing_us
    issuing_us = np.maximum(issuing_us - overhead_us.sum(1), issuing_us * (1 - thresholds.MAX_OVERHEAD))
    scenario = replace(replay.recorded.scaled(factors), issuing_us=issuing_us)

    # The timed pace is a median. What only some steps do, such as logging, comes on top of it.
    above_median_us = recorded.mean_us - recorded.median_us
    occasional_us = np.where(above_median_us > _UNEVEN_STEPS * recorded.mean_us, above_median_us, 0)
    target_us = median_of_timed(pace_us + occasional_us + recorded_wait_us * factors[:, _DATA_LOADING])
    return _fit_drift(replay, scenario, target_us, on_device, were_timed_steps_slower=added_us < 0)


def _recorded_steps(graph: Graph) -> _RecordedSteps:
    lengths_us = graph.work.sum(1) - graph.work[:, _DATA_LOADING] + graph.waited
    median_us = np.zeros(graph.rank_count)
    mean_us = np.zeros(graph.rank_count)
    spread_us = np.zeros(graph.rank_count)
    for rank in range(graph.rank_count):
        points = graph.points_of(rank)
        steps_us = np.bincount(graph.step[points], lengths_us[points])
        median_us[rank] = np.median(steps_us)
        mean_us[rank] = steps_us.mean()
        spread_us[rank] = _SIGMAS_PER_MEDIAN_DEVIATION * np.median(np.abs(steps_us - median_us[rank]))
    return _RecordedSteps(median_us, mean_us, np.maximum(spread_us, thresholds.RUN_TO_RUN_NOISE * median_us))


def _recording_overhead(graph: Graph, on_device: bool, added_us: float, spread_us: float) -> Floats:
    """Return what recording added to one step, by rank and column.

    The recorded steps took `added_us` longer than the timed ones, give or take `spread_us`. That measurement is
    weighed against the share of small operators' time that recording usually takes.
    """
    means_us = graph.means
    events = np.zeros((graph.rank_count, len(COLUMNS)))
    for rank, skeleton in enumerate(graph.skeletons):
        events[rank] = [skeleton.events.get(cause, 0.0) for cause in COLUMNS]
    if on_device:
        # An event that is recorded while the GPU is busy costs the step nothing.
        events[:, columns(*ON_DEVICE)] = 0

    small_ops_us = max(means_us[:, _SMALL_OPS].sum(1).mean(), 1)
    small_ops_events = max(events[:, _SMALL_OPS].sum(1).mean(), 1)
    events_outside_loader = (events.sum(1) - events[:, _DATA_LOADING]).mean()
    # This is the time of small operators that all of the events would stand for.
    exposed_us = small_ops_us * max(events_outside_loader / small_ops_events, 1)

    # The noisier the steps, and the more other work has had room to drift, the less their difference says.
    usual_share = thresholds.USUAL_OVERHEAD
    host_compute_us = 0 if on_device else means_us[:, columns(*COMPUTE)].sum(1).mean()
    measured_variance = spread_us**2 + (thresholds.CORE_SPEED_NOISE * host_compute_us) ** 2
    usual_variance = (thresholds.OVERHEAD_SPREAD * exposed_us) ** 2
    weight = 1 / (1 + measured_variance / usual_variance)
    measured_share = added_us / exposed_us
    share = np.clip(
        usual_share + weight * (measured_share - usual_share), thresholds.MIN_OVERHEAD, thresholds.MAX_OVERHEAD
    )

    event_cost_us = min(share * small_ops_us / small_ops_events, _MAX_EVENT_COST_US)
    overhead_us = events * event_cost_us
    # Operators that take longer to dispatch have more inputs, and so also take longer to record.
    overhead_us[:, _SMALL_OPS] = np.sqrt(overhead_us[:, _SMALL_OPS] * share * means_us[:, _SMALL_OPS])
    return overhead_us


def _data_wait_factor(rank: RankSummary, timed_factor: float, factor_from_events: float) -> float:
    """Return what turns the rank's recorded wait for data into its unrecorded one.

    `timed_factor` is the timed wait over the recorded wait. `factor_from_events` only takes out the events' cost.
    """
    if loader_kind(rank) != "no_workers":
        # Workers get ahead while recording slows the job, or pauses it. So of two waits for them, the longer is true.
        return max(timed_factor, 1)
    if timed_factor * _MAX_DRIFT >= factor_from_events:
        return timed_factor
    return factor_from_events


def _fit_drift(
    replay: Replay, scenario: Scenario, target_us: float, on_device: bool, were_timed_steps_slower: bool
) -> Scenario | None:
    """Change the host's speed so that a step takes `target_us`. Return None if no plausible drift comes near that."""
    drifts = np.geomspace(1 / _MAX_DRIFT, _MAX_DRIFT, _DRIFTS_TRIED)
    steps_us = [replay.step_us(_drifted(scenario, drift, on_device)) for drift in drifts]
    shortest_us = steps_us[0]
    longest_us = steps_us[-1]
    if not shortest_us * (1 - _UNEVEN_STEPS) <= target_us <= longest_us * (1 + _UNEVEN_STEPS):
        return None
    # Timed steps that were slower than the recorded ones were disturbed.
    if were_timed_steps_slower:
        return scenario
    # On a busy GPU, the host's speed hardly shows.
    if longest_us - shortest_us < _UNEVEN_STEPS * target_us:
        return scenario
    return _drifted(scenario, float(np.interp(target_us, steps_us, drifts)), on_device)


def _drifted(scenario: Scenario, drift: float, on_device: bool) -> Scenario:
    """Return the scenario on a host that takes `drift` times as long for its work."""
    factors = np.full(scenario.hidden_us.shape, drift)
    factors[:, columns("data_loading", "communication")] = 1
    if on_device:
        factors[:, columns(*ON_DEVICE)] = 1
    drifted = replace(scenario.scaled(factors), issuing_us=scenario.issuing_us * drift)
    if on_device:
        return drifted
    # Without a GPU, communication is the host's work too.
    return drifted.with_communication(drift)
