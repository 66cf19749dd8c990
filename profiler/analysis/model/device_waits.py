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

        def extra(name: str, peers: Indexes = peers) -> Floats:
            return times[name][peers] - _usual(times[name][peers])

        ratio = _ratios(times["busy/passes"][peers])
        from_optimizer = np.isnan(ratio).mean(1) > 0.5
        for size in set(sizes[peers].tolist()) - {0} if from_optimizer.any() else ():
            is_alike = np.abs(sizes[peers] / size - 1) < thresholds.ALIKE_OPTIMIZER_SIZE
            is_chosen = from_optimizer & (sizes[peers] == size)
            ratio[is_chosen] = _ratios(times["busy/optimizer"][peers] * is_alike[:, None])[is_chosen]
        is_known = np.isnan(ratio).mean(1) <= 0.5
        usual_ratio = np.full(len(peers), np.nan)
        usual_ratio[is_known] = np.nanmedian(ratio[is_known], 1)
        # An optimizer's step is short, so its time varies more from step to step than the work that it stands for.
        ratio = np.where(np.isnan(ratio) | from_optimizer[:, None], usual_ratio[:, None], ratio)
        of_speed = times["kernels"][peers] * np.nan_to_num(ratio - 1) / np.nan_to_num(ratio, nan=1).clip(1).max(0)
        # A stretch may also hold the wait for a call that was made before it, unless the host came late to its end.
        of_host = np.minimum(extra("own/between"), times["host_late"][peers])
        of_host += extra("before_call") * (times["before_call"][peers] > 0).all(0)
        delays[peers] = of_host + np.where(
            from_optimizer[:, None],
            np.maximum(of_speed, extra("own/passes") * _is_alike(times["own/passes"][peers])),
            of_speed,
        )
        speeds.slowness[peers] = usual_ratio
        speeds.is_from_optimizer[peers] = from_optimizer
    return delays, speeds


def _usual(times: Floats) -> Floats:
    """In each step, the lower of the two in the middle, so that of two ranks the faster one counts."""
    return np.sort(times, 0)[(len(times) - 1) // 2]


def _is_alike(times: Floats) -> bool:
    """Ranks that have yet to see where their collectives lie count nothing as their own."""
    return bool((times > 0).all())


def _ratios(times: Floats) -> Floats:
    """Over the usual time, in the steps in which two or more ranks have one that is long enough to tell."""
    known = np.where(times >= thresholds.LEAST_COMPARED_US, times, np.nan)
    count = (~np.isnan(known)).sum(0)
    usual = np.sort(known, 0)[np.maximum(count - 1, 0) // 2, np.arange(known.shape[1])]
    return known / np.where(count > 1, usual, np.nan)


def _stages(records: list[MonitorRecord]) -> Indexes:
    """Ranks that run the same layers have the same number. Their group has no two ranks of one pipeline."""
    index = {record.rank: at for at, record in enumerate(records)}
    groups = {group for record in records for group in record.arrivals[-1].groups}
    members = {text: [index[rank] for rank in parse_ranks(text) if rank in index] for _, text in groups}
    pipeline = join(len(records), [members[text] for name, text in groups if "->" in name and members[text]])
    alike = [members[text] for name, text in groups if "->" not in name and members[text]]
    return join(len(records), [own for own in alike if len(set(pipeline[own].tolist())) == len(own)])
