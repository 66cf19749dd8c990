"""A job in which `profiler run` has found no step."""

from fake_job import THREAD, FakeJob

from profiler.records.journal import LOADER, PHASE_BEGINS
from profiler.records.journal_notes import StepsFound


def job_without_steps():
    job = FakeJob(hang_seconds=5)
    job.journal.add_note(StepsFound("none"))
    return job


def test_it_is_no_hang_merely_for_that():
    job = job_without_steps()
    job.spend(30)
    assert job.events() == []
    run = job.end()
    assert (run.step_on, run.headline) == ("none", "No step has been found.")


def test_a_first_batch_that_never_comes_is_a_hang():
    job = job_without_steps()
    job.journal.write(PHASE_BEGINS, LOADER, 0, THREAD, job.now, 0)
    job.spend(30)
    assert job.events() == [("hang", 0)]
