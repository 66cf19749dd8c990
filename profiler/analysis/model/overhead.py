"""Take out what recording added, so that causes and gains are those of the job as it runs unrecorded.

Each recorded event made its cause longer by about the same time, which the unrecorded pace tells us. What that leaves
unexplained is the machine's drift, and is spread over all of the host's work.
"""

from dataclasses import replace
from statistics import median

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import COLUMN, COLUMNS, ON_DEVICE, SMALL_OPS, columns
from profiler.analysis.model.graph import Graph
from profiler.analysis.model.links import Floats
from profiler.analysis.model.replay import Replay, Scenario
from profiler.analysis.rank_summary import RankSummary

_DATA = COLUMN["data_loading"]


def without_recording(graph: Graph, replay: Replay, ranks: list[RankSummary]) -> Scenario | None:
    """None if the steps that were timed cannot have done the work of the recorded ones."""
    means, on_device = graph.for_one_step(graph.work), ranks[0].device is not None
    timed = [at for at, rank in enumerate(ranks) if rank.unrecorded_step_us]
    # A GPU hides a part of the host's wait for data, so there the wait stays as it was recorded.
    timed_wait = np.array([0 if on_device else rank.unrecorded_wait_us or 0 for rank in ranks])
    is_wait_known = (timed_wait > 0) & (means[:, _DATA] <= thresholds.MOST_DRIFT * timed_wait)
    wait = np.where(is_wait_known, timed_wait, means[:, _DATA])
    # From here on, steps are taken without their waits for data.
    pace = np.array([rank.unrecorded_step_us or 0 for rank in ranks]) - np.where(timed_wait > 0, timed_wait, wait)
    usual, mean = _recorded_steps(graph)
    events = _events(graph, on_device)
    cost = median((usual[at] - pace[at]) / max(events[at].sum() - events[at, _DATA], 1) for at in timed)
    overhead = events * np.clip(cost, *thresholds.EVENT_COST_US)
    factors = 1 - np.minimum(overhead / np.maximum(means, 1e-9), thresholds.MOST_OVERHEAD_SHARE)
    factors[is_wait_known, _DATA] = (wait / np.maximum(means[:, _DATA], 1e-9))[is_wait_known]
    scenario = replay.recorded.scaled(factors)
    left = replay.recorded.issuing_us * (1 - thresholds.MOST_OVERHEAD_SHARE)
    scenario = replace(scenario, issuing_us=np.maximum(replay.recorded.issuing_us - overhead.sum(1), left))

    # The timed pace is a median. What only some steps do, such as logging, comes on top of it.
    occasional = np.where(mean - usual > thresholds.UNEVEN_STEPS * mean, mean - usual, 0)
    target = median((pace + occasional + wait * np.where(is_wait_known, 1, factors[:, _DATA]))[timed].tolist())
    drifts = np.geomspace(1 / thresholds.MOST_DRIFT, thresholds.MOST_DRIFT, 5)
    steps = [replay.step_us(_drifted(scenario, drift, on_device)) for drift in drifts]
    if not steps[0] * (1 - thresholds.UNEVEN_STEPS) <= target <= steps[-1] * (1 + thresholds.UNEVEN_STEPS):
        return None
    # Where the host's speed hardly matters to the step, the step says nothing about it.
    is_telling = steps[-1] - steps[0] > thresholds.UNEVEN_STEPS * target
    return _drifted(scenario, float(np.interp(target, steps, drifts)), on_device) if is_telling else scenario


def _recorded_steps(graph: Graph) -> tuple[Floats, Floats]:
    """Each rank's median and mean step, without its waits for data."""
    lengths = graph.work.sum(1) - graph.work[:, _DATA] + graph.waited
    by_rank = [
        np.bincount(graph.step[first:beyond], lengths[first:beyond])
        for first, beyond in zip(graph.first[:-1], graph.first[1:], strict=True)
    ]
    return np.array([np.median(steps) for steps in by_rank]), np.array([steps.mean() for steps in by_rank])


def _events(graph: Graph, on_device: bool) -> Floats:
    """By rank and column, for one step."""
    events = np.array([[skeleton.events.get(cause, 0.0) for cause in COLUMNS] for skeleton in graph.skeletons])
    if on_device:
        # These cost the host its lead, and the device nothing until it next has to wait for the host.
        small, means = columns(*SMALL_OPS), graph.for_one_step(graph.work)
        shares = (means[:, small] + 1e-9) / (means[:, small] + 1e-9).sum(1, keepdims=True)
        events[:, small] += events[:, columns(*ON_DEVICE)].sum(1, keepdims=True) * shares
        events[:, columns(*ON_DEVICE)] = 0
    return events


def _drifted(scenario: Scenario, drift: float, on_device: bool) -> Scenario:
    factors = np.full(scenario.hidden_us.shape, drift)
    factors[:, columns("data_loading", "communication", *(ON_DEVICE if on_device else ()))] = 1
    drifted = replace(scenario.scaled(factors), issuing_us=scenario.issuing_us * drift)
    return drifted if on_device else drifted.with_communication(drift)
