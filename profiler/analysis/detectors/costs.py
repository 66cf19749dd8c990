"""Time that a rank spends in one cause, with the one fix that the evidence points to."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import SMALL_OPS, columns
from profiler.analysis.detectors.compiling import fix_for_recompiles
from profiler.analysis.detectors.fixes import (
    KEPT,
    Candidate,
    Change,
    shrink,
    standard_error,
    together,
    with_less_issuing,
)
from profiler.analysis.detectors.loader import choose_loader_fix
from profiler.analysis.model.graph import Floats
from profiler.analysis.model.step_model import RankFacts, StepModel
from profiler.analysis.problems import Cost
from profiler.analysis.rank_summary import Place
from profiler.trace import classify
from profiler.trace.classify import is_gather

_COMMON, _RARE = thresholds.MIN_COMMON_SHARE, thresholds.MIN_GAIN
_OPTIMIZER = ("optimizer_ops", "optimizer_compute")
# The causes that one fix addresses together, and the share of the step from which they count.
_MIN_SHARES: dict[tuple[str, ...], float] = {
    ("data_loading",): _RARE,
    _OPTIMIZER: _COMMON,
    ("looped_ops",): _RARE,
    ("small_ops",): thresholds.MIN_SMALL_OPS_SHARE,
    ("unfused",): _COMMON,
    ("python",): _COMMON,
    ("contention",): _COMMON,
    ("host_sync",): _RARE,
    ("host_compute",): _COMMON,
    ("copies",): _COMMON,
    ("gc_pause",): _RARE,
    ("recompile",): _RARE,
    ("startup",): _RARE,
    ("allocator",): _RARE,
}
FIXABLE = {cause for causes in _MIN_SHARES for cause in causes}
_FINDING_ID = {"optimizer_ops": "small_ops", "optimizer_compute": "unfused", "looped_ops": "small_ops"}
_ONLY_FIX = {
    "contention": "move_thread_to_process",
    "host_sync": "sync_less_often",
    "host_compute": "move_to_device",
    "gc_pause": "freeze_gc",
    "startup": "warm_up",
    "allocator": "keep_cached_memory",
}
_PYTHON_FIX = {"prepares": "prepare_once", "beside": "run_less_often"}
_HAVE_FUSED = ("Adam", "AdamW", "Adagrad", "SGD")


def finding_id(cause: str) -> str:
    return _FINDING_ID.get(cause, cause)


def find_costs(model: StepModel, wanted: set[str]) -> list[Candidate]:
    """The `wanted` causes make a rank late, so they count however small they are."""
    candidates: list[Candidate] = []
    for causes, least_share in _MIN_SHARES.items():
        least = 0 if wanted & set(causes) else model.least_us(least_share, spread_us=0)
        is_idle = causes == ("python",) and all(one.trace and one.trace.waits_for_requests for one in model.ranks)
        if model.mean(*causes).max() > least and not is_idle:
            candidates += filter(None, (_candidate(model, causes, *part) for part in _parts(model, causes, least)))
    return _with_same_fix_joined(model, candidates)


def _parts(model: StepModel, causes: tuple[str, ...], least_us: float) -> Iterator[tuple[Floats, str | None]]:
    """Each rank's part of the cause, and its function. The user's own code in different places has different fixes."""
    by_function: defaultdict[str, Floats] = defaultdict(lambda: np.zeros(len(model.ranks)))
    recorded = model.graph.means[:, columns(*causes)].sum(1)
    for at, rank in enumerate(model.ranks if causes in (("python",), ("looped_ops",)) else ()):
        places = rank.places_of(*causes)
        whole = max(recorded[at], sum(place.time_us for place in places), 1e-9)
        for place in places:
            is_long_call = place.time_us * model.graph.steps[at] >= thresholds.LONG_CALL_US
            if not 0 < place.samples < thresholds.MIN_SAMPLES or is_long_call:
                by_function[_fixed_with(place, places).function][at] += place.time_us / whole
    own = model.mean(*causes)
    times = {function: (part * own).max() for function, part in by_function.items()}
    largest = sorted(times, key=lambda function: -times[function])[: thresholds.MAX_PLACES]
    large = [function for function in largest if times[function] >= model.least_us(thresholds.MIN_PLACE_SHARE)]
    if len(large) < 2:
        yield np.ones(len(model.ranks)), None
        return
    yield from ((by_function[function], function) for function in large)
    rest = np.maximum(1 - np.sum([by_function[function] for function in large], 0), 0)
    if (rest * own).max() >= max(least_us, model.least_us(_COMMON)):
        yield rest, ""


def _fixed_with(place: Place, places: list[Place]) -> Place:
    """A line that makes a tensor of what it has called is prepared once together with that."""
    called = (one for one in places if place.where in one.callers and one.role == place.role == "prepares")
    return next(called, place)


def _candidate(model: StepModel, causes: tuple[str, ...], part: Floats, function: str | None) -> Candidate | None:
    """`function` is None for the whole cause, and empty for what is left beside its large places."""
    own = model.mean(*causes) * part
    at = int(own.argmax())
    worst, column = model.ranks[at], max(causes, key=lambda cause: model.mean(cause)[at])
    places = [place for place in worst.places_of(*causes) if function in (None, place.function)]
    recorded = model.graph.means[at, columns(*causes)].sum() * part[at]
    places = [place for place in places if place.time_us >= thresholds.MIN_SHARE_OF_CAUSE * recorded]
    cost = Cost(
        id=finding_id(column),
        ranks=model.affected(own),
        share=model.share(own[at]),
        time_us=float(own[at]),
        place=places[0] if places else None,
        worst=worst,
        column=column,
        is_whole_cause=function is None,
        other_places=places[1:4],
    )
    change = choose_loader_fix(model, cost) if column == "data_loading" else _choose_fix(model, cost, causes, part)
    if change is None:
        return None
    by_step = model.times[at, : model.graph.steps[at]][:, columns(*causes)].sum(1) * part[at]
    least_gain = thresholds.MIN_PLACE_SHARE if function else thresholds.MIN_GAIN
    doubt = thresholds.USUAL_OVERHEAD[1] * recorded if model.is_unrecorded and column in SMALL_OPS else 0.0
    return Candidate(cost, change, least_gain, standard_error(by_step), doubt)


def _choose_fix(model: StepModel, cost: Cost, causes: tuple[str, ...], part: Floats) -> Change | None:
    variant = _optimizer_fix(cost.worst) if causes == _OPTIMIZER else _fix_for(cost.column, cost.worst, cost.place)
    if variant is None:
        return None
    cost.fix, _, detail = variant.partition("/")
    history = cost.worst.trace.compiled if cost.worst.trace else None
    # Where operators run eagerly in a job that is compiled, the finding is named after the reason for that.
    if history and variant == "remove_graph_breaks":
        cost.id, cost.place = "graph_break", Place.of_line(history.breaks[0].where)
    elif history and (function := history.most_recompiled) and (detail == "eager" or cost.id == "recompile"):
        cost.id, cost.place = "recompile", Place.of_line(function.where) or cost.place
    change = shrink(model, causes, KEPT["compile" if detail == "eager" else variant], part)
    return with_less_issuing(change, KEPT[variant]) if variant == "cuda_graphs" else change


def _optimizer_fix(rank: RankFacts) -> str | None:
    optimizer = rank.trace.optimizer if rank.trace else None
    if optimizer is None:
        return None
    if optimizer.name not in _HAVE_FUSED:
        return "foreach_optimizer" if rank.on_device and not optimizer.is_foreach else "compile_optimizer"
    if optimizer.name == "SGD" and optimizer.operators_per_tensor < 2 and (optimizer.is_foreach or not rank.on_device):
        return None  # One update for each tensor leaves nothing to fuse.
    if rank.on_device and optimizer.is_foreach:
        return "fused_optimizer/device"
    return "fused_optimizer/momentum" if optimizer.name == "SGD" else "fused_optimizer"


def _fix_for(cause: str, rank: RankFacts, place: Place | None) -> str:
    symptom, is_compiled = rank.symptom(cause), bool(rank.trace and rank.trace.is_compiled)
    history = rank.trace.compiled if rank.trace else None
    if cause == "python":
        return _PYTHON_FIX.get(place.role or "" if place else "", "speed_up_python")
    if cause == "looped_ops":
        return "batch_operators" if classify.is_indexing(symptom.culprit) else "foreach_operators"
    if cause == "recompile":
        return fix_for_recompiles(history)
    if cause in ("small_ops", "unfused") and history and any(one.has_hit_limit for one in history.functions):
        return f"{fix_for_recompiles(history)}/eager"
    if cause in ("small_ops", "unfused") and history and history.breaks:
        return "remove_graph_breaks"
    if cause == "small_ops" and rank.on_device:
        return "cuda_graphs"
    if cause in ("small_ops", "unfused"):
        return "compile_more" if is_compiled else "compile" if cause == "small_ops" else "compile/unfused"
    if cause == "copies" and is_gather(symptom.culprit):
        return "avoid_gather"
    if cause == "copies" and classify.is_copy_to_host(symptom.culprit):
        return "copy_less_to_host"
    if cause == "copies" and classify.is_copy_to_device(symptom.culprit):
        return "overlap_copies" if classify.is_pinned_copy(symptom.culprit) else "pin_memory"
    return _ONLY_FIX.get(cause, "remove_copies")


def _with_same_fix_joined(model: StepModel, candidates: list[Candidate]) -> list[Candidate]:
    """torch.compile is typed once, and both fuses operators and dispatches fewer."""
    same = [
        one for one in candidates if isinstance(one.problem, Cost) and one.problem.column in ("small_ops", "unfused")
    ]
    if len(same) < 2 or same[0].problem.fix != same[1].problem.fix:
        return candidates
    first = max(same, key=lambda one: one.problem.time_us)
    first.change = together([one.change for one in same])
    first.problem.time_us = sum(one.problem.time_us for one in same)
    first.problem.share = model.share(first.problem.time_us)
    return [one for one in candidates if one is first or all(one is not other for other in same)]
