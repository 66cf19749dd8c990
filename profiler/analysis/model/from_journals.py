"""Build the model of a monitored run, from the records that its watchers kept of the journals.

The first task is to find how long each rank waited for others in each step. On the CPU, all ranks' arrivals at
collectives are set side by side. On GPUs, the stretches of each step in which a rank works by itself are compared.

The skeletons that come of this are coarse: in each step a rank does its own work, and then meets all the ranks that it
is joined to. Unless a docstring says otherwise, arrays are by rank and step, and hold microseconds.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.causes import OWN_CODE
from profiler.analysis.model.graph import Flags, Floats, Graph, Indexes, Link, Replay, connected_components
from profiler.analysis.model.step_model import PASSES, RankFacts, StepModel
from profiler.analysis.rank_summary import Place, Skeleton
from profiler.common.ranks import parse_ranks
from profiler.records.monitor_record import CALL_COLUMNS, GC_STALL, Arrivals, MonitorRecord, SampledPlace

_MAX_CELLS = 16_384
"""The limit of ranks times steps. A large job is judged on fewer steps."""
_MIN_KEPT_STEPS = 4
"""However large the job is, that limit leaves it this many steps."""
_MIN_SHARED_STEPS = 2
"""The steps that most ranks have are only chosen if there are this many. Otherwise fewer ranks must do."""
_MIN_COMPARED_US = 200.0
"""A shorter phase on a GPU is mostly the gaps between kernels."""
_OPTIMIZER_SIZE_TOLERANCE = 0.01
"""Optimizers whose sizes differ by less than this share are compared, since shards differ by their padding."""
_MAX_UNCOMPARED_SHARE = 0.5
"""A phase says nothing of a GPU's speed if it could not be compared in more than this share of the steps."""
_MIN_SAMPLES_OF_OWN_CODE = 5
"""Code that all ranks run shows this often on one rank and never on another in one case of 32."""
_MIN_TRANSFER_US = 1
"""The meeting at the end of each step takes at least this long."""
_CAUSE_OF_TIMER = {"data": "data_loading", "gc": "gc_pause"}

# Two numbers are packed into one integer, so that they can be sorted together. The lower one has this many bits.
_CALL_NUMBER_BITS = 32
_TIME_BITS = 48

_Group = tuple[str, str]
"""The name and the members of a process group, as in `Arrivals.groups`."""


@dataclass
class DeviceSpeeds:
    """How fast each rank's GPU is. The arrays are by rank."""

    slowness: Floats
    """The time of its kernels over that of its peers' kernels, or NaN where they could not be compared."""
    is_from_optimizer: Flags
    """Whether its forward and backward passes have collectives, so that nothing is known of what else they hold."""


@dataclass
class Waits:
    """How long each rank waited for the others in each of the latest steps."""

    records: list[MonitorRecord]
    """The records of the ranks that have all of these steps."""
    steps: list[int]
    duration_us: Floats
    waited_us: Floats
    timers: dict[str, Floats]
    component: Indexes
    """By rank. Ranks have the same number here if a chain of process groups joins them."""
    has_pipeline: bool
    speeds: DeviceSpeeds | None = None


def work_out_waits(records: list[MonitorRecord]) -> Waits | None:
    """Return the waits in the latest steps that most ranks have, or None if no two ranks share steps.

    Raises ValueError or LookupError if the arrivals are damaged.
    """
    steps = _latest_shared_steps(records)
    records = [record for record in records if _steps_of(record).issuperset(steps)]
    if len(records) < 2 or not steps:
        return None

    grid = _fill_grid(records, steps)
    duration_us = grid.duration_us[:, :-1]
    timers = {name: times_us[:, :-1] for name, times_us in grid.timers.items()}
    python_waits_us = timers.pop("waits", 0)
    group_names = [name for name, _ in grid.group_numbers]
    component = _components(records, has_calls=any(group_names))

    speeds = None
    all_on_device = all(record.arrivals[-1].on_device for record in records)
    has_call_times = any(record.arrivals[-1].calls for record in records)
    if all_on_device and timers and not has_call_times:
        delays_us, speeds = _device_delays(records, timers)
        waited_us = delays_us.max(0) - delays_us
    else:
        call_waits_us = _waits_in_calls(np.concatenate(grid.calls, 1), grid.duration_us.shape)
        waited_us = python_waits_us + call_waits_us[:, :-1]
    return Waits(
        records=records,
        steps=steps,
        duration_us=duration_us,
        waited_us=np.minimum(waited_us, duration_us),
        timers=timers,
        component=component,
        has_pipeline=any(map(_is_point_to_point, group_names)),
        speeds=speeds,
    )


