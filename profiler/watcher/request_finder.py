"""Find a server's requests in the journal, by each kind of evidence that there is, and tell whether the job serves any.

The job writes its handlers itself. Where it has seen none, a request lasts until its step from the same thread's first
span, from its first call of the model, or from its step before. All times are nanoseconds on the monotonic clock.
"""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from profiler.common.stacks import Stack
from profiler.records.journal import (
    FORWARD,
    GC,
    PHASE_BEGINS,
    REQUEST_ENDS,
    REQUEST_INPUT,
    SPAN_PREFIX,
    STEP_BEGINS,
    TIMER,
    Entries,
)
from profiler.records.journal_notes import StackSample
from profiler.records.monitor_record import REQUEST_SCOPES, RequestScope
from profiler.watcher.activities import activity_of
from profiler.watcher.steps import Span

REQUEST = np.dtype([(column, "<i8") for column in ("began", "ended", "thread", "step", "steps", "input_size")])
"""`step` is the last of its `steps`, and `thread` has made it. `input_size` is 0 where it is not known."""
RequestRows = NDArray[np.void]

# Steps are on several threads once the thread has changed this often. A warm-up on the main thread changes it once.
_MIN_THREAD_CHANGES = 4
# One thread serves requests if it has been seen to wait for one in this many steps, and in this share of those sampled.
_MIN_IDLE_STEPS = 4
_MIN_IDLE_SHARE = 0.05
# A wait below these files is for the job's own processes, or for a download, and not for a client.
_NOT_A_CLIENT = ("/multiprocessing/", "/subprocess.py", "/http/client.py")
# They are looked for in this many of the innermost frames, since a spawned server has some of them further out.
_WAIT_FRAMES = 4
# A job that has shown no sign of serving within this many steps is not parsed until it does, which spares the watcher.
_MAX_STEPS_IN_DOUBT = 2000
# These bound the watcher's memory.
_MAX_THREADS = 1024
_MAX_SPANS = 64
_MAX_INPUT_SIZES = 4096
_MAX_COLLECTIONS = 2048

_COLUMNS = ("kind", "name", "step", "thread", "at", "value")
_Row = tuple[int, int, int, int, int]


@dataclass(slots=True)
class _ThreadWork:
    """What a thread has done since its latest step."""

    stepped_ns: int = 0
    step: int = 0
    had_span: bool = False
    """Its latest step has been given a request by a span."""
    model_called_ns: int = 0
    spans: list[Span] = field(default_factory=list)


