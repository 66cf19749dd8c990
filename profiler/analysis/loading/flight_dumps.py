"""Give the verdict on a hang from the dumps of torch's flight recorder.

Each rank leaves one dump, which lists its latest collectives. The dumps of one job become a `MonitoredRun`, and are
judged by the same search for a deadlock as the monitor's records.
"""

import os
import re
import reprlib
from collections import defaultdict
from typing import Any

import msgspec

from profiler.analysis.findings.hangs import Hung
from profiler.analysis.findings.wording import Wording
from profiler.analysis.model.deadlock import Standing, find_deadlock, has_waiting_ranks
from profiler.analysis.summary import MonitoredRun
from profiler.common.errors import ProfilerError, describe
from profiler.common.ranks import MAX_RANK, format_ranks
from profiler.common.stacks import Stack, innermost_user_frame, name_line, python_frames_in
from profiler.common.units import printable, ranks_label
from profiler.records.collective_calls import Entry, calls_of, standing
from profiler.records.monitor_record import Call
from profiler.storage.file_kinds import read_plain_data
from profiler.storage.layout import rank_in_name

MAX_ENTRIES = 1_000_000
"""A dump with more entries is refused."""
_DEFAULT_GROUP = "0"
"""Torch's name for the process group of all ranks."""
_RANK_NUMBER = re.compile(r"\d{1,7}")
_COPY_NUMBER = re.compile(r" \(\d+\)")
"""What a browser or a file manager adds to the name of a second copy, as in `trace_0 (1)`."""

_PathsByRank = dict[int, str]


# These structs declare what we read of a dump, under torch's names.
class _Entry(msgspec.Struct, gc=False):
    profiling_name: str
    process_group: tuple[str, str]
    """The group's name and its description."""
    time_created_ns: int = 0
    collective_seq_id: int | None = None
    seq_id: int = 0
    """It stands in for `collective_seq_id` in a dump that lacks that."""
    pg_id: int = -1
    is_p2p: bool = False
    retired: bool = False
    state: str = ""
    # These are left unchecked, so that an odd value does not make the whole dump unreadable.
    input_sizes: Any = None
    input_dtypes: Any = None
    frames: Any = None


class _GroupConfig(msgspec.Struct):
    ranks: str = "[]"
    """The members' global ranks, as JSON."""


class _GroupStatus(msgspec.Struct):
    last_enqueued_collective: int = 0
    last_completed_collective: int = -1


class _Dump(msgspec.Struct):
    version: str
    entries: list[_Entry] = []
    pg_config: dict[str, _GroupConfig] = {}
    """By the group's name."""
    pg_status: dict[str, _GroupStatus] = {}
    """By the group's `pg_id`."""


def runs_of_dumps(paths: list[str], root: str, warnings: list[str]) -> list[MonitoredRun]:
    """Return a run, with its verdict, for each job that has dumps among `paths`.

    A run is named after its folder below `root`. For each file that is left out, a sentence is added to `warnings`.
    """
    runs = []
    for paths_by_rank in _group_into_jobs(_by_folder(paths, warnings)):
        dumps = _read_dumps(paths_by_rank, warnings)
        if dumps:
            unreadable_ranks = set(paths_by_rank) - set(dumps)
            runs.append(_judge(_run_name(paths_by_rank, root), dumps, unreadable_ranks))
    return runs


def _by_folder(paths: list[str], warnings: list[str]) -> dict[str, _PathsByRank]:
    by_folder: defaultdict[str, _PathsByRank] = defaultdict(dict)
    for path in paths:
        folder, file_name = os.path.split(path)
        rank = _rank_of_dump(folder, file_name)
        if rank is None:
            reason = "Its name has no rank"
        elif rank in by_folder[folder]:
            reason = f"Another dump there is rank {rank}'s too"
        else:
            by_folder[folder][rank] = path
            continue
        warnings.append(printable(f"{path} is left out. {reason}. Name each run's dumps like trace_0, trace_1."))
    return by_folder


def _rank_of_dump(folder: str, file_name: str) -> int | None:
    """Return the last number in the file's name, or else the rank that its folder names."""
    stem = _COPY_NUMBER.sub("", file_name.partition(".")[0])
    numbers = _RANK_NUMBER.findall(stem)
    return int(numbers[-1]) if numbers else rank_in_name(folder)


def _group_into_jobs(by_folder: dict[str, _PathsByRank]) -> list[_PathsByRank]:
    """Join folders that lie side by side, unless they share a rank. Hosts often have a folder each."""
    jobs: list[_PathsByRank] = []
    latest_job_in: dict[str, _PathsByRank] = {}
    for folder, paths_by_rank in by_folder.items():
        parent = os.path.dirname(folder)
        job = latest_job_in.get(parent)
        if job is None or not job.keys().isdisjoint(paths_by_rank):
            job = {}
            jobs.append(job)
            latest_job_in[parent] = job
        job.update(paths_by_rank)
    return jobs


def _run_name(paths_by_rank: _PathsByRank, root: str) -> str:
    folder, *other_folders = {os.path.dirname(path) for path in paths_by_rank.values()}
    if other_folders:
        folder = os.path.dirname(folder)
    # In a path that leads into an archive, "!" follows the archive's name.
    below_root = folder[len(root) :].strip("!/")
    return printable(below_root or os.path.basename(folder).removesuffix("!"))


def _read_dumps(paths_by_rank: _PathsByRank, warnings: list[str]) -> dict[int, _Dump]:
    dumps = {}
    for rank, path in paths_by_rank.items():
        try:
            dumps[rank] = _read_dump(path)
        except (ProfilerError, OSError) as error:
            warnings.append(printable(f"{path}: {describe(error)}"))
    return dumps


