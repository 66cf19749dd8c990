"""Computation that a fix would shorten, and how much of each cause's time that fix would leave."""

from dataclasses import dataclass, field

import numpy as np

from profiler.analysis.causes import COMPUTE
from profiler.analysis.computation_summary import Saving
from profiler.analysis.rank.causes import Causes
from profiler.analysis.rank.computation.work import Floats, Work
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank_summary import Symptom
from profiler.trace.table import Mask

Kept = tuple[float, float, float] | Floats
"""The share of a piece's time that is left at worst, most likely and at best. An array has a row for each piece."""


@dataclass
class Waste:
    is_chosen: Mask
    kept: dict[str, Floats]
    """For each fix, by piece and outcome. The first is advised, and a second is the other way to go."""
    kind: str | None = None
    on_host: Intervals = field(default_factory=Intervals.none)
    """Time for issuing these pieces that the fix would also spare."""


def leaving(work: Work, *parts: tuple[Mask, Kept]) -> Floats:
    """By piece and outcome. A later part replaces an earlier one, and other pieces stay as they are."""
    kept = np.ones((len(work), 3))
    for is_chosen, own in parts:
        kept = np.where(is_chosen[:, None], own, kept)
    return kept


def around(likely: Floats, worst: float, best: float) -> Floats:
    """From what is most likely left of each piece, and the factors by which that may be off."""
    return np.minimum(likely[:, None] * (worst, 1, best), 1)


def symptom_of(waste: Waste, work: Work, causes: Causes, measured: Intervals) -> Symptom:
    start, end, savings = work.table.start[work.rows], work.table.end(work.rows), []
    times = {cause: time for cause in (*COMPUTE, "copies") if (time := causes.of(cause) & measured).total}
    # Kernels on several streams can run at once, so shares are taken of the pieces' time and not of the clock's.
    inside = {cause: time.within(start, end) for cause, time in times.items()}
    for fix, kept in waste.kept.items():
        saved = {cause: own @ (1 - kept) / max(own.sum(), times[cause].total) for cause, own in inside.items()}
        if issuing := (causes.of("small_ops") & measured).total:
            saved["small_ops"] = np.full(3, (causes.of("small_ops") & measured & waste.on_host).total / issuing)
        left = {cause: np.round(np.clip(1 - shares, 0, 1), 4).tolist() for cause, shares in saved.items()}
        savings.append(Saving(fix, {cause: (own[0], own[1], own[2]) for cause, own in left.items() if min(own) < 1}))
    time = (work.time(waste.is_chosen) | (waste.on_host & causes.of("small_ops"))) & measured
    culprit, event = work.costliest(waste.is_chosen)
    return Symptom(time.total / 1e3, int(waste.is_chosen.sum()), culprit, waste.kind, savings, event)
