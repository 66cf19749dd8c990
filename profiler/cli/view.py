"""`profiler view`: serve a path in TensorBoard, with our tab."""

import os
import threading
from typing import Annotated

import typer

from profiler.cli.shared import print_stderr
from profiler.common.errors import ProfilerError
from profiler.common.urls import is_url
from profiler.storage import file_systems

LOOPBACK = "127.0.0.1"


def command(
    path: Annotated[str, typer.Argument(help="A save_path, a capture folder or a trace file.")],
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default, the first free one from 6006.")
    ] = None,
) -> None:
    """Start TensorBoard with our tab, on this machine's loopback address."""
    from tensorboard import default, program

    from profiler.report.tensorboard_tab import StepProfilerPlugin

    logdir = file_systems.absolute(path)
    if not is_url(logdir) and not os.path.exists(logdir):
        raise ProfilerError(f"{logdir} does not exist. Give the job's save_path.")
    # Of the installed plugins only ours is loaded, since torch-tb-profiler's would start loading every trace.
    board = program.TensorBoard(plugins=[StepProfilerPlugin, *default.get_static_plugins()])
    board.configure(argv=["tensorboard"], logdir=logdir, host=LOOPBACK, port=port, load_fast="false")
    try:
        address = board.launch()
    except program.TensorBoardServerException as error:
        raise ProfilerError(f"{error.msg}. Choose another with --port.") from None
    print(f"{address}#{StepProfilerPlugin.plugin_name}", flush=True)
    print_stderr("Press Ctrl-C to stop.")
    # The server runs on a thread of its own.
    threading.Event().wait()
