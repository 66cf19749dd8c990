"""When the job last made progress: a step, a batch, a pass, a collective, bytes written, or more of a compilation."""

from profiler.store.journal import TIMER, Entries
from profiler.store.journal_notes import StackSample
from profiler.watcher.activities import is_compiling, is_saving, modules_in
from profiler.watcher.job_process import Process

# A log that says "still waiting" writes less than this in a hang.
_LEAST_BYTES = 256 * 1024


class Progress:
    def __init__(self, began_ns: int, process: Process) -> None:
        self.at = began_ns
        self._process, self._position, self._is_saving = process, hash(()), False
        self._written: tuple[int, int] | None = None
        """The bytes written so far, and when the job had last made progress then."""

    def note(self, at: int) -> None:
        self.at = max(self.at, at)

    def take_entries(self, entries: Entries) -> None:
        self.note(int(entries["at"][entries["kind"] != TIMER].max(initial=0)))

    def take_sample(self, sample: StackSample) -> None:
        """Without attach(), samples that move from module to module are the only sign of forward passes."""
        stack = sample.stack
        position = hash(stack[-1] if is_compiling(stack) else modules_in(stack))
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
