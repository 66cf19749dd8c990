"""The monitor of one rank: when it counts steps, asks the job a question, and writes its record."""

from collections.abc import Callable

import msgspec

from profiler.records import journal
from profiler.records.collective_calls import standing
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
from profiler.records.monitor_record import Call
from profiler.watcher.accounts import Accounts
from profiler.watcher.arrivals import ArrivalLog
from profiler.watcher.control import Health
from profiler.watcher.gpus import GpuWatch
from profiler.watcher.hangs import HangWatch
from profiler.watcher.job_process import Process
from profiler.watcher.memory import MemoryWatch
from profiler.watcher.progress import Suspensions
from profiler.watcher.record_files import RecordFiles, tensorboard_scalars

_SECOND_NS = 1_000_000_000
# Steps are counted in batches, which costs less, unless one of them may be news.
_COUNT_INTERVAL_NS = 5 * _SECOND_NS
_UPLOAD_INTERVAL_NS = 300 * _SECOND_NS
# All ranks of a job together write their records no more often than this.
_MAX_FLUSHES_PER_SECOND = 32
# A record with news is written this many times as soon.
_NEWS_SPEEDUP = 10
# The status names the rank's line once its step is slow, and has lasted this long.
_MIN_OVERDUE_NS = _SECOND_NS

# Reading the collectives holds the job up. All ranks do it at the same multiples of the time, and get the same steps.
_READ_INTERVAL_NS = 30 * _SECOND_NS
# They are read more often early in the job, and until the record has arrivals.
_EARLY_READ_INTERVAL_NS = 5 * _SECOND_NS
_EARLY_NS = 20 * _SECOND_NS
_ANSWER_TIMEOUT_NS = _SECOND_NS
# A reading that takes longer than this may have made the steps around it slow.
_NOTICEABLE_READING_NS = 5_000_000
_DISTURBED_STEPS_BEFORE = 1
_DISTURBED_STEPS_AFTER = 2


