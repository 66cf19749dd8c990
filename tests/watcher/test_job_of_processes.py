"""The runs under one `profiler run` as one job, and runs as attempts of one job, on a fake clock."""

import itertools
import json
import os
import signal
import socket
import time
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
from fake_job import FakeJob
from test_wall_clock import Training, attempt

from profiler import analyse
from profiler.analysis.loading.job_status import read_whole_status
from profiler.cli.shared import choose_whole_job
from profiler.common.stacks import Location
from profiler.config.loading import load_config
from profiler.integrations import helper_budget
from profiler.records.attempt import Failure, Launch, Spent
from profiler.records.jobs import group_runs
from profiler.records.journal_notes import GOT_SIGTERM, Ended
from profiler.records.script import SCRIPT_VARIABLE, Script, ScriptFile, ScriptStatus, link_run
from profiler.report import job_brief
from profiler.watcher.activities import activity_at_startup

CONTROL = Path("out/control")
PYTHON = "/usr/lib/python3.11"
NO_PROCESS = 1 << 30
TERMINATED = Ended(GOT_SIGTERM, 0, was_killed=True, ending="killed", got_sigterm=True, wait_status=signal.SIGTERM)
KILLED = Ended("the job was killed by SIGKILL", 0, was_killed=True, ending="killed", wait_status=signal.SIGKILL)
REAPED = Ended("the job died without a word", 0, was_killed=True, ending="killed")
CRASHED = Ended("the job was killed by SIGSEGV", 0, was_killed=True, ending="failed", wait_status=signal.SIGSEGV)
EXITED = Ended("the job exited with status 1", 0, was_killed=True, ending="failed", wait_status=1 << 8)
RAISED = Ended("the job ended with KeyError", 0, ending="failed", failure=Failure("KeyError", "train.py:9 in act"))


@pytest.fixture
def script(monkeypatch):
    """Return a script that is no longer there, and has not come to its end by itself."""
    os.mkdir("notes")
    script = Script("id", "train.py", socket.gethostname(), NO_PROCESS, "notes", time.time())
    monkeypatch.setenv(SCRIPT_VARIABLE, msgspec.json.encode(script).decode())
    script.note_of(1).touch()
    return script


def helper(name, role, ended=None, trains=False, hang_seconds=300, **launch):
    """Return a helper that has made its steps. With `ended`, it has ended in that way."""
    launch = Launch(script="train.py", role=role, script_id="id", is_helper=True, **launch)
    described = {"run": name, "monitor_folder": f"out/monitor/{name}/rank00000", "launch": launch, "first_step": 1}
    job = Training(job=described, hang_seconds=hang_seconds)
    link_run(CONTROL, name, launch)
    if trains:
        job.learn(20)
    else:
        job.train(30)
    job.report_status()
    if ended:
        job.died = ended.reason
        job.death = lambda now: msgspec.structs.replace(ended, at=now)
        job.stop()
    return job


def set_script(ending=None, cause=None):
    file = ScriptFile(CONTROL, "id")
    file.create("train.py")
    if ending:
        file.end(ScriptStatus("train.py", ending, cause))
    return file


def status():
    return read_whole_status(choose_whole_job(Path("out"), None, must_be_running=False))


@pytest.mark.parametrize(
    ("ended", "sent", "has_returned", "is_ray_worker", "state"),
    [
        (TERMINATED, signal.SIGTERM, False, False, "finished"),
        (REAPED, signal.SIGTERM, False, False, "finished"),
        (KILLED, signal.SIGKILL, False, False, "finished"),
        (TERMINATED, None, True, False, "finished"),
        (TERMINATED, None, False, False, "killed"),
        (KILLED, None, True, False, "killed"),
        (KILLED, signal.SIGTERM, True, False, "killed"),
        (CRASHED, signal.SIGTERM, True, False, "failed"),
        (RAISED, signal.SIGTERM, True, False, "failed"),
        (EXITED, None, True, False, "failed"),
        (EXITED, None, True, True, "finished"),
        (KILLED, None, True, True, "finished"),
        (KILLED, None, False, True, "killed"),
        (CRASHED, None, True, True, "failed"),
    ],
)
def test_only_a_helper_that_its_job_has_ended_is_no_failure(script, ended, sent, has_returned, is_ray_worker, state):
    if sent:
        script.note_signal(1, sent)
    if has_returned:
        script.note_return()
    helper("a", "act", ended, trains=True, is_ray_worker=is_ray_worker)
    (run,) = analyse("out").runs
    assert (run.role, run.state, run.wall_clock.seconds_in("lost") > 0) == ("act", state, state != "finished")


