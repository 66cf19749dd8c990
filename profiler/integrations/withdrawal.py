"""Take back what `profiler run` has written of a process whose steps were not the job's steps after all.

The next start of the profiler takes over the time and the lines, so that only the wrong count is lost.
"""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from profiler.capture.ledger import Capture, Ledger
from profiler.capture.output import PROBE_SECONDS, Output
from profiler.capture.private.threads import call_with_timeout
from profiler.capture.startup import take_over_time
from profiler.capture.window import RUN_SOURCE
from profiler.common.errors import ProfilerError
from profiler.common.logs import log
from profiler.common.urls import is_url
from profiler.integrations.model_steps import WARM_UP_CALLS
from profiler.records.attempt import Spent
from profiler.records.control import JobChannel
from profiler.records.monitor_record import MonitorRecord, read_monitor_record
from profiler.records.stack_times import StackTimes
from profiler.storage import file_systems
from profiler.storage.layout import MONITOR_SUFFIX, monitor_folder, rank_in_name

# The sources of the captures that nobody has asked for.
_OWN_SOURCES = ("monitor", RUN_SOURCE)
# What these were depended on which calls were the steps.
_ACTIVITIES_OF_STEPS = ("training", "stall", "evaluation")
# A call with a timeout raises RuntimeError while Python is exiting, since it needs a thread.
_STORAGE_ERRORS = (OSError, ProfilerError, RuntimeError)


class KeptRun(NamedTuple):
    """What the next start goes on with."""

    name: str | None
    stack_times: StackTimes | None


@contextlib.contextmanager
def silenced_log() -> Iterator[None]:
    """Drop our log lines in the block, since they would speak of captures that are about to be deleted."""

    def reject(_: logging.LogRecord) -> bool:
        return False

    log.addFilter(reject)
    try:
        yield
    finally:
        log.removeFilter(reject)


def take_back(
    output: Output, ledger: Ledger, control_folder: Path, keeps_run: bool, has_default_window: bool
) -> KeptRun:
    """Delete this rank's record, its status and the captures that nobody has asked for. Its session has stopped."""
    channel = JobChannel(control_folder, output.run)
    record = None
    with contextlib.suppress(*_STORAGE_ERRORS):
        record = call_with_timeout(PROBE_SECONDS, lambda: _read_record(output))
    with contextlib.suppress(*_STORAGE_ERRORS):
        call_with_timeout(
            PROBE_SECONDS, lambda: _delete(output, _own_captures(ledger, channel, has_default_window), channel)
        )

    stack_times = None
    if record and record.spent:
        has_stepped = record.step > WARM_UP_CALLS
        take_over_time([_without_steps(part, has_stepped) for part in record.spent.parts])
        if has_stepped:
            stack_times = record.stack_times
    return KeptRun(output.run if keeps_run else None, stack_times)


def _without_steps(part: Spent, has_stepped: bool) -> Spent:
    """Return a part of the wall clock as it stands now that no step has begun or ended it."""
    is_unexplained_startup = part.activity == "startup" and part.detail is None and not has_stepped
    if part.activity in _ACTIVITIES_OF_STEPS or is_unexplained_startup:
        return Spent("other", part.seconds, part.where, None, part.location)
    return part


def _read_record(output: Output) -> MonitorRecord:
    folder = monitor_folder(output.root, output.run, output.position.rank)
    return read_monitor_record(str(folder / (folder.name + MONITOR_SUFFIX)))


def _delete(output: Output, captures: list[Capture], channel: JobChannel) -> None:
    rank = output.position.rank
    is_alone = output.position.world_size == 1
    for capture_folder in {os.path.dirname(path) for capture in captures for path in capture.paths}:
        # A vendor's tool may have written elsewhere, beside files that are not ours.
        if os.path.basename(capture_folder).startswith(output.run):
            _delete_files_of_rank(capture_folder, rank)

    folder = monitor_folder(output.root, output.run, rank)
    if destination := output.destination(folder):
        _delete_files_of_rank(destination, rank)
    shutil.rmtree(folder.parent if is_alone else folder, ignore_errors=True)
    # Other ranks go on reading the plans, and this rank's next status replaces its last.
    if is_alone:
        shutil.rmtree(channel.inbox.parent, ignore_errors=True)


def _own_captures(ledger: Ledger, channel: JobChannel, has_default_window: bool) -> list[Capture]:
    """Return the captures that were neither triggered, nor made at steps that the user has chosen."""
    own_captures = []
    for number, capture in ledger.captures_by_plan.items():
        plan = channel.read_plan(number)
        if plan and plan.request.source in _OWN_SOURCES:
            own_captures.append(capture)
    if has_default_window:
        planned_ids = set(map(id, ledger.captures_by_plan.values()))
        own_captures += [capture for capture in ledger.session_captures if id(capture) not in planned_ids]
    return own_captures


def _delete_files_of_rank(folder: str, rank: int) -> None:
    """Delete all files in a folder but those of other ranks, and the folder itself if that leaves it empty."""
    for path in file_systems.list_files(folder):
        if rank_in_name(path) in (None, rank):
            file_systems.remove(path)
    if not is_url(folder):
        for subfolder, _, _ in os.walk(folder, topdown=False):
            with contextlib.suppress(OSError):
                os.rmdir(subfolder)
