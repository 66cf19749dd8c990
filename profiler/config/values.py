"""Turn what people type into the value that a field's annotation asks for.

An annotation such as `Annotated[str, function]` names the function that checks and converts the value. Like the helpers
here, it raises ValueError with the remedy as its text, and `convert` makes a whole message of that.
"""

import contextlib
import math
import numbers
import os
import re
import reprlib
from enum import Enum
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import msgspec

from profiler.common.errors import ConfigError
from profiler.common.ranks import parse_ranks
from profiler.common.urls import has_credentials

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_NULLS = {"", "null", "none", "~"}
# "10.000" is ten in English and ten thousand in German.
_AMBIGUOUS_THOUSANDS = re.compile(r"\s*[1-9]\d{0,2}\.000\s*")
# An error message quotes this much of a value.
_MAX_QUOTED_LEVELS = 2
_MAX_QUOTED_CHARACTERS = 100

_T = TypeVar("_T")


def _parse_folder(text: str) -> str:
    if not text.strip() or re.search(r"[\x00-\x1f]", text):
        raise ValueError("give a folder, with no control characters (in double quotes, write \\ as \\\\)")
    return os.path.expanduser(text.removeprefix("file://"))


Ranks = Annotated[tuple[int, ...], parse_ranks]
FolderPath = Annotated[str, _parse_folder]


def convert(value: object, annotation: Any, key: str) -> Any:
    """Return `value` as `annotation`, or raise a ConfigError that names the key, the value and the remedy."""
    if isinstance(value, str) and has_credentials(value):
        raise ConfigError(
            f"{key} is a URL with credentials in it, which would end up in logs and manifests. "
            "Remove them, and give them through the storage client's environment variables."
        )
    plain_value = value.value if isinstance(value, Enum) else value
    try:
        return _convert(plain_value, annotation)
    except (ValueError, OverflowError) as remedy:
        raise ConfigError(f"{key} cannot be {_short_repr(value)}: {remedy}.") from None


def _convert(value: object, annotation: Any) -> Any:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if annotation in (int, float) or (origin is Annotated and arguments[0] in (int, float)):
        return _to_number(value, annotation)
    if origin is Annotated:
        base_type, parse = arguments
        return parse(_to_text(value) if base_type is str else value)
    if origin is Literal:
        choices = {word.lower(): word for word in arguments}
        return _to_choice(value, choices, f"use one of {', '.join(arguments)}")
    if origin is tuple:
        return tuple(_convert(word, arguments[0]) for word in _to_words(value))
    if type(None) in arguments:
        is_null = value is None or (isinstance(value, str) and value.strip().lower() in _NULLS)
        return None if is_null else _convert(value, arguments[0])
    if annotation is bool:
        return _to_choice(value, _BOOLEANS, "use true or false")
    return _to_text(value)


def _to_choice(value: object, choices: dict[str, _T], remedy: str) -> _T:
    """Return what `choices` has for the value, whose case does not matter."""
    if isinstance(value, str | int):
        word = str(value).strip().lower()
        if word in choices:
            return choices[word]
    raise ValueError(remedy)


def _to_number(value: object, annotation: Any) -> float:
    """Return a finite number within the bounds. `annotation` is int or float, perhaps with a `msgspec.Meta`."""
    number_type, bounds = get_args(annotation) or (annotation, msgspec.Meta())
    if number_type is int and isinstance(value, str) and _AMBIGUOUS_THOUSANDS.fullmatch(value):
        raise ValueError("the point could be a decimal point or a thousands separator; write digits only")
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, msgspec.ValidationError):
            number = float(value)
            if math.isfinite(number):
                return msgspec.convert(number, annotation, strict=False)
    if number_type is int:
        raise ValueError(f"use a whole number{_describe_lower_bound(bounds)}, in digits only")
    raise ValueError(f"use a number{_describe_lower_bound(bounds)}")


def _describe_lower_bound(bounds: msgspec.Meta) -> str:
    if bounds.ge is not None:
        return f", {bounds.ge} or more"
    if bounds.gt is not None:
        return f" above {bounds.gt}"
    return ""


def _to_words(value: object) -> list[str]:
    """Split a value, or each item of a list, at commas and spaces."""
    items = value if isinstance(value, list | tuple) else [value]
    words = []
    for item in items:
        words += re.findall(r"[^\s,]+", _to_text(item))
    return words


def _to_text(value: object) -> str:
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("use text")
    return str(value)


def _short_repr(value: object) -> str:
    shortener = reprlib.Repr()
    shortener.maxlevel = _MAX_QUOTED_LEVELS
    shortener.maxstring = _MAX_QUOTED_CHARACTERS
    shortener.maxother = _MAX_QUOTED_CHARACTERS
    return shortener.repr(value)
