"""Turn what people type into the value that a field's annotation asks for."""

import math
import numbers
import os
import re
import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin

from profiler.errors import ConfigError
from profiler.ranks import parse_ranks
from profiler.urls import has_credentials

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NULLS = {"", "null", "none", "~"}
_NUMBER = re.compile(r"[+-]?(\d[\d_]*\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)


@dataclass(frozen=True)
class AtLeast:
    bound: float

    def __call__(self, value: float) -> float:
        if value < self.bound:
            raise ValueError(f"use {self.bound} or more")
        return value


@dataclass(frozen=True)
class Above:
    bound: float

    def __call__(self, value: float) -> float:
        if value <= self.bound:
            raise ValueError(f"use a number above {self.bound}")
        return value


def _location(text: str) -> str:
    if not text.strip() or re.search(r"[\x00-\x1f]", text):
        raise ValueError("give a folder, with no control characters (in double quotes, write \\ as \\\\)")
    return os.path.expanduser(text.removeprefix("file://"))


Ranks = Annotated[tuple[int, ...], parse_ranks]
Location = Annotated[str, _location]


def convert(value: object, annotation: Any, key: str) -> Any:
    """`value` as `annotation`, or a ConfigError that names the key, the value and the remedy."""
    if isinstance(value, str) and has_credentials(value):
        raise ConfigError(
            f"{key} is a URL with credentials in it, which would end up in logs and manifests. "
            "Remove them, and give them through the storage client's environment variables."
        )
    try:
        return _convert(value.value if isinstance(value, Enum) else value, annotation)
    except (ValueError, OverflowError) as remedy:
        raise ConfigError(f"{key} cannot be {_SHORT.repr(value)}: {remedy}.") from None


def _convert(value: object, annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        base, refine = arguments
        return refine(value if get_origin(base) is tuple else _convert(value, base))
    if origin is Literal:
        return _choice(value, arguments)
    if origin is tuple:
        items = [
            word
            for item in (value if isinstance(value, list | tuple) else [value])
            for word in re.findall(r"[^\s,]+", _text(item))
        ]
        return tuple(_convert(item, arguments[0]) for item in items)
    if type(None) in arguments:
        is_null = value is None or (isinstance(value, str) and value.strip().lower() in _NULLS)
        return None if is_null else _convert(value, arguments[0])
    return _SCALARS[annotation](value)


def _choice(value: object, choices: tuple[str, ...]) -> str:
    word = str(value).strip().lower() if isinstance(value, str | int) else None
    for choice in choices:
        if choice.lower() == word:
            return choice
    raise ValueError(f"use one of {', '.join(choices)}")


def _flag(value: object) -> bool:
    word = str(value).strip().lower() if isinstance(value, str | int) else ""
    if word not in _TRUTH:
        raise ValueError("use true or false")
    return _TRUTH[word]


def _number(value: Any, remedy: str = "use a number") -> float:
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        value = float(value.replace("_", ""))
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise ValueError(remedy)
    return float(value)


def _whole_number(value: object) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*[1-9]\d{0,2}\.000\s*", value):
        raise ValueError("the point could be a decimal point or a thousands separator; write digits only")
    number = _number(value, "use a whole number, in digits only")
    if not number.is_integer() or abs(number) > 2**53:
        raise ValueError("use a whole number, below 2**53")
    return int(number)


def _text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("use text")
    return str(value)


_SCALARS: dict[type, Callable[[Any], Any]] = {bool: _flag, int: _whole_number, float: _number, str: _text}
_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 2, 100, 100
