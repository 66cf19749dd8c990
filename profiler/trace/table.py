"""A trace as columns. Times are whole nanoseconds since the trace's first event."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from profiler.trace.classify import Kind

T = TypeVar("T")
Ints = NDArray[Any]
Mask = NDArray[np.bool_]
# Every time in a table is below this, which lets analysis lay all lanes end to end on one axis.
MAX_TIME_NS = 1 << 48
MAX_LANES = 1 << 14
# In `EventTable.texts`, this joins an operator's input sizes, types, values and strides, as far as they are kept.
ARGUMENTS_MARK = b"\x01"


@dataclass(frozen=True)
class Transfer:
    """What a collective says of itself."""

    collective: str
    group: str
    elements: int
    dtype: str
    input_types: bytes
    members: str = ""
    """Its group's ranks, as a JSON list."""
    peer: int | None = None
    """For a send or a receive, the other rank's number within the group."""


@dataclass
class Allocations:
    time: Ints
    lane: Ints
    size: Ints
    """Negative for a release."""
    allocated: Ints
    reserved: Ints
    address: Ints
    device: Ints
    devices: list[str]


@dataclass
class EventTable:
    kind: Ints
    name: Ints
    lane: Ints
    start: Ints
    duration: Ints
    correlation: Ints
    external: Ints
    """Torch's id of the operator that it belongs to, or 0."""
    index: Ints
    """Torch numbers each thread's operators and ranges without gaps. Other events have -1."""
    sequence: Ints
    """Autograd's number, which joins an operator of the backward pass to the one that it differentiates. Else -1."""
    dims: Ints
    names: list[str]
    texts: list[bytes]
    """The JSON that `dims` points into. Entry 0 is empty."""
    lanes: list[tuple[Any, Any]]
    """Process and thread, or device and stream."""
    lane_names: dict[tuple[Any, Any], str]
    transfers: dict[int, Transfer]
    allocations: Allocations
    origin_ns: int
    """The first event's `ts`, in nanoseconds."""
    base_ns: int
    """The Unix time that `ts` counts from."""
    metadata: dict[str, Any]
    is_cut: bool = False
    is_damaged: bool = False
    """Parts of the file could not be read, and which events they held is not known."""
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.kind)

    def of_kind(self, *kinds: Kind) -> Mask:
        wanted = np.zeros(len(Kind), bool)
        wanted[list(kinds)] = True
        return wanted[self.kind]

    def name_flags(self, test: Callable[[str], object]) -> Mask:
        """One flag for each distinct name."""
        return np.fromiter(map(bool, map(test, self.names)), bool, len(self.names))

    def named(self, test: Callable[[str], object]) -> Mask:
        return self.name_flags(test)[self.name]

    def end(self, rows: Ints | Mask) -> Ints:
        return self.start[rows] + self.duration[rows]

    def noted(self, key: str, kind: type[T]) -> T | None:
        """What one of our own captures has noted, or None if it is absent or damaged."""
        ours = self.metadata.get("stepProfiler")
        try:
            return msgspec.convert(ours.get(key) if isinstance(ours, dict) else None, kind)
        except msgspec.ValidationError:
            return None

    def meta(self, block: str, key: str, kind: type) -> Any:
        """A value from the metadata, or None if it is absent or of another type."""
        holder = self.metadata.get(block) if block else self.metadata
        value = holder.get(key) if isinstance(holder, dict) else None
        # Tools that rewrite a trace may save a whole number as "0" or 0.0.
        if (
            kind is int
            and type(value) in (str, float)
            and (found := re.fullmatch(r"(\d{1,18})(\.0*)?", str(value).strip()))
        ):
            return int(found[1])
        return value if type(value) is kind else None
