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

# The working folder may hold modules that shadow Python's own, so it stays off the path.
_ENVIRONMENT = {"OPENBLAS_NUM_THREADS": "1", "PYTHONSAFEPATH": "1"}
_MAX_DEFAULT_PROCESSES = 8
_CONNECT_SECONDS = 15
Done = Callable[[str, Result], None]


def on_processes(traces: list[str], processes: int | None, done: Done) -> None:
    count = min(processes or min(loky.cpu_count(), _MAX_DEFAULT_PROCESSES), len(traces))
    # One process that dies takes the pool with it. Reading the rest one by one shows which trace is to blame.
    for trace in _in_pool(traces, count, done):
        if _in_pool([trace], 1, done):
            cause = f"The process that read {trace} died. If memory ran out, lower --max-process-number."
            done(trace, unreadable(trace, cause))


def _in_pool(traces: list[str], processes: int, done: Done) -> list[str]:
    """Returns the traces that were not read because a process died."""
    # Unlike multiprocessing, loky neither imports the caller's script again nor forks a process that has threads.
    pool = loky.ProcessPoolExecutor(processes, initializer=_end_with, initargs=(os.getpid(),), env=_ENVIRONMENT)
    left = dict.fromkeys(traces)
    try:
        with contextlib.suppress(loky.BrokenProcessPool):
            futures = {pool.submit(carrying_credentials(summarise_file), trace): trace for trace in traces}
            for future in loky.as_completed(futures):
                done(futures[future], future.result())
                del left[futures[future]]
    finally:
        pool.shutdown(kill_workers=bool(left))
    return list(left)


def _end_with(caller: int) -> None:
    """Runs in each process of the pool, which would otherwise outlive a caller that is killed."""

    def watch() -> None:
        while os.getppid() == caller:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def on_dask(traces: list[str], scheduler: str, done: Done) -> None:
    """Workers need this package, and must see the traces at the same paths. Dask reruns what a dead worker held."""
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ProfilerError(f"Cannot reach the Dask scheduler at {scheduler} ({error}). Check the address.") from None
    with client:
        try:
            client.wait_for_workers(1, timeout=4 * _CONNECT_SECONDS)
        except TimeoutError:
            raise ProfilerError(
                f"The Dask cluster at {scheduler} has no workers. Start some with `dask worker`."
            ) from None
        futures = dict(zip(client.map(carrying_credentials(summarise_file), traces, pure=False), traces, strict=True))
        for future in _while_it_has_workers(
            client, distributed.as_completed(list(futures), loop=client.loop), scheduler
        ):
            try:
                result = future.result()
            except Exception as error:
                result = unreadable(futures[future], f"The Dask cluster failed on {futures[future]}: {describe(error)}")
            done(futures.pop(future), result)


def _while_it_has_workers(client: Any, completed: Any, scheduler: str) -> Iterator[Any]:
    """Dask itself would wait for ever for a worker to come back."""
    last_seen = time.monotonic()
    while not completed.is_empty():
        if batch := completed.next_batch(block=False):
            last_seen = time.monotonic()
            yield from batch
        elif client.nthreads():
            last_seen = time.monotonic()
        elif time.monotonic() - last_seen > _CONNECT_SECONDS:
            raise ProfilerError(
                f"The Dask cluster at {scheduler} has had no worker for {_CONNECT_SECONDS} s. Start some with "
                "`dask worker`, or leave out --scheduler."
            )
        time.sleep(0.1)
