"""List one rank's collectives with their sizes and process groups, and cut its steps at them.

The steps that are cut in this way are the rank's `Skeleton`, which is all that the analysis across ranks needs.
"""

import bisect
import contextlib
import json
from collections import Counter, defaultdict
from math import prod
from typing import NamedTuple

import numpy as np

from profiler.analysis.rank.device import exposed_communication
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.nesting import NO_NODE
from profiler.analysis.rank.operator_costs import element_bytes
from profiler.analysis.rank.rank_trace import RankTrace
from profiler.analysis.rank.steps import StepWindows
from profiler.analysis.rank_summary import Collective, Skeleton
from profiler.common.ranks import MAX_RANK, format_ranks
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.table import EventTable, Ints, Transfer

_NO_TRANSFER = Transfer("", "", 0, "", b"")
# A kernel's description is looked for in its launch and the ranges around that, up to this many host nodes in all.
_MAX_DESCRIBING_NODES = 4
# A collective of this size or more is damage.
_MAX_BYTES = 1 << 60

# The kinds of point in a skeleton, as indexes of their letters in `Skeleton.kinds`.
_POINT_LETTERS = "bane"
_BEGIN = 0
_ARRIVE = 1
_NEED = 2
_END = 3

# The order of points at one instant. A collective that is over is needed before the next is arrived at.
_TURN_OF_BEGIN = 0
_TURN_OF_NEED = 1
_TURN_OF_ARRIVAL = 2
_TURN_OF_NEED_ON_ARRIVAL = 3
_TURN_OF_END = 4


class ProcessGroups:
    """Tells which process group a collective belongs to, and which rank is at the other end of a send or a receive."""

    def __init__(self, trace: RankTrace) -> None:
        table = trace.table
        self._rank = table.meta("distributedInfo", "rank", int)
        self._world_size = table.meta("distributedInfo", "world_size", int)
        self._ranks_by_name: dict[str, list[int]] = {}
        for group in table.meta("distributedInfo", "pg_config", list) or ():
            if isinstance(group, dict):
                self._add_group(str(group.get("pg_name")), group.get("ranks"))
        rank_sets = {tuple(ranks) for ranks in self._ranks_by_name.values() if self._rank in ranks and len(ranks) > 1}
        self.labels = sorted(map(format_ranks, rank_sets))
        """The different sets of ranks that this rank's groups have, such as `0-3`."""
        self._only_rank_set = list(rank_sets.pop()) if len(rank_sets) == 1 else None
        self._label_by_name: dict[str, str | None] = {}
        self._noted = _match_noted_calls(trace)

    def identify(self, row: int, transfer: Transfer, peer_in_group: int | None) -> tuple[str, str | None, int | None]:
        """Return the name of a collective's group, the label of its ranks, and the peer's global rank.

        `transfer` and `peer_in_group` are what the trace's events say themselves. A capture's notes take precedence.
        """
        name, peer = self._noted.get(row, (transfer.group, None))
        if transfer.members and name not in self._ranks_by_name:
            with contextlib.suppress(ValueError, RecursionError):  # Long lists are cut short with dots.
                self._add_group(name, json.loads(transfer.members))
        ranks = self._ranks_by_name.get(name)
        if not ranks and not name:
            ranks = self._only_rank_set
        if name not in self._label_by_name:
            self._label_by_name[name] = format_ranks(ranks) if ranks else None
        if peer is None:
            peer = self._global_rank(peer_in_group, ranks)
        if peer is None:
            peer = self._other_of_two(ranks)
        return name, self._label_by_name[name], peer

    def _add_group(self, name: str, ranks: object) -> None:
        if isinstance(ranks, list) and ranks and all(type(rank) is int and 0 <= rank <= MAX_RANK for rank in ranks):
            self._ranks_by_name[name] = ranks

    def _global_rank(self, rank_in_group: int | None, ranks: list[int] | None) -> int | None:
        if rank_in_group is None:
            return None
        if ranks:
            return ranks[rank_in_group] if rank_in_group < len(ranks) else None
        # Without the group's ranks, the number is only taken as global if all groups have the same ranks.
        return None if len(self.labels) > 1 else rank_in_group

    def _other_of_two(self, ranks: list[int] | None) -> int | None:
        if not ranks and self._world_size == 2:
            ranks = [0, 1]
        if ranks and len(ranks) == 2 and self._rank in ranks:
            return sum(ranks) - self._rank
        return None


