"""Turn a raw export into a published trace: repaired, labelled, compressed and verified.

The export is streamed twice, in batches of events as JSON text. The first pass plans how its ranges are made to nest
(nesting.py), and the second writes the trace. The capture's notes become the trace's `stepProfiler` metadata.
"""

import contextlib
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from profiler.analysis.hardware import cpu_rates
from profiler.records.capture_notes import decode_names, notes_as_metadata
from profiler.records.manifest import Manifest
from profiler.storage.file_systems import temporary_beside
from profiler.storage.layout import RankFiles
from profiler.trace.classify import GC_CATEGORY, LOADER_PREFIX, STEP_PREFIX
from profiler.trace.formats.chrome.source import verify_trace, write_trace
from profiler.trace.formats.chrome.stream import EventStream, base_time_ns, open_trace
from profiler.worker.nesting import Nesting
from profiler.worker.sampled_events import noted_event, sampled_events

# torch-tb-profiler drops user annotations, and would show no time in the DataLoader. So its ranges become operators.
_LOADER_AS_ANNOTATION = b'"cat":"user_annotation","name":"' + LOADER_PREFIX.encode()
_LOADER_AS_OPERATOR = b'"cat":"cpu_op","name":"' + LOADER_PREFIX.encode()
# An event with these times would stretch a viewer's timeline back to the epoch.
_ZERO_TIME = re.compile(rb'"ts":0(\.0+)?,"dur":0(\.0+)?[,}]')
_BASE_TIME = re.compile(rb'"baseTimeNanoseconds":\s*(\d{1,19})')
# This much of the end of an export is searched for its base time.
_TAIL_BYTES = 65536


def publish_trace(raw: Path, files: RankFiles, manifest: Manifest) -> None:
    """Write `files.trace`, whole or not at all, and update `manifest`. The caller saves the manifest."""
    with _open_export(raw) as stream:
        nesting = Nesting(_event_batches(stream, manifest))
    with _open_export(raw) as stream, temporary_beside(files.trace, files.meta) as temporary:
        if raw == files.cut_raw and not manifest.partial:
            manifest.partial = "the job ended while it was exporting"
        with temporary.open("wb") as file:
            metadata = _trace_metadata(stream, manifest, nesting)
            size = write_trace(file, metadata, nesting.apply(_event_batches(stream, manifest)))
            file.flush()
            os.fsync(file.fileno())
        verify_trace(temporary, size)
        temporary.replace(files.trace)
    manifest.repairs = {kind: count for kind, count in stream.damage.repairs.items() if count}
    if stream.damage.is_cut:
        manifest.repairs["cut_short"] = 1
        manifest.partial = manifest.partial or "the export was cut short"
    manifest.mark_published()


@contextlib.contextmanager
def _open_export(raw: Path) -> Iterator[EventStream]:
    with open_trace(str(raw)) as stream:
        # Older releases of torch write the base time after the events, and we need it before them.
        if "baseTimeNanoseconds" not in stream.metadata:
            base_ns = _find_base_time_at_end(raw)
            if base_ns is not None:
                stream.metadata["baseTimeNanoseconds"] = base_ns
        yield stream


def _find_base_time_at_end(raw: Path) -> int | None:
    with raw.open("rb") as file:
        file.seek(max(raw.stat().st_size - _TAIL_BYTES, 0))
        matches = _BASE_TIME.findall(file.read())
    return int(matches[-1]) if matches else None


def _trace_metadata(stream: EventStream, manifest: Manifest, nesting: Nesting) -> dict[str, Any]:
    """Return all that the trace has beside its events. Our two keys come first, and torch's follow."""
    distributed = {"rank": manifest.rank, "world_size": manifest.world_size}
    distributed_from_torch = stream.metadata.get("distributedInfo")
    if isinstance(distributed_from_torch, dict):
        for key, value in distributed_from_torch.items():
            distributed.setdefault(key, value)
    metadata = {
        "distributedInfo": distributed,
        "stepProfiler": _our_metadata(manifest, nesting),
        "displayTimeUnit": stream.metadata.get("displayTimeUnit", "ms"),
    }
    for key, value in stream.metadata.items():
        metadata.setdefault(key, value)
    return metadata


def _our_metadata(manifest: Manifest, nesting: Nesting) -> dict[str, Any]:
    """Return the capture's notes and what the worker adds to them, as plain JSON values."""
    rates = None
    if crowding := manifest.crowding:
        rates = cpu_rates(min(crowding.operator_threads, crowding.cores))
    metadata = {
        "format_version": manifest.format_version,
        **notes_as_metadata(manifest),
        "cpu_rates": rates,
        "extra_tracks": nesting.extra_tracks,
    }
    return json.loads(json.dumps(metadata, default=msgspec.to_builtins))


def _event_batches(stream: EventStream, manifest: Manifest) -> Iterator[bytes]:
    """Yield the export's events, repaired, and then those that the job has noted. Each batch is a JSON array."""
    # Compacting parses every byte, so what it returns is valid JSON.
    for batch in stream.batches(lambda text: msgspec.json.format(text, indent=-1)):
        if _ZERO_TIME.search(batch):
            events = msgspec.json.decode(batch, type=list[msgspec.Raw])
            timed_events = [event for event in events if not _ZERO_TIME.search(bytes(event))]
            stream.damage.repairs["zero_time_events"] += len(events) - len(timed_events)
            batch = msgspec.json.encode(timed_events)
        batch = batch.replace(_LOADER_AS_ANNOTATION, _LOADER_AS_OPERATOR)
        batch, restored_names = decode_names(batch)
        stream.damage.repairs["names"] += restored_names
        yield batch
    noted_events = _noted_events(manifest, base_time_ns(stream.metadata))
    yield json.dumps(noted_events, separators=(",", ":")).encode()


def _noted_events(manifest: Manifest, base_ns: int) -> list[dict[str, Any]]:
    """Return what the manifest has noted as events, whose times count from `base_ns`."""
    event = functools.partial(noted_event, manifest, base_ns)
    events = sampled_events(manifest, base_ns) if manifest.is_samples_only else []
    for start_ns, end_ns, generation, thread in manifest.garbage_collections:
        events.append(event(GC_CATEGORY, f"Garbage collection (generation {generation})", start_ns, end_ns, thread))
    for step, start_ns, end_ns, thread in manifest.step_marks:
        events.append(event("user_annotation", f"{STEP_PREFIX}{step}", start_ns, end_ns, thread))
    return events
