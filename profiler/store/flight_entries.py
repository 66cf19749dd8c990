"""The entries of torch's flight recorder, from the running job or from a dump, as our own calls."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from profiler.ranks import format_ranks
from profiler.store.monitor_record import Call

_POINT_TO_POINT = re.compile(r"(send|recv) (\d+)(?:->|<-)(\d+)")
_BATCHES = ("coalesced", "batch_op_issue")
Entry = Mapping[str, Any]


def calls_of(
    entries: Sequence[Entry], members: Mapping[str, Sequence[int]], texts: Mapping[str, str]
) -> list[Call | None]:
    """One for each entry. `members` and `texts` have each group's ranks.

    NCCL never retires the calls inside a batch, such as `batch_isend_irecv` makes. An entry after them stands for all.
    """
    calls: list[Call | None] = []
    batch_is_pending: dict[str, bool] = {}
    for entry in reversed(entries):
        group, is_pending = entry["process_group"][0], not entry.get("retired") and entry.get("state") != "completed"
        if entry["profiling_name"].rpartition(":")[2] in _BATCHES:
            batch_is_pending[group] = is_pending
            calls.append(None)
        else:
            calls.append(_call(entry, members[group], texts[group], is_pending and batch_is_pending.get(group, True)))
    return calls[::-1]


def _call(entry: Entry, members: Sequence[int], members_text: str, is_pending: bool) -> Call | None:
    backend, _, operation = entry["profiling_name"].rpartition(":")
    name, description = entry["process_group"]
    label = name if description in ("", "undefined") else description
    at, has_started = entry["time_created_ns"] / 1e9, entry.get("state") == "started"
    if not entry.get("is_p2p"):
        number, sizes = entry["collective_seq_id"], str(entry.get("input_sizes", ""))
        return Call(
            at, f"{backend}:{name}", label, members_text, number, operation.strip("_"), sizes, is_pending, has_started
        )
    found = _POINT_TO_POINT.match(operation)
    if not found or max(int(found[2]), int(found[3])) >= len(members):
        return None
    return message_call(at, name, label, found[1], members[int(found[2])], members[int(found[3])], is_pending)


def message_call(at: float, group: str, label: str, operation: str, rank: int, peer: int, is_pending: bool) -> Call:
    """Each direction between two ranks counts as a group of its own."""
    direction = f"{rank}->{peer}" if operation == "send" else f"{peer}->{rank}"
    return Call(at, f"{group}:{direction}", label, format_ranks([rank, peer]), 0, operation, "", is_pending)


def standing(calls: Sequence[Call]) -> list[Call]:
    """Where a rank stands: for each group, its first pending call and its last."""
    first_pending = {call.group: call for call in reversed(calls) if call.is_pending}
    last = {call.group: call for call in calls if call.number}
    kept = {id(call): call for call in (*first_pending.values(), *last.values())}
    return sorted(kept.values(), key=lambda call: call.at)
