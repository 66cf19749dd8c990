"""What the samples say of the trace's gaps: another thread was at work, or a DataLoader was starting."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from profiler.analysis.rank.causes import Causes
from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.sampled import Sampled
from profiler.store.samples import BusyThread

_WORTH_A_WARNING = 0.1


def explain_gaps(causes: Causes, sampled: Sampled, measured: Intervals, starved_share: float) -> None:
    busy = sampled.samples.busy_threads
    held = [one for one in busy if one.held_up_ns > 0]
    amounts = np.array([min(one.held_up_ns, measured.total) for one in held], np.int64)
    # A thread that has no core looks much like one that waits for the lock.
    if amounts.sum() > 2 * starved_share * measured.total:
        numbers, gaps = [one.sample for one in held], causes.of("python") | causes.of("small_ops")
        since = sampled.since[numbers]
        lost = Intervals.covering(since, np.minimum(gaps.time_after(since, amounts), sampled.at[numbers]))
        causes.move(lost, "python", "contention")
        causes.move(lost, "small_ops", "contention")
    _doubt_unrecorded_work(causes, sampled, measured, [one for one in busy if sampled.names.runs_torch(one.stack)])
    # Torch marks each fetch, but not the start of an epoch, in which it makes the workers.
    _move_python(causes, sampled, sampled.names.starts_or_ends_workers, "data_loading")
    # The profiler's own time is nothing that the user could fix.
    _move_python(causes, sampled, sampled.names.is_in_our_step, "unknown")


def _move_python(causes: Causes, sampled: Sampled, is_chosen: Callable[[int], bool], cause: str) -> None:
    stacks = list(filter(is_chosen, set(sampled.samples.stack)))
    chosen = np.isin(sampled.stack, stacks) & causes.of("python").holds(sampled.at)
    # With the sample's own moment, or the Python that is left would be placed by that sample.
    causes.move(Intervals.covering(sampled.since[chosen], sampled.at[chosen] + 1), "python", cause)


def _doubt_unrecorded_work(causes: Causes, sampled: Sampled, measured: Intervals, running: list[BusyThread]) -> None:
    """Wherever the recorded thread once stood idle while a model ran elsewhere, it is taken to be waiting for that.

    So may it be in any gap that no sample fell into.
    """
    lengths = (sampled.at - sampled.since).tolist()
    running = [one for one in running if 2 * one.stepping_cpu_ns < lengths[one.sample]]
    waited_at = sampled.at[np.isin(sampled.stack, sampled.stack[[one.sample for one in running]])]
    gaps = causes.of("python") | causes.of("contention") | causes.of("unknown")
    waits = gaps.where(np.searchsorted(waited_at, gaps.end) > np.searchsorted(waited_at, gaps.start))
    if running and (waits & measured).total >= _WORTH_A_WARNING * measured.total:
        waits |= gaps.where(np.searchsorted(sampled.at, gaps.end) == np.searchsorted(sampled.at, gaps.start))
        causes.move(waits, "python", "unknown")
        causes.move(waits, "contention", "unknown")
        name, stack = Counter((one.name, one.stack) for one in running).most_common(1)[0][0]
        spot = sampled.names.spot(stack)
        causes.warnings.append(
            f"A model runs on the thread {name}{f', at {spot.where}' if spot else ''}, whose operators are not in the "
            "trace, so that time is unknown. Torch records only the thread that begins a capture. Call start() and "
            "step() on the thread that runs the model."
        )
