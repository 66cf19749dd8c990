"""The journal: a file of fixed size that a job and its watcher both map into memory. It outlives either.

It has four sections, in this order:

    slots    the latest value of a few numbers, which either side may write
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

# These are indexes into the slots. The first slot is the format's version.
_VERSION = 0
# The job writes its current step, when that began, and the thread that began it.
STEP = 1
STEP_BEGAN = 2
THREAD = 3
# The watcher writes whether it runs and has written a record, and what it has learnt that the job needs.
WATCHER_IS_UP = 4
HAS_RECORD = 5
NORMAL_NS = 6
SLOW_NS = 7
SLOW_STEPS = 8
SERVES_REQUESTS = 9
# The job writes how far the lines and the notes reach. Positions in the notes count all bytes that were ever written.
_LINES_END = 10
_NOTES_START = 11
_NOTES_END = 12
# The watcher writes until when the job is known to make progress. The watcher of a parent that waits for it reads that.
WELL_UNTIL = 15

# These are the kinds of entry. For a timer, `at` is its end and `value` is its duration. For the others `value` is 0.
# On a GPU it is instead the time at which the host came there, while `at` is the time at which the GPU did.
STEP_BEGINS = 0
PHASE_BEGINS = 1
PHASE_ENDS = 2
TIMER = 3
# A handler has ended at `at`, after `value`. Its `name` is the number of its steps times the number of REQUEST_SCOPES,
# plus the index of its scope. `step` is its last step, and `thread` has made that.
REQUEST_ENDS = 4
# `value` is the number of values that the model was given in that step.
REQUEST_INPUT = 5
# This one says how the model is called from then on. `value` is the size of its first tensor, and `name` has flags.
MODEL_INPUT = 6
IN_EVAL_MODE = 1
WITH_GRADIENTS = 2
ENTRY = np.dtype([(column, "<i8") for column in ("kind", "name", "step", "thread", "at", "value", "number")])
Entries = NDArray[np.void]
WriteEntry = Callable[[int, int, int, int, int, int], None]
"""A function that takes the columns of an entry, without its number."""

# The timers of the user's own spans begin with this. Those beyond a limit share one name.
SPAN_PREFIX = "span/"
OTHER_SPANS_NAME = "span/(other)"
# An entry has the number of its name. Every journal begins with these names, and so their numbers are fixed.
_FIXED_NAMES = (
    "loader",
    "forward",
    "backward",
    "optimizer",
    "gc",
    OTHER_SPANS_NAME,
    "save",
    "epoch",
    "epoch/workers",
    "no_grad",
)
LOADER = _FIXED_NAMES.index("loader")
FORWARD = _FIXED_NAMES.index("forward")
BACKWARD = _FIXED_NAMES.index("backward")
OPTIMIZER = _FIXED_NAMES.index("optimizer")
GC = _FIXED_NAMES.index("gc")
_OTHER_SPANS = _FIXED_NAMES.index(OTHER_SPANS_NAME)
SAVE = _FIXED_NAMES.index("save")
EPOCH = _FIXED_NAMES.index("epoch")
EPOCH_WITH_NEW_WORKERS = _FIXED_NAMES.index("epoch/workers")
NO_GRAD = _FIXED_NAMES.index("no_grad")
# These timers are only for the wall clock's account. A forward pass without gradients is marked by one of no length.
WALL_CLOCK_TIMERS = (SAVE, EPOCH, EPOCH_WITH_NEW_WORKERS, NO_GRAD)
# These keep the names within the section of the lines.
_MAX_NAMES = 128
_MAX_NAME_LENGTH = 200

# This is the file's layout. The number of entries is a power of two, so that a mask gives an entry's place in the ring.
MAX_ENTRIES = 1 << 17
_LINES_OFFSET = 128
_ENTRIES_OFFSET = 1 << 19
_NOTES_OFFSET = _ENTRIES_OFFSET + MAX_ENTRIES * ENTRY.itemsize
_NOTES_BYTES = 1 << 21
_FILE_BYTES = _NOTES_OFFSET + _NOTES_BYTES
# Each note comes after its length. One that would take more than half of the ring is dropped.
_NOTE_LENGTH = struct.Struct("<I")
_MAX_NOTE_BYTES = _NOTES_BYTES // 2

# A reader that has been overtaken goes on this far behind the newest entry, since the oldest are about to go too.
_ENTRIES_AFTER_OVERRUN = MAX_ENTRIES * 7 // 8
# A reader looks at this many places for new entries, and at this many times more while there are new ones beyond.
_FIRST_SEARCH_ENTRIES = 512
_SEARCH_GROWTH = 4

_decode_note = msgspec.msgpack.Decoder(Note).decode


class Journal:
    """An open journal. While the job or its watcher has it open, `open_if_abandoned` leaves it alone."""

    def __init__(self, path: Path, descriptor: int) -> None:
        self.path = path
        self._file = open(descriptor, "rb+", buffering=0)  # noqa: SIM115
        self.memory = mmap.mmap(descriptor, _FILE_BYTES)
        self.slots = memoryview(self.memory)[:_LINES_OFFSET].cast("q")
        # Some file systems have no locks.
        with contextlib.suppress(OSError):
            fcntl.lockf(descriptor, fcntl.LOCK_SH)

    def fileno(self) -> int:
        return self._file.fileno()

    def lines(self) -> list[bytes]:
        return self.memory[_LINES_OFFSET : _LINES_OFFSET + self.slots[_LINES_END]].splitlines()

    def description(self) -> JobDescription:
        """Return the job's description. Raises ProfilerError if the journal is damaged or of a newer format."""
        require_known_version(self.slots[_VERSION], FORMAT_VERSION, str(self.path))
        try:
            return msgspec.convert(json.loads(self.lines()[0]), JobDescription)
        except (ValueError, IndexError) as error:
            raise ProfilerError(f"The journal {self.path} is damaged ({error}). Delete it.") from None

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)

    def close(self) -> None:
        """Unmap the file, which gives its disk space back. Another thread that still writes then writes nothing."""
        self._file.close()
        self.slots.release()
        # A reader may be at work, on a thread that storage has held up.
        with contextlib.suppress(BufferError):
            self.memory.close()


