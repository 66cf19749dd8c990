"""Read a YAML or JSON file into plain data, without judging the parts that belong to the user.

YAML is built from parser events. That accepts repeated anchors and unknown tags, constructs no object, and never
expands an alias. Scalars stay text, so the type of their field decides what `1e3` or `010` means.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from profiler.errors import ConfigError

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
