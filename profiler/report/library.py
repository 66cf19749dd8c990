"""The captures of one log folder, kept up to date for the TensorBoard tab. Nothing outside that folder is read."""

import contextlib
import functools
import os
import threading
import time
from typing import Any

from msgspec.structs import replace

from profiler.analysis.loading.captures import captures_in
from profiler.analysis.loading.collect import monitored_runs, summarise_traces
from profiler.analysis.loading.flight_dumps import runs_of_dumps
from profiler.analysis.rank.timeline import Timeline, lay_out
from profiler.analysis.summary import CaptureSummary, MonitoredRun, RankSummary
from profiler.errors import ProfilerError
from profiler.store import places
from profiler.store.discovery import Found, TraceFolder, discover
from profiler.store.nsight_export import split_part
from profiler.store.places import printable
from profiler.trace.formats import read_trace
from profiler.urls import is_url

_RESCAN_SECONDS = 1.0
_FOLDERS_KEPT = 8
_TIMELINES_KEPT = 6


class Library:
    def __init__(self, logdir: str) -> None:
        self._root = places.absolute(logdir) if logdir else ""
        self._scanned: tuple[float, Found] | None = None
        self._lock = threading.Lock()
        self._analysed = functools.lru_cache(_FOLDERS_KEPT)(self._analyse)
        self._laid_out = functools.lru_cache(_TIMELINES_KEPT)(lambda trace, _version: lay_out(read_trace(trace)))

    def listing(self) -> dict[str, Any]:
        """A version changes whenever the files do, which is how late ranks get picked up."""
        found = self._scan()
        folders = [
            {"name": printable(folder.name), "version": _version(folder.traces + folder.manifests + folder.snapshots)}
            for folder in found.folders
        ]
        records = found.monitor_records + found.flight_dumps
        return {"folders": folders, "monitor": _version(records) if records else None}

    def captures(self, folder_name: str) -> list[CaptureSummary]:
        folder = self._folder(folder_name)
        with self._lock:
            return self._analysed(folder_name, _version(folder.traces + folder.manifests + folder.snapshots))

    def rank(self, folder_name: str, index: int, number: int) -> RankSummary:
        return {rank.number: rank for rank in self.captures(folder_name)[index].ranks}[number]

    def timeline(self, rank: RankSummary) -> Timeline:
        with self._lock:
            return self._laid_out(self.trace_of(rank), _version([rank.trace]))

    def trace_of(self, rank: RankSummary) -> str:
        if not self._is_inside(rank.trace):
            raise KeyError(rank.number)
        return rank.trace

    def runs(self) -> list[MonitoredRun]:
        found, warnings = self._scan(), list[str]()
        runs = monitored_runs(found.monitor_records, warnings) + runs_of_dumps(found.flight_dumps, self._root, warnings)
        return [replace(run, warnings=run.warnings + warnings) for run in runs]

    def _analyse(self, folder_name: str, _version: str) -> list[CaptureSummary]:
        folder = self._folder(folder_name)
        return list(captures_in([folder], summarise_traces([folder])))

    def _folder(self, name: str) -> TraceFolder:
        return {printable(folder.name): folder for folder in self._scan().folders}[name]

    def _scan(self) -> Found:
        if self._scanned is None or time.monotonic() - self._scanned[0] > _RESCAN_SECONDS:
            found = Found([], [])
            with contextlib.suppress(ProfilerError):
                found = discover(self._root, self._is_inside) if self._root else found
            self._scanned = (time.monotonic(), found)
        return self._scanned[1]

    def _is_inside(self, path: str) -> bool:
        """A link may point anywhere."""
        if is_url(self._root):
            return path.startswith(self._root)
        root, path = os.path.realpath(self._root), split_part(path)[0]
        return not os.path.islink(path) or os.path.commonpath([root, os.path.realpath(path)]) == root


def _version(paths: list[str]) -> str:
    stamps: list[object] = [*paths]
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            stamps.append((status.st_size, status.st_mtime_ns))
    return f"{hash(tuple(stamps)):x}"
