"""Timing calls and whole processes."""

import contextlib
import os
import subprocess
import sys
import time

# A child's peak memory starts from its parent's, so a small process in between does the measuring.
_MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def output_of(command, **options):
    """Runs the command to its end. If it fails, the error has the end of what it said."""
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode:
        raise RuntimeError(f"A command ended with the status {result.returncode}: {result.stderr[-2000:]}")
    return result.stdout


def whole_process(*arguments):
    """Seconds and peak resident bytes of `python ARGUMENTS`, with the largest of its children."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(os.fspath, arguments)]
    return tuple(map(float, output_of(command).split()))


@contextlib.contextmanager
def busy_processes(count, program="while True: pass"):
    processes = [subprocess.Popen([sys.executable, "-c", program]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()
