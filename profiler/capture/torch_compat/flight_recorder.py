"""Read torch's flight recorders, which note every collective, also those begun from C++. Their interface is private.

Gloo's is missing before torch 2.8 or so, and NCCL's is off by default before 2.11. Reading one holds the GIL for about
25 ms for each 1,000 entries, and queries CUDA events, which ruins a graph's capture on any thread.
"""

import contextlib
import pickle
from typing import Any

import torch

from profiler.capture.torch_compat.process_groups import backend_names, groups_with_members
from profiler.ranks import format_ranks
from profiler.store.flight_entries import calls_of
from profiler.store.monitor_record import Call

_MOST_CALLS = 2000


def recorded_calls() -> list[tuple[list[Call], bool]]:
    """For each recorder, its latest calls in the order in which they were made, and whether earlier ones are lost."""
    groups = groups_with_members()
    members = {group.group_name: ranks for group, ranks in groups.items()}
    texts, recorders = {name: format_ranks(ranks) for name, ranks in members.items()}, []
    for entries in _read({name for group in groups for name in backend_names(group)}) if groups else ():
        entries = entries[-_MOST_CALLS:]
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
