"""The script of one `profiler run`, which makes one job of all the processes below it.

Each of those processes that steps has a run of its own, and all but the script's own are its *helpers*. They learn of
the script from an environment variable. The control folder says which runs belong together, and how the script is
doing, which may never step itself:

    jobs/RUN/scripts/ID.json    The run has a process below that script. The file holds its `Launch`.
    scripts/ID.json             The script's status. There is one once a helper has stepped.
    scripts/ID-helper.json      The exception of the first helper that has failed without being profiled.

The script's folder of notes, in the temporary folder, says what it has done to its helpers.
"""

import contextlib
import os
import socket
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec

from profiler.records.attempt import Ending, Launch
from profiler.records.control import JOBS_FOLDER, glob_in_control
from profiler.storage.file_systems import create_once, file_system_time, read_bytes, write_atomic

SCRIPT_VARIABLE = "PROFILER_RUN_SCRIPT"
"""Under `profiler run`, it holds the `Script` as JSON."""
HEARTBEAT_SECONDS = 2.0
"""How often the status of a script that runs is touched."""
# As for a rank's status, this is three missed beats and some slack.
_SILENT_SECONDS = 10.0
_SCRIPTS_FOLDER = "scripts"
_HELPER_SUFFIX = "-helper"
_MAX_FILE_BYTES = 64 * 1024
_RETURNED_NOTE = "returned"
_SIGNALLED_NOTE = "{pid}.signal{number}"


class Script(msgspec.Struct, frozen=True):
    """The process in which `profiler run` runs the user's script."""

    id: str
    role: str
    host: str
    pid: int
    notes_folder: str
    began_at: float

    @property
    def is_on_this_host(self) -> bool:
        return self.host == socket.gethostname()

    @property
    def is_this_process(self) -> bool:
        return self.pid == os.getpid() and self.is_on_this_host

    def note_of(self, pid: int) -> Path:
        """Return the file in which a helper that is profiled says so."""
        return Path(self.notes_folder, str(pid))

    def note_signal(self, pid: int, number: int) -> None:
        """Note that a process of the job is about to send this signal to a child, if that child is profiled."""
        with contextlib.suppress(OSError):
            if self.note_of(pid).exists():
                Path(self.notes_folder, _SIGNALLED_NOTE.format(pid=pid, number=number)).touch()

    def has_signalled(self, pid: int, number: int) -> bool:
        """Return whether the job itself has sent this signal to that helper."""
        return os.path.exists(Path(self.notes_folder, _SIGNALLED_NOTE.format(pid=pid, number=number)))

    def note_return(self) -> None:
        """Note that the script has come to its end by itself, with or without an error."""
        with contextlib.suppress(OSError):
            Path(self.notes_folder, _RETURNED_NOTE).touch()

    @property
    def has_returned(self) -> bool:
        """Whether the script has come to its end by itself. The last thing that it does is to remove its notes."""
        return os.path.exists(Path(self.notes_folder, _RETURNED_NOTE)) or not os.path.exists(self.notes_folder)


class ScriptStatus(msgspec.Struct):
    """How a script is doing. It runs for as long as it has no `ending`, and its file is touched."""

    role: str
    ending: Ending | None = None
    cause: str | None = None
    """Why it has ended, in words."""
    where: str | None = None
    """The line of the exception that has ended it."""
    is_helper: bool = False
    """This is no script's status, but the end of one of its helpers that has no run."""
    is_silent: bool = False
    """The reader sets this, from the age of the file."""

    @property
    def is_alive(self) -> bool:
        return not (self.ending or self.is_silent)


class ScriptFile:
    """The status of one script in a control folder."""

    def __init__(self, control: Path, script_id: str) -> None:
        self.path = control / _SCRIPTS_FOLDER / f"{script_id}.json"

    def create(self, role: str) -> bool:
        """Say that the script runs. Return False if it has a status already."""
        return create_once(self.path, msgspec.json.encode(ScriptStatus(role)))

    def end(self, status: ScriptStatus) -> None:
        """Say how the script has ended, unless it has no status, or that has been said."""
        present = self.read()
        if present and not present.ending:
            write_atomic(self.path, msgspec.json.encode(status))

    def read(self) -> ScriptStatus | None:
        """Return the status, or None if there is none that can be read."""
        try:
            status = msgspec.json.decode(read_bytes(str(self.path), _MAX_FILE_BYTES), type=ScriptStatus)
            touched_at = self.path.stat().st_mtime
        except (OSError, ValueError, RecursionError, msgspec.DecodeError):
            return None
        if not status.ending:
            status.is_silent = self._now() - touched_at > _SILENT_SECONDS
        return status

    def _now(self) -> float:
        try:
            return file_system_time(self.path.parent)
        except OSError:
            return time.time()  # Without write access, this host's clock is all there is.


def inherited_script() -> Script | None:
    """Return the script of the `profiler run` that this process belongs to, if there is one."""
    try:
        return msgspec.json.decode(os.environ[SCRIPT_VARIABLE], type=Script)
    except (KeyError, ValueError, msgspec.DecodeError):
        return None


def note_failed_helper(control: Path, script_id: str, status: ScriptStatus) -> None:
    """Say how a helper without a run has failed, unless another has failed before it."""
    create_once(ScriptFile(control, script_id + _HELPER_SUFFIX).path, msgspec.json.encode(status))


def read_scripts(control: Path, script_ids: Iterable[str]) -> list[ScriptStatus]:
    """Return the statuses of those scripts that have one, each after the failure of its helper if there is one."""
    names = [name for script_id in sorted(script_ids) for name in (script_id + _HELPER_SUFFIX, script_id)]
    statuses = [ScriptFile(control, name).read() for name in names]
    return [status for status in statuses if status]


def link_run(control: Path, run: str, launch: Launch) -> None:
    """Say in the control folder that the run has a process below the script of this launch."""
    path = control / JOBS_FOLDER / run / _SCRIPTS_FOLDER / f"{launch.script_id}.json"
    write_atomic(path, msgspec.json.encode(launch))


def find_links(folder: Path) -> dict[str, list[Path]]:
    """Return the files that `link_run` has written, by run. Each is named after the id of its script."""
    links: dict[str, list[Path]] = {}
    for path in sorted(glob_in_control(folder, f"{JOBS_FOLDER}/*/{_SCRIPTS_FOLDER}/*.json")):
        links.setdefault(path.parent.parent.name, []).append(path)
    return links


def read_link(path: Path) -> Launch:
    """Return the launch in a file of `link_run`, or an empty one if it cannot be read."""
    try:
        return msgspec.json.decode(read_bytes(str(path), _MAX_FILE_BYTES), type=Launch)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError):
        return Launch()
