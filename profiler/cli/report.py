"""`profiler report`: write the analysis of a path as one HTML file."""

from typing import Annotated

import typer

from profiler.cli.shared import TracePath, analyse_and_warn, warn_if_outdated, write_output
from profiler.common.errors import ProfilerError
from profiler.common.urls import set_credentials_aside

_TRACE_SUFFIXES = (".json", ".gz")


def command(
    path: TracePath,
    output: Annotated[
        str, typer.Option("--output", "-o", callback=set_credentials_aside, help="The HTML file to write.")
    ] = "report.html",
) -> None:
    """Write one self-contained HTML file, to open anywhere or attach to a bug report."""
    from profiler.report import html

    if output.endswith(_TRACE_SUFFIXES):
        raise ProfilerError(f"{output} is named like a trace, and a report is HTML. Choose a name that ends in .html.")
    summary = analyse_and_warn(path)
    warn_if_outdated(path, summary)
    page = html.render(summary)
    write_output(output, html.KIND, inputs=[path], write=lambda file: file.write(page.encode()))
