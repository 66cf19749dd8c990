"""Find the job that a control folder belongs to."""

from pathlib import Path
from typing import Annotated

import typer

from profiler.errors import ProfilerError
from profiler.store.control import JobChannel, find_jobs

ControlFolder = Annotated[
    Path, typer.Argument(metavar="DIR", help="The job's control folder (dynamic_param.config_path), or its save_path.")
]
JobName = Annotated[str | None, typer.Option("--job", help="The run name, if several jobs share the folder.")]
_JOBS_CHECKED = 16


def running_jobs(folder: Path, name: str | None) -> list[JobChannel]:
    jobs = [job for job in find_jobs(folder.expanduser()) if name in (None, job.run)]
    return [job for job in jobs[-_JOBS_CHECKED:] if any(seen.alive for seen in job.read_statuses().values())]


def choose_job(folder: Path, name: str | None, must_be_running: bool) -> JobChannel:
    jobs = [job for job in find_jobs(folder.expanduser()) if name in (None, job.run)]
    if len(jobs) == 1 and not must_be_running:
        return jobs[0]
    running = running_jobs(folder, name)
    if len(running) > 1:
        raise ProfilerError(
            f"Several jobs are listening in {folder}: {', '.join(job.run for job in running)}. Choose one with --job."
        )
    if not jobs or (must_be_running and not running):
        cause = (
            f"The last one, {jobs[-1].run}, has stopped or gone silent."
            if jobs
            else "Give the folder in dynamic_param.config_path of a job with profile_type: dynamic or the monitor."
        )
        raise ProfilerError(f"No job is listening in {folder}. {cause}")
    return (running or jobs)[-1]
