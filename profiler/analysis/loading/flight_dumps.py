"""The verdict on a hang from torch's flight recorder dumps."""

import contextlib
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
from profiler.common.stacks import innermost_user_frame, name_line, python_frames_in
from profiler.common.units import printable, ranks_label
from profiler.records.collective_calls import calls_of, standing
from profiler.storage.file_kinds import read_plain_data
from profiler.storage.layout import rank_in_name

MAX_ENTRIES = 1_000_000
_DEFAULT_GROUP = "0"


class _Entry(msgspec.Struct, gc=False):
    profiling_name: str
    process_group: tuple[str, str]
    time_created_ns: int = 0
    collective_seq_id: int | None = None
    seq_id: int = 0
    pg_id: int = -1
    is_p2p: bool = False
    retired: bool = False
    state: str = ""
    input_sizes: Any = None
    input_dtypes: Any = None
    frames: Any = None


class _Group(msgspec.Struct):
    ranks: str = "[]"


class _Counts(msgspec.Struct):
    last_enqueued_collective: int = 0
    last_completed_collective: int = -1


class _Dump(msgspec.Struct):
    version: str
    entries: list[_Entry] = []
    pg_config: dict[str, _Group] = {}
    pg_status: dict[str, _Counts] = {}


def runs_of_dumps(paths: list[str], root: str, warnings: list[str]) -> list[MonitoredRun]:
    """Hosts often have a folder each, so folders side by side are one run unless they share a rank."""
    by_folder: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for path in paths:
        folder, file = os.path.split(path)
        numbers = re.findall(r"\d{1,7}", re.sub(r" \(\d+\)", "", file.partition(".")[0]))
        rank = int(numbers[-1]) if numbers else rank_in_name(folder)
        if rank is None or rank in by_folder[folder]:
            cause = "Its name has no rank" if rank is None else f"Another dump there is rank {rank}'s too"
            warnings.append(printable(f"{path} is left out. {cause}. Name each run's dumps like trace_0, trace_1."))
        else:
            by_folder[folder][rank] = path
    runs: list[dict[int, str]] = []
    open_runs: dict[str, dict[int, str]] = {}
    for folder, files in by_folder.items():
        run = open_runs.get(os.path.dirname(folder))
        if run is None or not run.keys().isdisjoint(files):
            runs.append(run := {})
            open_runs[os.path.dirname(folder)] = run
        run |= files
    return [judged for run in runs if run and (judged := _read_run(run, root, warnings))]


def _read_run(files: dict[int, str], root: str, warnings: list[str]) -> MonitoredRun | None:
    dumps = {}
    for rank, path in files.items():
        try:
            dumps[rank] = _read(path)
        except (ProfilerError, OSError) as error:
            warnings.append(printable(f"{path}: {describe(error)}"))
    folder, *others = set(map(os.path.dirname, files.values()))
    folder = os.path.dirname(folder) if others else folder
    name = folder[len(root) :].strip("!/") or os.path.basename(folder).removesuffix("!")
    return _judge(printable(name), dumps, set(files) - set(dumps)) if dumps else None


def _read(path: str) -> _Dump:
    data = read_plain_data(path)
    if isinstance(data, dict) and isinstance(data.get("entries"), list) and len(data["entries"]) > MAX_ENTRIES:
        raise ProfilerError(f"It has more than the limit of {MAX_ENTRIES:,} entries. Lower TORCH_FR_BUFFER_SIZE.")
    try:
        return msgspec.convert(data, _Dump, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ProfilerError(f"It is no flight recorder dump of torch 2.3 or later ({error}).") from None


def _members(dumps: dict[int, _Dump]) -> dict[str, list[int]]:
    """Gloo's dumps list no members. A group then has the ranks that were seen to use it, and the default group all."""
    seen, listed = defaultdict(set, {_DEFAULT_GROUP: set(dumps)}), dict[str, list[int]]()
    for rank, dump in dumps.items():
        for entry in dump.entries:
            seen[entry.process_group[0]].add(rank)
        for name, group in dump.pg_config.items():
            if name not in listed:
                with contextlib.suppress(msgspec.DecodeError, UnicodeError):
                    ranks = msgspec.json.decode(group.ranks, type=list[int])
                    listed |= {name: ranks} if ranks and 0 <= min(ranks) <= max(ranks) <= MAX_RANK else {}
    return {name: sorted(ranks) for name, ranks in seen.items()} | listed


def _judge(name: str, dumps: dict[int, _Dump], unreadable: set[int]) -> MonitoredRun:
    members = _members(dumps)
    texts = {group: format_ranks(ranks) for group, ranks in members.items()}
    standings = [_standing(rank, dump, members, texts) for rank, dump in sorted(dumps.items())]
    absent = sorted({rank for ranks in members.values() for rank in ranks} - set(dumps))
    run = MonitoredRun(name=name)
    if absent:
        run.warnings.append(f"{ranks_label(absent)}: no readable dump. A rank that has died leaves none.")
    is_pending = any(standing.waits for standing in standings)
    if not is_pending and not has_waiting_ranks(standings):
        run.verdict = _nobody_waits(absent, dumps)
        return run
    if not is_pending:
        run.warnings.append(
            "No call is pending, and only the ranks' counts differ. If the job was running, it is no hang."
        )

    # A rank whose dump was not given is only blamed if none that is there can be.
    hung = Hung.of(find_deadlock(standings, [*absent, *unreadable]))
    if hung.ranks:
        hung.without_dump = absent
    else:
        hung = Hung.of(find_deadlock(standings, unreadable))
    if is_pending and not hung.ranks:
        run.warnings.append("Dumps of a job that is running can look the same. If it was running, it is no hang.")
    run.state = "hung"
    run.findings = [hung.to_finding(Wording(has_ranks=True))]
    run.verdict = run.findings[0].message
    return run


def _nobody_waits(absent: list[int], dumps: dict[int, _Dump]) -> str:
    unseen = sorted({*absent, *(rank for rank, dump in dumps.items() if not dump.entries)})
    if unseen:
        return f"Whether the job hung cannot be told, since no call of {ranks_label(unseen).lower()} can be read."
    return "No rank was waiting in a collective when these dumps were taken."


def _standing(rank: int, dump: _Dump, members: dict[str, list[int]], texts: dict[str, str]) -> Standing:
    # A dump of the active entries alone has the calls inside finished batches, and not the batches.
    idle = {key for key, one in dump.pg_status.items() if one.last_enqueued_collective == one.last_completed_collective}
    entries = [
        msgspec.structs.asdict(entry)
        | {
            "collective_seq_id": entry.seq_id if entry.collective_seq_id is None else entry.collective_seq_id,
            "input_sizes": " of ".join(map(reprlib.repr, filter(None, (entry.input_sizes, entry.input_dtypes)))),
            "retired": entry.retired or (entry.is_p2p and str(entry.pg_id) in idle),
        }
        for entry in dump.entries
    ]
    calls = calls_of(entries, members, texts)
    own = standing([call for call in calls if call])
    waits = any(call.is_pending for call in own)
    latest = next((entry for entry, call in zip(dump.entries, calls, strict=True) if call and call.is_pending), None)
    lines = python_frames_in((latest or dump.entries[-1]).frames) if dump.entries else []
    location = innermost_user_frame(lines) if lines else None
    where = name_line(location) if location else None
    stack = [name_line(line) for line in lines]
    return Standing(
        rank=rank,
        calls=own,
        where=where,
        location=location,
        stack=stack,
        waits=waits,
        condition=None if waits or not where else "last_call",
    )
