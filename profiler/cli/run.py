"""`profiler run`: load the config, and hand the user's script to the launcher, which profiles it unchanged."""

import os
from typing import Annotated

import typer

from profiler.cli.shared import Overrides, StepOn
from profiler.config.loading import CONFIG_VARIABLE, load_config

# Typer's settings for this command. Everything from the script's name on is the script's.
CONTEXT = {"allow_interspersed_args": False}
_WINDOW_KEYS = ("start_step", "end_step", "every")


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
        typer.Option(
            help="What ends a step. By default an iteration's last optimizer step, else a backward pass, else a "
            "top-level call of a model or of generate()."
        ),
    ] = StepOn.auto,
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

    overrides = overrides or []
    prints_answer = config is None and not os.environ.get(CONFIG_VARIABLE)
    if prints_answer:
        overrides = [*_default_overrides(overrides), *overrides]
    launcher = Launcher(load_config(config, overrides), program, is_module, step_on.value, only, prints_answer)
    # `main` calls this once typer has returned.
    context.obj.append(launcher.run)


def _default_overrides(overrides: list[str]) -> list[str]:
    """Return the settings for a job without a config: it is monitored, and captured early unless the user says when."""
    from profiler.integrations.run_orders import CAPTURED_STEPS, FIRST_STEP

    defaults = ["monitor.enable=true"]
    if not any(_last_key(override) in _WINDOW_KEYS for override in overrides):
        defaults.append(f"static_param.start_step={FIRST_STEP}")
        defaults.append(f"static_param.end_step={FIRST_STEP + CAPTURED_STEPS}")
    return defaults


def _last_key(override: str) -> str:
    """Return `every` for `static_param.every=100`."""
    dotted_key = override.partition("=")[0].strip()
    return dotted_key.rpartition(".")[2]
