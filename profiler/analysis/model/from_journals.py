"""
The model of a monitored run, from what its watchers kept of the journals.

Its skeletons are coarse: in each step a rank does its own work, and then meets all the ranks that it is joined to.

Set all ranks' arrivals at collectives side by side, to see how long each rank waited in each step.

Who waits for whom beside devices, from the stretches of each step that are a rank's own.

A phase with collectives takes equally long on all ranks, since the faster ones wait in it. So a GPU's speed is taken
from the phases that have none, and applied to the rest.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import OWN_CODE
from profiler.analysis.model.graph import Flags, Floats, Graph, Indexes, Link, Replay, join
from profiler.analysis.model.step_model import PASSES, RankFacts, StepModel
from profiler.analysis.rank_summary import Place, Skeleton
from profiler.common.ranks import parse_ranks
from profiler.records.monitor_record import CALL_COLUMNS, GC_STALL, Arrivals, MonitorRecord


@dataclass
class DeviceSpeeds:
    """By rank."""

    slowness: Floats
    """Its kernels' time over its peers', or NaN where they could not be compared."""
    is_from_optimizer: Flags
    """Its forward and backward passes have collectives, so nothing is known of what else happens in them."""


def device_delays(records: list[MonitorRecord], timers: dict[str, Floats]) -> tuple[Floats, DeviceSpeeds]:
    """For each rank and step, how much more work of its own it has than its peers."""
    shape = next(iter(timers.values())).shape
    times = defaultdict[str, Floats](lambda: np.zeros(shape), timers)
    delays, speeds = np.zeros(shape), DeviceSpeeds(np.full(shape[0], np.nan), np.zeros(shape[0], bool))
    stages, sizes = _stages(records), np.array([record.arrivals[-1].optimizer_size for record in records])
    for stage in np.flatnonzero(np.bincount(stages) > 1).tolist():
        peers = np.flatnonzero(stages == stage)
        ratio = _ratios(*_like_for_like(timers, "busy/passes", peers))
        from_optimizer = np.isnan(ratio).mean(1) > 0.5
        for size in set(sizes[peers].tolist()) - {0} if from_optimizer.any() else ():
            is_alike = np.abs(sizes[peers] / size - 1) < thresholds.ALIKE_OPTIMIZER_SIZE
            is_chosen = from_optimizer & (sizes[peers] == size)
            ratio[is_chosen] = _ratios(*_like_for_like(timers, "busy/optimizer", peers[is_alike]))[is_chosen[is_alike]]
        is_known = np.isnan(ratio).mean(1) <= 0.5
        usual_ratio = np.full(len(peers), np.nan)
        usual_ratio[is_known] = np.nanmedian(ratio[is_known], 1)
        # An optimizer's step is short, so its time varies more from step to step than the work that it stands for.
        ratio = np.where(np.isnan(ratio) | from_optimizer[:, None], usual_ratio[:, None], ratio)
        of_speed = times["kernels"][peers] * np.nan_to_num(ratio - 1) / np.nan_to_num(ratio, nan=1).clip(1).max(0)
        # A stretch may also hold the wait for a call that was made before it, unless the host came late to its end.
        between, before_call, passes = (
            np.subtract(*_like_for_like(timers, name, peers)) for name in ("own/between", "before_call", "own/passes")
        )
        of_host = np.minimum(between, times["host_late"][peers]) + before_call
        delays[peers] = of_host + np.where(from_optimizer[:, None], np.maximum(of_speed, passes), of_speed)
        speeds.slowness[peers] = usual_ratio
        speeds.is_from_optimizer[peers] = from_optimizer
    return delays, speeds


def _like_for_like(timers: dict[str, Floats], prefix: str, peers: Indexes) -> tuple[Floats, Floats]:
    """Each rank's time in the stretches of that name, and the usual time for the same stretches, in each step.

    Ranks learn at different times which stretches have no collective, so one counts only where two or more have it.
    The usual time is the lower of the two in the middle, so that of two ranks the faster one counts.
    """
    own, usual = np.zeros((2, len(peers), next(iter(timers.values())).shape[1]))
    for times in (times[peers] for name, times in timers.items() if name.startswith(prefix)):
        count = (times > 0).sum(0)
        middle = np.sort(times, 0)[len(peers) - 1 - count // 2, np.arange(times.shape[1])]
        is_compared = (times > 0) & (count > 1)
        own, usual = own + times * is_compared, usual + middle * is_compared
    return own, usual


def _ratios(own: Floats, usual: Floats) -> Floats:
    """NaN where they are too short to tell."""
    return own / np.where(np.minimum(own, usual) >= thresholds.MIN_COMPARED_US, usual, np.nan)


def _stages(records: list[MonitorRecord]) -> Indexes:
    """Ranks that run the same layers have the same number. Their group has no two ranks of one pipeline."""
    index = {record.rank: at for at, record in enumerate(records)}
    groups = {group for record in records for group in record.arrivals[-1].groups}
    members = {text: [index[rank] for rank in parse_ranks(text) if rank in index] for _, text in groups}
    pipeline = join(len(records), [members[text] for name, text in groups if "->" in name and members[text]])
    alike = [members[text] for name, text in groups if "->" not in name and members[text]]
    return join(len(records), [own for own in alike if len(set(pipeline[own].tolist())) == len(own)])


# Ranks times steps. A large job is judged on fewer steps.
_MAX_CELLS = 16_384
_MIN_STEPS = 2


@dataclass
class Waits:
    """Arrays are by rank and step, in microseconds."""

    records: list[MonitorRecord]
    steps: list[int]
    duration: Floats
    waited: Floats
    timers: dict[str, Floats]
    component: Indexes
    """Ranks have the same number here if a chain of groups joins them."""
    has_pipeline: bool
    speeds: DeviceSpeeds | None = None


def work_out_waits(records: list[MonitorRecord]) -> Waits | None:
    """Over the latest steps that most ranks have. Raises ValueError or LookupError if arrivals are damaged."""
    counts = Counter(step for record in records for part in record.arrivals for step in part.steps)
    by_count = Counter(counts.values())
    most = max((count for count, steps in by_count.items() if steps >= _MIN_STEPS), default=0)
    steps = sorted(step for step, count in counts.items() if count >= most)[-max(_MAX_CELLS // len(records), 4) :]
    records = [one for one in records if {step for part in one.arrivals for step in part.steps}.issuperset(steps)]
    if len(records) < 2 or not steps:
        return None
    column, shape = {step: at for at, step in enumerate(steps)}, (len(records), len(steps) + 1)
    duration, timers, groups, calls = np.zeros(shape), dict[str, Floats](), dict[tuple[str, str], int](), []
    for index, record in enumerate(records):
        for part in (one for one in record.arrivals if not column.keys().isdisjoint(one.steps)):
            # Steps that are not wanted go to a last column.
            columns = np.array([column.get(step, len(steps)) for step in part.steps], np.int64)
            duration[index, columns] = part.duration_us
            for name, times in part.timers.items():
                (timers[name] if name in timers else timers.setdefault(name, np.zeros(shape)))[index, columns] = times
            calls.append(_calls(part, record.rank, index * shape[1] + columns, groups))
    timers = {name: times[:, :-1] for name, times in timers.items()}
    duration, speeds, waited = duration[:, :-1], None, timers.pop("waits", 0)
    component = _components(records, has_calls=any(name for name, _ in groups))
    # Before 0.5, a device's ranks had their calls' times too.
    if all(record.arrivals[-1].on_device and not record.arrivals[-1].calls for record in records) and timers:
        delays, speeds = device_delays(records, timers)
        waited = delays.max(0) - delays
    else:
        waited = waited + _waits_in_calls(np.concatenate(calls, 1), shape)[:, :-1]
    has_pipeline = any("->" in name for name, _ in groups)
    return Waits(records, steps, duration, np.minimum(waited, duration), timers, component, has_pipeline, speeds)


def _waits_in_calls(calls: Indexes, shape: tuple[int, int]) -> Floats:
    cell, group, number, at, quiet, may_block = calls
    _, call = np.unique((group << 32) + number, return_inverse=True)
    last = np.zeros(len(call), np.int64)
    np.maximum.at(last, call, at)
    # A rank has waited from its latest act before the last rank came, which need not be the call itself.
    began, rank = at.min(initial=1 << 62), cell // shape[1]
    position, due = ((rank << 48) + times - began for times in (at, np.where(may_block, last[call], at)))
    order = np.argsort(position, kind="stable")
    act = order[np.searchsorted(position[order], due, "right") - 1]
    late_by, in_gap = due - position[act], np.zeros(len(call))
    np.maximum.at(in_gap, act, late_by * (late_by <= quiet[act]))
    return np.bincount(cell, in_gap, shape[0] * shape[1]).reshape(shape).astype(float)


def _calls(part: Arrivals, rank: int, cells: Indexes, groups: dict[tuple[str, str], int]) -> Indexes:
    step, group, number, since, quiet = np.frombuffer(part.calls, "<i4").reshape(-1, len(CALL_COLUMNS)).T
    numbers = np.array([groups.setdefault(one, len(groups)) for one in part.groups], np.int64)
    # A sender does not wait. On the host, neither does a receiver, other than in the waits that are timed.
    may_block = [
        bool(name) and ("->" not in name or (part.on_device and name.endswith(f"->{rank}"))) for name, _ in part.groups
    ]
    at = np.array(part.began_us, np.int64)[step] + since
    return np.stack([cells[step], numbers[group], number, at, quiet, np.array(may_block, bool)[group]])


def _components(records: list[MonitorRecord], has_calls: bool) -> Indexes:
    """Without a flight recorder, ranks that wait are taken to wait for each other."""
    members = defaultdict(list)
    for index, record in enumerate(records):
        groups = {group for part in record.arrivals for group in part.groups if group[0]}
        if not has_calls and any("waits" in part.timers for part in record.arrivals):
            groups = {("", "")}
        for group in groups:
            members[group].append(index)
    return join(len(records), list(members.values()))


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
            if seen_by[place.function] == 1 and place.samples >= thresholds.MIN_SAMPLES_OF_OWN_CODE:
                # As much as the rank spends waiting, loading or collecting garbage may be what the samples saw.
                shares[at] = np.clip((place.time_us - step_us[at] + working_us[at]) / max(working_us[at], 1), 0, 1)
                rank.places[OWN_CODE] = [place]
                break
    return shares
