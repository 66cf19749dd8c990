"""Read torch's flight recorders, which note every collective, also those begun from C++. Their interface is private.

Gloo's is missing before torch 2.8 or so, and NCCL's may be off. A full one takes about 30 ms to read.
"""

import pickle
from typing import Any

import torch
import torch.distributed as dist

from profiler.ranks import format_ranks
from profiler.store.flight_entries import call_of
from profiler.store.monitor_record import Call

_MOST_CALLS = 2000


def recorded_calls() -> list[tuple[list[Call], bool]]:
    """For each recorder, its latest calls in the order in which they were made, and whether earlier ones are lost."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    members = {
        group.group_name: sorted(ranks, key=ranks.get)
        for group, ranks in list(dist.distributed_c10d._world.pg_group_ranks.items())
        if isinstance(group, dist.ProcessGroup)  # A number stands for the groups that this rank is not in.
    }
    texts: dict[str, str] = {}
    recorders = []
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        if dump := getattr(torch._C._distributed_c10d, name, None):
            # This process has just made the pickle. It is half the cost of the JSON.
            entries, calls = pickle.loads(dump(includeStackTraces=False)).get("entries", [])[-_MOST_CALLS:], []
            for entry in entries:
                if (group := entry["process_group"][0]) in members:
                    text = texts.get(group) or texts.setdefault(group, format_ranks(members[group]))
                    calls.append(call_of(entry, members[group], text))
            recorders.append((list(filter(None, calls)), bool(entries and entries[0]["record_id"])))
    return recorders


def gloo_entries() -> list[dict[str, Any]]:
    dump = getattr(torch._C._distributed_c10d, "_dump_fr_trace", None)
    return pickle.loads(dump(includeStackTraces=False)).get("entries", []) if dump else []
