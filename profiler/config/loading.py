"""
Find the profiler's block in a config of any kind, apply overrides, and check the result.

Read the values for a dataclass from a mapping, an OmegaConf node or an object with attributes.

What to tell someone who has written a key that we do not have.
"""

import contextlib
import dataclasses
import difflib
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from profiler.common.errors import ConfigError
from profiler.common.logs import log
from profiler.common.urls import is_url, without_secrets
from profiler.config.documents import Interpolator, KeyPath, Unusable, parse_yaml, read_document
from profiler.config.schema import MemoryProfile, ProfilerConfig, StaticParam, usual_control_folder
from profiler.config.values import convert

SCHEDULE_REMEDY = (
    "Our window is given in global steps, under static_param: start_step is the first recorded step (wait + warmup), "
    "end_step is start_step + active, and warmup_steps come before it. `every` and `repeat` repeat it."
)
SCHEDULE_KEYS = ("wait", "active", "skip_first", "wait_steps", "active_steps", "profiler_active", "profiler_warmup")
# The names that torch.profiler, Lightning, torchtune, torchtitan and Megatron have for our keys.
_OTHER_NAMES = {
    "enable": ("enabled", "enable_profiling"),
    "ranks": ("profile_ranks",),
    "static_param.start_step": ("profile_step_start",),
    "static_param.end_step": ("profile_step_end",),
    "static_param.every": ("profile_freq",),
    "static_param.repeat": ("num_cycles",),
    "static_param.save_path": ("output_dir", "dirpath", "trace_dir", "save_traces_folder", "on_trace_ready"),
    "static_param.with_cpu": ("activities", "cpu"),
    "static_param.with_memory": ("profile_memory",),
    "static_param.record_shapes": ("with_flops",),
    "static_param.with_stack": ("with_modules",),
}


def closest(word: str, known: Collection[str], cutoff: float = 0.6) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower().replace("-", "_"), known, 1, cutoff)), None)


def pointer_for(key: str) -> str | None:
    """Which of our keys to use for one of another profiler's."""
    if key in (*SCHEDULE_KEYS, "schedule", "warmup"):
        return SCHEDULE_REMEDY
    return next((f"Our name for it is {ours}." for ours, theirs in _OTHER_NAMES.items() if key in theirs), None)


def unknown_key(schema: type, at: KeyPath) -> ConfigError:
    key, hints = at[-1], get_type_hints(schema)
    homes = [name for name, hint in hints.items() if dataclasses.is_dataclass(hint) and key in get_type_hints(hint)]
    is_about_captures = "static_param" in (*hints, *at)
    if homes:
        remedy = f"Move it under {homes[0]}."
    elif is_about_captures and (pointer := pointer_for(key)):
        remedy = pointer
    elif suggestion := closest(key, hints):
        remedy = f"Did you mean {suggestion}?"
    else:
        remedy = f"The keys here are {', '.join(hints)}."
    return ConfigError(f"Unknown key {'.'.join(at)[:100]!r}. {remedy}")


def keys_of(node: Any, at: KeyPath, known: Collection[str]) -> list[str]:
    """The keys that a block gives. An object may hold the known ones as properties or class attributes."""
    if node is None:
        return []
    if isinstance(node, Mapping):
        return [str(key) for key in node]
    if isinstance(node, str | bytes | int | float | list | tuple):
        where = ".".join(at) or "The config"
        raise ConfigError(
            f"{where} must be a block of `key: value` lines, not {str(node)[:60]!r}. Its keys are {', '.join(known)}."
        )
    own = [name for name in getattr(node, "__dict__", ()) if not name.startswith("_") and name not in known]
    return [name for name in known if hasattr(node, name)] + own


def child(node: Any, at: KeyPath, interpolator: Interpolator) -> Any:
    """The value below `node` that the last key of `at` names."""
    key, dotted = at[-1], ".".join(at)
    if key in getattr(node, "repeated", ()):
        raise ConfigError(f"{dotted} is given twice. Keep one of the two.")
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and isinstance(node, omegaconf.DictConfig):
        try:
            value = node[key]
            return list(value) if isinstance(value, omegaconf.ListConfig) else value
        except omegaconf.errors.OmegaConfBaseException as error:
            raise ConfigError(f"{dotted} does not resolve: {str(error).splitlines()[0]}. Give it a value.") from None
    value = interpolator.resolve(node[key] if isinstance(node, Mapping) else getattr(node, key), at)
    if isinstance(value, Unusable):
        raise ConfigError(f"{dotted} cannot be read: {value.reason}. Write a plain value.")
    return value


def read_values(
    schema: Any, node: Any, at: KeyPath, interpolator: Interpolator, foreign: Collection[str] = ()
) -> dict[str, Any]:
    """The checked values that `node` gives, as nested dicts. `foreign` keys belong to the user."""
    hints = get_type_hints(schema, include_extras=True)
    values = {}
    for key in keys_of(node, at, hints):
        if key in foreign:
            continue
        if key not in hints:
            raise unknown_key(schema, (*at, key))
        value = child(node, (*at, key), interpolator)
        if dataclasses.is_dataclass(hints[key]):
            values[key] = read_values(hints[key], value, (*at, key), interpolator)
        else:
            values[key] = convert(value, hints[key], ".".join((*at, key)))
    return values