def read_slots(path: Path) -> memoryview:
    """Return a copy of the slots of another job's journal. Raises OSError if it is gone."""
    with path.open("rb", buffering=0) as file:
        return memoryview(file.read(_LINES_OFFSET).ljust(_LINES_OFFSET, b"\0")).cast("q")


class JournalWriter(Journal):
    """The job's side. Any thread may write, also from a signal handler, and none ever waits for the watcher."""

    def __init__(self, path: Path, job: JobDescription) -> None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            # A write to a page for which the disk has no room would kill the job with SIGBUS.
            os.posix_fallocate(descriptor, 0, _FILE_BYTES)
        except OSError:
            os.close(descriptor)
            path.unlink()
            raise
        super().__init__(path, descriptor)
        self.write = _entry_writer(self.memory)
        self._numbers_by_name: dict[str, int] = {}
        self._names_lock = threading.RLock()
        self._unwritten_notes: deque[bytes] = deque()
        self._note_starts: deque[int] = deque()
        self._notes_lock = threading.Lock()
        self.slots[_VERSION] = FORMAT_VERSION
        self.slots[STEP] = job.first_step
        self.slots[STEP_BEGAN] = job.began_ns
        self.slots[THREAD] = job.thread
        self._add_line(msgspec.to_builtins(job))
        for name in _FIXED_NAMES:
            self.number_of(name)

    def number_of(self, name: str) -> int:
        """Return the number of a timer's name, and add the name if it is new. Spans beyond a limit share one."""
        if name not in self._numbers_by_name:
            if len(self._numbers_by_name) >= _MAX_NAMES and name.startswith(SPAN_PREFIX):
                return _OTHER_SPANS
            with self._names_lock:
                if name not in self._numbers_by_name:
                    # Another thread may just have closed the journal.
                    with contextlib.suppress(ValueError):
                        self._add_line(name[:_MAX_NAME_LENGTH].encode(errors="replace").decode())
                    self._numbers_by_name[name] = len(self._numbers_by_name)
        return self._numbers_by_name[name]

    def add_note(self, note: Note) -> None:
        """Write a note, or leave it to a caller that is already at work, since this one may have interrupted it."""
        self._unwritten_notes.append(msgspec.msgpack.encode(note))
        while self._unwritten_notes and self._notes_lock.acquire(blocking=False):
            try:
                while self._unwritten_notes:
                    self._write_note(self._unwritten_notes.popleft())
            except ValueError:
                pass  # Another thread has just closed the journal.
            finally:
                self._notes_lock.release()

    def _add_line(self, value: object) -> None:
        line = json.dumps(value).encode() + b"\n"
        offset = _LINES_OFFSET + self.slots[_LINES_END]
        self.memory[offset : offset + len(line)] = line
        self.slots[_LINES_END] += len(line)

    def _write_note(self, note: bytes) -> None:
        if len(note) > _MAX_NOTE_BYTES:
            return
        data = _NOTE_LENGTH.pack(len(note)) + note
        start = self.slots[_NOTES_END]
        end = start + len(data)
        # The notes that this one overwrites are given up first, so that a reader can tell that they are gone.
        self._note_starts.append(start)
        while end - self._note_starts[0] > _NOTES_BYTES:
            self._note_starts.popleft()
        self.slots[_NOTES_START] = self._note_starts[0]

        position = start % _NOTES_BYTES
        head = data[: _NOTES_BYTES - position]
        wrapped = data[_NOTES_BYTES - position :]
        self.memory[_NOTES_OFFSET + position : _NOTES_OFFSET + position + len(head)] = head
        self.memory[_NOTES_OFFSET : _NOTES_OFFSET + len(wrapped)] = wrapped
        self.slots[_NOTES_END] = end


