"""When the job last made progress: a step, a batch, a pass, a collective, bytes written, compiling or importing."""

from profiler.store.journal import TIMER, Entries
from profiler.store.journal_notes import StackSample
from profiler.watcher.activities import is_compiling, is_importing, is_saving, modules_in
from profiler.watcher.job_process import Process

# A log that says "still waiting" writes less than this in a hang.
_LEAST_BYTES = 256 * 1024
_MOST_HANGS, _NEVER = 8, 1 << 62


class Progress:
    def __init__(self, began_ns: int, process: Process) -> None:
        self.at = began_ns
        self.hangs: list[tuple[int, int]] = []
        """When each of the latest began and ended. The end of one that lasts lies in the future."""
        self._process, self._position, self._is_saving = process, hash(()), False
        self._written: tuple[int, int] | None = None
        """The bytes written so far, and when the job had last made progress then."""

    def note(self, at: int) -> None:
        if at > self.at and self.hangs and self.hangs[-1][1] == _NEVER:
            self.hangs[-1] = (self.hangs[-1][0], at)
        self.at = max(self.at, at)

    def note_hang(self, began: int) -> None:
        self.hangs[:] = [*self.hangs[1 - _MOST_HANGS :], (began, _NEVER if self.at <= began else self.at)]

    def take_entries(self, entries: Entries) -> None:
        times = entries["at"][(entries["kind"] != TIMER) & (entries["at"] > self.at)]
        if len(times):
            self.note(int(times.min()))
            self.note(int(times.max()))

    def take_sample(self, sample: StackSample) -> None:
        """Without attach(), samples that move from module to module are the only sign of forward passes."""
        stack = sample.stack
        position = hash(stack[-1] if is_compiling(stack) or is_importing(stack) else modules_in(stack))
        if position != self._position:
            self.note(sample.at)
        self._position, self._is_saving = position, is_saving(stack)

    def look_at_files(self, now: int) -> None:
        """While the job is otherwise quiet."""
        if (written := self._process.written_bytes()) is None:
            return
        if self._written is None or self._written[1] != self.at:
            self._written = (written, self.at)
        elif written - self._written[0] >= (1 if self._is_saving else _LEAST_BYTES):
            self.note(now)
            self._written = (written, self.at)
