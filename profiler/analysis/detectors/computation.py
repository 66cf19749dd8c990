"""Computation that could be less or faster. Each rank's summary says what each fix would leave of its causes."""

from dataclasses import replace

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import COLUMN, COLUMNS, COMPUTE, FINDING_OF_WASTE, columns
from profiler.analysis.detectors.fixes import LIKELY, Candidate, Change, Outcome
from profiler.analysis.model.graph import Scenario
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.problems import SmallBatch, Waste
from profiler.analysis.rank_summary import Place

_MIN_GAIN_OF_KIND = {
    "channels_first": thresholds.MIN_COMMON_SHARE,
    "copy": thresholds.MIN_COMMON_SHARE,
    "gather": thresholds.MIN_COMMON_SHARE,
}
_MIN_GAIN_OF_FIX = {"pad_to_longest": thresholds.MIN_COMMON_SHARE, "pack_sequences": thresholds.MIN_PACKING_GAIN}


def find_waste(model: StepModel) -> list[Candidate]:
    return list(filter(None, (_candidate(model, name) for name in FINDING_OF_WASTE)))


def _candidate(model: StepModel, name: str) -> Candidate | None:
    """It has the first of the waste's fixes that is worth making."""
    recorded = np.array(
        [rank.symptom(name).time_us / rank.trace.measured_steps if rank.trace else 0 for rank in model.ranks]
    )
    at = int(recorded.argmax())
    worst, symptom = model.ranks[at], model.ranks[at].symptom(name)
    fixes = [saving.fix for saving in symptom.savings]
    for index, fix in enumerate(fixes):
        change = _change(model, name, fix)
        least = _MIN_GAIN_OF_FIX.get(fix) or _MIN_GAIN_OF_KIND.get(symptom.kind or "", thresholds.MIN_GAIN)
        if index + 1 < len(fixes) and model.gain(change(model.job, LIKELY)) < model.least_us(least, spread_us=0):
            continue
        time = min(float(recorded[at]) * _drift(model, at), model.step_us)
        masks = worst.trace.masks if worst.trace and name == "padding" else []
        places = worst.places.get(name, [])[:1]
        problem = Waste(
            id=FINDING_OF_WASTE[name],
            ranks=model.affected(recorded),
            share=model.share(time),
            time_us=time,
            place=Place.of_line(masks[0].where) if masks else next(iter(places), None),
            fix=fix,
            worst=worst,
            column=name,
        )
        other = next(((one, _change(model, name, one)) for one in fixes[index + 1 :]), None)
        return Candidate(problem, change, least, alternative=other)
    return None


def _drift(model: StepModel, at: int) -> float:
    """Without a device, the unrecorded steps may have computed at another speed."""
    recorded = model.graph.means[at, columns(*COMPUTE)].sum()
    return float(model.mean(*COMPUTE)[at] / recorded) if recorded else 1.0


def _change(model: StepModel, name: str, fix: str) -> Change:
    factors = np.ones((3, len(model.ranks), len(COLUMNS)))
    for at, rank in enumerate(model.ranks):
        kept = next((saving.kept for saving in rank.symptom(name).savings if saving.fix == fix), {})
        for cause in kept.keys() & COLUMN.keys():
            factors[:, at, COLUMN[cause]] = kept[cause]

    # In another tool's trace, the host is slower than it will be, and would seem to keep the device from going faster.
    unrecorded = (
        (1, 1, 1) if model.is_unrecorded else (1, 1 - thresholds.USUAL_OVERHEAD[0], 1 - thresholds.OVERHEAD_LIMITS[1])
    )

    def change(scenario: Scenario, outcome: Outcome) -> Scenario:
        # Shorter kernels take no less time to launch. Only those that no longer run do.
        launches = factors[outcome, :, COLUMN["small_ops"]] * unrecorded[outcome]
        return replace(
            scenario.scaled(factors[outcome]),
            issuing_us=np.minimum(scenario.issuing_us, model.job.issuing_us * launches),
        )

    return change


def find_small_batch(model: StepModel) -> SmallBatch | None:
    """A larger batch makes no step shorter, so this has no gain. It gives more tokens a second."""
    found = {rank.number: rank.trace for rank in model.ranks if rank.trace and rank.trace.decoding}
    for trace in found.values():
        if (decoding := trace.decoding) and decoding.speed_up[0] > 1:
            time = min(decoding.step_us, model.step_us)
            rates = trace.roofline.rates if trace.roofline else None
            return SmallBatch(
                id="slow_matmul",
                ranks=list(found),
                share=model.share(time),
                time_us=time,
                fix="larger_batch",
                during="decode",
                decoding=decoding,
                bandwidth=rates.bytes_per_second if rates and rates.source in ("data_sheet", "measured") else None,
            )
    return None
