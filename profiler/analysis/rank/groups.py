"""Which process group a collective belongs to, and which rank is at the other end of a send or a receive."""

import bisect
import contextlib
import json
from collections import Counter, defaultdict
from typing import Any

import msgspec

from profiler.ranks import MAX_RANK, format_ranks
from profiler.store.manifest import Call
from profiler.trace.table import EventTable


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
                msgspec.convert(table.meta("stepProfiler", "calls", list) or [], list[Call]), key=lambda call: call[0]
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