class Monitor:
    """Runs the parts of the monitor each time that the watcher has read the journal."""

    def __init__(
        self,
        job: JobDescription,
        reader: JournalReader,
        process: Process,
        suspensions: Suspensions,
        files: RecordFiles,
        send: Callable[[Message], bool],
    ) -> None:
        self._job = job
        self._slots = reader.slots
        self._files = files
        self._send = send
        accounts = Accounts(job, reader, process, suspensions, send, files.earlier_record())
        self._accounts = accounts
        self._record = accounts.record
        self._arrivals = ArrivalLog(
            job, accounts.parser, accounts.log, accounts.sample_log, accounts.device_work, process
        )
        self._hangs = HangWatch(job, accounts, reader.slots, process, suspensions, files, send)
        self._memory = MemoryWatch(job, self._record, process, send)
        self._gpu: GpuWatch | None = None
        self._latest_sample: StackSample | None = None

        self._flush_interval_ns = max(job.monitor.flush_seconds, job.world_size / _MAX_FLUSHES_PER_SECOND) * _SECOND_NS
        # A reader of the uploaded record sees it change only with each upload.
        upload_interval_ns = _UPLOAD_INTERVAL_NS if job.monitor_destination else 0
        self._record.flush_seconds = max(self._flush_interval_ns, upload_interval_ns) / _SECOND_NS
        self._flushed_ns = job.began_ns - self._flush_interval_ns
        self._uploaded_ns = job.began_ns
        self._next_count_ns = 0
        self._next_read_ns = 0
        self._answer_deadline_ns: int | None = None
        """Set while the job has been asked for its collectives, and has not answered."""

    @property
    def awaits_an_answer(self) -> bool:
        return self._answer_deadline_ns is not None or self._hangs.awaits_an_answer

    @property
    def is_memory_rising_fast(self) -> bool:
        return self._memory.is_rising_fast

    def health(self, now: int) -> Health:
        """Return what the rank's status should say. It has a line only at start-up and in a step that is overdue."""
        slots = self._slots
        is_starting = slots[journal.STEP] == self._job.first_step
        is_overdue = now - slots[journal.STEP_BEGAN] > max(slots[journal.SLOW_NS], _MIN_OVERDUE_NS)
        sample = self._latest_sample
        where = None
        location = None
        if (is_starting or is_overdue) and sample and sample.stack:
            stack = self._accounts.sample_log.name(sample)
            where = stack.where_with_caller
            location = stack.spot.location
        return Health(self._hangs.is_hanging, self._hangs.is_quiet, self._hangs.is_at_work, where, location)

    def update(
        self, now: int, entries: Entries, notes: list[Note], ended: Ended | None, a_peer_is_at_work: bool
    ) -> list[Note]:
        """Take what is new in the journal, and return the monitor's own requests for captures."""
        stopping_ns = 0
        if ended:
            if not ended.was_killed:
                stopping_ns = max(now - ended.at, 0)
            now = ended.at
        self._hangs.a_peer_is_at_work = a_peer_is_at_work
        answers = self._take_reading(now, entries, notes)

        deadline_ns = self._answer_deadline_ns
        if deadline_ns is not None and (answers or ended or now > deadline_ns):
            self._answer_deadline_ns = None
        is_flush_due = self._is_flush_due(now)
        is_count_due = answers or ended or is_flush_due or now >= self._next_count_ns or self._accounts.may_have_news
        # While the job reads its collectives, it is not known yet which steps that holds up.
        if is_count_due and self._answer_deadline_ns is None:
            self._count_steps(now)
            if self._accounts.requests.judge(now, has_ended=ended is not None):
                self._accounts.wants_capture = True
                self._accounts.has_news = True

        standing_calls, has_new_arrivals = self._take_collectives(now, answers)
        # New arrivals are written at once, unless the job has so many ranks that they must write less often.
        if has_new_arrivals and self._flush_interval_ns <= self._job.monitor.flush_seconds * _SECOND_NS:
            is_flush_due = True
        is_new_hang = self._hangs.update(now, notes, standing_calls, has_ended=ended is not None)

        if ended:
            self._note_end(ended, standing_calls or [])
            self._flush(now, stopping_ns, uploads=False)
            return []
        self._ask_for_collectives_if_due(now)
        if is_new_hang or (is_flush_due and not self._files.is_busy):
            self._flush(now, stopping_ns, uploads=is_new_hang or now - self._uploaded_ns >= _UPLOAD_INTERVAL_NS)
        return self._take_capture_requests()

    def _take_reading(self, now: int, entries: Entries, notes: list[Note]) -> list[Collectives]:
        """Hand the entries and notes to the parts that keep them, and return the answers about collectives."""
        self._accounts.take(entries, notes)
        answers = []
        for note in notes:
            match note:
                case StackSample():
                    self._latest_sample = note
                case DeviceIdentity(uuid) if self._gpu is None:
                    self._gpu = GpuWatch(uuid)
                case OptimizerSize(weights):
                    self._arrivals.optimizer_size = weights
                case GroupTimeout(seconds):
                    self._hangs.group_timeout = seconds
                case Collectives():
                    answers.append(note)
                    self._note_disturbance(note)
        self._memory.update(now, self._slots[journal.STEP], notes)
        if self._memory.has_news:
            self._accounts.has_news = True
            self._memory.has_news = False
        self._arrivals.unix_clock.observe(now)
        return answers

    def _note_disturbance(self, answer: Collectives) -> None:
        if answer.reading_ns > _NOTICEABLE_READING_NS:
            first_step = answer.step - _DISTURBED_STEPS_BEFORE
            last_step = answer.step + _DISTURBED_STEPS_AFTER
            self._accounts.slow_steps.disturbed_steps = range(first_step, last_step + 1)

    def _is_flush_due(self, now: int) -> bool:
        interval_ns = self._flush_interval_ns
        if self._accounts.has_news:
            interval_ns /= _NEWS_SPEEDUP
        return now - self._flushed_ns >= interval_ns

    def _count_steps(self, now: int) -> None:
        """Count the new steps, and share the pace with the job, whose sampler looks more often at an overdue step."""
        accounts = self._accounts
        self._next_count_ns = now + _COUNT_INTERVAL_NS
        accounts.count()
        self._slots[journal.NORMAL_NS] = int(accounts.pace.normal_ns or 0)
        self._slots[journal.SLOW_NS] = int(accounts.pace.slow_ns or 0)
        self._slots[journal.SLOW_STEPS] = self._record.slow_step_count
        self._slots[journal.SERVES_REQUESTS] = accounts.slow_steps.serves_requests

    def _ask_for_collectives_if_due(self, now: int) -> None:
        if self._job.world_size == 1 or now < self._next_read_ns:
            return
        # A job with long steps has nothing to read at first, and looking costs nothing then.
        is_early = now - self._job.began_ns < _EARLY_NS or not self._record.arrivals
        interval_ns = _EARLY_READ_INTERVAL_NS if is_early else _READ_INTERVAL_NS
        self._next_read_ns = now + interval_ns - (now + self._job.unix_offset_ns) % interval_ns
        self._accounts.count()
        if self._arrivals.has_enough_steps() and self._send(Question("collectives")):
            self._answer_deadline_ns = now + _ANSWER_TIMEOUT_NS

    def _take_collectives(self, now: int, answers: list[Collectives]) -> tuple[list[Call] | None, bool]:
        """Return where the rank stands, if an answer says so, and whether the record has new arrivals."""
        standing_calls = None
        has_new_arrivals = False
        for answer in answers:
            calls, complete_from = self._arrivals.calls_of(answer, now)
            arrivals = self._arrivals.take(now, answer, calls, complete_from)
            if arrivals:
                # The ones before stay too, since another rank's record may not have the latest yet.
                self._record.arrivals = [*self._record.arrivals[-1:], arrivals]
                has_new_arrivals = True
            if answer.is_standing:
                standing_calls = standing(calls)
        return standing_calls, has_new_arrivals

    def _take_capture_requests(self) -> list[Note]:
        step = self._slots[journal.STEP]
        requests: list[Note] = []
        if self._accounts.wants_capture:
            requests.append(CaptureWanted("monitor", None, step))
        if self._memory.wants_capture:
            requests.append(CaptureWanted("monitor", None, step, is_for_memory=True))
        self._accounts.wants_capture = False
        self._memory.wants_capture = False
        return requests

    def _note_end(self, ended: Ended, calls: list[Call]) -> None:
        record = self._record
        record.ended = ended.reason
        record.was_killed = ended.was_killed
        record.got_sigterm = ended.got_sigterm
        record.has_lost_a_peer = ended.has_lost_a_peer
        record.ending = ended.ending
        record.failure = ended.failure
        if ended.ending in ("finished", "ended") and not ended.was_killed:
            self._hangs.note_script_end(ended.at)
        if ended.ending != "finished":
            self._accounts.add_incident(ended.reason, self._slots[journal.STEP], calls)

    def _flush(self, now: int, stopping_ns: int, uploads: bool) -> None:
        accounts = self._accounts
        record = self._record
        self._flushed_ns = now
        if uploads:
            self._uploaded_ns = now
        record.step = self._slots[journal.STEP]
        record.written_at = self._job.unix_seconds(now)
        accounts.prepare_writing(now, stopping_ns)
        self._memory.prepare_writing(now)
        if self._gpu and self._gpu.health:
            record.gpu = self._gpu.health

        timers = accounts.tally.take_interval()
        scalars = {}
        if timers:
            samples_per_step = self._job.monitor.samples_per_step
            scalars = tensorboard_scalars(timers, samples_per_step, accounts.host_bytes, accounts.device_bytes)
            scalars |= accounts.requests.figures()
        self._files.write_record(msgspec.json.encode(record), record.step, scalars, uploads)
