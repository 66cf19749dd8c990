"""
One rank's collectives, with their sizes.

Cut a rank's steps at its communication, and keep each piece's time by cause.

Which process group a collective belongs to, and which rank is at the other end of a send or a receive.
"""

import bisect
import contextlib
import json
from collections import Counter, defaultdict
from math import prod
from typing import Any

import msgspec
import numpy as np

from profiler.analysis.rank.activity import Activity
from profiler.analysis.rank.device import exposed_communication
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.operator_costs import element_bytes
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Collective, Skeleton
from profiler.common.ranks import MAX_RANK, format_ranks
from profiler.records.manifest import CollectiveCall
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints, Transfer


class Groups:
    def __init__(self, table: EventTable, rows: list[int]) -> None:
        """`rows` are the collectives on the host."""
        self._table = table
        self._rank, self._world_size = (table.meta("distributedInfo", key, int) for key in ("rank", "world_size"))
        self._members: dict[str, list[int]] = {}
        for group in table.meta("distributedInfo", "pg_config", list) or ():
            if isinstance(group, dict):
                self._learn(str(group.get("pg_name")), group.get("ranks"))
        sets = {tuple(ranks) for ranks in self._members.values() if self._rank in ranks and len(ranks) > 1}
        self.labels = sorted(map(format_ranks, sets))
        self._only = list(sets.pop()) if len(sets) == 1 else None
        self._labels: dict[str, str | None] = {}
        self._noted = self._match_notes(rows)

    def identify(self, row: int, said: str, members: str, peer: int | None) -> tuple[str, str | None, int | None]:
        """The group's name, its ranks, and the peer's global rank. The arguments are what the events say themselves."""
        name, noted_peer = self._noted.get(row, (said, None))
        if members and name not in self._members:
            with contextlib.suppress(ValueError, RecursionError):  # Long lists are cut short with dots.
                self._learn(name, json.loads(members))
        ranks = self._members.get(name) or (None if name else self._only)
        if name not in self._labels:
            self._labels[name] = format_ranks(ranks) if ranks else None
        if noted_peer is not None:
            peer = noted_peer
        elif ranks and peer is not None:
            peer = ranks[peer] if peer < len(ranks) else None
        elif len(self.labels) > 1:
            peer = None
        pair = ranks or ([0, 1] if self._world_size == 2 else [])
        if peer is None and len(pair) == 2 and self._rank in pair:
            peer = sum(pair) - self._rank
        return name, self._labels[name], peer

    def _learn(self, name: str, ranks: Any) -> None:
        if isinstance(ranks, list) and ranks and all(type(rank) is int and 0 <= rank <= MAX_RANK for rank in ranks):
            self._members[name] = ranks

    def _match_notes(self, rows: list[int]) -> dict[int, tuple[str, int | None]]:
        """Our own captures note each call with its time. An event is the latest call of its name before it."""
        table = self._table
        try:
            calls = sorted(
                msgspec.convert(table.meta("stepProfiler", "calls", list) or [], list[CollectiveCall]),
                key=lambda call: call[0],
            )
        except msgspec.ValidationError:
            return {}
        by_name = defaultdict(list)
        for call in calls:
            by_name[call[1]].append(call)
        noted, votes = {}, defaultdict[int, Counter[str]](Counter)
        taken = Counter[str]()
        for row in rows:
            candidates = by_name[table.names[table.name[row]]]
            began = int(table.start[row]) + table.origin_ns + table.base_ns
            at = bisect.bisect(candidates, began, key=lambda call: call[0])
            if candidates and candidates[0][3] is not None:
                # Sends and receives are all noted, so they pair up in order, however close together they are.
                taken[candidates[0][1]] += 1
                noted[row] = candidates[min(taken[candidates[0][1]], len(candidates)) - 1][2:]
            elif at:
                votes[int(table.lane[row])][candidates[at - 1][2]] += 1
        # Each group runs its collectives on threads of its own. That settles calls that overlap, or were not noted.
        for row in rows:
            if row not in noted and (counted := votes.get(int(table.lane[row]))):
                noted[row] = (counted.most_common(1)[0][0], None)
        return noted


def waits_for_each(communication: Intervals, start: Ints, end: Ints) -> tuple[Intervals, Ints]:
    """When the rank stood still while a collective ran, and how much of that each ended. The first to end gets it."""
    waiting = communication & Intervals.covering(start, end)
    order, waited = np.argsort(end, kind="stable"), np.zeros(len(end), np.int64)
    waited[order] = waiting.within(np.append(0, end[order][:-1])[: len(end)], end[order])
    return waiting, waited


