"""Give all ranks of a job one run name, through the file system, when they have no process group."""

import itertools
import os
import time
from pathlib import Path

from profiler.store.files import create_once, file_system_time
from profiler.store.layout import RANK_NAME
from profiler.store.places import read_bytes

RUNS_FOLDER = ".runs"
# An older run that this rank never joined is taken for an earlier job's.
JOIN_SECONDS = 600
_MOST_NAME_BYTES = 256


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"


def join_run(root: Path, launch_key: str, rank: int) -> str:
    """Join the latest run of this launch, unless this rank was in it already: then it is a new job."""
    # Each user has a folder of their own, since several may share one save_path.
    runs = root / f"{RUNS_FOLDER}-{os.geteuid()}" / launch_key
    runs.mkdir(parents=True, exist_ok=True)
    latest = max((int(name) for name in os.listdir(runs) if name.isdecimal()), default=0)
    for number in itertools.count(latest):
        name = runs / str(number) / "name"
        create_once(name, new_run_name().encode())
        is_recent = file_system_time(runs) - name.stat().st_mtime < JOIN_SECONDS
        if is_recent and create_once(name.with_name(RANK_NAME.format(rank=rank)), b""):
            break
    return read_bytes(str(name), _MOST_NAME_BYTES).decode() or new_run_name()
