"""Make the ranges of each thread nest, since Perfetto drops one that begins inside another and outlives it.

A range is an annotation or a garbage collection. One that crosses an operator, a step or another range moves to an
extra track. A Python call that crosses a range, as `__enter__` always does, is cut in two at the range's edge.
"""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

from profiler.trace import classify
from profiler.trace.classify import Kind

# This is above any id that Linux gives a thread.
_FIRST_EXTRA_TRACK = 1 << 23
# The ranges of a thread that fit on none of this many tracks share one more.
_MAX_TRACKS = 4096
# Pieces keep this far from an edge, so that rounding cannot bring them across it.
_MARGIN_NS = 2
# Events with larger times are left alone, so that every time fits into 64 bits as nanoseconds.
_MAX_TIMESTAMP_US = 4e15
_MAX_DURATION_US = 1e14
_HOST_KINDS = (Kind.OPERATOR, Kind.RUNTIME, Kind.ANNOTATION, Kind.GC, Kind.PYTHON)

# A thread's events are an array with a row for each, and these columns. An event's index counts through all batches.
_INDEX = 0
_KIND = 1
_START = 2
_END = 3
_COLUMNS = 4

_Thread = tuple[int, int]
"""The `pid` and the `tid` of an event."""


class _Event(msgspec.Struct, gc=False):
    """The fields of an event that planning reads. A damaged export can have any value in each."""

    cat: Any = None
    name: Any = None
    pid: Any = None
    tid: Any = None
    ts: Any = None
    dur: Any = None


_decode_events = msgspec.json.Decoder(list[_Event]).decode