class JournalReader:
    """Hands out each entry and each note once. What the job has overwritten meanwhile is passed over."""

    def __init__(self, journal: Journal) -> None:
        self.slots = journal.slots
        self._journal = journal
        self._names: list[str] = []
        self._next_entry = 1
        self._awaited_entry = 0
        """The latest entry that was found missing before others that were there."""
        self._next_note = 0

    def name(self, number: int) -> str:
        """Return the name of the timer with that number."""
        if number >= len(self._names):
            self._names = list(map(json.loads, self._journal.lines()[1:]))
        return self._names[number]

    def entries(self) -> Entries:
        """Return the entries that are new since the last call."""
        # This array is not kept, since the journal cannot be unmapped while there is one.
        ring = np.frombuffer(self._journal.memory, ENTRY, MAX_ENTRIES, _ENTRIES_OFFSET)
        numbers = ring["number"]
        if numbers[self._next_entry % MAX_ENTRIES] > self._next_entry:
            self._next_entry = int(numbers.max()) - _ENTRIES_AFTER_OVERRUN
        count = _FIRST_SEARCH_ENTRIES
        while count < MAX_ENTRIES and numbers[(self._next_entry + count) % MAX_ENTRIES] >= self._next_entry:
            count *= _SEARCH_GROWTH
        wanted = np.arange(self._next_entry, self._next_entry + count)
        written = wanted[numbers[wanted % MAX_ENTRIES] == wanted]

        # A thread may lose the GIL between taking a number and writing its entry. It is waited for once.
        gaps = np.flatnonzero(written != wanted[: len(written)])
        if len(gaps) and wanted[gaps[0]] != self._awaited_entry:
            self._awaited_entry = wanted[gaps[0]]
            written = written[: gaps[0]]
        if len(written):
            self._next_entry = int(written[-1]) + 1
        entries = ring[written % MAX_ENTRIES]
        # The job may have overwritten some while they were being copied.
        return entries[numbers[written % MAX_ENTRIES] == written]

    def append_last_entries(self, entries: Entries) -> Entries:
        """Return these entries and all that are left, once the job has ended.

        It reads twice, since a reading stops once at an entry that was never finished.
        """
        return np.concatenate([entries, self.entries(), self.entries()])

    def notes(self) -> list[Note]:
        """Return the notes that are new since the last call."""
        start = max(self._next_note, self.slots[_NOTES_START])
        end = self.slots[_NOTES_END]
        memory = self._journal.memory
        offset = _NOTES_OFFSET + start % _NOTES_BYTES
        # The first slice stops at the end of the file, and the second has what wrapped around.
        data = memory[offset : offset + end - start]
        data += memory[_NOTES_OFFSET : _NOTES_OFFSET + end - start - len(data)]
        self._next_note = end

        notes = []
        # The job may have overwritten the first ones while they were being copied.
        position = max(self.slots[_NOTES_START] - start, 0)
        while position < len(data):
            (length,) = _NOTE_LENGTH.unpack_from(data, position)
            position += _NOTE_LENGTH.size
            notes.append(_decode_note(data[position : position + length]))
            position += length
        return notes


def open_if_abandoned(path: Path) -> Journal | None:
    """Open a journal, unless its job or its watcher still has it open."""
    if path.stat().st_size != _FILE_BYTES:
        raise ProfilerError(f"The journal {path} is damaged: it has the wrong size. Delete it.")
    descriptor = os.open(path, os.O_RDWR)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        return None
    return Journal(path, descriptor)


def _entry_writer(memory: mmap.mmap) -> WriteEntry:
    """Return the function that writes an entry. It runs several times in each step, so it looks up little.

    An entry's number is written last, and tells a reader that the entry is whole. Numbers begin at 1.
    """
    numbers = itertools.count(1)
    pack_into = struct.Struct("<7q").pack_into
    entry_bytes = ENTRY.itemsize
    ring_mask = MAX_ENTRIES - 1

    def write(kind: int, name: int, step: int, thread: int, time_ns: int, value: int) -> None:
        number = next(numbers)
        offset = _ENTRIES_OFFSET + (number & ring_mask) * entry_bytes
        try:  # noqa: SIM105
            pack_into(memory, offset, kind, name, step, thread, time_ns, value, number)
        except (ValueError, TypeError):
            pass  # Another thread has just closed the journal.

    return write
