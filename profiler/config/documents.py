"""
`${oc.env:NAME,default}` and `${other.key}` in OmegaConf's syntax, resolved only where the profiler reads a value.

OmegaConf's public interface cannot do this for a file. It calls any resolver that the program has registered, `eval`
included, has no limit on expansion, and refuses a file for a fault in the user's own part of it.

Read a YAML or JSON file into plain data, without judging the parts that belong to the user.

YAML is built from parser events. That accepts repeated anchors and unknown tags, constructs no object, and never
expands an alias. Scalars stay text, so the type of their field decides what `1e3` or `010` means.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from profiler.common.errors import ConfigError

MAX_BYTES = 1024 * 1024
MAX_DEPTH = 64
MAX_EXPANDED_VALUES = 1_000_000
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_NULLS = {"", "~", "null", "Null", "NULL"}


class Block(dict[str, Any]):
    """A mapping that remembers which keys were given twice."""

    def __init__(self, pairs: Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__()
        self.repeated: list[str] = []
        for key, value in pairs:
            if key in self:
                self.repeated.append(key)
            self[key] = value


@dataclass(frozen=True)
class Unusable:
    """A value that is an error only if the profiler needs it."""

    reason: str


def read_document(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read the config ({error}). Give the path of a YAML or JSON file.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"The config is larger than the limit of {MAX_BYTES:,} bytes. Move the block to its own file."
        )
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"Line {line} is neither UTF-8 nor UTF-16 text. Save the file as UTF-8.") from None
    if text.lstrip().startswith("{") or path.suffix.lower() == ".json":
        try:
            return parse_json(text)
        except json.JSONDecodeError as error:
            # Flow-style YAML also starts with a brace, and forgives a trailing comma.
            try:
                return parse_yaml(text)
            except ConfigError:
                raise ConfigError(f"Not valid JSON: {error}. Correct the syntax there.") from None
    return parse_yaml(text)


def parse_json(text: str | bytes) -> Any:
    try:
        document = json.loads(text, object_pairs_hook=Block, parse_int=lambda n: int(n) if len(n) < 30 else n)
    except RecursionError:
        raise _too_deep() from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = (
            item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)
        )
        level = [child for children in containers for child in children]
    if level:
        raise _too_deep()
    return document


def parse_yaml(text: str) -> Any:
    events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    builder = _Builder(events)
    try:
        documents = [builder.build(next(events), 0) for event in events if isinstance(event, yaml.DocumentStartEvent)]
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):
            raise _too_deep() from None
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise ConfigError(f"Not valid YAML: {problem}. Correct the syntax there; indent with spaces.") from None
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise ConfigError("The file holds several YAML documents. Keep one, or remove the `---` between them.")
    return documents[0] if documents else None


def _too_deep() -> ConfigError:
    return ConfigError(f"The config is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def build(self, event: Any, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise _too_deep()
        if isinstance(event, yaml.AliasEvent):
            unknown = Unusable(f"the alias *{event.anchor} has no anchor before it")
            value, size = self._anchors.get(event.anchor or "", (unknown, 1))
            self._count(size)
            return value
        before = self._values
        self._count(1)
        if isinstance(event, yaml.ScalarEvent):
            value = None if not event.style and event.value in _NULLS else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._children(depth)
        else:
            value = _merged_block(self._children(depth))
        if event.tag and event.tag not in _STANDARD_TAGS:
            value = Unusable(f"it has the tag {event.tag}, and a config never runs code")
        if event.anchor:
            self._anchors[event.anchor] = (value, self._values - before)
        return value

    def _children(self, depth: int) -> list[Any]:
        children = []
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            children.append(self.build(event, depth + 1))
        return children

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > MAX_EXPANDED_VALUES:
            raise ConfigError(
                f"The config's aliases expand past the limit of {MAX_EXPANDED_VALUES:,} values. "
                "Move the block to its own file."
            )


def _merged_block(children: list[Any]) -> Block | Unusable:
    pairs = [
        (key if isinstance(key, str) else "?", value) for key, value in zip(children[::2], children[1::2], strict=True)
    ]
    block = Block(pair for pair in pairs if pair[0] != "<<")
    for merged in (value for key, value in pairs if key == "<<"):
        for source in merged if isinstance(merged, list) else [merged]:
            if not isinstance(source, dict):
                return source if isinstance(source, Unusable) else Unusable("`<<` is given something that is no block")
            for key, value in source.items():
                block.setdefault(key, value)
    return block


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
