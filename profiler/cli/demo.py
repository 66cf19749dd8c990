"""`profiler demo`."""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from profiler.cli.shared import tell
from profiler.common.errors import ProfilerError, require_linux
from profiler.storage.file_systems import require_writable

WORLD_SIZE = 2


def command(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the traces.")] = Path("profiling-demo"),
) -> None:
    """Train a small transformer on two ranks, one with a slow data loader, and find that rank."""
    from profiler.analysis.loading.collect import analyse
    from profiler.report import console, terminal

    require_linux()
    require_writable(output, "--output")
    earlier = set(output.glob("*_step*"))
    tell("Training a small transformer on two ranks. One of them has a slow data loader.")
    _train(output)
    captures = sorted(set(output.glob("*_step*")) - earlier)
    if not captures:
        raise ProfilerError("The demo job wrote no trace. Its messages above say why.")
    summary, screen = analyse(captures[-1]), console.new_console()
    terminal.render(summary, screen)
    console.say(screen, f"Report:      {captures[-1] / 'meta' / 'report.html'}")
    console.say(screen, f"TensorBoard: {shlex.quote(_command_name())} view {shlex.quote(str(output))}")
    capture = summary.captures[0]
    late = next((one for one in capture.findings if one.id == "straggler"), None)
    answer = f"{late.message} Fix: {late.advice} {late.saving}" if late else capture.verdict
    console.say(screen, f"Answer:      {answer}", "bold")


def _command_name() -> str:
    return (
        os.path.relpath(sys.argv[0])
        if Path(sys.argv[0]).name == "profiler" and Path(sys.argv[0]).is_relative_to(Path.cwd())
        else "profiler"
    )


def _train(output: Path) -> None:
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback,
        "KINETO_LOG_LEVEL": "6",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    with tempfile.TemporaryDirectory() as meeting_place:
        arguments = [
            sys.executable,
            "-m",
            "profiler.cli.demo_job",
            str(output),
            f"{meeting_place}/store",
            str(WORLD_SIZE),
        ]
        ranks = [subprocess.Popen([*arguments, str(rank)], env=environment) for rank in range(WORLD_SIZE)]
        try:
            while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
                time.sleep(0.1)
        finally:
            for rank in ranks:
                rank.terminate()
                rank.wait()
    if any(statuses):
        raise ProfilerError("The demo job failed. Its messages above say why.")
