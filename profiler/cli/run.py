"""`profiler run`."""

import enum
from typing import Annotated

import typer

from profiler.cli.shared import Overrides
from profiler.config.loading import load_config

# Everything from the script's name on is the script's.
CONTEXT = {"allow_interspersed_args": False}


class StepOn(str, enum.Enum):
    optimizer = "optimizer"
    forward = "forward"


def command(
    context: typer.Context,
    program: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...")],
    config: Annotated[
        str | None, typer.Option("--config", "-c", help="By default, the file that PROFILER_CONFIG names.")
    ] = None,
    is_module: Annotated[bool, typer.Option("-m", help="SCRIPT is a module, as in python -m.")] = False,
    overrides: Overrides = None,
    step_on: Annotated[
        StepOn,
        typer.Option(help="A step ends at the last optimizer step of each iteration, or at each top-level forward."),
    ] = StepOn.optimizer,
    only: Annotated[
        str | None,
        typer.Option(
            "--only",
            "--optimizer",
            metavar="CLASS|N",
            help="Count only this optimizer or model: its class, or its place in order of first use, from 0.",
        ),
    ] = None,
) -> None:
    """Profile a script without changing it."""
    from profiler.integrations.launcher import Launcher

    launcher = Launcher(load_config(config, overrides or ()), program, is_module, step_on is StepOn.forward, only)
    context.obj.append(launcher.run)