@pytest.mark.parametrize(
    ("ending", "second", "state", "said"),
    [
        (None, TERMINATED, "running", "Its profiled processes: act, learn."),
        ("finished", TERMINATED, "finished", "The job has finished."),
        ("failed", TERMINATED, "failed", "The script train.py ended with OSError."),
        ("finished", RAISED, "failed", "A process that runs learn ended with KeyError, at train.py:9 in act."),
        ("failed", RAISED, "failed", "A process that runs learn ended with KeyError"),
    ],
)
def test_status_and_analyse_give_the_job_one_state(script, ending, second, state, said):
    script.note_signal(1, signal.SIGTERM)
    helper("a", "act", TERMINATED)
    helper("b", "learn", second)
    set_script(ending, "the job ended with OSError")
    for answer in (status(), analyse("out").job):
        assert answer.state == state
        assert said in answer.verdict


def test_a_script_that_is_no_longer_heard_of_is_silent(script):
    script.note_return()
    helper("a", "act", TERMINATED)
    os.utime(set_script().path, (0, 0))
    assert status().state == "silent"


def test_live_helpers_are_one_status_with_one_set_of_metrics(script):
    from prometheus_client import generate_latest

    from profiler.report.prometheus import registry_of

    helper("a", "act")
    helper("b", "learn")
    assert [(rank.run, rank.role, rank.state) for rank in status().ranks] == [
        ("a", "act", "running"),
        ("b", "learn", "running"),
    ]
    metrics = generate_latest(registry_of(status)).decode()
    assert metrics.count("# TYPE step_profiler_step ") == metrics.count("step_profiler_healthy{") == 1
    assert 'step_profiler_step{rank="0",run="b"}' in metrics


def test_the_brief_answer_has_each_role_once_and_the_learner_first(script):
    script.note_return()
    helper("a", "act", TERMINATED)
    helper("b", "learn", TERMINATED, trains=True)
    helper("c", "act", TERMINATED)
    answer = job_brief.as_json(analyse("out"))
    assert [run["role"] for run in answer["runs"]] == ["learn", "act"]
    assert len(json.dumps(answer)) < 4000


def test_the_scripts_of_torchruns_ranks_are_joined_by_their_run():
    scripts_by_run = {"old": set(), "ranks": {"0", "1"}, "other": {"9"}, "actor0": {"0"}, "actor1": {"1"}}
    assert group_runs(scripts_by_run) == [["old"], ["other"], ["ranks", "actor0", "actor1"]]


@pytest.mark.parametrize("is_in_a_task", [False, True])
def test_a_pools_worker_hangs_only_inside_a_task(is_in_a_task):
    job = helper("a", "trial", trains=True, hang_seconds=3)
    job.stack_below = [Location("/project/train.py", 5, "trial")] * is_in_a_task
    job.stack_below.append(Location(f"{PYTHON}/multiprocessing/queues.py", 365, "get"))
    job.spend(10, Location(f"{PYTHON}/multiprocessing/pool.py", 114, "worker"))
    assert any(kind == "hang" for kind, _ in job.events()) == is_in_a_task


def test_a_few_helpers_of_each_role_stand_for_all(script, monkeypatch):
    exit_hooks = []
    monkeypatch.setattr(helper_budget, "ProcessHooks", lambda at_exit, in_child: exit_hooks.append(at_exit))
    monkeypatch.setattr(helper_budget, "spare_bytes", lambda _: 1 << 40)

    monkeypatch.setattr(helper_budget, "is_running", lambda _: True)
    pids = itertools.count(1)

    def next_helper(role, pid=None):
        pid = pid or next(pids)
        monkeypatch.setattr(helper_budget, "os", SimpleNamespace(getpid=lambda: pid, readlink=os.readlink))
        monkeypatch.setattr(helper_budget, "find_role", lambda: role)
        config = load_config({"static_param": {"save_path": "out"}, "monitor": {"enable": True}})
        config = helper_budget.config_within_budget(config)
        return config.profile_type if config.enable else None

    assert [next_helper("act") for _ in range(10)] == ["static"] * 2 + ["dynamic"] * 6 + [None] * 2
    assert next_helper("act", pid=1) == "static"
    assert next_helper("learn") == "static"
    monkeypatch.setattr(helper_budget, "is_running", lambda _: False)
    assert [next_helper("act") for _ in range(9)] == ["dynamic"] * 8 + [None]

    helper("a", "act")
    monkeypatch.setattr(helper_budget, "error_at_exit", KeyError)
    exit_hooks[0]()
    assert (status().state, status().verdict) == ("failed", "A process that runs act ended with KeyError.")