def list_collectives(
    trace: RankTrace, windows: StepWindows, communication: Intervals, groups: ProcessGroups
) -> list[Collective]:
    """Return the rank's collectives, by start. `communication` is the time that has them as its cause."""
    table = trace.table
    rows = trace.collective_rows
    if not len(rows):
        return []
    starts = trace.collective_starts
    ends = table.end(rows)
    is_kernel = trace.is_device_communication
    _, on_path = _waits_for_each(communication, starts, ends)
    exposed = on_path
    if is_kernel.any():
        _, exposed = _waits_for_each(exposed_communication(trace), starts, ends)
    launch_of_row = dict(zip(trace.device_rows[is_kernel].tolist(), trace.launch[is_kernel].tolist(), strict=True))
    launches = np.array([launch_of_row.get(row, NO_NODE) for row in rows.tolist()])
    # A kernel belongs to the step that launched it, and may run during the next.
    launch_times = table.start[rows]
    launch_times[launches >= 0] = trace.host_start(launches[launches >= 0])

    collectives = []
    columns = (rows, launches, trace.collective_callers, starts, ends, exposed, on_path)
    for step, row, launch, caller, start, end, exposed_ns, on_path_ns in zip(
        windows.number_at(launch_times), *(column.tolist() for column in columns), strict=True
    ):
        name, transfer, size, is_input_size = _describe(trace, row, launch)
        group, members, peer = groups.identify(row, transfer, table.transfers.get(caller, transfer).peer)
        duration_ns = end - start
        collectives.append(
            Collective(
                name=name,
                group=group,
                step=step,
                start_us=start / 1e3,
                duration_us=duration_ns / 1e3,
                exposed_us=exposed_ns / 1e3,
                on_path_us=None if on_path_ns == exposed_ns else on_path_ns / 1e3,
                bytes=size,
                bytes_per_second=size / duration_ns * 1e9 if size and duration_ns else None,
                members=members,
                peer=peer if classify.collective_kind(name) in ("send", "recv") else None,
                is_input_size=is_input_size,
            )
        )
    return collectives


def build_skeleton(
    numbers: list[int], steps: Intervals, times: dict[str, Intervals], start: Ints, end: Ints
) -> Skeleton:
    """Cut a rank's steps at its communication, and keep each piece's time by cause.

    `steps` are the complete steps, one for each number. `times` has the time of each cause. `start` and `end` are those
    of the rank's collectives.
    """
    communication = times.get("communication", Intervals.none())
    waiting, waited_ns = _waits_for_each(communication, start, end)
    collectives, arrival, need = _arrivals_and_needs(steps, communication, start, end, waited_ns)
    time, kind, refers_to = _order_points(numbers, steps, collectives, arrival, need)
    previous_time = np.where(kind == _BEGIN, time, np.append(0, time[:-1]))

    # Waiting belongs to the next point of need in its step, or else it is a fixed cost.
    waiting_ns = waiting.within(previous_time, time)
    is_need = kind == _NEED
    ends_wait = np.flatnonzero(is_need | (kind == _END))
    ended_wait_ns = np.zeros(len(time), np.int64)
    ended_wait_ns[ends_wait] = np.diff(np.cumsum(waiting_ns)[ends_wait], prepend=0)
    work_ns = {cause: cause_time.within(previous_time, time) for cause, cause_time in times.items()}
    fixed_wait_ns = np.where(is_need, 0, ended_wait_ns)
    work_ns["communication"] = communication.within(previous_time, time) - waiting_ns + fixed_wait_ns
    return Skeleton(
        kinds="".join(_POINT_LETTERS[point] for point in kind.tolist()),
        refers_to=refers_to.tolist(),
        at_us=(time / 1e3).tolist(),
        waited_us=(np.where(is_need, ended_wait_ns, 0) / 1e3).tolist(),
        work_us={cause: (pieces / 1e3).tolist() for cause, pieces in work_ns.items() if pieces.any()},
    )


def _match_noted_calls(trace: RankTrace) -> dict[int, tuple[str, int | None]]:
    """Return the group and the peer of the collectives on the host, by row, from the calls that our captures note.

    An event is matched with the latest call of its name before it.
    """
    table = trace.table
    rows = trace.collective_rows[table.kind[trace.collective_rows] != Kind.KERNEL].tolist()
    calls_by_name = defaultdict(list)
    for call in sorted(map(_NotedCall._make, trace.notes.calls), key=lambda call: call.time_ns):
        calls_by_name[call.name].append(call)

    matched: dict[int, tuple[str, int | None]] = {}
    group_votes_by_lane = defaultdict[int, Counter[str]](Counter)
    events_seen = Counter[str]()
    for row in rows:
        name = table.names[table.name[row]]
        calls = calls_by_name[name]
        if calls and calls[0].peer is not None:
            # Sends and receives are all noted, so they pair up in order, however close together they are.
            call = calls[min(events_seen[name], len(calls) - 1)]
            events_seen[name] += 1
            matched[row] = (call.group, call.peer)
            continue
        start_ns = int(table.start[row]) + table.origin_ns + table.base_ns
        earlier_calls = bisect.bisect(calls, start_ns, key=lambda call: call.time_ns)
        if earlier_calls:
            group_votes_by_lane[int(table.lane[row])][calls[earlier_calls - 1].group] += 1
    # Each group runs its collectives on threads of its own. That settles calls that overlap, or were not noted.
    for row in rows:
        votes = group_votes_by_lane.get(int(table.lane[row]))
        if votes and row not in matched:
            matched[row] = (votes.most_common(1)[0][0], None)
    return matched


