"""`profiler run` with no flags ends up with one run, and with captures of the job's real steps."""

import pytest
from support import cli, job_file, names, python, traces

from profiler import analyse

JOB = job_file("launcher/changes_its_steps")
slow = pytest.mark.slow


def assert_one_run(step_on, ranks):
    summary = analyse("profiling")
    (run,) = summary.runs
    assert (run.step_on, run.state) == (step_on, "finished")
    assert [rank.step for rank in run.ranks] == [12] * ranks
    assert {(capture.step_on, len(capture.ranks)) for capture in summary.captures} == {(step_on, ranks)}


def test_training_replaces_the_inference_before_it():
    told = cli("run", JOB, "teacher_first").stderr
    assert_one_run("optimizer", ranks=1)
    assert all("Optimizer.step#SGD.step" in names(trace) for trace in traces("profiling"))
    assert "Each step ends with an optimizer's step." in " ".join(told.split())
    assert told.count("[profiler]") == 1


@slow
@pytest.mark.parametrize(
    ("way", "step_on", "ranks"),
    [("by_hand", "backward", 1), ("waiting_parent", "optimizer", 1), ("late_group", "optimizer", 2)],
)
def test_the_run_is_that_of_the_real_steps(way, step_on, ranks):
    cli("run", JOB, way)
    assert_one_run(step_on, ranks)


@slow
def test_a_rank_that_counts_anew_stays_in_the_run_of_the_others():
    python("-m", "profiler", "run", JOB, "one_rank_validates", ranks=2)
    assert_one_run("optimizer", ranks=2)


def test_a_script_without_steps_has_a_run():
    told = cli("run", JOB, "no_steps").stderr
    (run,) = analyse("profiling").runs
    assert (run.step_on, run.state) == ("none", "finished")
    assert "No step has been found." in told


@slow
def test_a_whole_call_of_generate_is_a_step_with_a_first_token():
    window = ["--set=static_param.start_step=1", "--set=static_param.end_step=2"]
    cli("run", *window, job_file("launcher/generates"))
    summary = analyse("profiling")
    generation = summary.captures[0].ranks[0].generation
    assert (summary.runs[0].step_on, summary.runs[0].ranks[0].step) == ("generate", 2)
    assert (generation.prefills, generation.decodes) == (1, 3)
    assert generation.time_to_first_token_us >= 80_000
