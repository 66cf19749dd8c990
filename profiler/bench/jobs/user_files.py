"""Leave the user's files and trackers as they were, whatever the jobs write and however the comparison ends."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import platformdirs
import psutil

from profiler.common.errors import ProfilerError
from profiler.common.helper_process import calling_main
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
_MAX_LISTED = 20
_MAX_SCANNED, _SCAN_SECONDS = 50_000, 2.0
_MAX_SPARE_BYTES = 200_000_000
_ENDING_SECONDS = 10.0


class UserFiles:
    def __init__(self) -> None:
        self._folder = os.path.realpath(tempfile.mkdtemp(prefix="compare-files-"))
        self._kept = KeptFiles(os.path.join(self._folder, "kept"))
        os.mkdir(self._kept.folder)
        self._before = _scan_working_folder()
        self._spare = KeptFiles(self._kept.spare_folder)
        self._make_spare_copies()
        # If this process is killed, that one finds its standard input closed, and puts the files back.
        self._stand_in = subprocess.Popen(
            [sys.executable, *calling_main(__name__, self._kept.folder)], stdin=subprocess.PIPE, start_new_session=True
        )

    @property
    def environment(self) -> dict[str, str]:
        """For the jobs."""
        offline = {name: mode for name, mode in _OFFLINE_TRACKERS.items() if os.environ.get(name) != "disabled"}
        if re.match("https?:|databricks", os.environ.get("MLFLOW_TRACKING_URI", "")):
            offline["MLFLOW_TRACKING_URI"] = f"sqlite:///{self._folder}/mlflow.db"
        return {**offline, KEPT_FILES_VARIABLE: self._kept.folder}

    def put_back(self) -> None:
        """While no job runs. Raises ProfilerError if a file cannot be put back, and names its copy."""
        _put_back(self._kept)

    def close(self, tell: Callable[[str], None]) -> None:
        """Put the files back, and say what the jobs have left. If a signal cuts this short, the stand-in goes on."""
        try:
            self.put_back()
        except ProfilerError:
            self._dismiss_stand_in()
            raise
        lines = list(self._describe())
        self._dismiss_stand_in()
        shutil.rmtree(self._folder, ignore_errors=True)
        for line in lines:
            tell(line)

    def _make_spare_copies(self) -> None:
        """Of the working folder's smaller files, in case a shell or native code changes one unseen."""
        os.mkdir(self._spare.folder)
        sizes = sorted((size, path) for path, (size, _) in (self._before or {}).items())
        room = _MAX_SPARE_BYTES
        until = time.monotonic() + _SCAN_SECONDS
        for size, path in sizes:
            room -= size
            if room < 0 or time.monotonic() > until:
                return
            with contextlib.suppress(OSError):
                self._spare.keep(path)

    def _rescue(self, changed: list[str]) -> Iterator[str]:
        """They are not put back, since the user may have edited them meanwhile, or another job may be writing them."""
        copies = [entry for entry in self._spare.entries() if entry.path in changed]
        if copies:
            folder = tempfile.mkdtemp(prefix="files-before-compare-")
            for entry in copies:
                os.renames(entry.content, os.path.join(folder, os.path.relpath(entry.path)))
            yield f"For {len(copies)} of them, a copy from before the comparison is in {folder}"

    def _dismiss_stand_in(self) -> None:
        self._stand_in.kill()
        self._stand_in.communicate()

    def _describe(self) -> Iterator[str]:
        entries = self._kept.entries()
        seen = {entry.path for entry in entries}
        new = [entry.path for entry in entries if entry.is_new and os.path.lexists(entry.path)]
        restored = [entry.path for entry in entries if not entry.is_new and not os.path.isdir(entry.content)]
        yield from _listed("These files are as they were, though the jobs wrote to them", restored)
        # Files that native code or a shell has written are only noticed here.
        after = _scan_working_folder()
        unseen = {path for path in after or () if path not in seen and not path.startswith(_as_folders(new))}
        if self._before is not None and after is not None:
            new += unseen - self._before.keys()
            changed = [path for path in self._before.keys() - seen if after.get(path) != self._before[path]]
            yield from _listed("warning: Something other than Python changed these, so they are not put back", changed)
            yield from self._rescue(changed)
        yield from _listed("The jobs left these new files", new)


def main(kept_folder: str) -> None:
    """The stand-in's process."""
    sys.stdin.buffer.read()
    until = time.monotonic() + _ENDING_SECONDS
    while (jobs := list(_processes_keeping_in(kept_folder))) and time.monotonic() < until:
        for job in jobs:
            with contextlib.suppress(psutil.Error):
                job.kill()
        time.sleep(0.01)
    try:
        _put_back(KeptFiles(kept_folder))
    except ProfilerError as error:
        sys.exit(f"error: {error}")
    shutil.rmtree(os.path.dirname(kept_folder), ignore_errors=True)


def _processes_keeping_in(kept_folder: str) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(KEPT_FILES_VARIABLE) == kept_folder:
                yield process


def _put_back(kept: KeptFiles) -> None:
    if failures := kept.put_back():
        lines = [f"{entry.path} ({error.strerror}): copy {entry.content} there." for entry, error in failures.items()]
        raise ProfilerError(printable(f"{counted(len(lines), 'file')} could not be put back. {' '.join(lines)}"))


def _scan_working_folder() -> dict[str, tuple[int, int]] | None:
    """The size and the time of each file. None if there are too many to look at."""
    files: dict[str, tuple[int, int]] = {}
    until = time.monotonic() + _SCAN_SECONDS
    for folder, subfolders, names in os.walk(os.getcwd()):
        subfolders[:] = [name for name in subfolders if name != "__pycache__" and not name.startswith(".")]
        if len(files) + len(names) > _MAX_SCANNED or time.monotonic() > until:
            return None
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):
                status = os.lstat(path)
                files[path] = (status.st_size, status.st_mtime_ns)
    # Our own output may have been sent to a file there.
    ours = {os.path.realpath(f"/proc/self/fd/{stream}") for stream in (1, 2)}
    return {path: figures for path, figures in files.items() if path not in ours}


def _as_folders(paths: list[str]) -> tuple[str, ...]:
    return tuple(path + os.sep for path in paths)


def _listed(heading: str, paths: list[str]) -> Iterator[str]:
    """Caches and temporary files are left out, unless they are in the working folder."""
    here = os.getcwd() + os.sep
    scratch = _as_folders([os.path.realpath(tempfile.gettempdir()), platformdirs.user_cache_dir()])
    shown = sorted(path for path in paths if path.startswith(here) or not _is_scratch(path, scratch))
    if shown:
        yield f"{heading}:"
        for path in itertools.islice(shown, _MAX_LISTED):
            yield f"  {printable(path.removeprefix(here))}{os.sep if os.path.isdir(path) else ''}"
        if len(shown) > _MAX_LISTED:
            yield f"  and {len(shown) - _MAX_LISTED:,} more"


def _is_scratch(path: str, scratch: tuple[str, ...]) -> bool:
    temporary, cache = scratch
    in_temporary = path.removeprefix(temporary) if path.startswith(temporary) else ""
    return path.startswith(cache) or in_temporary.startswith(("compare-", "step-profiler", "torchinductor_", "pymp-"))
