"""Ask a DataLoader's workers where they are, while the job waits for a batch.

They answer as any helper process does: see helper_answers.py.
"""

import contextlib
from typing import NamedTuple

from torch.utils.data import _utils
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from profiler.capture.private.threads import MAX_DEPTH, current_frames, frames_from, locals_of
from profiler.capture.probes.helper_questions import HelperStacks
from profiler.common.stacks import Stack

# At most this many workers are asked for one sample, and they have this long to answer.
_MAX_WORKERS_ASKED = 8
_ANSWER_SECONDS = 0.02
# The method in which the job waits for its workers, and how many of a stack's innermost frames are searched for it.
_NEXT_DATA_CODE = _MultiProcessingDataLoaderIter._next_data.__code__
_MAX_FRAMES_SEARCHED = 16
# A worker has a frame of this file on its stack while it makes a batch.
_FETCHER_FILE = _utils.fetch.__file__


class AwaitedLoader(NamedTuple):
    """A DataLoader whose workers a thread is waiting for."""

    batch: int
    """How many batches it has yielded in this epoch."""
    worker_pids: list[int]
    """They begin with the worker whose batch is next."""


class WorkerWait(NamedTuple):
    """What a DataLoader's workers were doing at one moment of a wait for them."""

    batch: int
    workers: int
    busy_workers: int | None
    """It is estimated from the workers that were asked, and is None if none of them answered."""
    stack: Stack
    """That of the worker whose batch is next. It is empty unless that worker answered, and is fetching."""


def batch_size_of(batches: object) -> int | None:
    """Return the batch size of a DataLoader's iterator, if its private sampler has one."""
    sampler = getattr(batches, "_index_sampler", None)
    batch_size = getattr(sampler, "batch_size", None)
    return batch_size if isinstance(batch_size, int) else None


def awaited_loader(thread: int, stack: Stack) -> AwaitedLoader | None:
    """Return the DataLoader whose workers a thread is waiting for, or None. The thread has just had this stack."""
    if not any(frame.function == _NEXT_DATA_CODE.co_name for frame in stack[-_MAX_FRAMES_SEARCHED:]):
        return None
    for frame in frames_from(current_frames().get(thread), _MAX_FRAMES_SEARCHED):
        if frame.f_code is not _NEXT_DATA_CODE:
            continue
        with contextlib.suppress(AttributeError, LookupError, ValueError):  # The thread has gone on meanwhile.
            iterator = locals_of(frame)["self"]
            pids = [worker.pid for worker in iterator._workers]
            next_worker = iterator._task_info[iterator._rcvd_idx][0]
            return AwaitedLoader(iterator._num_yielded, pids[next_worker:] + pids[:next_worker])
    return None


class WorkerStacks:
    """Asks workers for their stacks. Only one thread may use it."""

    def __init__(self) -> None:
        self._helpers = HelperStacks()

    def ask(self, loader: AwaitedLoader) -> WorkerWait:
        """Ask the loader's workers where they are, and wait briefly for their answers."""
        workers = len(loader.worker_pids)
        asked_pids = loader.worker_pids[:_MAX_WORKERS_ASKED]
        answers = self._helpers.ask(asked_pids, str(loader.batch), _ANSWER_SECONDS)
        stacks = {pid: _fetching_stack(answer.stack) for pid, answer in answers.items()}
        busy_workers = None
        if stacks:
            # An idle worker has an empty stack here. One that does not answer in time is inside native code.
            idle_among_asked = sum(stacks.get(pid) == [] for pid in asked_pids)
            busy_workers = workers * (len(asked_pids) - idle_among_asked) // len(asked_pids)
        return WorkerWait(loader.batch, workers, busy_workers, stacks.get(asked_pids[0], []))

    def close(self) -> None:
        self._helpers.close()


def _fetching_stack(stack: Stack) -> Stack:
    """Return a worker's stack, or an empty one if it is not making a batch."""
    if any(frame.file == _FETCHER_FILE for frame in stack):
        return stack
    # A stack that is so deep that its outer part was cut off counts as fetching. A worker that is starting does not.
    return stack if len(stack) >= MAX_DEPTH else []
