"""A trace as columns. Times are whole nanoseconds since the trace's first event."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from profiler.trace.classify import Kind

Ints = NDArray[Any]
Mask = NDArray[np.bool_]
# Every time in a table is below this, which lets analysis lay all lanes end to end on one axis.
MAX_TIME_NS = 1 << 48
MAX_LANES = 1 << 14
# Joins a convolution's input sizes and its other arguments in `EventTable.texts`.
ARGUMENTS_MARK = b"\x01"


@dataclass(frozen=True)
class Transfer:
    """What a collective says of itself."""

    collective: str
    group: str
    elements: int
    dtype: str
    input_types: bytes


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
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.kind)

    def of_kind(self, *kinds: Kind) -> Mask:
        wanted = np.zeros(len(Kind), bool)
        wanted[list(kinds)] = True
        return wanted[self.kind]

    def name_flags(self, test: Callable[[str], object]) -> Mask:
        """One flag for each distinct name."""
        return np.fromiter((bool(test(name)) for name in self.names), bool, len(self.names))

    def named(self, test: Callable[[str], object]) -> Mask:
        return self.name_flags(test)[self.name]

    def end(self, rows: Ints | Mask) -> Ints:
        return self.start[rows] + self.duration[rows]

    def meta(self, block: str, key: str, kind: type) -> Any:
        """A value from the metadata, or None if it is absent or of another type."""
        holder = self.metadata.get(block) if block else self.metadata
        value = holder.get(key) if isinstance(holder, dict) else None
        return value if type(value) is kind else None
