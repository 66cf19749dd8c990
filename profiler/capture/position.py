"""Where this process stands in its job: its global rank, its launch, and the run name that it shares with the others.

All of it comes from the process group or from the launcher's environment variables. No collective is called.
"""

import contextlib
import hashlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist

from profiler.capture.membership import is_no_rank
from profiler.capture.private.distributed import agree_through_store, has_process_group
from profiler.capture.private.threads import call_with_timeout
from profiler.common.logs import log
from profiler.common.ranks import format_ranks
from profiler.common.units import printable
from profiler.config.schema import ProfilerConfig
from profiler.records.attempt import Launch
from profiler.storage.layout import join_run, new_run_name

# The variables in which each launcher gives the rank and the world size, in order of preference.
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("PMIX_RANK", "PMIX_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
)
# These are equal on all ranks of one launch, and likely to differ between launches.
_LAUNCH_VARIABLES = (
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_RESTART_COUNT",
    "SLURM_STEP_ID",
    "PMIX_NAMESPACE",
)
_RESTART_COUNT_VARIABLES = ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT")
# A variable can hold anything. A longer job id is cut, and a longer count of restarts is ignored.
_MAX_JOB_ID_LENGTH = 200
_MAX_RESTART_COUNT_DIGITS = 6
# How long start() waits for the process group's store.
_STORE_TIMEOUT_SECONDS = 10
# The number of hexadecimal digits in the key under which ranks find their run name.
_DIGEST_LENGTH = 16


@dataclass(frozen=True)
class Position:
    """A process's global rank, and the number of ranks in its job."""

    rank: int
    world_size: int
    size_is_known: bool = True
    """If it is not, `world_size` is the least that it can be."""
    run: str | None = None
    """The name of the run, for a process that goes on with one."""


def find_position() -> Position:
    """Return this process's position in the default process group, or else the one that its launcher has given it."""
    if is_no_rank(has_process_group()):
        return Position(rank=0, world_size=1)
    if has_process_group():
        return Position(dist.get_rank(), dist.get_world_size())

    candidates = []
    for rank_variable, size_variable in _RANK_VARIABLES:
        position = _position_in_variables(rank_variable, size_variable)
        if position:
            candidates.append(position)
    # mpirun inside a one-task Slurm allocation leaves SLURM_PROCID at 0 on every rank, so several ranks win over one.
    for position in candidates:
        if position.world_size > 1:
            return position
    return candidates[0] if candidates else Position(rank=0, world_size=1)


def warn_of_absent_ranks(config: ProfilerConfig, position: Position) -> None:
    """Warn, on rank 0, if the config lists ranks that the job does not have."""
    absent_ranks = [rank for rank in config.ranks if rank >= position.world_size]
    if absent_ranks and config.enable and position.rank == 0 and position.size_is_known:
        outcome = "No rank is profiled" if len(absent_ranks) == len(config.ranks) else "The others are profiled"
        log.warning(
            "ranks lists %s, outside the world size of %d. %s. Use global ranks from 0 to %d.",
            format_ranks(absent_ranks),
            position.world_size,
            outcome,
            position.world_size - 1,
        )


def agree_on_run(position: Position, root: Path, purpose: str) -> str:
    """Return a run name that is the same on all ranks of this launch.

    They agree through the process group's store, or else through files under `root`. `purpose` tells apart the
    profilers of one job that run on different ranks.
    """
    if position.run:
        return position.run
    if position.world_size == 1 and position.size_is_known:
        return new_run_name()

    # On one node, the folder that torchrun makes for this attempt identifies it exactly. On several, nothing does:
    # each node counts only its own restarts.
    is_one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(position.world_size)
    attempt = str(_torchrun_attempt_folder()) if is_one_node else ""
    if name := _run_name_from_store(_digest(purpose, attempt), position.rank):
        return name

    world_size = str(position.world_size) if position.size_is_known else ""
    launch_values = [os.environ.get(variable, "") for variable in _LAUNCH_VARIABLES]
    return join_run(root, _digest(purpose, world_size, attempt, *launch_values), position.rank)


def describe_launch() -> Launch:
    """Return the script, the job that it belongs to in Slurm or torchrun, and how often that has been restarted."""
    script = sys.argv[0] if sys.argv else ""

    torchrun_id = os.environ.get("TORCHELASTIC_RUN_ID")
    if torchrun_id == "none":  # Without --rdzv-id, the name of torchrun's own folder is all that its attempts share.
        torchrun_id = _torchrun_attempt_folder().parent.name
    job_id = os.environ.get("SLURM_JOB_ID") or torchrun_id or ""

    restarts = 0
    for variable in _RESTART_COUNT_VARIABLES:
        count = os.environ.get(variable, "")
        if count.isdecimal() and len(count) <= _MAX_RESTART_COUNT_DIGITS:
            restarts += int(count)

    return Launch(
        script=printable(os.path.basename(script)),
        job_id=printable(job_id)[:_MAX_JOB_ID_LENGTH] or None,
        restarts=restarts,
    )


def _position_in_variables(rank_variable: str, size_variable: str) -> Position | None:
    """Return the position that one launcher's variables give, or None if they hold no rank."""
    rank = os.environ.get(rank_variable, "").strip()
    size = os.environ.get(size_variable, "").strip()
    if not rank.isdecimal():
        return None
    if rank_variable == "SLURM_PROCID":
        size = _running_slurm_tasks(rank, size)
    if size.isdecimal() and int(size) > int(rank):
        return Position(int(rank), int(size))
    return Position(int(rank), int(rank) + 1, size_is_known=False)


def _running_slurm_tasks(rank: str, allocated_tasks: str) -> str:
    """Return how many tasks Slurm has started, which can be fewer than it has allocated.

    A batch script is one process with rank 0, however many tasks it was allocated. Only srun starts a step.
    """
    is_in_step = "SLURM_STEP_ID" in os.environ or "SLURM_STEPID" in os.environ
    is_batch_script = rank == "0" and "SLURM_JOB_ID" in os.environ and not is_in_step
    default = "1" if is_batch_script else allocated_tasks
    return os.environ.get("SLURM_STEP_NUM_TASKS", default).strip()


def _torchrun_attempt_folder() -> Path:
    """Return torchrun's folder for this attempt. It names <its own folder>/<attempt>/<local rank>/error.json."""
    return Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parent.parent


def _run_name_from_store(key: str, rank: int) -> str | None:
    """Return the first name that a rank has proposed in the process group's store, or None if the store is gone.

    The store answers without waiting for other ranks.
    """
    if not has_process_group():
        return None
    with contextlib.suppress(Exception):
        return call_with_timeout(_STORE_TIMEOUT_SECONDS, lambda: agree_through_store(key, rank, new_run_name()))
    return None


def _digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:_DIGEST_LENGTH]
