"""Subscribes to the probes and the sampler, and answers the watcher's questions."""

import contextlib
import random
import sys
import threading
import traceback
from time import monotonic_ns

from profiler import host_memory
from profiler.capture import devices
from profiler.capture.clock import StepClock
from profiler.capture.monitor.device_times import DeviceTimes
from profiler.capture.monitor.peer_waits import PeerWaits
from profiler.capture.monitor.phases import time_phases
from profiler.capture.process.frames import current_frames, namesakes
from profiler.capture.process.threads import kernel_id
from profiler.capture.sampling.sampler import Sample, StackReader, sample_stacks
from profiler.capture.torch_compat.flight_recorder import recorded_calls
from profiler.logs import log
from profiler.store import journal_notes as notes
from profiler.store.journal import (
    NORMAL_NS,
    SERVES_REQUESTS,
    SLOW_NS,
    SLOW_STEPS,
    STEP_BEGAN,
    THREAD,
    JournalReader,
    JournalWriter,
)
from profiler.user_code import waits_for_requests
from profiler.watcher.accounts import Accounts
from profiler.watcher.job_process import Process
from profiler.watcher.suspensions import Suspensions

MS = 1_000_000
# Each sample takes the GIL from the job for a moment, so they are rare until a step is overdue.
_OVERDUE_SAMPLE_NS, _LEAST_SAMPLE_NS, _MOST_SAMPLE_NS = 5 * MS, 50 * MS, 300 * MS
_SLOW_FACTS_NS = 2000 * MS
# metrics() reads no further back than this, however long ago it was last called.
_ENTRIES_FOR_METRICS = 16_384


