"""Notice, long before it counts as a hang, a rank that stays at one place without progress.

This is only told in the answer. It sends no event and changes no state, since the job may well go on.
"""

from collections import Counter, deque
from collections.abc import Callable
from statistics import median

from profiler.common.stacks import Location, innermost_user_frame, pack
from profiler.common.waits import wait_in_frames
from profiler.records.journal import STEP, THREAD
from profiler.records.journal_notes import JobDescription, StackSample
from profiler.records.monitor_record import Standstill
from profiler.watcher.accounts import Accounts
from profiler.watcher.job_process import Process

# A shorter pause is usual in any job, as when storage or a logger is slow to answer.
_MIN_STANDSTILL_NS = 5_000_000_000
# Before the first step nothing says how long a step takes, and start-up has long waits.
_MIN_STANDSTILL_BEFORE_FIRST_STEP_NS = 30_000_000_000
# A step may take this many times the usual. A pause may take this many times the longest that its line has got over.
_USUAL_STEPS = 3
_EARLIER_PAUSES = 2
# A thread stays at a place that has this share of its latest samples.
_LATEST_SAMPLES = 16
_MIN_SHARE_OF_SAMPLES = 0.75
# This bounds the watcher's memory.
_MAX_PAUSING_LINES = 64
# The record is written again each time that a standstill has grown by this factor, since that dates its length.
_GROWTH_THAT_IS_NEWS = 1.1


class StandstillWatch:
    """Keeps `standstill` in one rank's record up to date."""

    def __init__(
        self,
        job: JobDescription,
        accounts: Accounts,
        slots: memoryview,
        process: Process,
        awaits_a_request: Callable[[StackSample, int | None], bool],
    ) -> None:
        """`awaits_a_request` takes a sample, and what `Process.blocked_since` said when the job fell quiet."""
        self._job = job
        self._accounts = accounts
        self._record = accounts.record
        self._slots = slots
        self._process = process
        self._awaits_a_request = awaits_a_request
        self._samples: deque[StackSample] = deque(maxlen=_LATEST_SAMPLES)
        self._longest_pause_ns: dict[Location, int] = {}
        """For each line, the longest time without progress after which the job has gone on."""
        # These describe the present pause, and are reset at its end.
        self._began_ns: int | None = None
        self._line: Location | None = None
        self._quiet_ns = 0
        self._told_ns = 0
        self._blocked_when_quiet: int | None = None

    @property
    def long_step_ns(self) -> int:
        """How long a step may take that is only long by nature."""
        pace = self._accounts.pace
        if pace.normal_ns and pace.slow_ns:
            return int(max(_USUAL_STEPS * pace.normal_ns, pace.slow_ns))
        durations_ns = [kept.duration_ns for kept in self._accounts.log.kept]
        return int(_USUAL_STEPS * median(durations_ns)) if durations_ns else 0

    def take_sample(self, sample: StackSample) -> None:
        self._samples.append(sample)

    def note_pause(self, began_ns: int, now: int, quiet_ns: int, is_busy: bool) -> None:
        """Look at a job that has made no progress since `began_ns`. It could have run for `quiet_ns` of that time."""
        if began_ns != self._began_ns:
            self.end_pause()
            self._began_ns = began_ns
            self._blocked_when_quiet = self._process.blocked_since(self._job.native_thread)
        self._quiet_ns = quiet_ns
        samples = [sample for sample in self._samples if sample.at > (began_ns + now) // 2]
        sample = _sample_of_one_place(samples, is_busy)
        self._line = innermost_user_frame(sample.stack) if sample else None

        if not self._is_unusually_long(quiet_ns):
            self._tell(None)
        elif not samples:
            # Native code holds the GIL. Asking py-spy takes a while, so it is done once.
            self._tell(self._record.standstill or self._make(began_ns, self._sample_from_outside(now), is_busy))
        elif sample is None or self._awaits_a_request(sample, self._blocked_when_quiet):
            self._tell(None)
        else:
            self._tell(self._make(began_ns, sample, is_busy))

    def end_pause(self) -> None:
        """Note that the job goes on, and remember for how long its line may hold it up."""
        pauses_ns = self._longest_pause_ns
        if self._line and (self._line in pauses_ns or len(pauses_ns) < _MAX_PAUSING_LINES):
            pauses_ns[self._line] = max(pauses_ns.get(self._line, 0), self._quiet_ns)
        self._began_ns = None
        self._line = None
        self._tell(None)

    def _is_unusually_long(self, quiet_ns: int) -> bool:
        has_stepped = self._slots[STEP] != self._job.first_step
        if quiet_ns < (_MIN_STANDSTILL_NS if has_stepped else _MIN_STANDSTILL_BEFORE_FIRST_STEP_NS):
            return False
        self._accounts.count()
        earlier_pause_ns = self._longest_pause_ns.get(self._line, 0) if self._line else 0
        return quiet_ns > max(self.long_step_ns, _EARLIER_PAUSES * earlier_pause_ns)

    def _sample_from_outside(self, now: int) -> StackSample | None:
        stack = self._process.stacks().get(self._slots[THREAD])
        return StackSample(self._slots[STEP], now, 0, 0, pack(stack), False) if stack else None

    def _make(self, began_ns: int, sample: StackSample | None, is_busy: bool) -> Standstill:
        standstill = Standstill(began_at=self._job.unix_seconds(began_ns), is_busy=is_busy)
        # A host waits for its GPU in many forms, and spins while it does.
        standstill.may_wait_for_peers = self._job.world_size > 1 and self._accounts.parser.on_device and is_busy
        if sample:
            named = self._accounts.sample_log.name(sample)
            standstill.where = named.spot.where
            standstill.location = named.spot.location
            standstill.may_wait_for_peers |= named.activity == "peers"
            standstill.waits_for_job = wait_in_frames(sample.stack) in ("queue", "lock", "thread", "process")
        return standstill

    def _tell(self, standstill: Standstill | None) -> None:
        has_changed = (standstill is None) != (self._record.standstill is None)
        has_grown = standstill is not None and self._quiet_ns > _GROWTH_THAT_IS_NEWS * self._told_ns
        self._record.standstill = standstill
        if has_changed or has_grown:
            self._told_ns = self._quiet_ns
            self._accounts.has_news = True


def _sample_of_one_place(samples: list[StackSample], is_busy: bool) -> StackSample | None:
    """Return a sample at the place where the thread stays, or None if it moves about or has ended.

    For a thread that waits, a place is a line. For one that runs it is a function, since an endless loop has several.
    """
    lines = [innermost_user_frame(sample.stack) if sample.stack else None for sample in samples]
    line, count = max(Counter(lines).items(), key=lambda pair: pair[1], default=(None, 0))
    if line is None:
        return None
    if is_busy:
        count = sum((other.file, other.function) == (line.file, line.function) for other in lines if other)
    return samples[lines.index(line)] if count >= _MIN_SHARE_OF_SAMPLES * len(samples) else None
