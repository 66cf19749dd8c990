"""`profiler demo`: run the small job in `demo_job.py` on two ranks, and print what the profiler finds in it."""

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

from profiler.cli.shared import print_stderr
from profiler.common.errors import ProfilerError, require_linux
from profiler.storage.file_systems import require_writable

WORLD_SIZE = 2
_POLL_SECONDS = 0.1
_CAPTURE_FOLDERS = "*_step*"


def command(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the traces.")] = Path("profiling-demo"),
) -> None:
    """Train a small transformer on two ranks, one with a slow data loader, and find that rank."""
    require_linux()
    require_writable(output, "--output")
    earlier_captures = set(output.glob(_CAPTURE_FOLDERS))
    print_stderr("Training a small transformer on two ranks. One of them has a slow data loader.")
    _train(output)
    captures = sorted(set(output.glob(_CAPTURE_FOLDERS)) - earlier_captures)
    if not captures:
        raise ProfilerError("The demo job wrote no trace. Its messages above say why.")
    _print_answer(captures[-1], output)


def _train(output: Path) -> None:
    """Run each rank in a process of its own, until all have finished or one has failed."""
    loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": loopback,
        "KINETO_LOG_LEVEL": "6",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }
    with tempfile.TemporaryDirectory() as rendezvous_folder:
        store = f"{rendezvous_folder}/store"
        arguments = [sys.executable, "-m", "profiler.cli.demo_job", str(output), store, str(WORLD_SIZE)]
        processes = [subprocess.Popen([*arguments, str(rank)], env=environment) for rank in range(WORLD_SIZE)]
        try:
            has_succeeded = _wait_for_ranks(processes)
        finally:
            for process in processes:
                process.terminate()
                process.wait()
    if not has_succeeded:
        raise ProfilerError("The demo job failed. Its messages above say why.")


def _wait_for_ranks(processes: list[subprocess.Popen[bytes]]) -> bool:
    """Return True once every rank has finished, or False as soon as one has failed."""
    while True:
        statuses = [process.poll() for process in processes]
        if any(statuses):
            return False
        if None not in statuses:
            return True
        time.sleep(_POLL_SECONDS)


def _print_answer(capture_folder: Path, output: Path) -> None:
    from profiler.analysis.loading.collect import analyse
    from profiler.report import console, terminal

    summary = analyse(capture_folder)
    screen = console.new_console()
    terminal.render(summary, screen)
    console.say(screen, f"Report:      {capture_folder / 'meta' / 'report.html'}")
    console.say(screen, f"TensorBoard: {shlex.quote(_program_name())} view {shlex.quote(str(output))}")
    capture = summary.captures[0]
    straggler = next((finding for finding in capture.findings if finding.id == "straggler"), None)
    answer = f"{straggler.message} Fix: {straggler.advice} {straggler.saving}" if straggler else capture.verdict
    console.say(screen, f"Answer:      {answer}", "bold")


def _program_name() -> str:
    """Return what to type to call us: a path such as `.venv/bin/profiler` if we are below the working folder."""
    program = Path(sys.argv[0])
    if program.name == "profiler" and program.is_relative_to(Path.cwd()):
        return os.path.relpath(program)
    return "profiler"