def in_slurm(**launch):
    return Launch(**{"script": "train.py", "job_id": "7", **launch})


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ({"first_step": 1}, {"first_step": 1}, 1),
        ({"first_step": 500}, {"first_step": 500}, 1),
        ({"first_step": 500, "dies": True}, {"first_step": 500}, 2),
        ({"launch": in_slurm(), "dies": True}, {"launch": in_slurm()}, 1),
        ({"launch": in_slurm(), "saves_after": [5]}, {"launch": in_slurm()}, 1),
        ({"launch": in_slurm(), "dies": True}, {"launch": in_slurm(restarts=1)}, 2),
        ({"launch": in_slurm(), "dies": True, "saves_after": [5]}, {"launch": in_slurm(script="score.py")}, 1),
        ({"launch": in_slurm(script_id="s"), "dies": True, "saves_after": [5]}, {"launch": in_slurm(script_id="s")}, 1),
    ],
)
def test_a_run_is_another_attempt_only_if_it_resumes(first, second, count):
    attempt("a", 0, steps=10, **first)
    attempt("b", 20, steps=10, **second)
    assert len(analyse("out").wall_clock.attempts) == count


def test_runs_in_two_save_paths_are_no_attempts_of_one_job():
    os.mkdir("both")
    attempt("a", 0, dies=True)
    os.rename("out", "both/first")
    attempt("b", 20, first_step=80)
    os.rename("out", "both/second")
    assert [len(run.wall_clock.attempts) for run in analyse("both").runs] == [1, 1]


def test_a_run_that_finished_has_lost_nothing():
    attempt("a", 0, saves_after=[60])
    attempt("b", 20, first_step=60)
    summary = analyse("out")
    assert [attempt.steps_lost for attempt in summary.wall_clock.attempts] == [0, 0]
    assert "lost_work" not in {finding.id for finding in summary.runs[-1].findings}


def test_two_failures_give_a_checkpoint_interval():
    attempt("a", 0, dies=True, saves_after=[60], launch=in_slurm())
    attempt("b", 20, dies=True, saves_after=[60], launch=in_slurm())
    (finding,) = [finding for finding in analyse("out").runs[-1].findings if finding.id == "lost_work"]
    assert "save after every 6.9" in finding.advice  # The root of 2 x 2 s x 12 s.


@pytest.mark.parametrize(
    ("called", "steps", "fixes"),
    [
        (Location("/project/data.py", 8, "build_index"), 20, ["inspect_startup"]),
        (Location(f"{PYTHON}/site-packages/pandas/io/parsers.py", 8, "read_csv"), 20, ["prepare_before_the_job"]),
        (Location(f"{PYTHON}/site-packages/torch/nn/modules/module.py", 8, "_call_impl"), 20, []),
        (Location(f"{PYTHON}/multiprocessing/process.py", 8, "join"), 20, []),
        (Location("/project/data.py", 8, "build_index"), 0, []),
    ],
)
def test_start_up_is_a_finding_only_on_evidence(called, steps, fixes):
    part = activity_at_startup([Location("/project/train.py", 3, "main"), called], lambda frame: frame.function)
    job = FakeJob(job={"before_start": [Spent(part.activity, 20, part.where, part.detail, part.location)]})
    job.train(steps)
    run = job.end()
    assert [finding.fix for finding in run.findings] == fixes
    assert (run.wall_clock.seconds_in("startup") >= 20) == bool(steps)


def test_the_helper_that_stands_still_comes_first_and_not_the_one_that_waits_for_it(script):
    set_script()
    waiter = helper("a", "act", trains=True)
    waiter.stack_below = [Location(f"{PYTHON}/multiprocessing/synchronize.py", 95, "__enter__")]
    sleeper = helper("b", "act", trains=True)
    for job, line in ((waiter, 51), (sleeper, 52)):
        job.spend(9, Location("/project/utils.py", line, "record"))
        job.report_status()
    assert status().stands_still
    assert "stood still" in status().verdict and "utils.py:52" in status().verdict
