"""One cause of slow steps is one finding, with its true first step, on a fake clock."""

import random

import pytest
from fake_job import FakeJob

from profiler.common.stacks import Location
from profiler.records.journal_notes import CaptureState, PlannedWindow

READ = Location("/project/data.py", 11, "read_shard")
PARSE = Location("/project/data.py", 20, "parse")


def train_with(job, steps, seconds, frame=READ):
    for _ in range(steps):
        job.spend(seconds, frame)
        job.train(1)


@pytest.mark.parametrize("first_slow_step", [50, 58, 64, 80])
def test_a_slowdown_has_its_first_step_before_in_and_after_a_capture(first_slow_step):
    job = FakeJob()
    job.journal.add_note(PlannedWindow(55, 56, 70, "command"))
    for step in range(160):
        if step in (70, 95):
            job.journal.add_note(CaptureState("publishing" if step == 70 else "idle", {}, None))
        train_with(job, 1, 0.5 if step >= first_slow_step else 0)
    (finding,) = job.end().findings
    assert (finding.id, finding.fix) == ("slowdown", "undo_change")
    assert f"at step {first_slow_step} " in finding.message


def test_steady_growth_at_one_line_is_one_finding():
    job = FakeJob()
    job.train(60)
    for step in range(400):
        train_with(job, 1, 0.002 * step)
    (finding,) = job.end().findings
    assert (finding.id, finding.fix, finding.where) == ("slowdown", "find_what_grows", "data.py:11 in read_shard")
    assert finding.share > 0.8


def test_a_slowdown_is_not_put_down_to_a_rare_long_step_that_comes_after_it():
    job = FakeJob()
    job.train(60)
    for _ in range(3):
        train_with(job, 40, 0.08)
        train_with(job, 1, 8, PARSE)
    train_with(job, 20, 0.08)
    assert [finding.location for finding in job.end().findings if finding.id == "slowdown"] == [READ]


def test_slowdowns_at_two_lines_stay_two():
    job = FakeJob()
    job.train(60)
    train_with(job, 60, 0.08)
    for _ in range(60):
        job.spend(0.15, PARSE)
        train_with(job, 1, 0.08)
    assert {finding.location for finding in job.end().findings} == {READ, PARSE}


def test_one_stall_over_two_lines_is_one_finding_that_names_both():
    job = FakeJob()
    for number in range(8):
        job.train(20 + number)
        job.spend(0.6 if number % 2 else 0.4, READ)
        train_with(job, 1, 0.5, PARSE)
    (finding,) = job.end().findings
    assert "in read_shard" in finding.message
    assert "in parse" in finding.message
    assert "8 steps" in finding.evidence[0]


def test_a_short_stall_that_is_sampled_now_at_one_line_and_now_at_another_is_one_finding():
    job = FakeJob()
    draw = random.Random(1)
    for _ in range(14):
        job.train(9, 0.02)
        job.spend(0.1, draw.choice([READ, PARSE]))
        job.train(1, 0.02)
    (finding,) = job.end().findings
    assert "every 10 steps" in finding.message


@pytest.mark.parametrize("parse_in", [range(19, 200, 20), range(29, 200, 40)])
def test_stalls_with_periods_of_their_own_stay_two(parse_in):
    job = FakeJob()
    for step in range(200):
        if step in parse_in:
            job.spend(1.2, PARSE)
        train_with(job, 1, 1 if step % 20 == 9 else 0)
    assert {finding.location for finding in job.end().findings} == {READ, PARSE}
