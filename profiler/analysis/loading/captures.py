"""Group traces into captures, choose the latest capture at a path, and hold back the verdict on an unfinished one.

Traces are grouped by what they say of themselves: their run, rank, steps and time. Their folders do not decide it,
since some tools put several captures in one folder, and the ranks of one job may write to different ones.
"""

import datetime
import os
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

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
from profiler.storage.layout import CAPTURE_NAME, MANIFEST_SUFFIX, TIMED_SUFFIX, noted_run, rank_in_name

GROWING_SECONDS = 5
"""For this long after a folder's last change, a file in it may still be growing."""
PUBLISHING_SECONDS = 300
"""For this long after a folder's last change, one of our workers may still be publishing to it."""

_MAX_GROUPS_TRIED = 64
"""A trace is tried against only this many of the latest groups, so that many captures take no quadratic time."""
_MAX_UNIX_SECONDS = 1e10
"""A trace's clock can say anything, so its time is cut to what `datetime` can show."""
_TRACE_SUFFIXES = re.compile(r"(\.pt\.trace)?\.(json|sqlite3?)(\.\w+)?$")

ResultKind = Literal["capture", "run"]


@dataclass
class Latest:
    """The latest capture and the latest monitored run at a path."""

    path: str
    capture: CaptureSummary | None
    run: MonitoredRun | None
    notes: dict[ResultKind, str] = field(default_factory=dict)
    """For each kind of which the path holds several, a sentence that says which one was chosen."""
    outdated: dict[ResultKind, str] = field(default_factory=dict)
    """For each kind of which a later run has left none, a sentence that says so."""
    has_unreadable_files: bool = False


def captures_in(folders: list[TraceFolder], results: dict[str, Result]) -> Iterator[CaptureSummary]:
    """Yield the captures and the allocator snapshots in the folders. `results` has each trace's summary by its path."""
    groups_by_folder = [_group_traces(folder, results) for folder in folders]
    # Ranks of one job may have written to different folders.
    partial = [group for groups in groups_by_folder for group in groups if group.is_partial]
    absorbed_ids = {id(group) for group in partial} - {id(group) for group in _join_by_time(partial)}

    for folder, groups in zip(folders, groups_by_folder, strict=True):
        # A folder's unreadable traces are reported once, with its first capture.
        unreadable = _unreadable_in(folder, results)
        for group in groups:
            if id(group) not in absorbed_ids:
                name = printable(_capture_name(group, len(groups)))
                yield combine_ranks(name, list(group.ranks.values()), unreadable)
                unreadable = []
        if unreadable:
            yield combine_ranks(printable(folder.name), [], unreadable)
        for path in folder.snapshots:
            yield summarise_snapshot(path, folder.name)


def latest_at(path: str, summary: Summary) -> Latest:
    """Choose the latest capture and monitored run in the summary of a path, by the times that they recorded."""
    captures = [capture for capture in summary.captures if any(rank.event_count for rank in capture.ranks)]
    runs = [run for run in summary.runs if run.ranks]
    latest = Latest(
        path=path,
        capture=max(reversed(captures), key=_began_at, default=None),
        run=runs[-1] if runs else None,
        has_unreadable_files=bool(summary.warnings),
    )
    run_starts = _run_starts(path, captures, runs)

    def explain_choice(kind: ResultKind, noun: str, count: int, name: str, run_name: str, began_at: float) -> None:
        chosen = f"{name}, from {utc_time(began_at)}" if began_at else name
        if count > 1:
            latest.notes[kind] = f"{path} holds {count} {noun}s. Using the latest, {chosen}."
        last_run = max(run_starts, key=run_starts.__getitem__, default=run_name)
        if began_at and last_run != run_name and run_starts[last_run] > began_at:
            latest.outdated[kind] = (
                f"The latest run in {path}, {last_run} from {utc_time(run_starts[last_run])}, has left no {noun}. "
                f"{chosen} is an earlier run's."
            )

    if capture := latest.capture:
        explain_choice("capture", "capture", len(captures), capture.name, _run_name(capture), _began_at(capture))
    if run := latest.run:
        explain_choice("run", "monitored run", len(runs), run.name, run.name, run.began_at)
    return latest


