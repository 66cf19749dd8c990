"""The monitor's part inside the job. It only gathers facts, and the watcher process judges them.

`MonitorRecorder` writes phases, stack samples and a few slowly changing facts in the journal from start() on, and
answers the watcher's questions.
"""

import contextlib
import random
import sys
import threading
import traceback
from time import monotonic_ns

from profiler.capture import devices
from profiler.capture.clock import StepClock
from profiler.capture.collectors.collectives import CollectiveCalls, PeerWaits
from profiler.capture.collectors.compile import CompileLog
from profiler.capture.collectors.device_times import DeviceFacts, DeviceTimes
from profiler.capture.collectors.phases import time_phases
from profiler.capture.collectors.requests import RequestEdges
from profiler.capture.collectors.stack_samples import LineSampler
from profiler.capture.private.distributed import shortest_group_timeout
from profiler.capture.private.threads import (
    all_threads,
    current_frames,
    kernel_thread_id,
    stack_of,
    user_files_with_shared_names,
)
from profiler.capture.probes.torch_calls import before_each_optimizer_step, stepping_optimizer
from profiler.capture.sampler import Sample, StackReader, sample_stacks
from profiler.common import host
from profiler.common.stacks import pack, waits_for_requests
from profiler.records import journal_notes as notes
from profiler.records.capture_notes import Samples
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
from profiler.watcher.job_process import Process
from profiler.watcher.progress import Suspensions

_MS = 1_000_000

# Each sample takes the GIL from the job for a moment. So while the job is calm, the sampler mostly just checks that it
# keeps its pace: after a few normal steps, but no more often than this.
_MIN_CHECK_INTERVAL_NS = 100 * _MS
_NORMAL_STEPS_PER_CHECK = 3
_CALM_SAMPLE_INTERVAL_NS = 300 * _MS
# A check that comes this little before a calm sample is due takes it.
_EARLY_SAMPLE_NS = _MIN_CHECK_INTERVAL_NS // 2
# It samples more often in the first seconds and while steps are slower than normal.
_EAGER_SAMPLE_INTERVAL_NS = 40 * _MS
_EAGER_START_NS = 5000 * _MS
# It samples most often once a step is overdue.
_OVERDUE_SAMPLE_INTERVAL_NS = 5 * _MS
# Steps are slower than normal beyond this many times the normal length. The current step is overdue if it has also
# taken more than this share of the length at which the watcher calls it slow.
_SLOWER_THAN_NORMAL = 1.25
_OVERDUE_SHARE_OF_SLOW_STEP = 0.5
# Long steps need few samples. The interval is at least the normal step's length, and the current step's length so far,
# divided by these numbers.
_MAX_SAMPLES_PER_NORMAL_STEP = 5
_MAX_SAMPLES_PER_ELAPSED_TIME = 10
_MAX_SAMPLES_PER_ELAPSED_TIME_IF_OVERDUE = 25
# Uneven intervals keep the samples from falling into step with the job. Each is between this factor and one more.
_MIN_JITTER_FACTOR = 0.5

# A sample shows another thread's stack if that thread has held the step up for more than this share of its time.
_MIN_HELD_UP_SHARE = 0.5
# A server's wait for requests is looked for in this many of the innermost frames.
_FRAMES_OF_A_WAIT = 2
# How often the facts that change slowly are read, such as the process groups' timeout and compilations.
_SLOW_FACTS_INTERVAL_NS = 2000 * _MS
# metrics() reads no further back than this, however long ago it was last called.
_MAX_ENTRIES_FOR_METRICS = 16_384
# The text of all threads' stacks is cut to this size, so that it fits in the journal.
_MAX_ALL_STACKS_BYTES = 1 << 19


