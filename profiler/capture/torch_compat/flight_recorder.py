"""Read torch's flight recorder, which notes every collective, also those begun from C++. Its interface is private.

Gloo's is missing before torch 2.8 or so, and NCCL's may be off. A full one takes about 30 ms to read.
"""

import pickle

import torch
import torch.distributed as dist

from profiler.ranks import format_ranks
from profiler.store.flight_entries import call_of
from profiler.store.monitor_record import Call


def recent_calls(since: float, most: int) -> tuple[list[Call], float]:
    """The latest calls, and the Unix time from which none is missing."""
    if not (dist.is_available() and dist.is_initialized()):
        return [], since
    members = {
        group.group_name: sorted(ranks, key=ranks.get)
        for group, ranks in list(dist.distributed_c10d._world.pg_group_ranks.items())
        if isinstance(group, dist.ProcessGroup)  # A number stands for the groups that this rank is not in.
    }
    texts: dict[str, str] = {}
    calls, whole_from = [], since
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        if dump := getattr(torch._C._distributed_c10d, name, None):
            # This process has just made the pickle. It is half the cost of the JSON.
            entries = pickle.loads(dump(includeStackTraces=False)).get("entries", [])[-most:]
            if entries and entries[0]["record_id"]:
                whole_from = max(whole_from, entries[0]["time_created_ns"] / 1e9)
            for entry in entries:
                group = entry["process_group"][0]
                if entry["time_created_ns"] >= since * 1e9 and group in members:
                    text = texts.get(group) or texts.setdefault(group, format_ranks(members[group]))
                    calls.append(call_of(entry, members[group], text))
    return sorted(filter(None, calls), key=lambda call: call.at), whole_from
