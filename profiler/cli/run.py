"""`profiler run`."""

import enum
import os
from typing import Annotated

import typer

from profiler.cli.shared import Overrides
from profiler.config.loading import CONFIG_VARIABLE, load_config
from profiler.integrations.run_orders import CAPTURED_STEPS, FIRST_STEP

# Everything from the script's name on is the script's.
CONTEXT = {"allow_interspersed_args": False}


class StepOn(str, enum.Enum):
    optimizer = "optimizer"
    forward = "forward"


def command(
    context: typer.Context,
    program: Annotated[list[str], typer.Argument(metavar="SCRIPT [ARGS]...")],
    config: Annotated[
        str | None,
        typer.Option(
            "--config",
            "-c",
            help="By default, the file that PROFILER_CONFIG names. With none, the answer is printed when the job ends.",
        ),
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

    gives_answer = config is None and not os.environ.get(CONFIG_VARIABLE)
    settings = [*_defaults(overrides or []), *(overrides or ())] if gives_answer else overrides or []
    launcher = Launcher(
        load_config(config, settings), program, is_module, step_on is StepOn.forward, only, gives_answer
    )
    context.obj.append(launcher.run)


def _defaults(overrides: list[str]) -> list[str]:
    """Without a config, the job is monitored and captured early, unless an override says when."""
    keys = {override.partition("=")[0].strip().rpartition(".")[2] for override in overrides}
    window = [f"static_param.start_step={FIRST_STEP}", f"static_param.end_step={FIRST_STEP + CAPTURED_STEPS}"]
    return ["monitor.enable=true", *window * keys.isdisjoint(("start_step", "end_step", "every"))]
