"""
Which run began last in a save_path. A run that ends before its window leaves nothing else to show for it.

Give all ranks of a job one run name, through the file system, when they have no process group.

The local folder in which output waits until it has reached save_path.

Where each file goes below save_path.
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
RANK_NAME = "rank{rank:05d}"
TRACE_SUFFIX = ".pt.trace.json.gz"
RAW_SUFFIX = ".raw.json"
MANIFEST_SUFFIX = ".manifest.json"
RANK_SUMMARY_SUFFIX = ".summary.json"
MONITOR_SUFFIX = ".monitor.json"
JOURNAL_SUFFIX = ".journal"
STUCK_SUFFIX = ".stuck.txt"
CAPTURE_SUMMARY = "summary.json"
CAPTURE_REPORT = "report.html"


def is_capture_name(name: str) -> bool:
    return re.fullmatch(r"\d{8}-\d{6}-\w+_step\d{8,}", name) is not None


def rank_in_name(path: str) -> int | None:
    found = re.search(r"(?<![a-z])rank[-_]?(\d{1,7})(?![\da-z])", os.path.basename(path))
    return int(found[1]) if found else None


def worker_in_name(path: str) -> str | None:
    """Torch's TensorBoard handler names a file by its worker and the time."""
    found = re.match(r"(.+)\.\d+\.pt\.trace\.json", os.path.basename(path))
    return found[1] if found else None


def monitor_folder(root: Path, run: str, rank: int) -> Path:
    """One folder for each rank, which TensorBoard shows as a run."""
    return root / MONITOR_FOLDER / run / RANK_NAME.format(rank=rank)


@dataclass(frozen=True)
class RankFiles:
    """One rank's files in one capture folder."""

    folder: Path
    rank: int

    @property
    def stem(self) -> str:
        return RANK_NAME.format(rank=self.rank)

    @property
    def meta(self) -> Path:
        return self.folder / META_FOLDER

    @property
    def trace(self) -> Path:
        return self.folder / (self.stem + TRACE_SUFFIX)

    @property
    def raw(self) -> Path:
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
        """The raw export, whole or cut, if there is anything in it."""
        return next((path for path in (self.raw, self.cut_raw) if path.is_file() and path.stat().st_size), None)

    @classmethod
    def of_manifest(cls, manifest: Path) -> "RankFiles":
        return cls(manifest.parent.parent, rank_in_name(manifest.name) or 0)


_DESTINATION_FILE = ".destination"
_MAX_PATH_BYTES = 1 << 16
_RANK_FOLDER = re.compile(r"staged-rank\d+")


def claim_default_staging(save_path: str) -> Path:
    """Its name can be guessed, so someone else may have made it first. Then the next name is taken."""
    usual = _usual_staging(save_path)
    folders = itertools.chain([usual], (Path(f"{usual}-{number}") for number in itertools.count(2)))
    folder = next(filter(make_private, folders))
    if folder != usual:
        log.warning("%s is not this user's alone, so traces are staged in %s instead.", usual, folder)
    return folder


def default_stagings(save_path: str) -> list[Path]:
    """Those that this user's jobs have left."""
    usual = _usual_staging(save_path)
    return sorted(filter(_is_private, usual.parent.glob(f"{usual.name}*")))


def make_private(folder: Path) -> bool:
    """Make the folder if it is not there. False if another user could read or change what is in it."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700, parents=True)
        return True
    return _is_private(folder)


def _is_private(folder: Path) -> bool:
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _usual_staging(save_path: str) -> Path:
    digest = hashlib.sha256(os.fsencode(save_path)).hexdigest()[:12]
    return Path(tempfile.gettempdir(), f"step-profiler-{os.geteuid()}-{digest}")


def rank_staging(staging: Path, rank: int) -> Path:
    """Each rank has its own, so that none removes a folder that another is about to write to."""
    return staging / f"staged-{RANK_NAME.format(rank=rank)}"


def note_destination(folder: Path, destination: str) -> None:
    """For a staged folder that has no manifest, so that `profiler recover` can deliver it."""
    write_atomic(folder / _DESTINATION_FILE, os.fsencode(destination))


def noted_destinations(staging: Path) -> dict[Path, str]:
    return {
        note.parent: os.fsdecode(read_bytes(str(note), _MAX_PATH_BYTES))
        for note in sorted(staging.rglob(_DESTINATION_FILE))
    }


def destination_of(local: Path, staging: Path, save_path: str) -> str:
    parts = local.relative_to(staging).parts
    return "/".join([save_path, *parts[bool(_RANK_FOLDER.fullmatch(parts[0])) :]])


RUNS_FOLDER = ".runs"
# An older run that this rank never joined is taken for an earlier job's.
JOIN_SECONDS = 600
_MAX_NAME_BYTES = 256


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
    return read_bytes(str(name), _MAX_NAME_BYTES).decode() or new_run_name()


_FILE_NAME = ".latest-run"
_MAX_BYTES = 4096


class RunStart(msgspec.Struct):
    run: str
    began_at: float
    """Unix time."""


def note_run(save_path: str, run: str) -> None:
    """Only beside earlier captures, which could be taken for this run's."""
    if any(is_capture_name(name) and not name.startswith(run) for name in file_systems.list_names(save_path)):
        file_systems.write_bytes(f"{save_path}/{_FILE_NAME}", msgspec.json.encode(RunStart(run, time.time())))


def noted_run(save_path: str) -> RunStart | None:
    with contextlib.suppress(OSError, ProfilerError, msgspec.DecodeError):
        return msgspec.json.decode(file_systems.read_bytes(f"{save_path}/{_FILE_NAME}", _MAX_BYTES), type=RunStart)
    return None
