"""Bound what the defaults of `profiler run` cost a job that has many helpers, such as rollout workers.

Each process that is monitored has a watcher, and each capture takes memory and a worker process. Helpers with one role
do the same work, so a few stand for all. They take numbered places in the script's folder of notes, each a link to
the id of its process. No helper ever waits for another.
"""

import contextlib
import hashlib
import os
import time
from dataclasses import replace
from pathlib import Path

from profiler.capture.position import find_position
from profiler.capture.private.exit_and_fork import ProcessHooks, ended_note, error_at_exit
from profiler.capture.private.roles import find_role
from profiler.common.helper_process import is_running
from profiler.common.host import spare_bytes
from profiler.common.logs import log
from profiler.config.schema import ProfilerConfig
from profiler.records.script import Script, ScriptStatus, inherited_script, note_failed_helper

# Two captures show whether helpers differ. More would only repeat them, and all at the same moment.
_MAX_CAPTURED = 2
# A helper that is monitored takes about 50 MB more, with its watcher.
_MAX_MONITORED_AT_ONCE = 8
# On a host with less memory left than this, only the helpers that are captured are monitored.
_MIN_SPARE_BYTES = 2_000_000_000
# A pool may start a process for each short task, and starting a watcher takes a core for a third of a second. After
# this many places, there is a new one only in each such interval.
_FIRST_PLACES = 16
_SECONDS_PER_LATER_PLACE = 30
_PLACES_FOLDER = "places"
_LEFT_OUT_NOTE = "left-out"


def config_within_budget(config: ProfilerConfig) -> ProfilerConfig:
    """Return the config of this helper: as it is, without captures unless they are asked for, or turned off.

    The ranks of a process group are all profiled, since the one that is left out could be the slow one.
    """
    script = inherited_script()
    if script is None or not config.enable or find_position().world_size > 1:
        return config
    role = find_role()
    try:
        place = _take_place(script, role)
    except OSError:
        return config  # The script has ended, or runs on another host.
    if place is None:
        control = Path(config.dynamic_param.config_path)
        ProcessHooks(at_exit=lambda: _note_exception(script, role, control), in_child=lambda: None)
        return replace(config, enable=False)
    if place < _MAX_CAPTURED:
        return config
    return replace(config, profile_type="dynamic", monitor=replace(config.monitor, max_captures=0))


def _take_place(script: Script, role: str) -> int | None:
    """Return this process's number among the monitored helpers of its role, or None if there is no room for it."""
    folder = Path(script.notes_folder, f"{_PLACES_FOLDER}-{hashlib.sha256(role.encode()).hexdigest()}")
    folder.mkdir(exist_ok=True)
    place_count = _FIRST_PLACES + int((time.time() - script.began_at) / _SECONDS_PER_LATER_PLACE)
    max_running = _MAX_MONITORED_AT_ONCE if spare_bytes(1) >= _MIN_SPARE_BYTES else _MAX_CAPTURED
    running_count = 0
    for place in range(place_count):
        if _link_to_this_process(folder / str(place)):
            return place
        holder = int(os.readlink(folder / str(place)))
        if holder == os.getpid():
            return place  # Its profiler starts again, to count other steps.
        running_count += is_running(holder)
        if running_count >= max_running:
            break
    if _link_to_this_process(folder / _LEFT_OUT_NOTE):
        log.info("Many processes run %s. Some stand for all, and the others are not profiled.", role)
    return None


def _note_exception(script: Script, role: str, control: Path) -> None:
    """Tell the job if an exception is ending this helper, which has no watcher to do so."""
    with contextlib.suppress(Exception):
        ended = ended_note("", error_at_exit(), at=0, knows_exit_status=True)
        failure = ended.failure
        # A handler of SIGTERM exits too, and a helper loses its pipe once the script has ended.
        if ended.ending == "failed" and failure and failure.error != "SystemExit" and not script.has_returned:
            status = ScriptStatus(role, ended.ending, ended.reason, failure.where, is_helper=True)
            note_failed_helper(control, script.id, status)


def _link_to_this_process(path: Path) -> bool:
    """Make the link, and return False if another process has made it first."""
    try:
        path.symlink_to(str(os.getpid()))
    except FileExistsError:
        return False
    return True
