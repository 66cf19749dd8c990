"""Leave the user's files and trackers as they were, whatever the jobs write and however the comparison ends.

Inside each job, `profiler.integrations.file_writes` copies a file before Python changes it, and here those copies are
put back. What a shell or native code changes is only noticed, by scanning the working folder before and after. A
standby process puts the files back if this one is killed.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import platformdirs
import psutil

from profiler.common.errors import ProfilerError
from profiler.common.helper_process import arguments_to_call_main
from profiler.common.units import counted, printable
from profiler.integrations.run_orders import KEPT_FILES_VARIABLE
from profiler.records.kept_files import KeptFiles

_OFFLINE_TRACKERS = {
    "WANDB_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "offline",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "offline",
}
_REMOTE_MLFLOW_PREFIXES = ("http:", "https:", "databricks")
# Files under these names in the temporary folder are ours, torch.compile's or multiprocessing's, and are not listed.
_SCRATCH_PREFIXES = ("compare-", "step-profiler", "torchinductor_", "pymp-")
_MAX_LISTED_FILES = 20
# A scan of the working folder is given up beyond these limits. Making spare copies has the same limit on its time.
_MAX_SCANNED_FILES = 50_000
_SCAN_SECONDS = 2.0
_MAX_SPARE_BYTES = 200_000_000
# The standby process goes on killing the jobs for at most this long, before it puts the files back.
_KILLING_SECONDS = 10.0
_KILL_POLL_SECONDS = 0.01


class _FileState(NamedTuple):
    size: int
    mtime_ns: int


class UserFiles:
    """Protects the user's files for the length of one comparison. The caller must `close()` it."""

    def __init__(self) -> None:
        self._folder = os.path.realpath(tempfile.mkdtemp(prefix="compare-files-"))
        self._kept = KeptFiles(os.path.join(self._folder, "kept"))
        os.mkdir(self._kept.folder)
        self._scan_before = _scan_working_folder()
        self._spare = KeptFiles(self._kept.spare_folder)
        self._make_spare_copies()
        # If this process is killed, the standby finds its standard input closed, and puts the files back.
        self._standby = subprocess.Popen(
            [sys.executable, *arguments_to_call_main(__name__, self._kept.folder)],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )

    @property
    def environment(self) -> dict[str, str]:
        """The variables that make a job keep its files, and that take its trackers offline."""
        variables = {name: mode for name, mode in _OFFLINE_TRACKERS.items() if os.environ.get(name) != "disabled"}
        if os.environ.get("MLFLOW_TRACKING_URI", "").startswith(_REMOTE_MLFLOW_PREFIXES):
            variables["MLFLOW_TRACKING_URI"] = f"sqlite:///{self._folder}/mlflow.db"
        variables[KEPT_FILES_VARIABLE] = self._kept.folder
        return variables

    def put_back(self) -> None:
        """Put the changed files back, while no job runs. Raises ProfilerError, naming the copy, if that fails."""
        _put_back(self._kept)

    def close(self, tell: Callable[[str], None]) -> None:
        """Put the files back, and say what the jobs have left. If a signal cuts this short, the standby goes on."""
        try:
            self.put_back()
        except ProfilerError:
            self._dismiss_standby()
            raise
        lines = self._account_for_changes()
        self._dismiss_standby()
        shutil.rmtree(self._folder, ignore_errors=True)
        for line in lines:
            tell(line)

    def _make_spare_copies(self) -> None:
        """Copy the working folder's smaller files, in case a shell or native code changes one unseen."""
        os.mkdir(self._spare.folder)
        if not self._scan_before:
            return
        smallest_first = sorted((state.size, path) for path, state in self._scan_before.items())
        bytes_left = _MAX_SPARE_BYTES
        deadline = time.monotonic() + _SCAN_SECONDS
        for size, path in smallest_first:
            bytes_left -= size
            if bytes_left < 0 or time.monotonic() > deadline:
                return
            with contextlib.suppress(OSError):
                self._spare.keep(path)

    def _dismiss_standby(self) -> None:
        self._standby.kill()
        self._standby.communicate()

    def _account_for_changes(self) -> list[str]:
        """Return lines on what was put back, what was changed unseen, and what is new.

        For the files that were changed unseen, it also hands the user the spare copies.
        """
        entries = self._kept.entries()
        kept_paths = {entry.path for entry in entries}
        new_paths = [entry.path for entry in entries if entry.is_new and os.path.lexists(entry.path)]
        restored_paths = [entry.path for entry in entries if not entry.is_new and not os.path.isdir(entry.content)]
        lines = _list_files("These files are as they were, though the jobs wrote to them", restored_paths)

        # Files that native code or a shell has written are only noticed here.
        before = self._scan_before
        after = _scan_working_folder()
        if before is not None and after is not None:
            new_folders = tuple(path + os.sep for path in new_paths)
            appeared_paths = after.keys() - before.keys() - kept_paths
            new_paths += [path for path in appeared_paths if not path.startswith(new_folders)]
            changed_paths = [path for path in before.keys() - kept_paths if after.get(path) != before[path]]
            heading = "warning: Something other than Python changed these, so they are not put back"
            lines += _list_files(heading, changed_paths)
            lines += self._hand_over_spare_copies(changed_paths)
        return lines + _list_files("The jobs left these new files", new_paths)

    def _hand_over_spare_copies(self, changed_paths: list[str]) -> list[str]:
        """Move the spare copies of these files to a folder that stays, and return the line that names it, if any.

        They are not put back, since the user may have edited the files meanwhile, or another job may be writing them.
        """
        entries = [entry for entry in self._spare.entries() if entry.path in changed_paths]
        if not entries:
            return []
        folder = tempfile.mkdtemp(prefix="files-before-compare-")
        for entry in entries:
            os.renames(entry.content, os.path.join(folder, os.path.relpath(entry.path)))
        return [f"For {len(entries)} of them, a copy from before the comparison is in {folder}"]


