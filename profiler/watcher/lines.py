"""Add up the samples of a whole run by stack, for its costliest lines."""

import bisect

from profiler.records.journal_notes import LineSamples
from profiler.records.stack_times import StackTally, StackTimes

# This bounds the record's size. Between two records, the watcher keeps a few times as many.
_MAX_STACKS = 150
_MAX_STACKS_IN_MEMORY = 4 * _MAX_STACKS
# Until the loop has this many steps and samples, they are too few to show which of the earlier work it repeats.
_MIN_STEPS_OF_LOOP = 3
_MIN_SAMPLES_OF_LOOP = 20


class RunLines:
    """The time in each stack since the first step ended, and before that for the work which the loop repeats.

    So set-up is left out, but not a first rollout. Of a job that has no steps, all the time counts.
    """

    def __init__(self, earlier: StackTimes | None, counted_until_ns: int) -> None:
        """`earlier` is what a watcher before this one has counted, until that time."""
        self._counted_until_ns = counted_until_ns
        self.namesakes: list[str] = []
        self._before_loop = StackTally()
        self._loop = StackTally()
        self._loop_samples = 0
        if earlier:
            self.add_earlier(earlier)

    def add_earlier(self, earlier: StackTimes) -> None:
        self._loop.add_stored(earlier)
        self._loop_samples += sum(time.samples for time in earlier.times)

    def add(self, batch: LineSamples, first_step_end_ns: int | None, has_trained: bool) -> None:
        samples = batch.samples
        if batch.at + max(samples.after_ns, default=0) <= self._counted_until_ns:
            return
        count = len(samples.stack)
        early_count = count
        if first_step_end_ns is not None:
            early_count = bisect.bisect(samples.after_ns, first_step_end_ns - batch.at)
        self._loop_samples += count - early_count
        for tally, indexes in ((self._before_loop, range(early_count)), (self._loop, range(early_count, count))):
            if indexes:
                tally.add_samples(samples, indexes, has_trained)
            if len(tally) > _MAX_STACKS_IN_MEMORY:
                tally.shrink(_MAX_STACKS)

    def stored(self, steps: int) -> StackTimes:
        has_loop = steps >= _MIN_STEPS_OF_LOOP and self._loop_samples >= _MIN_SAMPLES_OF_LOOP
        tally = StackTally()
        tally.add_tally(self._loop)
        tally.add_tally(self._before_loop, only_at_known_lines=has_loop)
        tally.shrink(_MAX_STACKS)
        return tally.stored(self.namesakes)
