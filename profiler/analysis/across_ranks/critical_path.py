"""The chain that sets the step's length. A wait is never a cause: the path goes on at the rank that came last."""

from collections import defaultdict

import numpy as np

from profiler.analysis.across_ranks.graph import BEFORE, COLUMN, COLUMNS, NEED, Graph
from profiler.analysis.summary import PathPart

_CAUSE = {"host_compute": "compute", "unfused": "compute", "slow_matmul": "compute", BEFORE: "unknown"}
# A rank with less than this of a cause's time on the path is not listed for it.
_LEAST_SHARE_OF_RANK = 0.02


def time_on_path(graph: Graph) -> np.ndarray:
    """By rank and column, for one step. It adds up to the graph's step."""
    times, communication = np.zeros((len(graph.ranks), len(COLUMNS))), COLUMN["communication"]
    # Of ranks with equally long steps, the one that ends last.
    is_longest = graph.step_of_rank >= graph.step_us * (1 - 1e-9)
    rank = int(np.where(is_longest, graph.at[graph.first[1:] - 1], -np.inf).argmax())
    steps = int(graph.steps[rank])
    point, left, lengths = int(graph.first[rank + 1]) - 1, graph.step_us * steps, graph.work.sum(1)
    for _ in range(3 * len(lengths)):
        if left <= 1e-6:
            break
        rank, waited, match = graph.rank[point], graph.waited[point], graph.match[point]
        if graph.kind[point] == NEED and waited > 0:
            last = graph.last_point[match] if match >= 0 else point
            since_last = graph.at[point] - graph.at[last]
            follows = graph.rank[last] != rank and since_last < waited
            spent = min(max(since_last, 0) if follows else waited, left)
            times[rank, communication] += spent
            left -= spent
            if follows:
                point = last
                continue
        if lengths[point] > 0:
            spent = min(lengths[point], left)
            times[rank] += graph.work[point] * (spent / lengths[point])
            left -= spent
        # Before a rank's first step came one that ended much as its last did.
        point = point - 1 if point > graph.first[rank] else int(graph.first[rank + 1]) - 1
    times[rank, COLUMN["unknown"]] += max(left, 0)
    return times / steps


def path_parts(graph: Graph, times: np.ndarray) -> list[PathPart]:
    by_cause: defaultdict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(graph.ranks)))
    for column, name in enumerate(COLUMNS):
        by_cause[_CAUSE.get(name, name)] += times[:, column]
    parts = [
        PathPart(
            cause,
            round(float(own.sum()), 3),
            [graph.ranks[at].number for at in np.flatnonzero(own >= _LEAST_SHARE_OF_RANK * own.max())],
        )
        for cause, own in by_cause.items()
        if own.sum() >= 0.001
    ]
    return sorted(parts, key=lambda part: -part.time_us)
