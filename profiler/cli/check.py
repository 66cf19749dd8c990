"""`profiler check`."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
import yaml

from profiler.cli.shared import Json, Overrides, tell
from profiler.common.errors import ConfigError
from profiler.common.urls import is_url
from profiler.config.loading import load_config
from profiler.config.schema import ProfilerConfig
from profiler.storage import file_systems
from profiler.storage.file_systems import require_could_be_written

_LONG_WINDOW_STEPS = 1000


def command(
    config: Annotated[
        str | None, typer.Argument(help="A YAML or JSON file. By default, the one that PROFILER_CONFIG names.")
    ] = None,
    more: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides.")] = None,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Check a config, and print it with every default filled in."""
    resolved = load_config(config, [*(more or ()), *(overrides or ())])
    _print(resolved, as_json)
    for warning in _warnings(resolved) if resolved.enable else ():
        tell(f"warning: {warning}")


def _print(resolved: ProfilerConfig, as_json: bool) -> None:
    values = json.loads(json.dumps(dataclasses.asdict(resolved)))
    if as_json:
        print(json.dumps(values, indent=2))
        return
    options = resolved.static_param
    recorded = [
        name
        for name, is_on in {
            "operators": True,
            "shapes": options.shapes,
            "memory": options.memory,
            "stacks": options.stacks,
        }.items()
        if is_on
    ]
    print(f"# Records {', '.join(recorded)}." if resolved.enable else "# Disabled: nothing is recorded.")
    memory = values.pop("memory_profile")
    print(yaml.safe_dump({"profile": values, "memory_profile": memory}, sort_keys=False, allow_unicode=True), end="")


def _warnings(config: ProfilerConfig) -> Iterator[str]:
    """No errors, since the job may run on another machine."""
    options = config.static_param
    has_control = config.profile_type == "dynamic" or config.monitor.enable
    folders = {
        "static_param.save_path": options.save_path,
        "staging_path": config.staging_path,
        "dynamic_param.config_path": config.dynamic_param.config_path if has_control else None,
    }
    for key, folder in folders.items():
        if folder and not is_url(folder := file_systems.absolute(folder)):
            try:
                require_could_be_written(Path(folder), key)
            except ConfigError as error:
                yield f"On this machine, {error}"
    if (steps := options.end_step - options.start_step) >= _LONG_WINDOW_STEPS:
        yield (
            f"The window from start_step to end_step has {steps:,} steps. A step is often megabytes of trace, so the "
            "capture will be huge or end early. A few steps are enough: repeat them with `every`, or use the monitor."
        )
