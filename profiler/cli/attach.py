"""`profiler attach`: the costliest lines of a job that is already running, and need never have imported us."""

import contextlib
import math
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Annotated

import typer

from profiler.cli.shared import Json, print_json, progress_bar, warn
from profiler.common.errors import PlatformError, ProfilerError


def command(
    pid: Annotated[int, typer.Argument(metavar="PID", min=1, help="The job's process, or its launcher's.")],
    seconds: Annotated[float, typer.Option(help="How long to sample. Ctrl-C ends it sooner.")] = 10,
    as_json: Json = False,
) -> None:
    """Sample a running job and its children from outside, without changing it."""
    if sys.platform != "linux":
        raise PlatformError(f"Attaching to a job needs Linux, and this is {sys.platform}.")
    if not 0 < seconds < math.inf:
        raise ProfilerError(f"--seconds cannot be {seconds:g}: use a number above 0.")

    import psutil

    from profiler.attach.refusals import no_such_process
    from profiler.attach.sampling import JobSampler

    try:
        root = psutil.Process(pid)
    except (psutil.Error, OverflowError):
        raise ProfilerError(no_such_process(pid)) from None
    with _stop_on_signals() as should_stop, progress_bar("Sampling") as progress:
        processes = JobSampler(root, seconds).run(should_stop, progress)
    if not processes:
        raise ProfilerError(no_such_process(pid))

    from profiler.attach.answer import answer_for
    from profiler.attach.terminal import render_attached
    from profiler.report.console import new_console

    answer = answer_for(processes)
    for warning in answer.warnings:
        warn(warning)
    if as_json:
        print_json(answer)
    else:
        render_attached(answer, new_console())


@contextlib.contextmanager
def _stop_on_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether Ctrl-C or SIGTERM has come. They then end the sampling, and not us."""
    received: list[int] = []
    previous = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield lambda: bool(received)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
