"""Ask a DataLoader's workers where they are, while the job waits for a batch.

No release has a hook in its workers that a library can use. So we wrap the function that each worker runs, so that it
first starts a thread that sleeps on a socket. The socket has no file and no port, and answers only a question that
holds this process's secret.

A question is the secret followed by the number of the batch that the job waits for. The answer is a JSON list of that
number and the worker's stack.
"""

import contextlib
import functools
import json
import os
import pkgutil
import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.utils.data import _utils
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from profiler.capture.guard import Guard, Undo
from profiler.capture.private.threads import current_frames, frames_from, locals_of, stack_of_thread, start_thread
from profiler.capture.probes.probe import Probe, Site, wrap
from profiler.common.stacks import OUR_FOLDER, Location, Stack, pack

# Anyone on the host can list the sockets' names, so the secret is another value.
_SOCKET_NAME = os.urandom(8).hex()
_SECRET = os.urandom(16)
_MAX_QUESTION_BYTES = 64
_MAX_ANSWER_BYTES = 1 << 17
# At most this many workers are asked for one sample, and they have this long to answer.
_MAX_WORKERS_ASKED = 8
_ANSWER_SECONDS = 0.02
# The method in which the job waits for its workers, and how many of a stack's innermost frames are searched for it.
_NEXT_DATA_CODE = _MultiProcessingDataLoaderIter._next_data.__code__
_MAX_FRAMES_SEARCHED = 16
# A worker has a frame of this file on its stack while it makes a batch.
_FETCHER_FILE = _utils.fetch.__file__
_ACTIVITY = "Following the DataLoader's workers"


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


# Asking, in the job's process


def follow_workers() -> Undo:
    """Make the workers that start from here on answer questions, whether they are forked or spawned."""
    return _WORKER_LOOP.observe(_ACTIVITY, lambda _: _start_answering(_SOCKET_NAME, _SECRET))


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
        self._socket: socket.socket | None = None

    def ask(self, loader: AwaitedLoader) -> WorkerWait:
        """Ask the loader's workers where they are, and wait briefly for their answers."""
        workers = len(loader.worker_pids)
        asked_pids = loader.worker_pids[:_MAX_WORKERS_ASKED]
        stacks: dict[int, Stack] = {}
        with contextlib.suppress(OSError, ValueError):
            stacks = self._request_stacks(asked_pids, str(loader.batch))
        busy_workers = None
        if stacks:
            # An idle worker answers with an empty stack. One that does not answer in time is inside native code.
            idle_among_asked = sum(stacks.get(pid) == [] for pid in asked_pids)
            busy_workers = workers * (len(asked_pids) - idle_among_asked) // len(asked_pids)
        return WorkerWait(loader.batch, workers, busy_workers, stacks.get(asked_pids[0], []))

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def _request_stacks(self, pids: list[int], batch: str) -> dict[int, Stack]:
        """Return the stack of each of these workers that answers in time."""
        if self._socket is None:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            self._socket.bind("")
        pids_by_address = _send_questions(self._socket, pids, batch)
        return _receive_answers(self._socket, pids_by_address, batch)


def _send_questions(asker: socket.socket, pids: list[int], batch: str) -> dict[bytes, int]:
    """Ask each worker for its stack, and return those that may answer, by their socket's address."""
    pids_by_address = {}
    for pid in pids:
        address = _worker_address(_SOCKET_NAME, pid)
        try:
            asker.sendto(_SECRET + batch.encode(), address)
        except ConnectionRefusedError:
            continue  # It has died, or began before start().
        except BlockingIOError:
            pass  # It has yet to answer earlier questions.
        pids_by_address[address] = pid
    return pids_by_address


