"""What this process is to the job of `profiler run` that it belongs to: the script's own, or one of its helpers."""

import contextlib
import json
import multiprocessing
import os
import signal
from pathlib import Path

from msgspec.structs import replace

from profiler.capture.private.exit_and_fork import has_inherited_process_group
from profiler.capture.private.roles import find_role, is_ray_worker
from profiler.common.helper_process import HelperProcess, arguments_to_call_main
from profiler.records.attempt import Launch
from profiler.records.journal_notes import ENDED_BY_THE_JOB, GOT_SIGTERM, JobDescription
from profiler.records.script import ScriptFile, inherited_script, link_run

_script_watchers: list[HelperProcess] = []
"""This process never waits for the one that it has started, and keeps it here so that its socket stays open."""


def with_role(launch: Launch) -> Launch:
    """Return the launch with this process's role, and with its place under `profiler run`."""
    launch = replace(launch, role=find_role())
    script = inherited_script()
    if script is None:
        return launch
    return replace(launch, script_id=script.id, is_helper=not script.is_this_process, is_ray_worker=is_ray_worker())


def join_job(job: JobDescription) -> None:
    """Tell the control folder which script this run belongs to. The first helper has the script watched."""
    script = inherited_script()
    if script is None:
        return
    control = Path(job.dynamic_param.config_path)
    link_run(control, job.run, job.launch)
    can_watch = job.launch.is_helper and script.is_on_this_host and not script.has_returned
    if can_watch and ScriptFile(control, script.id).create(script.role):
        arguments = arguments_to_call_main("profiler.watcher.script", json.dumps(str(control)))
        with contextlib.suppress(OSError):  # The run's own watcher says what is wrong.
            _script_watchers.append(HelperProcess(arguments))


def is_no_rank(has_process_group: bool) -> bool:
    """Return whether this is a helper from multiprocessing that has made no process group of its own.

    A rank's rollout worker inherits that rank's variables, and by a fork its process group too.
    """
    script = inherited_script()
    if script is None or script.is_this_process or multiprocessing.parent_process() is None:
        return False
    return not has_process_group or has_inherited_process_group()


def reason_for_sigterm() -> str:
    """Return why a capture is cut short by the SIGTERM that has just come."""
    script = inherited_script()
    if script and script.has_signalled(os.getpid(), signal.SIGTERM):
        return ENDED_BY_THE_JOB
    return GOT_SIGTERM
