"""What `torch.distributed` has no public interface for: its process groups, flight recorders and default store.

A flight recorder notes every collective, also those begun from C++. Gloo's is missing before torch 2.8 or so, and
NCCL's is off by default before 2.11. Reading one holds the GIL for about 25 ms for each 1,000 entries. It also queries
CUDA events, which ruins the capture of a CUDA graph on any thread.
"""

import contextlib
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from profiler.common.ranks import format_ranks
from profiler.records.collective_calls import calls_of
from profiler.records.monitor_record import Call

HOST_BACKENDS = {"gloo", "mpi"}
"""The backends whose collectives run on the host's threads."""
# Only this many of a flight recorder's latest entries are passed on.
_MAX_ENTRIES = 2000

_Entry = dict[str, Any]
"""One collective, send or receive, as a flight recorder describes it."""


# Process groups


def has_process_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def host_backend_groups() -> list[dist.ProcessGroup]:
    """Return this rank's groups whose collectives run on the host's threads, which are those on gloo or MPI."""
    return [group for group in _process_groups() if backend_names(group) & HOST_BACKENDS]


def groups_with_members() -> dict[dist.ProcessGroup, list[int]]:
    """Return each of this rank's groups with its global ranks, in the group's own order.

    No release has a public way to list the groups.
    """
    if not _process_groups():
        return {}
    members = {}
    for group, group_rank_of in list(dist.distributed_c10d._world.pg_group_ranks.items()):
        # A number stands in for the groups that this rank is not in.
        if isinstance(group, dist.ProcessGroup):
            members[group] = sorted(group_rank_of, key=group_rank_of.get)
    return members


def backend_names(group: dist.ProcessGroup) -> set[str]:
    """Return the names that the group's backends give themselves.

    The group's public name for its backend will not do, since it can be "undefined", "cuda:nccl" or "nccl-legacy".
    """
    with contextlib.suppress(AttributeError, RuntimeError):
        return {group._get_backend(device).name() for device in group._device_types}
    return set()


def shortest_group_timeout() -> float | None:
    """Return how many seconds this rank's peers will wait for it, or None without a process group.

    The timeout is kept in each backend's options, under a private name.
    """
    timeouts = []
    for group in _process_groups():
        with contextlib.suppress(AttributeError, RuntimeError):  # Some backends have no options.
            backends = [group._get_backend(device) for device in group._device_types]
            timeouts += [backend.options._timeout.total_seconds() for backend in backends]
    return min((timeout for timeout in timeouts if timeout > 0), default=None)


def _process_groups() -> list[dist.ProcessGroup]:
    """Return this rank's process groups. No release has a public way to list them."""
    if has_process_group():
        return list(dist.distributed_c10d._world.pg_map)
    return []


# The rendezvous


class RendezvousFunction(NamedTuple):
    """A function of torch in which a rank waits for the others to come. torch calls it with arguments by position."""

    module: ModuleType
    name: str
    read_position: Callable[[tuple[Any, ...]], tuple[int, int] | None]
    """It takes a call's arguments, and returns the rank and the world size, or None if that is no rendezvous."""


def rendezvous_functions() -> list[RendezvousFunction]:
    """Return those that this release has.

    init_process_group calls them once it has worked out the rank and the world size. It cannot be observed itself,
    since DeviceMesh and others hold it by name.
    """
    functions = []
    for module_name, name, read_position in (
        ("torch.distributed.rendezvous", "_create_c10d_store", _position_for_store),
        ("torch.distributed.distributed_c10d", "_new_process_group_helper", _position_in_default_group),
    ):
        module = sys.modules.get(module_name)
        if module and hasattr(module, name):
            functions.append(RendezvousFunction(module, name, read_position))
    return functions


def _position_for_store(arguments: tuple[Any, ...]) -> tuple[int, int] | None:
    match arguments:
        case (_, _, int(rank), int(world_size), *_):
            return rank, world_size
    return None