def model_of_latest_steps(waits: Waits) -> StepModel:
    """Return the model of the steps in which it is known who waited for whom."""
    ranks = _facts_of_latest_steps(waits)
    working_us = waits.duration_us - waits.waited_us
    work_by_cause = _split_work(waits, ranks, working_us)
    lengths_us, links = _meetings(waits, working_us)
    skeletons = []
    for index in range(len(ranks)):
        rank_work = {cause: times_us[index] for cause, times_us in work_by_cause.items()}
        skeletons.append(_make_skeleton(waits.steps, rank_work, lengths_us[index]))
    world_size = max(record.world_size for record in waits.records)
    return _make_model(ranks, skeletons, links, is_whole=len(ranks) >= world_size)


def model_of_mean_step(records: list[MonitorRecord]) -> StepModel | None:
    """Return a model of each rank's mean step, for a run in which it is not known who waits for whom.

    Return None if no rank has counted a step.
    """
    ranks = []
    skeletons = []
    for record in records:
        step_timer = record.timers.get("step")
        if step_timer and step_timer.count and step_timer.total > 0:
            ranks.append(_facts_of_record(record, phases_us={}))
            skeletons.append(_mean_step_skeleton(record, step_timer.total / step_timer.count, step_timer.count))
    if not ranks:
        return None
    return _make_model(ranks, skeletons, links=[], is_whole=True)


# Setting the ranks' records side by side.


class _Grid(NamedTuple):
    """The ranks' arrivals by rank and step. The arrays have one more column, for the steps that are not wanted."""

    duration_us: Floats
    timers: dict[str, Floats]
    group_numbers: dict[_Group, int]
    """A number for each process group, which is the same on all ranks."""
    calls: list[Indexes]
    """The results of `_read_calls`."""


def _steps_of(record: MonitorRecord) -> set[int]:
    return {step for arrivals in record.arrivals for step in arrivals.steps}