class RequestFinder:
    """Turns entries into requests. The same step can be part of one request in each scope."""

    def __init__(self, first_step: int, name_of: Callable[[int], str]) -> None:
        self.collections: deque[Span] = deque(maxlen=_MAX_COLLECTIONS)
        """The latest garbage collections, on any thread."""
        self._name_of = name_of
        self._work_by_thread: dict[int, _ThreadWork] = {}
        self._input_sizes: dict[int, int] = {}
        self._latest_thread = 0
        self._thread_changes = 0
        self._steps = 0
        self._sampled_steps = 0
        self._idle_steps = 0
        self._latest_sampled_step = first_step
        self._latest_idle_step = first_step

    @property
    def steps_on_several_threads(self) -> bool:
        return self._thread_changes >= _MIN_THREAD_CHANGES

    @property
    def waits_between_steps(self) -> bool:
        return self._idle_steps >= max(_MIN_IDLE_STEPS, _MIN_IDLE_SHARE * self._sampled_steps)

    def take_sample(self, sample: StackSample) -> None:
        if sample.step > self._latest_sampled_step:
            self._latest_sampled_step = sample.step
            self._sampled_steps += 1
        if sample.step > self._latest_idle_step and _awaits_a_client(sample.stack):
            self._latest_idle_step = sample.step
            self._idle_steps += 1

    def find(self, entries: Entries) -> dict[RequestScope, RequestRows]:
        """Return the requests that have ended in these entries, by their scope."""
        kinds = entries["kind"]
        step_threads = entries["thread"][kinds == STEP_BEGINS]
        if len(step_threads):
            self._thread_changes += int(np.count_nonzero(np.diff(step_threads, prepend=self._latest_thread)))
            self._latest_thread = int(step_threads[-1])
        is_in_doubt = self._steps < _MAX_STEPS_IN_DOUBT
        self._steps += len(step_threads)
        has_handlers = (kinds == REQUEST_ENDS).any()
        if not (is_in_doubt or has_handlers or self.steps_on_several_threads or self.waits_between_steps):
            self._work_by_thread.clear()
            return {}

        found: defaultdict[RequestScope, list[_Row]] = defaultdict(list)
        for entry in zip(*(entries[column].tolist() for column in _COLUMNS), strict=True):
            self._take_entry(found, *entry)
        sizes = self._input_sizes
        requests = {}
        for scope, rows in found.items():
            requests[scope] = np.array([(*row, sizes.get(row[3], 0)) for row in rows], REQUEST)
        if "handed_on" in requests:
            requests["handed_on"]["input_size"] = 0  # The size of a batch is not that of a request in it.
        self._input_sizes = dict(list(sizes.items())[-_MAX_INPUT_SIZES:])
        return requests

    def _take_entry(
        self, found: dict[RequestScope, list[_Row]], kind: int, name: int, step: int, thread: int, at: int, value: int
    ) -> None:
        # On a GPU, a step's or a phase's `value` is the host's time, and `at` is the time at which the GPU came there.
        if kind == STEP_BEGINS:
            self._end_step(found, step - 1, thread, host_ns=value or at, ended_ns=at)
        elif kind == REQUEST_ENDS:
            steps, scope_index = divmod(name, len(REQUEST_SCOPES))
            found[REQUEST_SCOPES[scope_index]].append((at - value, at, thread, step, steps))
        elif kind == REQUEST_INPUT:
            self._input_sizes[step] = value
        elif kind == PHASE_BEGINS and name == FORWARD:
            work = self._work_of(thread)
            work.model_called_ns = work.model_called_ns or value or at
        elif kind == TIMER and name == GC:
            self.collections.append((at - value, at))
        elif kind == TIMER and self._name_of(name).startswith(SPAN_PREFIX):
            spans = self._work_of(thread).spans
            # An outer span ends last, and so takes the last place.
            del spans[_MAX_SPANS - 1 :]
            spans.append((at - value, at))

    def _work_of(self, thread: int) -> _ThreadWork:
        if thread not in self._work_by_thread:
            if len(self._work_by_thread) >= _MAX_THREADS:
                del self._work_by_thread[next(iter(self._work_by_thread))]
            self._work_by_thread[thread] = _ThreadWork()
        return self._work_by_thread[thread]

    def _end_step(
        self, found: dict[RequestScope, list[_Row]], step: int, thread: int, host_ns: int, ended_ns: int
    ) -> None:
        work = self._work_of(thread)
        starts_ns = []
        for start_ns, end_ns in work.spans:
            # A span in which step() was called ends just after that step, and belongs to it.
            is_around_step_before = start_ns < work.stepped_ns and end_ns - work.stepped_ns < host_ns - end_ns
            if is_around_step_before and not work.had_span:
                found["span"].append((start_ns, end_ns, thread, work.step, 1))
                work.had_span = True
            elif not is_around_step_before and end_ns <= host_ns:
                starts_ns.append(start_ns)

        if starts_ns:
            began_ns = min(*starts_ns, work.model_called_ns or ended_ns)
            found["span"].append((began_ns, ended_ns, thread, step, 1))
        if work.model_called_ns:
            found["model"].append((work.model_called_ns, ended_ns, thread, step, 1))
        if work.stepped_ns:
            found["step"].append((work.stepped_ns, ended_ns, thread, step, 1))
        # On a GPU a step's entry comes late, after the spans of the next request.
        later_spans = [span for span in work.spans if span[1] > host_ns]
        self._work_by_thread[thread] = _ThreadWork(host_ns, step, had_span=bool(starts_ns), spans=later_spans)


def _awaits_a_client(stack: Stack) -> bool:
    """Return whether the thread of the latest step waits on a socket, a queue or an event loop, or has ended."""
    if not stack:
        return True
    if activity_of(stack, has_peers=False, has_trained=False) != "idle":
        return False
    return not any(part in frame.file for frame in stack[-_WAIT_FRAMES:] for part in _NOT_A_CLIENT)
