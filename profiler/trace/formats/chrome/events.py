"""The events of Kineto, torch's tracing library: how they are decoded, and how other formats' readers make them.

The structs list only the fields that analysis reads. The decoder skips all others without building them.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from math import nan
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from profiler.trace.formats import Batch
from profiler.trace.formats.chrome.source import Damage
from profiler.trace.table import Lane, LaneId

_ABSENT = Raw(b"")
_CONVERTED_BATCH_EVENTS = 4096
"""Another format's events are encoded and decoded this many at a time."""

KinetoEvent = dict[str, Any]
"""An event as it stands in a trace's JSON."""


class Arguments(Struct, gc=False, frozen=True):
    """An event's `args`. A field of the type `Raw` is left as JSON, and is only parsed where it is needed."""

    # The fields are in the order in which torch writes them, which is the order in which the decoder tries them.
    external_id: int = field(name="External id", default=0)
    sequence_number: int = field(name="Sequence number", default=-1)
    concrete_inputs: Raw = field(name="Concrete Inputs", default=_ABSENT)
    input_types: Raw = field(name="Input type", default=_ABSENT)
    input_strides: Raw = field(name="Input Strides", default=_ABSENT)
    input_dims: Raw = field(name="Input Dims", default=_ABSENT)
    event_index: int = field(name="Ev Idx", default=-1)
    correlation: int = -1
    # An allocation or a release has these.
    reserved: int = field(name="Total Reserved", default=0)
    allocated: int = field(name="Total Allocated", default=0)
    size: int = field(name="Bytes", default=0)
    device_id: int = field(name="Device Id", default=-1)
    device_type: int = field(name="Device Type", default=0)
    address: int = field(name="Addr", default=0)
    # A collective has these.
    collective: Raw = field(name="Collective name", default=_ABSENT)
    elements_in: Raw = field(name="In msg nelems", default=_ABSENT)
    elements_out: Raw = field(name="Out msg nelems", default=_ABSENT)
    dtype: Raw = _ABSENT
    group: Raw = field(name="Process Group Name", default=_ABSENT)
    members: Raw = field(name="Process Group Ranks", default=_ABSENT)
    source_rank: Raw = field(name="Src Rank", default=_ABSENT)
    destination_rank: Raw = field(name="Dst Rank", default=_ABSENT)
    # The event that names a thread has this.
    name: Raw = _ABSENT


NO_ARGUMENTS = Arguments()


class Event(Struct, gc=False):
    """One event of a Chrome trace. Its times are microseconds, and NaN where it has none."""

    cat: str | None = ""
    name: str = ""
    pid: LaneId = 0
    tid: LaneId = 0
    ts: float = nan
    dur: float = nan
    args: Arguments | None = NO_ARGUMENTS


class ExactTime(Struct, gc=False):
    """An event's time with all of its digits, for traces whose times are too large for a float."""

    ts: Decimal = Decimal(0)


class _Phase(Struct, gc=False):
    """An event's phase. Few traces need it, so it is no field of `Event`."""

    ph: Any = None


decode_events = msgspec.json.Decoder(list[Event], strict=False).decode
decode_exact_times = msgspec.json.Decoder(list[ExactTime], strict=False).decode
_decode_phases = msgspec.json.Decoder(list[_Phase]).decode


class BeginEndPairs:
    """Joins the events that a trace writes in two halves: a begin (`B`), and an end (`E`) on the same lane."""

    def __init__(self) -> None:
        self._begun: defaultdict[Lane, list[Event]] = defaultdict(list)
        self._stray_ends = 0

    @property
    def unpaired(self) -> int:
        """The number of begins and ends so far that lack their other half."""
        return self._stray_ends + sum(map(len, self._begun.values()))

    def completed(self, text: bytes, events: list[Event]) -> list[Event]:
        """Return the events that end in this batch, with their durations. `text` is the JSON of `events`."""
        if b'"B"' not in text and b'"E"' not in text:
            return []
        completed = []
        for event, phase in zip(events, _decode_phases(text), strict=True):
            if phase.ph == "B":
                self._begun[event.pid, event.tid].append(event)
            elif phase.ph == "E":
                begun = self._begun[event.pid, event.tid]
                if begun:
                    begin = begun.pop()
                    begin.dur = event.ts - begin.ts
                    completed.append(begin)
                else:
                    self._stray_ends += 1
        return completed


@dataclass
class ConvertedEvents:
    """Another format's events, rewritten as Kineto's. They are read just as a Chrome trace's `EventStream` is."""

    events: Iterator[KinetoEvent]
    metadata: dict[str, Any]
    damage: Damage

    def batches(self, decode: Callable[[bytes], Batch]) -> Iterator[Batch]:
        """Call `decode` on one JSON array of events after another. A batch that it refuses counts as damage."""
        while events := list(itertools.islice(self.events, _CONVERTED_BATCH_EVENTS)):
            try:
                yield decode(msgspec.json.encode(events))
            except (msgspec.MsgspecError, UnicodeError, OverflowError):
                self.damage.repairs["dropped_events"] += 1
                # The batch's size in the file is not known, but any skipped byte marks the table as damaged.
                self.damage.bytes_skipped += 1


def timed_event(category: str, name: str, lane: Lane, start_ns: int, duration_ns: int, /, **args: Any) -> KinetoEvent:
    """Return an event that has a start and a duration."""
    process, thread = lane
    return {
        "ph": "X",
        "cat": category,
        "name": name,
        "pid": process,
        "tid": thread,
        "ts": start_ns / 1e3,
        "dur": duration_ns / 1e3,
        "args": args,
    }


def process_label(process: LaneId, text: str) -> KinetoEvent:
    """Return the event that gives a process a label in a trace viewer."""
    return {"ph": "M", "name": "process_labels", "pid": process, "tid": 0, "args": {"labels": text}}
