"""Read a YAML or JSON file into plain data, and resolve the `${...}` in its values.

The file may be the trainer's whole config, so a fault in a part that belongs to the user must not be an error.

YAML is built from parser events. That accepts repeated anchors and unknown tags, constructs no object, and never
expands an alias. Scalars stay text, so the type of their field decides what `1e3` or `010` means.

`${oc.env:NAME,default}` and `${other.key}` have OmegaConf's syntax, and are resolved only where the profiler reads a
value. OmegaConf's public interface cannot do this for a file. It calls any resolver that the program has registered,
`eval` included, has no limit on expansion, and refuses a file for a fault in the user's own part of it.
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

# These bound the time and the memory that a file can take to read.
MAX_BYTES = 1024 * 1024
MAX_DEPTH = 64
MAX_EXPANDED_VALUES = 1_000_000
# And these bound interpolation: the `${...}` in all, the references followed in a row, and the length of a result.
MAX_LOOKUPS = 1000
MAX_CHAIN = 32
MAX_TEXT = 64 * 1024
# A longer integer in JSON stays text, which is an error only if the profiler reads it.
_MAX_INTEGER_CHARACTERS = 29
# An error message quotes this much of a value.
_MAX_QUOTED_CHARACTERS = 100

_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_YAML_NULLS = {"", "~", "null", "Null", "NULL"}
_YAML_MERGE_KEY = "<<"
# A `${`, with all the backslashes before it.
_OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
# The marks that structure an expression. A default in quotes counts as one mark, since it may hold any of the others.
_MARK = re.compile(r""",\s*(?:'[^']*'|"[^"]*")(?=\s*\})|[{}:,]""")

KeyPath = tuple[str, ...]
"""The keys that lead from the top of a document to one value."""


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
    """Stands for a value that could not be read. That is an error only if the profiler needs the value."""

    reason: str


def read_document(path: Path) -> Any:
    """Return the content of a YAML or JSON file as blocks, lists and scalars."""
    text = _read_text(path)
    looks_like_json = text.lstrip().startswith("{") or path.suffix.lower() == ".json"
    if not looks_like_json:
        return parse_yaml(text)
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        # Flow-style YAML also starts with a brace, and forgives a trailing comma.
        try:
            return parse_yaml(text)
        except ConfigError:
            raise ConfigError(f"Not valid JSON: {error}. Correct the syntax there.") from None


def parse_json(text: str | bytes) -> Any:
    """Parse JSON, with a Block for each object. Raise ConfigError if it is nested too deeply."""
    try:
        document = json.loads(text, object_pairs_hook=Block, parse_int=_parse_integer)
    except RecursionError:
        raise _too_deep_error() from None
    if _is_too_deep(document):
        raise _too_deep_error()
    return document


def parse_yaml(text: str) -> Any:
    """Parse one YAML document, with a Block for each mapping and text for each scalar. Return None if it is empty."""
    events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    builder = _YamlBuilder(events)
    documents = []
    try:
        for event in events:
            if isinstance(event, yaml.DocumentStartEvent):
                document = builder.build(next(events), depth=0)
                if document is not None:
                    documents.append(document)
    except yaml.YAMLError as error:
        if "nesting depth" in str(error):
            raise _too_deep_error() from None
        problem = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise ConfigError(f"Not valid YAML: {problem}. Correct the syntax there; indent with spaces.") from None
    if len(documents) > 1:
        raise ConfigError("The file holds several YAML documents. Keep one, or remove the `---` between them.")
    return documents[0] if documents else None


