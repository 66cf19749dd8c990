"""Which folders the TensorBoard tab opens together, told without reading their traces."""

import contextlib
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from profiler.errors import ProfilerError
from profiler.plurals import counted
from profiler.store.discovery import TraceFolder
from profiler.store.file_kinds import first_bytes
from profiler.store.layout import worker_in_name
from profiler.store.places import printable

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
