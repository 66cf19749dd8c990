"""`${oc.env:NAME,default}` and `${other.key}` in OmegaConf's syntax, resolved only where the profiler reads a value.

OmegaConf's public interface cannot do this for a file. It calls any resolver that the program has registered, `eval`
included, has no limit on expansion, and refuses a file for a fault in the user's own part of it.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

from profiler.errors import ConfigError

MAX_LOOKUPS = 1000
MAX_CHAIN = 32
MAX_TEXT = 64 * 1024
KeyPath = tuple[str, ...]
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
# A default in quotes is one mark, since it may hold any of the others.
_MARK = re.compile(r""",\s*(?:'[^']*'|"[^"]*")(?=\s*\})|[{}:,]""")


class _UnresolvableError(Exception):
    """Its text is the cause."""


class Interpolator:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._lookups = 0

    def resolve(self, value: Any, at: KeyPath) -> Any:
        try:
            return self._resolve(value, at, 0)
        except _UnresolvableError as cause:
            raise ConfigError(
                f"{'.'.join(at)}: cannot resolve {str(value)[:100]!r}: {cause}. Correct it, or write the value out."
            ) from None

    def _resolve(self, value: Any, at: KeyPath, depth: int) -> Any:
        if isinstance(value, list | tuple):
            return [
                self._resolve(item, (*at, str(index)), depth) if isinstance(item, str) else item
                for index, item in enumerate(value)
            ]
        if not isinstance(value, str) or "${" not in value:
            return value
        self._lookups += value.count("${")
        if self._lookups > MAX_LOOKUPS or depth > MAX_CHAIN:
            raise _UnresolvableError(f"it refers to itself, or needs more than {MAX_LOOKUPS} look-ups")
        text, rest = "", _within_limit(value)
        while opening := _OPENING.search(rest):
            text += rest[: opening.start()] + "\\" * (len(opening[1]) // 2)
            if len(opening[1]) % 2:
                text, rest = text + "${", rest[opening.end() :]
                continue
            expression, closing, rest = _partition(rest[opening.end() :], "}")
            if not closing:
                raise _UnresolvableError("a `${` is never closed")
            result = self._evaluate(expression, at, depth + 1)
            if not text and not rest:
                return result
            if isinstance(result, Mapping | list):
                raise _UnresolvableError("it puts a block or a list into text")
            text = _within_limit(text + str(result))
        return _within_limit(text + rest)

    def _evaluate(self, expression: str, at: KeyPath, depth: int) -> Any:
        name, colon, arguments = _partition(expression, ":")
        if not colon:
            return self._follow(str(self._resolve(name, at, depth)).strip(), at, depth)
        if name.strip() != "oc.env":
            raise _UnresolvableError("the only resolver is oc.env, since a config never runs code")
        variable, comma, default = (part.strip() for part in _partition(arguments, ","))
        variable = str(self._resolve(variable.strip("'\""), at, depth))
        if variable in os.environ:
            return os.environ[variable]
        if not comma:
            raise ConfigError(
                f"{'.'.join(at)} needs the environment variable {variable}, which is not set. "
                f"Set it, or give a default: ${{oc.env:{variable},VALUE}}."
            )
        return None if default == "null" else self._resolve(default.strip("'\""), at, depth)

    def _follow(self, reference: str, at: KeyPath, depth: int) -> Any:
        dots = len(reference) - len(reference.lstrip("."))
        target = (*(at[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", reference))
        if not target:
            raise _UnresolvableError("it names no key")
        node = self._root
        for length, key in enumerate(target, 1):
            if isinstance(node, Mapping) and key in node:
                node = node[key]
            elif isinstance(node, list) and key.isdecimal() and int(key) < len(node):
                node = node[int(key)]
            else:
                raise _UnresolvableError(f"the config has no key {'.'.join(target)}")
            if isinstance(node, str) or length == len(target):
                node = self._resolve(node, target[:length], depth)
        return node


def _partition(text: str, separator: str) -> tuple[str, str, str]:
    """Like `str.partition`, at the first separator that is outside all braces."""
    depth = 0
    for mark in _MARK.finditer(text):
        if depth == 0 and mark[0].startswith(separator):
            return text[: mark.start()], separator, text[mark.start() + 1 :]
        depth += (mark[0] == "{") - (mark[0] == "}")
    return text, "", ""


def _within_limit(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise _UnresolvableError(f"it comes to more than {MAX_TEXT} characters")
    return text
