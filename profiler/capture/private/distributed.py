"""
Agree on a value through the default process group's key-value store, without a collective.

No release has a public way to reach that store.

Read torch's flight recorders, which note every collective, also those begun from C++. Their interface is private.

Gloo's is missing before torch 2.8 or so, and NCCL's is off by default before 2.11. Reading one holds the GIL for about
25 ms for each 1,000 entries, and queries CUDA events, which ruins a graph's capture on any thread.

What this rank's process groups are like. No release has a public way to list them.
"""

import contextlib
import pickle
from typing import Any

import torch
import torch.distributed as dist

from profiler.common.ranks import format_ranks
from profiler.records.monitor_record import Call, calls_of

HOST_BACKENDS = {"gloo", "mpi"}


def gloo_groups() -> list[Any]:
    """Those whose collectives run on the host's threads, which also holds for MPI."""
    return [group for group in _groups() if backend_names(group) & HOST_BACKENDS]


def groups_with_members() -> dict[Any, list[int]]:
    """Each with its global ranks, in the group's own order."""
    every = list(dist.distributed_c10d._world.pg_group_ranks.items()) if _groups() else []
    # A number stands for the groups that this rank is not in.
    return {group: sorted(ranks, key=ranks.get) for group, ranks in every if isinstance(group, dist.ProcessGroup)}


def backend_names(group: Any) -> set[str]:
    """As the backends call themselves. A group's own name can be "undefined", "cuda:nccl" or "nccl-legacy"."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return {group._get_backend(device).name() for device in group._device_types}
    return set()


def shortest_group_timeout() -> float | None:
    """How many seconds this rank's peers will wait for it, or None without a process group."""
    timeouts = []
    for group in _groups():
        with contextlib.suppress(AttributeError, RuntimeError):  # Some backends have no options.
            timeouts += [group._get_backend(device).options._timeout.total_seconds() for device in group._device_types]
    return min((timeout for timeout in timeouts if timeout > 0), default=None)


def _groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map) if dist.is_available() and dist.is_initialized() else []


_MAX_CALLS = 2000


def recorded_calls() -> list[tuple[list[Call], bool]]:
    """For each recorder, its latest calls in the order in which they were made, and whether earlier ones are lost."""
    groups = groups_with_members()
    members = {group.group_name: ranks for group, ranks in groups.items()}
    texts, recorders = {name: format_ranks(ranks) for name, ranks in members.items()}, []
    for entries in _read({name for group in groups for name in backend_names(group)}) if groups else ():
        entries = entries[-_MAX_CALLS:]
        known = [entry for entry in entries if entry["process_group"][0] in members]
        # Newer releases record gloo's sends and receives too, which we note ourselves.
        known = [entry for entry in known if not (entry["is_p2p"] and entry["profiling_name"].startswith("gloo:"))]
        recorders.append(
            (list(filter(None, calls_of(known, members, texts))), bool(entries and entries[0]["record_id"]))
        )
    return recorders


def gloo_entries() -> list[dict[str, Any]]:
    return _entries("_dump_fr_trace")


def sees_all_host_collectives() -> bool:
    """Gloo's recorder lists the process groups only while it is on. MPI has no recorder."""
    has_mpi = any("mpi" in backend_names(group) for group in groups_with_members())
    return not has_mpi and bool(_dump("_dump_fr_trace").get("pg_config"))


def _read(backends: set[str]) -> list[list[dict[str, Any]]]:
    """From 2.15 each backend has a recorder under its own name, and "nccl" stands for "nccl2"."""
    names = backends - {"gloo"} | ({"nccl2"} if "nccl" in backends else set())
    recorders = [gloo_entries(), _entries("_dump_nccl_trace")]
    with contextlib.suppress(TypeError):  # Earlier releases take no backend.
        recorders += [_entries("_dump_fr_trace", backend=name) for name in sorted(names - {"nccl"})]
    return recorders


def _entries(function: str, **options: str) -> list[dict[str, Any]]:
    return _dump(function, **options).get("entries", [])


def _dump(function: str, **options: str) -> dict[str, Any]:
    dump = getattr(torch._C._distributed_c10d, function, None)
    # This process has just made the pickle. It is half the cost of the JSON.
    return pickle.loads(dump(includeStackTraces=False, **options)) if dump else {}


def first_proposal(key: str, rank: int, proposal: str) -> str:
    """What the first rank proposed in the latest round, unless this rank was in that round: then a new one begins."""
    store, prefix, number = dist.distributed_c10d._get_default_store(), f"step_profiler/{key}", 0
    while store.check([f"{prefix}/{number + 1}"]) or store.add(f"{prefix}/{number}/{rank}", 1) > 1:
        number += 1
    return store.compare_set(f"{prefix}/{number}", "", proposal).decode()
