"""
The captures of one log folder, kept up to date for the TensorBoard tab. Nothing outside that folder is read.

Which folders the TensorBoard tab opens together, told without reading their traces.
"""

import contextlib
import functools
import math
import os
import re
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from itertools import chain, count
from typing import Any

from msgspec.structs import replace

from profiler.analysis.loading.captures import GROWING_SECONDS, PUBLISHING_SECONDS, captures_in, while_arriving
from profiler.analysis.loading.collect import monitored_runs, summarise_traces
from profiler.analysis.loading.flight_dumps import runs_of_dumps
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.states import ALIVE
from profiler.analysis.summary import CaptureSummary, MonitoredRun
from profiler.analysis.viewing.exploration import Exploration, explore
from profiler.analysis.viewing.timeline import Timeline, build_timeline
from profiler.common.errors import ProfilerError
from profiler.common.units import counted, printable
from profiler.common.urls import is_url
from profiler.storage import file_systems
from profiler.storage.discovery import DiscoveredFiles, TraceFolder, discover
from profiler.storage.file_kinds import first_bytes, split_nsight_part
from profiler.storage.layout import worker_in_name
from profiler.trace.formats import read_trace

_RANK_AND_WORLD = re.compile(rb'"distributedInfo"\s*:\s*\{(?=[^[]*?"rank"\s*:\s*(\d+))[^[]*?"world_size"\s*:\s*(\d+)')
RankInWorld = tuple[int, int]


@dataclass
class Shelf:
    """One folder, or several that each have some of a job's ranks, as when each host writes to its own."""

    folders: list[TraceFolder]

    @property
    def names(self) -> list[str]:
        return [printable(folder.name) for folder in self.folders]

    @property
    def files(self) -> list[str]:
        return [file for one in self.folders for file in one.traces + one.manifests + one.snapshots]

    @property
    def cycles(self) -> int:
        """How often the schedule of torch's TensorBoard handler has written. 0 for other files."""
        return max(self._workers.values(), default=0)

    @property
    def label(self) -> str:
        name = self.names[0] + " and others" * (len(self.folders) > 1)
        holds = f"{counted(len(self._workers), 'worker')}, {counted(self.cycles, 'cycle')}"
        return f"{name} ({holds})" if self._workers.total() > 1 else name

    @property
    def _workers(self) -> Counter[str]:
        return Counter(filter(None, (worker_in_name(trace) for one in self.folders for trace in one.traces)))


def rank_in_world(trace: str) -> RankInWorld | None:
    with contextlib.suppress(OSError, ProfilerError):
        if found := _RANK_AND_WORLD.search(first_bytes(trace)):
            return int(found[1]), int(found[2])
    return None


def shelve(folders: list[TraceFolder], peek: Callable[[str], RankInWorld | None]) -> list[Shelf]:
    """Folders that lack ranks go together, from the deepest common folder up. Analysis tells what is one capture."""
    lacking: dict[str, RankInWorld] = {}
    for folder in folders:
        if folder.traces and not folder.manifests and (found := peek(folder.traces[0])):
            writers = {worker_in_name(trace) or trace for trace in folder.traces}
            lacking |= {folder.name: found} if len(writers) < found[1] else {}
    shelf_of = {folder.name: folder.name for folder in folders}
    for depth in range(max((name.count("/") for name in lacking), default=0), -1, -1):
        near = defaultdict(list)
        for name, (_, world) in lacking.items():
            near[world, tuple(name.split("/")[:depth])].append(name)
        for names in (names for names in near.values() if len({lacking[name] for name in names}) > 1):
            shelf_of |= dict.fromkeys(names, names[0])
            lacking = {name: found for name, found in lacking.items() if name not in names}
    shelves = defaultdict[str, Shelf](lambda: Shelf([]))
    for folder in folders:
        shelves[shelf_of[folder.name]].folders.append(folder)
    return list(shelves.values())


_RESCAN_SECONDS = 1.0
_FOLDERS_KEPT = 32
_TIMELINES_KEPT = 6
# A job that dies writes nothing more, so the state of one that is alive is worked out again this often.
_STATE_SECONDS = 5
# Below this size the page may open a folder that nobody has chosen, to list the captures in it.
_SMALL_BYTES = 20_000_000


@dataclass
class OpenCapture:
    id: str
    summary: CaptureSummary
    is_arriving: bool

    @functools.cached_property
    def exploration(self) -> Exploration:
        return explore(self.summary)

    def rank(self, number: int) -> RankSummary:
        return {rank.number: rank for rank in self.summary.ranks}[number]