class Interpolator:
    """Resolves the `${...}` in the values of one document. All of them together may take MAX_LOOKUPS look-ups."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._lookups = 0

    def resolve(self, value: Any, key_path: KeyPath) -> Any:
        """Return `value`, which stands at `key_path` in the document, with its `${...}` replaced."""
        try:
            return self._resolve(value, key_path, depth=0)
        except _UnresolvableError as cause:
            quote = str(value)[:_MAX_QUOTED_CHARACTERS]
            raise ConfigError(
                f"{'.'.join(key_path)}: cannot resolve {quote!r}: {cause}. Correct it, or write the value out."
            ) from None

    def _resolve(self, value: Any, key_path: KeyPath, depth: int) -> Any:
        if isinstance(value, list | tuple):
            items = list(value)
            for index, item in enumerate(value):
                if isinstance(item, str):
                    items[index] = self._resolve(item, (*key_path, str(index)), depth)
            return items
        if not isinstance(value, str) or "${" not in value:
            return value
        self._lookups += value.count("${")
        if self._lookups > MAX_LOOKUPS or depth > MAX_CHAIN:
            raise _UnresolvableError(f"it refers to itself, or needs more than {MAX_LOOKUPS} look-ups")
        return self._substitute(value, key_path, depth)

    def _substitute(self, template: str, key_path: KeyPath, depth: int) -> Any:
        """Replace each `${...}` in the text. If that is all of the text, the result keeps its own type."""
        text = ""
        rest = _within_limit(template)
        while opening := _OPENING.search(rest):
            # Two backslashes stand for one, and a single one escapes the `${`.
            backslashes, is_escaped = divmod(len(opening[1]), 2)
            text += rest[: opening.start()] + "\\" * backslashes
            rest = rest[opening.end() :]
            if is_escaped:
                text += "${"
                continue
            expression, closing, rest = _partition_outside_braces(rest, "}")
            if not closing:
                raise _UnresolvableError("a `${` is never closed")
            result = self._evaluate(expression, key_path, depth + 1)
            if not text and not rest:
                return result
            if isinstance(result, Mapping | list):
                raise _UnresolvableError("it puts a block or a list into text")
            text = _within_limit(text + str(result))
        return _within_limit(text + rest)

    def _evaluate(self, expression: str, key_path: KeyPath, depth: int) -> Any:
        """Return the value of what stands between `${` and `}`."""
        name, colon, arguments = _partition_outside_braces(expression, ":")
        if not colon:
            reference = str(self._resolve(name, key_path, depth)).strip()
            return self._follow(reference, key_path, depth)
        if name.strip() != "oc.env":
            raise _UnresolvableError("the only resolver is oc.env, since a config never runs code")
        return self._read_environment(arguments, key_path, depth)

    def _read_environment(self, arguments: str, key_path: KeyPath, depth: int) -> Any:
        """Return the value for `NAME` or `NAME,default`."""
        variable, comma, default = _partition_outside_braces(arguments, ",")
        variable = str(self._resolve(_unquote(variable), key_path, depth))
        if variable in os.environ:
            return os.environ[variable]
        if not comma:
            raise ConfigError(
                f"{'.'.join(key_path)} needs the environment variable {variable}, which is not set. "
                f"Set it, or give a default: ${{oc.env:{variable},VALUE}}."
            )
        if default.strip() == "null":
            return None
        return self._resolve(_unquote(default), key_path, depth)

    def _follow(self, reference: str, key_path: KeyPath, depth: int) -> Any:
        """Return the value that `a.b[0]` names. With leading dots it is relative, and each dot goes up one level."""
        dots = len(reference) - len(reference.lstrip("."))
        base = key_path[:-dots] if dots else ()
        target = (*base, *re.findall(r"[^.\[\]]+", reference))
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
            # Text on the way may itself refer to the block in which the path goes on.
            if isinstance(node, str) or length == len(target):
                node = self._resolve(node, target[:length], depth)
        return node


class _UnresolvableError(Exception):
    """A `${...}` cannot be resolved. The text is the cause, as a part of a sentence."""


def _partition_outside_braces(text: str, separator: str) -> tuple[str, str, str]:
    """Split like `str.partition`, at the first separator that is outside all braces."""
    depth = 0
    for mark in _MARK.finditer(text):
        if depth == 0 and mark[0].startswith(separator):
            return text[: mark.start()], separator, text[mark.start() + 1 :]
        if mark[0] == "{":
            depth += 1
        elif mark[0] == "}":
            depth -= 1
    return text, "", ""


def _unquote(argument: str) -> str:
    return argument.strip().strip("'\"")


def _within_limit(text: str) -> str:
    if len(text) > MAX_TEXT:
        raise _UnresolvableError(f"it comes to more than {MAX_TEXT} characters")
    return text


def _read_text(path: Path) -> str:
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
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"Line {line} is neither UTF-8 nor UTF-16 text. Save the file as UTF-8.") from None


def _parse_integer(digits: str) -> int | str:
    return int(digits) if len(digits) <= _MAX_INTEGER_CHARACTERS else digits


def _is_too_deep(document: Any) -> bool:
    """Return whether any value lies more than MAX_DEPTH levels below the top."""
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        next_level: list[Any] = []
        for value in level:
            if isinstance(value, dict):
                next_level.extend(value.values())
            elif isinstance(value, list):
                next_level.extend(value)
        level = next_level
    return bool(level)


def _too_deep_error() -> ConfigError:
    return ConfigError(f"The config is nested deeper than the limit of {MAX_DEPTH} levels. Flatten it.")


class _YamlBuilder:
    """Builds plain data from a YAML parser's events. An alias shares its anchor's value, but counts as a copy."""

    def __init__(self, events: Iterator[Any]) -> None:
        self._events = events
        # Each anchor's value, and the number of values in it.
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._value_count = 0

    def build(self, event: Any, depth: int) -> Any:
        """Return the value that begins with `event`, and consume the rest of its events."""
        if depth > MAX_DEPTH:
            raise _too_deep_error()
        if isinstance(event, yaml.AliasEvent):
            unknown = Unusable(f"the alias *{event.anchor} has no anchor before it")
            value, size = self._anchors.get(event.anchor or "", (unknown, 1))
            self._count(size)
            return value
        count_before = self._value_count
        self._count(1)
        if isinstance(event, yaml.ScalarEvent):
            is_null = not event.style and event.value in _YAML_NULLS
            value = None if is_null else event.value
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._build_children(depth)
        else:
            value = _build_block(self._build_children(depth))
        if event.tag and event.tag not in _STANDARD_TAGS:
            value = Unusable(f"it has the tag {event.tag}, and a config never runs code")
        if event.anchor:
            self._anchors[event.anchor] = (value, self._value_count - count_before)
        return value

    def _build_children(self, depth: int) -> list[Any]:
        children = []
        event = next(self._events)
        while not isinstance(event, yaml.CollectionEndEvent):
            children.append(self.build(event, depth + 1))
            event = next(self._events)
        return children

    def _count(self, values: int) -> None:
        self._value_count += values
        if self._value_count > MAX_EXPANDED_VALUES:
            raise ConfigError(
                f"The config's aliases expand past the limit of {MAX_EXPANDED_VALUES:,} values. "
                "Move the block to its own file."
            )


def _build_block(keys_and_values: list[Any]) -> Block | Unusable:
    """Return the block for a list of alternating keys and values. Its own keys win over those that `<<` merges in."""
    pairs = []
    merged_blocks = []
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        if not isinstance(key, str):
            pairs.append(("?", value))
        elif key != _YAML_MERGE_KEY:
            pairs.append((key, value))
        elif isinstance(value, list):
            merged_blocks.extend(value)
        else:
            merged_blocks.append(value)
    block = Block(pairs)
    for merged in merged_blocks:
        if isinstance(merged, Unusable):
            return merged
        if not isinstance(merged, dict):
            return Unusable("`<<` is given something that is no block")
        for key, value in merged.items():
            block.setdefault(key, value)
    return block
