"""The captures and runs of one log folder, kept up to date for the TensorBoard tab. Nothing outside it is read.

Listing the folder is cheap, and the page asks for it often. Traces are only analysed when the page opens their folder.
The results are cached by a version, which changes with the sizes and the change times of the files.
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
from typing import NamedTuple

from msgspec.structs import replace

from profiler.analysis.combine import weigh_by_run
from profiler.analysis.loading.captures import GROWING_SECONDS, PUBLISHING_SECONDS, captures_in, while_arriving
from profiler.analysis.loading.collect import monitored_runs, summarise_traces
from profiler.analysis.loading.flight_dumps import runs_of_dumps
from profiler.analysis.pace import RunPace, pace_of_run
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.states import ALIVE
from profiler.analysis.summary import CaptureSummary, MonitoredRun
from profiler.analysis.viewing.exploration import Exploration, explore
from profiler.analysis.viewing.timeline import Timeline, build_timeline
from profiler.common.errors import ProfilerError
from profiler.common.units import counted, printable
from profiler.common.urls import is_url
from profiler.records.monitor_record import read_monitor_record
from profiler.report.page_data import JsonObject
from profiler.storage import file_systems
from profiler.storage.discovery import DiscoveredFiles, TraceFolder, discover
from profiler.storage.file_kinds import first_bytes, split_nsight_part
from profiler.storage.layout import first_record_beside, worker_in_name
from profiler.trace.formats import read_trace

_RESCAN_SECONDS = 1.0
"""The log folder is listed at most this often."""
_STATE_SECONDS = 5
"""A job that dies writes nothing more, so the state of one that is alive is worked out again this often."""
_SMALL_FOLDER_BYTES = 20_000_000
"""Below this size, the page may open a folder that nobody has chosen, to list the captures in it."""
_CACHED_FOLDERS = 32
_CACHED_TIMELINES = 6
_CACHED_TRACE_RANKS = 1 << 16
_RANK_AND_WORLD = re.compile(rb'"distributedInfo"\s*:\s*\{(?=[^[]*?"rank"\s*:\s*(\d+))[^[]*?"world_size"\s*:\s*(\d+)')


@dataclass
class OpenCapture:
    """A capture that has been analysed for the page."""

    id: str
    summary: CaptureSummary
    is_arriving: bool
    """Some of its files are still being written, or are still expected."""

    @functools.cached_property
    def exploration(self) -> Exploration:
        return explore(self.summary)

    def rank(self, number: int) -> RankSummary:
        """Return the rank with this number. Raise KeyError if the capture has none."""
        rank_by_number = {rank.number: rank for rank in self.summary.ranks}
        return rank_by_number[number]


@dataclass
class FolderGroup:
    """Folders that the tab opens together.

    Most groups are one folder. Several belong together if each has some of a job's ranks, as when each host writes to
    its own.
    """

    folders: list[TraceFolder]

    @property
    def names(self) -> list[str]:
        return [printable(folder.name) for folder in self.folders]

    @property
    def files(self) -> list[str]:
        return [file for folder in self.folders for file in folder.traces + folder.manifests + folder.snapshots]

    @property
    def cycles(self) -> int:
        """How often the schedule of torch's TensorBoard handler has written. It is 0 for other files."""
        return max(self._traces_per_worker().values(), default=0)

    @property
    def label(self) -> str:
        label = self.names[0]
        if len(self.folders) > 1:
            label += " and others"
        traces_per_worker = self._traces_per_worker()
        if traces_per_worker.total() > 1:
            label += f" ({counted(len(traces_per_worker), 'worker')}, {counted(self.cycles, 'cycle')})"
        return label

    def _traces_per_worker(self) -> Counter[str]:
        workers = [worker_in_name(trace) for folder in self.folders for trace in folder.traces]
        return Counter(worker for worker in workers if worker)


class _FileStamp(NamedTuple):
    size: int
    changed_at: float


class _TraceRank(NamedTuple):
    rank: int
    world_size: int


