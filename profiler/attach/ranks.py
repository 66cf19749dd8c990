"""Find the rank that spends its time differently from the others."""

import math
import statistics
from typing import NamedTuple

from profiler.attach.thread_times import Threads, seconds_by_line
from profiler.common.stacks import Location

# Ranks that do the same differ by less than this share of their time, at one line or in their waits for each other.
_MIN_DIFFERENCE = 0.1
# A difference must also be this many times what chance gives, since there are many lines and ranks to choose from.
_MIN_STANDARD_ERRORS = 4
# Waits rest on the looks, which are fewer than the samples. With no line to show for it, they must differ by this much.
_MIN_DIFFERENCE_IN_WAITS_ALONE = 0.25


class Difference(NamedTuple):
    rank: int
    line: Location
    share: float
    others_share: float
    """The median of the other ranks' shares at that line."""
    others_wait: float | None = None
    """The share of their time that the others wait for ranks, if this is the rank that they wait for."""

    @property
    def excess(self) -> float:
        return self.share - self.others_share


def find_difference(ranks: dict[int, Threads]) -> Difference | None:
    """Return the rank that the others wait for, or else one with a line that takes much longer than theirs."""
    if len(ranks) < 2:
        return None
    waits = {rank: threads.share_of("peers") for rank, threads in ranks.items()}
    least_waiting = min(waits, key=waits.__getitem__)
    others_wait = statistics.median(wait for rank, wait in waits.items() if rank != least_waiting)
    if others_wait - waits[least_waiting] >= _MIN_DIFFERENCE:
        own = [difference for difference in _differences(ranks, False) if difference.rank == least_waiting]
        largest = max(own, key=lambda difference: difference.excess)
        if _is_clear(largest, ranks) or others_wait - waits[least_waiting] >= _MIN_DIFFERENCE_IN_WAITS_ALONE:
            return largest._replace(others_wait=others_wait)

    # A wait for a GPU spins, and looks like work. All ranks pass the line that waits, but not the one that is slow.
    clear = [difference for difference in _differences(ranks, True) if _is_clear(difference, ranks)]
    return max(clear, key=lambda difference: difference.excess**2 / difference.share, default=None)


def _differences(ranks: dict[int, Threads], counts_waits_for_ranks: bool) -> list[Difference]:
    shares = {}
    for rank, threads in ranks.items():
        times = [time for time in threads.times if counts_waits_for_ranks or time.state != "peers"]
        shares[rank] = {line: seconds / threads.seconds for line, seconds in seconds_by_line(times).items()}
    differences = []
    for rank, own_shares in shares.items():
        for line, share in own_shares.items():
            others_share = statistics.median(shares[other].get(line, 0.0) for other in shares if other != rank)
            differences.append(Difference(rank, line, share, others_share))
    return differences


def _is_clear(difference: Difference, ranks: dict[int, Threads]) -> bool:
    samples = min(threads.samples for threads in ranks.values())
    mean = (difference.share + difference.others_share) / 2
    standard_error = math.sqrt(2 * max(mean * (1 - mean), 0) / samples)
    return difference.excess >= max(_MIN_DIFFERENCE, _MIN_STANDARD_ERRORS * standard_error)
