"""The collectives that a rank has called, read from the entries of torch's flight recorder in a job or in a dump."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from profiler.common.ranks import format_ranks
from profiler.records.monitor_record import Call

_POINT_TO_POINT = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
_BATCH_OPERATIONS = ("coalesced", "batch_op_issue")
Entry = Mapping[str, Any]
"""One entry of the flight recorder, as torch gives it."""


def calls_of(
    entries: Sequence[Entry], members: Mapping[str, Sequence[int]], members_texts: Mapping[str, str]
) -> list[Call | None]:
    """Return a call for each entry, or None where it is none. Each group's ranks are given as numbers and as text.

    NCCL never retires the calls inside a batch, such as `batch_isend_irecv` makes. An entry after them stands for all.
    """
    calls: list[Call | None] = []
    is_batch_pending: dict[str, bool] = {}
    for entry in reversed(entries):
        group = entry["process_group"][0]
        operation = entry["profiling_name"].rpartition(":")[2]
        is_pending = not entry.get("retired") and entry.get("state") != "completed"
        if operation in _BATCH_OPERATIONS:
            is_batch_pending[group] = is_pending
            calls.append(None)
        else:
            is_pending = is_pending and is_batch_pending.get(group, True)
            calls.append(_call(entry, members[group], members_texts[group], is_pending))
    return calls[::-1]


def _call(entry: Entry, members: Sequence[int], members_text: str, is_pending: bool) -> Call | None:
    backend, _, operation = entry["profiling_name"].rpartition(":")
    group, description = entry["process_group"]
    label = group if description in ("", "undefined") else description
    called_at = entry["time_created_ns"] / 1e9
    if not entry.get("is_p2p"):
        return Call(
            at=called_at,
            group=f"{backend}:{group}",
            label=label,
            members=members_text,
            number=entry["collective_seq_id"],
            operation=operation.strip("_"),
            sizes=str(entry.get("input_sizes", "")),
            is_pending=is_pending,
            has_started=entry.get("state") == "started",
        )
    message = _POINT_TO_POINT.match(operation)
    if not message:
        return None
    own_index = int(message[2])
    peer_index = int(message[3])
    if max(own_index, peer_index) >= len(members):
        return None
    return message_call(called_at, group, label, message[1], members[own_index], members[peer_index], is_pending)


def message_call(at: float, group: str, label: str, operation: str, rank: int, peer: int, is_pending: bool) -> Call:
    """Return a send or a receive as a call. Each direction between two ranks counts as a group of its own."""
    direction = f"{rank}->{peer}" if operation == "send" else f"{peer}->{rank}"
    return Call(
        at=at,
        group=f"{group}:{direction}",
        label=label,
        members=format_ranks([rank, peer]),
        number=0,
        operation=operation,
        sizes="",
        is_pending=is_pending,
    )


def standing(calls: Sequence[Call]) -> list[Call]:
    """Return the calls that show where a rank stands: for each group, its first pending call and its last."""
    first_pending = {call.group: call for call in reversed(calls) if call.is_pending}
    last = {call.group: call for call in calls if call.number}
    unique = {id(call): call for call in (*first_pending.values(), *last.values())}
    return sorted(unique.values(), key=lambda call: call.at)
