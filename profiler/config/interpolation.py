"""`${oc.env:NAME,default}` and `${other.key}`, resolved only where the profiler reads a value.

OmegaConf parses and evaluates each expression, and asks us for the keys and resolvers in it. Left to itself it would
call any resolver that the program has registered, `eval` included, with no limit on expansion, and would refuse a
file for a fault in the user's own part of it.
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
_UNQUOTED_DEFAULT = re.compile(r"""(?<!\\)(\$\{oc\.env:\w+,)((?:[^{}'"]|\$\{[^{}'"]*\})*)\}""")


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

        def look_up(reference: str, _memo: object) -> Any:
            found = self._follow(reference, at, depth)
            if isinstance(found, Mapping | list) and not (text.startswith("${") and text.find("}") == len(text) - 1):
                raise _refusal(at, text, "it puts a block or a list into text")
            return found

        def call_resolver(name: str, args: tuple[Any, ...], args_str: object) -> Any:
            if name != "oc.env":
                raise _refusal(at, text, "the only resolver is oc.env, since a config never runs code")
            if len(args) not in (1, 2):
                raise _refusal(at, text, "oc.env takes the name of a variable, and at most one default")
            return self._environment(args, at, depth)

        try:
            return GrammarVisitor(look_up, call_resolver, None).visit(parse(_UNQUOTED_DEFAULT.sub(_quoted, text)))
        except (OmegaConfBaseException, RecursionError) as error:
            raise _refusal(at, text, f"OmegaConf cannot read it ({str(error)[:100]})") from None

    def _environment(self, arguments: tuple[Any, ...], at: KeyPath, depth: int) -> Any:
        name = str(arguments[0])
        if name in os.environ:
            return os.environ[name]
        if len(arguments) == 1:
            raise ConfigError(
                f"{'.'.join(at)} needs the environment variable {name}, which is not set. "
                f"Set it, or give a default: ${{oc.env:{name},VALUE}}."
            )
        return None if arguments[1] in (None, "null") else self.resolve(str(arguments[1]), at, depth)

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


def _quoted(found: re.Match[str]) -> str:
    """A default is plain text, and is resolved only if it is used. Unquoted, OmegaConf would refuse `~/runs`."""
    default = found[2].strip().replace("${", "\\${")
    return f"{found[1]}'{default}'}}"


def _refusal(at: KeyPath, value: str, cause: str) -> ConfigError:
    return ConfigError(f"{'.'.join(at)}: cannot resolve {value[:100]!r}: {cause}. Correct it, or write the value out.")