class Library:
    """All that the tab can show of one log folder. The threads that answer requests share it."""

    def __init__(self, logdir: str) -> None:
        self._root = file_systems.absolute(logdir) if logdir else ""
        self._scanned_at = -math.inf
        self._files = DiscoveredFiles([], [])
        self._groups: dict[str, FolderGroup] = {}
        """By the name of each group's first folder."""
        self._stamps: dict[str, tuple[int, float]] = {}
        self._capture_id_of_trace: dict[str, str] = {}
        self._has_live_run = False
        self._lock = threading.Lock()
        # Each of these takes a version, so that it works anew once its files have changed.
        self._cached_analysis = functools.lru_cache(_CACHED_FOLDERS)(self._analyse)
        self._cached_captures = functools.lru_cache(_CACHED_FOLDERS)(self._open_captures)
        self._cached_pace = functools.lru_cache(_CACHED_FOLDERS)(_read_pace)
        self._cached_timeline = functools.lru_cache(_CACHED_TIMELINES)(_read_timeline)
        self._cached_trace_rank = functools.lru_cache(_CACHED_TRACE_RANKS)(_read_trace_rank)

    def listing(self) -> JsonObject:
        """Return the folders and the monitor, each with a version by which the page knows when to fetch it again.

        A version changes whenever the files do, and when late files are no longer expected.
        """
        self._scan()
        folders = [self._describe(name, group) for name, group in self._groups.items()]
        return {"folders": folders, "monitor": self._monitor_version()}

    def captures(self, folder_name: str) -> list[OpenCapture]:
        """Return the captures of a folder in the listing. Raise KeyError for any other name."""
        self._scan()
        group = self._groups[folder_name]
        with self._lock:
            version = self._version(group.files)
            return self._cached_captures(folder_name, version, self._quiet_seconds(group), self._pace(group))

    def timeline(self, rank: RankSummary) -> Timeline | None:
        """Return a rank's timeline, or None if its trace has been deleted."""
        with self._lock, contextlib.suppress(FileNotFoundError):
            return self._cached_timeline(self.trace_of(rank), self._version([rank.trace]))
        return None

    def trace_of(self, rank: RankSummary) -> str:
        """Return the path of a rank's trace. Raise KeyError if it leads out of the log folder."""
        if not self._is_inside(rank.trace):
            raise KeyError(rank.number)
        return rank.trace

    def runs(self) -> list[MonitoredRun]:
        """Return the monitored runs, and then those of which there are only dumps of the flight recorder."""
        self._scan()
        files = self._files  # Another thread may scan again meanwhile.
        warnings: list[str] = []
        runs, _ = monitored_runs(files.monitor_records, warnings)
        self._has_live_run = any(run.state in ALIVE for run in runs)
        runs += runs_of_dumps(files.flight_dumps, self._root, warnings)
        return [replace(run, warnings=run.warnings + warnings) for run in runs]

    def _describe(self, name: str, group: FolderGroup) -> JsonObject:
        return {
            "name": name,
            "names": group.names,
            "label": group.label,
            "cycles": group.cycles,
            "is_small": sum(self._stamp(file).size for file in group.files) < _SMALL_FOLDER_BYTES,
            "version": f"{self._version(group.files)}-{self._quiet_seconds(group)}-{hash(self._pace(group)):x}",
        }

    def _pace(self, group: FolderGroup) -> RunPace | None:
        """Return the pace of the monitored run in which the folder's capture was taken, if there is one."""
        traces = group.folders[0].traces
        path = first_record_beside(traces[0]) if traces else ""
        return self._cached_pace(path, self._version([path])) if path in self._stamps else None

    def _monitor_version(self) -> str | None:
        paths = self._files.monitor_records + self._files.flight_dumps
        if not paths:
            return None
        period = int(time.time() // _STATE_SECONDS) if self._has_live_run else 0
        return f"{self._version(paths)}-{period}"

    def _open_captures(
        self, folder_name: str, version: str, quiet_seconds: int, pace: RunPace | None
    ) -> list[OpenCapture]:
        capture_by_id: dict[str, OpenCapture] = {}
        for analysed in self._cached_analysis(folder_name, version):
            capture = replace(analysed)
            weigh_by_run(capture, pace)
            capture_id = self._assign_id(capture, folder_name, taken=capture_by_id)
            shown = while_arriving(capture, quiet_seconds)
            capture_by_id[capture_id] = OpenCapture(capture_id, shown, is_arriving=shown is not capture)
        return list(capture_by_id.values())

    def _analyse(self, folder_name: str, _version: str) -> list[CaptureSummary]:
        folders = self._groups[folder_name].folders
        return list(captures_in(folders, summarise_traces(folders)))

    def _assign_id(self, capture: CaptureSummary, folder_name: str, taken: Container[str]) -> str:
        """Return the first name that the capture had. Its name changes when a rank comes late or a trace is cut."""
        traces = [rank.trace for rank in capture.ranks] or [unreadable.trace for unreadable in capture.unreadable]
        capture_id = self._earlier_id(traces, taken) or self._new_id(capture, folder_name, taken)
        self._capture_id_of_trace |= dict.fromkeys(traces, capture_id)
        return capture_id

    def _earlier_id(self, traces: list[str], taken: Container[str]) -> str | None:
        for trace in traces:
            capture_id = self._capture_id_of_trace.get(trace)
            if capture_id and capture_id not in taken:
                return capture_id
        return None

    def _new_id(self, capture: CaptureSummary, folder_name: str, taken: Container[str]) -> str:
        """Return an unused id. It begins with a folder's name, by which the page knows which folder to open."""
        name = capture.name
        if not name.startswith(tuple(self._groups[folder_name].names)):
            name = f"{folder_name}: {name}"
        capture_id = name
        number = 1
        while capture_id in taken:
            number += 1
            capture_id = f"{name} ({number})"
        return capture_id

    def _scan(self) -> None:
        """List the log folder again, unless that has just been done."""
        if time.monotonic() - self._scanned_at <= _RESCAN_SECONDS:
            return
        files = discover(self._root, self._is_inside) if self._root else DiscoveredFiles([], [])
        paths = [*files.monitor_records, *files.flight_dumps, *FolderGroup(files.folders).files]
        self._stamps = file_systems.sizes_and_change_times(self._root, [split_nsight_part(path)[0] for path in paths])
        groups = _group_folders(files.folders, lambda trace: self._cached_trace_rank(trace, self._version([trace])))
        group_by_name = {group.names[0]: group for group in groups}
        self._files = files
        self._groups = group_by_name
        self._scanned_at = time.monotonic()

    def _is_inside(self, path: str) -> bool:
        """Return whether a path is in the log folder. A link may point anywhere, so it is followed."""
        if is_url(self._root):
            return path.startswith(self._root)
        root = os.path.realpath(self._root)
        file = split_nsight_part(path)[0]
        return not os.path.islink(file) or os.path.commonpath([root, os.path.realpath(file)]) == root

    def _stamp(self, path: str) -> _FileStamp:
        """Return a file's size and change time, as the last scan saw them."""
        file = split_nsight_part(path)[0]
        return _FileStamp(*self._stamps.get(file, (0, 0)))

    def _version(self, paths: list[str]) -> str:
        stamps = tuple((path, self._stamp(path)) for path in paths)
        return f"{hash(stamps):x}"

    def _quiet_seconds(self, group: FolderGroup) -> int:
        """Return for how long the files have not changed, rounded down to the limits that matter to analysis."""
        changed_at = max((self._stamp(path).changed_at for path in group.files), default=0)
        seconds = abs(time.time() - changed_at)
        return max(limit for limit in (0, GROWING_SECONDS, PUBLISHING_SECONDS) if limit <= seconds)


def _read_pace(record_path: str, _version: str) -> RunPace | None:
    """Return a run's pace. While it runs, that is rounded, so that the page is not drawn anew at each record."""
    with contextlib.suppress(OSError, ProfilerError):
        record = read_monitor_record(record_path)
        pace = pace_of_run([record])
        if pace is None or record.ended:
            return pace
        return pace._replace(step_us=float(f"{pace.step_us:.2g}"), usual_us=float(f"{pace.usual_us:.2g}"))
    return None


def _read_timeline(trace: str, _version: str) -> Timeline:
    return build_timeline(read_trace(trace))


def _read_trace_rank(trace: str, _version: str) -> _TraceRank | None:
    """Return the rank and the world size that a trace names in its first bytes, without reading the rest."""
    with contextlib.suppress(OSError, ProfilerError):
        match = _RANK_AND_WORLD.search(first_bytes(trace))
        if match:
            return _TraceRank(int(match[1]), int(match[2]))
    return None


def _group_folders(folders: list[TraceFolder], rank_of: Callable[[str], _TraceRank | None]) -> list[FolderGroup]:
    """Put folders that each lack some ranks together, from the deepest common parent up.

    This only decides what is opened together. Analysis then tells which of the traces are one capture.
    """
    incomplete = _incomplete_folders(folders, rank_of)
    group_name_of = {folder.name: folder.name for folder in folders}
    max_depth = max((name.count("/") for name in incomplete), default=0)
    for depth in range(max_depth, -1, -1):
        neighbours = defaultdict(list)
        for name, trace_rank in incomplete.items():
            parent = tuple(name.split("/")[:depth])
            neighbours[trace_rank.world_size, parent].append(name)
        for names in neighbours.values():
            ranks = {incomplete[name].rank for name in names}
            if len(ranks) > 1:
                for name in names:
                    group_name_of[name] = names[0]
                    del incomplete[name]

    folders_of_group = defaultdict(list)
    for folder in folders:
        folders_of_group[group_name_of[folder.name]].append(folder)
    return [FolderGroup(members) for members in folders_of_group.values()]


def _incomplete_folders(
    folders: list[TraceFolder], rank_of: Callable[[str], _TraceRank | None]
) -> dict[str, _TraceRank]:
    """Return the rank of the first trace in each folder that has no manifest, and fewer writers than its job has."""
    incomplete = {}
    for folder in folders:
        if folder.manifests or not folder.traces:
            continue
        trace_rank = rank_of(folder.traces[0])
        if trace_rank is None:
            continue
        writers = {worker_in_name(trace) or trace for trace in folder.traces}
        if len(writers) < trace_rank.world_size:
            incomplete[folder.name] = trace_rank
    return incomplete
