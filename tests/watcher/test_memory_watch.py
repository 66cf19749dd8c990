"""Memory that grows, and jobs that die of it: on a fake clock, and in real processes."""

import math
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fake_job import FakeJob
from support import cli, job, wait_for

from profiler import analyse
from profiler.common.host import oom_kills
from profiler.records.journal_notes import DeviceMemory
from profiler.records.memory import Level
from profiler.watcher.job_process import ProcessTree

MB, GB = 10**6, 10**9


class Growing(FakeJob):
    """Each keyword is a holder, with its megabytes as a function of the seconds."""

    kills = 0

    def __init__(self, limit=10 * GB, **holders):
        self.limit, self.holders, self.level = limit, {"process": lambda _: 400} | holders, Level(0, 0)
        super().__init__()

    def memory(self, seconds, step):
        if not self.died:
            self.level = Level(seconds, step, **{name: int(size(seconds) * MB) for name, size in self.holders.items()})
            return self.level
        return None

    def spare_bytes(self):
        return self.limit - self.level.host

    def oom_kills(self):
        return self.kills


def leaks(run):
    return [one.cause for one in run.findings if one.id == "memory_growth"]


@pytest.mark.parametrize("holder", ["process", "shared", "workers", "children"])
def test_a_leak_that_begins_late_has_its_holder_rate_and_time_left(holder):
    job = Growing(**{holder: lambda seconds: 400 + 10 * max(seconds - 600, 0)})
    job.train(1230, 0.5)
    assert [kind for kind, _ in job.events()] == ["memory_growth"]
    run = job.end()
    assert leaks(run) == [holder]
    assert any(f"by {rate} MB a minute. At that rate it would run out in 1" in run.verdict for rate in range(520, 620))


def test_a_slow_leak_shows_below_the_ups_and_downs_of_a_step():
    draw = random.Random(1)
    job = Growing(process=lambda seconds: 400 + 0.2 * seconds + draw.choice([0, 0, 500 * draw.random()]))
    job.train(1800, 1)
    assert leaks(job.end()) == ["process"]


def test_a_fast_leak_in_little_room_is_told_before_half_is_gone():
    job = Growing(limit=1400 * MB, process=lambda seconds: 400 + 100 * seconds)
    job.train(50)
    assert job.events()


def test_growth_on_the_device():
    job = Growing()
    for number in range(60):
        job.journal.add_note(DeviceMemory(GB + number * 20 * MB, 10 * GB, 3 * GB, 5 * GB))
        job.train(2, 0.5)
    run = job.end()
    assert (leaks(run), run.ranks[0].peak_device_bytes) == (["device"], 5 * GB)


@pytest.mark.parametrize(
    "holders",
    [
        {"process": lambda seconds: 400 + 100 * min(seconds, 7)},
        {"process": lambda seconds: 1200 - 800 * math.exp(-seconds / 4)},
        {"process": lambda seconds: 400 + 900 * random.Random(seconds).random()},
        {"process": lambda seconds: 400 + 500 * (seconds > 100)},
        {"workers": lambda seconds: 50 * (seconds % 8)},
    ],
)
def test_what_levels_off_or_comes_and_goes_is_no_leak(holders):
    job = Growing(**holders)
    job.train(600, 0.5)
    assert (job.events(), leaks(job.end())) == ([], [])


def test_a_cache_that_fills_ever_more_slowly_is_never_told():
    job = Growing(
        process=lambda seconds: 400 + 2000 * (1 - math.exp(-seconds / 5)) + 12 * min(seconds, 30), limit=99 * GB
    )
    job.train(600)
    assert not job.events()


def test_a_batch_that_is_held_and_never_read_counts():
    loader = torch.utils.data.DataLoader(
        [0] * 4, num_workers=1, collate_fn=lambda _: torch.ones(5 * MB), multiprocessing_context="fork"
    )
    kept = list(loader)
    assert ProcessTree(os.getpid()).read(0, 0).shared >= sum(batch.nbytes for batch in kept)


def test_a_finding_goes_when_its_cache_is_full():
    job = Growing(process=lambda seconds: 400 + 20 * min(seconds, 40))
    job.train(120, 0.5)
    assert (len(job.events()), leaks(job.end())) == (1, [])


@pytest.mark.parametrize(
    ("kills", "said"), [(1, "show that the kernel's OOM killer struck"), (0, "show no kill by the kernel")]
)
def test_the_oom_killer_is_only_blamed_where_the_counters_show_it(kills, said):
    job = Growing(workers=lambda seconds: 100 * seconds)
    job.train(50, 0.5)
    job.kills, job.died = kills, "the job was killed by SIGKILL"
    assert ("out_of_memory" in [one.id for one in job.end().findings]) == bool(kills)
    printed = cli("analyse", "out").stdout
    assert said in printed and "400 MB in the job's own process, 2." in printed and "workers keeps growing" in printed


def test_the_count_of_kills_is_read_in_both_versions_of_cgroups(tmp_path):
    for line, file, count in (
        ("0::/job", "job/memory.events", 2),
        ("4:memory:/job", "memory/job/memory.oom_control", 1),
    ):
        Path("membership").write_text(line)
        assert oom_kills(Path("membership"), tmp_path) is None
        Path(file).parent.mkdir(parents=True), Path(file).write_text(f"oom 7\noom_kill {count}\n")
        assert oom_kills(Path("membership"), tmp_path) == count


def test_pages_that_a_child_shares_count_once_until_it_copies_them():
    script = """if True:
        import os
        held = bytearray(b"x") * 200_000_000
        if os.fork():
            os._exit(os.wait()[1])
        print(flush=True), input()
        held[::4096] = held[::4096]
        print(flush=True), input()
    """
    with subprocess.Popen(
        [sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as process:
        tree = ProcessTree(process.pid)
        process.stdout.readline()
        level = tree.read(0, 0)
        assert level.process > 200 * MB > 20 * level.children
        process.stdin.write(b"\n"), process.stdout.readline()
        wait_for(lambda: tree.read(0, 0).children > 190 * MB)
        process.stdin.write(b"\n")
    assert tree.read(0, 0) is None


@pytest.mark.slow
def test_a_leak_asks_for_one_capture_which_names_its_line():
    job("monitor/memory", "leak")
    summary = analyse("out")
    (finding,) = [one for one in summary.runs[0].findings if one.id == "memory_growth"]
    assert (finding.cause, finding.where) == ("process", "memory.py:18 in leak")
    assert sum(capture.ranks[0].options["with_memory"] for capture in summary.captures) == 1


@pytest.mark.parametrize(
    ("way", "found", "said"),
    [
        ("allocate", "out_of_memory", "ran out of host memory, at memory.py"),
        ("worker", "worker_killed", "in the DataLoader's workers"),
    ],
)
def test_a_real_death_has_who_held_how_much(way, found, said):
    job("monitor/memory", way, status=1)
    assert analyse("out").runs[0].findings[0].id == found
    assert said in cli("analyse", "out").stdout
