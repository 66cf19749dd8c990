"""Work out the groups of collectives whose trace names none, as gloo's do under other profilers.

Calls of one kind and size are taken to be one group's: the one on whose ranks they end most nearly together. This is
the only use of the hosts' own clocks, and the pairs that come of it are checked like any other.
"""

import functools
from collections import defaultdict
from statistics import fmean

from profiler.analysis.rank_summary import RankSummary
from profiler.ranks import parse_ranks
from profiler.trace.classify import collective_kind

Series = tuple[str, int | None]
_WAKE_UP_US = 2000.0


def has_unnamed_groups(rank: RankSummary) -> bool:
    return len(rank.groups) > 1 and any(not call.group for call in rank.collectives)


def guess_groups(ranks: list[RankSummary]) -> dict[tuple[int, Series], str]:
    """For a rank's number, and a kind and size of call, the ranks of the group."""
    unnamed = [rank for rank in ranks if has_unnamed_groups(rank)]
    ends: defaultdict[int, dict[Series, list[float]]] = defaultdict(lambda: defaultdict(list))
    for rank in unnamed:
        origin = (rank.origin_ns - ranks[0].origin_ns) / 1e3
        for call in rank.collectives:
            if not call.group:
                ends[rank.number][collective_kind(call.name), call.bytes].append(
                    origin + call.start_us + call.duration_us
                )

    @functools.cache
    def spread(group: str, series: Series) -> tuple[float, int] | None:
        """How far apart the calls end on the group's ranks, and how many of those have a trace."""
        members = [ends[number].get(series, []) for number in parse_ranks(group) if number in ends]
        if len(members) < 2 or len(set(map(len, members))) > 1:
            return None
        return fmean(max(call) - min(call) for call in zip(*members, strict=True)), len(members)

    guessed = {}
    for rank in unnamed:
        for series in ends[rank.number]:
            fits = {group: fit for group in rank.groups if (fit := spread(group, series))}
            if fits:
                # A large group's calls also end together on each part of it.
                allowed = 3 * min(fit[0] for fit in fits.values()) + _WAKE_UP_US
                guessed[rank.number, series] = max(
                    (fit[1], -fit[0], group) for group, fit in fits.items() if fit[0] <= allowed
                )[2]
    return guessed
