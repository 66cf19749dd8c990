"""Ranks against steps: each rank alone, or the worst of each host or group."""

from collections import defaultdict
from typing import Any

import numpy as np

from profiler.analysis.diff_sides import step_lengths
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import CaptureSummary
from profiler.ranks import parse_ranks

_MOST_CELLS, _MOST_STEPS, _MOST_GROUPINGS = 32_768, 64, 4
# The darkest colour is at least this share of a step above the lightest, so that noise stays pale.
_LEAST_RANGE = 0.15


def heat_map(capture: CaptureSummary) -> dict[str, Any] | None:
    """Its values are by measure, then by arrangement, column and step. One that is not known is None."""
    ranks = capture.ranks
    if len(ranks) < 2:
        return None
    lengths = list(map(step_lengths, ranks))
    steps = sorted({step for own in lengths for step in own})[: min(_MOST_CELLS // len(ranks) + 1, _MOST_STEPS)]
    whole = np.array([[own.get(step, np.nan) for step in steps] for own in lengths])
    communicating, waiting = np.array([_communication(rank, steps) for rank in ranks]).transpose(2, 0, 1)
    measures = {"Own work": whole * (1 - communicating), "Waiting": waiting, "Step": whole}
    arrangements = _arrangements(ranks)
    return {
        "steps": steps,
        "arrangements": {
            name: [[label, [ranks[at].number for at in members]] for label, members in columns.items()]
            for name, columns in arrangements.items()
        },
        "measures": {
            measure: {
                "low": (low := float(np.nanmin(values))),
                "high": max(float(np.nanmax(values)), low + _LEAST_RANGE * capture.step_us),
                "values": {
                    name: [_listed(np.fmax.reduce(values[members])) for members in columns.values()]
                    for name, columns in arrangements.items()
                },
                "worst": {
                    name: [
                        ranks[members[np.nansum(values[members], 1).argmax()]].number for members in columns.values()
                    ]
                    for name, columns in arrangements.items()
                },
            }
            for measure, values in measures.items()
            if not np.isnan(values).all()
        },
    }


def _communication(rank: RankSummary, steps: list[int]) -> list[tuple[float, float]]:
    """For each step, its share in communication, and the microseconds that it waited."""
    own = {step.step: (step.breakdown, step.duration_us, step.wait_us) for step in rank.steps}
    own = own or {0: (rank.breakdown, rank.step_us, rank.wait_us)}
    found = {
        step: (breakdown.communication_us / (length or 1), np.nan if wait is None else wait)
        for step, (breakdown, length, wait) in own.items()
    }
    return [found.get(step, (np.nan, np.nan)) for step in steps]


def _arrangements(ranks: list[RankSummary]) -> dict[str, dict[str, list[int]]]:
    hosts, by_members = defaultdict(list), defaultdict(list)
    for at, rank in enumerate(ranks):
        hosts[rank.host or "unknown"].append(at)
        for members in {*rank.groups, *(call.members for call in rank.collectives if call.members)}:
            by_members[members].append(at)
    # Groups of one size and stride are one kind, such as the tensor-parallel ones.
    kinds: defaultdict[tuple[int, int], dict[str, list[int]]] = defaultdict(dict)
    for members, indexes in by_members.items():
        numbers = parse_ranks(members)
        if len(numbers) > 1:
            label = members if len(members) < 20 else f"{numbers[0]},{numbers[1]},…,{numbers[-1]}"
            kinds[len(numbers), numbers[1] - numbers[0]][label] = indexes
    several = [(kind, columns) for kind, columns in sorted(kinds.items()) if len(columns) > 1][:_MOST_GROUPINGS]
    return {
        "Rank": {str(rank.number): [at] for at, rank in enumerate(ranks)},
        **({"Host": dict(hosts)} if len(hosts) > 1 else {}),
        **{f"Group of {size}{f', {stride} apart' * (stride > 1)}": columns for (size, stride), columns in several},
    }


def _listed(values: Any) -> list[int | None]:
    return [None if np.isnan(value) else round(value) for value in values.tolist()]
