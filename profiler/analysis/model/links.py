"""What ties the ranks' skeletons together."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from profiler.analysis.model.matching import Matching, depends_on_last

Floats = NDArray[np.float64]
Indexes = NDArray[np.int64]
Flags = NDArray[np.bool_]


@dataclass(slots=True)
class Link:
    """One collective on all of its ranks, or a send with its receive. Arrays have one entry for each rank."""

    kind: str
    """The collective, or `send`, in which the sender comes first."""
    ranks: Indexes
    calls: Indexes
    """What the rank's skeleton calls it."""
    last: int
    """Which of them came last."""
    transfer_us: float
    latency_us: Floats
    """How long after the transfer the rank's call ended. NaN where it does not depend on the last to come."""
    bytes: int | None = None


def links_of(matching: Matching) -> list[Link]:
    links = []
    for match in matching.matches:
        # A send's event lasts until it is waited for, so its transfer shows only as the receiver's latency.
        transfer = 0.0 if match.kind == "send" else match.transfer
        ends = [one.call.start_us + one.call.duration_us + matching.shifts[one.rank] for one in match.members]
        latency = [
            max(end - match.last_arrival - transfer, 0) if depends_on_last(match, end) else np.nan for end in ends
        ]
        links.append(
            Link(
                kind=match.kind,
                ranks=np.array([one.rank for one in match.members]),
                calls=np.array([one.number for one in match.members]),
                last=match.last,
                transfer_us=transfer,
                latency_us=np.array(latency),
                bytes=match.members[0].call.bytes,
            )
        )
    return links


def join(count: int, groups: list[list[int]]) -> Indexes:
    """For each of `count` ranks a number, which is the same for all that a chain of these groups joins."""
    roots = list(range(count))

    def root(rank: int) -> int:
        while roots[rank] != rank:
            roots[rank] = roots[roots[rank]]
            rank = roots[rank]
        return rank

    for first, *others in set(map(tuple, groups)):
        for rank in others:
            roots[root(rank)] = root(first)
    return np.array([root(rank) for rank in range(count)])
