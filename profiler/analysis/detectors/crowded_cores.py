"""A rank that runs more threads than it has cores."""

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import COMPUTE, SMALL_OPS
from profiler.analysis.detectors.fixes import KEPT, Candidate, shrink
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.problems import CrowdedCores
from profiler.records.manifest import Crowding

_ON_HOST = (*SMALL_OPS, "python", "host_compute", "gc_pause")


def find_crowded_cores(model: StepModel) -> Candidate | None:
    """Other processes on the cores are not the job's doing, and get a warning instead."""
    starved = np.array(
        [one.starved_share * _has_too_many_threads(one.trace.crowding if one.trace else None) for one in model.ranks]
    )
    if starved.max() < thresholds.MIN_COMMON_SHARE:
        return None
    causes = _ON_HOST if model.on_device else (*_ON_HOST, *COMPUTE, "copies")
    problem = CrowdedCores(
        id="contention",
        ranks=model.affected(starved),
        share=float(starved.max()),
        time_us=float(starved.max()) * model.step_us,
        fix="fewer_threads",
        worst=model.ranks[int(starved.argmax())],
    )
    return Candidate(problem, shrink(model, causes, KEPT["fewer_threads"], starved), thresholds.MIN_GAIN)


def _has_too_many_threads(crowding: Crowding | None) -> bool:
    if crowding is None or crowding.ranks_on_host < 1:
        return False
    # Ranks that are pinned have their cores to themselves, but then a pool of that size keeps no thread waiting.
    pools_overlap = crowding.operator_threads > max(crowding.cores / crowding.ranks_on_host, 1)
    return crowding.runnable_threads > thresholds.TOO_MANY_THREADS * (1 if pools_overlap else crowding.cores)