class Nesting:
    """Reads a trace's batches once to plan, and is then given the same batches again to change."""

    def __init__(self, batches: Iterable[bytes]) -> None:
        self._batch_sizes: list[int] = []
        self._moves: dict[int, int] = {}
        """The extra track of each range that moves, by the range's index."""
        self._pieces: dict[int, list[tuple[int, int]]] = {}
        """The start and end of each piece of a Python call that is cut, by the call's index."""
        self._threads_of_tracks: dict[int, _Thread] = {}
        for thread, values in self._read(batches).items():
            self._plan(thread, np.frombuffer(values, np.int64).reshape(-1, _COLUMNS))

    @property
    def extra_tracks(self) -> list[tuple[int, int]]:
        """The `tid` of each extra track, with that of the thread whose ranges it holds."""
        return [(track, tid) for track, (_, tid) in self._threads_of_tracks.items()]

    def apply(self, batches: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the batches with the planned changes, and then one that names the extra tracks."""
        pending = sorted({*self._moves, *self._pieces}, reverse=True)
        first_index = 0
        for batch, size in zip(batches, self._batch_sizes, strict=True):
            end_index = first_index + size
            if pending and pending[-1] < end_index:
                events: list[Any] = msgspec.json.decode(batch, type=list[msgspec.Raw])
                while pending and pending[-1] < end_index:
                    index = pending.pop()
                    events[index - first_index] = self._changed_event(index, events[index - first_index])
                batch = b"[" + b",".join(events) + b"]"
            first_index = end_index
            yield batch
        track_names = [
            {"ph": "M", "name": "thread_name", "pid": pid, "tid": track, "args": {"name": f"ranges of {tid}"}}
            for track, (pid, tid) in self._threads_of_tracks.items()
        ]
        yield json.dumps(track_names, separators=(",", ":")).encode()

    def _changed_event(self, index: int, text: msgspec.Raw) -> bytes:
        """Return the JSON of a range on its extra track, or of the pieces of a Python call with commas between them."""
        event: dict[str, Any] = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        if index in self._moves:
            return msgspec.json.encode(event | {"tid": self._moves[index]})
        pieces = []
        for start, end in self._pieces[index]:
            times = {"ts": _as_microseconds(start), "dur": _as_microseconds(end - start)}
            pieces.append(msgspec.json.encode(event | times))
        return b",".join(pieces)

    def _read(self, batches: Iterable[bytes]) -> dict[_Thread, "array[int]"]:
        """Return the rows of each thread's events on the host, one after another, with times in nanoseconds."""
        threads: defaultdict[_Thread, array[int]] = defaultdict(lambda: array("q"))
        kinds: dict[str, Kind] = {}
        first_index = 0
        for batch in batches:
            events = _decode_batch(batch)
            for index, event in enumerate(events, first_index):
                if type(event.dur) not in (int, float) or type(event.tid) is not int or type(event.pid) is not int:
                    continue
                category = str(event.cat)
                if category not in kinds:
                    kinds[category] = classify.kind_of_category(category)
                kind = kinds[category]
                if kind not in _HOST_KINDS or not _has_usable_times(event):
                    continue
                if kind == Kind.ANNOTATION and classify.is_step_mark(str(event.name)):
                    kind = Kind.STEP
                # The fraction is converted apart, since a float cannot hold a large time to the nanosecond.
                whole_us = math.floor(event.ts)
                start = whole_us * 1000 + round((event.ts - whole_us) * 1e3)
                threads[event.pid, event.tid].extend((index, kind, start, start + round(event.dur * 1e3)))
            first_index += len(events)
            self._batch_sizes.append(len(events))
        return threads

    def _plan(self, thread: _Thread, events: np.ndarray) -> None:
        # They are sorted by their starts, and of two that start together the longer comes first.
        events = events[np.lexsort((-events[:, _END], events[:, _START]))]
        kind = events[:, _KIND]
        is_range = (kind == Kind.ANNOTATION) | (kind == Kind.GC)
        is_python = kind == Kind.PYTHON
        ranges = events[is_range]
        self._plan_moves(thread, ranges, fixed_events=events[~is_range & ~is_python])
        stays = np.array([index not in self._moves for index in ranges[:, _INDEX].tolist()], bool)
        self._plan_cuts(events[is_python], np.concatenate([ranges[stays], events[kind == Kind.STEP]]))

    def _plan_moves(self, thread: _Thread, ranges: np.ndarray, fixed_events: np.ndarray) -> None:
        """Put each range on the first track on which it nests. Track 0 is the thread itself."""
        tracks: list[list[int]] = [[]]
        tids_of_tracks: dict[int, int] = {}
        crosses = _crosses_any(ranges, fixed_events)
        for (index, _, start, end), must_move in zip(ranges.tolist(), crosses, strict=True):
            track = _put_on_first_fitting_track(tracks, start, end, first_track=1 if must_move else 0)
            if track == 0:
                continue
            tid = tids_of_tracks.setdefault(track, _FIRST_EXTRA_TRACK + len(self._threads_of_tracks))
            self._moves[index] = tid
            self._threads_of_tracks[tid] = thread

    def _plan_cuts(self, calls: np.ndarray, ranges: np.ndarray) -> None:
        """Cut each Python call at the edges inside it of the ranges whose other edge is outside it."""
        edges = ranges[:, [_START, _END]].ravel()
        opposite_edges = ranges[:, [_END, _START]].ravel()
        order = np.argsort(edges)
        edges = edges[order]
        opposite_edges = opposite_edges[order]
        first_inside = np.searchsorted(edges, calls[:, _START], "right")
        first_after = np.searchsorted(edges, calls[:, _END])
        for row in np.flatnonzero(first_after > first_inside).tolist():
            index, _, start, end = calls[row].tolist()
            inside = slice(first_inside[row], first_after[row])
            opposite = opposite_edges[inside]
            cuts = edges[inside][(opposite < start) | (opposite > end)].tolist()
            if cuts:
                self._pieces[index] = _cut_into_pieces(start, end, cuts)


def _decode_batch(batch: bytes) -> list[_Event]:
    """Decode a batch's events. If one cannot be decoded, all come back empty, so that they are only counted."""
    try:
        return _decode_events(batch)
    except msgspec.ValidationError:
        return [_Event()] * len(msgspec.json.decode(batch, type=list[msgspec.Raw]))


def _has_usable_times(event: _Event) -> bool:
    return type(event.ts) in (int, float) and abs(event.ts) < _MAX_TIMESTAMP_US and 0 < event.dur < _MAX_DURATION_US


def _crosses_any(ranges: np.ndarray, events: np.ndarray) -> list[bool]:
    """Return for each range whether an event crosses its start or its end. The events nest among themselves."""
    by_start = events[np.argsort(events[:, _START], kind="stable")]
    by_end = events[np.argsort(events[:, _END], kind="stable")]
    starts = np.ascontiguousarray(by_start[:, _START])
    ends = np.ascontiguousarray(by_end[:, _END])
    crosses = []
    for _, _, start, end in ranges.tolist():
        ending_inside = by_end[ends.searchsorted(start, "right") : ends.searchsorted(end)]
        starting_inside = by_start[starts.searchsorted(start, "right") : starts.searchsorted(end)]
        crosses_start = ending_inside[:, _START].min(initial=start) < start
        crosses_end = starting_inside[:, _END].max(initial=end) > end
        crosses.append(bool(crosses_start or crosses_end))
    return crosses


def _put_on_first_fitting_track(tracks: list[list[int]], start: int, end: int, first_track: int) -> int:
    """Add a range to the first track on which it nests, and return that track's number.

    Each track is the ends of its open ranges, innermost last. Ranges must come in the order of their starts.
    """
    for track in range(first_track, _MAX_TRACKS):
        if track == len(tracks):
            tracks.append([])
        open_ends = tracks[track]
        while open_ends and open_ends[-1] <= start:
            open_ends.pop()
        if not open_ends or open_ends[-1] >= end:
            open_ends.append(end)
            return track
    return _MAX_TRACKS


def _cut_into_pieces(start: int, end: int, cuts: list[int]) -> list[tuple[int, int]]:
    """Return the start and end of each piece. If the margins leave none, one without length stands for the call."""
    starts = [start] + [cut + _MARGIN_NS for cut in cuts]
    ends = [cut - _MARGIN_NS for cut in cuts] + [end]
    pieces = [(first, last) for first, last in zip(starts, ends, strict=True) if last > first]
    return pieces or [(start, start)]


def _as_microseconds(nanoseconds: int) -> msgspec.Raw:
    """Return a time as an exact JSON number, which a float would round."""
    sign = "-" if nanoseconds < 0 else ""
    whole, fraction = divmod(abs(nanoseconds), 1000)
    return msgspec.Raw(f"{sign}{whole}.{fraction:03d}".encode())
