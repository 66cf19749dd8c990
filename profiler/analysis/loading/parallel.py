"""Summarise many traces at once, on local processes or on a Dask cluster. Each process holds one trace at a time."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import loky

from profiler.analysis.loading.stored import Result, summarise_file, unreadable
from profiler.common.errors import ProfilerError, describe, import_extra
from profiler.common.urls import carrying_credentials

_POOL_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # The working folder may hold modules that shadow Python's own, so it stays off the path.
    "PYTHONSAFEPATH": "1",
}
_MAX_DEFAULT_PROCESSES = 8
"""Unless the user gives a number, there is a process for each core, up to this many."""
_CALLER_POLL_SECONDS = 0.2
"""How often a process of the pool checks that its caller is alive."""

_CONNECT_SECONDS = 15
"""How long the Dask scheduler may take to answer."""
_FIRST_WORKER_SECONDS = 60
"""How long a Dask cluster may take to get its first worker."""
_NO_WORKER_SECONDS = 15
"""How long a Dask cluster may be without workers once the work has begun."""
_DASK_POLL_SECONDS = 0.1

OnDone = Callable[[str, Result], None]
"""Takes a trace's path and its result. It is called in the caller's thread, as each trace finishes."""


def on_processes(traces: list[str], processes: int | None, on_done: OnDone) -> None:
    """Summarise the traces on local processes. A trace that kills its process is reported as unreadable."""
    wanted = processes or min(loky.cpu_count(), _MAX_DEFAULT_PROCESSES)
    unread = _summarise_in_pool(traces, min(wanted, len(traces)), on_done)
    # One process that dies takes the pool with it. Reading the rest one by one shows which trace is to blame.
    for trace in unread:
        has_died = bool(_summarise_in_pool([trace], 1, on_done))
        if has_died:
            reason = f"The process that read {trace} died. If memory ran out, lower --max-process-number."
            on_done(trace, unreadable(trace, reason))


def on_dask(traces: list[str], scheduler: str, on_done: OnDone) -> None:
    """Summarise the traces on the Dask cluster whose scheduler has this address.

    Its workers need this package, and must see the traces at the same paths. Dask reruns what a dead worker held.
    """
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ProfilerError(f"Cannot reach the Dask scheduler at {scheduler} ({error}). Check the address.") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=_FIRST_WORKER_SECONDS)
        except TimeoutError:
            raise ProfilerError(
                f"The Dask cluster at {scheduler} has no workers. Start some with `dask worker`."
            ) from None
        # Only the dictionary keeps the futures, so that Dask can free each result once it has been handed on.
        trace_of_future = dict(
            zip(client.map(carrying_credentials(summarise_file), traces, pure=False), traces, strict=True)
        )
        completed = distributed.as_completed(list(trace_of_future), loop=client.loop)
        for future in _completed_futures(client, completed, scheduler):
            trace = trace_of_future.pop(future)
            try:
                result = future.result()
            except Exception as error:
                result = unreadable(trace, f"The Dask cluster failed on {trace}: {describe(error)}")
            on_done(trace, result)


def _summarise_in_pool(traces: list[str], processes: int, on_done: OnDone) -> list[str]:
    """Summarise the traces in a new pool, and return those that were not read because a process died."""
    # Unlike multiprocessing, loky neither imports the caller's script again nor forks a process that has threads.
    pool = loky.ProcessPoolExecutor(
        processes, initializer=_exit_with_caller, initargs=(os.getpid(),), env=_POOL_ENVIRONMENT
    )
    unread = dict.fromkeys(traces)
    try:
        with contextlib.suppress(loky.BrokenProcessPool):
            trace_of_future = {pool.submit(carrying_credentials(summarise_file), trace): trace for trace in traces}
            for future in loky.as_completed(trace_of_future):
                trace = trace_of_future[future]
                on_done(trace, future.result())
                del unread[trace]
    finally:
        pool.shutdown(kill_workers=bool(unread))
    return list(unread)


def _exit_with_caller(caller_pid: int) -> None:
    """End this process of the pool once its caller is gone. It would otherwise outlive a caller that is killed."""

    def watch() -> None:
        while os.getppid() == caller_pid:
            time.sleep(_CALLER_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _completed_futures(client: Any, completed: Any, scheduler: str) -> Iterator[Any]:
    """Yield the futures of Dask's `as_completed`, and raise ProfilerError if the cluster loses all of its workers.

    Dask itself would wait for ever for a worker to come back.
    """
    worker_seen_at = time.monotonic()
    while not completed.is_empty():
        if batch := completed.next_batch(block=False):
            worker_seen_at = time.monotonic()
            yield from batch
        elif client.nthreads():
            worker_seen_at = time.monotonic()
        elif time.monotonic() - worker_seen_at > _NO_WORKER_SECONDS:
            raise ProfilerError(
                f"The Dask cluster at {scheduler} has had no worker for {_NO_WORKER_SECONDS} s. Start some with "
                "`dask worker`, or leave out --scheduler."
            )
        time.sleep(_DASK_POLL_SECONDS)
