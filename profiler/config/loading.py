"""Find the profiler's block in a config of any kind, apply overrides, and check the result."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from profiler.config.building import child, closest, field_names, instantiate, keys_of, read_values, unknown_key
from profiler.config.documents import Unusable, parse_yaml, read_document
from profiler.config.interpolation import Interpolator, KeyPath
from profiler.config.schema import MemoryProfile, ProfilerConfig, StaticParam, usual_control_folder
from profiler.errors import ConfigError
from profiler.urls import is_url

CONFIG_VARIABLE = "PROFILER_CONFIG"
_KEYS = field_names(ProfilerConfig)
_HOLDERS = ("profile", "memory_profile", "tools")


def load_config(source: object = None, overrides: Iterable[str] = ()) -> ProfilerConfig:
    """Load and check a config.

    `source` is a path to YAML or JSON, a dict, an OmegaConf node, a ProfilerConfig or an object with the same
    attributes. None means the file that PROFILER_CONFIG names, or else the defaults. Overrides are `a.b=value`.
    """
    if source is None:
        source = os.environ.get(CONFIG_VARIABLE) or None
    if not isinstance(source, str | os.PathLike):
        return _load(source, overrides)
    try:
        return _load(read_document(Path(os.path.expanduser(source))), overrides)
    except ConfigError as error:
        raise ConfigError(f"{os.fspath(source)}: {error}") from None


def _load(document: Any, overrides: Iterable[str]) -> ProfilerConfig:
    if isinstance(document, Unusable):
        raise ConfigError(f"The config cannot be read: {document.reason}. Write plain keys and values.")
    interpolator = Interpolator(document)
    values = _read_blocks(document, interpolator)
    if isinstance(document, ProfilerConfig) and values["dynamic_param"].get("config_path") == usual_control_folder(
        document
    ):
        del values["dynamic_param"]["config_path"]  # It then follows an override of save_path.
    for override in [overrides] if isinstance(overrides, str) else overrides:
        for key, value in read_values(ProfilerConfig, _parse_override(override), (), interpolator).items():
            values[key] = {**values.get(key, {}), **value} if isinstance(value, dict) else value
    config = instantiate(ProfilerConfig, values)
    _check(config)
    return config


def _read_blocks(document: Any, interpolator: Interpolator) -> dict[str, Any]:
    top = keys_of(document, (), [*_KEYS, *_HOLDERS])
    holders: list[tuple[Any, KeyPath]] = [(document, ())]
    if "tools" in top:
        tools = document["tools"] if isinstance(document, Mapping) else document.tools
        if not isinstance(tools, str | list | int | float):
            holders.append(
                (child(document, ("tools",), interpolator) if isinstance(tools, Mapping) else tools, ("tools",))
            )

    def find(name: str) -> tuple[Any, KeyPath] | None:
        found = [(node, (*at, name)) for node, at in holders if name in keys_of(node, at, _HOLDERS)]
        if len(found) > 1:
            raise ConfigError(f"Both {name} and tools.{name} are given. Keep one of the two.")
        return (child(*found[0], interpolator), found[0][1]) if found else None

    profile, memory = find("profile"), find("memory_profile")
    if profile:
        values = read_values(ProfilerConfig, *profile, interpolator)
    elif memory and not set(top) & (set(_KEYS) - {"memory_profile"}):
        _refuse_near_misses(holders)
        values = {"enable": False}
    else:
        _refuse_near_misses(holders)
        values = read_values(ProfilerConfig, document, (), interpolator, _foreign_keys(document, top))
    if memory:
        values["memory_profile"] = read_values(MemoryProfile, *memory, interpolator)
    return values


def _refuse_near_misses(holders: list[tuple[Any, KeyPath]]) -> None:
    for node, at in holders:
        for key in keys_of(node, at, _HOLDERS):
            if key not in _KEYS and (meant := closest(key, ["profile", *_KEYS], cutoff=0.8)):
                raise ConfigError(f"Unknown key {'.'.join((*at, key))!r}. Did you mean {meant}?")


def _foreign_keys(document: Any, top: list[str]) -> list[str]:
    """Which top-level keys are the user's, when the profiler's keys stand at the top level too."""
    others = [key for key in top if key not in _KEYS]
    for key in others:
        if key in field_names(StaticParam):
            raise unknown_key(ProfilerConfig, (key,))
    if len(others) == len(top) and (top or not isinstance(document, Mapping | None)):
        raise ConfigError(
            f"No profiler settings found among the keys {', '.join(top[:8]) or '(none)'}. "
            "Put them at the top level, under `profile:` or under `tools.profile:`."
        )
    return others


def _parse_override(override: str) -> dict[str, Any]:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted.strip():
        raise ConfigError(f"The override {override!r} is not key=value. Write it like static_param.start_step=5.")
    value: Any = parse_yaml(text) if text.startswith(("[", "'", '"')) else text
    for key in reversed(dotted.strip().removeprefix("tools.").removeprefix("profile.").split(".")):
        value = {key: value}
    return value


def _check(config: ProfilerConfig) -> None:
    window = config.static_param
    blocks: dict[str, StaticParam | MemoryProfile] = {"static_param": window, "memory_profile": config.memory_profile}
    for name, block in blocks.items():
        if block.end_step <= block.start_step:
            raise ConfigError(
                f"{name}.end_step ({block.end_step}) must be after start_step ({block.start_step}). The window stops "
                f"before end_step: for one step, set end_step to {block.start_step + 1}."
            )
    length = window.end_step - window.start_step
    if window.every is not None and window.every < length:
        raise ConfigError(f"static_param.every ({window.every}) would make windows overlap. Use {length} or more.")
    if window.every is None and (window.repeat or 1) > 1:
        raise ConfigError(
            f"static_param.repeat ({window.repeat}) needs static_param.every. Set the steps between windows."
        )
    local_folders = {
        "dynamic_param.config_path": config.dynamic_param.config_path,
        "memory_profile.save_path": config.memory_profile.save_path,
        "staging_path": config.staging_path or "",
    }
    for key, path in local_folders.items():
        if is_url(path):
            raise ConfigError(f"{key} cannot be the URL {path!r}. Give a folder on a mounted file system.")