class Library:
    def __init__(self, logdir: str) -> None:
        self._root = file_systems.absolute(logdir) if logdir else ""
        self._scanned_at = -math.inf
        self._found = DiscoveredFiles([], [])
        self._shelves: dict[str, Shelf] = {}
        self._stamps: dict[str, tuple[int, float]] = {}
        self._id_of_trace: dict[str, str] = {}
        self._has_live_run = False
        self._lock = threading.Lock()
        self._analysed = functools.lru_cache(_FOLDERS_KEPT)(self._analyse)
        self._opened = functools.lru_cache(_FOLDERS_KEPT)(self._open)
        self._laid_out = functools.lru_cache(_TIMELINES_KEPT)(lambda trace, _version: build_timeline(read_trace(trace)))
        self._peeked = functools.lru_cache(1 << 16)(lambda trace, _version: rank_in_world(trace))

    def listing(self) -> dict[str, Any]:
        """A version changes whenever the files do, and when late ones are no longer expected."""
        self._scan()
        folders = [
            {
                "name": name,
                "names": shelf.names,
                "label": shelf.label,
                "cycles": shelf.cycles,
                "is_small": sum(self._stamp(file)[0] for file in shelf.files) < _SMALL_BYTES,
                "version": f"{self._version(shelf.files)}-{self._quiet(shelf)}",
            }
            for name, shelf in self._shelves.items()
        ]
        records = self._found.monitor_records + self._found.flight_dumps
        age = int(time.time() // _STATE_SECONDS) * self._has_live_run
        return {"folders": folders, "monitor": f"{self._version(records)}-{age}" if records else None}

    def captures(self, folder_name: str) -> list[OpenCapture]:
        self._scan()
        shelf = self._shelves[folder_name]
        with self._lock:
            return self._opened(folder_name, self._version(shelf.files), self._quiet(shelf))

    def timeline(self, rank: RankSummary) -> Timeline | None:
        """None if its trace has been deleted."""
        with self._lock, contextlib.suppress(FileNotFoundError):
            return self._laid_out(self.trace_of(rank), self._version([rank.trace]))
        return None

    def trace_of(self, rank: RankSummary) -> str:
        if not self._is_inside(rank.trace):
            raise KeyError(rank.number)
        return rank.trace

    def runs(self) -> list[MonitoredRun]:
        self._scan()
        found, warnings = self._found, list[str]()
        runs = monitored_runs(found.monitor_records, warnings)
        self._has_live_run = any(run.state in ALIVE for run in runs)
        runs += runs_of_dumps(found.flight_dumps, self._root, warnings)
        return [replace(run, warnings=run.warnings + warnings) for run in runs]

    def _open(self, folder_name: str, version: str, quiet_seconds: int) -> list[OpenCapture]:
        opened: dict[str, OpenCapture] = {}
        for capture in self._analysed(folder_name, version):
            own_id, shown = self._identify(capture, folder_name, opened), while_arriving(capture, quiet_seconds)
            opened[own_id] = OpenCapture(own_id, shown, is_arriving=shown is not capture)
        return list(opened.values())

    def _identify(self, capture: CaptureSummary, folder_name: str, taken: Container[str]) -> str:
        """A name changes when a rank comes late or a trace is cut, so the id is the first name that it had.

        It begins with a folder's name, by which the page knows which one to open.
        """
        traces = [rank.trace for rank in capture.ranks] or [bad.trace for bad in capture.unreadable]
        is_in_folder = capture.name.startswith(tuple(self._shelves[folder_name].names))
        name = capture.name if is_in_folder else f"{folder_name}: {capture.name}"
        earlier = filter(None, map(self._id_of_trace.get, traces))
        own_id = next(one for one in chain(earlier, [name], (f"{name} ({n})" for n in count(2))) if one not in taken)
        self._id_of_trace |= dict.fromkeys(traces, own_id)
        return own_id

    def _analyse(self, folder_name: str, _version: str) -> list[CaptureSummary]:
        folders = self._shelves[folder_name].folders
        return list(captures_in(folders, summarise_traces(folders)))

    def _scan(self) -> None:
        if time.monotonic() - self._scanned_at <= _RESCAN_SECONDS:
            return
        found = discover(self._root, self._is_inside) if self._root else DiscoveredFiles([], [])
        paths = [*found.monitor_records, *found.flight_dumps, *Shelf(found.folders).files]
        self._stamps = file_systems.sizes_and_change_times(self._root, [split_nsight_part(path)[0] for path in paths])
        shelves = shelve(found.folders, lambda trace: self._peeked(trace, self._version([trace])))
        self._found, self._shelves = found, {shelf.names[0]: shelf for shelf in shelves}
        self._scanned_at = time.monotonic()

    def _is_inside(self, path: str) -> bool:
        """A link may point anywhere."""
        if is_url(self._root):
            return path.startswith(self._root)
        root, path = os.path.realpath(self._root), split_nsight_part(path)[0]
        return not os.path.islink(path) or os.path.commonpath([root, os.path.realpath(path)]) == root

    def _stamp(self, path: str) -> tuple[int, float]:
        """Its size, and when it last changed."""
        return self._stamps.get(split_nsight_part(path)[0], (0, 0))

    def _version(self, paths: list[str]) -> str:
        return f"{hash(tuple((path, self._stamp(path)) for path in paths)):x}"

    def _quiet(self, shelf: Shelf) -> int:
        """For how many seconds it has not changed, rounded down to the limits that matter."""
        changed = max((self._stamp(path)[1] for path in shelf.files), default=0)
        return max(limit for limit in (0, GROWING_SECONDS, PUBLISHING_SECONDS) if limit <= abs(time.time() - changed))