def _receive_answers(asker: socket.socket, pids_by_address: dict[bytes, int], batch: str) -> dict[int, Stack]:
    """Return the stacks that arrive in time. A late answer to an earlier question counts if it is about this batch."""
    stacks: dict[int, Stack] = {}
    poller = select.poll()
    deadline = time.monotonic() + _ANSWER_SECONDS
    poller.register(asker, select.POLLIN)
    while (seconds_left := deadline - time.monotonic()) > 0:
        # Once all have answered, only what is already there is read.
        timeout_ms = seconds_left * 1e3 if len(stacks) < len(pids_by_address) else 0
        if not poller.poll(timeout_ms):
            break
        message, sender = asker.recvfrom(_MAX_ANSWER_BYTES)
        if sender not in pids_by_address:
            continue
        answered_batch, frames = json.loads(message)
        if answered_batch == batch:
            stacks[pids_by_address[sender]] = [Location(*frame) for frame in frames]
    return stacks


def _worker_address(socket_name: str, pid: int) -> bytes:
    """Return the address of a worker's socket. The leading zero byte makes it one that has no file."""
    return f"\0step-profiler-{socket_name}-{pid}".encode()


# Getting into the workers


class _WorkerLoop:
    """Stands in for torch's `_worker_loop`. A forked worker calls it, and a spawned one gets it through pickle."""

    def __init__(self, site: Site) -> None:
        self._original = site.original
        self._observed = wrap(site.original, site)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._observed(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Return what a spawned worker runs in place of this object.

        Pickle finds a function by its name, and we have taken the name of torch's. So the worker looks that up itself.
        """
        is_torchs_loop = getattr(self._original, "__module__", None) == _utils.worker.__name__
        if __name__ in sys.modules:
            loop = None if is_torchs_loop else self._original
            return functools.partial, (_run_spawned_worker, loop, _SOCKET_NAME, _SECRET)
        # The script has a module of its own named `profiler`, so the worker could not import this one.
        if is_torchs_loop:
            return pkgutil.resolve_name, (f"{_utils.worker.__name__}:_worker_loop",)
        return functools.partial, (self._original,)


class _WorkerLoopProbe(Probe):
    def _make_wrapper(self, owner: Any, site: Site) -> Any:
        return _WorkerLoop(site)


_WORKER_LOOP = _WorkerLoopProbe(lambda: _utils.worker, "_worker_loop")


def _run_spawned_worker(loop: Callable[..., None] | None, socket_name: str, secret: bytes, /, *args: Any) -> None:
    """Start to answer questions, and then run the worker's loop, which is torch's own if `loop` is None."""
    Guard(_ACTIVITY).run(_start_answering, socket_name, secret)
    if loop is None:
        loop = _utils.worker._worker_loop
    loop(*args)


# Answering, in a worker


def _start_answering(socket_name: str, secret: bytes) -> None:
    """Start a thread that answers questions about the calling thread's stack."""
    with contextlib.suppress(OSError, RuntimeError):
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        listener.setblocking(True)  # The job may have set a default timeout.
        listener.bind(_worker_address(socket_name, os.getpid()))
        start_thread("worker-stack", _answer_questions, listener, secret, threading.get_ident())


def _answer_questions(listener: socket.socket, secret: bytes, thread_id: int) -> None:
    while True:
        question, asker = listener.recvfrom(_MAX_QUESTION_BYTES)
        if not question.startswith(secret):
            continue
        with contextlib.suppress(OSError):
            stack = _fetching_stack(thread_id)
            batch = question.removeprefix(secret).decode()
            answer = json.dumps([batch, pack(stack)])
            listener.sendto(answer.encode(), socket.MSG_DONTWAIT, asker)


def _fetching_stack(thread_id: int) -> Stack:
    """Return a worker's stack from its loop inwards, or an empty one if it is not making a batch."""
    stack = stack_of_thread(thread_id)
    # A forked worker has its parent's frames above its own, which begin after the last frame of this file.
    start = 0
    for index, frame in enumerate(stack):
        if frame.file == __file__:
            start = index + 1
    # The probe's wrapper may come next.
    if start < len(stack) and stack[start].file.startswith(OUR_FOLDER):
        start += 1
    worker_stack = stack[start:]
    # A stack that has none of our frames is so deep that its outer part was cut off, and counts as fetching.
    if start == 0 or any(frame.file == _FETCHER_FILE for frame in worker_stack):
        return worker_stack
    return []
