"""
Turn a raw export into a published trace: repaired, labelled, compressed and verified.

Make the ranges of each thread nest, since Perfetto drops one that begins inside another and outlives it.

A range that crosses an operator, a step or another range moves to an extra track. A Python call that crosses a range,
as `__enter__` always does, is cut in two at the range's edge.
"""

import contextlib
import json
import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from profiler.analysis.hardware import cpu_rates
from profiler.records.capture_notes import decode_names
from profiler.records.manifest import Manifest
from profiler.storage.file_systems import temporary_beside
from profiler.storage.layout import RankFiles
from profiler.trace import classify
from profiler.trace.classify import GC_CATEGORY, LOADER_PREFIX, STEP_PREFIX, Kind
from profiler.trace.formats.chrome.source import verify_trace, write_trace
from profiler.trace.formats.chrome.stream import EventStream, base_time_ns, open_trace

# Above any id that Linux gives a thread.
_FIRST_EXTRA_TRACK = 1 << 23
# Pieces keep this far from an edge, so that rounding cannot bring them across it.
_MARGIN_NS = 2
_MAX_TRACKS = 4096
_ON_HOST = (Kind.OPERATOR, Kind.RUNTIME, Kind.ANNOTATION, Kind.GC, Kind.PYTHON)
Thread = tuple[int, int]


class _Event(msgspec.Struct, gc=False):
    cat: Any = None
    name: Any = None
    pid: Any = None
    tid: Any = None
    ts: Any = None
    dur: Any = None


_decode = msgspec.json.Decoder(list[_Event]).decode


class Nesting:
    """Reads a trace's batches once to plan, and is then given the same batches again to change."""

    def __init__(self, batches: Iterable[bytes]) -> None:
        self._counts: list[int] = []
        self._moves: dict[int, int] = {}
        self._pieces: dict[int, list[tuple[int, int]]] = {}
        self._tracks: dict[int, Thread] = {}
        for thread, values in self._read(batches).items():
            self._plan(thread, np.frombuffer(values, np.int64).reshape(-1, 4))

    @property
    def extra_tracks(self) -> list[tuple[int, int]]:
        """Each with the thread whose ranges it holds."""
        return [(track, thread) for track, (_, thread) in self._tracks.items()]

    def apply(self, batches: Iterable[bytes]) -> Iterator[bytes]:
        changed, first = sorted({*self._moves, *self._pieces}, reverse=True), 0
        for batch, count in zip(batches, self._counts, strict=True):
            if changed and changed[-1] < first + count:
                events: list[Any] = msgspec.json.decode(batch, type=list[msgspec.Raw])
                while changed and changed[-1] < first + count:
                    number = changed.pop()
                    events[number - first] = self._changed(number, events[number - first])
                batch = b"[" + b",".join(events) + b"]"
            first += count
            yield batch
        names = [
            {"ph": "M", "name": "thread_name", "pid": process, "tid": track, "args": {"name": f"ranges of {thread}"}}
            for track, (process, thread) in self._tracks.items()
        ]
        yield json.dumps(names, separators=(",", ":")).encode()

    def _changed(self, number: int, text: msgspec.Raw) -> bytes:
        event: dict[str, Any] = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        if number in self._moves:
            return msgspec.json.encode(event | {"tid": self._moves[number]})
        return b",".join(
            msgspec.json.encode(event | {"ts": _microseconds(start), "dur": _microseconds(end - start)})
            for start, end in self._pieces[number]
        )

    def _read(self, batches: Iterable[bytes]) -> dict[Thread, "array[int]"]:
        """For each thread, the number, kind, start and end of its events, one after another."""
        threads: defaultdict[Thread, array[int]] = defaultdict(lambda: array("q"))
        kinds, first = {}, 0
        for batch in batches:
            try:
                events = _decode(batch)
            except msgspec.ValidationError:
                events = [_Event()] * len(msgspec.json.decode(batch, type=list[msgspec.Raw]))
            for number, event in enumerate(events, first):
                if type(event.dur) in (int, float) and type(event.tid) is type(event.pid) is int:
                    if (category := str(event.cat)) not in kinds:
                        kinds[category] = classify.kind_of_category(category)
                    if (kind := kinds[category]) in _ON_HOST and _is_timed(event):
                        if kind == Kind.ANNOTATION and classify.is_step_mark(str(event.name)):
                            kind = Kind.STEP
                        start = (whole := math.floor(event.ts)) * 1000 + round((event.ts - whole) * 1e3)
                        threads[event.pid, event.tid].extend((number, kind, start, start + round(event.dur * 1e3)))
            first += len(events)
            self._counts.append(len(events))
        return threads

    def _plan(self, thread: Thread, events: Any) -> None:
        events = events[np.lexsort((-events[:, 3], events[:, 2]))]
        kind = events[:, 1]
        is_range = (kind == Kind.ANNOTATION) | (kind == Kind.GC)
        fixed, ranges = events[~is_range & (kind != Kind.PYTHON)], events[is_range]
        crosses = _crossings(ranges, fixed).any(1)
        tracks: list[list[int]] = [[]]
        extra: dict[int, int] = {}
        for (number, _, start, end), must_move in zip(ranges.tolist(), crosses.tolist(), strict=True):
            if place := _first_fit(tracks, start, end, int(must_move)):
                self._moves[number] = extra.setdefault(place, _FIRST_EXTRA_TRACK + len(self._tracks))
                self._tracks[extra[place]] = thread
        stays = np.array([number not in self._moves for number in ranges[:, 0].tolist()], bool)
        self._cut(events[kind == Kind.PYTHON], np.concatenate([ranges[stays], events[kind == Kind.STEP]]))

    def _cut(self, calls: Any, ranges: Any) -> None:
        edges, other_edges = ranges[:, 2:].ravel(), ranges[:, :1:-1].ravel()
        order = np.argsort(edges)
        edges, other_edges = edges[order], other_edges[order]
        low, high = np.searchsorted(edges, calls[:, 2], "right"), np.searchsorted(edges, calls[:, 3])
        for at in np.flatnonzero(high > low).tolist():
            number, _, start, end = calls[at].tolist()
            inside, outside = edges[low[at] : high[at]], other_edges[low[at] : high[at]]
            if cuts := inside[(outside < start) | (outside > end)].tolist():
                starts, ends = [start, *(cut + _MARGIN_NS for cut in cuts)], [*(cut - _MARGIN_NS for cut in cuts), end]
                pieces = [(first, last) for first, last in zip(starts, ends, strict=True) if last > first]
                self._pieces[number] = pieces or [(start, start)]


