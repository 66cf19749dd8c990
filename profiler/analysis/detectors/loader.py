"""The fix for a slow DataLoader. More workers only help as far as there are cores for them."""

import math
from dataclasses import replace

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.detectors.fixes import KEPT, LIKELY, WORST, Change, Outcome, shrink
from profiler.analysis.model.graph import Floats, Scenario
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.problems import Cost

_FIX_FOR_KIND = {
    "slow_sample": "faster_samples",
    "epoch_start": "persistent_workers",
    "handing_over": "larger_tensors",
    "no_data_loader": "prefetch",
}
# Workers are advised for this many times the load, since their batches take unequal times.
_HEADROOM, _MAX_WORKERS = 1.5, 16
# How much longer than its CPU time a step is on cores that are all busy: at worst, most likely and at best.
_CROWDING = (0.3, 0.1, -0.05)


def choose_loader_fix(model: StepModel, cost: Cost) -> Change:
    rank = cost.worst
    cost.fix = _FIX_FOR_KIND.get(rank.loader or "", "loader_workers")
    if cost.fix not in ("loader_workers", "prefetch"):
        return shrink(model, ("data_loading",), KEPT[cost.fix])
    rest_us = model.step_us - cost.time_us
    floors = [_on_all_cores(model, rest_us, crowding) for crowding in _CROWDING]
    if model.step_us - floors[WORST].max() < min(cost.time_us / 4, thresholds.MIN_GAIN * model.step_us):
        cost.fix, cost.lacks_cores = "faster_samples", True
        return shrink(model, ("data_loading",), KEPT[cost.fix])
    workers_us = 0.0
    if cost.fix == "loader_workers" and (rank.loader == "no_workers" or rank.workers):
        now = rank.workers or 0
        loading_us = now * model.step_us or cost.time_us
        needed = math.ceil(_HEADROOM * loading_us / max(rest_us, floors[LIKELY].max(), 1))
        cost.workers = max(min(needed, max(_MAX_WORKERS, 2 * now)), now + 1, 2)
        workers_us = loading_us / cost.workers
    without_waits = shrink(model, ("data_loading",), KEPT[cost.fix])

    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        return replace(without_waits(scenario, outcome), loader_us=np.clip(floors[outcome], workers_us, model.step_us))

    return change


def _on_all_cores(model: StepModel, rest_us: float, crowding: float) -> Floats:
    """Each rank's shortest step, if its cores do the same work as now and none is ever idle."""
    uses = [rank.core_use for rank in model.ranks]
    busy_us = model.step_us * np.array(
        [min(use.used / use.available, 1) if use and use.available else 0 for use in uses]
    )
    # Loading that only waits for storage takes no core from the training.
    return busy_us + np.minimum(crowding * busy_us, np.maximum(busy_us - rest_us, 0))