def _read_dump(path: str) -> _Dump:
    data = read_plain_data(path)
    entries = data.get("entries") if isinstance(data, dict) else None
    if isinstance(entries, list) and len(entries) > MAX_ENTRIES:
        raise ProfilerError(f"It has more than the limit of {MAX_ENTRIES:,} entries. Lower TORCH_FR_BUFFER_SIZE.")
    try:
        return msgspec.convert(data, _Dump, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ProfilerError(f"It is no flight recorder dump of torch 2.3 or later ({error}).") from None


def _judge(name: str, dumps: dict[int, _Dump], unreadable_ranks: set[int]) -> MonitoredRun:
    members = _members_by_group(dumps)
    members_texts = {group: format_ranks(ranks) for group, ranks in members.items()}
    standings = [_standing_of(rank, dump, members, members_texts) for rank, dump in sorted(dumps.items())]
    all_ranks = {rank for ranks in members.values() for rank in ranks}
    absent_ranks = sorted(all_ranks - set(dumps))

    run = MonitoredRun(name=name)
    if absent_ranks:
        run.warnings.append(f"{ranks_label(absent_ranks)}: no readable dump. A rank that has died leaves none.")
    has_pending_call = any(rank.waits for rank in standings)
    if not has_pending_call:
        if not has_waiting_ranks(standings):
            run.verdict = _verdict_without_waits(absent_ranks, dumps)
            return run
        run.warnings.append(
            "No call is pending, and only the ranks' counts differ. If the job was running, it is no hang."
        )

    # A rank whose dump was not given is only blamed if no rank that has one can be.
    hung = Hung.of(find_deadlock(standings, [*absent_ranks, *unreadable_ranks]))
    if hung.ranks:
        hung.without_dump = absent_ranks
    else:
        hung = Hung.of(find_deadlock(standings, unreadable_ranks))
    if has_pending_call and not hung.ranks:
        run.warnings.append("Dumps of a job that is running can look the same. If it was running, it is no hang.")
    finding = hung.to_finding(Wording(has_ranks=True))
    run.state = "hung"
    run.findings = [finding]
    run.verdict = finding.message
    return run


def _verdict_without_waits(absent_ranks: list[int], dumps: dict[int, _Dump]) -> str:
    ranks_without_entries = [rank for rank, dump in dumps.items() if not dump.entries]
    unseen = sorted({*absent_ranks, *ranks_without_entries})
    if unseen:
        return f"Whether the job hung cannot be told, since no call of {ranks_label(unseen).lower()} can be read."
    return "No rank was waiting in a collective when these dumps were taken."


def _members_by_group(dumps: dict[int, _Dump]) -> dict[str, list[int]]:
    """Return the global ranks of each process group.

    Gloo's dumps list no members. A group then has the ranks that were seen to use it, and the default group has all.
    """
    users: defaultdict[str, set[int]] = defaultdict(set)
    users[_DEFAULT_GROUP] = set(dumps)
    listed: dict[str, list[int]] = {}
    for rank, dump in dumps.items():
        for entry in dump.entries:
            users[entry.process_group[0]].add(rank)
        for group, config in dump.pg_config.items():
            if group not in listed and (ranks := _listed_ranks(config)):
                listed[group] = ranks
    return {group: sorted(ranks) for group, ranks in users.items()} | listed


def _listed_ranks(config: _GroupConfig) -> list[int]:
    """Return the members that a dump lists for a group, or none if that list is damaged."""
    try:
        ranks = msgspec.json.decode(config.ranks, type=list[int])
    except (msgspec.DecodeError, UnicodeError):
        return []
    if ranks and min(ranks) >= 0 and max(ranks) <= MAX_RANK:
        return ranks
    return []


def _standing_of(rank: int, dump: _Dump, members: dict[str, list[int]], members_texts: dict[str, str]) -> Standing:
    """Return where one rank stood when its dump was taken."""
    calls = calls_of(_normalised_entries(dump), members, members_texts)
    telling_calls = standing([call for call in calls if call])
    waits = any(call.is_pending for call in telling_calls)
    stack = _stack_of_blocking_call(dump, calls)
    location = innermost_user_frame(stack) if stack else None
    where = name_line(location) if location else None
    return Standing(
        rank=rank,
        calls=telling_calls,
        where=where,
        location=location,
        stack=[name_line(frame) for frame in stack],
        waits=waits,
        condition="last_call" if where and not waits else None,
    )


def _normalised_entries(dump: _Dump) -> list[Entry]:
    """Return the entries in the form that `calls_of` takes."""
    idle_group_ids = {
        group_id
        for group_id, status in dump.pg_status.items()
        if status.last_enqueued_collective == status.last_completed_collective
    }
    entries: list[Entry] = []
    for entry in dump.entries:
        fields = msgspec.structs.asdict(entry)
        if entry.collective_seq_id is None:
            fields["collective_seq_id"] = entry.seq_id
        inputs = [reprlib.repr(part) for part in (entry.input_sizes, entry.input_dtypes) if part]
        fields["input_sizes"] = " of ".join(inputs)
        # A dump of the active entries alone has the calls inside finished batches, and not the batches.
        if entry.is_p2p and str(entry.pg_id) in idle_group_ids:
            fields["retired"] = True
        entries.append(fields)
    return entries


def _stack_of_blocking_call(dump: _Dump, calls: list[Call | None]) -> Stack:
    """Return the stack of the first pending call, or else that of the last entry. `calls` has one for each entry."""
    if not dump.entries:
        return []
    for entry, call in zip(dump.entries, calls, strict=True):
        if call and call.is_pending:
            return python_frames_in(entry.frames)
    return python_frames_in(dump.entries[-1].frames)
