"""`profiler report`."""

from typing import Annotated

import typer

from profiler.cli.shared import TracePath, analyse_and_warn
from profiler.errors import ProfilerError
from profiler.store import places


def command(
    path: TracePath,
    output: Annotated[str, typer.Option("--output", "-o", help="The HTML file to write.")] = "report.html",
) -> None:
    """Write one self-contained HTML file, to open anywhere or attach to a bug report."""
    from profiler.report import html

    if output.endswith((".json", ".gz")):
        raise ProfilerError(f"{output} is named like a trace, and a report is HTML. Choose a name that ends in .html.")
    page = html.render(analyse_and_warn(path))
    try:
        places.write_bytes(places.absolute(output), page.encode())
    except OSError as error:
        raise ProfilerError(
            f"Cannot write {output} ({error.strerror or error}). Choose another file with --output."
        ) from None
    print(output)