def _latest_shared_steps(records: list[MonitorRecord]) -> list[int]:
    ranks_by_step: Counter[int] = Counter()
    for record in records:
        for arrivals in record.arrivals:
            ranks_by_step.update(arrivals.steps)
    steps_by_rank_count = Counter(ranks_by_step.values())
    usable_rank_counts = [ranks for ranks, steps in steps_by_rank_count.items() if steps >= _MIN_SHARED_STEPS]
    min_ranks = max(usable_rank_counts, default=0)
    steps = sorted(step for step, ranks in ranks_by_step.items() if ranks >= min_ranks)
    max_steps = max(_MAX_CELLS // len(records), _MIN_KEPT_STEPS)
    return steps[-max_steps:]


def _fill_grid(records: list[MonitorRecord], steps: list[int]) -> _Grid:
    column_of_step = {step: column for column, step in enumerate(steps)}
    unwanted_column = len(steps)
    width = len(steps) + 1
    grid = _Grid(duration_us=np.zeros((len(records), width)), timers={}, group_numbers={}, calls=[])
    for index, record in enumerate(records):
        for arrivals in record.arrivals:
            if column_of_step.keys().isdisjoint(arrivals.steps):
                continue
            columns = np.array([column_of_step.get(step, unwanted_column) for step in arrivals.steps], np.int64)
            grid.duration_us[index, columns] = arrivals.duration_us
            for name, times_us in arrivals.timers.items():
                if name not in grid.timers:
                    grid.timers[name] = np.zeros_like(grid.duration_us)
                grid.timers[name][index, columns] = times_us
            cells = index * width + columns
            grid.calls.append(_read_calls(arrivals, record.rank, cells, grid.group_numbers))
    return grid


def _is_point_to_point(group_name: str) -> bool:
    """Return whether the group stands for sends from one rank to another. A record ends its name in `0->1`."""
    return "->" in group_name


def _is_receiver(group_name: str, rank: int) -> bool:
    return group_name.endswith(f"->{rank}")


def _components(records: list[MonitorRecord], has_calls: bool) -> Indexes:
    """Return a number for each rank, which is the same for the ranks that may wait for each other."""
    members_by_group = defaultdict(list)
    for index, record in enumerate(records):
        if not has_calls and any("waits" in arrivals.timers for arrivals in record.arrivals):
            # Without a flight recorder, all ranks that wait are taken to wait for each other.
            groups = {("", "")}
        else:
            groups = _named_groups(record)
        for group in groups:
            members_by_group[group].append(index)
    return connected_components(len(records), list(members_by_group.values()))


def _named_groups(record: MonitorRecord) -> set[_Group]:
    groups = set()
    for arrivals in record.arrivals:
        for name, members in arrivals.groups:
            if name:
                groups.add((name, members))
    return groups


# Waits on the CPU, from the times at which ranks reached their collectives.


def _read_calls(arrivals: Arrivals, rank: int, cells: Indexes, group_numbers: dict[_Group, int]) -> Indexes:
    """Return the calls as the six rows that `_waits_in_calls` unpacks, and add new groups to `group_numbers`.

    `cells` has the flat index into the grid for each step of `arrivals`.
    """
    rows = np.frombuffer(arrivals.calls, "<i4").reshape(-1, len(CALL_COLUMNS))
    step_index, group_index, call_number, since_step_began_us, until_next_act_us = rows.T
    numbers = np.array([group_numbers.setdefault(group, len(group_numbers)) for group in arrivals.groups], np.int64)
    may_block = np.array([_may_block(name, rank, arrivals.on_device) for name, _ in arrivals.groups], bool)
    time_us = np.array(arrivals.began_us, np.int64)[step_index] + since_step_began_us
    return np.stack(
        [cells[step_index], numbers[group_index], call_number, time_us, until_next_act_us, may_block[group_index]]
    )


def _may_block(group_name: str, rank: int, on_device: bool) -> bool:
    """Return whether a call in this group can make the rank wait."""
    if not group_name:
        # Such a row is no call, but the end of a wait that Python made.
        return False
    if not _is_point_to_point(group_name):
        return True
    # A sender does not wait. On the CPU, neither does a receiver, other than in the waits that are timed.
    return on_device and _is_receiver(group_name, rank)


def _waits_in_calls(calls: Indexes, grid_shape: tuple[int, ...]) -> Floats:
    """Return how long each rank waited in each step for the last rank to reach a collective.

    A rank has waited from its latest act before the last rank came, which need not be the call itself.
    """
    rank_count, width = grid_shape
    cell, group, call_number, time_us, until_next_act_us, may_block = calls
    _, collective = np.unique((group << _CALL_NUMBER_BITS) + call_number, return_inverse=True)
    last_arrival_us = np.zeros(len(collective), np.int64)
    np.maximum.at(last_arrival_us, collective, time_us)
    released_us = np.where(may_block, last_arrival_us[collective], time_us)

    # The ranks are laid end to end on one axis, so that one search finds each rank's latest act.
    earliest_us = time_us.min(initial=np.iinfo(np.int64).max)
    rank_offset = ((cell // width) << _TIME_BITS) - earliest_us
    act_position = rank_offset + time_us
    release_position = rank_offset + released_us
    order = np.argsort(act_position, kind="stable")
    latest_act = order[np.searchsorted(act_position[order], release_position, "right") - 1]

    since_act_us = release_position - act_position[latest_act]
    could_be_waiting = since_act_us <= until_next_act_us[latest_act]
    wait_after_act_us = np.zeros(len(collective))
    np.maximum.at(wait_after_act_us, latest_act, np.where(could_be_waiting, since_act_us, 0))
    return np.bincount(cell, wait_after_act_us, rank_count * width).reshape(grid_shape).astype(float)


# Waits on GPUs, from the stretches of each step in which a rank works by itself.


class _Comparison(NamedTuple):
    """The times of some peers in the same stretches of their steps."""

    actual_us: Floats
    usual_us: Floats
    """What the same stretches usually take among these peers."""

    def excess_us(self) -> Floats:
        return self.actual_us - self.usual_us

    def ratios(self) -> Floats:
        """Return the actual time over the usual time, or NaN where either is too short to tell."""
        is_long_enough = np.minimum(self.actual_us, self.usual_us) >= _MIN_COMPARED_US
        return self.actual_us / np.where(is_long_enough, self.usual_us, np.nan)


def _device_delays(records: list[MonitorRecord], timers: dict[str, Floats]) -> tuple[Floats, DeviceSpeeds]:
    """Return how much more work of its own each rank has than its peers in each step, and how fast its GPU is.

    A phase with collectives takes equally long on all ranks, since the faster ones wait in it. So a GPU's speed is
    taken from the phases that have none, and applied to the rest.
    """
    zeros = np.zeros_like(next(iter(timers.values())))
    delays_us = zeros.copy()
    speeds = DeviceSpeeds(slowness=np.full(len(records), np.nan), is_from_optimizer=np.zeros(len(records), bool))
    stages = _pipeline_stages(records)
    optimizer_sizes = np.array([record.arrivals[-1].optimizer_size for record in records])
    for peers in _sets_of_peers(stages):
        ratios, peer_speeds = _compare_speeds(timers, peers, optimizer_sizes[peers])
        speeds.slowness[peers] = peer_speeds.slowness
        speeds.is_from_optimizer[peers] = peer_speeds.is_from_optimizer

        # Every peer's kernels take as long as those of the slowest, so that ratio is divided out.
        slowest_ratio = np.nan_to_num(ratios, nan=1).clip(1).max(0)
        gpu_delay_us = timers.get("kernels", zeros)[peers] * np.nan_to_num(ratios - 1) / slowest_ratio
        passes_excess_us = _compare(timers, "own/passes", peers).excess_us()
        is_from_optimizer = peer_speeds.is_from_optimizer[:, None]
        gpu_delay_us = np.where(is_from_optimizer, np.maximum(gpu_delay_us, passes_excess_us), gpu_delay_us)

        # A stretch may also hold the wait for a call that was made before it, unless the host came late to its end.
        between_excess_us = _compare(timers, "own/between", peers).excess_us()
        host_delay_us = np.minimum(between_excess_us, timers.get("host_late", zeros)[peers])
        host_delay_us += _compare(timers, "before_call", peers).excess_us()
        delays_us[peers] = host_delay_us + gpu_delay_us
    return delays_us, speeds


def _compare_speeds(timers: dict[str, Floats], peers: Indexes, optimizer_sizes: Indexes) -> tuple[Floats, DeviceSpeeds]:
    """Return the time of each peer's kernels over the usual time in each step, and the peers' speeds over all steps.

    Where the forward and backward passes cannot be compared, the optimizer's step stands in for them.
    """
    ratios = _compare(timers, "busy/passes", peers).ratios()
    is_from_optimizer = _is_mostly_unknown(ratios)
    if is_from_optimizer.any():
        for size in set(optimizer_sizes.tolist()) - {0}:
            is_alike = np.abs(optimizer_sizes / size - 1) < _OPTIMIZER_SIZE_TOLERANCE
            optimizer_ratios = _compare(timers, "busy/optimizer", peers[is_alike]).ratios()
            is_replaced = is_from_optimizer & (optimizer_sizes == size)
            ratios[is_replaced] = optimizer_ratios[is_replaced[is_alike]]

    is_known = ~_is_mostly_unknown(ratios)
    slowness = np.full(len(peers), np.nan)
    slowness[is_known] = np.nanmedian(ratios[is_known], 1)
    # An optimizer's step is short, so its time varies more from step to step than the work that it stands for.
    takes_median = np.isnan(ratios) | is_from_optimizer[:, None]
    return np.where(takes_median, slowness[:, None], ratios), DeviceSpeeds(slowness, is_from_optimizer)


def _is_mostly_unknown(ratios: Floats) -> Flags:
    return np.isnan(ratios).mean(1) > _MAX_UNCOMPARED_SHARE


def _compare(timers: dict[str, Floats], prefix: str, peers: Indexes) -> _Comparison:
    """Add up the peers' times in the stretches whose timers begin with `prefix`, like for like.

    Ranks learn at different times which stretches have no collective, so one counts only where two or more have it.
    The usual time is the median, or the lower of the two in the middle, so that of two ranks the faster one counts.
    """
    step_count = next(iter(timers.values())).shape[1]
    actual_us = np.zeros((len(peers), step_count))
    usual_us = np.zeros((len(peers), step_count))
    for name, all_times_us in timers.items():
        if not name.startswith(prefix):
            continue
        times_us = all_times_us[peers]
        has_stretch = times_us > 0
        ranks_with_stretch = has_stretch.sum(0)
        # Ranks without the stretch are sorted first, so the middle is counted from the end.
        middle = len(peers) - 1 - ranks_with_stretch // 2
        middle_us = np.sort(times_us, 0)[middle, np.arange(step_count)]
        is_compared = has_stretch & (ranks_with_stretch > 1)
        actual_us += times_us * is_compared
        usual_us += middle_us * is_compared
    return _Comparison(actual_us, usual_us)


def _pipeline_stages(records: list[MonitorRecord]) -> Indexes:
    """Return a number for each rank, which is the same for ranks that run the same layers.

    Those are the ranks of a process group that has no two ranks of one pipeline.
    """
    index_of_rank = {record.rank: index for index, record in enumerate(records)}
    groups = {group for record in records for group in record.arrivals[-1].groups}
    point_to_point = []
    collective = []
    for name, members_text in groups:
        members = [index_of_rank[rank] for rank in parse_ranks(members_text) if rank in index_of_rank]
        if not members:
            continue
        if _is_point_to_point(name):
            point_to_point.append(members)
        else:
            collective.append(members)
    pipeline = connected_components(len(records), point_to_point)
    across_pipelines = [members for members in collective if len(set(pipeline[members].tolist())) == len(members)]
    return connected_components(len(records), across_pipelines)


def _sets_of_peers(number_of_rank: Indexes) -> list[Indexes]:
    """Return the ranks of each number that two or more of them share."""
    shared_numbers = np.flatnonzero(np.bincount(number_of_rank) > 1)
    return [np.flatnonzero(number_of_rank == number) for number in shared_numbers.tolist()]


# Making the model.


def _facts_of_latest_steps(waits: Waits) -> list[RankFacts]:
    zeros = np.zeros_like(waits.duration_us)
    ranks = []
    for index, record in enumerate(waits.records):
        phases_us: dict[str, float] = {phase: float(waits.timers.get(phase, zeros)[index].mean()) for phase in PASSES}
        facts = _facts_of_record(record, phases_us)
        if waits.speeds:
            slowness = waits.speeds.slowness[index]
            facts.device_slowness = None if np.isnan(slowness) else float(slowness)
            facts.is_speed_from_optimizer = bool(waits.speeds.is_from_optimizer[index])
        ranks.append(facts)
    return ranks


def _facts_of_record(record: MonitorRecord, phases_us: dict[str, float]) -> RankFacts:
    if record.arrivals:
        latest = record.arrivals[-1]
        places = [_place_of_samples(sampled) for sampled in latest.places]
        on_device = latest.on_device
        starved_share = latest.starved_share
    else:
        places = []
        on_device = record.peak_device_bytes is not None
        starved_share = 0.0
    return RankFacts(
        number=record.rank,
        host=record.host,
        on_device=on_device,
        # Samples are not kept by cause, so only a difference between ranks ties a place to one.
        places={"compute": places},
        phases_us=phases_us,
        starved_share=starved_share,
        core_use=record.core_use,
        gpu=record.gpu,
        loader="no_data_loader" if record.has_data_loader is False else None,
    )


def _place_of_samples(sampled: SampledPlace) -> Place:
    return Place(
        where=sampled.where,
        function=sampled.function,
        time_us=sampled.step_us,
        least_us=0,
        callers=sampled.callers,
        lines=[],
        samples=sampled.samples,
        location=sampled.location,
    )


def _split_work(waits: Waits, ranks: list[RankFacts], working_us: Floats) -> dict[str, Floats]:
    """Split the time in which each rank did not wait by cause. This may add a place of OWN_CODE to a rank's facts."""
    zeros = np.zeros_like(working_us)
    work_by_cause = {}
    remaining_us = working_us
    for timer, cause in _CAUSE_OF_TIMER.items():
        work_by_cause[cause] = np.minimum(waits.timers.get(timer, zeros), remaining_us)
        remaining_us = remaining_us - work_by_cause[cause]
    # The stages of a pipeline are meant to run different code. On a GPU, a sampled line may only wait for the GPU.
    if not waits.has_pipeline and not ranks[0].on_device:
        shares = _find_own_code(ranks, waits.duration_us.mean(1), remaining_us.mean(1))
        work_by_cause[OWN_CODE] = remaining_us * shares[:, None]
        remaining_us = remaining_us - work_by_cause[OWN_CODE]
    work_by_cause["compute"] = remaining_us
    return work_by_cause


def _find_own_code(ranks: list[RankFacts], step_us: Floats, working_us: Floats) -> Floats:
    """Return the share of each rank's work that is in a function which no other rank was seen in.

    That function becomes the rank's place for the cause OWN_CODE. The arrays are by rank.
    """
    ranks_by_function = Counter(place.function for rank in ranks for place in rank.places["compute"])
    shares = np.zeros(len(ranks))
    for index, rank in enumerate(ranks):
        for place in rank.places["compute"]:
            if ranks_by_function[place.function] == 1 and place.samples >= _MIN_SAMPLES_OF_OWN_CODE:
                # As much as the rank spends waiting, loading or collecting garbage may be what the samples saw.
                certain_us = place.time_us - step_us[index] + working_us[index]
                shares[index] = np.clip(certain_us / max(working_us[index], 1), 0, 1)
                rank.places[OWN_CODE] = [place]
                break
    return shares


def _meetings(waits: Waits, working_us: Floats) -> tuple[Floats, list[Link]]:
    """Return the length of each step, and a barrier for each step of each set of ranks that wait for each other."""
    lengths_us = working_us + _MIN_TRANSFER_US
    links = []
    for members in _sets_of_peers(waits.component):
        longest_work_us = working_us[members].max(0)
        common_length_us = np.maximum(np.median(waits.duration_us[members], 0), longest_work_us) + _MIN_TRANSFER_US
        lengths_us[members] = common_length_us
        for step_index, transfer_us in enumerate((common_length_us - longest_work_us).tolist()):
            link = Link(
                kind="barrier",
                ranks=members,
                calls=np.full(len(members), step_index),
                last=int(working_us[members, step_index].argmax()),
                transfer_us=transfer_us,
                latency_us=np.zeros(len(members)),
            )
            links.append(link)
    return lengths_us, links


def _mean_step_skeleton(record: MonitorRecord, step_us: float, step_count: int) -> Skeleton:
    work_by_cause: dict[str, float] = {}
    for name, cause in _CAUSE_OF_TIMER.items():
        timer = record.timers.get(name)
        if not timer:
            continue
        # Long pauses are no steady cost. Where they matter, they are stalls.
        stall = record.stalls.get(GC_STALL) if name == "gc" else None
        stalled_us = stall.extra_us if stall else 0
        steady_us = max(timer.total - max(timer.largest, stalled_us), 0)
        work_by_cause[cause] = min(steady_us / step_count, step_us - sum(work_by_cause.values()))
    work_by_cause["compute"] = step_us - sum(work_by_cause.values())
    as_arrays = {cause: np.array([time_us]) for cause, time_us in work_by_cause.items()}
    return _make_skeleton([0], as_arrays, np.array([step_us]))


def _make_skeleton(steps: list[int], work_by_cause: dict[str, Floats], lengths_us: Floats) -> Skeleton:
    """Return one rank's skeleton from arrays by step.

    Each step has four points: it begins, arrives at the meeting after all of its work, needs the meeting, and ends.
    """
    zeros = np.zeros(len(steps))

    def by_point(
        begin: Floats = zeros, arrive: Floats = zeros, need: Floats = zeros, end: Floats = zeros
    ) -> list[float]:
        return list(np.stack([begin, arrive, need, end], 1).ravel().tolist())

    working_us = np.sum(list(work_by_cause.values()), 0)
    ends_us = np.cumsum(lengths_us)
    begins_us = ends_us - lengths_us
    refers_to = []
    for step_index, step in enumerate(steps):
        refers_to += [step, step_index, step_index, step]
    return Skeleton(
        kinds="bane" * len(steps),
        refers_to=refers_to,
        at_us=by_point(begin=begins_us, arrive=begins_us + working_us, need=ends_us, end=ends_us),
        waited_us=by_point(need=lengths_us - working_us),
        work_us={cause: by_point(arrive=times_us) for cause, times_us in work_by_cause.items() if times_us.any()},
    )


def _make_model(ranks: list[RankFacts], skeletons: list[Skeleton], links: list[Link], is_whole: bool) -> StepModel:
    graph = Graph(skeletons, links, shifts=[0.0] * len(ranks))
    replay = Replay(graph)
    return StepModel(
        ranks=ranks,
        graph=graph,
        replay=replay,
        job=replay.recorded,
        is_whole=is_whole,
        core_speed_noise=0.0 if ranks[0].on_device else thresholds.CORE_SPEED_NOISE,
    )
