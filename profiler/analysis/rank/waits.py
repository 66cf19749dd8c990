"""Tell from the stack samples in which gaps between operators the thread was blocked, for what, and for whom."""

import functools
import re
from collections import Counter, defaultdict
from typing import cast

import numpy as np

from profiler.analysis.lines import HeldUpBy
from profiler.analysis.rank.intervals import Intervals, has_any_between, last_at_or_before
from profiler.analysis.rank.locator import StackSamples
from profiler.analysis.rank.rank_trace import LONG_STRETCH_NS, RankTrace
from profiler.analysis.rank_summary import Wait
from profiler.common.stacks import Location, Stack
from profiler.common.waits import RUNNING_STATES, WaitKind, is_in_blocking_function, wait_in_frames
from profiler.records.capture_notes import NO_STACK, WaitedFor
from profiler.trace.table import Ints, Mask

# A thread cannot block and wake up again in much less than this.
_MIN_WAIT_NS = 100_000
# A wait for the GIL or a page fault looks like these, unless its frames say more. So one sample of them shows nothing.
_UNCERTAIN_KINDS: tuple[WaitKind, ...] = ("lock", "file", "other")
# A process that does not train may be waiting for its next request in these.
_KINDS_OF_IDLE_SERVER: tuple[WaitKind, ...] = ("queue", "socket", "lock", "process")
# In these, as `FILE:FUNCTION`, a process waits for something that it has asked for itself. Other functions of
# multiprocessing and of Ray are at the bottom of every stack in the processes that they start.
_CLIENT_CALL = re.compile(
    r".*/(http/client|subprocess)\.py:|.*-packages/(httpcore|urllib3|redis|psycopg|pymongo)/"
    r"|.*/(multiprocessing/(pool|process)|ray/_private/worker)\.py:(get|wait|next|join)$"
)
# A holder is named if it was seen in this share of a line's wait.
_MIN_HOLDER_SHARE = 0.3
# A thread that works in this share of the samples at which nobody waits for it never gets ahead of the job.
_ALWAYS_BUSY_SHARE = 0.8
_MIN_SAMPLES_OUTSIDE_WAITS = 3


