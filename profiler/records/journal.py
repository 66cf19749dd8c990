"""The journal: a file of fixed size that a job and its watcher both map into memory. It outlives either.

    words    the latest value of a few numbers, which either side may write
    lines    JSON, only ever added to: the job's description, and then the names of its timers
    entries  a ring of rows of one size, for what happens in every step
    notes    a ring of MessagePack, for what is rare or long

Times are nanoseconds on the monotonic clock, which all processes of a host share and nobody can set.
"""

import contextlib
import fcntl
import itertools
import json
import mmap
import os
import struct
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from profiler.common.errors import ProfilerError
from profiler.records.journal_notes import JobDescription, Note
from profiler.storage.file_systems import require_known_version

FORMAT_VERSION = 1
# The job writes these words: its current step, when that began, and the thread that began it.
STEP, STEP_BEGAN, THREAD = 1, 2, 3
# The watcher writes these: whether it runs and has written a record, and what it has learnt that the job needs.
WATCHER_IS_UP, HAS_RECORD, NORMAL_NS, SLOW_NS, SLOW_STEPS, SERVES_REQUESTS = 4, 5, 6, 7, 8, 9
_VERSION, _LINES_END, _NOTES_START, _NOTES_END = 0, 10, 11, 12

# The kinds of entry. For a timer, `value` is its duration. For the others it is 0, or beside a device the time at which
# the host came there, while `at` is the time at which the device did.
STEP_BEGINS, PHASE_BEGINS, PHASE_ENDS, TIMER = range(4)
ENTRY = np.dtype([(name, "<i8") for name in ("kind", "name", "step", "thread", "at", "value", "number")])
WriteEntry = Callable[[int, int, int, int, int, int], None]
Entries = NDArray[np.void]
# Every journal has these names, and so their numbers are fixed.
_FIXED_NAMES = (
    "loader",
    "forward",
    "backward",
    "optimizer",
    "gc",
    "span/(other)",
    "save",
    "epoch",
    "epoch/workers",
    "no_grad",
)
LOADER, FORWARD, BACKWARD, OPTIMIZER, GC, _OTHER_SPANS, *TIMELINE_ONLY = range(len(_FIXED_NAMES))
# These timers are for the wall clock's account. A forward pass without gradients is marked by one of no length.
SAVE, EPOCH, EPOCH_WITH_NEW_WORKERS, NO_GRAD = TIMELINE_ONLY

ENTRIES = 1 << 17
_MAX_NAMES, _LONGEST_NAME = 128, 200
_LINES_AT, _ENTRIES_AT = 128, 1 << 19
_NOTES_AT, _NOTE_BYTES = _ENTRIES_AT + ENTRIES * ENTRY.itemsize, 1 << 21
_SIZE = _NOTES_AT + _NOTE_BYTES
_LENGTH = struct.Struct("<I")
_decode_note = msgspec.msgpack.Decoder(Note).decode


class Journal:
    """An open journal. While the job or its watcher has it open, `open_if_abandoned` leaves it alone."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path, self._file = path, open(descriptor, "rb+", buffering=0)  # noqa: SIM115
        self.memory = mmap.mmap(descriptor, _SIZE)
        self.words = memoryview(self.memory)[:_LINES_AT].cast("q")
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            fcntl.lockf(descriptor, fcntl.LOCK_SH)

    def fileno(self) -> int:
        return self._file.fileno()

    def lines(self) -> list[bytes]:
        return self.memory[_LINES_AT : _LINES_AT + self.words[_LINES_END]].splitlines()

    def description(self) -> JobDescription:
        require_known_version(self.words[_VERSION], FORMAT_VERSION, str(self.path))
        try:
            return msgspec.convert(json.loads(self.lines()[0]), JobDescription)
        except (ValueError, IndexError) as error:
            raise ProfilerError(f"The journal {self.path} is damaged ({error}). Delete it.") from None

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def close(self) -> None:
        """Unmapping it gives its disk space back. Another thread that still writes to it then writes nothing."""
        self._file.close()
        self.words.release()
        with contextlib.suppress(BufferError):  # A reader is at work on a thread that storage has held up.
            self.memory.close()


def open_if_abandoned(path: Path) -> Journal | None:
    if path.stat().st_size != _SIZE:
        raise ProfilerError(f"The journal {path} is damaged: it has the wrong size. Delete it.")
    descriptor = os.open(path, os.O_RDWR)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return None
    return Journal(path, descriptor)


class JournalWriter(Journal):
    """The job's side. Any thread may write, also from a signal handler, and none ever waits for the watcher."""

    def __init__(self, path: Path, job: JobDescription) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # A write to a page for which the disk has no room would kill the job with SIGBUS.
            os.posix_fallocate(descriptor, 0, _SIZE)
        except OSError:
            os.close(descriptor)
            path.unlink()
            raise
        super().__init__(path, descriptor)
        self.write = _entry_writer(self.memory)
        self._names: dict[str, int] = {}
        self._unwritten: deque[bytes] = deque()
        self._note_starts: deque[int] = deque()
        self._names_lock, self._notes_lock = threading.RLock(), threading.Lock()
        self.words[_VERSION], self.words[STEP] = FORMAT_VERSION, job.first_step
        self.words[STEP_BEGAN], self.words[THREAD] = job.began_ns, job.thread
        self._add_line(msgspec.to_builtins(job))
        for name in _FIXED_NAMES:
            self.number_of(name)

    def number_of(self, name: str) -> int:
        """Of a timer's name. Spans beyond a limit share one."""
        if name not in self._names:
            if len(self._names) >= _MAX_NAMES and name.startswith("span/"):
                return _OTHER_SPANS
            with self._names_lock:
                if name not in self._names:
                    with contextlib.suppress(ValueError):  # Another thread has just closed the journal.
                        self._add_line(name[:_LONGEST_NAME].encode(errors="replace").decode())
                    self._names[name] = len(self._names)
        return self._names[name]

    def add_note(self, note: Note) -> None:
        """A caller that finds another at work leaves its note to that one, since it may have interrupted it."""
        self._unwritten.append(msgspec.msgpack.encode(note))
        while self._unwritten and self._notes_lock.acquire(blocking=False):
            try:
                while self._unwritten:
                    self._write_note(self._unwritten.popleft())
            except ValueError:
                pass  # Another thread has just closed the journal.
            finally:
                self._notes_lock.release()

    def _add_line(self, value: object) -> None:
        line, at = json.dumps(value).encode() + b"\n", _LINES_AT + self.words[_LINES_END]
        self.memory[at : at + len(line)] = line
        self.words[_LINES_END] += len(line)

    def _write_note(self, note: bytes) -> None:
        if len(note) > _NOTE_BYTES // 2:
            return
        data, start = _LENGTH.pack(len(note)) + note, self.words[_NOTES_END]
        self._note_starts.append(start)
        while start + len(data) - self._note_starts[0] > _NOTE_BYTES:
            self._note_starts.popleft()
        self.words[_NOTES_START] = self._note_starts[0]
        at = start % _NOTE_BYTES
        head, wrapped = data[: _NOTE_BYTES - at], data[_NOTE_BYTES - at :]
        self.memory[_NOTES_AT + at : _NOTES_AT + at + len(head)] = head
        self.memory[_NOTES_AT : _NOTES_AT + len(wrapped)] = wrapped
        self.words[_NOTES_END] = start + len(data)


