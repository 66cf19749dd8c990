"""Build an EventTable from Kineto's events."""

import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Raw

from profiler.common.accelerators import ACCELERATORS
from profiler.common.errors import ProfilerError
from profiler.common.units import counted
from profiler.trace import classify
from profiler.trace.classify import Kind, operator_kind
from profiler.trace.formats import Events
from profiler.trace.formats.chrome.events import (
    NO_ARGUMENTS,
    Arguments,
    Event,
    Pairs,
    decode_events,
    decode_exact_times,
)
from profiler.trace.formats.chrome.stream import base_time_ns
from profiler.trace.table import (
    ARGUMENTS_MARK,
    MAX_LANES,
    MAX_TIME_NS,
    Allocations,
    EventTable,
    Ints,
    Transfer,
)

# Below this many microseconds a float holds every nanosecond. Torch keeps its timestamps there.
_EXACT_FLOAT_US = 2.0**43
_LARGEST_US = 4e15
_FRACTION = re.compile(rb'"ts"\s*:\s*"?\d{13,}\.\d*[1-9]')
_DEVICE_TYPES = {0: "cpu", **{number: name for name, number in ACCELERATORS.items()}}
_PEER_ARGUMENT = re.compile(rb'\[\s*"",\s*"",\s*"(\d{1,7})"')
_PLAIN, _MEMORY, _LANE_NAME, _ALL_INPUTS, _TYPES, _TRANSFER = range(6)
_COLUMNS = {
    "kind": "u1",
    "name": "i4",
    "lane": "i4",
    "start": "i8",
    "duration": "i8",
    "correlation": "i8",
    "external": "i4",
    "index": "i4",
    "sequence": "i4",
    "dims": "i4",
}
_MEMORY_COLUMNS = ("time", "lane", "size", "allocated", "reserved", "address", "device")


def build_table(stream: Events) -> EventTable:
    builder = TableBuilder()
    for text, events in stream.batches(lambda text: (text, decode_events(text))):
        builder.add(text, events)
    return builder.finish(stream)


class _Numbering(dict[Any, int]):
    """Numbers its keys in order of first use. A look-up of a known key never leaves C."""

    def __init__(self, on_new: Callable[[Any], None] | None = None) -> None:
        self._on_new = on_new

    def __missing__(self, key: Any) -> int:
        number = self[key] = len(self)
        if self._on_new:
            self._on_new(key)
        return number

    def numbers(self, keys: Iterable[Any], count: int) -> Ints:
        return np.fromiter(map(self.__getitem__, keys), np.int32, count)


@dataclass
class Rows:
    """What one builder has read, for another to go on with. Its numbers stand for the entries of these lists."""

    columns: dict[str, bytearray]
    memory: dict[str, bytearray]
    names: list[str]
    lanes: list[tuple[Any, Any]]
    texts: list[bytes]
    devices: list[tuple[int, int]]
    lane_names: dict[tuple[Any, Any], str]
    transfers: dict[int, Transfer]
    events: int
    unknown: Counter[str | None]
    unknown_us: float


