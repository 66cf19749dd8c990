"""How often a window samples the stack."""

import itertools
import time
from types import SimpleNamespace

from profiler.capture.recorders import python_samples


def intervals_ms(monkeypatch, costs_ms):
    """What follows each sample, where the samples take those times of the sampler's CPU. No real one is taken."""
    monkeypatch.setattr(python_samples, "sample_stacks", lambda *_: lambda: None)
    samples = python_samples.PythonSamples()
    samples.end()
    sample = SimpleNamespace(at=time.monotonic_ns(), late_ns=0, stack=[], rival=None, loader=None)
    reader = SimpleNamespace(read=lambda *_: sample)
    used = itertools.accumulate([1, *costs_ms])
    monkeypatch.setattr(python_samples, "time", SimpleNamespace(thread_time_ns=lambda: int(next(used) * 1e6)))
    return [(samples.when_due(reader, 0) - sample.at) / 1e6 for _ in range(len(costs_ms) + 1)]


def test_a_garbage_collection_inside_one_sample_does_not_end_the_sampling(monkeypatch):
    assert max(intervals_ms(monkeypatch, [280, 0.1, 0.1, 0.1, 280, 0.1, 0.1])) < 10


def test_samples_that_always_cost_much_are_taken_less_often(monkeypatch):
    assert intervals_ms(monkeypatch, [100] * 5)[-1] > 1000
