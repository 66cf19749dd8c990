"""Tell whether a job works, though its journal shows no progress.

It does if it waits for a child or a thread that works, and before its first step also if it computes. Work that the job
does not wait for is no progress, since a busy logger or producer would otherwise hide a deadlock.
"""

from typing import NamedTuple

from profiler.common.stacks import Location, is_user_code
from profiler.common.waits import WaitKind, wait_in_frames
from profiler.records.journal import STEP, THREAD
from profiler.records.journal_notes import JobDescription, StackSample
from profiler.watcher.job_process import Effort, Process
from profiler.watcher.progress import MIN_PROGRESS_BYTES, Progress
from profiler.watcher.steps import StepParser

# A thread or a process works if it has this share of a core. Our own sampler and libraries' idle threads have less.
_MIN_BUSY_SHARE = 0.1
# Before the first step, this share is enough for the job's own thread. A loop that only polls has less.
_MIN_SHARE_BEFORE_FIRST_STEP = 0.01
# The kernel counts a process's time in hundredths of a second, so readings are at least this far apart.
_MIN_INTERVAL_NS = 500_000_000
# In a hang they are further apart than the time that a child takes to exit, which is no work.
_MIN_INTERVAL_IN_HANG_NS = 3_000_000_000
# A job that has been quiet for long is read this many times in that time, which bounds the cost.
_READINGS_PER_QUIET_TIME = 16
# Other signs than a busy process say whether these waits make progress: batches, and the other ranks' statuses.
_WAITS_JUDGED_ELSEWHERE: tuple[WaitKind, ...] = ("loader", "peers", "gpu")
_WAITS_FOR_WORKERS: tuple[WaitKind, ...] = ("process", "thread", "queue")
# Before Python 3.11, time.sleep() waits in select(), as for a socket.
_WAITS_OF_A_POLLING_LOOP: tuple[WaitKind, ...] = ("sleep", "socket")


class _Reading(NamedTuple):
    """The efforts at one moment. Threads and children have the kernel's ids as keys."""

    at: int
    threads: dict[int, Effort]
    children: dict[int, Effort]


class _Awaited(NamedTuple):
    """Whose work the job's thread may be waiting for."""

    threads: bool = False
    children: bool = False


