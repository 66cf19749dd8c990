"""Another format's events, rewritten as Kineto's."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec

from profiler.trace.formats.chrome.source import Damage

T = TypeVar("T")
KinetoEvent = dict[str, Any]
_BATCH = 4096


@dataclass
class Converted:
    events: Iterator[KinetoEvent]
    metadata: dict[str, Any]
    damage: Damage = field(default_factory=Damage)

    def batches(self, decode: Callable[[bytes], T]) -> Iterator[T]:
        while batch := list(itertools.islice(self.events, _BATCH)):
            try:
                yield decode(msgspec.json.encode(batch))
            except (msgspec.MsgspecError, UnicodeError, OverflowError):
                self.damage.repairs["dropped_events"] += 1
                self.damage.bytes_skipped += 1


def timed(
    category: str, name: str, lane: tuple[Any, Any], start_ns: int, length_ns: int, /, **args: Any
) -> KinetoEvent:
    times = {"ts": start_ns / 1e3, "dur": length_ns / 1e3}
    return {"ph": "X", "cat": category, "name": name, "pid": lane[0], "tid": lane[1], **times, "args": args}


def label(process: Any, text: str) -> KinetoEvent:
    return {"ph": "M", "name": "process_labels", "pid": process, "tid": 0, "args": {"labels": text}}
