"""Split a step on a device into this rank's own work, and stretches in which it may have waited for other ranks.

The host runs ahead of the device, so neither its stack nor the time of a call says who waits. The device's own times at
the edges of the phases do: a stretch between two edges in which no collective is called is the rank's own.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterator
from itertools import pairwise
from statistics import median

from profiler.store.journal import BACKWARD, FORWARD, LOADER, OPTIMIZER, PHASE_BEGINS, PHASE_ENDS
from profiler.watcher.step_log import Edge, StepLog

# With this share of a stretch still queued at its end, the device and not the host has set its length.
_QUEUED_SHARE, _MOSTLY = 0.1, 0.8
_USUAL_STEPS = 16
# A time of zero means that the stretch was not seen.
_SEEN_NS = 1000
_Kind = tuple[int, int, int, int]


class DeviceWork:
    def __init__(self, log: StepLog) -> None:
        self._log = log
        self._has_calls: dict[_Kind, bool] = {}
        """For each kind of stretch that has been seen whole. A recorder may hold only a part of a step.

        Any other is taken to have some, but for the optimizer's step.
        """
        self._calls: list[int] = []
        self._known = range(0)

    def learn(self, calls: list[int], known: range) -> None:
        """`calls` are the host's times of all collectives that were called within `known`."""
        self._sort_stretches()  # The device has only now reached the edges around the last calls of the time before.
        self._calls, self._known = calls, known
        self._sort_stretches()
        self._has_calls.setdefault((PHASE_BEGINS, OPTIMIZER, PHASE_ENDS, OPTIMIZER), False)

    def _sort_stretches(self) -> None:
        for first, last in pairwise(self._log.edges):
            has_calls = self._first_call(first, last) is not None
            if has_calls or (first.on_host in self._known and last.on_host in self._known):
                self._has_calls[_kind(first, last)] = has_calls or self._has_calls.get(_kind(first, last), False)

    def timers(self, steps: Container[int]) -> dict[int, Counter[str]]:
        """By step, in nanoseconds. The names are those of `Arrivals.timers`."""
        found: dict[int, Counter[str]] = {}
        for first, last in self._stretches(steps):
            own, length, part = (
                found.setdefault(first.step, Counter()),
                last.on_device - first.on_device,
                _part(first, last),
            )
            kind = _kind(first, last)
            own["kernels"] += length * (part != "between")
            if (first.kind, first.name) == (PHASE_BEGINS, LOADER) or not self._has_calls.get(kind, True):
                name = f"{part}/{'.'.join(map(str, kind))}"
                own[f"own/{name}"] += max(length, _SEEN_NS)
                if part == "between":
                    own["host_late"] += max(last.on_host - first.on_device, 0)
                elif last.on_device - last.on_host > _QUEUED_SHARE * length:
                    own[f"busy/{name}"] += length
            elif part == "between" and first.on_host in self._known and (call := self._first_call(first, last)):
                own["before_call"] += max(call - first.on_device, _SEEN_NS)
        for own in found.values():
            for name in [one for one in own if one.startswith("busy/")]:
                whole = own[name.replace("busy/", "own/")]
                own[name] = whole * (own[name] >= _MOSTLY * whole)
        return found

    def own_extra_ns(self, steps: Container[int], before: int) -> float:
        """How much more own work those steps have than the usual ones before step `before`."""
        earlier = [one.step for one in self._log.kept if one.step < before and one.is_counted and not one.is_slow]
        usual, chosen = (
            [sum(own[name] for name in own if name.startswith("own/")) for own in self.timers(wanted).values()]
            for wanted in (set(earlier[-_USUAL_STEPS:]), steps)
        )
        return median(chosen or [0]) - median(usual or [0])

    def _stretches(self, steps: Container[int]) -> Iterator[tuple[Edge, Edge]]:
        return (pair for pair in pairwise(self._log.edges) if pair[0].step in steps)

    def _first_call(self, first: Edge, last: Edge) -> int | None:
        at = bisect_left(self._calls, first.on_host)
        return self._calls[at] if at < len(self._calls) and self._calls[at] < last.on_host else None


def _kind(first: Edge, last: Edge) -> _Kind:
    return first.kind, first.name, last.kind, last.name


def _part(first: Edge, last: Edge) -> str:
    """Without attach(), the forward pass is whatever comes before the backward pass."""
    if (last.kind, last.name) == (PHASE_BEGINS, BACKWARD) or (
        first.kind == PHASE_BEGINS and first.name in (FORWARD, BACKWARD)
    ):
        return "passes"
    return "optimizer" if last.name == OPTIMIZER and last.kind != PHASE_BEGINS else "between"
