"""`profiler check`: validate a config, print it whole, and warn of what may go wrong in the job."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
import yaml

from profiler.cli.shared import Json, Overrides, warn
from profiler.common.errors import ConfigError
from profiler.common.urls import is_url
from profiler.config.loading import load_config
from profiler.config.schema import ProfilerConfig, StaticParam
from profiler.storage import file_systems

# A window of this many steps gets a warning, since a step is often megabytes of trace.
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
    _print_config(resolved, as_json)
    if resolved.enable:
        for warning in _warnings(resolved):
            warn(warning)


def _print_config(config: ProfilerConfig, as_json: bool) -> None:
    # The way through JSON leaves only plain lists and dicts.
    values = json.loads(json.dumps(dataclasses.asdict(config)))
    if as_json:
        print(json.dumps(values, indent=2))
        return
    if config.enable:
        print(f"# Records {', '.join(_recorded_things(config.static_param))}.")
    else:
        print("# Disabled: nothing is recorded.")
    memory_profile = values.pop("memory_profile")
    document = {"profile": values, "memory_profile": memory_profile}
    print(yaml.safe_dump(document, sort_keys=False, allow_unicode=True), end="")


def _recorded_things(options: StaticParam) -> list[str]:
    recorded = ["operators"]
    if options.shapes:
        recorded.append("shapes")
    if options.memory:
        recorded.append("memory")
    if options.stacks:
        recorded.append("stacks")
    return recorded


def _warnings(config: ProfilerConfig) -> Iterator[str]:
    """Yield what looks wrong. None of it is an error, since the job may run on another machine."""
    for key, folder in _local_folders(config):
        try:
            file_systems.require_could_be_written(folder, key)
        except ConfigError as error:
            yield f"On this machine, {error}"
    steps = config.static_param.end_step - config.static_param.start_step
    if steps >= _LONG_WINDOW_STEPS:
        yield (
            f"The window from start_step to end_step has {steps:,} steps. A step is often megabytes of trace, so the "
            "capture will be huge or end early. A few steps are enough: repeat them with `every`, or use the monitor."
        )


def _local_folders(config: ProfilerConfig) -> Iterator[tuple[str, Path]]:
    """Yield the key and the path of each local folder that the job would write to."""
    folders = {"static_param.save_path": config.static_param.save_path, "staging_path": config.staging_path}
    if config.profile_type == "dynamic" or config.monitor.enable:
        folders["dynamic_param.config_path"] = config.dynamic_param.config_path
    for key, folder in folders.items():
        if not folder:
            continue
        path = file_systems.absolute(folder)
        if not is_url(path):
            yield key, Path(path)
