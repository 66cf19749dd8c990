"""
When a job's steps have settled, so that it should be captured again.

What the processes below `profiler run` tell it, so that it can finish their exports and speak for them.

What `profiler run` was asked to do, and how that reaches the Python processes that its script starts.

They inherit variables. One puts `child_site` on their import path, and Python imports its `sitecustomize` at start.
This file runs in every one of them, so it imports little.
"""

import base64
import contextlib
import json
import os
import pickle
import time
from collections import deque
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from profiler.common.errors import ProfilerError
from profiler.common.helper_process import WorkerProcess, is_running
from profiler.records.manifest import read_manifest
from profiler.storage import file_systems
from profiler.storage.layout import MANIFEST_SUFFIX, META_FOLDER

VARIABLE = "PROFILER_RUN_ORDERS"
COMPARE_VARIABLE = "PROFILER_COMPARE_ORDERS"
KEPT_FILES_VARIABLE = "PROFILER_KEPT_FILES"
"""Under `profiler compare`, the folder that keeps the user's files as they were."""
FOLDER_VARIABLE = "PROFILER_SCRIPT_FOLDER"
"""For the processes of multiprocessing, which are only told their import path once they have started."""
_SITE_FOLDER = os.path.join(os.path.dirname(__file__), "child_site")
is_launcher = False


class RunOrders(NamedTuple):
    pickled_config: bytes
    on_forward: bool
    only: str | None
    is_monitored: bool
    notes_folder: str
    """Each process that is profiled leaves a note here for the launcher."""
    has_default_window: bool
    """Nobody has chosen its steps. So it is kept small, and is repeated if the steps have not settled by then."""


def pass_on(orders: RunOrders) -> None:
    global is_launcher
    is_launcher = True
    os.environ[VARIABLE] = base64.b64encode(pickle.dumps(tuple(orders))).decode()
    os.environ["PYTHONPATH"] = python_path_with_site()


def python_path_with_site() -> str:
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path and path != _SITE_FOLDER]
    return os.pathsep.join([_SITE_FOLDER, *paths])


def inherited_orders() -> RunOrders:
    return RunOrders(*pickle.loads(base64.b64decode(os.environ[VARIABLE])))


_LOOK_SECONDS = 0.1


class ChildNote(NamedTuple):
    process: int
    run: str
    staging: str
    is_first_rank: bool


def leave_note(folder: str, run: str, staging: Path, is_first_rank: bool) -> None:
    with contextlib.suppress(OSError):  # The launcher may have ended.
        Path(folder, str(os.getpid())).write_text(json.dumps(ChildNote(os.getpid(), run, str(staging), is_first_rank)))


def read_notes(folder: str) -> list[ChildNote]:
    notes = []
    for path in Path(folder).glob("*"):
        with contextlib.suppress(OSError, ValueError):
            notes.append(ChildNote(*json.loads(path.read_text())))
    return notes


def finish_exports(notes: list[ChildNote], timeout: float) -> None:
    """A process may outlive the script and still be publishing. Ray may also kill it, and its worker too."""
    until = time.monotonic() + timeout
    while any(map(is_running, (unfinished := _unfinished_exports(notes)).values())) and time.monotonic() < until:
        time.sleep(_LOOK_SECONDS)
    if abandoned := [path for path, process in unfinished.items() if not is_running(process)]:
        WorkerProcess(abandoned, [], gives_way=False).wait()


def _unfinished_exports(notes: list[ChildNote]) -> dict[str, int]:
    """Each one's manifest, and the process that made it."""
    unfinished = {}
    for staging, run in {(note.staging, note.run) for note in notes}:
        for path in Path(staging).glob(f"**/{run}_*/{META_FOLDER}/*{MANIFEST_SUFFIX}"):
            with contextlib.suppress(OSError, ProfilerError):
                manifest = read_manifest(path)
                if not manifest.finished and not manifest.error:
                    unfinished[str(path)] = manifest.process
    return unfinished


def count_captures(notes: list[ChildNote], save_path: str) -> int:
    with contextlib.suppress(OSError, ProfilerError):
        return sum(name.startswith(tuple(note.run for note in notes)) for name in file_systems.list_names(save_path))
    return 0


# Without a config, `profiler run` captures these steps, so that a job of a dozen has its answer too.
FIRST_STEP, CAPTURED_STEPS = 5, 5
# In its first seconds a job faults its memory in, and our watcher starts beside it. So does the worker after a capture.
_DISTURBED_SECONDS = 3.0
_FASTER, _MIN_CHANGE_SECONDS = 0.75, 0.002
_SHORT_STEP_SECONDS = 0.1
_MAX_CAPTURES, _LAST_STEP_OF_WARM_UP = 3, 1000
# The pace is timed for this many steps before a later capture.
STEPS_AHEAD = 8


class Settling:
    """Compilation, autotuning and cold caches can slow a job's first hundreds of steps."""

    def __init__(self) -> None:
        self._ends: deque[float] = deque(maxlen=CAPTURED_STEPS + 1)
        self._step, self._captures, self._captured_until = 0, 1, FIRST_STEP + CAPTURED_STEPS
        self._captured_pace = self._quiet_from = 0.0
        self._was_disturbed = False

    def steps_to_capture(self, are_steps_costly: bool) -> int:
        """Call at the end of each step. Mostly it returns 0. Costly steps are captured again only if they change."""
        self._step += 1
        if self._captures >= _MAX_CAPTURES or (self._step > _LAST_STEP_OF_WARM_UP and not self._was_disturbed):
            return 0
        self._ends.append(now := time.perf_counter())
        steps = [after - before for before, after in pairwise(self._ends)]
        if self._step == FIRST_STEP:
            self._captured_pace, self._was_disturbed = median(steps), sum(steps) < _DISTURBED_SECONDS
        if self._step <= self._captured_until:
            self._quiet_from = now + _DISTURBED_SECONDS
            return 0
        # Workers that deliver in bursts make single steps fast, so all of the latest must be.
        is_faster = max(steps) < min(_FASTER * self._captured_pace, self._captured_pace - _MIN_CHANGE_SECONDS)
        if not (is_faster or (self._was_disturbed and now >= self._quiet_from and not are_steps_costly)):
            return 0
        self._captured_pace, self._was_disturbed = median(steps), now < self._quiet_from
        # Short steps get few stack samples each.
        count = CAPTURED_STEPS * (2 if self._captured_pace < _SHORT_STEP_SECONDS else 1)
        self._captures, self._captured_until = self._captures + 1, self._step + STEPS_AHEAD + count
        return count
