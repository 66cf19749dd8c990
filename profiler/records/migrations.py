"""Upgrade what earlier releases have stored, once, where it is read. No other code looks for signs of an old release.

Version 1 was written by the releases before 0.7, which added fields as they went. So a file of version 1 is upgraded by
what it lacks. Rank summaries belong to analysis, and are upgraded in analysis/loading/migrations.py.
"""

import contextlib
import re
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from profiler.common.stacks import Location, innermost_user_frame, name_line
from profiler.common.units import printable
from profiler.records.attempt import Ending, Launch, Spent, TimeSpent
from profiler.records.memory import Level, MemoryHistory, steady_growth
from profiler.records.monitor_record import COMPILE_STALL, GC_STALL, Hang, MonitorRecord
from profiler.storage.file_systems import read_bytes
from profiler.storage.layout import MONITOR_FOLDER, MONITOR_SUFFIX, RANK_NAME

if TYPE_CHECKING:
    from profiler.records.control import Status

_STUCK_SUFFIX = ".stuck.txt"
_MAX_DUMP_BYTES = 32 << 20
_MIN_GROWTH_BYTES = 100e6
"""Less growth over a whole run is no leak."""
_FRAME_IN_DUMP = re.compile(rb'File "(.*)", line (\d+) in (.*)')
_ESCAPE_IN_DUMP = re.compile(r"\\(x[\da-f]{2}|u[\da-f]{4}|U[\da-f]{8})")
_MAX_CODE_POINT = 0x10FFFF


class _RetiredFields(msgspec.Struct):
    """The fields of a monitor record of version 1 that version 2 lacks."""

    thread: int = 0
    """The one that steps."""
    spare_host_bytes: int | None = None
    spare_device_bytes: int | None = None


def upgrade_status(status: "Status") -> None:
    """Upgrade a rank's status from version 1. Before 0.5, it did not say how a rank had stopped."""
    if status.state == "stopped" and status.ending is None:
        status.ending = "finished"


def unnoted_destinations(staging_roots: list[Path], save_path: str) -> dict[Path, str]:
    """Return the staged monitor folders as bound for `save_path`, since the first release noted no destinations."""
    destinations = {}
    for root in staging_roots:
        if str(root) != save_path:
            for folder in root.glob(f"{MONITOR_FOLDER}/*/rank*"):
                destinations[folder] = f"{save_path}/{folder.relative_to(root)}"
    return destinations


def upgrade_monitor_record(record: MonitorRecord, stored: bytes, path: str) -> None:
    """Upgrade a record from version 1. `stored` is its file's content. Raises msgspec.DecodeError for damage."""
    retired = msgspec.json.decode(stored, type=_RetiredFields)
    _read_facts_out_of_sentences(record)
    if record.spent is None and record.began_at:
        record.spent = _time_spent_from_chart(record)
    if record.memory is None:
        record.memory = _memory_growth_from_chart(record, retired)
    if record.written_at and record.ended is None:
        with contextlib.suppress(OSError, ValueError):
            record.hangs += _hangs_in_dump(record, retired.thread, path)


def _read_facts_out_of_sentences(record: MonitorRecord) -> None:
    """Fill the fields for what version 1 said only in words."""
    record.got_sigterm = record.ended == "the job got SIGTERM"
    if record.ended and record.ending is None:
        record.ending = _ending_in(record.ended, record.was_killed)
    for key in (GC_STALL, COMPILE_STALL):
        stall = record.stalls.get(key)
        if stall and stall.where:
            stall.where = stall.where.removeprefix(key).removeprefix(", at ") or None
    if record.spent:
        for part in record.spent.parts:
            part.is_before_line = (part.where or "").startswith("before ")


def _ending_in(ended: str, was_killed: bool) -> Ending:
    if was_killed or "SIGTERM" in ended:
        return "killed"
    return "failed" if ended.startswith("the job ended with") else "finished"


def _time_spent_from_chart(record: MonitorRecord) -> TimeSpent:
    """Before 0.5, a record had only the times of its steps, from start() on."""
    whole_seconds = max(record.written_at - record.began_at, 0)
    step_seconds = sum(stretch.total_us for stretch in record.stretches) / 1e6
    step_seconds = min(max(step_seconds, 0), whole_seconds)
    return TimeSpent(
        began_at=record.began_at,
        launch=Launch(),
        first_step=record.stretches[0].first_step if record.stretches else 0,
        parts=[Spent("training", step_seconds), Spent("other", whole_seconds - step_seconds)],
    )


def _memory_growth_from_chart(record: MonitorRecord, retired: _RetiredFields) -> MemoryHistory | None:
    """Before 0.5, the watcher did not judge growth, and a record had only the memory of its own process."""
    seconds = accumulate(stretch.total_us / 1e6 for stretch in record.stretches)
    levels = [
        Level(second, stretch.first_step, process=stretch.host_bytes, device=stretch.device_bytes or 0)
        for second, stretch in zip(seconds, record.stretches, strict=True)
    ]
    memory = MemoryHistory()
    for growth in (steady_growth(levels, "process"), steady_growth(levels, "device")):
        if growth and growth.levels[-1] - growth.levels[0] >= _MIN_GROWTH_BYTES:
            growth.spare_bytes = retired.spare_device_bytes if growth.holder == "device" else retired.spare_host_bytes
            memory.growth.append(growth)
    return memory if memory.growth else None


def _hangs_in_dump(record: MonitorRecord, thread: int, record_path: str) -> list[Hang]:
    """Before 0.5, a rank whose GIL was held for too long left faulthandler's dump beside its record."""
    dump = read_bytes(record_path.removesuffix(MONITOR_SUFFIX) + _STUCK_SUFFIX, _MAX_DUMP_BYTES)
    _, _, from_thread = dump.partition(b"%016x (most recent call first):\n" % thread)
    of_thread, _, _ = from_thread.partition(b"\n\n")
    stack = [
        Location(_unescape(file), int(line), _unescape(function))
        for file, line, function in reversed(_FRAME_IN_DUMP.findall(of_thread))
    ]
    if not stack:
        return []
    hang = Hang(
        step=record.step,
        where=name_line(innermost_user_frame(stack)),
        file=RANK_NAME.format(rank=record.rank) + _STUCK_SUFFIX,
        began_at=record.written_at,
        noticed_at=record.written_at,
        stack=[name_line(frame) for frame in stack],
        state="native",
        location=innermost_user_frame(stack),
    )
    return [hang]


def _unescape(text: bytes) -> str:
    """Undo faulthandler's escapes of the characters outside ASCII."""

    def character(escape: re.Match[str]) -> str:
        return chr(min(int(escape[1][1:], 16), _MAX_CODE_POINT))

    return printable(_ESCAPE_IN_DUMP.sub(character, text.decode("ascii", "replace")))
