"""Why a rank waits for its DataLoader."""

from collections import Counter
from statistics import fmean

import numpy as np

from profiler.analysis.rank.intervals import Intervals
from profiler.analysis.rank.sampled import Sampled
from profiler.analysis.rank_summary import LoaderTrouble
from profiler.store.samples import NO_STACK

_MOST = 0.7
_STEPS_FOR_A_PATTERN = 3


def find_loader_trouble(sampled: Sampled, waiting: Intervals, steps: int) -> LoaderTrouble | None:
    """None unless the samples show that most of the waiting was for workers."""
    is_waiting, weight = waiting.holds(sampled.at), sampled.weight
    waits = [wait for wait in sampled.samples.loader_waits if is_waiting[wait.sample]]
    stacks = [stack for stack in set(sampled.samples.stack) if sampled.names.starts_or_ends_workers(stack)]
    by_batch = Counter[int]({0: int(weight[is_waiting & np.isin(sampled.stack, stacks)].sum())})
    for wait in waits:
        by_batch[wait.batch] += int(weight[wait.sample])
    if 2 * by_batch.total() <= weight[is_waiting].sum():
        return None
    workers = max((wait.workers for wait in waits), default=None)
    if by_batch[0] >= _MOST * by_batch.total():
        return LoaderTrouble("epoch_start", workers)
    answered = [wait for wait in waits if wait.batch and wait.busy_workers is not None]
    if not answered:
        return LoaderTrouble("not_followed", workers)
    if others := [((wait.busy_workers or 0) - 1) / (wait.workers - 1) for wait in answered if wait.workers > 1]:
        # Behind one slow sample, the other workers finish their batches and then stand idle.
        is_one_sample = fmean(others) < 0.5
    elif steps >= _STEPS_FOR_A_PATTERN:
        # A worker that is always a little too slow gets ahead once recording slows the job, after one short wait.
        is_one_sample = max(by_batch.values()) >= max(_MOST * by_batch.total(), weight.sum() / steps)
    else:
        return None
    if 2 * sum(wait.stack == NO_STACK for wait in answered) > len(answered):
        return LoaderTrouble("handing_over", workers)
    return LoaderTrouble("slow_sample" if is_one_sample else "few_workers", workers)
