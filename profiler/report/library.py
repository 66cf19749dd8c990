"""The captures of one log folder, kept up to date for the TensorBoard tab. Nothing outside that folder is read."""

import functools
import os
import threading
import time
from typing import Any

from msgspec.structs import replace

from profiler.analysis.loading.captures import captures_in
from profiler.analysis.loading.collect import monitored_runs, summarise_traces
from profiler.analysis.loading.flight_dumps import runs_of_dumps
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import CaptureSummary, MonitoredRun
from profiler.analysis.viewing.arriving import GROWING_SECONDS, PUBLISHING_SECONDS, while_arriving
from profiler.analysis.viewing.exploration import Exploration, explore
from profiler.analysis.viewing.timeline import Timeline, lay_out
from profiler.store import places
from profiler.store.discovery import Found, TraceFolder, discover
from profiler.store.nsight_export import split_part
from profiler.store.places import printable
from profiler.trace.formats import read_trace
from profiler.urls import is_url

_RESCAN_SECONDS = 1.0
_FOLDERS_KEPT = 8
_TIMELINES_KEPT = 6


class OpenCapture:
    def __init__(self, summary: CaptureSummary) -> None:
        self.summary = summary

    @functools.cached_property
    def exploration(self) -> Exploration:
        return explore(self.summary)

    def rank(self, number: int) -> RankSummary:
        return {rank.number: rank for rank in self.summary.ranks}[number]


class Library:
    def __init__(self, logdir: str) -> None:
        self._root = places.absolute(logdir) if logdir else ""
        self._scanned: tuple[float, Found] | None = None
        self._stamps: dict[str, tuple[int, float]] = {}
        self._lock = threading.Lock()
        self._analysed = functools.lru_cache(_FOLDERS_KEPT)(self._analyse)
        self._opened = functools.lru_cache(_FOLDERS_KEPT)(self._open)
        self._laid_out = functools.lru_cache(_TIMELINES_KEPT)(lambda trace, _version: lay_out(read_trace(trace)))

    def listing(self) -> dict[str, Any]:
        """A version changes whenever the files do, and when late ones are no longer expected."""
        found = self._scan()
        folders = [
            {"name": printable(folder.name), "version": f"{self._version(_files(folder))}-{self._quiet(folder)}"}
            for folder in found.folders
        ]
        records = found.monitor_records + found.flight_dumps
        return {"folders": folders, "monitor": self._version(records) if records else None}

    def captures(self, folder_name: str) -> list[OpenCapture]:
        folder = self._folder(folder_name)
        with self._lock:
            return self._opened(folder_name, self._version(_files(folder)), self._quiet(folder))

    def timeline(self, rank: RankSummary) -> Timeline:
        with self._lock:
            return self._laid_out(self.trace_of(rank), self._version([rank.trace]))

    def trace_of(self, rank: RankSummary) -> str:
        if not self._is_inside(rank.trace):
            raise KeyError(rank.number)
        return rank.trace

    def runs(self) -> list[MonitoredRun]:
        found, warnings = self._scan(), list[str]()
        runs = monitored_runs(found.monitor_records, warnings) + runs_of_dumps(found.flight_dumps, self._root, warnings)
        return [replace(run, warnings=run.warnings + warnings) for run in runs]

    def _open(self, folder_name: str, version: str, quiet_seconds: int) -> list[OpenCapture]:
        return [OpenCapture(while_arriving(one, quiet_seconds)) for one in self._analysed(folder_name, version)]

    def _analyse(self, folder_name: str, _version: str) -> list[CaptureSummary]:
        folder = self._folder(folder_name)
        return list(captures_in([folder], summarise_traces([folder])))

    def _folder(self, name: str) -> TraceFolder:
        return {printable(folder.name): folder for folder in self._scan().folders}[name]

    def _scan(self) -> Found:
        if self._scanned is None or time.monotonic() - self._scanned[0] > _RESCAN_SECONDS:
            found = discover(self._root, self._is_inside) if self._root else Found([], [])
            paths = [
                *found.monitor_records,
                *found.flight_dumps,
                *(one for folder in found.folders for one in _files(folder)),
            ]
            self._stamps = places.stamps(self._root, [split_part(path)[0] for path in paths])
            self._scanned = (time.monotonic(), found)
        return self._scanned[1]

    def _is_inside(self, path: str) -> bool:
        """A link may point anywhere."""
        if is_url(self._root):
            return path.startswith(self._root)
        root, path = os.path.realpath(self._root), split_part(path)[0]
        return not os.path.islink(path) or os.path.commonpath([root, os.path.realpath(path)]) == root

    def _version(self, paths: list[str]) -> str:
        return f"{hash(tuple((path, self._stamps.get(split_part(path)[0])) for path in paths)):x}"

    def _quiet(self, folder: TraceFolder) -> int:
        """For how many seconds it has not changed, rounded down to the limits that matter."""
        changed = max((self._stamps.get(split_part(path)[0], (0, 0))[1] for path in _files(folder)), default=0)
        return max(limit for limit in (0, GROWING_SECONDS, PUBLISHING_SECONDS) if limit <= abs(time.time() - changed))


def _files(folder: TraceFolder) -> list[str]:
    return folder.traces + folder.manifests + folder.snapshots
