"""What `profiler merge` writes: the traces of all ranks on one timeline, for Perfetto.

The events are streamed in batches, so no trace has to fit in memory.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from typing import BinaryIO

import msgspec

from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import CaptureSummary
from profiler.storage.file_kinds import MERGED_KEY
from profiler.storage.outputs import OutputKind
from profiler.trace.formats import open_events
from profiler.trace.formats.chrome.repair import encode
from profiler.trace.formats.chrome.source import write_trace

KIND = OutputKind("a merged trace of ours", rb'\{"%s":' % MERGED_KEY.encode())

_PROCESSES_PER_RANK = 1000
"""Each rank gets a block of this many process ids."""
_BOOKKEEPING_PROCESSES = ("Spans", "Traces", "")
"""Events with these process ids are the recorder's own bookkeeping, and are left out."""
_MAX_TIMESTAMP_US = 10**16
"""An event whose time is further from zero is damaged, and is left out."""
_METADATA_PHASE = "M"
_PROCESS_LABELS = re.compile(r'"labels"\s*:\s*"([\w ]*)')
_NO_ARGUMENTS = msgspec.Raw(b"{}")

_Id = int | str | None


class _Event(msgspec.Struct, omit_defaults=True, gc=False):
    """An event in Chrome's trace format. Its time is a Decimal, since a float would lose the nanoseconds."""

    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: _Id = None
    tid: _Id = None
    ts: Decimal = Decimal("0.0")
    dur: float | None = None
    id: _Id = None
    bp: str | None = None
    s: str | None = None
    args: msgspec.Raw = _NO_ARGUMENTS


_decode_events = msgspec.json.Decoder(list[_Event], strict=False).decode


def render(capture: CaptureSummary, file: BinaryIO, compress: bool) -> None:
    """Write the merged trace into the file."""
    metadata = {
        MERGED_KEY: [{"rank": rank.number, "clock_offset_us": rank.clock_offset_us} for rank in capture.ranks],
        "displayTimeUnit": "ms",
    }
    write_trace(file, metadata, _batches_of_capture(capture), compress)


def aligned_starts_us(capture: CaptureSummary) -> list[float]:
    """Return when each rank's first event began, on one clock that starts at the earliest of them."""
    starts_us = [(rank.origin_ns - capture.ranks[0].origin_ns) / 1e3 - rank.clock_offset_us for rank in capture.ranks]
    earliest_us = min(starts_us, default=0)
    return [start_us - earliest_us for start_us in starts_us]


def _batches_of_capture(capture: CaptureSummary) -> Iterator[bytes]:
    unused_flow_ids = itertools.count(1)
    for rank, start_us in zip(capture.ranks, aligned_starts_us(capture), strict=True):
        yield from _batches_of_rank(rank, start_us, unused_flow_ids)


def _batches_of_rank(rank: RankSummary, start_us: float, unused_flow_ids: Iterator[int]) -> Iterator[bytes]:
    """Yield a rank's events on the common clock. Ranks use the same process and flow ids, so each gets new ones."""
    first_pid = (rank.number + 1) * _PROCESSES_PER_RANK
    new_pids: dict[_Id, int] = {}
    new_flow_ids: defaultdict[_Id, int] = defaultdict(lambda: next(unused_flow_ids))
    labels: dict[_Id, str] = {}
    shift_us = Decimal(round(start_us * 1e3) - (rank.origin_ns - rank.base_ns)) / 1000

    with open_events(rank.trace) as stream:
        for events in stream.batches(_decode_events):
            kept = []
            for event in events:
                is_metadata = event.ph == _METADATA_PHASE
                if is_metadata and event.name.startswith("process_"):
                    # The processes are named anew below, with their rank and these labels.
                    if event.name == "process_labels":
                        labels[event.pid] = " ".join(_PROCESS_LABELS.findall(bytes(event.args).decode()))
                    continue
                if event.pid in _BOOKKEEPING_PROCESSES:
                    continue
                if not event.ts.is_finite() or not -_MAX_TIMESTAMP_US < event.ts < _MAX_TIMESTAMP_US:
                    continue
                event.pid = new_pids.setdefault(event.pid, first_pid + len(new_pids))
                event.ts = Decimal(0) if is_metadata else event.ts + shift_us
                if event.id is not None:
                    event.id = new_flow_ids[event.id]
                kept.append(event)
            yield encode(kept)

    for old_pid, new_pid in new_pids.items():
        yield _process_metadata(new_pid, f"rank {rank.number} {labels.get(old_pid, '')}".strip())


def _process_metadata(pid: int, title: str) -> bytes:
    """Return the events that give a process its title, and its place among the others."""
    return msgspec.json.encode(
        [
            {"ph": _METADATA_PHASE, "name": "process_name", "pid": pid, "tid": 0, "args": {"name": title}},
            {"ph": _METADATA_PHASE, "name": "process_sort_index", "pid": pid, "tid": 0, "args": {"sort_index": pid}},
        ]
    )
