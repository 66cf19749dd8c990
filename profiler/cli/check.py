"""`profiler check`."""

import dataclasses
import json
from typing import Annotated

import typer
import yaml

from profiler.cli.shared import Json, Overrides
from profiler.config.loading import load_config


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