class SampledWaits:
    """What each sample shows the thread to be waiting for. The arrays have one entry for each sample."""

    def __init__(self, trace: RankTrace, sampled: StackSamples) -> None:
        self._trace = trace
        self._sampled = sampled
        self._at = sampled.at
        self._user_files = sampled.samples.stacks.user_files()
        self.is_training = trace.has_backward
        self._stack_of = functools.cache(self._read_stack)
        self._holders = {wait.sample: wait for wait in sampled.samples.waited_for}
        self._other_threads = defaultdict(list)
        for other in sampled.samples.other_threads:
            self._other_threads[other.sample].append(other)
        self._kinds = self._read_kinds()

    def time_by_cause(self, gaps: Intervals) -> dict[str, Intervals]:
        """Return the parts of the gaps between operators in which the thread was blocked, by their cause."""
        causes = np.array([self._cause_of(sample) for sample in range(self._sampled.count)], str)
        is_certain = np.array([kind not in _UNCERTAIN_KINDS for kind in self._kinds], bool)
        gaps = gaps.where(gaps.lengths >= _MIN_WAIT_NS)
        is_in_long_gap = gaps.where(gaps.lengths >= LONG_STRETCH_NS).holds(self._at)
        times = {}
        for cause in sorted(set(causes.tolist()) - {""}):
            is_chosen = (causes == cause) & (is_certain | is_in_long_gap)
            times[cause] = self._around_samples(gaps, is_chosen) | self._gaps_like_sampled(gaps, is_chosen)
        return times

    def describe(self, samples: Ints) -> Wait | None:
        """Return what these samples of one line mostly wait for, and who holds them up."""
        weight = self._sampled.weight
        ns_by_kind = Counter[WaitKind]()
        for sample in samples.tolist():
            if kind := self._kinds[sample]:
                ns_by_kind[kind] += int(weight[sample])
        if not ns_by_kind:
            return None
        wait = Wait(ns_by_kind.most_common(1)[0][0])
        held = [self._holders[sample] for sample in samples.tolist() if sample in self._holders]
        if held and sum(weight[holder.sample] for holder in held) >= _MIN_HOLDER_SHARE * ns_by_kind.total():
            name = Counter(holder.name for holder in held).most_common(1)[0][0]
            held = [holder for holder in held if holder.name == name]
            wait.held_up_by = self._place_of_holder(name, held)
            wait.is_holder_always_busy = self._is_always_busy(held)
        return wait

    def _read_stack(self, number: int) -> Stack:
        stacks = self._sampled.samples.stacks
        return stacks.stack(number) if 0 <= number < len(stacks.frames) else []

    def _read_kinds(self) -> list[WaitKind | None]:
        samples = self._sampled.samples
        stacks = list(map(self._stack_of, samples.stack))
        # These tell without a state too, which a trace from before 0.8 does not have.
        kinds = [wait_in_frames(stack) if is_in_blocking_function(stack) else None for stack in stacks]
        if len(samples.state) != len(stacks):
            return kinds
        short_of_gil = {thread.sample for thread in samples.busy_threads if thread.held_up_ns > 0}
        counts = Counter(zip(samples.stack, samples.state, strict=True))
        for sample, state in enumerate(samples.state):
            if state in RUNNING_STATES:
                continue
            is_certain = state not in _UNCERTAIN_KINDS or sample in self._holders or wait_in_frames(stacks[sample])
            is_repeated = counts[samples.stack[sample], state] > 1
            if is_certain or (is_repeated and sample not in short_of_gil):
                kinds[sample] = cast(WaitKind, state)
        return kinds

    def _cause_of(self, sample: int) -> str:
        """Return the cause of a sample's wait, or "" if it shows none that is not explained in another way."""
        kind = self._kinds[sample]
        stack = int(self._sampled.stack[sample])
        names = self._sampled.names
        if kind is None or names.is_in_our_step(stack) or names.starts_or_ends_workers(stack):
            return ""
        if kind == "loader":
            return "data_loading"
        if kind == "gpu":
            return "host_sync" if self._trace.has_device else "unknown"
        return "idle" if self._waits_for_request(sample, kind) else "waiting"

    def _waits_for_request(self, sample: int, kind: WaitKind) -> bool:
        """Return whether a process that does not train waits for input that none of the job's own work holds up."""
        if self.is_training or kind not in _KINDS_OF_IDLE_SERVER:
            return False
        stack = self._stack_of(int(self._sampled.stack[sample]))
        if any(_CLIENT_CALL.match(f"{frame.file}:{frame.function}") for frame in stack):
            return False
        holder = self._holders.get(sample)
        if holder is None or holder.stack == NO_STACK or wait_in_frames(self._stack_of(holder.stack)):
            return True
        # A thread that sleeps until it hands on the next request is no slow producer.
        others = self._other_threads[sample]
        return any(other.stack == holder.stack and other.state not in RUNNING_STATES for other in others)

    def _around_samples(self, gaps: Intervals, is_chosen: Mask) -> Intervals:
        """Return the moments of the gaps at which the nearest sample in the same gap is a chosen one."""
        is_inside = gaps.holds(self._at)
        at = self._at[is_inside]
        gap = last_at_or_before(gaps.start, at)
        start = gaps.start[gap]
        end = gaps.end[gap]
        has_next = np.flatnonzero(gap[1:] == gap[:-1])
        middle = (at[has_next] + at[has_next + 1] + 1) // 2
        end[has_next] = middle
        start[has_next + 1] = middle
        return Intervals.covering(start[is_chosen[is_inside]], end[is_chosen[is_inside]])

    def _gaps_like_sampled(self, gaps: Intervals, is_chosen: Mask) -> Intervals:
        """Return the gaps without a sample that lie between the same two operators as gaps with mostly chosen ones."""
        trace = self._trace
        is_inside = gaps.holds(self._at)
        if not len(trace.top_operators) or not is_inside.any():
            return Intervals.none()
        starts = trace.host_start(trace.top_operators)
        order = np.argsort(starts, kind="stable")
        names = np.concatenate([[-1], trace.host.name[trace.top_operators[order]], [-1]]).astype(np.int64)
        following = np.searchsorted(starts[order], gaps.start, "right")
        neighbours = names[following] * (len(trace.table.names) + 1) + names[following + 1]
        distinct, kind_of_gap = np.unique(neighbours, return_inverse=True)
        kind_of_sample = kind_of_gap[last_at_or_before(gaps.start, self._at[is_inside])]
        chosen = np.bincount(kind_of_sample, is_chosen[is_inside], len(distinct))
        is_mostly_chosen = 2 * chosen > np.bincount(kind_of_sample, minlength=len(distinct))
        return gaps.where(is_mostly_chosen[kind_of_gap] & ~has_any_between(self._at, gaps.start, gaps.end))

    def _place_of_holder(self, name: str, held: list[WaitedFor]) -> HeldUpBy:
        """Name the holder's costliest line in its costliest function."""
        spots = [spot for holder in held if (spot := self._sampled.names.spot(holder.stack))]
        if not spots:
            return HeldUpBy(name, None, None)
        function = Counter(spot.function for spot in spots).most_common(1)[0][0]
        spot = Counter(spot for spot in spots if spot.function == function).most_common(1)[0][0]
        return HeldUpBy(name, spot.where, spot.location)

    def _is_always_busy(self, held: list[WaitedFor]) -> bool:
        """Return whether the holder is a thread that also works whenever the job does. Processes are not seen then."""
        functions = {self._outermost_function(holder.stack) for holder in held} - {None}
        working = [sample for sample, kind in enumerate(self._kinds) if kind is None]
        busy_count = 0
        for sample in working:
            busy_count += any(
                self._outermost_function(other.stack) in functions and other.state not in ("queue", "lock", "thread")
                for other in self._other_threads[sample]
            )
        return len(working) >= _MIN_SAMPLES_OUTSIDE_WAITS and busy_count >= _ALWAYS_BUSY_SHARE * len(working)

    def _outermost_function(self, stack: int) -> Location | None:
        """Return the outermost of the user's functions in a stack, which tells one thread's work from another's."""
        for frame in self._stack_of(stack):
            if frame.file in self._user_files:
                return Location(frame.file, None, frame.function)
        return None
