"""Which shapes of growth the watcher calls a leak, on a made-up clock."""

import math
import random
from types import SimpleNamespace

import pytest

from profiler.records.memory import Level
from profiler.watcher.job_process import Process
from profiler.watcher.memory import MemoryWatch


class Growing(Process):
    def __init__(self, megabytes_at):
        self._megabytes_at, self._noise = megabytes_at, random.Random(0)

    def memory(self, seconds, step):
        return Level(seconds, step, int((300 + self._megabytes_at(seconds) + self._noise.uniform(0, 5)) * 1e6))


def is_told(megabytes_at, seconds):
    job = SimpleNamespace(began_ns=0, first_step=0, rank=0, world_size=1, unix_seconds=float)
    record, told = SimpleNamespace(memory=None, peak_host_bytes=0), []
    watch = MemoryWatch(job, record, Growing(megabytes_at), told.append)
    for step in range(0, seconds * 10, 5):
        watch.update(step * 10**8, step, [])
    return bool(told)


@pytest.mark.parametrize("megabytes", [200, 600, 2000])
@pytest.mark.parametrize("seconds", [2, 5, 8, 12])
def test_a_cache_that_fills_ever_more_slowly_is_no_leak(megabytes, seconds):
    assert not is_told(lambda at: megabytes * (1 - math.exp(-at / seconds)), 60)


@pytest.mark.parametrize("warm_up", [0, 500])
def test_a_leak_is_told_also_after_a_warm_up(warm_up):
    assert is_told(lambda at: 15 * at + warm_up * (1 - math.exp(-at / 3)), 30)