class MonitorRecorder:
    """Writes what the monitor needs in the journal, from start() until `close`."""

    def __init__(self, job: notes.JobDescription, journal: JournalWriter, clock: StepClock) -> None:
        self._job = job
        self._journal = journal
        self._slots = journal.slots
        self._clock = clock

        self._device = devices.accelerator()
        self._device_facts = DeviceFacts(self._device, journal.add_note)
        self._device_times = DeviceTimes(self._device, self._device_facts, journal.write, journal.slots)

        # These say which slowly changing facts the journal has.
        self._group_timeout: float | None = None
        self._compile_log = CompileLog()
        self._module_count = 0
        self._slow_facts_due_ns = 0

        # These decide when to sample.
        self._jitter = random.Random(job.rank)
        self._last_sample_ns = job.began_ns
        self._calm_sample_due_ns = 0
        self._last_check_ns = job.began_ns
        self._step_at_last_check = job.first_step
        self._step_began_ns_at_last_check = job.began_ns

        # For metrics(), the job keeps accounts like the watcher's, from the same journal.
        self._metrics_lock = threading.RLock()
        self._final_metrics: dict[str, float] | None = None
        self._reader = JournalReader(journal)
        self._accounts = Accounts(job, self._reader, Process(), Suspensions(), send=lambda _: None)

        clock.number_of = journal.number_of
        clock.write = journal.write
        self._peer_waits = PeerWaits(journal.slots, job.rank)
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(self._peer_waits.close)
        self._subscriptions.callback(time_phases(clock))
        self._subscriptions.callback(RequestEdges(clock, journal.write).close)
        self._collective_calls = CollectiveCalls(job.rank) if job.world_size > 1 else None
        if self._collective_calls:
            self._subscriptions.callback(self._collective_calls.close)
        if self._collective_calls and self._device:
            self._subscriptions.callback(
                before_each_optimizer_step("Counting the optimizer's weights", self._note_optimizer)
            )
        self._subscriptions.callback(sample_stacks(self, monotonic_ns() + _OVERDUE_SAMPLE_INTERVAL_NS))
        self._line_sampler = LineSampler(
            lambda: self._slots[THREAD],
            self._note_lines,
            backward_waits_for_peers=job.world_size > 1 and not self._device,
        )
        self._subscriptions.callback(self._line_sampler.end)

    # Sampling

    def when_due(self, reader: StackReader, late_ns: int) -> int:
        """Check the job's pace, take a sample if one is wanted, and return when to be called again.

        This runs on the sampler's thread.
        """
        now_ns = monotonic_ns()
        slots = self._slots
        step = slots[STEP]
        step_began_ns = slots[STEP_BEGAN]
        normal_ns = slots[NORMAL_NS]  # This is 0 until the watcher knows how long a normal step takes.
        elapsed_ns = now_ns - step_began_ns

        last_check_ns = self._last_check_ns
        finished_steps = step - self._step_at_last_check
        finished_steps_ns = step_began_ns - self._step_began_ns_at_last_check
        self._last_check_ns = now_ns
        self._step_at_last_check = step
        self._step_began_ns_at_last_check = step_began_ns

        is_overdue = self._is_overdue(elapsed_ns, normal_ns)
        were_steps_slower = finished_steps > 0 and finished_steps_ns > _SLOWER_THAN_NORMAL * normal_ns * finished_steps
        is_starting = not normal_ns or now_ns - self._job.began_ns < _EAGER_START_NS
        is_eager = is_overdue or were_steps_slower or is_starting
        # The interval grows with the step. But however long that is, its samples must show whether it makes progress.
        capped_elapsed_ns = min(elapsed_ns, int(self._job.hang_seconds(self._group_timeout) * 1e9))

        if is_eager or now_ns >= self._calm_sample_due_ns:
            sample = reader.read(slots[THREAD], late_ns)
            # A sample that was taken because the job is slow does not stand for the time before it was.
            weight_ns = now_ns - (last_check_ns if is_eager else self._last_sample_ns)
            self._last_sample_ns = now_ns
            self._calm_sample_due_ns = now_ns + _CALM_SAMPLE_INTERVAL_NS - _EARLY_SAMPLE_NS
            self._journal.add_note(self._note_of_sample(sample, weight_ns, elapsed_ns))
            self._follow_device_once_used()
            self._note_slow_facts(now_ns)
            if is_overdue and not self._is_idle_server(sample):
                reader.next_call_samples = True
                return now_ns + _overdue_interval_ns(normal_ns, capped_elapsed_ns)

        interval_ns = _usual_interval_ns(normal_ns, capped_elapsed_ns, is_eager)
        due_ns = now_ns + int(interval_ns * (_MIN_JITTER_FACTOR + self._jitter.random()))
        reader.next_call_samples = is_eager or due_ns >= self._calm_sample_due_ns
        return due_ns

    def _is_overdue(self, elapsed_ns: int, normal_ns: int) -> bool:
        """Return whether the current step is on its way to being a slow one."""
        if not normal_ns or elapsed_ns <= _SLOWER_THAN_NORMAL * normal_ns:
            return False
        return elapsed_ns > _OVERDUE_SHARE_OF_SLOW_STEP * self._slots[SLOW_NS]

    def _is_idle_server(self, sample: Sample) -> bool:
        """Return whether the job serves requests, and its step is only long because it waits for the next."""
        if not self._slots[SERVES_REQUESTS]:
            return False
        if not sample.stack:
            return True  # The thread of the last request has ended.
        return any(waits_for_requests(frame.file) for frame in sample.stack[-_FRAMES_OF_A_WAIT:])

    def _note_of_sample(self, sample: Sample, weight_ns: int, elapsed_ns: int) -> notes.StackSample:
        """Return the journal's note for a sample that stands for `weight_ns`, taken `elapsed_ns` into its step.

        Its stack is that of the DataLoader worker or the thread that holds the step up, if there is one.
        """
        held_up_ns = sample.gil_holder.held_up_ns if sample.gil_holder else 0
        if sample.loader and sample.loader.stack:
            stack = sample.loader.stack
        elif weight_ns > 0 and held_up_ns > weight_ns * _MIN_HELD_UP_SHARE:
            stack = sample.gil_holder_stack
        else:
            stack = sample.stack
        in_step_ns = max(min(weight_ns, elapsed_ns), 0)
        waits_for_loader = sample.loader is not None
        return notes.StackSample(self._clock.step, sample.at, weight_ns, in_step_ns, pack(stack), waits_for_loader)

    def _note_lines(self, began_ns: int, samples: Samples) -> None:
        self._journal.add_note(notes.LineSamples(began_ns, samples))

    # Facts that change slowly

    def _follow_device_once_used(self) -> None:
        """Once the job has initialised its GPU, write entries with the time at which the GPU reaches them."""
        if self._device and not self._device_times.is_following and self._device.is_initialized():
            self._device_times.is_following = True
            if self._clock.write:  # It is None once the monitor has stopped, and must stay so.
                self._clock.write = self._device_times.write

    def _note_slow_facts(self, now_ns: int) -> None:
        """Write those facts in the journal that have changed, unless they were read only a moment ago."""
        if now_ns < self._slow_facts_due_ns:
            return
        self._slow_facts_due_ns = now_ns + _SLOW_FACTS_INTERVAL_NS

        if self._collective_calls:
            # A job may shorten its timeout once it has started up.
            timeout = shortest_group_timeout()
            if timeout and timeout != self._group_timeout:
                self._group_timeout = timeout
                self._journal.add_note(notes.GroupTimeout(timeout))

        has_compiled_more = self._compile_log.update()
        is_first_for_this_watcher = self._module_count == 0
        if has_compiled_more or is_first_for_this_watcher:
            history = self._compile_log.history()
            if history:
                self._journal.add_note(notes.Compiled(history))

        # Only an import can add a file that shares its name with another.
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            self._journal.add_note(notes.Namesakes(user_files_with_shared_names()))

    def _note_optimizer(self, _: object) -> None:
        if optimizer := stepping_optimizer():
            self._device_facts.note_optimizer(optimizer)

    def repeat_notes(self) -> None:
        """Have all facts written again, for a watcher that has been restarted."""
        self._module_count = 0
        self._slow_facts_due_ns = 0
        self._group_timeout = None
        self._device_facts.repeat()

    # The watcher's questions

    def answer(self, about: notes.QuestionTopic) -> None:
        """Write the answer to one of the watcher's questions in the journal."""
        if about == "stacks":
            with contextlib.closing(StackReader()) as reader:
                sample = reader.read(self._slots[THREAD], late_ns=0)
                sample_note = self._note_of_sample(sample, weight_ns=0, elapsed_ns=0)
            self._journal.add_note(notes.AllStacks(sample_note, _format_all_stacks()))
        else:
            self._journal.add_note(self._read_collectives(is_standing=about == "standing"))

    def _read_collectives(self, is_standing: bool) -> notes.Collectives:
        """Return the rank's latest collectives. Only with `is_standing` is it sure to say which have finished."""
        step = self._clock.step
        began_ns = monotonic_ns()
        if self._collective_calls is None:
            flight_records = []
        elif is_standing:
            flight_records = self._collective_calls.from_recorder()
        else:
            flight_records = self._collective_calls.of_latest_steps()
        messages, has_lost_messages = self._peer_waits.messages()
        return notes.Collectives(
            step=step,
            at=began_ns,
            reading_ns=monotonic_ns() - began_ns,
            native_thread=self._native_id_of_stepping_thread(),
            recorded=[calls for calls, _ in flight_records],
            has_lost_calls=[has_lost_calls for _, has_lost_calls in flight_records],
            messages=messages,
            has_lost_messages=has_lost_messages,
            waits=list(self._peer_waits.waits.copy()),
            is_standing=is_standing,
        )

    def _native_id_of_stepping_thread(self) -> int:
        """Return the kernel's id of the thread that stepped last, or 0 if it has ended."""
        for thread in threading.enumerate():
            if thread.ident == self._slots[THREAD]:
                return kernel_thread_id(thread)
        return 0

    # Profiler.metrics()

    def metrics(self) -> dict[str, float]:
        """Return the current figures. They are worked out here, when asked, so that they hold the step just ended."""
        with self._metrics_lock:
            if self._final_metrics is not None:
                return dict(self._final_metrics)
            return self._work_out_metrics()

    def keep_final_metrics(self) -> None:
        """Work the figures out a last time, so that `metrics` still answers once the journal is closed."""
        with self._metrics_lock:
            self._final_metrics = self.metrics()

    def _work_out_metrics(self) -> dict[str, float]:
        # The lines are no part of the figures, and adding them up would cost the job time.
        new_notes: list[notes.Note] = [note for note in self._reader.notes() if not isinstance(note, notes.LineSamples)]
        self._accounts.take(self._reader.entries()[-_MAX_ENTRIES_FOR_METRICS:], new_notes)
        self._accounts.count()
        step_figures = self._accounts.log.figures() | self._accounts.requests.figures()
        host_bytes = host.resident_bytes()
        device_bytes = self._device_facts.memory().allocated_bytes
        metrics: dict[str, float] = {
            "step": self._clock.step,
            "slow_steps": max(self._slots[SLOW_STEPS], self._accounts.record.slow_step_count),
            **step_figures,
            "memory/host_mb": host_bytes / 1e6,
        }
        if device_bytes is not None:
            metrics["memory/device_mb"] = device_bytes / 1e6
        return metrics

    # Stopping

    def close(self) -> None:
        """Stop recording, and write the last state of each fact in the journal."""
        self._unsubscribe()
        self._line_sampler.hand_on_batch()
        self._device_times.close()
        self._follow_device_once_used()
        self._note_slow_facts(self._slow_facts_due_ns)  # This makes them due.
        if self._device:
            self._journal.add_note(self._device_facts.memory())
        if self._collective_calls and not devices.is_capturing_graph():
            self.answer("standing")

    def leave_in_child(self) -> None:
        """Stop recording in the child of a fork, without a write to the parent's journal."""
        self._unsubscribe()
        self._device_times.leave_in_child()

    def _unsubscribe(self) -> None:
        self._subscriptions.close()
        self._clock.write = None


