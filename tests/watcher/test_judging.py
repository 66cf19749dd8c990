"""What the watcher makes of a journal, on a fake clock."""

from pathlib import Path

import pytest
from fake_job import MAIN, THREAD, FakeJob

from profiler import analyse
from profiler.common.stacks import Location
from profiler.records.journal_notes import CaptureWanted, IgnoredStep, Namesakes
from profiler.watcher import arrivals
from profiler.watcher.control import Listener

READ, PARSE = Location("/project/data.py", 11, "read_shard"), Location("/project/data.py", 20, "parse")


def test_a_stall_has_its_place_period_and_total():
    job = FakeJob()
    for _ in range(5):
        job.train(19), job.spend(1, READ), job.train(1)
    (finding,) = job.end().findings
    assert (finding.id, finding.where) == ("stall", "data.py:11 in read_shard")
    assert "every 20 steps" in finding.message
    assert (finding.fix, finding.gain_high_us) == ("look_into_stall", pytest.approx(50_000))
    assert job.events() == [("slow_step", step) for step in range(19, 100, 20)]


def test_a_new_stall_finds_room_in_a_full_table():
    job = FakeJob()
    for number in range(40):
        job.train(12), job.spend(0.3, Location("/project/once.py", 1, f"setup_{number}")), job.train(1)
    for _ in range(10):
        job.train(12), job.spend(1, READ), job.train(1)
    assert [finding.where for finding in job.end().findings] == ["data.py:11 in read_shard"]


def test_a_slowdown_says_when_it_began_and_which_line_grew_and_asks_for_a_capture(monkeypatch):
    job, notes = FakeJob(), []
    monkeypatch.setattr(Listener, "update", lambda _, new, *__: notes.extend(new))
    job.train(60)
    for _ in range(60):
        job.spend(0.05, READ), job.train(1)
    (finding,) = job.end().findings
    assert (finding.id, finding.where) == ("slowdown", "data.py:11 in read_shard")
    assert "from 100 ms to 150 ms at step 60" in finding.message
    assert [note.source for note in notes if isinstance(note, CaptureWanted)] == ["monitor"]


def test_a_watcher_that_comes_late_judges_the_steps_before_it():
    job = FakeJob()
    for step in range(40):
        job.spend(0.2 if step == 25 else 0.01, is_watched=False), job.step()
    assert [slow.step for slow in job.end().ranks[0].slow_steps] == [25]


def test_a_hang_is_told_once_at_hang_seconds_and_ends_with_its_step():
    job = FakeJob()
    job.train(30), job.spend(299, READ)
    assert job.events() == []
    job.spend(100, READ)
    assert job.events() == [("hang", 30)]
    assert Path("out/monitor/run/rank00000/hang-step30.txt").read_text() == "all stacks"
    job.train(5)
    (hang,) = job.end().ranks[0].hangs
    assert (hang.where, hang.state) == ("data.py:11 in read_shard", "own")
    assert hang.ended_at - hang.began_at == pytest.approx(399.1, abs=0.01)


def test_a_step_that_a_trainer_has_excused_is_not_slow():
    job = FakeJob()
    job.train(30), job.journal.add_note(IgnoredStep(30)), job.spend(20, READ), job.train(5)
    assert (job.end().findings, job.events()) == ([], [])


@pytest.mark.parametrize("with_the_watcher", [False, True])
def test_a_suspension_is_neither_a_hang_nor_a_slow_step_and_hides_no_later_hang(with_the_watcher):
    job = FakeJob(hang_seconds=5)
    job.train(30)
    job.suspended = True
    job.spend(60, is_watched=not with_the_watcher)
    job.suspended = False
    job.spend(3), job.train(30)
    assert job.events() == []
    job.spend(6, READ)
    assert job.events() == [("hang", 60)]
    assert job.end().ranks[0].timers[0].max_us == pytest.approx(100_000)


@pytest.mark.parametrize(
    ("outside", "words"),
    [
        ({THREAD: [MAIN, PARSE]}, "is at data.py:20 in parse, in native code that holds the GIL"),
        ({}, "holds the GIL. The last stack sample, from 6 seconds earlier, is at train.py:10 in train"),
    ],
)
def test_a_job_that_cannot_run_python_is_placed_from_outside_or_by_its_last_sample(outside, words):
    job = FakeJob(hang_seconds=5)
    job.train(30)
    job.runs_python, job.stacks_from_outside = False, outside
    job.spend(10, PARSE)
    assert words in analyse("out").runs[0].verdict


def test_a_job_that_has_finished_is_not_hung_whatever_it_did_after_its_last_step():
    job = FakeJob(hang_seconds=5)
    job.train(30), job.spend(10, PARSE)
    run = job.end()
    assert run.state == "finished" and not any(finding.is_ongoing_hang for finding in run.findings)


@pytest.mark.parametrize("environment", ["base", "torch"])
def test_an_idle_server_is_not_hung_whatever_its_environment_is_called(environment):
    job = FakeJob(hang_seconds=5)
    job.train(30)
    job.stack_below = [Location(f"/opt/conda/envs/{environment}/lib/python3.11/selectors.py", 415, "select")]
    job.spend(10, Location("/home/me/torch/ml-packages/serve.py", 9, "serve"))
    (run,) = analyse("out").runs
    assert (run.state, run.findings) == ("running", [])
    assert "waiting for a request since step 30, at serve.py:9" in run.warnings[0]


def test_a_killed_job_has_its_last_steps():
    job = FakeJob(flush_seconds=1000)
    job.train(47)
    job.died = "the job was killed by SIGKILL"
    (rank,) = job.end().ranks
    assert (rank.ended, [one.step for one in rank.incidents[-1].steps]) == (job.died, list(range(35, 47)))
    assert not job.journal.path.exists()


def test_a_watcher_that_is_started_again_counts_each_step_once():
    job = FakeJob(flush_seconds=3)
    for _ in range(4):
        job.train(49), job.spend(1, READ), job.train(1), job.train(7)
        job.start_watcher()
    (rank,) = job.end().ranks
    assert (rank.timers[0].count, sum(one.steps for one in rank.stretches)) == (4 * 57 - 10, 4 * 57)
    assert [slow.step for slow in rank.slow_steps] == [49, 106, 163, 220]


def test_two_files_of_one_name_are_two_places():
    job, files = FakeJob(), ["/project/audio/utils.py", "/project/text/utils.py"]
    job.journal.add_note(Namesakes(files))
    for file in files * 3:
        job.train(20), job.spend(2, Location(file, 5, "load")), job.train(1)
    assert {one.where for one in job.end().findings} == {"audio/utils.py:5 in load", "text/utils.py:5 in load"}


@pytest.mark.parametrize("jump", [-3600, -1, 1, 3600])
def test_calls_keep_their_times_when_the_wall_clock_is_set(monkeypatch, jump):
    clock, offset = arrivals.UnixClock(0, 10**18), 10**18
    monkeypatch.setattr(arrivals, "unix_offset_ns", lambda: offset)
    times, stamps = range(0, 10**10, 10**8), []
    for now in times:
        offset = 10**18 + jump * 10**9 * (now > 5 * 10**9)
        stamps.append((now + offset) / 1e9)
        clock.observe(now)
    assert clock.to_monotonic(stamps, times[-1]) == pytest.approx(list(times), abs=1000)
