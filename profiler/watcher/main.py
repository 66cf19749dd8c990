"""The watcher's entry point and its loop.

The watcher's standard input is a socket to the job. Each time round, it hands what is new in the journal to the monitor
and to the listener of the control folder.
"""

import contextlib
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from profiler.common.errors import ProfilerError, describe
from profiler.common.logs import log
from profiler.records.journal import MAX_ENTRIES, STEP, STEP_BEGAN, WATCHER_IS_UP, Journal, JournalReader
from profiler.records.journal_notes import Ended, Message
from profiler.records.script import inherited_script
from profiler.watcher.control import Health, Listener
from profiler.watcher.job_process import GoneProcess, JobProcess, Process
from profiler.watcher.monitor import Monitor
from profiler.watcher.progress import Suspensions
from profiler.watcher.record_files import RecordFiles, monitor_fault
from profiler.watcher.script import Dismissal

# These are the times between two looks at the journal. A look costs the same however little is new, so a calm job gets
# few. The job wakes the watcher for what should not wait.
LOOK_SECONDS = 0.25
_CALM_LOOK_SECONDS = 1.0
_HURRIED_LOOK_SECONDS = 0.03
# A job is not calm in its first seconds.
_FIRST_SECONDS_NS = 5_000_000_000
# Even a calm job gets this many looks within hang_seconds.
_LOOKS_PER_HANG = 8
# The watcher hurries if the job writes more entries than this in a second, lest the ring overwrite them.
_HURRIED_ENTRIES_PER_SECOND = MAX_ENTRIES / 8
# With storage that does not answer, the watcher gives up this long after the job. `profiler recover` does the rest.
_ORPHAN_SECONDS = 45.0
_STANDARD_INPUT = 0


class Watcher:
    """Watches one rank. It has no clock of its own, so tests and benchmarks can run it on theirs."""

    def __init__(
        self, journal: Journal, process: Process, send: Callable[[Message], bool], in_background: bool = False
    ) -> None:
        """With `in_background`, files are left to other threads, so storage that stalls holds up only those."""
        self.ended: Ended | None = None
        self._journal = journal
        self._reader = JournalReader(journal)
        self._process = process
        self._send = send
        job = journal.description()
        self._dismissal = Dismissal(job, process, inherited_script())
        self._has_died = False
        """Whether the job has gone without running its exit handlers, which leaves the last upload to us."""
        self._suspensions = Suspensions()
        self._calm_from_ns = job.began_ns + _FIRST_SECONDS_NS
        self._calm_seconds = min(_CALM_LOOK_SECONDS, max(job.monitor.hang_seconds / _LOOKS_PER_HANG, LOOK_SECONDS))
        self._planned_seconds = LOOK_SECONDS
        self._listener = Listener(job, lambda: journal.slots[STEP], send)
        self._files: RecordFiles | None = None
        self._monitor: Monitor | None = None
        if job.monitor.enable:
            self._files = RecordFiles(job, journal.slots, send, in_background)
            self._monitor = Monitor(job, self._reader, process, self._suspensions, self._files, send)
        if in_background:
            self._listener.start()

    def look(self, now: int) -> float:
        """Take what is new in the journal, and return the seconds until the next look."""
        # In this order, a job that is seen to be dead has written all that it will, and each step has its samples.
        death = self._process.death(now)
        entries = self._reader.entries()
        notes = self._reader.notes()
        self.ended = next((note for note in notes if isinstance(note, Ended)), death)
        if self.ended:
            self._has_died = self.ended.was_killed
            self.ended = self._dismissal.judge(self.ended)
            entries = self._reader.append_last_entries(entries)
        self._suspensions.observe(now, self._planned_seconds, self._process.is_suspended())

        is_hurried = len(entries) > _HURRIED_ENTRIES_PER_SECOND * self._planned_seconds
        health = Health()
        if self._monitor:
            try:
                notes += self._monitor.update(now, entries, notes, self.ended, self._listener.a_peer_is_at_work)
                is_hurried |= self._monitor.awaits_an_answer
            except Exception as error:
                if self.ended:
                    raise
                self._send(monitor_fault(error))
            health = self._monitor.health(now)
        self._listener.update(notes, health, self._suspensions.is_lasting)

        if is_hurried:
            self._planned_seconds = _HURRIED_LOOK_SECONDS
        elif self._is_calm(now):
            self._planned_seconds = self._calm_seconds
        else:
            self._planned_seconds = LOOK_SECONDS
        return self._planned_seconds

    def finish(self) -> None:
        """Write the last files once the job has ended, and remove the journal. If this raises, the journal stays."""
        ended = self.ended or Ended("", 0)
        try:
            if self._files:
                self._files.finish(uploads=self._has_died)
        finally:
            self._listener.finish(ended)
        self._journal.remove()

    def _is_calm(self, now: int) -> bool:
        if self._monitor and self._monitor.is_memory_rising_fast:
            return False
        return now > self._calm_from_ns and not self._suspensions.is_suspended


def main(journal_path: str) -> None:
    """Watch the job at the other end of the standard input until it has ended, and then exit."""
    link = socket.socket(fileno=_STANDARD_INPUT)
    # The journal comes as an open file, so it does not matter if its folder has been deleted. The job's pidfd follows,
    # if there is one.
    _, descriptors, _, _ = socket.recv_fds(link, bufsize=1, maxfds=2)
    journal_descriptor, *pidfds = descriptors
    journal = Journal(Path(journal_path), journal_descriptor)
    job = journal.description()

    def send(message: Message) -> bool:
        """Send a message without waiting. Return False if the job has not read the earlier ones, or is gone."""
        with contextlib.suppress(OSError):
            return bool(link.send(msgspec.msgpack.encode(message), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL))
        return False

    process = JobProcess(job.process, pidfds[0] if pidfds else None, journal.path.parent)
    watcher = Watcher(journal, process, send, in_background=True)
    journal.slots[WATCHER_IS_UP] = 1
    while True:
        seconds = watcher.look(time.monotonic_ns())
        if watcher.ended:
            break
        # The job sends a byte when it has written something that should not wait.
        readable, _, _ = select.select([_STANDARD_INPUT, *pidfds], [], [], seconds)
        if _STANDARD_INPUT in readable:
            process.has_hung_up = not _receive_byte(link)

    threading.Timer(_ORPHAN_SECONDS, os._exit, [1]).start()
    try:
        watcher.finish()
    except Exception:
        log.debug("The watcher could not write the job's last figures.", exc_info=True)
        os._exit(1)
    os._exit(0)


def finish_journal(journal: Journal, process: Process, send: Callable[[Message], bool] = lambda _: False) -> None:
    """Do a watcher's work at one go, for a job that has ended without one."""
    watcher = Watcher(journal, process, send)
    watcher.look(time.monotonic_ns())
    watcher.finish()


def recover_journal(journal: Journal) -> str:
    """Finish the journal of a job that died with its watcher, and return the folder that was brought up to date."""
    job = journal.description()
    try:
        finish_journal(journal, GoneProcess(last_seen_ns=journal.slots[STEP_BEGAN]))
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise ProfilerError(f"The journal is damaged ({describe(error)}). Delete it.") from None
    return job.monitor_folder if job.monitor.enable else job.dynamic_param.config_path


def _receive_byte(link: socket.socket) -> bytes:
    """Return the next byte, or no bytes if the job has closed its end."""
    try:
        return link.recv(1)
    except ConnectionError:
        return b""