CONFIG_VARIABLE = "PROFILER_CONFIG"
_KEYS = list(get_type_hints(ProfilerConfig))
_HOLDERS = ("profile", "memory_profile", "tools")


def load_config(source: object = None, overrides: Iterable[str] = ()) -> ProfilerConfig:
    """Load and check a config.

    `source` is a path to YAML or JSON, a dict, an OmegaConf node, a ProfilerConfig or an object with the same
    attributes. None means the file that PROFILER_CONFIG names, or else the defaults. Overrides are `a.b=value`.
    """
    if source is None:
        source = os.environ.get(CONFIG_VARIABLE) or None
    file = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    with _blaming(file):
        document = source if file is None else read_document(Path(os.path.expanduser(file)))
        interpolator = Interpolator(document)
        values = _read_blocks(document, interpolator)
    if isinstance(source, ProfilerConfig) and source.dynamic_param.config_path == usual_control_folder(source):
        del values["dynamic_param"]["config_path"]  # It then follows an override of save_path.
    # Keys can contradict each other until a later override puts them right. What brought in the last fault is blamed.
    culprit, fault = file, _contradiction(values)
    for override in [overrides] if isinstance(overrides, str) else overrides:
        label = f"The override {without_secrets(override)[:200]!r}"
        with _blaming(label):
            for key, value in read_values(ProfilerConfig, _parse_override(override), (), interpolator).items():
                values[key] = {**values.get(key, {}), **value} if isinstance(value, dict) else value
        if (new_fault := _contradiction(values)) != fault:
            culprit, fault = label, new_fault
    if fault:
        with _blaming(culprit):
            raise ConfigError(fault)
    return msgspec.convert(values, ProfilerConfig)


@contextlib.contextmanager
def _blaming(culprit: str | None) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{culprit}: {error}" if culprit else str(error)) from None


def _read_blocks(document: Any, interpolator: Interpolator) -> dict[str, Any]:
    if isinstance(document, Unusable):
        raise ConfigError(f"The config cannot be read: {document.reason}. Write plain keys and values.")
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
    if len(others) == len(top) and (top or not isinstance(document, Mapping | None)):
        pointers = [f" Of `{key}`: {pointer}" for key in others if (pointer := pointer_for(key))]
        if pointers or not set(others) & set(get_type_hints(StaticParam)):
            raise ConfigError(
                f"No profiler settings found among the keys {', '.join(top[:8]) or '(none)'}. "
                f"Put them at the top level, under `profile:` or under `tools.profile:`.{''.join(pointers[:1])}"
            )
    for key in others:
        if key in get_type_hints(StaticParam):
            raise unknown_key(ProfilerConfig, (key,))
    # These could be the trainer's own, so they are no error.
    schedule = document.get("schedule") if isinstance(document, Mapping) else None
    if ignored := [
        key for key in SCHEDULE_KEYS if key in (*others, *(schedule if isinstance(schedule, Mapping) else ()))
    ]:
        log.warning("The profiler ignores %s in this config. %s", " and ".join(ignored), SCHEDULE_REMEDY)
    return others


def _parse_override(override: str) -> dict[str, Any]:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted.strip():
        raise ConfigError("It is not key=value. Write it like static_param.start_step=5.")
    value: Any = parse_yaml(text) if text.startswith(("[", "'", '"')) else text
    for key in reversed(dotted.strip().removeprefix("tools.").removeprefix("profile.").split(".")):
        value = {key: value}
    return value


def _contradiction(values: dict[str, Any]) -> str | None:
    config = msgspec.convert(values, ProfilerConfig)
    window = config.static_param
    blocks: dict[str, StaticParam | MemoryProfile] = {"static_param": window, "memory_profile": config.memory_profile}
    for name, block in blocks.items():
        if block.end_step <= block.start_step:
            return (
                f"{name}.end_step ({block.end_step}) must be after start_step ({block.start_step}). The window stops "
                f"before end_step: for one step, set end_step to {block.start_step + 1}."
            )
    length = window.end_step - window.start_step
    if window.every is not None and window.every < length:
        return f"static_param.every ({window.every}) would make windows overlap. Use {length} or more."
    if window.every is None and (window.repeat or 1) > 1:
        return f"static_param.repeat ({window.repeat}) needs static_param.every. Set the steps between windows."
    local_folders = {
        "dynamic_param.config_path": config.dynamic_param.config_path,
        "memory_profile.save_path": config.memory_profile.save_path,
        "staging_path": config.staging_path or "",
    }
    for key, path in local_folders.items():
        if is_url(path):
            return f"{key} cannot be the URL {path!r}. Give a folder on a mounted file system."
    return None