def build_skeleton(
    numbers: list[int], steps: Intervals, times: dict[str, Intervals], start: Ints, end: Ints
) -> Skeleton:
    """`steps` are the complete steps, one for each number. `start` and `end` are those of the rank's collectives."""
    communication = times.get("communication", Intervals.none())
    waiting, waited = waits_for_each(communication, start, end)
    # The trace does not show when a hidden collective was first needed. It was by the next wait, or the step's end.
    later_waits = np.sort(np.append(np.append(communication.start, end[waited > 0]), steps.end))
    next_wait = later_waits[np.minimum(np.searchsorted(later_waits, end), len(later_waits) - 1)]
    own = np.flatnonzero((steps.within(start, np.maximum(end, start + 1)) > 0) & (end > steps.start[0]))
    arrival, need = np.maximum(start, steps.start[0])[own], np.minimum(next_wait, steps.end[-1])[own]
    need = np.where(waited[own] > 0, np.minimum(end[own], steps.end[-1]), need)

    count = len(numbers)
    step = np.concatenate(
        [
            np.arange(count),
            np.minimum(np.searchsorted(steps.end, arrival, "right"), count - 1),
            np.searchsorted(steps.end, need, "left"),
            np.arange(count),
        ]
    )
    at = np.clip(np.concatenate([steps.start, arrival, need, steps.end]), steps.start[step], steps.end[step])
    kind = np.repeat(np.arange(4), [count, len(own), len(own), count])
    # At one instant, a collective that is over is needed before the next is arrived at.
    turn = np.concatenate([np.zeros(count), np.full(len(own), 2), np.where(need > arrival, 1, 3), np.full(count, 4)])
    order = np.lexsort((turn, at, step))
    at, kind, refers_to = at[order], kind[order], np.concatenate([numbers, own, own, numbers])[order]
    before = np.where(kind == 0, at, np.append(0, at[:-1]))

    # Waiting belongs to the next point of need in its step, or else it is a fixed cost.
    stood, is_need = waiting.within(before, at), kind == 2
    closes = np.flatnonzero(kind >= 2)
    stood_until = np.zeros(len(at), np.int64)
    stood_until[closes] = np.diff(np.cumsum(stood)[closes], prepend=0)
    work = {cause: time.within(before, at) for cause, time in times.items()}
    work["communication"] = communication.within(before, at) - stood + stood_until * ~is_need
    return Skeleton(
        kinds="".join(np.array(list("bane"))[kind]),
        refers_to=refers_to.tolist(),
        at_us=(at / 1e3).tolist(),
        waited_us=(stood_until * is_need / 1e3).tolist(),
        work_us={cause: (time / 1e3).tolist() for cause, time in work.items() if time.any()},
    )


_NO_TRANSFER = Transfer("", "", 0, "", b"")


def list_collectives(
    activity: Activity, windows: StepWindows, communication: Intervals
) -> tuple[list[Collective], list[str]]:
    """Also returns the different sets of ranks that the process groups have."""
    table, host, rows = activity.table, activity.host, activity.collective_rows
    groups = Groups(table, rows[table.kind[rows] != Kind.KERNEL].tolist())
    if not len(rows):
        return [], groups.labels
    starts, ends = activity.collective_starts, table.end(rows)
    on_path = exposed = waits_for_each(communication, starts, ends)[1]
    if activity.is_device_communication.any():
        exposed = waits_for_each(exposed_communication(activity), starts, ends)[1]
    is_kernel = activity.is_device_communication
    nodes = dict(zip(activity.device_rows[is_kernel].tolist(), activity.launch[is_kernel].tolist(), strict=True))
    # A kernel belongs to the step that launched it, and may run during the next.
    issued = np.array([table.start[host.rows[nodes[row]] if nodes.get(row, -1) >= 0 else row] for row in rows.tolist()])
    collectives = []
    columns = (rows, activity.collective_callers, starts, exposed, on_path)
    for step, row, caller, start, exposed_ns, on_path_ns in zip(
        windows.number_at(issued), *(one.tolist() for one in columns), strict=True
    ):
        name, said, size, is_input_size = _identify(activity, row, nodes.get(row, -1))
        group, members, peer = groups.identify(row, said.group, said.members, table.transfers.get(caller, said).peer)
        duration = int(table.start[row] + table.duration[row]) - start
        collectives.append(
            Collective(
                name=name,
                group=group,
                step=step,
                start_us=start / 1e3,
                duration_us=duration / 1e3,
                exposed_us=exposed_ns / 1e3,
                on_path_us=None if on_path_ns == exposed_ns else on_path_ns / 1e3,
                bytes=size,
                bytes_per_second=size / duration * 1e9 if size and duration else None,
                members=members,
                peer=peer if classify.collective_kind(name) in ("send", "recv") else None,
                is_input_size=is_input_size,
            )
        )
    return collectives, groups.labels


def _identify(activity: Activity, row: int, launch: int) -> tuple[str, Transfer, int | None, bool]:
    """Newer kernels describe themselves. For older ones, the ranges around their launch do."""
    table, host = activity.table, activity.host
    rows = [row]
    while launch >= 0 and len(rows) < 5:
        rows.append(int(host.rows[launch]))
        launch = int(host.parent[launch])
    said = next((found for at in rows if (found := table.transfers.get(at)) and found.collective), _NO_TRANSFER)
    labelled = next((at for at in rows if classify.is_backend_range(table.names[table.name[at]])), None)
    name = said.collective or classify.collective_in_name(
        table.names[table.name[row if labelled is None else labelled]]
    )
    size = said.elements * element_bytes(said.dtype)
    input_size = _input_bytes(table, labelled) if labelled is not None and not size else 0
    return name, said, size or input_size or None, bool(input_size)


def _input_bytes(table: EventTable, row: int) -> int:
    try:
        inputs = zip(
            json.loads(table.texts[table.dims[row]]), json.loads(table.transfers[row].input_types), strict=False
        )
        size = sum(prod(map(int, dims)) * element_bytes(str(dtype)) for dims, dtype in inputs)
    except (ValueError, TypeError, OverflowError, RecursionError):
        return 0
    return size if 0 < size < 1 << 60 else 0
