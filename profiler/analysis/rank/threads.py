"""Account for the threads that torch has not recorded, from their stack samples.

Torch records one thread, or in a capture of seconds none. Where the job's work is on the others, as in a server, each
sample at which the recorded thread waits is turned to a thread that works. All later passes then see that work.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from profiler.analysis.rank.causes import Causes
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.locator import StackSamples, on_trace_clock
from profiler.analysis.rank.rank_trace import RankTrace
from profiler.analysis.rank_summary import SampledThreads
from profiler.common.stacks import path_in_torch
from profiler.common.waits import RUNNING_STATES
from profiler.records.capture_notes import NO_STACK, Samples, ThreadSample
from profiler.trace import classify
from profiler.trace.table import Mask


@dataclass
class ThreadAccount:
    """The samples of a capture whose work is on threads that torch has not recorded."""

    trace: RankTrace
    sampled: StackSamples
    """Each is of a thread that works, if any does."""
    followed: list[ThreadSample]
    """What has taken the place of the recorded thread's waits."""

    def explain_gaps(self, causes: Causes, measured: Intervals) -> None:
        """Count the trace's gaps as computation where the samples show an unrecorded thread in operators."""
        sampled = self.sampled
        trace = self.trace
        is_unrecorded = np.full(sampled.count, trace.notes.is_samples_only)
        is_unrecorded[[other.sample for other in self.followed]] = True
        states = np.array(sampled.samples.state, str)
        # What a thread does inside a call of torch's is none of the user's Python, even while it has the GIL.
        is_in_operators = (states == "operators") | ((states == "python") & sampled.with_stack(self._ends_in_torch))
        gaps = causes.of("python")
        if not gaps.holds(sampled.at).any():
            causes.move(gaps, "python", "unknown")
            return
        # Beside a GPU, operators that leave it idle are being issued.
        cause = "small_ops" if trace.has_device else "compute"
        causes.move(self._time_of(is_unrecorded & is_in_operators, gaps), "python", cause)
        if not trace.notes.is_samples_only and (warning := self._describe_followed(measured)):
            causes.warnings.append(warning)

    def summarise(self, measured: Intervals) -> SampledThreads:
        sampled = self.sampled
        samples = sampled.samples
        weight = sampled.weight * measured.holds(sampled.at)
        states = np.array(samples.state, str)
        total_ns = max(int(weight.sum()), 1)
        others = [other for other in samples.other_threads if other.state in RUNNING_STATES]
        has_first_thread_worked = np.isin(states, RUNNING_STATES).sum() > len(self.followed)
        return SampledThreads(
            is_samples_only=self.trace.notes.is_samples_only,
            samples=int(np.count_nonzero(weight)),
            working_threads=_count_threads(self.followed + others) + int(has_first_thread_worked),
            operators_share=float(weight[states == "operators"].sum() / total_ns),
            python_share=float(weight[states == "python"].sum() / total_ns),
            steps_made=self.trace.notes.steps_made,
        )

    def _ends_in_torch(self, stack: int) -> bool:
        stacks = self.sampled.samples.stacks
        return 0 <= stack < len(stacks.frames) and bool(path_in_torch(stacks.files[stacks.frames[stack].file]))

    def _time_of(self, is_chosen: Mask, gaps: Intervals) -> Intervals:
        """Return the time that the chosen samples stand for. Only a sample inside a gap says what fills the gaps."""
        in_gaps = np.flatnonzero(gaps.holds(self.sampled.at))
        # A sample's own moment is included, or what is left of the gap would be placed by that sample.
        edges = np.append(gaps.start[0], self.sampled.at[in_gaps] + 1)
        edges[-1] = gaps.end[-1]
        return Intervals.covering(edges[:-1][is_chosen[in_gaps]], edges[1:][is_chosen[in_gaps]])

    def _describe_followed(self, measured: Intervals) -> str | None:
        sampled = self.sampled
        weight = sampled.weight * measured.holds(sampled.at)
        followed = [other for other in self.followed if weight[other.sample]]
        if not followed:
            return None
        share = weight[[other.sample for other in followed]].sum() / weight.sum()
        name, stack = Counter((other.name, other.stack) for other in followed).most_common(1)[0][0]
        thread_count = _count_threads(followed)
        threads = f"the thread {name}" if thread_count == 1 else f"{thread_count} other threads, such as {name}"
        spot = sampled.names.spot(stack)
        place = f", mostly at {spot.where}" if spot else ""
        return (
            f"For {share:.0%} of the time the work is on {threads}{place}. Torch records only the thread that begins a "
            "capture, so that time is counted from stack samples, and its operators are not in the trace."
        )


def follow_working_threads(trace: RankTrace, sampled: StackSamples) -> ThreadAccount | None:
    """Return the account of the unrecorded threads, or None if the recorded thread is the one that does the work."""
    samples = sampled.samples
    if not _has_whole_states(samples):
        return None
    working: defaultdict[int, list[ThreadSample]] = defaultdict(list)
    for other in samples.other_threads:
        is_recorded_thread_working = samples.state[other.sample] in RUNNING_STATES and samples.stack[other.sample] >= 0
        if other.state in RUNNING_STATES and not is_recorded_thread_working:
            working[other.sample].append(other)
    followed = [max(others, key=lambda other: other.state == "operators") for others in working.values()]

    if not (trace.notes.is_samples_only or trace.notes.thread_steps):
        # A thread that runs a model itself, such as a learner, is held up by the others. That is a wait, and stays one.
        runs_model = trace.has_backward or trace.table.name_flags(classify.is_layer).any()
        if runs_model or not any(sampled.names.runs_torch(other.stack) for other in followed):
            return None
    return ThreadAccount(trace, on_trace_clock(_swapped(samples, followed), trace.table), followed)


def _count_threads(samples: list[ThreadSample]) -> int:
    # A new thread often gets the id of one that has ended.
    return len({(sample.thread, sample.name) for sample in samples})


def _has_whole_states(samples: Samples) -> bool:
    """Return whether the samples say what the threads were doing. Those of earlier releases and damaged ones do not."""
    count = len(samples.stack)
    has_columns = count == len(samples.state) == len(samples.thread) == len(samples.kernel_share)
    return has_columns and all(0 <= other.sample < count for other in samples.other_threads)


def _swapped(samples: Samples, followed: list[ThreadSample]) -> Samples:
    """Return a copy in which these other threads have changed places with the recorded thread."""
    indexes = {other.sample for other in followed}
    followed_ids = set(map(id, followed))
    swapped = replace(
        samples,
        stack=list(samples.stack),
        # A thread that has ended has no stack, and does no work.
        state=[
            "other" if stack == NO_STACK else state for stack, state in zip(samples.stack, samples.state, strict=True)
        ],
        thread=list(samples.thread),
        kernel_share=list(samples.kernel_share),
        other_threads=[other for other in samples.other_threads if id(other) not in followed_ids],
        loader_waits=[wait for wait in samples.loader_waits if wait.sample not in indexes],
        waited_for=[wait for wait in samples.waited_for if wait.sample not in indexes],
        # The other threads do the job's work here, and are not in its way.
        busy_threads=[],
    )
    for other in followed:
        swapped.stack[other.sample] = other.stack
        swapped.state[other.sample] = other.state
        swapped.thread[other.sample] = other.thread
        swapped.kernel_share[other.sample] = other.kernel_share
    return swapped
