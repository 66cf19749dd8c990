"""Ask a DataLoader's workers where they are. No release has a hook in its workers that a library can use.

We wrap the function that each worker runs, so that it first starts a thread that sleeps on a socket. The socket has no
file and no port, and answers only a question that holds this process's secret.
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

_NAME, _SECRET = os.urandom(8).hex(), os.urandom(16)
_WAITS_FOR_WORKERS = _MultiProcessingDataLoaderIter._next_data.__code__
_FETCHER_FILE = _utils.fetch.__file__
_FOLLOWING = "Following the DataLoader's workers"
_MAX_BYTES = 1 << 17
_MAX_ASKED = 8
_MAX_FRAMES_BELOW_THE_WAIT = 16
_ANSWER_SECONDS = 0.02


class AwaitedLoader(NamedTuple):
    batch: int
    processes: list[int]
    """Of its workers, beginning with the one whose batch is next."""


class Wait(NamedTuple):
    batch: int
    workers: int
    busy_workers: int | None
    stack: Stack
    """Of the worker whose batch is next. Empty unless it answered, and is fetching."""


def follow_workers() -> Undo:
    """Workers that start from now on can be asked, whether they are forked or spawned."""
    return _WORKER_LOOP.observe(_FOLLOWING, lambda _: _answer_in_background(_NAME, _SECRET))


def _run_spawned_worker(loop: Callable[..., None] | None, name: str, secret: bytes, /, *args: Any) -> None:
    Guard(_FOLLOWING).run(_answer_in_background, name, secret)
    (loop or _utils.worker._worker_loop)(*args)


class _WorkerLoop:
    def __init__(self, site: Site) -> None:
        self._original = site.original
        self._observed = wrap(site.original, site)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._observed(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle finds a function by its name, which is now ours. So a spawned worker looks torch's up by itself."""
        is_torchs = getattr(self._original, "__module__", None) == _utils.worker.__name__
        if __name__ in sys.modules:
            return functools.partial, (_run_spawned_worker, None if is_torchs else self._original, _NAME, _SECRET)
        # The script has a module of its own named `profiler`, so the worker could not import this one.
        if is_torchs:
            return pkgutil.resolve_name, (f"{_utils.worker.__name__}:_worker_loop",)
        return functools.partial, (self._original,)


class _WorkerLoopProbe(Probe):
    def _make_wrapper(self, owner: Any, site: Site) -> Any:
        return _WorkerLoop(site)


_WORKER_LOOP = _WorkerLoopProbe(lambda: _utils.worker, "_worker_loop")


def _answer_in_background(name: str, secret: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        listener.setblocking(True)  # The job may have set a default timeout.
        listener.bind(_address(name, os.getpid()))
        start_thread("worker-stack", _answer, listener, secret, threading.get_ident())


def _address(name: str, process: int) -> bytes:
    return f"\0step-profiler-{name}-{process}".encode()


def _answer(listener: socket.socket, secret: bytes, thread: int) -> None:
    while True:
        question, asker = listener.recvfrom(64)
        with contextlib.suppress(OSError):
            if question.startswith(secret):
                lines = stack_of_thread(thread)
                # A forked worker has its parent's frames above its own.
                first = max((at for at, line in enumerate(lines) if line.file == __file__), default=-1) + 1
                first += any(line.file.startswith(OUR_FOLDER) for line in lines[first : first + 1])
                is_fetching = not first or any(line.file == _FETCHER_FILE for line in lines[first:])
                answer = [question.removeprefix(secret).decode(), pack(lines[first:]) if is_fetching else []]
                listener.sendto(json.dumps(answer).encode(), socket.MSG_DONTWAIT, asker)


def batch_size_of(batches: Any) -> int | None:
    """`batches` is a DataLoader's iterator."""
    size = getattr(getattr(batches, "_index_sampler", None), "batch_size", None)
    return size if isinstance(size, int) else None


def awaited_loader(thread: int, stack: Stack) -> AwaitedLoader | None:
    """None unless the thread, which has just had this stack, is waiting for workers."""
    if not any(frame.function == _WAITS_FOR_WORKERS.co_name for frame in stack[-_MAX_FRAMES_BELOW_THE_WAIT:]):
        return None
    for caller in frames_from(current_frames().get(thread), _MAX_FRAMES_BELOW_THE_WAIT):
        if caller.f_code is _WAITS_FOR_WORKERS:
            with contextlib.suppress(AttributeError, LookupError, ValueError):  # The thread has gone on meanwhile.
                batches = locals_of(caller)["self"]
                processes, due = [worker.pid for worker in batches._workers], batches._task_info[batches._rcvd_idx][0]
                return AwaitedLoader(batches._num_yielded, processes[due:] + processes[:due])
    return None


class WorkerStacks:
    """For one thread's use."""

    def __init__(self) -> None:
        self._socket: socket.socket | None = None

    def ask(self, loader: AwaitedLoader) -> Wait:
        asked, answers = loader.processes[:_MAX_ASKED], dict[int, Stack]()
        with contextlib.suppress(OSError, ValueError):
            answers = self._answers(asked, str(loader.batch))
        # One that does not answer in time is inside native code.
        busy = len(loader.processes) * sum(answers.get(process) != [] for process in asked) // len(asked)
        return Wait(loader.batch, len(loader.processes), busy if answers else None, answers.get(asked[0], []))

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def _answers(self, processes: list[int], subject: str) -> dict[int, Stack]:
        """A late answer counts as long as it is about the same batch."""
        if self._socket is None:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            self._socket.bind("")
        asked, answers = {}, dict[int, Stack]()
        for process in processes:
            with contextlib.suppress(ConnectionRefusedError):  # It has died, or began before start().
                with contextlib.suppress(BlockingIOError):  # It has yet to answer earlier questions.
                    self._socket.sendto(_SECRET + subject.encode(), _address(_NAME, process))
                asked[_address(_NAME, process)] = process
        waiting, until = select.poll(), time.monotonic() + _ANSWER_SECONDS
        waiting.register(self._socket, select.POLLIN)
        while (left := until - time.monotonic()) > 0 and waiting.poll(left * 1e3 * (len(answers) < len(asked))):
            answer, sender = self._socket.recvfrom(_MAX_BYTES)
            if sender in asked and (said := json.loads(answer))[0] == subject:
                answers[asked[sender]] = [Location(*frame) for frame in said[1]]
        return answers
