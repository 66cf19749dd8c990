"""`${oc.env:NAME,default}` and `${other.key}`, resolved only where the profiler reads a value.

OmegaConf's own resolution would call any resolver that the program has registered, `eval` included, and has no
limit on expansion. Nodes that a program hands over are still resolved by OmegaConf.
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


class Interpolator:
    def __init__(self, root: Any) -> None:
        self._root = root
        self._lookups = 0

    def resolve(self, value: Any, at: KeyPath, depth: int = 0) -> Any:
        if isinstance(value, list | tuple):
            return [
                self.resolve(item, (*at, str(index)), depth) if isinstance(item, str) else item
                for index, item in enumerate(value)
            ]
        if not isinstance(value, str) or "${" not in value:
            return value
        self._lookups += value.count("${")
        if self._lookups > MAX_LOOKUPS or depth > MAX_CHAIN:
            raise _refusal(at, value, f"it refers to itself, or needs more than {MAX_LOOKUPS} look-ups")
        parts = [
            self._evaluate(text, at, depth + 1) if is_expression else text for text, is_expression in _split(value, at)
        ]
        if len(parts) == 1:
            return parts[0]
        if any(isinstance(part, Mapping | list) for part in parts) or sum(len(str(part)) for part in parts) > MAX_TEXT:
            raise _refusal(at, value, f"it puts a block, a list or more than {MAX_TEXT} characters into text")
        return "".join(map(str, parts))

    def _evaluate(self, expression: str, at: KeyPath, depth: int) -> Any:
        resolver, colon, arguments = expression.strip().partition(":")
        if not colon:
            return self._follow(expression.strip(), at, depth)
        if resolver.strip() != "oc.env":
            raise _refusal(at, f"${{{expression}}}", "the only resolver is oc.env, since a config never runs code")
        name, has_default, default = (part.strip() for part in arguments.partition(","))
        if (name := name.strip("'\"")) in os.environ:
            return os.environ[name]
        if not has_default:
            raise ConfigError(
                f"{'.'.join(at)} needs the environment variable {name}, which is not set. "
                f"Set it, or give a default: ${{oc.env:{name},VALUE}}."
            )
        return None if default == "null" else self.resolve(default.strip("'\""), at, depth)

    def _follow(self, reference: str, at: KeyPath, depth: int) -> Any:
        dots = len(reference) - len(reference.lstrip("."))
        target = (*(at[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", reference))
        node = self._root
        for length, key in enumerate(target, 1):
            if isinstance(node, Mapping) and key in node:
                node = node[key]
            elif isinstance(node, list) and key.isdecimal() and int(key) < len(node):
                node = node[int(key)]
            else:
                raise _refusal(at, f"${{{reference}}}", f"the config has no key {'.'.join(target)}")
            if isinstance(node, str) or length == len(target):
                node = self.resolve(node, target[:length], depth)
        return node


def _split(text: str, at: KeyPath) -> list[tuple[str, bool]]:
    """The literal parts and the outermost expressions of `text`."""
    parts, start, depth = [], 0, 0
    for mark in re.finditer(r"(?<!\\)\$\{|\}", text):
        if mark[0] != "}":
            if depth == 0:
                parts.append((text[start : mark.start()], False))
                start = mark.end()
            depth += 1
        elif depth:
            depth -= 1
            if depth == 0:
                parts.append((text[start : mark.start()], True))
                start = mark.end()
    if depth:
        raise _refusal(at, text, "a closing brace is missing")
    parts.append((text[start:], False))
    return [
        (part if is_expression else part.replace("\\${", "${"), is_expression)
        for part, is_expression in parts
        if part or is_expression
    ]


def _refusal(at: KeyPath, value: str, cause: str) -> ConfigError:
    return ConfigError(f"{'.'.join(at)}: cannot resolve {value[:100]!r}: {cause}. Correct it, or write the value out.")
