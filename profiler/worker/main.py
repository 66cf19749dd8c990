"""The worker's entry point. It finishes the exports and makes the copies that it was started for, and exits."""

import contextlib
import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path

from profiler.common.helper_process import is_running

# The worker outlives its job by at most this long. After that, `profiler recover` finishes what is left.
_ORPHAN_SECONDS = 45.0
# How often it looks whether the job is still there.
_POLL_SECONDS = 0.5


def main(orders_json: str) -> None:
    """Carry out the orders that `WorkerProcess` wrote. The exit status is about the copies: exports have manifests."""
    orders = json.loads(orders_json)
    job_pid = orders["job"]
    threading.Thread(target=_exit_after_job, args=(job_pid,), daemon=True).start()

    # These are imported late, so that the limit on the worker's life holds for its imports too.
    from profiler.storage.layout import RankFiles
    from profiler.worker.pipeline import finish_all, later_exports_of_same_rank

    exports = [RankFiles.of_manifest(Path(path)) for path in orders["manifests"]]
    finish_all(exports)
    status = _copy_folders(orders["copies"])
    if exports and not is_running(job_pid):
        finish_all(later_exports_of_same_rank(exports[-1]))
    # Exit at once. Were the job to die during Python's slow exit, this worker would have looked for later exports
    # already, and the job would not yet have started another worker for them.
    os._exit(status)


def _copy_folders(copies: list[tuple[str, str, bool]]) -> int:
    """Copy folders to their destinations until one fails, and return the exit status."""
    from profiler.worker.delivery import deliver_folder

    try:
        for source, destination, removes_source in copies:
            deliver_folder(Path(source), destination)
            if removes_source:
                shutil.rmtree(source, ignore_errors=True)
    except Exception as error:
        with contextlib.suppress(OSError):
            print(f"[profiler] {error}", file=sys.stderr, flush=True)
        return 1
    return 0


def _exit_after_job(job_pid: int) -> None:
    while is_running(job_pid):
        time.sleep(_POLL_SECONDS)
    time.sleep(_ORPHAN_SECONDS)
    os._exit(1)
