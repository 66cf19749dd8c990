"""`profiler run` with no flags ends up with one run, and with captures of the job's real steps."""

from pathlib import Path

import pytest
from support import cli, job_file, names, python, steps_in, traces

from profiler import analyse

JOB = job_file("launcher/changes_its_steps")
HABITS = job_file("launcher/has_habits")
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


@slow
def test_a_capture_of_steps_that_the_user_has_chosen_is_kept_when_the_count_begins_again():
    cli("run", "--set=static_param.start_step=20", "--set=static_param.end_step=22", JOB, "teacher_first")
    assert [steps_in(trace) for trace in traces("profiling")] == [[20, 21]]


@slow
def test_a_servers_worker_is_monitored_before_its_first_request():
    cli("run", JOB, "idle_server_worker")
    assert "serve" in [run.role for run in analyse("profiling").runs]


@slow
@pytest.mark.parametrize(
    "habit", ["waits_for_a_signal", "changes_its_folder", "imports_the_profiler_first", "looks_into_its_model"]
)
def test_a_script_with_a_habit_does_as_it_does_alone(habit):
    Path("alone").mkdir()
    alone = python(HABITS, habit, cwd="alone", fresh=True)
    launched = python("-m", "profiler", "run", HABITS, habit, fresh=True)
    assert launched.stdout == alone.stdout
    assert [rank.step for rank in analyse("profiling").runs[0].ranks] == [12]


@slow
def test_a_script_that_prints_its_help_leaves_no_run():
    result = python("-m", "profiler", "run", HABITS, "prints_its_help", fresh=True)
    assert result.stdout.startswith("usage: torch")
    assert "[profiler]" not in result.stderr
    assert not list(Path().rglob("*.monitor.json"))


@slow
@pytest.mark.parametrize("habit", ["patches_before_torch", "patches_after_torch"])
def test_a_script_with_green_threads_is_left_alone(habit):
    result = python("-m", "profiler", "run", HABITS, habit, fresh=True)
    assert result.stdout.endswith("trained\n")
    assert result.stderr.count("gevent or eventlet") == 1
    assert "Traceback" not in result.stderr


@slow
def test_start_refuses_beside_green_threads():
    code = (
        "from gevent import monkey; monkey.patch_all()\n"
        "from profiler import Profiler\n"
        "with Profiler({'enable': True, 'static_param': {'start_step': 0, 'end_step': 1}}) as prof: prof.step()\n"
        "print(prof.captures)"
    )
    result = python("-c", code, fresh=True)
    assert (result.stdout, "gevent or eventlet" in result.stderr) == ("[]\n", True)
