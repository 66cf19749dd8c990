"""
The watcher's entry point and its loop. Its standard input is a socket to the job.

Hands what is new in a journal to the monitor and to the listener of the control folder.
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
from profiler.records.journal import ENTRIES, STEP, STEP_BEGAN, WATCHER_IS_UP, Journal, JournalReader
from profiler.records.journal_notes import Ended, Fault, Message
from profiler.watcher.control import Health, Listener
from profiler.watcher.job_process import GoneProcess, JobProcess, Process
from profiler.watcher.monitor import Monitor
from profiler.watcher.progress import Suspensions
from profiler.watcher.record_files import RecordFiles

# A look costs the same however little is new. The job wakes the watcher for what should not wait.
_CALM_SECONDS, LOOK_SECONDS, _HURRIED_SECONDS = 1.0, 0.25, 0.03
_FIRST_SECONDS_NS = 5_000_000_000


class Watcher:
    """It has no clock of its own. With `in_background`, storage that stalls holds up only other threads."""

    def __init__(
        self, journal: Journal, process: Process, send: Callable[[Message], bool], in_background: bool = False
    ) -> None:
        self.ended: Ended | None = None
        self._journal, self._reader, self._process, self._send = journal, JournalReader(journal), process, send
        job = journal.description()
        self._suspensions = Suspensions()
        self._calm_from, self._seconds = job.began_ns + _FIRST_SECONDS_NS, LOOK_SECONDS
        self._calm_seconds = min(_CALM_SECONDS, max(job.monitor.hang_seconds / 8, LOOK_SECONDS))
        self._files = RecordFiles(job, journal.words, send, in_background) if job.monitor.enable else None
        self._listener = Listener(job, lambda: journal.words[STEP], send)
        self._monitor = self._files and Monitor(job, self._reader, process, self._suspensions, self._files, send)
        if in_background:
            self._listener.start()

    def look(self, now: int) -> float:
        """Returns the seconds until it should be called again."""
        # In this order, a job that is seen to be dead has written all that it will, and each step has its samples.
        death = self._process.death(now)
        entries, notes = self._reader.entries(), self._reader.notes()
        self.ended = next((note for note in notes if isinstance(note, Ended)), death)
        if self.ended:
            entries = self._reader.with_the_rest(entries)
        self._suspensions.observe(now, self._seconds, self._process.is_suspended())
        monitor, is_hurried = self._monitor, len(entries) > ENTRIES / 8 * self._seconds
        if monitor:
            try:
                notes += monitor.update(now, entries, notes, self.ended, self._listener.a_peer_is_at_work)
                is_hurried |= monitor.awaits_an_answer
            except Exception as error:
                if self.ended:
                    raise
                self._send(Fault(f"The monitor failed: {describe(error)}. The job goes on.", f"monitor {type(error)}"))
        self._listener.update(notes, monitor.health(now) if monitor else Health(), self._suspensions.is_lasting)
        is_calm = now > self._calm_from and not self._suspensions.is_suspended
        is_calm &= not (monitor and monitor.is_memory_rising_fast)
        self._seconds = _HURRIED_SECONDS if is_hurried else self._calm_seconds if is_calm else LOOK_SECONDS
        return self._seconds

    def finish(self) -> None:
        """Once the job has ended. If this raises, the journal stays."""
        ended = self.ended or Ended("", 0)
        try:
            if self._files:
                self._files.finish(uploads=ended.was_killed)
        finally:
            self._listener.finish(ended)
        self._journal.remove()


def finish_journal(journal: Journal, process: Process, send: Callable[[Message], bool] = lambda _: False) -> None:
    """Do a watcher's work at one go, for a job that has ended without one."""
    watcher = Watcher(journal, process, send)
    watcher.look(time.monotonic_ns())
    watcher.finish()


def recover_journal(journal: Journal) -> str:
    """Of a job that died together with its watcher. Returns the folder that has been brought up to date."""
    job = journal.description()
    try:
        finish_journal(journal, GoneProcess(last_seen_ns=journal.words[STEP_BEGAN]))
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise ProfilerError(f"The journal is damaged ({describe(error)}). Delete it.") from None
    return job.monitor_folder if job.monitor.enable else job.dynamic_param.config_path


# With storage that does not answer, the watcher gives up this long after the job. `profiler recover` does the rest.
_ORPHAN_SECONDS = 45.0


def main(journal_path: str) -> None:
    link = socket.socket(fileno=0)
    # The journal comes as an open file, so it does not matter if its folder has been deleted.
    _, (journal_file, *process_handle), _, _ = socket.recv_fds(link, 1, 2)
    journal = Journal(Path(journal_path), journal_file)
    job = journal.description()

    def send(message: Message) -> bool:
        """False if the job has not read the earlier ones, or is gone."""
        with contextlib.suppress(OSError):
            return bool(link.send(msgspec.msgpack.encode(message), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL))
        return False

    process = JobProcess(job.process, next(iter(process_handle), None))
    watcher = Watcher(journal, process, send, in_background=True)
    journal.words[WATCHER_IS_UP] = 1
    while not watcher.ended:
        seconds = watcher.look(time.monotonic_ns())
        # The job sends a byte when it has written something that should not wait.
        if not watcher.ended and 0 in select.select([0, *process_handle], [], [], seconds)[0]:
            process.has_hung_up = not _receive(link)
    threading.Timer(_ORPHAN_SECONDS, os._exit, [1]).start()
    try:
        watcher.finish()
    except Exception:
        log.debug("The watcher could not write the job's last figures.", exc_info=True)
        os._exit(1)
    os._exit(0)


def _receive(link: socket.socket) -> bytes:
    try:
        return link.recv(1)
    except ConnectionError:
        return b""
