"""
Join events that come as a begin and an end.

The fields of an event that analysis reads. The decoder skips all others without building them.
"""

from collections import defaultdict
from decimal import Decimal
from math import nan
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

_NOTHING = Raw(b"")


class Arguments(Struct, gc=False, frozen=True):
    # In the order in which torch writes them, which is the order in which the decoder tries them.
    external: int = field(name="External id", default=0)
    sequence: int = field(name="Sequence number", default=-1)
    concrete: Raw = field(name="Concrete Inputs", default=_NOTHING)
    types: Raw = field(name="Input type", default=_NOTHING)
    strides: Raw = field(name="Input Strides", default=_NOTHING)
    dims: Raw = field(name="Input Dims", default=_NOTHING)
    index: int = field(name="Ev Idx", default=-1)
    correlation: int = -1
    reserved: int = field(name="Total Reserved", default=0)
    allocated: int = field(name="Total Allocated", default=0)
    change: int = field(name="Bytes", default=0)
    device_id: int = field(name="Device Id", default=-1)
    device_type: int = field(name="Device Type", default=0)
    address: int = field(name="Addr", default=0)
    collective: Raw = field(name="Collective name", default=_NOTHING)
    elements_in: Raw = field(name="In msg nelems", default=_NOTHING)
    elements_out: Raw = field(name="Out msg nelems", default=_NOTHING)
    dtype: Raw = _NOTHING
    group: Raw = field(name="Process Group Name", default=_NOTHING)
    members: Raw = field(name="Process Group Ranks", default=_NOTHING)
    source: Raw = field(name="Src Rank", default=_NOTHING)
    destination: Raw = field(name="Dst Rank", default=_NOTHING)
    name: Raw = _NOTHING


NO_ARGUMENTS = Arguments()


class Event(Struct, gc=False):
    cat: str | None = ""
    name: str = ""
    pid: int | str | None = 0
    tid: int | str | None = 0
    ts: float = nan
    dur: float = nan
    args: Arguments | None = NO_ARGUMENTS


class ExactTime(Struct, gc=False):
    ts: Decimal = Decimal(0)


decode_events = msgspec.json.Decoder(list[Event], strict=False).decode
decode_exact_times = msgspec.json.Decoder(list[ExactTime], strict=False).decode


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