class TableBuilder:
    def __init__(self) -> None:
        self._roles, self._kinds = bytearray(), bytearray()
        self._names = _Numbering(lambda name: self._roles.append(_role_of(name)))
        self._categories = _Numbering(lambda category: self._kinds.append(classify.kind_of_category(category)))
        self._lanes, self._texts, self._devices = _Numbering(), _Numbering(), _Numbering()
        self._texts[b""] = 0
        # Byte arrays grow in place, where a list of pieces would need twice the memory to be joined.
        self._columns: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._memory: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._lane_names: dict[tuple[Any, Any], str] = {}
        self._transfers: dict[int, Transfer] = {}
        self._rows = self._events = 0
        self._pairs, self._unknown, self._unknown_us = Pairs(), Counter[str | None](), 0.0

    def add(self, text: bytes, events: list[Event]) -> None:
        count = len(events)
        self._events += count
        arguments = [event.args or NO_ARGUMENTS for event in events]
        name = self._names.numbers([event.name for event in events], count)
        category = self._categories.numbers([event.cat for event in events], count)
        lane = self._lanes.numbers([(event.pid, event.tid) for event in events], count)
        ts = np.fromiter([event.ts for event in events], float, count)
        dur = np.fromiter([event.dur for event in events], float, count)
        kind, role = np.frombuffer(self._kinds, np.uint8)[category], np.frombuffer(self._roles, np.uint8)[name]
        is_timed = np.abs(ts) < _LARGEST_US
        start = _nanoseconds(np.where(is_timed, ts, 0), text)
        keep = (
            is_timed
            & (dur >= 0)
            & (dur < MAX_TIME_NS / 4e3)
            & (kind != Kind.IGNORED)
            & (kind != Kind.UNKNOWN)
            & (role != _MEMORY)
            & ((ts != 0) | (dur != 0))
        )
        columns = {
            "kind": kind,
            "name": name,
            "lane": lane,
            "start": start,
            "duration": np.rint(np.where(keep, dur, 0) * 1e3),
        }
        columns["dims"] = self._shapes(arguments, role)
        columns["external"] = _integers([item.external for item in arguments])
        columns["index"] = _integers([item.index for item in arguments])
        columns["sequence"] = _integers([item.sequence for item in arguments])
        for index in np.flatnonzero(kind == Kind.COLLECTIVE).tolist():
            # The category says what it is, where its name may not.
            name[index] = self._names[classify.as_communication_kernel(events[index].name)]
            kind[index], role[index] = Kind.KERNEL, _TRANSFER
        is_linked = (kind >= Kind.RUNTIME) & (kind <= Kind.COPY)
        columns["correlation"] = (
            _integers([item.correlation for item in arguments]) if is_linked.any() else np.full(count, -1)
        )
        for column, dtype in _COLUMNS.items():
            self._columns[column] += columns[column][keep].astype(dtype, copy=False).tobytes()
        rows = self._rows + np.cumsum(keep) - 1
        self._rows += int(keep.sum())
        for index in np.flatnonzero(keep & (role == _TRANSFER)).tolist():
            self._transfers[int(rows[index])] = _transfer(events[index].name, arguments[index])
        for index in np.flatnonzero(role == _LANE_NAME).tolist():
            self._lane_names[events[index].pid, events[index].tid] = _text(arguments[index].name)
        if len(memory := np.flatnonzero((role == _MEMORY) & is_timed)):
            self._add_allocations([arguments[index] for index in memory.tolist()], start[memory], lane[memory])
        if (is_unknown := (kind == Kind.UNKNOWN) & (dur >= 0)).any():
            self._unknown.update(events[index].cat for index in np.flatnonzero(is_unknown).tolist())
            self._unknown_us += float(dur[is_unknown].sum())
        may_be_paired = np.isnan(dur) & is_timed & (kind != Kind.IGNORED) & (role != _MEMORY)
        if text and may_be_paired.any() and (whole := self._pairs.completed(text, events)):
            self._events -= 2 * len(whole)
            self.add(b"", whole)

    @property
    def has_unpaired_events(self) -> bool:
        return self._pairs.unpaired > 0

    def rows(self) -> Rows:
        return Rows(
            columns={column: self._columns[column] for column in _COLUMNS},
            memory={column: self._memory[column] for column in _MEMORY_COLUMNS},
            names=list(self._names),
            lanes=list(self._lanes),
            texts=list(self._texts),
            devices=list(self._devices),
            lane_names=self._lane_names,
            transfers=self._transfers,
            events=self._events,
            unknown=self._unknown,
            unknown_us=self._unknown_us,
        )

    def extend(self, later: Rows) -> None:
        numbered = {
            "name": self._names.numbers(later.names, len(later.names)),
            "lane": self._lanes.numbers(later.lanes, len(later.lanes)),
            "dims": self._texts.numbers(later.texts, len(later.texts)),
            "device": self._devices.numbers(later.devices, len(later.devices)),
        }
        for own, theirs in ((self._columns, later.columns), (self._memory, later.memory)):
            for column, data in theirs.items():
                if column in numbered:
                    values: Ints = np.frombuffer(data, np.int32 if own is self._columns else np.int64)
                    values[:] = numbered[column][values]
                own[column] += data
        self._transfers |= {self._rows + row: transfer for row, transfer in later.transfers.items()}
        self._lane_names |= later.lane_names
        self._rows += len(later.columns["kind"])
        self._events += later.events
        self._unknown += later.unknown
        self._unknown_us += later.unknown_us

    def _left_out(self) -> list[str]:
        notes = []
        if count := self._unknown.total():
            names = ", ".join(str(category)[:60] for category, _ in self._unknown.most_common(4))
            notes.append(
                f"{counted(count, 'event')} ({count / (count + self._rows):.0%} of all, lasting "
                f"{self._unknown_us / 1e3:,.1f} ms) had to be left out, in categories that are not understood: {names}."
            )
        if self._pairs.unpaired:
            notes.append(f"{counted(self._pairs.unpaired, 'event')} had to be left out, for want of a begin or an end.")
        return notes

    def _shapes(self, arguments: list[Arguments], role: Ints) -> Ints:
        # Joining and splitting turns raw JSON into hashable bytes without a Python call for each event.
        dims = b"\0".join([item.dims for item in arguments]).split(b"\0")
        for index in np.flatnonzero(role == _TYPES).tolist():
            if dims[index]:
                dims[index] = ARGUMENTS_MARK.join((dims[index], arguments[index].types))
        for index in np.flatnonzero(role == _ALL_INPUTS).tolist():
            if dims[index]:
                item = arguments[index]
                dims[index] = ARGUMENTS_MARK.join((dims[index], item.types, item.concrete, item.strides))
        return self._texts.numbers(dims, len(arguments))

    def _add_allocations(self, items: list[Arguments], time: Ints, lane: Ints) -> None:
        figures = _integers(
            [(item.change, item.allocated, item.reserved, item.address & (2**63 - 1)) for item in items]
        )
        device = self._devices.numbers([(item.device_type, item.device_id) for item in items], len(items))
        for column, values in zip(_MEMORY_COLUMNS, (time, lane, *figures.T, device), strict=True):
            self._memory[column] += values.astype(np.int64).tobytes()

    def finish(self, stream: Events) -> EventTable:
        warnings = stream.damage.describe(self._events) + self._left_out()
        if not self._rows:
            remedy = "Record with torch.profiler" if self._unknown else "Check that work was done inside the window"
            raise ProfilerError(" ".join([f"The trace holds no timed events that we can read. {remedy}.", *warnings]))
        columns = {column: np.frombuffer(self._columns[column], dtype) for column, dtype in _COLUMNS.items()}
        start = columns["start"]
        sample = np.sort(start[:: len(start) // 1000 + 1])
        middle = int(sample[len(sample) // 2])
        is_wild = (
            (start < middle - MAX_TIME_NS // 4) | (start > middle + MAX_TIME_NS // 4) | (columns["lane"] >= MAX_LANES)
        )
        if is_wild.all():
            raise ProfilerError(f"The trace has more than the limit of {MAX_LANES:,} threads and streams.")
        if is_wild.any():
            warnings.append(
                f"{counted(int(is_wild.sum()), 'event')} had to be left out, for lying days from the rest or on "
                "too many threads."
            )
            columns["kind"][is_wild], columns["lane"][is_wild], start[is_wild] = Kind.IGNORED, 0, middle
        origin = int(start.min())
        start -= origin
        table = EventTable(
            **columns,
            names=list(self._names),
            texts=list(self._texts),
            lanes=list(self._lanes),
            lane_names=self._lane_names,
            transfers=self._transfers,
            allocations=self._allocations(origin),
            origin_ns=origin,
            base_ns=base_time_ns(stream.metadata),
            metadata=stream.metadata,
            is_cut=stream.damage.is_cut,
            is_damaged=stream.damage.is_cut or stream.damage.bytes_skipped > 0,
            warnings=warnings,
        )
        table.kind[table.of_kind(Kind.OPERATOR) & table.named(classify.is_range)] = Kind.ANNOTATION
        table.kind[table.of_kind(Kind.OPERATOR, Kind.ANNOTATION) & table.named(classify.is_step_mark)] = Kind.STEP
        table.kind[table.of_kind(Kind.KERNEL) & table.named(classify.is_device_note)] = Kind.DEVICE_NOTE
        _rejoin_extra_tracks(table)
        return table

    def _allocations(self, origin: int) -> Allocations:
        columns = {column: np.frombuffer(self._memory[column], np.int64) for column in _MEMORY_COLUMNS}
        columns["time"] = np.clip(columns["time"] - origin, 0, MAX_TIME_NS - 1)
        columns["lane"] = np.minimum(columns["lane"], MAX_LANES - 1)
        order = np.argsort(columns["time"], kind="stable")
        devices = [
            _DEVICE_TYPES.get(kind, f"device{kind}") + (f":{index}" if index >= 0 else "")
            for kind, index in self._devices
        ]
        allocations = Allocations(**{column: values[order] for column, values in columns.items()}, devices=devices)
        if "cpu" in devices:
            _count_own_allocations(allocations, np.flatnonzero(allocations.device == devices.index("cpu")))
        return allocations


def _rejoin_extra_tracks(table: EventTable) -> None:
    """We publish ranges that do not nest on tracks of their own. Analysis needs them on their thread."""
    if threads := dict(table.noted("extra_tracks", list[tuple[int, int]]) or []):
        lanes = {lane: at for at, lane in enumerate(table.lanes[:MAX_LANES])}
        homes = [lanes.get((process, threads.get(thread)), at) for (process, thread), at in lanes.items()]
        table.lane[:] = np.array(homes)[table.lane]


def _count_own_allocations(allocations: Allocations, events: Ints) -> None:
    """Torch's total for the CPU keeps whatever an earlier capture allocated and was freed between captures."""
    size, address = allocations.size[events], allocations.address[events]
    if not address.any():
        # Old releases write no address and no total.
        allocations.allocated[events] = np.cumsum(size) - min(np.cumsum(size).min(), 0)
        return
    order = np.argsort(address, kind="stable")
    frees_own = np.zeros(len(events), bool)
    frees_own[order[1:]] = (address[order[1:]] == address[order[:-1]]) & (size[order[:-1]] > 0)
    allocations.allocated[events] = np.cumsum(size * ((size > 0) | frees_own))


def _role_of(name: str) -> int:
    """Which of an event's arguments are worth keeping."""
    if name == classify.ALLOCATION:
        return _MEMORY
    if name == "thread_name":
        return _LANE_NAME
    if (kind := operator_kind(name)) != "other":
        return _ALL_INPUTS if kind in ("convolution", "attention") else _TYPES
    return _TRANSFER if classify.is_communication(name) else _PLAIN


def _nanoseconds(microseconds: Any, text: bytes) -> Ints:
    whole = np.floor(microseconds)
    nanoseconds = whole.astype(np.int64) * 1000 + np.rint((microseconds - whole) * 1e3).astype(np.int64)
    if len(whole) and whole.max() >= _EXACT_FLOAT_US and _FRACTION.search(text):
        with contextlib.suppress(ValueError):
            exact = decode_exact_times(text)
            return np.array(
                [round(event.ts * 1000) if rough else 0 for event, rough in zip(exact, microseconds, strict=True)],
                np.int64,
            )
    return nanoseconds


def _integers(values: list[Any]) -> Ints:
    try:
        return np.array(values, np.int64)
    except OverflowError:
        return (np.array(values, object) % 2**62).astype(np.int64)


def _text(raw: Raw) -> str:
    try:
        return str(json.loads(bytes(raw))).encode(errors="replace").decode() if raw else ""
    except (ValueError, RecursionError):
        return ""


def _count(raw: Raw) -> int:
    digits = bytes(raw).strip(b'"')
    return int(digits) if digits.isdigit() and len(digits) < 16 else 0


def _transfer(name: str, item: Arguments) -> Transfer:
    elements = max(_count(item.elements_in), _count(item.elements_out))
    peer = re.fullmatch(rb'"?(\d{1,7})"?', bytes(item.destination) or bytes(item.source))
    if classify.is_point_to_point_call(name):
        peer = _PEER_ARGUMENT.match(bytes(item.concrete))
    return Transfer(
        *(_text(item.collective), _text(item.group), elements, _text(item.dtype), bytes(item.types)),
        members=_text(item.members),
        peer=int(peer[1]) if peer else None,
    )