class _NotedCall(NamedTuple):
    """A `CollectiveCall` with names for its fields."""

    time_ns: int
    name: str
    group: str
    peer: int | None


def _describe(trace: RankTrace, row: int, launch: int) -> tuple[str, Transfer, int | None, bool]:
    """Return a collective's name, what it says of itself, its bytes, and whether those are only its input's.

    Newer kernels describe themselves. For older ones, the ranges around their launch do.
    """
    table = trace.table
    rows = [row]
    node = launch
    while node >= 0 and len(rows) <= _MAX_DESCRIBING_NODES:
        rows.append(int(trace.host.rows[node]))
        node = int(trace.host.parent[node])
    transfers = (table.transfers.get(candidate, _NO_TRANSFER) for candidate in rows)
    transfer = next((transfer for transfer in transfers if transfer.collective), _NO_TRANSFER)
    backend_ranges = [candidate for candidate in rows if classify.is_backend_range(table.names[table.name[candidate]])]

    naming_row = backend_ranges[0] if backend_ranges else row
    name = transfer.collective or classify.collective_in_name(table.names[table.name[naming_row]])
    size = transfer.elements * element_bytes(transfer.dtype)
    if size:
        return name, transfer, size, False
    input_size = _input_bytes(table, naming_row) if backend_ranges else 0
    return name, transfer, input_size or None, bool(input_size)


def _input_bytes(table: EventTable, row: int) -> int:
    """Return the size of a range's input tensors, or 0 if the trace does not tell."""
    try:
        shapes = json.loads(table.texts[table.dims[row]])
        dtypes = json.loads(table.transfers[row].input_types)
        inputs = zip(shapes, dtypes, strict=False)
        size = sum(prod(map(int, shape)) * element_bytes(str(dtype)) for shape, dtype in inputs)
    except (ValueError, TypeError, OverflowError, RecursionError):
        return 0
    return size if 0 < size < _MAX_BYTES else 0


def _waits_for_each(communication: Intervals, start: Ints, end: Ints) -> tuple[Intervals, Ints]:
    """Return when the rank stood still while a collective ran, and how much of that goes to each collective.

    Where several run at once, the first to end gets the time.
    """
    waiting = communication & Intervals.covering(start, end)
    order = np.argsort(end, kind="stable")
    previous_end = np.append(0, end[order])[:-1]
    waited_ns = np.zeros(len(end), np.int64)
    waited_ns[order] = waiting.within(previous_end, end[order])
    return waiting, waited_ns


def _arrivals_and_needs(
    steps: Intervals, communication: Intervals, start: Ints, end: Ints, waited_ns: Ints
) -> tuple[Ints, Ints, Ints]:
    """Return the indexes of the collectives in the steps, when the rank arrives at each, and when it needs each."""
    in_a_step = steps.within(start, np.maximum(end, start + 1)) > 0
    collectives = np.flatnonzero(in_a_step & (end > steps.start[0]))
    # The trace does not show when a hidden collective was first needed. It was by the next wait, or the step's end.
    waits = np.sort(np.concatenate([communication.start, end[waited_ns > 0], steps.end]))
    next_wait = waits[np.minimum(np.searchsorted(waits, end), len(waits) - 1)]
    arrival = np.maximum(start, steps.start[0])
    need = np.minimum(np.where(waited_ns > 0, end, next_wait), steps.end[-1])
    return collectives, arrival[collectives], need[collectives]


def _order_points(
    numbers: list[int], steps: Intervals, collectives: Ints, arrival: Ints, need: Ints
) -> tuple[Ints, Ints, Ints]:
    """Return the time and the kind of each point of a skeleton, and the step or collective that it refers to."""
    step_count = len(numbers)
    # Each of these arrays has the steps' beginnings, then the arrivals, the needs, and the steps' ends.
    step = np.concatenate(
        [
            np.arange(step_count),
            np.minimum(np.searchsorted(steps.end, arrival, "right"), step_count - 1),
            np.searchsorted(steps.end, need, "left"),
            np.arange(step_count),
        ]
    )
    time = np.clip(np.concatenate([steps.start, arrival, need, steps.end]), steps.start[step], steps.end[step])
    kind = np.repeat([_BEGIN, _ARRIVE, _NEED, _END], [step_count, len(collectives), len(collectives), step_count])
    refers_to = np.concatenate([numbers, collectives, collectives, numbers])
    turn = np.concatenate(
        [
            np.full(step_count, _TURN_OF_BEGIN),
            np.full(len(collectives), _TURN_OF_ARRIVAL),
            np.where(need > arrival, _TURN_OF_NEED, _TURN_OF_NEED_ON_ARRIVAL),
            np.full(step_count, _TURN_OF_END),
        ]
    )
    order = np.lexsort((turn, time, step))
    return time[order], kind[order], refers_to[order]
