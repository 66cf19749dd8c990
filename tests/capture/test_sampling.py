"""How often a window samples the stack, and that a sample leaves the job as it was."""

import gc
import itertools
import threading
import time
import weakref
from types import SimpleNamespace

import pytest
import torch

from profiler.capture.collectors import stack_samples
from profiler.capture.private import threads
from profiler.capture.sampler import Sample, StackReader
from profiler.common.stacks import Location


def intervals_ms(monkeypatch, costs_ms):
    """What follows each sample, where the samples take those times of the sampler's CPU. No real one is taken."""
    monkeypatch.setattr(stack_samples, "sample_stacks", lambda *_: lambda: None)
    samples = stack_samples.StackSampler()
    samples.end()
    sample = Sample(time.monotonic_ns(), late_ns=0, stack=[], gil_holder=None, gil_holder_stack=[], loader=None)
    reader = SimpleNamespace(read=lambda *_: sample)
    # The clock is read before and after each sample.
    used = itertools.accumulate(time_ms for cost_ms in costs_ms for time_ms in (1, cost_ms))
    monkeypatch.setattr(stack_samples, "time", SimpleNamespace(thread_time_ns=lambda: int(next(used) * 1e6)))
    return [(samples.when_due(reader, 0) - sample.at) / 1e6 for _ in costs_ms]


def test_a_garbage_collection_inside_one_sample_does_not_end_the_sampling(monkeypatch):
    assert max(intervals_ms(monkeypatch, [280, 0.1, 0.1, 0.1, 280, 0.1, 0.1])) < 10


def test_samples_that_always_cost_much_are_taken_less_often(monkeypatch):
    assert intervals_ms(monkeypatch, [100] * 5)[-1] > 1000


def test_sampling_a_thread_that_has_ended_leaves_the_garbage_collector_on():
    thread = threading.Thread(target=list)
    thread.start()
    thread.join()
    assert StackReader().read(thread.ident, 0).stack == []
    assert gc.isenabled()


@pytest.mark.parametrize("is_on", [True, False])
def test_a_frame_that_cannot_be_read_leaves_the_garbage_collector_as_it_was(is_on):
    gc.enable() if is_on else gc.disable()
    try:
        with pytest.raises(AttributeError):
            threads.locals_of("no frame")
        assert gc.isenabled() == is_on
    finally:
        gc.enable()


def test_a_sampler_that_is_held_up_keeps_none_of_the_jobs_tensors_alive(monkeypatch):
    """The job's function returns while the sampler is in the middle of a sample, as if it had lost its core."""
    has_begun = threading.Event()
    may_return = threading.Event()
    tensors = weakref.WeakSet()
    alive = []

    def forward():
        activation = torch.ones(1)
        tensors.add(activation)
        has_begun.set()
        may_return.wait()

    def name_a_frame_slowly(*frame):
        may_return.set()
        thread.join()
        alive.append(len(tensors))
        return Location(*frame)

    thread = threading.Thread(target=forward)
    thread.start()
    has_begun.wait()
    monkeypatch.setattr(threads, "_frame", name_a_frame_slowly)
    assert "forward" in [frame.function for frame in StackReader().read(thread.ident, 0).stack]
    assert set(alive) == {0}
