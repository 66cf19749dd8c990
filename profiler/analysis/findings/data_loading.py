"""Training waits for its batches. More DataLoader workers only help as far as there are cores for them."""

import math
from dataclasses import dataclass, replace

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.findings.costs import Cost
from profiler.analysis.findings.fixes import SAVES_MOST, Kept, define_fix, fix_for
from profiler.analysis.findings.gains import LIKELY, WORST, Change, Outcome, shrink
from profiler.analysis.findings.wording import Wording
from profiler.analysis.model.graph import Floats, Scenario
from profiler.analysis.model.step_model import StepModel
from profiler.common.units import counted

_HEADROOM = 1.5
"""Workers are advised for this many times the load, since their batches take unequal times."""
_MAX_WORKERS = 16
"""No more are advised, unless the job has over half as many already."""
_MAX_WORKERS_FACTOR = 2
_MIN_WORKERS = 2
_CROWDING = (0.3, 0.1, -0.05)
"""How much longer than its CPU time a step is on cores that are all busy: at worst, most likely and at best."""
_MIN_SHARE_THAT_CORES_ALLOW = 0.25
"""Where the free cores could remove less of the wait than this, and no gain worth reporting, workers would not help."""

LOADER_WORKERS = define_fix(
    "loader_workers",
    "Raise the DataLoader's num_workers until this wait is gone, with persistent_workers=True.",
    SAVES_MOST,
    treats={"cause": ["data_loading"]},
)
PERSISTENT_WORKERS = define_fix(
    "persistent_workers",
    "DataLoader(..., persistent_workers=True). If it is set, do less before an epoch's first batch. With long epochs "
    "this matters little: capture steps in the middle of one.",
    Kept(0.5, 0.2, 0.0),
    treats={"loader_trouble": ["epoch_start"], "interlude": ["first_batch"]},
)
FASTER_SAMPLES = define_fix(
    "faster_samples",
    "Prepare those samples once, ahead of the job, or leave them out. More workers would not help.",
    Kept(0.5, 0.15, 0.0),
    treats={"loader_trouble": ["slow_sample"]},
)
LARGER_TENSORS = define_fix(
    "larger_tensors",
    "Have collate_fn return a few large tensors, and not many small objects.",
    Kept(0.5, 0.2, 0.05),
    treats={"loader_trouble": ["handing_over"]},
)
PREFETCH = define_fix(
    "prefetch",
    "Load the next batch while this one trains: wrap the source in an IterableDataset, and iterate over "
    "DataLoader(dataset, batch_size=None, num_workers=1).",
    SAVES_MOST,
    treats={"loader_trouble": ["no_data_loader"]},
)

_CLAUSES = {
    "no_workers": "the DataLoader has no workers, so the job waits while each batch is loaded",
    "no_data_loader": "the job waits while each batch is loaded",
    "slow_sample": "single slow samples hold up the DataLoader",
    "epoch_start": "the job waits for the first batch of an epoch",
    "handing_over": "the DataLoader's workers take long to hand over batches that are ready",
}


@dataclass(kw_only=True)
class DataLoading(Cost):
    causes = ("data_loading",)

    advised_workers: int | None = None
    lacks_cores: bool = False
    """More DataLoader workers would have no core to run on."""

    def plan_fix(self, model: StepModel, part: Floats) -> Change:
        rank = self.worst
        self.fix = fix_for("loader_trouble", rank.loader, default=LOADER_WORKERS)
        if self.fix not in (LOADER_WORKERS, PREFETCH):
            return shrink(model, self.causes, self.fix.kept)

        training_us = model.step_us - self.time_us
        shortest_steps_us = [_step_on_busy_cores(model, training_us, crowding) for crowding in _CROWDING]
        sure_gain_us = model.step_us - shortest_steps_us[WORST].max()
        if sure_gain_us < min(_MIN_SHARE_THAT_CORES_ALLOW * self.time_us, thresholds.MIN_GAIN * model.step_us):
            self.fix = FASTER_SAMPLES
            self.lacks_cores = True
            return shrink(model, self.causes, self.fix.kept)

        batch_interval_us = 0.0
        if self.fix is LOADER_WORKERS and (rank.loader == "no_workers" or rank.workers):
            workers = rank.workers or 0
            loading_us = workers * model.step_us or self.time_us
            needed = math.ceil(_HEADROOM * loading_us / max(training_us, shortest_steps_us[LIKELY].max(), 1))
            limit = max(_MAX_WORKERS, _MAX_WORKERS_FACTOR * workers)
            self.advised_workers = max(min(needed, limit), workers + 1, _MIN_WORKERS)
            batch_interval_us = loading_us / self.advised_workers
        without_waits = shrink(model, self.causes, self.fix.kept)

        def change(scenario: Scenario, outcome: Outcome) -> Scenario:
            loader_us = np.clip(shortest_steps_us[outcome], batch_interval_us, model.step_us)
            return replace(without_waits(scenario, outcome), loader_us=loader_us)

        return change

    def clause(self, wording: Wording) -> str:
        rank = self.worst
        if rank.loader == "few_workers" and rank.workers:
            workers = "one worker" if rank.workers == 1 else f"{rank.workers} workers"
            return f"the DataLoader's {workers} cannot keep up"
        return _CLAUSES.get(rank.loader or "", "the job waits for the DataLoader")

    def evidence_of_cause(self, wording: Wording) -> list[str]:
        lines = []
        cores = self.worst.core_use
        if self.worst.loader == "not_followed":
            lines.append("To see the workers' line, call start() before iterating over the DataLoader.")
        if self.lacks_cores and cores:
            lines.append(f"The job keeps {cores.used:.1f} of its {counted(cores.available, 'core')} busy.")
        return lines

    def advice(self, wording: Wording) -> str:
        if self.advised_workers:
            return f"DataLoader(..., num_workers={self.advised_workers}, persistent_workers=True)."
        if self.lacks_cores:
            return "Do that work once, ahead of the job, and load its result. More workers would find no free core."
        return super().advice(wording)


def _step_on_busy_cores(model: StepModel, training_us: float, crowding: float) -> Floats:
    """Return each rank's shortest step, if its cores do the same work as now and none is ever idle."""
    busy_shares = np.zeros(len(model.ranks))
    for index, rank in enumerate(model.ranks):
        if rank.core_use and rank.core_use.available:
            busy_shares[index] = min(rank.core_use.used / rank.core_use.available, 1)
    busy_us = model.step_us * busy_shares
    # Loading that only waits for storage takes no core from the training.
    return busy_us + np.minimum(crowding * busy_us, np.maximum(busy_us - training_us, 0))
