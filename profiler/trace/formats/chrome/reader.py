"""Build an EventTable from Kineto's events.

This is the hottest path of analysis. Events come in batches, and each batch is turned into columns with one pass over
its events for each field. Only rare events, such as collectives, are handled one at a time.
"""

import contextlib
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeVar

import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from profiler.common.accelerators import ACCELERATORS
from profiler.common.errors import ProfilerError
from profiler.common.units import counted
from profiler.trace import classify
from profiler.trace.classify import Kind
from profiler.trace.formats import Events
from profiler.trace.formats.chrome.events import (
    NO_ARGUMENTS,
    Arguments,
    BeginEndPairs,
    Event,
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
    Lane,
    LaneId,
    Mask,
    Transfer,
)

_COLUMN_TYPES = {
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
"""The columns of an `EventTable`, with their numpy types."""
_ALLOCATION_COLUMNS = ("time", "lane", "size", "allocated", "reserved", "address", "device")
"""The columns of `Allocations`, which all hold 64-bit integers."""

_MAX_EXACT_FLOAT_US = 2.0**43
"""Below this many microseconds a float holds every nanosecond. Torch keeps its timestamps there."""
_MAX_TIMESTAMP_US = 4e15
"""A larger timestamp is damaged. Below this, the difference of two fits into 64 bits as nanoseconds."""
_MAX_SPAN_NS = MAX_TIME_NS // 4
"""No event may last longer than this, or begin further from the trace's middle. So each ends before MAX_TIME_NS."""
_MIDDLE_SAMPLE_SIZE = 1000
"""The trace's middle is the median start of about this many events."""
_ADDRESS_MASK = 2**63 - 1
"""An address loses its highest bit, so that it fits into a signed integer."""
_OVERFLOW_MODULUS = 2**62
"""If a batch has an integer that does not fit into 64 bits, its integers are taken modulo this."""
_MAX_COUNT_DIGITS = 15
"""A longer count of elements is damaged."""
_MAX_LISTED_CATEGORIES = 4
"""A warning names at most this many unknown categories."""
_MAX_CATEGORY_LENGTH = 60
"""A warning shows at most this many characters of a category."""

_LARGE_TIME_WITH_FRACTION = re.compile(rb'"ts"\s*:\s*"?\d{13,}\.\d*[1-9]')
_RANK_ARGUMENT = re.compile(rb'"?(\d{1,7})"?')
# The peer is the third input of c10d::send and c10d::recv_.
_PEER_IN_INPUTS = re.compile(rb'\[\s*"",\s*"",\s*"(\d{1,7})"')
_DEVICE_TYPE_NAMES = {0: "cpu", **{number: name for name, number in ACCELERATORS.items()}}

_Key = TypeVar("_Key")
_Floats = NDArray[np.float64]


class _Role(IntEnum):
    """Which of an event's arguments are worth keeping. The event's name decides."""

    PLAIN = 0
    """Only the sizes of its inputs are kept."""
    ALLOCATION = 1
    THREAD_NAME = 2
    ALL_INPUTS = 3
    """The sizes, types, values and strides of its inputs are kept."""
    INPUT_TYPES = 4
    """The sizes and types of its inputs are kept."""
    TRANSFER = 5
    """It is part of a collective, and gets a `Transfer`."""


@dataclass
class PartialTable:
    """What one builder has read, for another to go on with. The numbers in its columns are indexes into its lists."""

    columns: dict[str, bytearray]
    allocation_columns: dict[str, bytearray]
    names: list[str]
    lanes: list[Lane]
    texts: list[bytes]
    devices: list[tuple[int, int]]
    """The type and the index of each device."""
    lane_names: dict[Lane, str]
    transfers: dict[int, Transfer]
    event_count: int
    unknown_categories: Counter[str | None]
    unknown_us: float


def build_table(stream: Events) -> EventTable:
    """Read all of a recording's events into a table. Raises ProfilerError if it has none that can be used."""
    builder = TableBuilder()
    for text, events in stream.batches(decode_batch):
        builder.add(text, events)
    return builder.finish(stream)


def decode_batch(text: bytes) -> tuple[bytes, list[Event]]:
    """Return a JSON array of events together with the decoded events, which is what `TableBuilder.add` takes."""
    return text, decode_events(text)


class TableBuilder:
    """Collects batches of events into the columns of a table."""

    def __init__(self) -> None:
        # Each distinct name and category is classified once, when it gets its number.
        self._role_of_name = bytearray()
        self._kind_of_category = bytearray()
        self._names: _Numbering[str] = _Numbering(self._classify_name)
        self._categories: _Numbering[str | None] = _Numbering(self._classify_category)
        self._lanes: _Numbering[Lane] = _Numbering()
        self._devices: _Numbering[tuple[int, int]] = _Numbering()
        self._texts: _Numbering[bytes] = _Numbering()
        self._texts[b""] = 0
        # Byte arrays grow in place, where a list of pieces would need twice the memory to be joined.
        self._columns: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._allocation_columns: defaultdict[str, bytearray] = defaultdict(bytearray)
        self._lane_names: dict[Lane, str] = {}
        self._transfers: dict[int, Transfer] = {}
        self._pairs = BeginEndPairs()
        self._row_count = 0
        self._event_count = 0
        """All events that were read, including those that get no row."""
        self._unknown_categories: Counter[str | None] = Counter()
        self._unknown_us = 0.0

    @property
    def has_unpaired_events(self) -> bool:
        """Whether a begin has come without its end so far, or an end without its begin."""
        return self._pairs.unpaired > 0

    def add(self, text: bytes, events: list[Event]) -> None:
        """Add a batch of events. `text` is their JSON, or empty for events that were joined from a begin and an end."""
        self._event_count += len(events)
        batch = self._to_columns(text, events)
        self._add_rows(batch)
        self._add_thread_names(batch)
        self._add_allocations(batch)
        self._count_unknown(batch)
        if text:
            self._add_begins_and_ends(text, batch)

    def partial_table(self) -> PartialTable:
        """Return what has been added so far, for the `extend` of another builder."""
        return PartialTable(
            columns={column: self._columns[column] for column in _COLUMN_TYPES},
            allocation_columns={column: self._allocation_columns[column] for column in _ALLOCATION_COLUMNS},
            names=list(self._names),
            lanes=list(self._lanes),
            texts=list(self._texts),
            devices=list(self._devices),
            lane_names=self._lane_names,
            transfers=self._transfers,
            event_count=self._event_count,
            unknown_categories=self._unknown_categories,
            unknown_us=self._unknown_us,
        )

    def extend(self, later: PartialTable) -> None:
        """Add what another builder has read of a later part of the trace. This changes the columns of `later`."""
        new_numbers = {
            "name": self._names.numbers(later.names, len(later.names)),
            "lane": self._lanes.numbers(later.lanes, len(later.lanes)),
            "dims": self._texts.numbers(later.texts, len(later.texts)),
            "device": self._devices.numbers(later.devices, len(later.devices)),
        }
        for column, data in later.columns.items():
            if column in new_numbers:
                _renumber(np.frombuffer(data, _COLUMN_TYPES[column]), new_numbers[column])
            self._columns[column] += data
        for column, data in later.allocation_columns.items():
            if column in new_numbers:
                _renumber(np.frombuffer(data, np.int64), new_numbers[column])
            self._allocation_columns[column] += data
        for row, transfer in later.transfers.items():
            self._transfers[self._row_count + row] = transfer
        self._lane_names.update(later.lane_names)
        self._row_count += len(later.columns["kind"])
        self._event_count += later.event_count
        self._unknown_categories += later.unknown_categories
        self._unknown_us += later.unknown_us

    def finish(self, stream: Events) -> EventTable:
        """Return the table, once all batches of `stream` have been added. Raises ProfilerError if it would be empty."""
        warnings = stream.damage.describe(self._event_count) + self._describe_left_out()
        if not self._row_count:
            if self._unknown_categories:
                remedy = "Record with torch.profiler"
            else:
                remedy = "Check that work was done inside the window"
            raise ProfilerError(" ".join([f"The trace holds no timed events that we can read. {remedy}.", *warnings]))

        columns = {column: np.frombuffer(self._columns[column], dtype) for column, dtype in _COLUMN_TYPES.items()}
        if outlier_count := _ignore_outliers(columns):
            warnings.append(
                f"{counted(outlier_count, 'event')} had to be left out, for lying days from the rest or on "
                "too many threads."
            )
        origin_ns = int(columns["start"].min())
        columns["start"] -= origin_ns
        table = EventTable(
            **columns,
            names=list(self._names),
            texts=list(self._texts),
            lanes=list(self._lanes),
            lane_names=self._lane_names,
            transfers=self._transfers,
            allocations=self._finish_allocations(origin_ns),
            origin_ns=origin_ns,
            base_ns=base_time_ns(stream.metadata),
            metadata=stream.metadata,
            is_cut=stream.damage.is_cut,
            is_damaged=stream.damage.is_cut or stream.damage.bytes_skipped > 0,
            warnings=warnings,
        )
        _refine_kinds_by_name(table)
        _rejoin_extra_tracks(table)
        return table

    def _classify_name(self, name: str) -> None:
        self._role_of_name.append(_role_of(name))

    def _classify_category(self, category: str | None) -> None:
        self._kind_of_category.append(classify.kind_of_category(category))

    def _to_columns(self, text: bytes, events: list[Event]) -> "_Batch":
        count = len(events)
        arguments = [event.args or NO_ARGUMENTS for event in events]
        name = self._names.numbers([event.name for event in events], count)
        category = self._categories.numbers([event.cat for event in events], count)
        lane = self._lanes.numbers([(event.pid, event.tid) for event in events], count)
        start_us = np.fromiter([event.ts for event in events], float, count)
        is_timed = np.abs(start_us) < _MAX_TIMESTAMP_US
        return _Batch(
            events=events,
            arguments=arguments,
            name=name,
            lane=lane,
            # No view of these two byte arrays may be kept, since they could then no longer grow.
            kind=np.frombuffer(self._kind_of_category, np.uint8)[category],
            role=np.frombuffer(self._role_of_name, np.uint8)[name],
            is_timed=is_timed,
            start_us=start_us,
            start_ns=_to_nanoseconds(np.where(is_timed, start_us, 0), text),
            duration_us=np.fromiter([event.dur for event in events], float, count),
        )

    def _add_rows(self, batch: "_Batch") -> None:
        arguments = batch.arguments
        is_kept = batch.gets_row()
        dims = self._number_inputs(batch)
        self._turn_collectives_into_kernels(batch)
        # A batch without GPU work or launches is spared one pass over its events.
        if ((batch.kind >= Kind.RUNTIME) & (batch.kind <= Kind.COPY)).any():
            correlation = _to_integers([args.correlation for args in arguments])
        else:
            correlation = np.full(len(arguments), -1)
        columns = {
            "kind": batch.kind,
            "name": batch.name,
            "lane": batch.lane,
            "start": batch.start_ns,
            "duration": np.rint(np.where(is_kept, batch.duration_us, 0) * 1e3),
            "correlation": correlation,
            "external": _to_integers([args.external_id for args in arguments]),
            "index": _to_integers([args.event_index for args in arguments]),
            "sequence": _to_integers([args.sequence_number for args in arguments]),
            "dims": dims,
        }
        for column, dtype in _COLUMN_TYPES.items():
            self._columns[column] += columns[column][is_kept].astype(dtype, copy=False).tobytes()

        row_of_event = self._row_count + np.cumsum(is_kept) - 1
        self._row_count += int(is_kept.sum())
        for index in _indexes(is_kept & batch.has_role(_Role.TRANSFER)):
            self._transfers[int(row_of_event[index])] = _read_transfer(batch.events[index].name, arguments[index])

    def _number_inputs(self, batch: "_Batch") -> Ints:
        """Return each event's index into the table's `texts`."""
        arguments = batch.arguments
        # Joining and splitting turns raw JSON into hashable bytes without a Python call for each event.
        texts = b"\0".join([args.input_dims for args in arguments]).split(b"\0")
        for index in _indexes(batch.has_role(_Role.INPUT_TYPES)):
            if texts[index]:
                texts[index] = ARGUMENTS_MARK.join((texts[index], arguments[index].input_types))
        for index in _indexes(batch.has_role(_Role.ALL_INPUTS)):
            if texts[index]:
                args = arguments[index]
                fields = (texts[index], args.input_types, args.concrete_inputs, args.input_strides)
                texts[index] = ARGUMENTS_MARK.join(fields)
        return self._texts.numbers(texts, len(arguments))

    def _turn_collectives_into_kernels(self, batch: "_Batch") -> None:
        """Make each event of the collectives' category a kernel whose name says that it communicates."""
        for index in _indexes(batch.has_kind(Kind.COLLECTIVE)):
            batch.name[index] = self._names[classify.as_communication_kernel(batch.events[index].name)]
            batch.kind[index] = Kind.KERNEL
            batch.role[index] = _Role.TRANSFER

    def _add_thread_names(self, batch: "_Batch") -> None:
        for index in _indexes(batch.has_role(_Role.THREAD_NAME)):
            event = batch.events[index]
            self._lane_names[event.pid, event.tid] = _parse_text(batch.arguments[index].name)

    def _add_allocations(self, batch: "_Batch") -> None:
        indexes = np.flatnonzero(batch.has_role(_Role.ALLOCATION) & batch.is_timed)
        if not len(indexes):
            return
        arguments = [batch.arguments[index] for index in indexes.tolist()]
        figures = [(args.size, args.allocated, args.reserved, args.address & _ADDRESS_MASK) for args in arguments]
        size, allocated, reserved, address = _to_integers(figures).T
        devices = [(args.device_type, args.device_id) for args in arguments]
        columns = {
            "time": batch.start_ns[indexes],
            "lane": batch.lane[indexes],
            "size": size,
            "allocated": allocated,
            "reserved": reserved,
            "address": address,
            "device": self._devices.numbers(devices, len(devices)),
        }
        for column, values in columns.items():
            self._allocation_columns[column] += values.astype(np.int64).tobytes()

    def _count_unknown(self, batch: "_Batch") -> None:
        is_unknown = batch.has_kind(Kind.UNKNOWN) & (batch.duration_us >= 0)
        if is_unknown.any():
            self._unknown_categories.update(batch.events[index].cat for index in _indexes(is_unknown))
            self._unknown_us += float(batch.duration_us[is_unknown].sum())

    def _add_begins_and_ends(self, text: bytes, batch: "_Batch") -> None:
        has_no_duration = batch.is_timed & np.isnan(batch.duration_us)
        may_be_half = has_no_duration & ~batch.has_kind(Kind.IGNORED) & ~batch.has_role(_Role.ALLOCATION)
        if not may_be_half.any():
            return
        if completed := self._pairs.completed(text, batch.events):
            # Both halves have been counted, and `add` counts the whole event in their place.
            self._event_count -= 2 * len(completed)
            self.add(b"", completed)

    def _describe_left_out(self) -> list[str]:
        warnings = []
        if count := self._unknown_categories.total():
            most_common = self._unknown_categories.most_common(_MAX_LISTED_CATEGORIES)
            names = ", ".join(str(category)[:_MAX_CATEGORY_LENGTH] for category, _ in most_common)
            warnings.append(
                f"{counted(count, 'event')} ({count / (count + self._row_count):.0%} of all, lasting "
                f"{self._unknown_us / 1e3:,.1f} ms) had to be left out, in categories that are not understood: {names}."
            )
        if unpaired := self._pairs.unpaired:
            warnings.append(f"{counted(unpaired, 'event')} had to be left out, for want of a begin or an end.")
        return warnings

    def _finish_allocations(self, origin_ns: int) -> Allocations:
        columns = {column: np.frombuffer(self._allocation_columns[column], np.int64) for column in _ALLOCATION_COLUMNS}
        columns["time"] = np.clip(columns["time"] - origin_ns, 0, MAX_TIME_NS - 1)
        columns["lane"] = np.minimum(columns["lane"], MAX_LANES - 1)
        order = np.argsort(columns["time"], kind="stable")
        sorted_columns = {column: values[order] for column, values in columns.items()}
        devices = [_device_name(device_type, index) for device_type, index in self._devices]
        allocations = Allocations(**sorted_columns, devices=devices)
        if "cpu" in devices:
            _recount_cpu_total(allocations, np.flatnonzero(allocations.device == devices.index("cpu")))
        return allocations


@dataclass(slots=True)
class _Batch:
    """A batch of events, with the fields that every event needs as arrays."""

    events: list[Event]
    arguments: list[Arguments]
    name: Ints
    lane: Ints
    kind: Ints
    role: Ints
    is_timed: Mask
    """Whether the event has a plausible start."""
    start_us: _Floats
    start_ns: Ints
    duration_us: _Floats
    """It is NaN for an event without a duration."""

    def has_kind(self, kind: Kind) -> Mask:
        # Numpy compares with a plain int faster than with a member of an enum.
        return self.kind == int(kind)

    def has_role(self, role: _Role) -> Mask:
        return self.role == int(role)

    def gets_row(self) -> Mask:
        """Return for each event whether it belongs in the table."""
        has_duration = (self.duration_us >= 0) & (self.duration_us < _MAX_SPAN_NS / 1e3)
        has_zero_times = (self.start_us == 0) & (self.duration_us == 0)
        is_unwanted = self.has_kind(Kind.IGNORED) | self.has_kind(Kind.UNKNOWN) | self.has_role(_Role.ALLOCATION)
        return self.is_timed & has_duration & ~has_zero_times & ~is_unwanted


class _Numbering(dict[_Key, int]):
    """Numbers its keys in the order of their first use. A look-up of a known key never leaves C."""

    def __init__(self, on_new_key: Callable[[_Key], None] | None = None) -> None:
        self._on_new_key = on_new_key

    def __missing__(self, key: _Key) -> int:
        number = len(self)
        self[key] = number
        if self._on_new_key:
            self._on_new_key(key)
        return number

    def numbers(self, keys: Iterable[_Key], count: int) -> Ints:
        """Return the number of each of these `count` keys."""
        return np.fromiter(map(self.__getitem__, keys), np.int32, count)


def _role_of(name: str) -> _Role:
    if name == classify.ALLOCATION:
        return _Role.ALLOCATION
    if name == "thread_name":
        return _Role.THREAD_NAME
    operator_kind = classify.operator_kind(name)
    if operator_kind in ("convolution", "attention"):
        return _Role.ALL_INPUTS
    if operator_kind != "other":
        return _Role.INPUT_TYPES
    if classify.is_communication(name):
        return _Role.TRANSFER
    return _Role.PLAIN


def _indexes(mask: Mask) -> list[int]:
    return np.flatnonzero(mask).tolist()


def _renumber(values: Ints, new_numbers: Ints) -> None:
    values[:] = new_numbers[values]


def _to_nanoseconds(times_us: _Floats, text: bytes) -> Ints:
    """Convert the events' starts to nanoseconds. Where floats have lost digits, they are read from `text` again."""
    whole_us = np.floor(times_us)
    may_have_lost_digits = len(whole_us) > 0 and whole_us.max() >= _MAX_EXACT_FLOAT_US
    if may_have_lost_digits and _LARGE_TIME_WITH_FRACTION.search(text):
        with contextlib.suppress(ValueError):
            pairs = zip(decode_exact_times(text), times_us, strict=True)
            # The caller has set the times that are not plausible to 0, and they stay so.
            return np.array([round(exact.ts * 1000) if time_us else 0 for exact, time_us in pairs], np.int64)
    return whole_us.astype(np.int64) * 1000 + np.rint((times_us - whole_us) * 1e3).astype(np.int64)


def _to_integers(values: list[int] | list[tuple[int, int, int, int]]) -> Ints:
    try:
        return np.array(values, np.int64)
    except OverflowError:
        return (np.array(values, object) % _OVERFLOW_MODULUS).astype(np.int64)


def _parse_text(raw: Raw) -> str:
    """Return any JSON value as valid text, or an empty string if it is absent or cannot be parsed."""
    if not raw:
        return ""
    try:
        return str(json.loads(bytes(raw))).encode(errors="replace").decode()
    except (ValueError, RecursionError):
        return ""


def _parse_count(raw: Raw) -> int:
    """Return a count that is written with or without quotes, or 0 if it is anything else."""
    digits = bytes(raw).strip(b'"')
    if digits.isdigit() and len(digits) <= _MAX_COUNT_DIGITS:
        return int(digits)
    return 0


def _read_transfer(name: str, args: Arguments) -> Transfer:
    if classify.is_point_to_point_call(name):
        peer = _PEER_IN_INPUTS.match(bytes(args.concrete_inputs))
    else:
        peer = _RANK_ARGUMENT.fullmatch(bytes(args.destination_rank) or bytes(args.source_rank))
    return Transfer(
        collective=_parse_text(args.collective),
        group=_parse_text(args.group),
        elements=max(_parse_count(args.elements_in), _parse_count(args.elements_out)),
        dtype=_parse_text(args.dtype),
        input_types=bytes(args.input_types),
        members=_parse_text(args.members),
        peer=int(peer[1]) if peer else None,
    )


def _ignore_outliers(columns: dict[str, NDArray[Any]]) -> int:
    """Mark the events that are past the table's limits of time or of lanes as ignored, and return how many they are."""
    start_ns = columns["start"]
    sample_ns = np.sort(start_ns[:: len(start_ns) // _MIDDLE_SAMPLE_SIZE + 1])
    middle_ns = int(sample_ns[len(sample_ns) // 2])
    is_far_away = (start_ns < middle_ns - _MAX_SPAN_NS) | (start_ns > middle_ns + _MAX_SPAN_NS)
    is_outlier = is_far_away | (columns["lane"] >= MAX_LANES)
    if is_outlier.all():
        raise ProfilerError(f"The trace has more than the limit of {MAX_LANES:,} threads and streams.")
    outliers = np.flatnonzero(is_outlier)
    columns["kind"][outliers] = Kind.IGNORED
    columns["lane"][outliers] = 0
    start_ns[outliers] = middle_ns
    return len(outliers)


def _refine_kinds_by_name(table: EventTable) -> None:
    """Correct the kinds of the events whose category says too little."""
    table.kind[table.of_kind(Kind.OPERATOR) & table.named(classify.is_range)] = Kind.ANNOTATION
    table.kind[table.of_kind(Kind.OPERATOR, Kind.ANNOTATION) & table.named(classify.is_step_mark)] = Kind.STEP
    table.kind[table.of_kind(Kind.KERNEL) & table.named(classify.is_device_note)] = Kind.DEVICE_NOTE


def _rejoin_extra_tracks(table: EventTable) -> None:
    """Move ranges back to their threads, where analysis needs them.

    We publish the ranges that do not nest on tracks of their own.
    """
    extra_tracks = table.noted("extra_tracks", list[tuple[int, int]])
    if not extra_tracks:
        return
    thread_of_track: dict[LaneId, int] = dict(extra_tracks)
    index_of_lane = {lane: index for index, lane in enumerate(table.lanes[:MAX_LANES])}
    new_indexes = []
    for (process, track), index in index_of_lane.items():
        new_indexes.append(index_of_lane.get((process, thread_of_track.get(track)), index))
    _renumber(table.lane, np.array(new_indexes))


def _device_name(device_type: int, index: int) -> str:
    name = _DEVICE_TYPE_NAMES.get(device_type, f"device{device_type}")
    return f"{name}:{index}" if index >= 0 else name


def _recount_cpu_total(allocations: Allocations, cpu_events: Ints) -> None:
    """Replace torch's running total for the CPU with one that counts only this trace's own allocations.

    Torch's total keeps whatever an earlier capture allocated and was freed between captures.
    """
    size = allocations.size[cpu_events]
    address = allocations.address[cpu_events]
    if not address.any():
        # Old releases of torch write no address and no total.
        total = np.cumsum(size)
        allocations.allocated[cpu_events] = total - min(total.min(), 0)
        return
    # A release counts if the event before it at the same address is an allocation.
    by_address = np.argsort(address, kind="stable")
    earlier = by_address[:-1]
    later = by_address[1:]
    follows_allocation = np.zeros(len(cpu_events), bool)
    follows_allocation[later] = (address[later] == address[earlier]) & (size[earlier] > 0)
    allocations.allocated[cpu_events] = np.cumsum(np.where((size > 0) | follows_allocation, size, 0))
