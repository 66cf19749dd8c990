"""Finds a job's helper processes, which are not its children. Each has the job's id in its command line."""

import contextlib
import re

import psutil

_MARKS = {
    "watcher": r"profiler\.watcher\.main .*-{job}\.journal$",
    "worker": r'profiler\.worker\.main .*"job": {job},',
    "timer": r"sigterm_timer\.py {job} ",
}


def helpers_of(job, *kinds):
    pattern = "|".join(_MARKS[kind] for kind in kinds or _MARKS).format(job=job)
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if re.search(pattern, " ".join(process.cmdline())):
                found.append(process)
    return found
