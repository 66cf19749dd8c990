"""Where each file goes below save_path, and where it waits until it gets there.

    save_path/
      <run>_step00000010/            one capture
        rank00000.pt.trace.json.gz
        meta/                        the ranks' manifests and summaries, and the capture's report
      monitor/<run>/rank00000/       the monitor's record of one rank
      .runs-<user id>/               where ranks without a process group agree on the name of their run
      .latest-run                    which run began last

A *staging* folder is a local one, in which output waits until it has reached save_path.
"""

import contextlib
import hashlib
import itertools
import os
import re
import stat
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec

from profiler.common.errors import ProfilerError
from profiler.common.logs import log
from profiler.storage import file_systems
from profiler.storage.file_systems import create_once, file_system_time, read_bytes, write_atomic

# Other viewers read every .json and .gz file of a capture folder as a trace, so the rest goes one level down.
META_FOLDER = "meta"
MONITOR_FOLDER = "monitor"
CAPTURE_NAME = "{run}_step{step:08d}"
TIMED_SUFFIX = "_timed{number:04d}"
"""What the name of a capture of seconds has after CAPTURE_NAME."""
RANK_NAME = "rank{rank:05d}"
TRACE_SUFFIX = ".pt.trace.json.gz"
RAW_SUFFIX = ".raw.json"
MANIFEST_SUFFIX = ".manifest.json"
RANK_SUMMARY_SUFFIX = ".summary.json"
MONITOR_SUFFIX = ".monitor.json"
JOURNAL_SUFFIX = ".journal"
CAPTURE_SUMMARY = "summary.json"
CAPTURE_REPORT = "report.html"

_RUNS_FOLDER = ".runs"
_LATEST_RUN_FILE = ".latest-run"
_DESTINATION_FILE = ".destination"
_STAGED_RANK_FOLDER = re.compile(r"staged-rank\d+")
# The default staging folder has this many digits of a hash of the save_path in its name.
_STAGING_HASH_DIGITS = 12
# A run's name has the time, and this many random bytes that tell apart jobs that start in the same second.
_RUN_NAME_RANDOM_BYTES = 3
# An older run that this rank never joined is taken for an earlier job's.
_JOIN_SECONDS = 600
# A file that is larger than its limit here is not read.
_MAX_RUN_NAME_BYTES = 256
_MAX_LATEST_RUN_BYTES = 4096
_MAX_DESTINATION_BYTES = 1 << 16


# Captures and monitor records.


@dataclass(frozen=True)
class RankFiles:
    """The paths of one rank's files in one capture folder."""

    folder: Path
    rank: int

    @classmethod
    def of_manifest(cls, manifest: Path) -> "RankFiles":
        return cls(manifest.parent.parent, rank_in_name(manifest.name) or 0)

    @property
    def stem(self) -> str:
        return RANK_NAME.format(rank=self.rank)

    @property
    def meta(self) -> Path:
        return self.folder / META_FOLDER

    @property
    def trace(self) -> Path:
        """The published trace."""
        return self.folder / (self.stem + TRACE_SUFFIX)

    @property
    def raw(self) -> Path:
        """The export as torch wrote it, from which the trace is made."""
        return self.meta / (self.stem + RAW_SUFFIX)

    @property
    def cut_raw(self) -> Path:
        """What torch leaves when an export is interrupted."""
        return self.meta / (self.stem + RAW_SUFFIX + ".tmp")

    @property
    def manifest(self) -> Path:
        return self.meta / (self.stem + MANIFEST_SUFFIX)

    @property
    def summary(self) -> Path:
        return self.meta / (self.stem + RANK_SUMMARY_SUFFIX)

    def find_raw(self) -> Path | None:
        """Return the raw export, whole or cut, if there is anything in it."""
        for path in (self.raw, self.cut_raw):
            if path.is_file() and path.stat().st_size:
                return path
        return None


def is_capture_name(name: str) -> bool:
    """Return whether a folder has a name that we give to captures."""
    return re.fullmatch(r"\d{8}-\d{6}-\w+_step\d{8,}(_timed\d+)?", name) is not None


def rank_in_name(path: str) -> int | None:
    """Return the rank in a file's name, such as `rank00003` or `trace_rank-3`, if it has one."""
    match = re.search(r"(?<![a-z])rank[-_]?(\d{1,7})(?![\da-z])", os.path.basename(path))
    return int(match[1]) if match else None


def worker_in_name(path: str) -> str | None:
    """Return the worker of a file from torch's TensorBoard handler, which names it by its worker and the time."""
    match = re.match(r"(.+)\.\d+\.pt\.trace\.json", os.path.basename(path))
    return match[1] if match else None


def monitor_folder(root: Path, run: str, rank: int) -> Path:
    """Return the monitor's folder for a rank. Each rank has its own, which TensorBoard shows as a run."""
    return root / MONITOR_FOLDER / run / RANK_NAME.format(rank=rank)


