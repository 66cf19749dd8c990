"""Turn what people type into the value that a field's annotation asks for."""

import contextlib
import math
import numbers
import os
import re
import reprlib
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin

import msgspec

from profiler.common.errors import ConfigError
from profiler.common.ranks import parse_ranks
from profiler.common.urls import has_credentials

_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NULLS = {"", "null", "none", "~"}
_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring, _SHORT.maxother = 2, 100, 100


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
    if annotation in (int, float) or (origin is Annotated and arguments[0] in (int, float)):
        return _number(value, annotation)
    if origin is Annotated:
        base, refine = arguments
        return refine(_text(value) if base is str else value)
    if origin is Literal:
        return _choice(value, {word.lower(): word for word in arguments}, f"use one of {', '.join(arguments)}")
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
    return _choice(value, _TRUTH, "use true or false") if annotation is bool else _text(value)


def _choice(value: object, meanings: dict[str, Any], remedy: str) -> Any:
    word = str(value).strip().lower() if isinstance(value, str | int) else None
    if word not in meanings:
        raise ValueError(remedy)
    return meanings[word]


def _number(value: object, annotation: Any) -> float:
    kind, bounds = get_args(annotation) or (annotation, msgspec.Meta())
    if kind is int and isinstance(value, str) and re.fullmatch(r"\s*[1-9]\d{0,2}\.000\s*", value):
        raise ValueError("the point could be a decimal point or a thousands separator; write digits only")
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, msgspec.ValidationError):
            if math.isfinite(number := float(value)):
                return msgspec.convert(number, annotation, strict=False)
    least = f", {bounds.ge} or more" if bounds.ge is not None else f" above {bounds.gt}" * (bounds.gt is not None)
    raise ValueError(f"use a whole number{least}, in digits only" if kind is int else f"use a number{least}")


def _text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("use text")
    return str(value)
