"""
Word from a process under `profiler run` that has yet to start its profiler, and so has no status.

The control folder: requests go in, ranks turn each into one plan, and each rank reports its status.

Every job has its own subfolder, so a request can only ever reach the job that it was made for.
"""

import contextlib
import functools
import os
import re
import socket
import time
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from profiler.common.ranks import Rank, parse_ranks
from profiler.config.schema import AicMetrics, Level
from profiler.records.attempt import Ending, read_ending
from profiler.records.migrations import upgrade_status
from profiler.storage.file_systems import create_once, file_system_time, read_bytes, write_atomic
from profiler.storage.layout import RANK_NAME

FORMAT_VERSION = 1
"""Of requests and plans. A running job of an earlier release refuses a request of a later version."""
STATUS_FORMAT_VERSION = 2
JOBS_FOLDER = "jobs"
MAX_REQUEST_BYTES = 64 * 1024
# Of a plan or a status.
_MAX_BYTES = 1 << 20
_PLAN = re.compile(r"plan-(\d+)\.json")
_REQUEST = re.compile(r"request-([\w-]+)\.json")
T = TypeVar("T")


class OptionChanges(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The keys of static_param that a request may set."""

    level: Level | None = None
    with_cpu: bool | None = None
    record_shapes: bool | None = None
    with_memory: bool | None = None
    with_stack: bool | None = None
    warmup_steps: int | None = None
    data_simplification: bool | None = None
    aic_metrics_type: AicMetrics | None = None
    analyse_flag: bool | None = None


class Request(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    format_version: int = FORMAT_VERSION
    source: str = "command"
    steps: int = 1
    start_step: int | None = None
    ranks: str | None = None
    options: OptionChanges = msgspec.field(default_factory=OptionChanges)
    subfolder: str = ""
    metadata: dict[str, Any] = {}


class Plan(msgspec.Struct, kw_only=True):
    """The answer to a request: the steps that every selected rank captures, or why not."""

    format_version: int = FORMAT_VERSION
    request_id: str
    request: Request = msgspec.field(default_factory=Request)
    refused: str | None = None
    start_step: int = 0
    end_step: int = 0
    ranks: str = ""


class Outcome(msgspec.Struct):
    state: str
    paths: list[str] = []
    error: str | None = None


class Status(msgspec.Struct, kw_only=True):
    format_version: int = STATUS_FORMAT_VERSION
    rank: Rank
    world_size: Rank
    listening_ranks: str
    host: str
    pid: int
    step: int
    steps_per_second: float | None
    state: str
    last_error: str | None
    interval_seconds: float
    outcomes: dict[int, Outcome] = {}
    """What became of the latest plans on this rank, by plan number."""
    records: str | None = None
    """The folder that has the monitor's records of all ranks."""
    cause: str | None = None
    """Why the rank does not run."""
    ending: Ending | None = None
    first_step: int | None = None
    where: str | None = None
    """Its place, while it starts or is in a step that is overdue."""
    is_at_work: bool = False
    """Its step is long, but it makes progress. Ranks that wait for it are not hung."""

    def __post_init__(self) -> None:
        _ranks_in(self.listening_ranks)


_ranks_in = functools.lru_cache(maxsize=1)(parse_ranks)


class SeenStatus(msgspec.Struct):
    status: Status
    age_seconds: float

    @property
    def silent(self) -> bool:
        is_overdue = self.age_seconds > 4 + 3 * self.status.interval_seconds
        return self.status.state == "silent" or (self.status.state != "stopped" and is_overdue)

    @property
    def alive(self) -> bool:
        return self.status.state != "stopped" and not self.silent


def _read_if_whole(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(read_bytes(str(path), _MAX_BYTES), type=kind)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None


class JobChannel:
    def __init__(self, control: Path, run: str) -> None:
        self.run = run
        self.inbox = control / JOBS_FOLDER / run / "inbox"
        self.statuses = control / JOBS_FOLDER / run / "status"

    def look(self) -> tuple[list[int], list[str]]:
        """The plan numbers and the request ids. Listing a folder makes NFS drop what it cached of it."""
        try:
            names = os.listdir(self.inbox)
        except FileNotFoundError:
            names = []
        plans = sorted(int(found[1]) for found in map(_PLAN.fullmatch, names) if found)
        return plans, sorted(found[1] for found in map(_REQUEST.fullmatch, names) if found)

    def submit(self, request: Request) -> str:
        request_id = os.urandom(8).hex()
        write_atomic(self._request_path(request_id), msgspec.json.encode(request))
        return request_id

    def read_request(self, request_id: str) -> Request:
        return msgspec.json.decode(read_bytes(str(self._request_path(request_id)), MAX_REQUEST_BYTES), type=Request)

    def withdraw(self, request_id: str) -> None:
        with contextlib.suppress(OSError):
            self._request_path(request_id).unlink()

    def propose(self, number: int, plan: Plan) -> bool:
        """The first rank to propose plan `number` decides it."""
        return create_once(self._plan_path(number), msgspec.json.encode(plan))

    def read_plan(self, number: int) -> Plan | None:
        return _read_if_whole(self._plan_path(number), Plan)

    def write_status(self, status: Status) -> None:
        write_atomic(self.statuses / (RANK_NAME.format(rank=status.rank) + ".json"), msgspec.json.encode(status))

    def read_statuses(self, most: int | None = None) -> dict[int, SeenStatus]:
        try:
            now = file_system_time(self.statuses)
        except OSError:
            now = time.time()  # Without write access this host's clock is all there is.
        seen = {}
        for path in sorted(self.statuses.glob("rank*.json"))[:most]:
            if status := _read_if_whole(path, Status):
                if status.format_version == 1:
                    upgrade_status(status)
                if status.ending == "ended":
                    status.ending, status.cause = read_ending(str(self.statuses), status.rank)
                with contextlib.suppress(OSError):
                    seen[status.rank] = SeenStatus(status, max(now - path.stat().st_mtime, 0.0))
        return seen

    def _request_path(self, request_id: str) -> Path:
        return self.inbox / f"request-{request_id}.json"

    def _plan_path(self, number: int) -> Path:
        return self.inbox / f"plan-{number:06d}.json"


def find_jobs(folder: Path) -> list[JobChannel]:
    """The jobs of a control folder, or of the one below a save_path. The most recently heard comes last."""
    folders = [*folder.glob(f"{JOBS_FOLDER}/*/status"), *folder.glob(f"control/{JOBS_FOLDER}/*/status")]
    return [JobChannel(path.parents[2], path.parent.name) for path in sorted(folders, key=os.path.getmtime)]


_FOLDER, _EVERY_SECONDS, _STALE_SECONDS = "starting", 2.0, 15.0


class Starting(msgspec.Struct):
    host: str
    pid: int
    seconds: float
    where: str | None


class StartingFile:
    """A start-up that is over within a few seconds writes nothing."""

    def __init__(self, control: Path) -> None:
        self._host, self._pid = socket.gethostname(), os.getpid()
        self._path = control / _FOLDER / f"{self._host}-{self._pid}.json"
        self._began = self._written = time.monotonic()
        self._made: list[Path] = []

    def report(self, where: str | None) -> None:
        if (now := time.monotonic()) - self._written >= _EVERY_SECONDS:
            self._written = now
            with contextlib.suppress(OSError):
                self._made += [folder for folder in self._path.parents if not folder.exists()]
                write_atomic(self._path, msgspec.json.encode(Starting(self._host, self._pid, now - self._began, where)))

    def remove(self) -> None:
        """With the folders that were made for it, if they hold nothing else."""
        with contextlib.suppress(OSError):
            if self._written > self._began and self._pid == os.getpid():
                self._path.unlink()
                for folder in self._made:
                    folder.rmdir()


def find_starting(folder: Path) -> list[Starting]:
    """In a control folder, or in the one below a save_path."""
    found = []
    for path in sorted([*folder.glob(f"{_FOLDER}/*.json"), *folder.glob(f"control/{_FOLDER}/*.json")]):
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            if time.time() - path.stat().st_mtime < _STALE_SECONDS:
                found.append(msgspec.json.decode(read_bytes(str(path), 1 << 16), type=Starting))
    return found
