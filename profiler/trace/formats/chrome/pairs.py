"""Join events that come as a begin and an end."""

from collections import defaultdict
from typing import Any

import msgspec

from profiler.trace.formats.chrome.events import Event


class _Phase(msgspec.Struct, gc=False):
    ph: Any = None


_decode_phases = msgspec.json.Decoder(list[_Phase]).decode


class Pairs:
    def __init__(self) -> None:
        self._open: defaultdict[tuple[Any, Any], list[Event]] = defaultdict(list)
        self._stray_ends = 0

    @property
    def unpaired(self) -> int:
        return self._stray_ends + sum(map(len, self._open.values()))

    def completed(self, text: bytes, events: list[Event]) -> list[Event]:
        """The events that end in this batch, with their durations."""
        if b'"B"' not in text and b'"E"' not in text:
            return []
        whole = []
        for event, phase in zip(events, _decode_phases(text), strict=True):
            if phase.ph == "B":
                self._open[event.pid, event.tid].append(event)
            elif phase.ph == "E" and (begun := self._open[event.pid, event.tid]):
                whole.append(begun.pop())
                whole[-1].dur = event.ts - whole[-1].ts
            else:
                self._stray_ends += phase.ph == "E"
        return whole
