"""The control folder, through which commands reach a running job and see how it is doing.

A request goes into the job's inbox, the ranks turn it into one plan, and each rank reports its status. Every job has
its own subfolder, so a request can only ever reach the job that it was made for.

    jobs/RUN/inbox/request-ID.json
    jobs/RUN/inbox/plan-NUMBER.json
    jobs/RUN/status/rankNUMBER.json

A `Literal` is checked when a file is read, so it keeps every value that a release has written.
"""

import contextlib
import functools
import os
import re
import time
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from profiler.common.errors import ProfilerError
from profiler.common.ranks import Rank, parse_ranks
from profiler.common.stacks import Location
from profiler.config.schema import AicMetrics, Level
from profiler.records.attempt import Ending, read_ending
from profiler.records.migrations import upgrade_status
from profiler.storage.file_systems import create_once, file_system_time, read_bytes, write_atomic
from profiler.storage.layout import RANK_NAME

FORMAT_VERSION = 1
"""The version of requests and plans. A running job of an earlier release refuses a request of a later version."""
STATUS_FORMAT_VERSION = 2

JOBS_FOLDER = "jobs"
_PLAN_NAME = re.compile(r"plan-(\d+)\.json")
_REQUEST_NAME = re.compile(r"request-([\w-]+)\.json")
_REQUEST_ID_BYTES = 8

# A shorter capture of seconds would hold too few samples to say anything. The upper limit bounds their memory.
MIN_SECONDS = 0.1
MAX_SECONDS = 600.0

MAX_REQUEST_BYTES = 64 * 1024
_MAX_PLAN_OR_STATUS_BYTES = 1 << 20

# A rank is silent once its status is older than this many of its intervals, and these seconds more.
_MAX_MISSED_INTERVALS = 3
_STATUS_SLACK_SECONDS = 4

OutcomeState = Literal["armed", "recording", "exported", "published", "partial", "failed", "skipped", "missed"]
"""How far a planned capture has got on one rank. `armed` is for a plan of which the rank has reported nothing yet."""
StatusState = Literal["idle", "armed", "warming up", "recording", "publishing", "hanging", "silent", "stopped"]
"""What a rank is doing. The first five say where its captures stand while it is running well."""

_Stored = TypeVar("_Stored")
# All ranks of a job have the same text, so reading their statuses parses it once.
_parse_listening_ranks = functools.lru_cache(maxsize=1)(parse_ranks)