def _entry_writer(memory: mmap.mmap) -> WriteEntry:
    """An entry's number is written last, and tells a reader that the entry is whole. Numbers begin at 1."""
    numbers, pack, size, last = itertools.count(1), struct.Struct("<7q").pack_into, ENTRY.itemsize, ENTRIES - 1

    def write(kind: int, name: int, step: int, thread: int, at: int, value: int) -> None:
        number = next(numbers)
        try:  # noqa: SIM105
            pack(memory, _ENTRIES_AT + (number & last) * size, kind, name, step, thread, at, value, number)
        except (ValueError, TypeError):
            pass  # Another thread has just closed the journal.

    return write


class JournalReader:
    """Hands out each entry and each note once. What the job has overwritten meanwhile is passed over."""

    def __init__(self, journal: Journal) -> None:
        self.words = journal.words
        self._journal = journal
        self._names: list[str] = []
        self._next_entry, self._gap, self._next_note = 1, 0, 0

    def name(self, number: int) -> str:
        if number >= len(self._names):
            self._names = list(map(json.loads, self._journal.lines()[1:]))
        return self._names[number]

    def entries(self) -> Entries:
        # This array is not kept, since the journal cannot be unmapped while there is one.
        ring = np.frombuffer(self._journal.memory, ENTRY, ENTRIES, _ENTRIES_AT)
        numbers = ring["number"]
        if numbers[self._next_entry % ENTRIES] > self._next_entry:
            # The oldest are about to be overwritten too.
            self._next_entry = int(numbers.max()) - ENTRIES * 7 // 8
        count = 512
        while count < ENTRIES and numbers[(self._next_entry + count) % ENTRIES] >= self._next_entry:
            count *= 4
        wanted = np.arange(self._next_entry, self._next_entry + count)
        written = wanted[numbers[wanted % ENTRIES] == wanted]
        # A thread may lose the GIL between taking a number and writing its entry. It is waited for once.
        gaps = np.flatnonzero(written != wanted[: len(written)])
        if len(gaps) and wanted[gaps[0]] != self._gap:
            self._gap, written = wanted[gaps[0]], written[: gaps[0]]
        if len(written):
            self._next_entry = int(written[-1]) + 1
        entries = ring[written % ENTRIES]
        return entries[numbers[written % ENTRIES] == written]

    def with_the_rest(self, entries: Entries) -> Entries:
        """Once the job has ended, nothing is waited for."""
        return np.concatenate([entries, self.entries(), self.entries()])

    def notes(self) -> list[Note]:
        start, end = max(self._next_note, self.words[_NOTES_START]), self.words[_NOTES_END]
        at, memory = _NOTES_AT + start % _NOTE_BYTES, self._journal.memory
        data = memory[at : at + end - start]
        data += memory[_NOTES_AT : _NOTES_AT + end - start - len(data)]
        self._next_note, notes = end, []
        position = max(self.words[_NOTES_START] - start, 0)
        while position < len(data):
            (length,), position = _LENGTH.unpack_from(data, position), position + _LENGTH.size
            notes.append(_decode_note(data[position : position + length]))
            position += length
        return notes