def _position_in_default_group(arguments: tuple[Any, ...]) -> tuple[int, int] | None:
    """Only the default group is made without a list of its members."""
    match arguments:
        case (int(world_size), int(rank), [], *_):
            return rank, world_size
    return None


# Flight recorders


def flight_recorder_calls() -> list[tuple[list[Call], bool]]:
    """Return each flight recorder's latest calls, oldest first, and whether it has lost earlier ones."""
    groups = groups_with_members()
    if not groups:
        return []
    members = {group.group_name: ranks for group, ranks in groups.items()}
    members_texts = {name: format_ranks(ranks) for name, ranks in members.items()}
    backends: set[str] = set()
    for group in groups:
        backends |= backend_names(group)

    recorders = []
    for all_entries in _read_flight_recorders(backends):
        entries = all_entries[-_MAX_ENTRIES:]
        has_lost_calls = bool(entries and entries[0]["record_id"])
        in_known_groups = [entry for entry in entries if entry["process_group"][0] in members]
        # Newer releases record gloo's sends and receives too, which we note ourselves.
        wanted = [entry for entry in in_known_groups if not _is_gloo_send_or_receive(entry)]
        calls = [call for call in calls_of(wanted, members, members_texts) if call]
        recorders.append((calls, has_lost_calls))
    return recorders


def gloo_recorder_entries() -> list[_Entry]:
    """Return the entries of gloo's flight recorder."""
    return _dump_entries("_dump_fr_trace")


def sees_all_host_collectives() -> bool:
    """Return whether a flight recorder notes every collective that runs on the host's threads. MPI has no recorder."""
    if any("mpi" in backend_names(group) for group in groups_with_members()):
        return False
    # Gloo's recorder lists the process groups only while it is on.
    return bool(_dump_flight_recorder("_dump_fr_trace").get("pg_config"))


def _is_gloo_send_or_receive(entry: _Entry) -> bool:
    return bool(entry["is_p2p"] and entry["profiling_name"].startswith("gloo:"))


def _read_flight_recorders(backends: set[str]) -> list[list[_Entry]]:
    """Return the entries of gloo's recorder, of NCCL's, and of those of the other `backends`."""
    recorders = [gloo_recorder_entries(), _dump_entries("_dump_nccl_trace")]
    # From torch 2.15 on, each backend has a recorder under its own name, and "nccl" stands for "nccl2".
    other_backends = backends - {"gloo", "nccl"}
    if "nccl" in backends:
        other_backends.add("nccl2")
    with contextlib.suppress(TypeError):  # Earlier releases take no backend.
        recorders += [_dump_entries("_dump_fr_trace", backend=name) for name in sorted(other_backends)]
    return recorders


def _dump_entries(function_name: str, **options: str) -> list[_Entry]:
    return _dump_flight_recorder(function_name, **options).get("entries", [])


def _dump_flight_recorder(function_name: str, **options: str) -> dict[str, Any]:
    """Return what one of torch's dump functions gives, or nothing if this release lacks it. They are all private."""
    dump = getattr(torch._C._distributed_c10d, function_name, None)
    if not dump:
        return {}
    # The pickle is safe to load, since this process has just made it. It costs half as much as the JSON.
    return pickle.loads(dump(includeStackTraces=False, **options))


# The default store


def agree_through_store(key: str, rank: int, proposal: str) -> str:
    """Agree on a value with the other ranks, without a collective, and return it.

    The value is what the first rank proposed in the latest round. If this rank has already been in that round, a new
    round begins. The rounds are kept in the default process group's key-value store, which no release has a public way
    to reach.
    """
    store = dist.distributed_c10d._get_default_store()
    prefix = f"step_profiler/{key}"
    round_number = 0
    while True:
        has_later_round = store.check([f"{prefix}/{round_number + 1}"])
        if not has_later_round:
            times_joined = store.add(f"{prefix}/{round_number}/{rank}", 1)
            if times_joined <= 1:
                return store.compare_set(f"{prefix}/{round_number}", "", proposal).decode()
        round_number += 1
