"""Real jobs whose script starts the processes that step."""

import json
import signal

import pytest
from support import cli, job_file, wait_for

from profiler import analyse

pytestmark = pytest.mark.slow
JOB = job_file("launcher/has_helpers")


def test_helpers_that_the_script_ends_are_one_job_that_has_finished():
    told = cli("run", JOB, "none").stderr
    assert "The job has finished." in told
    assert "SIGTERM" not in told
    status = json.loads(cli("status", "profiling", "--check", "--json").stdout)
    assert sorted(run["role"] for run in status["runs"]) == ["Actor", "rollout", "rollout", "score", "trial"]
    assert {run.state for run in analyse("profiling").runs} == {"finished"}


def test_a_helper_that_crashes_fails_the_job():
    assert "ended with KeyError, at has_helpers.py" in cli("run", JOB, "crash").stderr
    assert "Actor" in cli("status", "profiling", "--check", status=1).stdout


def test_a_script_that_never_steps_is_known_to_have_been_killed():
    cli("run", JOB, "killed", status=-signal.SIGKILL)
    wait_for(lambda: analyse("profiling").job.state == "killed")
    assert "The script has_helpers.py" in cli("status", "profiling", "--check", status=1).stdout
