"""Read the values for a dataclass from a mapping, an OmegaConf node or an object with attributes."""

import dataclasses
import sys
from collections.abc import Collection, Mapping
from typing import Any, get_type_hints

from profiler.config.documents import Unusable
from profiler.config.interpolation import Interpolator, KeyPath
from profiler.config.unknown_keys import unknown_key
from profiler.config.values import convert
from profiler.errors import ConfigError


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