def _is_timed(event: _Event) -> bool:
    return type(event.ts) in (int, float) and abs(event.ts) < 4e15 and 0 < event.dur < 1e14


def _crossings(ranges: Any, events: Any) -> Any:
    """For each range, whether an event crosses its start, and whether one crosses its end. The events nest."""
    by_start, by_end = events[np.argsort(events[:, 2], kind="stable")], events[np.argsort(events[:, 3], kind="stable")]
    starts, ends = np.ascontiguousarray(by_start[:, 2]), np.ascontiguousarray(by_end[:, 3])
    found = np.zeros((len(ranges), 2), bool)
    for at, (start, end) in enumerate(ranges[:, 2:].tolist()):
        ending_inside = by_end[ends.searchsorted(start, "right") : ends.searchsorted(end), 2]
        starting_inside = by_start[starts.searchsorted(start, "right") : starts.searchsorted(end), 3]
        found[at] = ending_inside.min(initial=start) < start, starting_inside.max(initial=end) > end
    return found


def _first_fit(tracks: list[list[int]], start: int, end: int, first: int) -> int:
    """Each track is the ends of its open ranges, innermost last. Ranges come in order of their starts."""
    for place in range(first, _MAX_TRACKS):
        if place == len(tracks):
            tracks.append([])
        open_ends = tracks[place]
        while open_ends and open_ends[-1] <= start:
            open_ends.pop()
        if not open_ends or open_ends[-1] >= end:
            open_ends.append(end)
            return place
    return _MAX_TRACKS


def _microseconds(nanoseconds: int) -> msgspec.Raw:
    return msgspec.Raw(f"{'-' * (nanoseconds < 0)}{abs(nanoseconds) // 1000}.{abs(nanoseconds) % 1000:03d}".encode())


# torch-tb-profiler drops user annotations, and would show no time in the DataLoader.
_LOADER_AS_ANNOTATION = b'"cat":"user_annotation","name":"' + LOADER_PREFIX.encode()
_LOADER_AS_OPERATOR = b'"cat":"cpu_op","name":"' + LOADER_PREFIX.encode()
_ZERO_TIME = re.compile(rb'"ts":0(\.0+)?,"dur":0(\.0+)?[,}]')
_CARRIED = (
    "format_version",
    "run",
    "rank",
    "world_size",
    "selected_ranks",
    "host",
    "source",
    "steps",
    "partial",
    "unfinished_step",
    "options",
    "versions",
    "metadata",
    "pause_ms",
    "unrecorded_step_ms",
    "unrecorded_wait_ms",
    "starved_share",
    "marks_waits",
    "calls",
    "module_names",
    "call_lines",
    "crowding",
    "core_use",
    "masks",
    "compiled",
    "spare_bytes",
    "held",
    "batch",
)


