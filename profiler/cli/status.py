"""`profiler status`."""

import contextlib
import gc
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from profiler.analysis.loading.job_status import JobStatus, read_job_status, status_before_start
from profiler.cli.shared import ControlFolder, Gate, JobName, Json, choose_job, leave, print_json, running_jobs, tell
from profiler.common.errors import ProfilerError, describe
from profiler.records.control import find_starting
from profiler.report import status_terminal
from profiler.report.console import new_console
from profiler.storage.outputs import OutputKind, open_output

_METRICS = OutputKind("a file of our metrics", rb"# HELP step_profiler_")
_WATCH_SECONDS, _FIRST_ATTEMPTS = 2.0, 15
_ADDRESS = re.compile(r"(?:\[?([^/]*?)\]?:)?(\d+)")


def command(
    folder: ControlFolder,
    job: JobName = None,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit 1 unless the job is well, or has finished.")] = False,
    prometheus: Annotated[
        str | None,
        typer.Option(metavar="FILE|[HOST:]PORT", help="Write metrics to a file, or serve them. HOST is 127.0.0.1."),
    ] = None,
) -> None:
    """Say what is wrong with a running job, and show each rank's step, speed and state."""

    is_served = bool(prometheus and _ADDRESS.fullmatch(prometheus))
    read = _Follower(folder, job, goes_on=watch or is_served).read
    status = _once_there(read) if watch else read()
    if prometheus and (address := _ADDRESS.fullmatch(prometheus)):
        _serve(read, address[1] or "127.0.0.1", int(address[2]))
        if not watch:
            threading.Event().wait()
    with contextlib.ExitStack() as at_the_end:
        if watch and prometheus and not is_served:
            # Nothing will bring the file up to date any more, so it must not go on saying that the job is healthy.
            for number in (signal.SIGTERM, signal.SIGHUP) if hasattr(signal, "SIGHUP") else ():
                signal.signal(number, lambda number, _: sys.exit(128 + number))
            at_the_end.callback(lambda: _write(_unwatched(status), prometheus))
        while True:
            if prometheus and not is_served:
                _write(status, prometheus)
            _show(status, as_json, clears=watch)
            if check and status.state == "ended":
                leave(Gate.CANNOT_TELL, "--check cannot tell, since the job's exit status is not known.")
            if check and not status.is_well:
                raise typer.Exit(1)
            if check and status.has_unreadable_record:
                leave(Gate.CANNOT_TELL, "--check cannot tell, since a rank's record cannot be read.")
            if not watch:
                return
            time.sleep(_WATCH_SECONDS)
            status = read()


def _once_there(read: Callable[[], JobStatus]) -> JobStatus:
    """A watch is often started together with its job, which has yet to import torch."""
    for attempt in range(_FIRST_ATTEMPTS):
        try:
            return read()
        except ProfilerError as error:
            if not attempt:
                tell(f"{describe(error)} Waiting half a minute for one.")
            time.sleep(_WATCH_SECONDS)
    return read()


class _Follower:
    """It stays with a job while that runs, and then goes on to the one that has taken its place."""

    def __init__(self, folder: Path, name: str | None, goes_on: bool) -> None:
        self._folder, self._name, self._goes_on = folder.expanduser(), name, goes_on
        self._followed: str | None = None

    def read(self) -> JobStatus:
        # A large job's records are millions of objects without cycles, and collecting would double the time.
        gc.disable()
        try:
            status = self._read()
        except (ProfilerError, OSError) as error:
            if self._followed is None:
                raise
            return JobStatus(self._followed, "silent", describe(error))
        finally:
            gc.enable()
        self._followed = status.job
        return status

    def _read(self) -> JobStatus:
        starting = [] if self._name else find_starting(self._folder)
        running = running_jobs(self._folder, self._name) if starting or self._goes_on else []
        if starting and not running:
            return status_before_start(starting)
        if running and self._goes_on:
            return read_job_status(next((job for job in running if job.run == self._followed), running[-1]))
        return read_job_status(choose_job(self._folder, self._name, must_be_running=False))


def _unwatched(status: JobStatus) -> JobStatus:
    return JobStatus(status.job, "silent", "") if status.state in ("starting", "running") else status


def _show(status: JobStatus, as_json: bool, clears: bool) -> None:
    if as_json:
        keys = ("job", "state", "verdict", "ranks", "findings", "warnings", "mfu", "wall_clock")
        print_json({key: getattr(status, key) for key in keys})
    else:
        with new_console() as console:  # All at once, so that the screen does not flicker.
            if clears:
                console.clear()
            status_terminal.render(status, console)
    sys.stdout.flush()


def _serve(read: Callable[[], JobStatus], host: str, port: int) -> None:
    from prometheus_client import start_http_server

    from profiler.report.prometheus import registry_of

    try:
        server, _ = start_http_server(port, host, registry_of(read))
    except (OSError, OverflowError) as error:
        raise ProfilerError(f"Cannot serve on {host}:{port} ({error}). Choose another port or host.") from None
    tell(f"Serving metrics at http://{host}:{server.server_port}/metrics until Ctrl-C.")


def _write(status: JobStatus, path: str) -> None:
    from prometheus_client import generate_latest

    from profiler.report.prometheus import registry_of

    try:
        with open_output(path, _METRICS) as file:
            file.write(generate_latest(registry_of(lambda: status)))
    except OSError as error:
        raise ProfilerError(
            f"Cannot write {path} ({error.strerror}). Give a file in a folder that you can write to."
        ) from None
