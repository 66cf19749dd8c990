"""Time by source line where there are samples, and else by function where there are stacks."""

from collections import Counter, defaultdict

import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.device import heaviest
from profiler.analysis.rank.locator import NOWHERE, Locator
from profiler.analysis.rank.sampled import Sampled
from profiler.analysis.rank_summary import CodeTime
from profiler.trace.classify import Kind

_MAX_ROWS = 300


def summarise_sources(activity: Activity, sampled: Sampled, locator: Locator) -> tuple[list[CodeTime], dict[int, str]]:
    """Also returns, for each operator's name, the place that has most of its time."""
    host, rows = activity.host, defaultdict[str, Counter[str]](Counter)

    def add(spots: np.ndarray, **columns: np.ndarray) -> None:
        for column, values in columns.items():
            for spot, total in enumerate(np.bincount(spots + 1, values)[1:].tolist()):
                if total:
                    rows[locator.spots[spot].where][column] += total

    busiest: dict[int, int] = {}
    has_stacks, has_samples = len(locator.functions) > 0, len(sampled.at) > 0
    if has_stacks or (has_samples and activity.has_device):
        top = host.outermost(host.kind == Kind.OPERATOR)
        spots = locator.of_calls(top)
        add(spots, device=activity.device_time[top])
        if not has_samples:
            add(spots, count=np.ones(len(top)), host=host.duration[top])
        inner = np.flatnonzero(host.kind == Kind.OPERATOR)
        of_inner = spots[np.searchsorted(top, inner, "right") - 1]
        busiest = heaviest(
            *(values[of_inner != NOWHERE] for values in (host.name[inner], of_inner, host.duration[inner]))
        )
    if has_samples:
        spots, weight = locator.of_stacks(sampled.stack), sampled.weight
        add(spots, count=np.ones(len(spots)), host=weight)
        nodes, pieces = np.where(spots == NOWHERE, -1, locator.sampled_operators), []
        while (is_open := nodes >= 0).any():
            pieces.append((host.name[nodes[is_open]], spots[is_open], weight[is_open]))
            nodes = np.where(is_open, host.parent[nodes], -1)
        busiest |= heaviest(*map(np.concatenate, zip(*pieces, strict=True))) if pieces else {}
    times = [
        CodeTime(where, round(row["count"]), round(row["host"] / 1e3, 3), round(row["device"] / 1e3, 3))
        for where, row in rows.items()
    ]
    times.sort(key=lambda time: -time.host_us - time.device_us)
    return times[:_MAX_ROWS], {name: locator.spots[spot].where for name, spot in busiest.items()}
