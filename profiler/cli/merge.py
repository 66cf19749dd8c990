"""`profiler merge`."""

from typing import Annotated

import typer

from profiler.analysis.loading.captures import latest_at
from profiler.cli.shared import TracePath, analyse_and_warn, tell, write_output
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

    latest = latest_at(path, analyse_and_warn(path))
    if (capture := latest.capture) is None:
        raise ProfilerError(f"{path} holds no trace with a timeline. Give a trace file or a capture folder.")
    for note in filter(None, (latest.notes.get("capture"), latest.outdated.get("capture"))):
        tell(note)
    for rank in capture.ranks:
        if not file_systems.exists(rank.trace) and file_systems.exists(summary_beside(rank.trace)):
            raise ProfilerError(
                f"{rank.trace} has been deleted. Put it back, or delete {summary_beside(rank.trace)} too to merge the "
                "other ranks."
            )
    if len(capture.ranks) > 1 and any(rank.wait_us is None for rank in capture.ranks):
        tell("warning: some ranks share no collective with the others, so they keep their hosts' clocks.")
    write_output(
        output,
        merged_trace.KIND,
        [path, *(rank.trace for rank in capture.ranks)],
        lambda file: merged_trace.render(capture, file, compress=output.endswith(".gz")),
    )
    tell("Open it at https://ui.perfetto.dev")