def while_arriving(capture: CaptureSummary, quiet_seconds: float) -> CaptureSummary:
    """Return the capture without its verdict if its files are still coming, and otherwise as it is.

    A rank that is missing would pass for slow transfer. `quiet_seconds` is the time since the folder last changed.
    """
    awaited = _awaited_ranks(capture, quiet_seconds)
    if not awaited:
        return capture
    numbers = sorted({rank for rank in awaited if rank is not None})
    if not numbers:
        subject = "A trace is"
    elif len(numbers) == 1:
        subject = f"{ranks_label(numbers)} is"
    else:
        subject = f"{ranks_label(numbers)} are"
    return replace(
        capture,
        verdict=f"{subject} still being written. The answer follows when all traces are here.",
        warnings=[f"{subject} still being written."],
        unreadable=[trace for trace in capture.unreadable if trace.rank not in awaited],
        findings=[],
        critical_path=[],
        notes=[],
        not_checked=[],
        best_step_us=None,
    )


@dataclass
class _Group:
    """Traces that belong to one capture."""

    folders: list[TraceFolder]
    ranks: dict[int, RankSummary]
    first: RankSummary
    """The trace with which the group began. It stands for the group in all comparisons."""
    steps: set[int]
    """The numbers of that trace's complete steps."""

    @property
    def run(self) -> str | None:
        """The run's name. Ranks that call record() do not agree on one, so their traces join like other tools'."""
        return None if self.first.source == "record" else self.first.run

    @property
    def is_partial(self) -> bool:
        """Whether the job has more ranks than the group."""
        return self.first.rank is not None and (self.first.world_size or 0) > len(self.ranks)

    def may_join(self, other: "_Group") -> bool:
        """Return whether the two can be different ranks of one capture, going by all but their times."""
        if self.first.rank is None or other.first.rank is None:
            return False
        if not other.ranks.keys().isdisjoint(self.ranks):
            return False
        if self.run != other.run or self.first.world_size != other.first.world_size:
            return False
        if self.run:
            return all(self.first.options.get(key) == other.first.options.get(key) for key in ("start_step", "number"))
        if self.steps and other.steps:
            return not self.steps.isdisjoint(other.steps)
        return True

    def overlaps_in_time(self, other: "_Group") -> bool:
        # Our own captures name their run and first step, so their clocks need not agree.
        if self.run:
            return True
        later_by_us = (other.first.origin_ns - self.first.origin_ns) / 1e3
        return -other.first.length_us <= later_by_us <= self.first.length_us

    def absorb(self, other: "_Group") -> None:
        self.ranks |= other.ranks
        known_ids = {id(folder) for folder in self.folders}
        self.folders += [folder for folder in other.folders if id(folder) not in known_ids]


def _paths_read(folder: TraceFolder, results: dict[str, Result]) -> list[str]:
    """Return the folder's traces that have a result, and likewise its stored summaries whose traces are gone."""
    return [path for path in (*folder.traces, *orphaned_summaries(folder)) if path in results]


def _group_traces(folder: TraceFolder, results: dict[str, Result]) -> list[_Group]:
    """Return a group for each capture in one folder, earliest first."""
    paths = _paths_read(folder, results)
    groups = []
    for path in paths:
        rank = results[path]
        if not isinstance(rank, RankSummary):
            continue
        if rank.rank is None and len(paths) > 1:
            rank = replace(rank, rank=rank_in_name(rank.trace))
        steps = {step.step for step in rank.steps if step.complete}
        groups.append(_Group(folders=[folder], ranks={rank.number: rank}, first=rank, steps=steps))
    groups = _join_across_clocks(_join_by_time(groups))
    return sorted(groups, key=lambda group: group.first.origin_ns)


def _join_by_time(groups: list[_Group]) -> list[_Group]:
    """Join the groups that were recorded at the same time. Returns those that no other has absorbed."""
    joined: list[_Group] = []
    for group in sorted(groups, key=lambda group: group.first.origin_ns):
        for earlier in reversed(joined[-_MAX_GROUPS_TRIED:]):
            if earlier.may_join(group) and earlier.overlaps_in_time(group):
                earlier.absorb(group)
                break
        else:
            joined.append(group)
    return joined


def _join_across_clocks(groups: list[_Group]) -> list[_Group]:
    """Join the groups that only their times keep apart, since hosts' clocks may disagree.

    That is not done where a rank occurs twice among them, or where two come from one host and so share a clock.
    """
    alike = defaultdict(list)
    for group in groups:
        alike[group.run, group.first.world_size, min(group.steps, default=None)].append(group)

    joined = []
    for candidates in alike.values():
        is_unambiguous = _share_no_rank_or_host(candidates)
        first, *others = candidates
        joined.append(first)
        for group in others:
            if is_unambiguous and first.may_join(group):
                first.absorb(group)
            else:
                joined.append(group)
    return joined


