"""`${oc.env:NAME,default}` and `${other.key}`, resolved only where the profiler reads a value.

OmegaConf parses and evaluates each expression, and asks us for the keys and resolvers in it. Left to itself it would
call any resolver that the program has registered, `eval` included, with no limit on expansion, and would refuse a
file for a fault in the user's own part of it.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from profiler.errors import ConfigError

MAX_LOOKUPS = 1000
MAX_CHAIN = 32
MAX_TEXT = 64 * 1024
KeyPath = tuple[str, ...]
_MARKS = re.compile(r"""(?<!\\)\$\{(\s*oc\.env\s*:)?|,\s*(?:'[^']*'(?=\s*\})|"[^"]*"(?=\s*\}))?|\}""")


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
        result = self._evaluate(value, at, depth + 1) if len(value) <= MAX_TEXT else value
        if isinstance(result, str) and len(result) > MAX_TEXT:
            raise _refusal(at, value, f"it comes to more than {MAX_TEXT} characters")
        return result

    def _evaluate(self, text: str, at: KeyPath, depth: int) -> Any:
        from omegaconf.errors import OmegaConfBaseException
        from omegaconf.grammar_parser import parse
        from omegaconf.grammar_visitor import GrammarVisitor

        expression, defaults = _without_defaults(text)

        def look_up(reference: str, _memo: object) -> Any:
            found = self._follow(reference, at, depth)
            return _Container(found, at, text) if isinstance(found, Mapping | list) else found

        def call_resolver(name: str, args: tuple[Any, ...], args_str: object) -> Any:
            if name != "oc.env":
                raise _refusal(at, text, "the only resolver is oc.env, since a config never runs code")
            variable = str(args[0]) if args else ""
            if variable in os.environ:
                return os.environ[variable]
            if len(args) != 2 or args[1] not in range(len(defaults)):
                raise ConfigError(
                    f"{'.'.join(at)} needs the environment variable {variable}, which is not set. "
                    f"Set it, or give a default: ${{oc.env:{variable},VALUE}}."
                )
            default = defaults[int(args[1])]
            return None if default == "null" else self.resolve(default.strip("'\""), at, depth)

        try:
            result = GrammarVisitor(look_up, call_resolver, None).visit(parse(expression))
        except (OmegaConfBaseException, RecursionError) as error:
            raise _refusal(at, text, f"OmegaConf cannot read it ({str(error)[:100]})") from None
        return result.value if isinstance(result, _Container) else result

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


@dataclass
class _Container:
    """A block or a list, which may be the whole of a value but no part of a text."""

    value: Any
    at: KeyPath
    text: str

    def __str__(self) -> str:
        raise _refusal(self.at, self.text, "it puts a block or a list into text")


def _without_defaults(text: str) -> tuple[str, list[str]]:
    """Replaces each default of oc.env by its index in the list that comes with it.

    A default is plain text, resolved only if it is used. OmegaConf would refuse `~/runs`, and read `1.10` as `1.1`.
    """
    pieces: list[str] = []
    defaults: list[str] = []
    is_env: list[bool] = []
    copied_to = default_depth = 0
    for mark in _MARKS.finditer(text):
        if mark[0].startswith("$"):
            is_env.append(bool(mark[1]))
        elif mark[0] != "}":
            if is_env and is_env[-1] and not default_depth:
                pieces += [text[copied_to : mark.start() + 1], str(len(defaults))]
                copied_to, default_depth = mark.start() + 1, len(is_env)
        elif is_env:
            if len(is_env) == default_depth:
                defaults.append(text[copied_to : mark.start()].strip())
                copied_to, default_depth = mark.start(), 0
            is_env.pop()
    return "".join([*pieces, text[copied_to:]]), defaults


def _refusal(at: KeyPath, value: str, cause: str) -> ConfigError:
    return ConfigError(f"{'.'.join(at)}: cannot resolve {value[:100]!r}: {cause}. Correct it, or write the value out.")
