"""`profiler merge`: write the traces of all ranks of the latest capture into one file for Perfetto."""

from typing import Annotated

import typer

from profiler.analysis.loading.captures import latest_at
from profiler.analysis.summary import CaptureSummary
from profiler.cli.shared import TracePath, analyse_and_warn, print_stderr, warn, write_output
from profiler.common.errors import ProfilerError
from profiler.common.urls import set_credentials_aside
from profiler.storage import file_systems
from profiler.storage.discovery import summary_beside


def command(
    path: TracePath,
    output: Annotated[
        str,
        typer.Option(
            "--output",
            "-o",
            callback=set_credentials_aside,
            help="The file to write. A name ending in .gz is compressed.",
        ),
    ] = "merged.json.gz",
) -> None:
    """Put all ranks on one timeline for Perfetto, with clocks aligned on collectives."""
    from profiler.report import merged_trace

    capture = _choose_capture(path)
    _require_traces(capture)
    if len(capture.ranks) > 1 and any(rank.wait_us is None for rank in capture.ranks):
        warn("some ranks share no collective with the others, so they keep their hosts' clocks.")
    traces = [rank.trace for rank in capture.ranks]
    write_output(
        output,
        merged_trace.KIND,
        inputs=[path, *traces],
        write=lambda file: merged_trace.render(capture, file, compress=output.endswith(".gz")),
    )
    print_stderr("Open it at https://ui.perfetto.dev")


def _choose_capture(path: str) -> CaptureSummary:
    """Return the latest capture at `path`, and say so if there are several or it is an earlier run's."""
    latest = latest_at(path, analyse_and_warn(path))
    if latest.capture is None:
        raise ProfilerError(f"{path} holds no trace with a timeline. Give a trace file or a capture folder.")
    if "capture" in latest.notes:
        print_stderr(latest.notes["capture"])
    if "capture" in latest.outdated:
        print_stderr(latest.outdated["capture"])
    return latest.capture


def _require_traces(capture: CaptureSummary) -> None:
    """Raise ProfilerError for a rank of which only the stored summary is left, since that has no events."""
    for rank in capture.ranks:
        summary = summary_beside(rank.trace)
        if not file_systems.exists(rank.trace) and file_systems.exists(summary):
            raise ProfilerError(
                f"{rank.trace} has been deleted. Put it back, or delete {summary} too to merge the other ranks."
            )
