"""The monitor of one rank: when it counts steps, asks the job a question, and writes its record."""

from collections.abc import Callable

import msgspec

from profiler.records import journal
from profiler.records.journal import Entries, JournalReader
from profiler.records.journal_notes import (
    CaptureWanted,
    Collectives,
    DeviceIdentity,
    Ended,
    GroupTimeout,
    JobDescription,
    Message,
    Note,
    OptimizerSize,
    Question,
    StackSample,
)
from profiler.records.monitor_record import Call, standing
from profiler.watcher.accounts import Accounts
from profiler.watcher.arrivals import ArrivalLog
from profiler.watcher.control import Health
from profiler.watcher.gpus import GpuWatch
from profiler.watcher.hangs import Hangs
from profiler.watcher.job_process import Process
from profiler.watcher.memory import MemoryWatch
from profiler.watcher.progress import Suspensions
from profiler.watcher.record_files import RecordFiles, scalars_of

SECOND = 1_000_000_000
# Steps are counted in batches, which costs less, unless one of them may be news.
_COUNT_NS = 5 * SECOND
_UPLOAD_NS = 300 * SECOND
_FLUSHES_PER_SECOND = 32
# Reading the collectives holds the job up. All ranks do it at the same multiples of the time, and get the same steps.
_EARLY_READ_NS, _READ_NS, _EARLY_NS = 5 * SECOND, 30 * SECOND, 20 * SECOND
_ANSWER_NS = SECOND
_NOTICEABLE_READING_NS = 5_000_000


