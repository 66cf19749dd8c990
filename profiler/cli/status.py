"""`profiler status`: show the state of a running job, once or continually, as text, JSON or Prometheus metrics."""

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

import msgspec
import typer

from profiler.analysis.loading.job_status import JobStatus, read_whole_status
from profiler.analysis.loading.starting_status import status_before_start, takes_precedence
from profiler.cli.shared import (
    ControlFolder,
    Gate,
    JobName,
    Json,
    choose_whole_job,
    exit_with,
    print_json,
    print_stderr,
    running_jobs,
)
from profiler.common.errors import ProfilerError, describe
from profiler.records.starting import find_starting
from profiler.report import status_terminal
from profiler.report.console import new_console
from profiler.storage.outputs import OutputKind, open_output

_WATCH_SECONDS = 2.0
# --watch looks this many times for a job that is not there yet, which takes half a minute.
_FIRST_READ_ATTEMPTS = 15
_ADDRESS = re.compile(r"(?:\[?(?P<host>[^/]*?)\]?:)?(?P<port>\d+)")
_DEFAULT_HOST = "127.0.0.1"
_METRICS_FILE = OutputKind("a file of our metrics", rb"# HELP step_profiler_")
_JSON_FIELDS = (
    "job",
    "state",
    "verdict",
    "ranks",
    "findings",
    "warnings",
    "mfu",
    "wall_clock",
    "requests",
    "stands_still",
)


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
    address = _ADDRESS.fullmatch(prometheus) if prometheus else None
    metrics_file = None if address else prometheus
    reader = _StatusReader(folder, job, follows_restarts=watch or address is not None)
    status = _wait_for_first_status(reader) if watch else reader.read()
    if address:
        _serve_metrics(reader.read, address["host"] or _DEFAULT_HOST, int(address["port"]))
        if not watch:
            threading.Event().wait()
    with contextlib.ExitStack() as at_exit:
        if watch and metrics_file:
            # Once nothing brings the file up to date any more, it must not go on saying that the job is healthy.
            _raise_on_signals()
            at_exit.callback(lambda: _write_metrics(_as_unwatched(status), metrics_file))
        while True:
            if metrics_file:
                _write_metrics(status, metrics_file)
            _print_status(status, as_json, clears_screen=watch)
            if check:
                _exit_unless_well(status)
            if not watch:
                return
            time.sleep(_WATCH_SECONDS)
            status = reader.read()


class _StatusReader:
    """Reads the status of the job in a control folder.

    With `follows_restarts`, it stays with a job while that runs, and then goes on to the one that has taken its place.
    """

    def __init__(self, folder: Path, name: str | None, follows_restarts: bool) -> None:
        self._folder = folder.expanduser()
        self._name = name
        self._follows_restarts = follows_restarts
        self._followed_run: str | None = None

    def read(self) -> JobStatus:
        """Return the status. Once a job has been read, an error is reported as that job having gone silent."""
        # A large job's records are millions of objects without cycles, and collecting would double the time.
        gc.disable()
        try:
            status = self._choose_and_read()
        except (ProfilerError, OSError) as error:
            if self._followed_run is None:
                raise
            return JobStatus(self._followed_run, "silent", describe(error))
        finally:
            gc.enable()
        self._followed_run = status.job
        return status

    def _choose_and_read(self) -> JobStatus:
        starting = [] if self._name else find_starting(self._folder)
        running = []
        if starting or self._follows_restarts:
            running = running_jobs(self._folder, self._name)
        if takes_precedence(starting, [channel for job in running for channel in job.channels]):
            return status_before_start(starting)
        if running and self._follows_restarts:
            followed = next((job for job in running if job.has_run(self._followed_run)), running[-1])
            return read_whole_status(followed)
        return read_whole_status(choose_whole_job(self._folder, self._name, must_be_running=False))


def _wait_for_first_status(reader: _StatusReader) -> JobStatus:
    """Read until there is a job. A watch is often started together with its job, which has yet to import torch."""
    for attempt in range(_FIRST_READ_ATTEMPTS):
        try:
            return reader.read()
        except ProfilerError as error:
            if attempt == 0:
                print_stderr(f"{describe(error)} Waiting half a minute for one.")
            time.sleep(_WATCH_SECONDS)
    return reader.read()


def _raise_on_signals() -> None:
    """Turn SIGTERM and SIGHUP into SystemExit, so that cleanup runs. Windows has no SIGHUP, and is left as it is."""
    if hasattr(signal, "SIGHUP"):
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda received, _frame: sys.exit(128 + received))


def _as_unwatched(status: JobStatus) -> JobStatus:
    """Return the status to leave behind when the watch ends, in which a job that still runs counts as silent."""
    if status.state in ("starting", "running"):
        return JobStatus(status.job, "silent", "")
    return status


def _exit_unless_well(status: JobStatus) -> None:
    if status.state == "ended":
        exit_with(Gate.CANNOT_TELL, "--check cannot tell, since the job's exit status is not known.")
    if not status.is_well:
        raise typer.Exit(int(Gate.FAILS))
    if status.has_unreadable_record:
        exit_with(Gate.CANNOT_TELL, "--check cannot tell, since a rank's record cannot be read.")


def _print_status(status: JobStatus, as_json: bool, clears_screen: bool) -> None:
    if as_json:
        runs = [_run_fields(run) for run in status.runs or [status] if run.ranks]
        fields = {field: getattr(status, field) for field in _JSON_FIELDS}
        print_json(fields | msgspec.structs.asdict(status.lines) | {"runs": runs})
    else:
        # Inside `with`, the console writes everything at once, so that the screen does not flicker.
        with new_console() as console:
            if clears_screen:
                console.clear()
            status_terminal.render(status, console)
    sys.stdout.flush()


def _run_fields(run: JobStatus) -> dict[str, object]:
    return {"name": run.job, "role": run.role, "state": run.state, "verdict": run.verdict, "findings": run.findings}


def _serve_metrics(read_status: Callable[[], JobStatus], host: str, port: int) -> None:
    """Start the server on a thread of its own, and return."""
    from prometheus_client import start_http_server

    from profiler.report.prometheus import registry_of

    try:
        server, _ = start_http_server(port, host, registry_of(read_status))
    except (OSError, OverflowError) as error:
        raise ProfilerError(f"Cannot serve on {host}:{port} ({error}). Choose another port or host.") from None
    print_stderr(f"Serving metrics at http://{host}:{server.server_port}/metrics until Ctrl-C.")


def _write_metrics(status: JobStatus, path: str) -> None:
    from prometheus_client import generate_latest

    from profiler.report.prometheus import registry_of

    try:
        with open_output(path, _METRICS_FILE) as file:
            file.write(generate_latest(registry_of(lambda: status)))
    except OSError as error:
        raise ProfilerError(
            f"Cannot write {path} ({error.strerror}). Give a file in a folder that you can write to."
        ) from None
