"""Find the profiler's block in a config of any kind, apply overrides, and check the result.

Our keys may stand at the top level, under `profile:` or under `tools.profile:`, and the rest belongs to the user. A
*node* is any level of the config: a mapping, an OmegaConf node or an object with attributes. For a key that we do not
have, the error says which one was probably meant.
"""

import contextlib
import dataclasses
import difflib
import os
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, get_type_hints

import msgspec

from profiler.common.errors import ConfigError
from profiler.common.logs import log
from profiler.common.urls import is_url, without_secrets
from profiler.config.documents import Interpolator, KeyPath, Unusable, parse_yaml, read_document
from profiler.config.schema import MemoryProfile, ProfilerConfig, StaticParam, default_control_folder
from profiler.config.values import convert

CONFIG_VARIABLE = "PROFILER_CONFIG"

_PROFILER_KEYS = list(get_type_hints(ProfilerConfig))
# The keys that hold our blocks in a larger config.
_BLOCK_KEYS = ("profile", "memory_profile", "tools")

# How similar, from 0 to 1, an unknown key must be to one of ours for that to be suggested.
_MIN_SIMILARITY = 0.6
# Among the user's own keys, only one that is this similar to ours is taken for a misspelling.
_MIN_SIMILARITY_AMONG_USER_KEYS = 0.8
# An error message quotes this much.
_MAX_QUOTED_KEY_CHARACTERS = 100
_MAX_QUOTED_VALUE_CHARACTERS = 60
_MAX_QUOTED_OVERRIDE_CHARACTERS = 200
_MAX_LISTED_KEYS = 8