class Monitor:
    def __init__(
        self,
        job: JobDescription,
        reader: JournalReader,
        process: Process,
        suspensions: Suspensions,
        files: RecordFiles,
        send: Callable[[Message], bool],
    ) -> None:
        self._job, self._words, self._process, self._files, self._send = job, reader.words, process, files, send
        accounts = self._accounts = Accounts(job, reader, process, suspensions, send, files.earlier_record())
        self._record = accounts.record
        self._arrivals = ArrivalLog(job, accounts.log, accounts.places, accounts.device_work, process)
        self._hangs = Hangs(job, accounts, reader.words, process, suspensions, files, send)
        self._memory = MemoryWatch(job, self._record, process, send)
        self._flush_ns = max(job.monitor.flush_seconds, job.world_size / _FLUSHES_PER_SECOND) * SECOND
        self._flushed_at, self._uploaded_at = job.began_ns - self._flush_ns, job.began_ns
        self._record.flush_seconds = max(self._flush_ns, _UPLOAD_NS if job.monitor_destination else 0) / SECOND
        self._latest_sample: StackSample | None = None
        self._gpu: GpuWatch | None = None
        self._count_at = self._read_at = self._answer_due = 0

    def health(self, now: int) -> Health:
        hangs, places, words = self._hangs, self._accounts.places, self._words
        is_long = words[journal.STEP] == self._job.first_step or now - words[journal.STEP_BEGAN] > max(
            words[journal.SLOW_NS], SECOND
        )
        sample = self._latest_sample if is_long else None
        where = places.spot_of(sample).place if sample and sample.stack else None
        return Health(hangs.is_hanging, hangs.is_quiet, hangs.is_at_work, where)

    @property
    def awaits_an_answer(self) -> bool:
        return bool(self._answer_due) or self._hangs.awaits_an_answer

    @property
    def is_memory_rising_fast(self) -> bool:
        return self._memory.is_rising_fast

    def update(
        self, now: int, entries: Entries, notes: list[Note], ended: Ended | None, a_peer_is_at_work: bool
    ) -> list[Note]:
        """Take what is new in the journal. Returns the monitor's own wishes for captures."""
        accounts, stopping_ns = self._accounts, max(now - ended.at, 0) if ended and not ended.was_killed else 0
        now, self._hangs.a_peer_is_at_work = ended.at if ended else now, a_peer_is_at_work
        self._latest_sample = next(
            (note for note in reversed(notes) if isinstance(note, StackSample)), self._latest_sample
        )
        accounts.take(entries, notes)
        self._take_facts(notes)
        self._memory.update(now, self._words[journal.STEP], notes)
        accounts.has_news, self._memory.has_news = accounts.has_news or self._memory.has_news, False
        self._arrivals.wall_clock.observe(now)
        answers = [note for note in notes if isinstance(note, Collectives)]
        for answer in answers:
            if answer.reading_ns > _NOTICEABLE_READING_NS:
                accounts.slow_steps.disturbed_steps = range(answer.step - 1, answer.step + 3)
        if answers or ended or now > self._answer_due:
            self._answer_due = 0
        is_due = now - self._flushed_at >= self._flush_ns / (10 if accounts.has_news else 1)
        # While the job reads its collectives, it is not known yet which steps that holds up.
        if not self._answer_due and (answers or ended or is_due or now >= self._count_at or accounts.may_have_news):
            self._count_at = now + _COUNT_NS
            accounts.count()
            self._share_with_the_job()
        calls: list[Call] | None = None
        for answer in answers:
            own, has_new_arrivals = self._take_collectives(now, answer)
            calls = own if answer.is_standing else calls
            is_due |= has_new_arrivals and self._flush_ns <= self._job.monitor.flush_seconds * SECOND
        is_new_hang = self._hangs.update(now, notes, calls, is_over=ended is not None)
        if ended:
            self._end(ended, calls or [])
        else:
            self._ask_for_collectives_if_due(now)
        if ended or is_new_hang or (is_due and not self._files.is_busy):
            self._flush(now, stopping_ns, uploads=not ended and (is_new_hang or now - self._uploaded_at >= _UPLOAD_NS))
        wishes = {False: accounts.has_slowed, True: self._memory.wants_capture}
        accounts.has_slowed = self._memory.wants_capture = False
        step = self._words[journal.STEP]
        return [
            CaptureWanted("monitor", None, step, is_for_memory)
            for is_for_memory, is_wanted in wishes.items()
            if is_wanted and not ended
        ]

    def _take_facts(self, notes: list[Note]) -> None:
        for note in notes:
            match note:
                case DeviceIdentity(uuid) if self._gpu is None:
                    self._gpu = GpuWatch(uuid)
                case OptimizerSize(weights):
                    self._arrivals.optimizer_size = weights
                case GroupTimeout(seconds):
                    self._hangs.group_timeout = seconds

    def _share_with_the_job(self) -> None:
        """Its sampler looks more often at a step that is overdue."""
        accounts, words = self._accounts, self._words
        words[journal.NORMAL_NS] = int(accounts.pace.normal or 0)
        words[journal.SLOW_NS] = int(accounts.pace.threshold or 0)
        words[journal.SLOW_STEPS] = self._record.slow_step_count
        words[journal.SERVES_REQUESTS] = accounts.slow_steps.serves_requests

    def _ask_for_collectives_if_due(self, now: int) -> None:
        if self._job.world_size == 1 or now < self._read_at:
            return
        # A job with long steps has nothing to read at first, and looking costs nothing then.
        period = _EARLY_READ_NS if now - self._job.began_ns < _EARLY_NS or not self._record.arrivals else _READ_NS
        self._read_at = now + period - (now + self._job.unix_offset_ns) % period
        self._accounts.count()
        if self._arrivals.has_enough_steps() and self._send(Question("collectives")):
            self._answer_due = now + _ANSWER_NS

    def _take_collectives(self, now: int, answer: Collectives) -> tuple[list[Call], bool]:
        """Returns where the rank stands, and whether the record has new arrivals."""
        calls, whole_from = self._arrivals.calls_of(answer, now)
        if found := self._arrivals.take(now, answer, calls, whole_from):
            self._record.arrivals = [*self._record.arrivals[-1:], found]
        return standing(calls), found is not None

    def _end(self, ended: Ended, calls: list[Call]) -> None:
        record = self._record
        record.ended, record.was_killed, record.has_lost_a_peer = ended.reason, ended.was_killed, ended.has_lost_a_peer
        record.ending, record.failure = ended.ending, ended.failure
        if ended.ending in ("finished", "ended") and not ended.was_killed:
            self._hangs.note_script_end(ended.at)
        if ended.ending != "finished":
            self._accounts.add_incident(ended.reason, self._words[journal.STEP], calls)

    def _flush(self, now: int, stopping_ns: int, uploads: bool) -> None:
        accounts, record = self._accounts, self._record
        self._flushed_at, self._uploaded_at = now, now if uploads else self._uploaded_at
        record.step, record.written_at = self._words[journal.STEP], self._job.unix_seconds(now)
        accounts.prepare_writing(now, stopping_ns)
        self._memory.prepare_writing(now)
        record.gpu = (self._gpu and self._gpu.health) or record.gpu
        interval = accounts.tally.take_interval()
        scalars = scalars_of(interval, self._job.monitor.samples_per_step, accounts.memory) if interval else {}
        self._files.write_record(msgspec.json.encode(record), record.step, scalars, uploads)
