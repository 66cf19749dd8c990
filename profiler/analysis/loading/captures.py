"""Group traces into captures by what they say: their run, rank, steps and time."""

import datetime
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from profiler.analysis.combine import combine_ranks
from profiler.analysis.loading.snapshot import summarise_snapshot
from profiler.analysis.loading.stored import Result
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import CaptureSummary, Unreadable
from profiler.ranks import format_ranks
from profiler.store.discovery import TraceFolder, orphaned_summaries
from profiler.store.layout import CAPTURE_NAME, rank_in_name
from profiler.store.nsight_export import split_part
from profiler.store.places import printable

_GROUPS_TRIED = 64
_SUFFIXES = re.compile(r"(\.pt\.trace)?\.(json|sqlite3?)(\.\w+)?$")


@dataclass
class _Group:
    folders: list[TraceFolder]
    ranks: dict[int, RankSummary]
    first: RankSummary
    steps: set[int]

    @property
    def run(self) -> str | None:
        """Ranks that call record() do not agree on a name, so their traces are joined like other tools'."""
        return None if self.first.source == "record" else self.first.run

    @property
    def is_partial(self) -> bool:
        return self.first.rank is not None and (self.first.world_size or 0) > len(self.ranks)

    def may_join(self, other: "_Group") -> bool:
        one, another = self.first, other.first
        if one.rank is None or another.rank is None or not other.ranks.keys().isdisjoint(self.ranks):
            return False
        if (self.run, one.world_size) != (other.run, another.world_size):
            return False
        if self.run:
            return one.options.get("start_step") == another.options.get("start_step")
        return not (self.steps and other.steps) or not self.steps.isdisjoint(other.steps)

    def is_at_once_with(self, other: "_Group") -> bool:
        one, another = self.first, other.first
        apart = (another.origin_ns - one.origin_ns) / 1e3
        return bool(self.run) or -another.length_us <= apart <= one.length_us

    def take(self, other: "_Group") -> None:
        self.ranks |= other.ranks
        self.folders += [folder for folder in other.folders if all(folder is not own for own in self.folders)]


def captures_in(folders: list[TraceFolder], results: dict[str, Result]) -> Iterator[CaptureSummary]:
    by_folder = [_groups_of(folder, results) for folder in folders]
    # Ranks of one job may have written to different folders.
    partial = [group for groups in by_folder for group in groups if group.is_partial]
    taken = {id(group) for group in partial} - {id(group) for group in _joined_in_time(partial)}
    for folder, groups in zip(folders, by_folder, strict=True):
        unreadable = _unreadable(folder, results)
        for group in groups:
            if id(group) not in taken:
                yield combine_ranks(printable(_name(group, len(groups))), list(group.ranks.values()), unreadable)
                unreadable = []
        if unreadable:
            yield combine_ranks(printable(folder.name), [], unreadable)
        yield from (summarise_snapshot(path, folder.name) for path in folder.snapshots)


def _groups_of(folder: TraceFolder, results: dict[str, Result]) -> list[_Group]:
    own = [results[path] for path in (*folder.traces, *orphaned_summaries(folder)) if path in results]
    singles = []
    for rank in (result for result in own if isinstance(result, RankSummary)):
        if rank.rank is None and len(own) > 1:
            rank = replace(rank, rank=rank_in_name(rank.trace))
        singles.append(_Group([folder], {rank.number: rank}, rank, {step.step for step in rank.steps if step.complete}))
    groups, kept = _joined_in_time(singles), []
    # Hosts' clocks may disagree. Traces that nothing else claims belong together, unless one clock shows otherwise.
    alike = defaultdict(list)
    for group in groups:
        alike[group.run, group.first.world_size, min(group.steps, default=None)].append(group)
    for candidates in alike.values():
        numbers = [number for group in candidates for number in group.ranks]
        hosts = [host for group in candidates for host in {rank.host for rank in group.ranks.values()} if host]
        is_unique = len(set(numbers)) == len(numbers) and len(set(hosts)) == len(hosts)
        kept.append(candidates[0])
        for group in candidates[1:]:
            if is_unique and candidates[0].may_join(group):
                candidates[0].take(group)
            else:
                kept.append(group)
    return sorted(kept, key=lambda group: group.first.origin_ns)


def _joined_in_time(groups: list[_Group]) -> list[_Group]:
    joined: list[_Group] = []
    for group in sorted(groups, key=lambda group: group.first.origin_ns):
        fitting = [one for one in joined[-_GROUPS_TRIED:] if one.may_join(group) and one.is_at_once_with(group)]
        if fitting:
            fitting[-1].take(group)
        else:
            joined.append(group)
    return joined


def _name(group: _Group, count: int) -> str:
    """It holds nothing that depends on the other captures, where a tool puts several in one folder."""
    first, folder = group.first, group.folders[0].name
    file = split_part(first.trace)[0]
    if len(group.folders) > 1:
        folder = os.path.commonpath([one.name for one in group.folders]) or f"{folder} and others"
    if first.run and type(step := first.options.get("start_step")) is int:
        own = CAPTURE_NAME.format(run=first.run, step=step)
        return folder if os.path.basename(folder) in (own, os.path.basename(file)) else f"{folder}/{own}"
    if os.path.basename(file) == folder:
        return folder
    steps = f", step{'s' * (len(group.steps) > 1)} {format_ranks(group.steps)}" * bool(group.steps)
    if (first.rank is None and not first.run) or file != first.trace:
        return f"{folder}/{_SUFFIXES.sub('', os.path.basename(file))}{steps * bool(first.worker)}"
    if first.worker or count > 1:
        began = datetime.datetime.fromtimestamp(min(max(first.origin_ns / 1e9, 0), 1e10), datetime.timezone.utc)
        return f"{folder}{steps}, at {began:%Y-%m-%d %H:%M:%S}.{began.microsecond // 1000:03d} UTC"
    return folder


def _unreadable(folder: TraceFolder, results: dict[str, Result]) -> list[Unreadable]:
    read = [path for path in (*folder.traces, *orphaned_summaries(folder)) if path in results]
    published = {rank_in_name(trace) for trace in read}
    advice = (
        f"Its trace is not published. If the job has ended, run: profiler recover {shlex.quote(printable(folder.path))}"
    )
    return [result for path in read if isinstance(result := results[path], Unreadable)] + [
        Unreadable(rank_in_name(manifest), printable(manifest), advice)
        for manifest in folder.manifests
        if rank_in_name(manifest) not in published
    ]
