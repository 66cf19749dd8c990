"""The watcher's entry point and its loop. Its standard input is a socket to the job."""

import contextlib
import os
import select
import socket
import threading
import time
from pathlib import Path

import msgspec

from profiler.logs import log
from profiler.store.journal import WATCHER_IS_UP, Journal
from profiler.store.journal_notes import Message
from profiler.watcher.job_process import JobProcess
from profiler.watcher.watcher import Watcher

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
