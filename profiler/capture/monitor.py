"""
Subscribes to the probes and the sampler, and answers the watcher's questions.

What a process did before start(), and which job it belongs to.
"""

import contextlib
import os
import random
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from threading import get_ident
from time import monotonic_ns

from profiler.capture import devices
from profiler.capture.clock import StepClock
from profiler.capture.collectors.collectives import CollectiveCalls, PeerWaits
from profiler.capture.collectors.compile import CompileLog
from profiler.capture.collectors.device_times import DeviceFacts, DeviceTimes
from profiler.capture.collectors.phases import time_phases
from profiler.capture.private.distributed import shortest_group_timeout
from profiler.capture.private.exit_and_fork import forget_in_child
from profiler.capture.private.threads import all_threads, current_frames, kernel_id, namesakes, own_frame, stack_of
from profiler.capture.probes.torch_calls import before_each_step, stepping_optimizer
from profiler.capture.sampler import Sample, StackReader, sample_stacks
from profiler.common import host
from profiler.common.stacks import Stack, is_user_code, name_line, pack, waits_for_requests
from profiler.common.units import printable
from profiler.records import journal_notes as notes
from profiler.records.attempt import Launch, Spent
from profiler.records.journal import (
    NORMAL_NS,
    SERVES_REQUESTS,
    SLOW_NS,
    SLOW_STEPS,
    STEP,
    STEP_BEGAN,
    THREAD,
    JournalReader,
    JournalWriter,
)
from profiler.watcher.accounts import Accounts
from profiler.watcher.activities import Activity, doing_at_startup
from profiler.watcher.job_process import Process
from profiler.watcher.progress import Suspensions

_SAMPLE_NS, _MAX_PARTS = 25_000_000, 30


