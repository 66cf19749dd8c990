"""The model of a monitored run, from what its watchers kept of the journals.

Its skeletons are coarse: in each step a rank does its own work, and then meets all the ranks that it is joined to.
"""

from collections import Counter

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import OWN_CODE
from profiler.analysis.model.arrivals import Waits
from profiler.analysis.model.graph import Graph
from profiler.analysis.model.links import Floats, Link
from profiler.analysis.model.replay import Replay
from profiler.analysis.model.step_model import StepModel
from profiler.analysis.rank_facts import PASSES, RankFacts
from profiler.analysis.rank_summary import Place, Skeleton
from profiler.store.monitor_record import GC_STALL, MonitorRecord

_CAUSE_OF_TIMER = {"data": "data_loading", "gc": "gc_pause"}


def model_of_latest_steps(waits: Waits) -> StepModel:
    own, zeros = waits.duration - waits.waited, np.zeros_like(waits.duration)
    ranks = [
        _facts(record, {phase: float(waits.timers.get(phase, zeros)[at].mean()) for phase in PASSES})
        for at, record in enumerate(waits.records)
    ]
    if speeds := waits.speeds:
        for rank, slowness, is_from_optimizer in zip(ranks, speeds.slowness, speeds.is_from_optimizer, strict=True):
            rank.device_slowness = None if np.isnan(slowness) else float(slowness)
            rank.is_speed_from_optimizer = bool(is_from_optimizer)
    work, left = {}, own
    for timer, cause in _CAUSE_OF_TIMER.items():
        work[cause] = np.minimum(waits.timers.get(timer, zeros), left)
        left = left - work[cause]
    # The stages of a pipeline are meant to run different code. And a host may only be waiting there for its device.
    if not waits.has_pipeline and not ranks[0].on_device:
        work[OWN_CODE] = left * _own_code_share(ranks, waits.duration.mean(1), left.mean(1))[:, None]
    work["compute"] = left - work.get(OWN_CODE, 0)

    length, links = own + 1, []
    for component in np.flatnonzero(np.bincount(waits.component) > 1).tolist():
        members = np.flatnonzero(waits.component == component)
        longest = own[members].max(0)
        length[members] = np.maximum(np.median(waits.duration[members], 0), longest) + 1
        for step, transfer in enumerate((length[members[0]] - longest).tolist()):
            calls, last = np.full(len(members), step), int(own[members, step].argmax())
            links.append(Link("barrier", members, calls, last, transfer, np.zeros(len(members))))
    skeletons = [
        _skeleton(waits.steps, {cause: times[at] for cause, times in work.items()}, length[at])
        for at in range(len(ranks))
    ]
    return _model(ranks, skeletons, links, len(ranks) >= max(record.world_size for record in waits.records))


def model_of_mean_step(records: list[MonitorRecord]) -> StepModel | None:
    """Where it is not known who waits for whom. None if no rank has counted a step."""
    ranks, skeletons = [], []
    for record in records:
        if (steps := record.timers.get("step")) and steps.count and steps.total > 0:
            step, work = steps.total / steps.count, dict[str, float]()
            for name, cause in _CAUSE_OF_TIMER.items():
                if timer := record.timers.get(name):
                    # Long pauses are no steady cost. Where they matter, they are stalls.
                    stall = record.stalls.get(GC_STALL) if name == "gc" else None
                    steady = timer.total - max(timer.largest, stall.extra_us if stall else 0)
                    work[cause] = min(max(steady, 0) / steps.count, step - sum(work.values()))
            work["compute"] = step - sum(work.values())
            ranks.append(_facts(record, {}))
            skeletons.append(
                _skeleton([0], {cause: np.array([time]) for cause, time in work.items()}, np.array([step]))
            )
    return _model(ranks, skeletons, [], is_whole=True) if ranks else None


def _model(ranks: list[RankFacts], skeletons: list[Skeleton], links: list[Link], is_whole: bool) -> StepModel:
    graph = Graph(skeletons, links, [0.0] * len(ranks))
    replay, noise = Replay(graph), 0.0 if ranks[0].on_device else thresholds.CORE_SPEED_NOISE
    return StepModel(
        ranks=ranks, graph=graph, replay=replay, job=replay.recorded, is_whole=is_whole, core_speed_noise=noise
    )


def _skeleton(steps: list[int], work: dict[str, Floats], length: Floats) -> Skeleton:
    """Each step has four points: it begins, arrives at the meeting after all of its work, needs it, and ends."""

    def points(*columns: Floats) -> list[float]:
        return list(np.stack(columns, 1).ravel().tolist())

    own, ends, zeros = np.sum(list(work.values()), 0), np.cumsum(length), np.zeros(len(steps))
    return Skeleton(
        kinds="bane" * len(steps),
        refers_to=[value for at, step in enumerate(steps) for value in (step, at, at, step)],
        at_us=points(ends - length, ends - length + own, ends, ends),
        waited_us=points(zeros, zeros, length - own, zeros),
        work_us={cause: points(zeros, times, zeros, zeros) for cause, times in work.items() if times.any()},
    )


def _facts(record: MonitorRecord, phases_us: dict[str, float]) -> RankFacts:
    latest = record.arrivals[-1] if record.arrivals else None
    places = [
        Place(one.where, one.function, one.step_us, 0, one.callers, [], one.samples)
        for one in (latest.places if latest else ())
    ]
    return RankFacts(
        number=record.rank,
        host=record.host,
        on_device=latest.on_device if latest else record.peak_device_bytes is not None,
        # Samples are not kept by cause, so only a difference between ranks ties a place to one.
        places={"compute": places},
        phases_us=phases_us,
        starved_share=latest.starved_share if latest else 0.0,
        core_use=record.core_use,
        gpu=record.gpu,
        loader="no_data_loader" if record.has_data_loader is False else None,
    )


def _own_code_share(ranks: list[RankFacts], step_us: Floats, working_us: Floats) -> Floats:
    """The part of each rank's work that is in a function which no other rank was seen in. It becomes a cause."""
    seen_by = Counter(place.function for rank in ranks for place in rank.places["compute"])
    shares = np.zeros(len(ranks))
    for at, rank in enumerate(ranks):
        for place in rank.places["compute"]:
            if seen_by[place.function] == 1 and place.samples >= thresholds.LEAST_SAMPLES_OF_OWN_CODE:
                # As much as the rank spends waiting, loading or collecting garbage may be what the samples saw.
                shares[at] = np.clip((place.time_us - step_us[at] + working_us[at]) / max(working_us[at], 1), 0, 1)
                rank.places[OWN_CODE] = [place]
                break
    return shares
