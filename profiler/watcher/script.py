"""Watch the script of `profiler run`, and tell a helper that its job has ended from one that has failed.

A script that only hands out work has no run, and so no watcher of its own. Yet the job lasts as long as it does, and
ends as it does. So its first helper starts this module as a small process, which keeps the script's status fresh.
"""

import contextlib
import json
import os
import select
import signal
import time
from pathlib import Path

from profiler.common.helper_process import is_running
from profiler.records.journal_notes import ENDED_BY_THE_JOB, Ended, JobDescription
from profiler.records.script import HEARTBEAT_SECONDS, Script, ScriptFile, ScriptStatus, inherited_script
from profiler.watcher.job_process import JobProcess, Process

# A scheduler signals all of a job's processes at once. A script that lives this much longer was not among them.
_SURVIVAL_SECONDS = 1.0
_POLL_SECONDS = 0.05
# Without a pidfd, nothing wakes us when the script ends, so we look this often.
_LOOK_SECONDS = 0.25
# ray.kill() makes an actor exit with this status, and so does Ray's handler of SIGTERM.
_RAY_EXIT_CODE = 1
# A helper gets one of these errors from its queue or its pipe once the script has gone.
_LOST_PARENT_ERRORS = ("EOFError", "BrokenPipeError", "ConnectionResetError", "ConnectionRefusedError")


class Dismissal:
    """Recognises the end of a helper that its own job no longer needs, which is no failure."""

    def __init__(self, job: JobDescription, process: Process, script: Script | None) -> None:
        self._job = job
        self._process = process
        self._script = script if script and script.is_on_this_host and job.launch.is_helper else None
        self._oom_kills = process.oom_kills() if self._script else None

    def judge(self, ended: Ended) -> Ended:
        """Return the end as it is, or as a finish if the job has ended this helper."""
        if self._script and ended.ending != "finished" and self._was_dismissed(self._script, ended):
            return Ended(ENDED_BY_THE_JOB, ended.at)
        return ended

    def _was_dismissed(self, script: Script, ended: Ended) -> bool:
        if ended.failure and ended.failure.error in _LOST_PARENT_ERRORS:
            return script.has_returned
        if self._job.launch.is_ray_worker:
            return self._ends_as_by_ray(ended) and _survives(script)
        if self._job.world_size > 1:
            return False  # A launcher ends its ranks when one has failed, or when it is stopped itself.
        if script.has_signalled(self._job.process, signal.SIGKILL):
            return ended.was_killed and ended.ending != "failed"
        if script.has_signalled(self._job.process, signal.SIGTERM):
            return _may_be_from_sigterm(ended)
        return ended.got_sigterm and _survives(script)

    def _ends_as_by_ray(self, ended: Ended) -> bool:
        """Ray ends its workers from a process of its own, so only the manner of the end tells."""
        status = ended.wait_status
        if status is not None and os.WIFEXITED(status):
            return os.WEXITSTATUS(status) == _RAY_EXIT_CODE
        if ended.was_killed and not ended.got_sigterm:
            return ended.ending != "failed" and self._process.oom_kills() == self._oom_kills
        return _may_be_from_sigterm(ended)


def _may_be_from_sigterm(ended: Ended) -> bool:
    """Return whether the end fits SIGTERM, or a handler of it that exits. A crash just before it does not."""
    if ended.was_killed:
        return ended.got_sigterm or ended.wait_status is None
    return ended.ending != "failed" or ended.failure is None or ended.failure.error == "SystemExit"


def _survives(script: Script) -> bool:
    """Return whether the script lives on after its helper, or comes to its end by itself."""
    deadline = time.monotonic() + _SURVIVAL_SECONDS
    while not script.has_returned and time.monotonic() < deadline:
        if not is_running(script.pid):
            return script.has_returned
        time.sleep(_POLL_SECONDS)
    return True


def main(control_folder_json: str) -> None:
    """Touch the script's status for as long as it runs. If it dies without saying so, write how."""
    script = inherited_script()
    if script is None:
        return
    file = ScriptFile(Path(json.loads(control_folder_json)), script.id)
    pidfds = []
    with contextlib.suppress(OSError, AttributeError):  # Before Linux 5.3, or where a container refuses it.
        pidfds.append(os.pidfd_open(script.pid))
    process = JobProcess(script.pid, pidfds[0] if pidfds else None)
    touched_at = 0.0
    while is_running(script.pid):
        if time.monotonic() - touched_at >= HEARTBEAT_SECONDS and not process.is_suspended():
            touched_at = time.monotonic()
            with contextlib.suppress(OSError):
                os.utime(file.path)
        select.select(pidfds, [], [], HEARTBEAT_SECONDS if pidfds else _LOOK_SECONDS)

    status = file.read()
    if status and not status.ending and (death := process.death(time.monotonic_ns())):
        with contextlib.suppress(OSError):
            file.end(ScriptStatus(script.role, death.ending, death.reason))
