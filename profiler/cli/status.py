"""`profiler status`."""

import gc
import re
import sys
import threading
import time
from collections.abc import Callable
from typing import Annotated

import typer

from profiler.analysis.loading.job_status import JobStatus, read_job_status
from profiler.cli.gate import Gate, leave
from profiler.cli.jobs import ControlFolder, JobName, choose_job
from profiler.cli.shared import Json, print_json, tell
from profiler.errors import ProfilerError
from profiler.report import status_terminal
from profiler.report.console import new_console
from profiler.store.outputs import OutputKind, open_output

_METRICS = OutputKind("a file of our metrics", rb"# HELP step_profiler_")
_WATCH_SECONDS = 2.0
_ADDRESS = re.compile(r"(?:\[?([^/]*?)\]?:)?(\d+)")


def command(
    folder: ControlFolder,
    job: JobName = None,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date, until Ctrl-C.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit 1 on a hang, a silent rank or a straggler.")] = False,
    prometheus: Annotated[
        str | None,
        typer.Option(metavar="FILE|[HOST:]PORT", help="Write metrics to a file, or serve them. HOST is 127.0.0.1."),
    ] = None,
) -> None:
    """Say what is wrong with a running job, and show each rank's step, speed and state."""

    def read() -> JobStatus:
        # A large job's records are millions of objects without cycles, and collecting would double the time.
        gc.disable()
        try:
            return read_job_status(choose_job(folder, job, must_be_running=False))
        finally:
            gc.enable()

    status, console = read(), new_console()
    if prometheus and (address := _ADDRESS.fullmatch(prometheus)):
        _serve(read, address[1] or "127.0.0.1", int(address[2]))
        if not watch:
            threading.Event().wait()
        prometheus = None
    while True:
        if prometheus:
            _write(status, prometheus)
        if as_json:
            print_json({key: getattr(status, key) for key in ("job", "verdict", "ranks", "findings", "warnings")})
        else:
            with console:  # All at once, so that the screen does not flicker.
                if watch:
                    console.clear()
                status_terminal.render(status, console)
        sys.stdout.flush()
        if check and not status.is_well:
            raise typer.Exit(1)
        if check and status.has_unreadable_record:
            leave(Gate.CANNOT_TELL, "--check cannot tell, since a rank's record cannot be read.")
        if not watch:
            return
        time.sleep(_WATCH_SECONDS)
        status = read()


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