def publish_trace(raw: Path, files: RankFiles, manifest: Manifest) -> None:
    with _open_export(raw) as stream:
        nesting = Nesting(_events(stream, manifest))
    with _open_export(raw) as stream, temporary_beside(files.trace, files.meta) as temporary:
        if raw == files.cut_raw and not manifest.partial:
            manifest.partial = "the job ended while it was exporting"
        with temporary.open("wb") as file:
            size = write_trace(file, _metadata(stream, manifest, nesting), nesting.apply(_events(stream, manifest)))
            file.flush()
            os.fsync(file.fileno())
        verify_trace(temporary, size)
        temporary.replace(files.trace)
    manifest.repairs = {kind: count for kind, count in stream.damage.repairs.items() if count}
    if stream.damage.is_cut:
        manifest.repairs["cut_short"] = 1
        manifest.partial = manifest.partial or "the export was cut short"
    manifest.state, manifest.garbage_collections, manifest.calls = "published", [], []
    manifest.held = []
    manifest.samples, manifest.module_names, manifest.call_lines, manifest.step_marks = "", {}, [], []


@contextlib.contextmanager
def _open_export(raw: Path) -> Iterator[EventStream]:
    with open_trace(str(raw)) as stream:
        if "baseTimeNanoseconds" not in stream.metadata:
            stream.metadata.update(_base_time_at_end(raw))
        yield stream


def _base_time_at_end(raw: Path) -> dict[str, int]:
    """Older releases write it after the events, and we need it before them."""
    with raw.open("rb") as file:
        file.seek(max(raw.stat().st_size - 65536, 0))
        found = re.findall(rb'"baseTimeNanoseconds":\s*(\d{1,19})', file.read())
    return {"baseTimeNanoseconds": int(found[-1])} if found else {}


def _metadata(stream: EventStream, manifest: Manifest, nesting: Nesting) -> dict[str, Any]:
    theirs = stream.metadata.get("distributedInfo")
    distributed = {"rank": manifest.rank, "world_size": manifest.world_size}
    if isinstance(theirs, dict):
        distributed |= {key: value for key, value in theirs.items() if key not in distributed}
    crowding = manifest.crowding
    rates = cpu_rates(min(crowding.operator_threads, crowding.cores)) if crowding else None
    carried = {key: getattr(manifest, key) for key in _CARRIED} | {
        "cpu_rates": rates,
        "extra_tracks": nesting.extra_tracks,
        "samples": json.loads(manifest.samples or "null"),
    }
    ours = {
        "distributedInfo": distributed,
        "stepProfiler": json.loads(json.dumps(carried, default=msgspec.to_builtins)),
    }
    return ours | {key: value for key, value in {"displayTimeUnit": "ms", **stream.metadata}.items() if key not in ours}


def _events(stream: EventStream, manifest: Manifest) -> Iterator[bytes]:
    # Compacting parses every byte, so what it returns is valid JSON.
    for batch in stream.batches(lambda text: msgspec.json.format(text, indent=-1)):
        if _ZERO_TIME.search(batch):
            # Such an event would stretch a viewer's timeline back to the epoch.
            events = msgspec.json.decode(batch, type=list[msgspec.Raw])
            timed = [event for event in events if not _ZERO_TIME.search(bytes(event))]
            stream.damage.repairs["zero_time_events"] += len(events) - len(timed)
            batch = msgspec.json.encode(timed)
        batch, restored = decode_names(batch.replace(_LOADER_AS_ANNOTATION, _LOADER_AS_OPERATOR))
        stream.damage.repairs["names"] += restored
        yield batch
    base = base_time_ns(stream.metadata)
    ranges: list[tuple[Any, ...]] = [
        *(
            (GC_CATEGORY, f"Garbage collection (generation {age})", *times, thread)
            for *times, age, thread in manifest.garbage_collections
        ),
        *(("user_annotation", f"{STEP_PREFIX}{step}", *rest) for step, *rest in manifest.step_marks),
    ]
    common = {"ph": "X", "pid": manifest.process, "args": {}}
    added = [
        {
            **common,
            "cat": category,
            "name": name,
            "tid": thread,
            "ts": (start - base) / 1e3,
            "dur": max(end - start, 0) / 1e3,
        }
        for category, name, start, end, thread in ranges
    ]
    yield json.dumps(added, separators=(",", ":")).encode()