# The keys with which other profilers give their schedule, and what to write instead.
_SCHEDULE_KEYS = ("wait", "active", "skip_first", "wait_steps", "active_steps", "profiler_active", "profiler_warmup")
_SCHEDULE_REMEDY = (
    "Our window is given in global steps, under static_param: start_step is the first recorded step (wait + warmup), "
    "end_step is start_step + active, and warmup_steps come before it. `every` and `repeat` repeat it."
)
# The names that torch.profiler, Lightning, torchtune, torchtitan and Megatron have for our keys.
_NAMES_IN_OTHER_PROFILERS = {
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


def load_config(source: object = None, overrides: Iterable[str] = ()) -> ProfilerConfig:
    """Load and check a config.

    `source` is a path to YAML or JSON, a dict, an OmegaConf node, a ProfilerConfig or an object with the same
    attributes. None means the file that PROFILER_CONFIG names, or else the defaults. Overrides are `a.b=value`.
    """
    if source is None:
        source = os.environ.get(CONFIG_VARIABLE) or None
    file = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    with _prefixing_errors(file):
        document = source if file is None else read_document(Path(os.path.expanduser(file)))
        interpolator = Interpolator(document)
        values = _read_profiler_values(document, interpolator)
    if isinstance(source, ProfilerConfig) and source.dynamic_param.config_path == default_control_folder(source):
        del values["dynamic_param"]["config_path"]  # It then follows an override of save_path.

    # Keys can contradict each other until a later override puts them right. What brought in the last fault is blamed.
    contradiction = _find_contradiction(values)
    culprit = file
    if isinstance(overrides, str):
        overrides = [overrides]
    for override in overrides:
        label = f"The override {without_secrets(override)[:_MAX_QUOTED_OVERRIDE_CHARACTERS]!r}"
        with _prefixing_errors(label):
            _apply_override(values, override, interpolator)
        new_contradiction = _find_contradiction(values)
        if new_contradiction != contradiction:
            contradiction = new_contradiction
            culprit = label
    if contradiction:
        with _prefixing_errors(culprit):
            raise ConfigError(contradiction)
    return msgspec.convert(values, ProfilerConfig)


def read_values(
    schema: type, node: Any, key_path: KeyPath, interpolator: Interpolator, user_keys: Collection[str] = ()
) -> dict[str, Any]:
    """Return the checked values that `node` gives for the dataclass `schema`, as nested dicts.

    `key_path` is where the node stands in its document. `user_keys` are skipped, and any other unknown key is an error.
    """
    field_types = get_type_hints(schema, include_extras=True)
    values = {}
    for key in _keys_of(node, key_path, field_types):
        if key in user_keys:
            continue
        child_path = (*key_path, key)
        if key not in field_types:
            raise _unknown_key_error(schema, child_path)
        field_type = field_types[key]
        value = _read_child(node, child_path, interpolator)
        if isinstance(field_type, type) and dataclasses.is_dataclass(field_type):
            values[key] = read_values(field_type, value, child_path, interpolator)
        else:
            values[key] = convert(value, field_type, ".".join(child_path))
    return values


def closest_key(word: str, known: Collection[str], cutoff: float = _MIN_SIMILARITY) -> str | None:
    """Return the known key that `word` is most like, or None if none has a similarity of `cutoff`."""
    matches = difflib.get_close_matches(word.lower().replace("-", "_"), known, n=1, cutoff=cutoff)
    return matches[0] if matches else None


@contextlib.contextmanager
def _prefixing_errors(culprit: str | None) -> Iterator[None]:
    """Put the name of the file or the override before the message of any ConfigError."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{culprit}: {error}" if culprit else str(error)) from None


def _keys_of(node: Any, key_path: KeyPath, known: Collection[str]) -> list[str]:
    """Return the keys that a node gives. An object may hold the `known` ones as properties or class attributes."""
    if node is None:
        return []
    if isinstance(node, Mapping):
        return [str(key) for key in node]
    if isinstance(node, str | bytes | int | float | list | tuple):
        name = ".".join(key_path) or "The config"
        quote = str(node)[:_MAX_QUOTED_VALUE_CHARACTERS]
        raise ConfigError(
            f"{name} must be a block of `key: value` lines, not {quote!r}. Its keys are {', '.join(known)}."
        )
    unknown = [name for name in getattr(node, "__dict__", ()) if not name.startswith("_") and name not in known]
    return [name for name in known if hasattr(node, name)] + unknown


def _read_child(node: Any, key_path: KeyPath, interpolator: Interpolator) -> Any:
    """Return the resolved value below `node` that the last key of `key_path` names."""
    key = key_path[-1]
    dotted_key = ".".join(key_path)
    if key in getattr(node, "repeated", ()):
        raise ConfigError(f"{dotted_key} is given twice. Keep one of the two.")
    # A node can only be OmegaConf's if the program has imported that.
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf and isinstance(node, omegaconf.DictConfig):
        try:
            value = node[key]
            return list(value) if isinstance(value, omegaconf.ListConfig) else value
        except omegaconf.errors.OmegaConfBaseException as error:
            cause = str(error).splitlines()[0]
            raise ConfigError(f"{dotted_key} does not resolve: {cause}. Give it a value.") from None
    written = node[key] if isinstance(node, Mapping) else getattr(node, key)
    value = interpolator.resolve(written, key_path)
    if isinstance(value, Unusable):
        raise ConfigError(f"{dotted_key} cannot be read: {value.reason}. Write a plain value.")
    return value


class _Section(NamedTuple):
    """A node, and where it stands in its document."""

    node: Any
    key_path: KeyPath


def _read_profiler_values(document: Any, interpolator: Interpolator) -> dict[str, Any]:
    """Find our blocks in the whole document, and return their checked values."""
    if isinstance(document, Unusable):
        raise ConfigError(f"The config cannot be read: {document.reason}. Write plain keys and values.")
    top_keys = _keys_of(document, (), [*_PROFILER_KEYS, *_BLOCK_KEYS])
    parents = _possible_parents(document, top_keys, interpolator)
    profile = _find_block("profile", parents, interpolator)
    memory_profile = _find_block("memory_profile", parents, interpolator)
    if profile:
        values = read_values(ProfilerConfig, profile.node, profile.key_path, interpolator)
    else:
        _refuse_misspelt_keys(parents)
        has_other_keys_of_ours = any(key in _PROFILER_KEYS and key != "memory_profile" for key in top_keys)
        if memory_profile and not has_other_keys_of_ours:
            values = {"enable": False}
        else:
            values = read_values(ProfilerConfig, document, (), interpolator, _user_keys(document, top_keys))
    if memory_profile:
        values["memory_profile"] = read_values(
            MemoryProfile, memory_profile.node, memory_profile.key_path, interpolator
        )
    return values


def _possible_parents(document: Any, top_keys: list[str], interpolator: Interpolator) -> list[_Section]:
    """Return where our blocks may stand: the top level, and `tools` unless that is a plain value of the user's."""
    parents = [_Section(document, ())]
    if "tools" in top_keys:
        tools = document["tools"] if isinstance(document, Mapping) else document.tools
        if isinstance(tools, Mapping):
            parents.append(_Section(_read_child(document, ("tools",), interpolator), ("tools",)))
        elif not isinstance(tools, str | list | int | float):
            parents.append(_Section(tools, ("tools",)))
    return parents


def _find_block(name: str, parents: list[_Section], interpolator: Interpolator) -> _Section | None:
    holders = [parent for parent in parents if name in _keys_of(parent.node, parent.key_path, _BLOCK_KEYS)]
    if not holders:
        return None
    if len(holders) > 1:
        raise ConfigError(f"Both {name} and tools.{name} are given. Keep one of the two.")
    key_path = (*holders[0].key_path, name)
    return _Section(_read_child(holders[0].node, key_path, interpolator), key_path)


def _refuse_misspelt_keys(parents: list[_Section]) -> None:
    """Raise ConfigError for a key that is nearly one of ours, which would otherwise be ignored as the user's."""
    for node, key_path in parents:
        for key in _keys_of(node, key_path, _BLOCK_KEYS):
            if key in _PROFILER_KEYS:
                continue
            suggestion = closest_key(key, ["profile", *_PROFILER_KEYS], cutoff=_MIN_SIMILARITY_AMONG_USER_KEYS)
            if suggestion:
                raise ConfigError(f"Unknown key {'.'.join((*key_path, key))!r}. Did you mean {suggestion}?")


def _user_keys(document: Any, top_keys: list[str]) -> list[str]:
    """Return the top-level keys that are the user's, in a config that has our keys at the top level too."""
    user_keys = [key for key in top_keys if key not in _PROFILER_KEYS]
    static_param_keys = get_type_hints(StaticParam)
    misplaced_keys = [key for key in user_keys if key in static_param_keys]
    has_none_of_ours = len(user_keys) == len(top_keys)
    # An empty mapping, or no config at all, asks for the defaults.
    is_empty = not top_keys and isinstance(document, Mapping | None)
    if has_none_of_ours and not is_empty:
        hint = _first_hint(user_keys)
        if hint or not misplaced_keys:
            listed_keys = ", ".join(top_keys[:_MAX_LISTED_KEYS]) or "(none)"
            raise ConfigError(
                f"No profiler settings found among the keys {listed_keys}. "
                f"Put them at the top level, under `profile:` or under `tools.profile:`.{hint}"
            )
    if misplaced_keys:
        raise _unknown_key_error(ProfilerConfig, (misplaced_keys[0],))
    _warn_of_ignored_schedule(document, user_keys)
    return user_keys


def _warn_of_ignored_schedule(document: Any, user_keys: list[str]) -> None:
    """Warn of keys that look like another profiler's schedule. They could be the trainer's own, so are no error."""
    given_keys = list(user_keys)
    schedule = document.get("schedule") if isinstance(document, Mapping) else None
    if isinstance(schedule, Mapping):
        given_keys.extend(schedule)
    ignored = [key for key in _SCHEDULE_KEYS if key in given_keys]
    if ignored:
        log.warning("The profiler ignores %s in this config. %s", " and ".join(ignored), _SCHEDULE_REMEDY)


def _unknown_key_error(schema: type, key_path: KeyPath) -> ConfigError:
    quote = ".".join(key_path)[:_MAX_QUOTED_KEY_CHARACTERS]
    return ConfigError(f"Unknown key {quote!r}. {_remedy_for_unknown_key(schema, key_path)}")


def _remedy_for_unknown_key(schema: type, key_path: KeyPath) -> str:
    key = key_path[-1]
    field_types = get_type_hints(schema)
    for name, field_type in field_types.items():
        if dataclasses.is_dataclass(field_type) and key in get_type_hints(field_type):
            return f"Move it under {name}."
    is_about_captures = "static_param" in field_types or "static_param" in key_path
    remedy = _remedy_for_key_of_other_profiler(key)
    if is_about_captures and remedy:
        return remedy
    suggestion = closest_key(key, field_types)
    if suggestion:
        return f"Did you mean {suggestion}?"
    return f"The keys here are {', '.join(field_types)}."


def _remedy_for_key_of_other_profiler(key: str) -> str | None:
    """Return a sentence that says which of our keys to use instead, if another profiler has this key."""
    if key in (*_SCHEDULE_KEYS, "schedule", "warmup"):
        return _SCHEDULE_REMEDY
    for our_name, their_names in _NAMES_IN_OTHER_PROFILERS.items():
        if key in their_names:
            return f"Our name for it is {our_name}."
    return None


def _first_hint(keys: list[str]) -> str:
    """Return the remedy for the first key that is another profiler's, as the end of a message, or else ""."""
    for key in keys:
        remedy = _remedy_for_key_of_other_profiler(key)
        if remedy:
            return f" Of `{key}`: {remedy}"
    return ""


def _apply_override(values: dict[str, Any], override: str, interpolator: Interpolator) -> None:
    changes = read_values(ProfilerConfig, _parse_override(override), (), interpolator)
    for key, value in changes.items():
        if isinstance(value, dict):
            values[key] = {**values.get(key, {}), **value}
        else:
            values[key] = value


def _parse_override(override: str) -> dict[str, Any]:
    """Turn `a.b=value` into `{"a": {"b": "value"}}`. Only a list or a quoted value is parsed as YAML."""
    dotted_key, equals, text = override.partition("=")
    dotted_key = dotted_key.strip()
    if not equals or not dotted_key:
        raise ConfigError("It is not key=value. Write it like static_param.start_step=5.")
    value: Any = parse_yaml(text) if text.startswith(("[", "'", '"')) else text
    keys = dotted_key.removeprefix("tools.").removeprefix("profile.").split(".")
    for key in reversed(keys):
        value = {key: value}
    return value


def _find_contradiction(values: dict[str, Any]) -> str | None:
    """Return the message for the first fault that the check of each single value cannot find, if there is one."""
    config = msgspec.convert(values, ProfilerConfig)
    window = config.static_param
    blocks: dict[str, StaticParam | MemoryProfile] = {"static_param": window, "memory_profile": config.memory_profile}
    for name, block in blocks.items():
        if block.end_step <= block.start_step:
            return (
                f"{name}.end_step ({block.end_step}) must be after start_step ({block.start_step}). The window stops "
                f"before end_step: for one step, set end_step to {block.start_step + 1}."
            )
    window_steps = window.end_step - window.start_step
    if window.every is not None and window.every < window_steps:
        return f"static_param.every ({window.every}) would make windows overlap. Use {window_steps} or more."
    if window.every is None and window.repeat is not None and window.repeat > 1:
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
