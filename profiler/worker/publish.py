"""Turn a raw export into a published trace: repaired, labelled, compressed and verified."""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from profiler.store.cpu_rates import cpu_rates
from profiler.store.files import temporary_beside
from profiler.store.layout import RankFiles
from profiler.store.manifest import Manifest
from profiler.store.span_names import decode_names
from profiler.trace.classify import GC_CATEGORY, LOADER_PREFIX, STEP_PREFIX
from profiler.trace.formats.chrome.stream import EventStream, base_time_ns, open_trace
from profiler.trace.formats.chrome.writer import verify_trace, write_trace
from profiler.worker.nesting import Nesting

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