def first_record_beside(trace: str) -> str:
    """Return where rank 0's monitor record lies, if the trace is in its capture's folder of a monitored run."""
    save_path, capture_name = os.path.split(os.path.dirname(trace))
    run, _, _ = capture_name.rpartition("_step")
    folder = monitor_folder(Path(), run, 0)
    return f"{save_path}/{folder}/{folder.name}{MONITOR_SUFFIX}"


# Runs.


class RunStart(msgspec.Struct):
    """The content of `.latest-run`. A run that ends before its window leaves nothing else to show for it."""

    run: str
    began_at: float
    """Unix time."""


def new_run_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(_RUN_NAME_RANDOM_BYTES).hex()}"


def join_run(root: Path, launch_key: str, rank: int) -> str:
    """Return one run name to all ranks of a job, through the file system, when they have no process group.

    A rank joins the latest run of its launch. If it was in that run already, this is a new job, and gets the next run.
    """
    # Each user has a folder of their own, since several may share one save_path.
    runs_folder = root / f"{_RUNS_FOLDER}-{os.geteuid()}" / launch_key
    runs_folder.mkdir(parents=True, exist_ok=True)
    latest_number = max((int(name) for name in os.listdir(runs_folder) if name.isdecimal()), default=0)
    for number in itertools.count(latest_number):
        name_file = runs_folder / str(number) / "name"
        create_once(name_file, new_run_name().encode())
        age_seconds = file_system_time(runs_folder) - name_file.stat().st_mtime
        rank_marker = name_file.with_name(RANK_NAME.format(rank=rank))
        if age_seconds < _JOIN_SECONDS and create_once(rank_marker, b""):
            break
    return read_bytes(str(name_file), _MAX_RUN_NAME_BYTES).decode() or new_run_name()


def note_run(save_path: str, run: str) -> None:
    """Write down that this run has begun, but only beside earlier captures, which could be taken for this run's."""
    names = file_systems.list_names(save_path)
    if any(is_capture_name(name) and not name.startswith(run) for name in names):
        start = RunStart(run, time.time())
        file_systems.write_bytes(f"{save_path}/{_LATEST_RUN_FILE}", msgspec.json.encode(start))


def noted_run(save_path: str) -> RunStart | None:
    """Return what `note_run` last wrote in this save_path, or None if there is no such note that can be read."""
    try:
        data = read_bytes(f"{save_path}/{_LATEST_RUN_FILE}", _MAX_LATEST_RUN_BYTES)
        return msgspec.json.decode(data, type=RunStart)
    except (OSError, ProfilerError, msgspec.DecodeError):
        return None


# Staging.


def claim_default_staging(save_path: str) -> Path:
    """Make and return this user's staging folder for a save_path, in the temporary folder.

    Its name can be guessed, so someone else may have made it first. Then the next name is taken.
    """
    preferred = _preferred_staging(save_path)
    folder = preferred
    number = 1
    while not make_private(folder):
        number += 1
        folder = Path(f"{preferred}-{number}")
    if folder != preferred:
        log.warning("%s is not this user's alone, so traces are staged in %s instead.", preferred, folder)
    return folder


def default_stagings(save_path: str) -> list[Path]:
    """Return the default staging folders that this user's jobs have left for a save_path."""
    preferred = _preferred_staging(save_path)
    return sorted(folder for folder in preferred.parent.glob(f"{preferred.name}*") if _is_private(folder))


def make_private(folder: Path) -> bool:
    """Make the folder if it is not there. Return False if another user could read or change what is in it."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=stat.S_IRWXU, parents=True)
        return True
    return _is_private(folder)


def rank_staging(staging: Path, rank: int) -> Path:
    """Return a rank's own staging folder. With a shared one, it could remove what another is about to write to."""
    return staging / f"staged-{RANK_NAME.format(rank=rank)}"


def destination_of(local: Path, staging: Path, save_path: str) -> str:
    """Return where below save_path a staged file or folder belongs."""
    parts = local.relative_to(staging).parts
    if _STAGED_RANK_FOLDER.fullmatch(parts[0]):
        parts = parts[1:]
    return "/".join([save_path, *parts])


def note_destination(folder: Path, destination: str) -> None:
    """Write down where a staged folder without a manifest belongs, so that `profiler recover` can deliver it."""
    write_atomic(folder / _DESTINATION_FILE, os.fsencode(destination))


def noted_destinations(staging: Path) -> dict[Path, str]:
    """Return each folder below `staging` that `note_destination` has marked, with its destination."""
    destinations = {}
    for note in sorted(staging.rglob(_DESTINATION_FILE)):
        destinations[note.parent] = os.fsdecode(read_bytes(str(note), _MAX_DESTINATION_BYTES))
    return destinations


def _preferred_staging(save_path: str) -> Path:
    digest = hashlib.sha256(os.fsencode(save_path)).hexdigest()[:_STAGING_HASH_DIGITS]
    return Path(tempfile.gettempdir(), f"step-profiler-{os.geteuid()}-{digest}")


def _is_private(folder: Path) -> bool:
    """Return whether this is a real folder, and no link, that belongs to this user and is closed to all others."""
    status = folder.lstat()
    is_open_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not is_open_to_others
