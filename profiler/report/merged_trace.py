"""All ranks on one timeline, for Perfetto."""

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
_BOOKKEEPING = ("Spans", "Traces", "")
_LATEST_US = 10**16
_NO_ARGUMENTS = msgspec.Raw(b"{}")


class _Event(msgspec.Struct, omit_defaults=True, gc=False):
    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Decimal = Decimal("0.0")
    dur: float | None = None
    id: int | str | None = None
    bp: str | None = None
    s: str | None = None
    args: msgspec.Raw = _NO_ARGUMENTS


_decode = msgspec.json.Decoder(list[_Event], strict=False).decode


def aligned_starts_us(capture: CaptureSummary) -> list[float]:
    """When each rank's first event began, on one clock that starts at the earliest."""
    starts = [(rank.origin_ns - capture.ranks[0].origin_ns) / 1e3 - rank.clock_offset_us for rank in capture.ranks]
    earliest = min(starts, default=0)
    return [start - earliest for start in starts]


def render(capture: CaptureSummary, file: BinaryIO, compress: bool) -> None:
    metadata = {
        MERGED_KEY: [{"rank": rank.number, "clock_offset_us": rank.clock_offset_us} for rank in capture.ranks],
        "displayTimeUnit": "ms",
    }
    flow_ids = itertools.count(1)
    starts = zip(capture.ranks, aligned_starts_us(capture), strict=True)
    write_trace(file, metadata, (batch for rank, start in starts for batch in _events(rank, start, flow_ids)), compress)


def _events(rank: RankSummary, start_us: float, flow_ids: Iterator[int]) -> Iterator[bytes]:
    """Ranks reuse process and flow ids, so each gets its own."""
    processes: dict[object, int] = {}
    labels: dict[object, str] = {}
    flows: defaultdict[object, int] = defaultdict(lambda: next(flow_ids))
    shift = Decimal(round(start_us * 1e3) - (rank.origin_ns - rank.base_ns)) / 1000
    with open_events(rank.trace) as stream:
        for events in stream.batches(_decode):
            kept = []
            for event in events:
                if event.ph == "M" and event.name.startswith("process_"):
                    if event.name == "process_labels":
                        labels[event.pid] = " ".join(
                            re.findall(r'"labels"\s*:\s*"([\w ]*)', bytes(event.args).decode())
                        )
                elif event.pid not in _BOOKKEEPING and event.ts.is_finite() and -_LATEST_US < event.ts < _LATEST_US:
                    event.pid = processes.setdefault(
                        event.pid, (rank.number + 1) * _PROCESSES_PER_RANK + len(processes)
                    )
                    event.ts = Decimal(0) if event.ph == "M" else event.ts + shift
                    event.id = None if event.id is None else flows[event.id]
                    kept.append(event)
            yield encode(kept)
    for pid, number in processes.items():
        title = f"rank {rank.number} {labels.get(pid, '')}".strip()
        yield msgspec.json.encode(
            [
                {"ph": "M", "name": "process_name", "pid": number, "tid": 0, "args": {"name": title}},
                {"ph": "M", "name": "process_sort_index", "pid": number, "tid": 0, "args": {"sort_index": number}},
            ]
        )
