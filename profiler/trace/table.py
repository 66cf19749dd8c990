"""A trace as a table with one row for each event, and one numpy array for each column.

Times are whole nanoseconds since the trace's first event. A lane is a thread of a process, or a stream of a GPU.
"""

from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from profiler.records.capture_notes import as_whole_number
from profiler.trace.classify import Kind, NameTest

MAX_TIME_NS = 1 << 48
"""Every time in a table is below this, which lets analysis lay all lanes end to end on one axis."""
MAX_LANES = 1 << 14
"""With this many lanes, that axis still fits into a 64-bit integer."""
ARGUMENTS_MARK = b"\x01"
"""In `EventTable.texts`, this joins an operator's input sizes, types, values and strides, as far as they are kept."""

T = TypeVar("T")
Ints = NDArray[Any]
"""An array of integers of any width."""
Mask = NDArray[np.bool_]
LaneId = int | str | None
"""A `pid` or a `tid`, as the trace has it."""
Lane = tuple[LaneId, LaneId]
"""A process and a thread, or a GPU and a stream."""


@dataclass(frozen=True)
class Transfer:
    """What the arguments of a collective's event say of it."""

    collective: str
    group: str
    elements: int
    dtype: str
    input_types: bytes
    """The types of its inputs, as a JSON list."""
    members: str = ""
    """The ranks of its group, as a JSON list."""
    peer: int | None = None
    """For a send or a receive, the other rank's number within the group."""


@dataclass
class Allocations:
    """The allocations and releases of memory in a trace, in order of time. Sizes are in bytes."""

    time: Ints
    lane: Ints
    size: Ints
    """It is negative for a release."""
    allocated: Ints
    """The device's total after the event."""
    reserved: Ints
    address: Ints
    device: Ints
    """An index into `devices`."""
    devices: list[str]
    """Names such as `cpu` and `cuda:0`."""


@dataclass
class EventTable:
    """The events of one trace. The fields from `kind` to `dims` are the columns."""

    kind: Ints
    """A value of `Kind`."""
    name: Ints
    """An index into `names`."""
    lane: Ints
    """An index into `lanes`."""
    start: Ints
    duration: Ints
    correlation: Ints
    """The id that joins a launch to its kernel or copy, or -1."""
    external: Ints
    """Torch's id of the operator that the event belongs to, or 0."""
    index: Ints
    """Torch's running number of an operator or a range on its thread, which has no gaps. Other events have -1."""
    sequence: Ints
    """Autograd's number, which joins an operator of the backward pass to the one that it differentiates, or -1."""
    dims: Ints
    """An index into `texts`."""
    names: list[str]
    texts: list[bytes]
    """The JSON that describes operators' inputs. Entry 0 is empty."""
    lanes: list[Lane]
    lane_names: dict[Lane, str]
    transfers: dict[int, Transfer]
    """By row."""
    allocations: Allocations
    origin_ns: int
    """The first event's `ts`, in nanoseconds."""
    base_ns: int
    """The Unix time that `ts` counts from."""
    metadata: dict[str, Any]
    """The keys of the trace other than its events."""
    is_cut: bool = False
    """Whether the file ends early."""
    is_damaged: bool = False
    """Whether parts of the file could not be read. Which events they held is not known."""
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.kind)

    def of_kind(self, *kinds: Kind) -> Mask:
        """Return for each event whether it is of one of these kinds."""
        is_wanted = np.zeros(len(Kind), bool)
        is_wanted[list(kinds)] = True
        return is_wanted[self.kind]

    def name_flags(self, test: NameTest) -> Mask:
        """Return for each entry of `names` whether it passes the test."""
        return np.fromiter(map(bool, map(test, self.names)), bool, len(self.names))

    def named(self, test: NameTest) -> Mask:
        """Return for each event whether its name passes the test."""
        return self.name_flags(test)[self.name]

    def end(self, rows: Ints | Mask) -> Ints:
        return self.start[rows] + self.duration[rows]

    def noted(self, key: str, expected_type: type[T]) -> T | None:
        """Return what the worker has added to the notes of one of our captures, or None if it is absent or damaged."""
        notes = self.metadata.get("stepProfiler")
        value = notes.get(key) if isinstance(notes, dict) else None
        try:
            return msgspec.convert(value, expected_type)
        except msgspec.ValidationError:
            return None

    def meta(self, block: str, key: str, expected_type: type) -> Any:
        """Return a value from a block of the metadata, or None if it is absent or of another type.

        An empty `block` stands for the top level.
        """
        values = self.metadata.get(block) if block else self.metadata
        if not isinstance(values, dict):
            return None
        value = values.get(key)
        if expected_type is int and type(value) in (str, float):
            return as_whole_number(value)
        return value if type(value) is expected_type else None
