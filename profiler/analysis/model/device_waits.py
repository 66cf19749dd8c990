"""Who waits for whom beside devices, from the stretches of each step that are a rank's own.

A phase with collectives takes equally long on all ranks, since the faster ones wait in it. So a GPU's speed is taken
from the phases that have none, and applied to the rest.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from profiler.analysis import thresholds
from profiler.analysis.model.links import Flags, Floats, Indexes, join
from profiler.ranks import parse_ranks
from profiler.store.monitor_record import MonitorRecord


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
    return own / np.where(np.minimum(own, usual) >= thresholds.LEAST_COMPARED_US, usual, np.nan)


def _stages(records: list[MonitorRecord]) -> Indexes:
    """Ranks that run the same layers have the same number. Their group has no two ranks of one pipeline."""
    index = {record.rank: at for at, record in enumerate(records)}
    groups = {group for record in records for group in record.arrivals[-1].groups}
    members = {text: [index[rank] for rank in parse_ranks(text) if rank in index] for _, text in groups}
    pipeline = join(len(records), [members[text] for name, text in groups if "->" in name and members[text]])
    alike = [members[text] for name, text in groups if "->" not in name and members[text]]
    return join(len(records), [own for own in alike if len(set(pipeline[own].tolist())) == len(own)])