class MonitorRecorder:
    def __init__(self, job: notes.JobDescription, journal: JournalWriter, clock: StepClock) -> None:
        self._job, self._journal, self._words, self._clock = job, journal, journal.words, clock
        self._device, self._device_times = devices.accelerator(), DeviceTimes(journal.write, journal.words)
        self._jitter = random.Random(job.rank)
        self._sampled_at, self._slow_facts_at, self._modules = monotonic_ns(), 0, 0
        self._metrics_lock, self._reader = threading.RLock(), JournalReader(journal)
        self._accounts = Accounts(job, self._reader, Process(), Suspensions(0), send=lambda _: None)
        clock.number_of, clock.write = journal.number_of, journal.write
        self._waits = PeerWaits(journal.words, job.rank)
        self._subscriptions = contextlib.ExitStack()
        self._subscriptions.callback(self._waits.close)
        self._subscriptions.callback(time_phases(clock))
        self._subscriptions.callback(sample_stacks(self, self._sampled_at + _OVERDUE_SAMPLE_NS))

    @property
    def thread(self) -> int:
        return self._words[THREAD]

    def take(self, sample: Sample) -> int:
        """On the sampler's thread. Every step is sampled, since what made one slow may be over once it is overdue."""
        now, words = sample.at, self._words
        elapsed, since, self._sampled_at = now - words[STEP_BEGAN], now - self._sampled_at, now
        self._journal.add_note(self._note_of(sample, since, elapsed))
        if self._device and not self._device_times.is_following:
            self._follow_device()
        if now >= self._slow_facts_at:
            self._slow_facts_at = now + _SLOW_FACTS_NS
            self._note_slow_facts()
        normal = words[NORMAL_NS]
        if not normal:
            return now + max(_LEAST_SAMPLE_NS // 2, elapsed // 10)
        is_idle = words[SERVES_REQUESTS] and all(waits_for_requests(one.file) for one in sample.stack[-2:-1])
        if elapsed > max(0.5 * words[SLOW_NS], 1.25 * normal) and not is_idle:
            return now + max(_OVERDUE_SAMPLE_NS, normal // 5, elapsed // 25)
        usual = max(min(3 * normal, _MOST_SAMPLE_NS), _LEAST_SAMPLE_NS, normal // 5, elapsed // 10)
        return now + int(usual * self._jitter.uniform(0.5, 1.5))

    def answer(self, about: str) -> None:
        if about == "stacks":
            with contextlib.closing(StackReader()) as reader:
                sample = self._note_of(reader.read(self.thread, late_ns=0), 0, 0)
            self._journal.add_note(notes.AllStacks(sample, _all_stacks()))
        else:
            self._journal.add_note(self._collectives())

    def repeat_notes(self) -> None:
        self._modules = self._slow_facts_at = 0

    def metrics(self) -> dict[str, float]:
        """Worked out here, and only when asked, so that they hold the step that has just ended."""
        with self._metrics_lock:
            self._accounts.take(self._reader.entries()[-_ENTRIES_FOR_METRICS:], self._reader.notes())
            self._accounts.count()
            figures = self._accounts.log.figures()
        sizes = {"host": host_memory.resident_bytes(), "device": self._device_memory().allocated_bytes}
        return {
            "step": self._clock.step,
            "slow_steps": max(self._words[SLOW_STEPS], self._accounts.record.slow_step_count),
            **figures,
            **{f"memory/{name}_mb": size / 1e6 for name, size in sizes.items() if size is not None},
        }

    def close(self) -> None:
        self.unsubscribe()
        self._device_times.read_last_events()
        self._note_slow_facts()
        if self._job.world_size > 1:
            self.answer("collectives")

    def unsubscribe(self) -> None:
        self._subscriptions.close()
        self._clock.write = None

    def _note_of(self, sample: Sample, since_ns: int, elapsed_ns: int) -> notes.StackSample:
        """Its stack is that of the worker or the thread that holds the step up, if there is one."""
        is_held_up = sample.rival is not None and sample.rival.held_up_ns > since_ns / 2 > 0
        stack = (sample.loader and sample.loader.stack) or (sample.rival_stack if is_held_up else sample.stack)
        in_step = max(min(since_ns, elapsed_ns), 0)
        return notes.StackSample(self._clock.step, sample.at, since_ns, in_step, stack, sample.loader is not None)

    def _follow_device(self) -> None:
        if (index := devices.device_in_use(self._device)) is not None:
            self._device_times.follow(self._device, index)
            self._clock.write = self._clock.write and self._device_times.write
            self._slow_facts_at = 0

    def _note_slow_facts(self) -> None:
        if self._device:
            self._journal.add_note(self._device_memory())
        if self._modules != len(sys.modules):
            self._modules = len(sys.modules)
            self._journal.add_note(notes.Namesakes(namesakes()))

    def _device_memory(self) -> notes.DeviceMemory:
        # An allocator that the job has plugged in keeps no statistics, and raises.
        with contextlib.suppress(RuntimeError):
            return notes.DeviceMemory(devices.allocated_bytes(self._device), devices.spare_bytes(self._device))
        return notes.DeviceMemory(None, None)

    def _collectives(self) -> notes.Collectives:
        step, began, recorders = self._clock.step, monotonic_ns(), []
        try:
            recorders = recorded_calls()
        except Exception:  # The rest of the record must still be written. Analysis says what is missing.
            log.debug("Torch's flight recorder could not be read.", exc_info=True)
        messages, has_lost_messages = self._waits.messages()
        return notes.Collectives(
            step=step,
            reading_ns=monotonic_ns() - began,
            native_thread=next((kernel_id(one) for one in threading.enumerate() if one.ident == self.thread), 0),
            recorded=[calls for calls, _ in recorders],
            has_lost_calls=[has_lost for _, has_lost in recorders],
            messages=messages,
            has_lost_messages=has_lost_messages,
            waits=list(self._waits.waits.copy()),
        )


def _all_stacks() -> str:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    stacks = [
        f"Thread {names.get(ident, ident)}:\n{''.join(traceback.format_stack(frame))}"
        for ident, frame in current_frames().items()
    ]
    return "\n".join(stacks).encode(errors="replace")[: 1 << 19].decode(errors="ignore")