def _overdue_interval_ns(normal_ns: int, elapsed_ns: int) -> int:
    """Return the time until the next sample of an overdue step."""
    return max(
        _OVERDUE_SAMPLE_INTERVAL_NS,
        normal_ns // _MAX_SAMPLES_PER_NORMAL_STEP,
        elapsed_ns // _MAX_SAMPLES_PER_ELAPSED_TIME_IF_OVERDUE,
    )


def _usual_interval_ns(normal_ns: int, elapsed_ns: int, is_eager: bool) -> int:
    """Return the mean time until the next check of the job's pace."""
    if is_eager:
        shortest_ns = _EAGER_SAMPLE_INTERVAL_NS
    else:
        shortest_ns = min(max(_MIN_CHECK_INTERVAL_NS, _NORMAL_STEPS_PER_CHECK * normal_ns), _CALM_SAMPLE_INTERVAL_NS)
    return max(shortest_ns, normal_ns // _MAX_SAMPLES_PER_NORMAL_STEP, elapsed_ns // _MAX_SAMPLES_PER_ELAPSED_TIME)


def _format_all_stacks() -> str:
    """Return the stacks of all threads, as a traceback prints them."""
    thread_names = {thread.ident: thread.name for thread in all_threads()}
    sections = []
    for thread_id, frame in current_frames().items():
        rows = [(location.file, location.line or 0, location.function, None) for location in stack_of(frame)]
        lines = "".join(traceback.format_list(rows))
        sections.append(f"Thread {thread_names.get(thread_id, thread_id)}:\n{lines}")
    encoded = "\n".join(sections).encode(errors="replace")
    return encoded[:_MAX_ALL_STACKS_BYTES].decode(errors="ignore")
