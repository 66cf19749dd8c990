"""Printing a figure beside its target, and timing whole processes."""

import os
import random
import subprocess
import sys
import time

NAMES = (
    "capture",
    "monitor",
    "analysis",
    "viewing",
    "harness",
    "everyday",
    "comparing",
    "scale",
    "blame",
    "diagnosis",
    "advice",
    "places",
    "always_on",
    "wall_clock",
    "memory",
    "simulated_gpus",
    "soak",
)
# A child's peak memory starts from its parent's, so a small process in between does the measuring.
_MEASURE = """
import resource, subprocess, sys, time
began = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""
_missed = []


def score(label, value, detail="", at_least=None, at_most=None):
    verdict = ""
    if at_least is not None:
        verdict = f"target >= {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    if at_most is not None:
        verdict = f"target <= {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    if verdict.endswith("MISSED"):
        _missed.append(label)
    print(f"{label:<62}{value:>9.3f}  {verdict:<24}{detail}", flush=True)


def new_seed(given=None):
    """Each run draws other jobs, so that nothing can be tuned to them. Give the printed seed to repeat one."""
    seed = random.SystemRandom().randrange(10**6) if given is None else int(given)
    print(f"seed {seed}", flush=True)
    return seed


def exit_status():
    """1 if any target has been missed so far."""
    return int(bool(_missed))


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def whole_process(*arguments):
    """Seconds and peak resident bytes of `python ARGUMENTS`, with the largest of its children."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, *map(os.fspath, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return tuple(map(float, result.stdout.split()))