def main(kept_folder: str) -> None:
    """Run as the standby process: once the comparison's process has gone, kill its jobs and put the files back."""
    sys.stdin.buffer.read()
    deadline = time.monotonic() + _KILLING_SECONDS
    jobs = _processes_keeping_files_in(kept_folder)
    while jobs and time.monotonic() < deadline:
        for job in jobs:
            with contextlib.suppress(psutil.Error):
                job.kill()
        time.sleep(_KILL_POLL_SECONDS)
        jobs = _processes_keeping_files_in(kept_folder)
    try:
        _put_back(KeptFiles(kept_folder))
    except ProfilerError as error:
        sys.exit(f"error: {error}")
    shutil.rmtree(os.path.dirname(kept_folder), ignore_errors=True)


def _processes_keeping_files_in(kept_folder: str) -> list[psutil.Process]:
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(KEPT_FILES_VARIABLE) == kept_folder:
                processes.append(process)
    return processes


def _put_back(kept: KeptFiles) -> None:
    failures = kept.put_back()
    if not failures:
        return
    remedies = [f"{entry.path} ({error.strerror}): copy {entry.content} there." for entry, error in failures.items()]
    raise ProfilerError(printable(f"{counted(len(remedies), 'file')} could not be put back. {' '.join(remedies)}"))


def _scan_working_folder() -> dict[str, _FileState] | None:
    """Return the state of each file outside hidden folders, or None if there are too many to look at."""
    states: dict[str, _FileState] = {}
    deadline = time.monotonic() + _SCAN_SECONDS
    for folder, subfolders, file_names in os.walk(os.getcwd()):
        subfolders[:] = [name for name in subfolders if name != "__pycache__" and not name.startswith(".")]
        if len(states) + len(file_names) > _MAX_SCANNED_FILES or time.monotonic() > deadline:
            return None
        for name in file_names:
            path = os.path.join(folder, name)
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                states[path] = _FileState(status.st_size, status.st_mtime_ns)
    # Our own standard output and error may have been sent to a file there.
    for descriptor in (1, 2):
        states.pop(os.path.realpath(f"/proc/self/fd/{descriptor}"), None)
    return states


def _list_files(heading: str, paths: list[str]) -> list[str]:
    """Return the heading and a line for each path, or nothing if there is none to show.

    Caches and temporary files are left out, unless they are in the working folder.
    """
    working_folder = os.getcwd() + os.sep
    temporary_folder = os.path.realpath(tempfile.gettempdir()) + os.sep
    scratch_prefixes = [temporary_folder + prefix for prefix in _SCRATCH_PREFIXES]
    hidden_prefixes = (platformdirs.user_cache_dir() + os.sep, *scratch_prefixes)
    shown = sorted(path for path in paths if path.startswith(working_folder) or not path.startswith(hidden_prefixes))
    if not shown:
        return []
    lines = [f"{heading}:"]
    for path in shown[:_MAX_LISTED_FILES]:
        name = printable(path.removeprefix(working_folder))
        if os.path.isdir(path):
            name += os.sep
        lines.append(f"  {name}")
    if len(shown) > _MAX_LISTED_FILES:
        lines.append(f"  and {len(shown) - _MAX_LISTED_FILES:,} more")
    return lines
