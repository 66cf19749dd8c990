"""Summarise many traces at once, on local processes or on a Dask cluster. Each process holds one trace at a time."""

import contextlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import profiler
from profiler.analysis.stored import Result, summarise_file, unreadable
from profiler.errors import ProfilerError, describe, import_extra

# Not multiprocessing: it would import the caller's script again, or fork a process that has threads.
_BOOTSTRAP = (
    "import sys; sys.path[:] = [p for p in sys.path if p] + sys.argv[1:]; from profiler.analysis.parallel import "
    "serve; serve()"
)
_CONNECT_SECONDS = 15
Done = Callable[[str, Result], None]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def on_processes(traces: list[str], processes: int, done: Done) -> None:
    waiting: queue.SimpleQueue[str] = queue.SimpleQueue()
    for trace in traces:
        waiting.put(trace)

    def feed_one_process() -> None:
        while not waiting.empty():
            _feed(waiting, done)

    with ThreadPoolExecutor(processes) as pool:
        try:
            for future in [pool.submit(feed_one_process) for _ in range(processes)]:
                future.result()
        finally:
            with contextlib.suppress(queue.Empty):  # After Ctrl-C, start no more.
                while True:
                    waiting.get_nowait()


def _feed(waiting: "queue.SimpleQueue[str]", done: Done) -> None:
    """Keep one process busy until the work is done or it dies."""
    command = [sys.executable, "-c", _BOOTSTRAP, str(Path(profiler.__file__).parents[1])]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    with (
        contextlib.suppress(queue.Empty, BrokenPipeError),
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as process,
    ):
        assert process.stdin and process.stdout
        while True:
            trace = waiting.get_nowait()
            try:
                pickle.dump(trace, process.stdin)
                process.stdin.flush()
                result = pickle.load(process.stdout)
            except (EOFError, BrokenPipeError, pickle.UnpicklingError):
                done(
                    trace,
                    unreadable(
                        trace, f"The process that read {trace} died. If memory ran out, lower --max-process-number."
                    ),
                )
                return
            done(trace, result)


def serve() -> None:
    with contextlib.suppress(EOFError, KeyboardInterrupt, BrokenPipeError):
        while True:
            pickle.dump(summarise_file(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
            sys.stdout.buffer.flush()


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
        futures = dict(zip(client.map(summarise_file, traces, pure=False), traces, strict=True))
        for future in distributed.as_completed(list(futures), loop=client.loop):
            try:
                result = future.result()
            except Exception as error:
                result = unreadable(futures[future], f"The Dask cluster failed on {futures[future]}: {describe(error)}")
            done(futures.pop(future), result)
