"""
A capture whose files are still coming has no verdict yet: a rank that is missing would pass for slow transfer.

Choose the latest capture or monitored run at a path, by the times that they recorded.

Group traces into captures by what they say: their run, rank, steps and time.
"""

import datetime
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from profiler.analysis.combine import combine_ranks
from profiler.analysis.loading.snapshot import summarise_snapshot
from profiler.analysis.loading.stored import Result
from profiler.analysis.rank_summary import RankSummary
from profiler.analysis.summary import CaptureSummary, MonitoredRun, Summary, Unreadable
from profiler.common.ranks import format_ranks
from profiler.common.units import printable, ranks_label, utc_time
from profiler.storage import file_systems
from profiler.storage.discovery import TraceFolder, orphaned_summaries
from profiler.storage.file_kinds import split_nsight_part
from profiler.storage.layout import CAPTURE_NAME, MANIFEST_SUFFIX, noted_run, rank_in_name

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
    file = split_nsight_part(first.trace)[0]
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


@dataclass
class Latest:
    path: str
    capture: CaptureSummary | None
    run: MonitoredRun | None
    notes: dict[str, str] = field(default_factory=dict)
    """For `capture` and `run`: which one was chosen, where there are several."""
    outdated: dict[str, str] = field(default_factory=dict)
    """For `capture` and `run`: that a later run has none."""
    has_unreadable_files: bool = False


def latest_at(path: str, summary: Summary) -> Latest:
    captures = [capture for capture in summary.captures if any(rank.event_count for rank in capture.ranks)]
    runs = [run for run in summary.runs if run.ranks]
    latest = Latest(path, max(reversed(captures), key=_began_at, default=None), runs[-1] if runs else None)
    latest.has_unreadable_files = bool(summary.warnings)
    # When each run was first heard of. Without a monitor, that is its first capture.
    starts: dict[str, float] = {}
    for capture in sorted(captures, key=_began_at):
        starts.setdefault(_run_of(capture), _began_at(capture))
    starts |= {run.name: run.began_at for run in runs if run.began_at}
    if noted := noted_run(file_systems.absolute(path)):
        starts[noted.run] = noted.began_at

    def describe(kind: str, noun: str, count: int, name: str, run: str, began_at: float) -> None:
        when = f", from {utc_time(began_at)}" * bool(began_at)
        if count > 1:
            latest.notes[kind] = f"{path} holds {count} {noun}s. Using the latest, {name}{when}."
        last = max(starts, key=starts.__getitem__, default=run)
        if began_at and last != run and starts[last] > began_at:
            latest.outdated[kind] = (
                f"The latest run in {path}, {last} from {utc_time(starts[last])}, has left no {noun}. {name}{when} "
                "is an earlier run's."
            )

    if chosen := latest.capture:
        describe("capture", "capture", len(captures), chosen.name, _run_of(chosen), _began_at(chosen))
    if run := latest.run:
        describe("run", "monitored run", len(runs), run.name, run.name, run.began_at)
    return latest


def _began_at(capture: CaptureSummary) -> float:
    return capture.ranks[0].origin_ns / 1e9


def _run_of(capture: CaptureSummary) -> str:
    return capture.ranks[0].run or capture.name


# For how long after a folder's last change a file may be growing, and one of our workers may be publishing.
GROWING_SECONDS, PUBLISHING_SECONDS = 5, 300


def while_arriving(capture: CaptureSummary, quiet_seconds: float) -> CaptureSummary:
    """The capture as it is, unless it looks unfinished and its folder has changed of late."""
    coming: list[int | None] = []
    if quiet_seconds < PUBLISHING_SECONDS:
        coming += [bad.rank for bad in capture.unreadable if bad.trace.endswith(MANIFEST_SUFFIX)]
        coming += capture.missing_ranks * any(rank.run for rank in capture.ranks)
    if quiet_seconds < GROWING_SECONDS:
        coming += [bad.rank for bad in capture.unreadable] + [rank.rank for rank in capture.ranks if rank.is_cut]
    if not coming:
        return capture
    numbers = sorted({rank for rank in coming if rank is not None})
    who = f"{ranks_label(numbers)} {'is' if len(numbers) == 1 else 'are'}" if numbers else "A trace is"
    return replace(
        capture,
        verdict=f"{who} still being written. The answer follows when all traces are here.",
        warnings=[f"{who} still being written."],
        unreadable=[bad for bad in capture.unreadable if bad.rank not in coming],
        findings=[],
        critical_path=[],
        notes=[],
        not_checked=[],
        best_step_us=None,
    )
