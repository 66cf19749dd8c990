"""This process's global rank, and the run name that it shares with the others. No collective is called."""

import contextlib
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from profiler.capture.private.distributed import first_proposal
from profiler.capture.private.threads import within
from profiler.common.logs import log
from profiler.common.ranks import format_ranks
from profiler.config.schema import ProfilerConfig
from profiler.storage.layout import join_run, new_run_name

_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "PMIX_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
)
# Equal on all ranks of one launch, and likely to differ between launches.
_LAUNCH_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_RESTART_COUNT",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
)
_STORE_SECONDS = 10


@dataclass(frozen=True)
class Position:
    rank: int
    world_size: int
    size_is_known: bool = True


def find_position() -> Position:
    if in_group := _rank_and_size():
        return Position(*in_group)
    found = []
    for rank_name, size_name in _RANK_VARIABLES:
        rank, size = os.environ.get(rank_name, "").strip(), os.environ.get(size_name, "").strip()
        if rank_name == "SLURM_PROCID":
            size = _slurm_tasks(rank, size)
        if rank.isdecimal():
            is_known = size.isdecimal() and int(size) > int(rank)
            found.append(Position(int(rank), int(size) if is_known else int(rank) + 1, is_known))
    # mpirun inside a one-task Slurm allocation leaves SLURM_PROCID at 0 on every rank.
    return next((position for position in found if position.world_size > 1), found[0] if found else Position(0, 1))


def _slurm_tasks(rank: str, allocated: str) -> str:
    """A batch script is one process with rank 0, however many tasks it was allocated. Only srun starts a step."""
    is_in_step = "SLURM_STEP_ID" in os.environ or "SLURM_STEPID" in os.environ
    is_batch_script = rank == "0" and "SLURM_JOB_ID" in os.environ and not is_in_step
    return os.environ.get("SLURM_STEP_NUM_TASKS", "1" if is_batch_script else allocated).strip()


def warn_of_absent_ranks(config: ProfilerConfig, position: Position) -> None:
    absent = [rank for rank in config.ranks if rank >= position.world_size]
    if absent and config.enable and position.rank == 0 and position.size_is_known:
        outcome = "No rank is profiled" if len(absent) == len(config.ranks) else "The others are profiled"
        log.warning(
            "ranks lists %s, outside the world size of %d. %s. Use global ranks from 0 to %d.",
            *(format_ranks(absent), position.world_size, outcome, position.world_size - 1),
        )


def _rank_and_size() -> tuple[int, int] | None:
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def agree_on_run(position: Position, root: Path, purpose: str) -> str:
    """`purpose` tells apart the profilers of one job that run on different ranks."""
    if position.world_size == 1 and position.size_is_known:
        return new_run_name()
    # On one node, the folder that torchrun makes for this attempt identifies it exactly. On several, nothing does:
    # each node counts only its own restarts.
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(position.world_size)
    attempt = str(Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent) if is_one_node else ""
    if name := _ask_store(_digest(purpose, attempt), position.rank):
        return name
    launch = [attempt, *(os.environ.get(name, "") for name in _LAUNCH_VARIABLES)]
    size = str(position.world_size) if position.size_is_known else ""
    return join_run(root, _digest(purpose, size, *launch), position.rank)


def _ask_store(key: str, rank: int) -> str | None:
    """The process group's key-value store answers without waiting for other ranks. If it is gone, move on."""
    if _rank_and_size() is None:
        return None
    with contextlib.suppress(Exception):
        return within(_STORE_SECONDS, lambda: first_proposal(key, rank, new_run_name()))
    return None


def _digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