class OptionChanges(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """The keys of static_param that a request may set. None leaves a key as the job has it."""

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
    """A request to a running job for one capture."""

    format_version: int = FORMAT_VERSION
    source: str = "command"
    """What asks for the capture."""
    steps: int = 1
    start_step: int | None = None
    """None lets the job choose."""
    ranks: str | None = None
    options: OptionChanges = msgspec.field(default_factory=OptionChanges)
    subfolder: str = ""
    """The folder below the job's save_path that the capture goes to."""
    metadata: dict[str, Any] = {}
    seconds: float | msgspec.UnsetType = msgspec.UNSET
    """How long to capture, in place of `steps`. Unset, it is not written, since older jobs refuse unknown fields."""


class Plan(msgspec.Struct, kw_only=True):
    """The answer to a request: the steps that every selected rank captures, or why not."""

    format_version: int = FORMAT_VERSION
    request_id: str
    request: Request = msgspec.field(default_factory=Request)
    refused: str | None = None
    """Why there will be no capture, if there will be none."""
    start_step: int = 0
    end_step: int = 0
    """A capture of seconds has no steps. It begins at once, and both of these are the step that the job was at."""
    ranks: str = ""


class Outcome(msgspec.Struct):
    """What has become of one plan on one rank."""

    state: OutcomeState
    paths: list[str] = []
    error: str | None = None


class Status(msgspec.Struct, kw_only=True):
    """What one rank says of itself. It is written again at least every `interval_seconds`."""

    format_version: int = STATUS_FORMAT_VERSION
    rank: Rank
    world_size: Rank
    listening_ranks: str
    """The ranks that take requests, such as `0-3`."""
    host: str
    pid: int
    step: int
    steps_per_second: float | None
    state: StatusState
    last_error: str | None
    interval_seconds: float
    outcomes: dict[int, Outcome] = {}
    """What became of the latest plans on this rank, by plan number."""
    records: str | None = None
    """The folder that has the monitor's records of all ranks."""
    cause: str | None = None
    """Why the rank does not run, in words."""
    ending: Ending | None = None
    first_step: int | None = None
    where: str | None = None
    """Its place in the code, while it starts or is in a step that is overdue."""
    is_at_work: bool = False
    """Its step is long, but it makes progress. Ranks that wait for it are not hung."""
    location: Location | None = None
    """The first line that `where` names, with its full path."""
    captures_seconds: bool = False
    """Whether the job's release knows requests with `seconds`."""

    def __post_init__(self) -> None:
        # This raises for text that is no list of ranks, so that such a status counts as damaged when it is read.
        _parse_listening_ranks(self.listening_ranks)


class SeenStatus(msgspec.Struct):
    """A status, with the age that its file had when it was read."""

    status: Status
    age_seconds: float

    @property
    def silent(self) -> bool:
        """Whether the rank has not said that it has stopped, and yet gives no sign of running."""
        if self.status.state == "stopped":
            return False
        max_age_seconds = _STATUS_SLACK_SECONDS + _MAX_MISSED_INTERVALS * self.status.interval_seconds
        return self.status.state == "silent" or self.age_seconds > max_age_seconds

    @property
    def alive(self) -> bool:
        return self.status.state != "stopped" and not self.silent


class JobChannel:
    """One job's part of a control folder. Both the job's watchers and the commands use it."""

    def __init__(self, control: Path, run: str) -> None:
        self.run = run
        self.inbox = control / JOBS_FOLDER / run / "inbox"
        self.statuses = control / JOBS_FOLDER / run / "status"

    def look(self) -> tuple[list[int], list[str]]:
        """Return the plan numbers and the request ids in the inbox. Listing it makes NFS drop what it cached of it."""
        try:
            names = os.listdir(self.inbox)
        except FileNotFoundError:
            names = []
        plan_numbers = [int(match[1]) for match in map(_PLAN_NAME.fullmatch, names) if match]
        request_ids = [match[1] for match in map(_REQUEST_NAME.fullmatch, names) if match]
        return sorted(plan_numbers), sorted(request_ids)

    def submit(self, request: Request) -> str:
        """Put a request into the inbox, and return its id."""
        request_id = os.urandom(_REQUEST_ID_BYTES).hex()
        write_atomic(self._request_path(request_id), msgspec.json.encode(request))
        return request_id

    def read_request(self, request_id: str) -> Request:
        """Return a request. Unlike the other readers this raises, so that a plan can say what is wrong with it."""
        stored = read_bytes(str(self._request_path(request_id)), MAX_REQUEST_BYTES)
        return msgspec.json.decode(stored, type=Request)

    def withdraw(self, request_id: str) -> None:
        """Remove a request from the inbox, if it is still there."""
        with contextlib.suppress(OSError):
            self._request_path(request_id).unlink()

    def propose(self, number: int, plan: Plan) -> bool:
        """Offer a plan under this number, and return whether it was taken. The first rank to propose one decides."""
        return create_once(self._plan_path(number), msgspec.json.encode(plan))

    def read_plan(self, number: int) -> Plan | None:
        """Return a plan, or None if its file is missing or not whole."""
        return _read_if_whole(self._plan_path(number), Plan)

    def write_status(self, status: Status) -> None:
        path = self.statuses / f"{RANK_NAME.format(rank=status.rank)}.json"
        write_atomic(path, msgspec.json.encode(status))

    def read_statuses(self, max_ranks: int | None = None) -> dict[int, SeenStatus]:
        """Return the readable statuses by rank. With `max_ranks`, only the files of the lowest ranks are opened."""
        try:
            now = file_system_time(self.statuses)
        except OSError:
            now = time.time()  # Without write access, this host's clock is all there is.
        seen = {}
        for path in sorted(self.statuses.glob("rank*.json"))[:max_ranks]:
            status = self._read_status(path)
            if status:
                with contextlib.suppress(OSError):
                    age_seconds = max(now - path.stat().st_mtime, 0.0)
                    seen[status.rank] = SeenStatus(status, age_seconds)
        return seen

    def _read_status(self, path: Path) -> Status | None:
        status = _read_if_whole(path, Status)
        if status is None:
            return None
        if status.format_version == 1:
            upgrade_status(status)
        if status.ending == "ended":
            status.ending, status.cause = read_ending(str(self.statuses), status.rank)
        return status

    def _request_path(self, request_id: str) -> Path:
        return self.inbox / f"request-{request_id}.json"

    def _plan_path(self, number: int) -> Path:
        return self.inbox / f"plan-{number:06d}.json"


def require_seconds(value: object, argument: str) -> float:
    """Return the length of a capture of seconds, or raise a ProfilerError that names the argument."""
    if isinstance(value, int | float) and not isinstance(value, bool) and MIN_SECONDS <= value <= MAX_SECONDS:
        return float(value)
    raise ProfilerError(f"{argument} cannot be {value!r}: use a number from {MIN_SECONDS:g} to {MAX_SECONDS:g}.")


def find_jobs(folder: Path) -> list[JobChannel]:
    """Return the jobs of a control folder, or of the one below a save_path. The most recently heard comes last."""
    jobs = []
    for status_folder in sorted(glob_in_control(folder, f"{JOBS_FOLDER}/*/status"), key=os.path.getmtime):
        job_folder = status_folder.parent
        jobs.append(JobChannel(control=job_folder.parent.parent, run=job_folder.name))
    return jobs


def glob_in_control(folder: Path, pattern: str) -> list[Path]:
    """Return the matches in `folder`, which is either a control folder or the save_path above one."""
    return [*folder.glob(pattern), *folder.glob(f"control/{pattern}")]


def _read_if_whole(path: Path, struct: type[_Stored]) -> _Stored | None:
    """Return a plan or a status, or None if its file is missing, damaged or still being written."""
    try:
        return msgspec.json.decode(read_bytes(str(path), _MAX_PLAN_OR_STATUS_BYTES), type=struct)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return None
