"""Each place in the monitor's record has its full path beside the short text, on a fake clock."""

from pathlib import Path

import pytest
from fake_job import THREAD, FakeJob
from fake_ranks import monitored

from profiler.common.stacks import Location
from profiler.records import journal
from profiler.records.attempt import Spent
from profiler.records.monitor_record import read_monitor_record

READ = Location("/project/input/data.py", 11, "read_shard")
PARSE = Location("/project/input/data.py", 20, "parse")
COMPILING = Location("/env/site-packages/torch/_dynamo/convert_frame.py", 9, "compile_inner")
SAVING = Location("/env/site-packages/torch/serialization.py", 9, "_save")


def record_path(rank=0):
    return Path(f"out/monitor/run/rank{rank:05d}/rank{rank:05d}.monitor.json")


def final_record(job):
    job.stop()
    return read_monitor_record(str(record_path()))


@pytest.mark.parametrize("prefix", ["", "torch.compile, at ", "garbage collection, at "])
def test_a_slow_step_and_its_stall_have_the_users_line_whatever_their_cause(prefix):
    job = FakeJob()
    job.train(30)
    if prefix == "torch.compile, at ":
        job.stack_below = [COMPILING]
    job.spend(1, READ)
    job.stack_below = []
    if prefix == "garbage collection, at ":
        job.journal.write(journal.TIMER, journal.GC, 30, THREAD, job.now, 10**9)
    job.train(5)
    record = final_record(job)
    (slow_step,) = record.slow_steps
    (stall,) = record.stalls.values()
    assert (slow_step.where, stall.where) == (f"{prefix}data.py:11 in read_shard", "data.py:11 in read_shard")
    assert slow_step.location == stall.location == READ


def test_a_slow_step_without_a_sample_has_no_location():
    job = FakeJob()
    job.train(30)
    job.runs_python = False
    job.train(1, seconds=1)
    (slow_step,) = final_record(job).slow_steps
    assert slow_step.where.startswith("not sampled")
    assert slow_step.location is None


def test_a_slowdown_has_the_line_that_grew():
    job = FakeJob()
    job.train(60)
    for _ in range(60):
        job.spend(0.05, READ)
        job.train(1)
    (slowdown,) = final_record(job).slowdowns
    assert slowdown.location == READ


@pytest.mark.parametrize(
    ("runs_python", "from_outside", "expected"),
    [(True, {}, PARSE), (False, {THREAD: [PARSE]}, PARSE), (False, {}, READ)],
)
def test_a_hang_has_its_line_from_the_job_from_outside_or_from_the_last_sample(runs_python, from_outside, expected):
    job = FakeJob(hang_seconds=5)
    job.train(30)
    job.spend(0.1, READ)
    job.runs_python = runs_python
    job.stacks_from_outside = from_outside
    job.spend(10, PARSE)
    (hang,) = final_record(job).hangs
    assert hang.location == expected


def test_the_places_of_a_ranks_own_work_have_their_lines():
    monitored(lambda rank, _: [rank.work("augment", 0.03), rank.collective()])
    place = read_monitor_record(str(record_path(1))).arrivals[-1].places[0]
    assert place.location == Location("/project/data.py", 11, "augment")


def test_the_wall_clock_keeps_its_lines_when_the_watcher_is_started_again():
    setup = Location("/project/setup.py", 3, "download")
    job = FakeJob(job={"before_start": [Spent("startup", 3, "setup.py:3 in download", location=setup)]})
    job.spend(5, PARSE)
    job.train(30)
    job.spend(2, READ)
    job.train(200)
    job.start_watcher()
    job.train(30)
    job.stack_below = [SAVING]
    job.spend(2, PARSE)
    job.journal.write(journal.TIMER, journal.SAVE, 260, THREAD, job.now, 2 * 10**9)
    job.stack_below = []
    job.train(5)
    parts = final_record(job).spent.parts
    located = {(part.activity, part.location) for part in parts if part.seconds > 1}
    assert located == {
        ("startup", setup),
        ("startup", PARSE),
        ("stall", READ),
        ("checkpoint", PARSE),
        ("training", None),
    }
    assert all((part.where is None) == (part.location is None) for part in parts)


def test_the_record_stays_bounded_however_many_lines_are_slow():
    job = FakeJob(flush_seconds=60)
    sizes = []
    for number in range(450):
        job.train(6, seconds=0.01)
        job.spend(0.2, Location(f"/project/{'deep/' * 40}file{number:03d}.py", 1, "load"))
        job.train(1, seconds=0.01)
        if number == 300:
            sizes.append(record_path().stat().st_size)
    record = final_record(job)
    assert record.slow_step_count > 400
    assert all(slow_step.location for slow_step in record.slow_steps)
    assert record_path().stat().st_size < 1.2 * sizes[0]
