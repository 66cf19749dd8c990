"""The worker's entry point. It does what it was started for, and exits."""

import contextlib
import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path

from profiler.common.helper_process import is_running

# After that, `profiler recover` finishes what is left.
ORPHAN_SECONDS = 45.0


def main(orders_json: str) -> None:
    orders = json.loads(orders_json)
    threading.Thread(target=_end_after_job, args=(orders["job"],), daemon=True).start()

    from profiler.storage.layout import RankFiles
    from profiler.worker.delivery import deliver_folder
    from profiler.worker.pipeline import finish_all, left_by_same_rank

    exports = [RankFiles.of_manifest(Path(path)) for path in orders["manifests"]]
    finish_all(exports)
    status = 0
    try:
        for source, destination, is_move in orders["copies"]:
            deliver_folder(Path(source), destination)
            if is_move:
                shutil.rmtree(source, ignore_errors=True)
    except Exception as error:
        status = 1
        with contextlib.suppress(OSError):
            print(f"[profiler] {error}", file=sys.stderr, flush=True)
    if exports and not is_running(orders["job"]):
        finish_all(left_by_same_rank(exports[-1]))
    # If the job died during Python's slow exit, neither this worker nor a next one would take its later exports.
    os._exit(status)


def _end_after_job(job: int) -> None:
    while is_running(job):
        time.sleep(0.5)
    time.sleep(ORPHAN_SECONDS)
    os._exit(1)