class WorkWatch:
    """Notes as progress the work that a quiet job waits for."""

    def __init__(
        self, job: JobDescription, slots: memoryview, parser: StepParser, progress: Progress, process: Process
    ) -> None:
        self.is_busy = False
        """The thread that steps has been running between the last two readings."""
        self.may_be_at_work = True
        """More readings are needed to say that nothing works, as when the watcher has come late."""
        self._job = job
        self._slots = slots
        self._parser = parser
        self._progress = progress
        self._process = process
        self._reading: _Reading | None = None
        self._workers: set[int] = set()
        """Those whose work up to the last reading counts, if they have not ended by the next."""
        self._frame_before_first_step: Location | None = None

    def take_sample(self, sample: StackSample) -> None:
        """Before the first step, note a stack that has moved on. A script that makes no steps shows no other sign."""
        stack = sample.stack
        if sample.step != self._job.first_step or not stack or sample.waits_for_loader or wait_in_frames(stack):
            return
        if self._frame_before_first_step not in (None, stack[-1]):
            self._progress.note(sample.at)
        self._frame_before_first_step = stack[-1]

    def check(self, now: int, sample: StackSample | None, is_hanging: bool) -> None:
        """Take a reading of a job that is quiet, if one is due. `sample` is the latest."""
        earlier = self._reading
        if earlier and earlier.at < self._progress.latest_ns:
            earlier = None
        min_interval_ns = _MIN_INTERVAL_IN_HANG_NS if is_hanging else _MIN_INTERVAL_NS
        interval_ns = max(min_interval_ns, (now - self._progress.latest_ns) // _READINGS_PER_QUIET_TIME)
        if earlier and now - earlier.at < interval_ns:
            return

        reading = _Reading(now, self._process.thread_efforts(), self._process.child_efforts())
        self._reading = reading
        if earlier is None:
            self._workers = set()
            self.may_be_at_work = True
            return
        awaited = self._awaited(sample, earlier, reading)
        workers = self._find_workers(sample, awaited, earlier, reading)
        # A child that is about to end computes too, as Python shuts down. So work counts only at the next reading.
        if self._workers & workers:
            self._progress.note(now)
        elif self._workers & {*reading.threads, *reading.children}:
            self._progress.note(earlier.at)
        self._workers = workers
        self.may_be_at_work = bool(workers)
        if awaited.children:
            self._take_progress_of_children(reading)

    @property
    def _own_thread(self) -> int | None:
        """The kernel's id of the thread that steps. Only that of the thread that called start() is known."""
        return self._job.native_thread if self._slots[THREAD] == self._job.thread else None

    @property
    def _has_stepped(self) -> bool:
        return self._slots[STEP] != self._job.first_step

    def _may_threads_spin(self) -> bool:
        """Return whether a busy thread may only be waiting. On a GPU, threads spin while a collective waits."""
        if self._job.world_size == 1:
            return False
        return self._parser.on_device if self._has_stepped else self._process.has_opened_a_gpu()

    def _find_workers(
        self, sample: StackSample | None, awaited: _Awaited, earlier: _Reading, reading: _Reading
    ) -> set[int]:
        """Return the threads and the children whose work between the two readings is the job's progress."""
        elapsed_ns = reading.at - earlier.at
        thread_shares = _shares_of_a_core(earlier.threads, reading.threads, elapsed_ns)
        busy_threads = {thread for thread, share in thread_shares.items() if share >= _MIN_BUSY_SHARE}
        own_thread = self._own_thread
        self.is_busy = bool(busy_threads) if own_thread is None else own_thread in busy_threads

        workers = set()
        if awaited.threads:
            workers |= busy_threads - {own_thread or 0}
        if awaited.children:
            for child, share in _shares_of_a_core(earlier.children, reading.children, elapsed_ns).items():
                written_bytes = reading.children[child].written_bytes - earlier.children[child].written_bytes
                if share >= _MIN_BUSY_SHARE or written_bytes >= MIN_PROGRESS_BYTES:
                    workers.add(child)
        may_compute = not self._has_stepped and _wait_of(sample) is None and not self._may_threads_spin()
        if may_compute and own_thread and thread_shares.get(own_thread, 0) >= _MIN_SHARE_BEFORE_FIRST_STEP:
            workers.add(own_thread)
        return workers

    def _take_progress_of_children(self, reading: _Reading) -> None:
        """Take the word of the children's own watchers. Steps that mostly wait use too little of a core to show."""
        for child in self._process.monitored_children(reading.children):
            # A process that has only started servers is as idle as they are.
            if child.serves_requests and not self._has_stepped:
                self._progress.note(reading.at)
            self._progress.note(min(child.well_until_ns, reading.at))

    def _awaited(self, sample: StackSample | None, earlier: _Reading, reading: _Reading) -> _Awaited:
        if sample is None:
            return _Awaited()
        kind = _wait_of(sample)
        if kind in _WAITS_JUDGED_ELSEWHERE:
            return _Awaited()
        threads_may_spin = self._may_threads_spin()
        if not self._has_stepped or kind in _WAITS_FOR_WORKERS:
            return _Awaited(threads=not threads_may_spin, children=True)
        if kind == "lock":
            is_between_processes = sample.stack[-1].file.endswith("/multiprocessing/synchronize.py")
            return _Awaited(threads=not threads_may_spin, children=is_between_processes)

        own_thread = self._own_thread
        if kind or own_thread is None or not sample.stack:
            return _Awaited()
        kind = self._process.wait_of(own_thread, sample.stack)
        has_woken = earlier.threads.get(own_thread) != reading.threads.get(own_thread)
        is_polling = has_woken and kind in _WAITS_OF_A_POLLING_LOOP and is_user_code(sample.stack[-1].file)
        return _Awaited(threads=is_polling and not threads_may_spin, children=is_polling or kind == "process")


def _wait_of(sample: StackSample | None) -> WaitKind | None:
    """Return what the sample's frames say that it waits for."""
    if sample is None:
        return None
    return "loader" if sample.waits_for_loader else wait_in_frames(sample.stack)


def _shares_of_a_core(earlier: dict[int, Effort], later: dict[int, Effort], elapsed_ns: int) -> dict[int, float]:
    """Return the share of a core that each has had, of those that are in both readings."""
    return {key: (later[key].cpu_ns - earlier[key].cpu_ns) / elapsed_ns for key in later.keys() & earlier.keys()}