def _share_no_rank_or_host(groups: list[_Group]) -> bool:
    numbers: list[int] = []
    hosts: list[str] = []
    for group in groups:
        numbers.extend(group.ranks)
        hosts.extend({rank.host for rank in group.ranks.values() if rank.host})
    return len(set(numbers)) == len(numbers) and len(set(hosts)) == len(hosts)


def _capture_name(group: _Group, captures_in_folder: int) -> str:
    """Return a capture's name. Where a tool puts several in one folder, it holds nothing that depends on the others."""
    first = group.first
    folder = group.folders[0].name
    if len(group.folders) > 1:
        folder = os.path.commonpath([member.name for member in group.folders]) or f"{folder} and others"
    file = split_nsight_part(first.trace)[0]
    file_name = os.path.basename(file)

    start_step = first.options.get("start_step")
    if first.run and type(start_step) is int:
        usual_name = CAPTURE_NAME.format(run=first.run, step=start_step)
        if type(number := first.options.get("number")) is int:
            usual_name += TIMED_SUFFIX.format(number=number)
        if os.path.basename(folder) in (usual_name, file_name):
            return folder
        return f"{folder}/{usual_name}"
    if file_name == folder:
        return folder

    stands_alone = first.rank is None and not first.run
    is_nsight_part = file != first.trace
    if stands_alone or is_nsight_part:
        name = f"{folder}/{_TRACE_SUFFIXES.sub('', file_name)}"
        return name + _steps_suffix(group.steps) if first.worker else name
    if first.worker or captures_in_folder > 1:
        return f"{folder}{_steps_suffix(group.steps)}, at {_time_to_the_millisecond(first.origin_ns)}"
    return folder


def _steps_suffix(steps: set[int]) -> str:
    if not steps:
        return ""
    noun = "steps" if len(steps) > 1 else "step"
    return f", {noun} {format_ranks(steps)}"


def _time_to_the_millisecond(unix_ns: int) -> str:
    seconds = min(max(unix_ns / 1e9, 0), _MAX_UNIX_SECONDS)
    moment = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    return f"{moment:%Y-%m-%d %H:%M:%S}.{moment.microsecond // 1000:03d} UTC"


def _unreadable_in(folder: TraceFolder, results: dict[str, Result]) -> list[Unreadable]:
    """Return the traces that could not be read, and then the ranks that have left a manifest but no trace."""
    paths = _paths_read(folder, results)
    unreadable = []
    for path in paths:
        result = results[path]
        if isinstance(result, Unreadable):
            unreadable.append(result)

    published_ranks = {rank_in_name(path) for path in paths}
    quoted_folder = shlex.quote(printable(folder.path))
    advice = f"Its trace is not published. If the job has ended, run: profiler recover {quoted_folder}"
    for manifest in folder.manifests:
        rank = rank_in_name(manifest)
        if rank not in published_ranks:
            unreadable.append(Unreadable(rank, printable(manifest), advice))
    return unreadable


def _run_starts(path: str, captures: list[CaptureSummary], runs: list[MonitoredRun]) -> dict[str, float]:
    """Return the Unix time at which each run was first heard of. Without a monitor, that is its first capture."""
    starts: dict[str, float] = {}
    for capture in sorted(captures, key=_began_at):
        starts.setdefault(_run_name(capture), _began_at(capture))
    for run in runs:
        if run.began_at:
            starts[run.name] = run.began_at
    if noted := noted_run(file_systems.absolute(path)):
        starts[noted.run] = noted.began_at
    return starts


def _began_at(capture: CaptureSummary) -> float:
    return capture.ranks[0].origin_ns / 1e9


def _run_name(capture: CaptureSummary) -> str:
    return capture.ranks[0].run or capture.name


def _awaited_ranks(capture: CaptureSummary, quiet_seconds: float) -> list[int | None]:
    """Return the ranks whose traces may still be coming. None stands for a trace that names no rank."""
    awaited: list[int | None] = []
    if quiet_seconds < PUBLISHING_SECONDS:
        awaited += [trace.rank for trace in capture.unreadable if trace.trace.endswith(MANIFEST_SUFFIX)]
        is_our_capture = any(rank.run for rank in capture.ranks)
        if is_our_capture:
            awaited += capture.missing_ranks
    if quiet_seconds < GROWING_SECONDS:
        awaited += [trace.rank for trace in capture.unreadable]
        awaited += [rank.rank for rank in capture.ranks if rank.is_cut]
    return awaited
