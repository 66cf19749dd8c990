"""The fix for a slow DataLoader. More workers only help as far as there are cores for them."""

import math
from dataclasses import replace

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.detectors.fixes import KEPT, Change, Outcome, shrink
from profiler.analysis.model.replay import Scenario
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.problems import Cost

_FIX_FOR_KIND = {
    "slow_sample": "faster_samples",
    "epoch_start": "persistent_workers",
    "handing_over": "larger_tensors",
    "no_data_loader": "prefetch",
}
# Workers are advised for this many times the load, since their batches take unequal times.
_HEADROOM, _MOST_WORKERS = 1.5, 16
# How much longer than its CPU time a job's step is when it keeps all cores busy: at worst, most likely and at best.
_ON_FULL_CORES = (1.3, 1.1, 0.95)


def choose_loader_fix(model: StepModel, cost: Cost) -> Change:
    rank = cost.worst
    cost.fix = _FIX_FOR_KIND.get(rank.loader or "", "loader_workers")
    if cost.fix not in ("loader_workers", "prefetch"):
        return shrink(model, ("data_loading",), KEPT[cost.fix])
    # Whatever loads beside the training, the cores must do the same work in less time.
    use = [one.core_use for one in model.ranks]
    cores_us = model.step_us * np.array(
        [min(one.used / one.available, 1) if one and one.available else 0 for one in use]
    )
    rest_us = model.step_us - cost.time_us
    if model.step_us - cores_us.max() * _ON_FULL_CORES[0] < min(
        cost.time_us / 2, thresholds.LEAST_COMMON_SHARE * model.step_us
    ):
        cost.fix, cost.lacks_cores = "faster_samples", True
        return shrink(model, ("data_loading",), KEPT[cost.fix])
    workers_us = 0.0
    if cost.fix == "loader_workers" and (rank.loader == "no_workers" or rank.workers):
        loading_us = rank.workers * model.step_us if rank.workers else cost.time_us
        needed = math.ceil(_HEADROOM * loading_us / max(rest_us, cores_us.max(), 1))
        now = rank.workers or 0
        cost.workers = max(min(needed, max(_MOST_WORKERS, 2 * now)), now + 1, 2)
        workers_us = loading_us / cost.workers
    without_waits = shrink(model, ("data_loading",), KEPT[cost.fix])

    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        floor = np.maximum(cores_us * _ON_FULL_CORES[outcome], workers_us)
        return replace(without_waits(scenario, outcome), loader_us=np.minimum(floor, model.step_us))

    return change
