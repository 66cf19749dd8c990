"""Samples of real threads say what each is doing, and do not favour calls that release the GIL."""

import os
import queue
import socket
import sys
import threading
import time

import pytest
import torch

from profiler.analysis.lines import lines_of
from profiler.capture.collectors.stack_samples import StackSampler
from profiler.capture.private.threads import SwitchInterval
from profiler.records.stack_times import StackTally

SAMPLES = 40


def sampled_lines(work):
    """Run `work` again and again until there are enough samples, and return the lines by their function."""
    sampler = StackSampler()
    try:
        while len(sampler._samples.stack) < SAMPLES:
            work()
    finally:
        sampler.end()
    samples = sampler.result([])
    tally = StackTally()
    tally.add_samples(samples, range(len(samples.stack)), has_trained=True)
    return {line.location.function: line for line in reversed(lines_of(tally.stored([])).lines)}


def test_short_python_between_operators_gets_its_samples():
    tensor = torch.ones(8)

    def simulate():
        end = time.perf_counter() + 0.0004
        while time.perf_counter() < end: pass  # fmt: skip  # noqa: E701

    def work():
        simulate()
        for _ in range(10):
            tensor.add(1)

    interval = sys.getswitchinterval()
    line = sampled_lines(work)["simulate"]
    assert line.share > 0.3
    assert line.python > line.operators
    assert sys.getswitchinterval() == interval


def test_a_long_operator_is_not_python():
    matrix = torch.ones(600, 600)
    line = sampled_lines(lambda: matrix @ matrix)["<lambda>"]
    assert line.operators > line.python + line.waiting


def wait_for_queue():
    with pytest.raises(queue.Empty):
        queue.Queue().get(timeout=0.05)


def wait_for_lock():
    lock = threading.Lock()
    lock.acquire()
    lock.acquire(timeout=0.05)


def wait_for_socket():
    near, far = socket.socketpair()
    with near, far, pytest.raises(TimeoutError):
        near.settimeout(0.05)
        near.recv(1)


def wait_for_time():
    time.sleep(0.05)


@pytest.mark.parametrize(
    ("wait", "kind"),
    [(wait_for_queue, "queue"), (wait_for_lock, "lock"), (wait_for_socket, "socket"), (wait_for_time, "sleep")],
)
def test_waiting_is_not_python_and_says_what_for(wait, kind):
    line = sampled_lines(wait)[wait.__name__]
    assert line.waiting > line.python + line.operators
    has_kernel_names = os.path.exists("/proc/self/wchan")
    assert line.waits_for == kind or not has_kernel_names


def test_the_jobs_own_switch_interval_holds():
    before = sys.getswitchinterval()
    interval = SwitchInterval()
    try:
        interval.shorten(0.000503)
        read_by_job = sys.getswitchinterval()
        sys.setswitchinterval(0.02)
        interval.restore()
        assert sys.getswitchinterval() == pytest.approx(0.02)

        sys.setswitchinterval(read_by_job + 1e-7)
        interval.shorten(0.000013)
        interval.restore()
        assert sys.getswitchinterval() == pytest.approx(before)
    finally:
        sys.setswitchinterval(before + 1e-7)