class StartupSampler:
    """Under `profiler run`, from the import of torch until start()."""

    def __init__(self, on_sample: Callable[[str | None], None]) -> None:
        """`on_sample` is given the place, on the sampler's thread."""
        self.times = Counter[Activity]()
        self._thread, self._on_sample = get_ident(), on_sample
        self._began = self._sampled_at = _process.imported_ns = time.monotonic_ns()
        self.close = sample_stacks(self, self._began + _SAMPLE_NS)
        _process.sampler = self

    def when_due(self, reader: StackReader, late_ns: int) -> int:
        sample = reader.read(self._thread, late_ns)
        doing = doing_at_startup(sample.stack, name_line)
        if doing in self.times or len(self.times) < 10 * _MAX_PARTS:
            self.times[doing] += sample.at - self._sampled_at
        self._sampled_at = sample.at
        self._on_sample(doing.where)
        return sample.at + max(_SAMPLE_NS, (sample.at - self._began) // 100)


class _Process:
    def __init__(self) -> None:
        self.imported_ns = time.monotonic_ns()
        """Torch has been imported by then."""
        self.sampler: StartupSampler | None = None
        self.has_started = False


def time_before_start() -> list[Spent]:
    """Only a process's first profiler has any. In a notebook, that time is the user's and not the job's."""
    has_started, _process.has_started = _process.has_started, True
    sampler, _process.sampler = _process.sampler, None
    if sampler:
        sampler.close()
    if has_started or "ipykernel" in sys.modules or hasattr(sys, "ps1"):
        return []
    whole = _seconds_alive()
    since_import = min((time.monotonic_ns() - _process.imported_ns) / 1e9, whole)
    sampled = [
        Spent(one.activity, ns / 1e9, one.where, one.detail)
        for one, ns in (sampler.times if sampler else Counter()).most_common(_MAX_PARTS)
    ]
    rest = max(since_import - sum(part.seconds for part in sampled), 0)
    return [
        Spent("startup", whole - since_import, detail="imports"),
        *sampled,
        Spent("startup", rest, None if sampler else _before(stack_of(own_frame()))),
    ]


def _before(stack: Stack) -> str | None:
    return next((f"before {name_line(frame)}" for frame in reversed(stack) if is_user_code(frame.file)), None)


def _seconds_alive() -> float:
    with contextlib.suppress(OSError, ValueError, IndexError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        return max(time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK"), 0)
    return 0.0


def describe_launch() -> Launch:
    variable = os.environ.get
    torchrun = variable("TORCHELASTIC_RUN_ID")
    if torchrun == "none":  # Without --rdzv-id, the name of torchrun's own folder is all that its attempts share.
        torchrun = Path(variable("TORCHELASTIC_ERROR_FILE", "")).parent.parent.parent.name
    counts = (variable(name, "") for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))
    return Launch(
        script=printable(os.path.basename(next(iter(sys.argv), ""))),
        job_id=printable(variable("SLURM_JOB_ID") or torchrun or "")[:200] or None,
        restarts=sum(int(count) for count in counts if count.isdecimal() and len(count) < 7),
    )


def _forget() -> None:
    global _process
    _process = _Process()


_process = _Process()
forget_in_child(_forget)


MS = 1_000_000
# Each sample takes the GIL from the job for a moment. So the sampler mostly just looks whether the job keeps its pace.
# It samples more often in the first seconds, while steps are slower than normal, and most often once a step is overdue.
_LOOK_NS, _CALM_SAMPLE_NS, _EAGER_SAMPLE_NS, _OVERDUE_SAMPLE_NS = 100 * MS, 300 * MS, 40 * MS, 5 * MS
_FIRST_SECONDS_NS, _SLOWER = 5000 * MS, 1.25
_SLOW_FACTS_NS = 2000 * MS
# metrics() reads no further back than this, however long ago it was last called.
_ENTRIES_FOR_METRICS = 16_384


class MonitorRecorder:
    def __init__(self, job: notes.JobDescription, journal: JournalWriter, clock: StepClock) -> None:
        self._job, self._journal, self._words, self._clock = job, journal, journal.words, clock
        self._device = devices.accelerator()
        self._device_facts = DeviceFacts(self._device, journal.add_note)
        self._device_times = DeviceTimes(self._device, self._device_facts, journal.write, journal.words)
        self._timeout: float | None = None
        self._last_metrics: dict[str, float] | None = None
        self._compile_log = CompileLog()
        self._jitter = random.Random(job.rank)
        self._sampled_at, self._looked = job.began_ns, (job.began_ns, job.first_step, job.began_ns)
        self._sample_at = self._slow_facts_at = self._modules = 0
        self._metrics_lock, self._reader = threading.RLock(), JournalReader(journal)
        self._accounts = Accounts(job, self._reader, Process(), Suspensions(), send=lambda _: None)
        clock.number_of, clock.write = journal.number_of, journal.write
        self._waits = PeerWaits(journal.words, job.rank)
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(self._waits.close)
        self._subscriptions.callback(time_phases(clock))
        self._calls = CollectiveCalls(job.rank) if job.world_size > 1 else None
        if self._calls:
            self._subscriptions.callback(self._calls.close)
        if self._calls and self._device:
            self._subscriptions.callback(before_each_step("Counting the optimizer's weights", self._note_optimizer))
        self._subscriptions.callback(sample_stacks(self, monotonic_ns() + _OVERDUE_SAMPLE_NS))

    def when_due(self, reader: StackReader, late_ns: int) -> int:
        """On the sampler's thread."""
        now, words = monotonic_ns(), self._words
        step, began, normal = words[STEP], words[STEP_BEGAN], words[NORMAL_NS]
        (looked_at, step_before, began_before), self._looked = self._looked, (now, step, began)
        elapsed = now - began
        # However long a step is, its samples must still show whether it makes progress.
        spread = min(elapsed, int(self._job.hang_seconds(self._timeout) * 1e9))
        is_overdue = normal and elapsed > _SLOWER * normal and 2 * elapsed > words[SLOW_NS]
        is_slower = step > step_before and began - began_before > _SLOWER * normal * (step - step_before)
        is_eager = is_overdue or is_slower or not normal or now - self._job.began_ns < _FIRST_SECONDS_NS
        if is_eager or now >= self._sample_at:
            sample = reader.read(words[THREAD], late_ns)
            # A sample that was taken because the job is slow does not stand for the time before it was.
            since = now - (looked_at if is_eager else self._sampled_at)
            self._sampled_at, self._sample_at = now, now + _CALM_SAMPLE_NS - _LOOK_NS // 2
            self._journal.add_note(self._note_of(sample, since, elapsed))
            self._note_slow_facts(now)
            if is_overdue and not (words[SERVES_REQUESTS] and _waits_for_requests(sample)):
                return now + max(_OVERDUE_SAMPLE_NS, normal // 5, spread // 25)
        calm = min(max(_LOOK_NS, 3 * normal), _CALM_SAMPLE_NS)
        usual = max(_EAGER_SAMPLE_NS if is_eager else calm, normal // 5, spread // 10)
        return now + int(usual * (0.5 + self._jitter.random()))

    def answer(self, about: str) -> None:
        if about == "stacks":
            with contextlib.closing(StackReader()) as reader:
                sample = self._note_of(reader.read(self._words[THREAD], late_ns=0), 0, 0)
            self._journal.add_note(notes.AllStacks(sample, _all_stacks()))
        else:
            self._journal.add_note(self._collectives(is_standing=about == "standing"))

    def repeat_notes(self) -> None:
        self._modules, self._slow_facts_at, self._timeout = 0, 0, None
        self._device_facts.repeat()

    def metrics(self) -> dict[str, float]:
        """Worked out here, and only when asked, so that they hold the step that has just ended."""
        with self._metrics_lock:
            return self._work_out_metrics() if self._last_metrics is None else dict(self._last_metrics)

    def keep_last_metrics(self) -> None:
        """Before the journal is closed."""
        with self._metrics_lock:
            self._last_metrics = self.metrics()

    def _work_out_metrics(self) -> dict[str, float]:
        self._accounts.take(self._reader.entries()[-_ENTRIES_FOR_METRICS:], self._reader.notes())
        self._accounts.count()
        figures = self._accounts.log.figures()
        sizes = {"host": host.resident_bytes(), "device": self._device_facts.memory().allocated_bytes}
        return {
            "step": self._clock.step,
            "slow_steps": max(self._words[SLOW_STEPS], self._accounts.record.slow_step_count),
            **figures,
            **{f"memory/{name}_mb": size / 1e6 for name, size in sizes.items() if size is not None},
        }

    def close(self) -> None:
        self.unsubscribe()
        self._device_times.close()
        self._note_slow_facts(self._slow_facts_at)
        if self._device:
            self._journal.add_note(self._device_facts.memory())
        if self._calls and not devices.is_capturing_graph():
            self.answer("standing")

    def leave_in_child(self) -> None:
        self.unsubscribe()
        self._device_times.leave_in_child()

    def unsubscribe(self) -> None:
        self._subscriptions.close()
        self._clock.write = None

    def _note_optimizer(self, _: object) -> None:
        if optimizer := stepping_optimizer():
            self._device_facts.note_optimizer(optimizer)

    def _note_of(self, sample: Sample, since_ns: int, elapsed_ns: int) -> notes.StackSample:
        """Its stack is that of the worker or the thread that holds the step up, if there is one."""
        is_held_up = sample.rival is not None and sample.rival.held_up_ns > since_ns / 2 > 0
        stack = (sample.loader and sample.loader.stack) or (sample.rival_stack if is_held_up else sample.stack)
        in_step = max(min(since_ns, elapsed_ns), 0)
        return notes.StackSample(self._clock.step, sample.at, since_ns, in_step, pack(stack), sample.loader is not None)

    def _note_slow_facts(self, now: int) -> None:
        if self._device and not self._device_times.is_following and self._device.is_initialized():
            self._device_times.is_following = True
            self._clock.write = self._clock.write and self._device_times.write
        if now < self._slow_facts_at:
            return
        self._slow_facts_at = now + _SLOW_FACTS_NS
        # A job may shorten it once it has started up.
        if self._calls and (timeout := shortest_group_timeout()) and timeout != self._timeout:
            self._timeout = timeout
            self._journal.add_note(notes.GroupTimeout(timeout))
        if (self._compile_log.update() or not self._modules) and (history := self._compile_log.history()):
            self._journal.add_note(notes.Compiled(history))
        if self._modules != len(sys.modules):
            self._modules = len(sys.modules)
            self._journal.add_note(notes.Namesakes(namesakes()))

    def _collectives(self, is_standing: bool) -> notes.Collectives:
        step, began, calls = self._clock.step, monotonic_ns(), self._calls
        recorders = [] if calls is None else calls.from_recorder() if is_standing else calls.of_latest_steps()
        messages, has_lost_messages = self._waits.messages()
        return notes.Collectives(
            step=step,
            at=began,
            reading_ns=monotonic_ns() - began,
            native_thread=next(
                (kernel_id(one) for one in threading.enumerate() if one.ident == self._words[THREAD]), 0
            ),
            recorded=[calls for calls, _ in recorders],
            has_lost_calls=[has_lost for _, has_lost in recorders],
            messages=messages,
            has_lost_messages=has_lost_messages,
            waits=list(self._waits.waits.copy()),
            is_standing=is_standing,
        )


def _waits_for_requests(sample: Sample) -> bool:
    return not sample.stack or any(waits_for_requests(frame.file) for frame in sample.stack[-2:])


def _all_stacks() -> str:
    names = {thread.ident: thread.name for thread in all_threads()}
    stacks = []
    for ident, frame in current_frames().items():
        lines = traceback.format_list([(one.file, one.line or 0, one.function, None) for one in stack_of(frame)])
        stacks.append(f"Thread {names.get(ident, ident)}:\n{''.join(lines)}")
    return "\n".join(stacks).encode(errors="replace")[: 1 << 19].decode(errors="ignore")
