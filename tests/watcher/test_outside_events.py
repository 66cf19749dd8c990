"""A real job and its watcher are killed, suspended and stuck."""

import json
import os
import signal
from pathlib import Path

import pytest
from support import cli, job

from benchmarks.simulated_records import write_job
from profiler import analyse


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("outside")
    result = job("monitor/outside_events", cwd=folder)
    return folder, json.loads(result.stdout), result.stderr


def rank_of(launch, name):
    return analyse(launch[0] / name).runs[0].ranks[0]


def hangs_of(rank):
    """In its first step the job waits for its watcher, which on a busy machine takes longer than `hang_seconds`."""
    return [hang for hang in rank.hangs if hang.step]


@pytest.mark.parametrize("name", ["killed", "killed_at_once"])
def test_the_watcher_outlives_sigkill_and_publishes_the_last_steps(launch, name):
    rank = rank_of(launch, name)
    assert (rank.ended, rank.incidents[-1].steps[-1].step) == ("the job was killed by SIGKILL", 39)
    assert analyse(launch[0] / name).runs[0].verdict.startswith("The job was killed by SIGKILL, in step 40.")
    assert cli("status", launch[0] / name, "--check", status=1).stdout.startswith(
        "The job was killed by SIGKILL, in step 40."
    )


def test_recover_reads_the_journal_if_the_watcher_died_too(launch):
    assert rank_of(launch, "both_killed").recent_steps == []
    assert "both_killed/monitor" in cli("recover", launch[0] / "both_killed-staging").stdout
    rank = rank_of(launch, "both_killed")
    assert (rank.ended, rank.recent_steps[-1].step) == ("the job died without a word", 39)
    assert "Nothing is left" in cli("recover", launch[0] / "both_killed-staging").stderr


def test_a_killed_watcher_is_replaced_and_even_a_strict_job_never_notices(launch):
    rank = rank_of(launch, "watcher_killed")
    assert (launch[1]["watcher_killed"], rank.ended) == (0, "stop() was called")
    assert sum(stretch.steps for stretch in rank.stretches) == 40
    assert "watcher" not in launch[2].replace("watcher_", "")


def test_a_suspended_job_is_not_hung(launch):
    rank = rank_of(launch, "suspended")
    assert (launch[1]["suspended"], hangs_of(rank)) == (0, [])
    assert max(stretch.max_us for stretch in rank.stretches) > 1e6 > rank.timers[0].max_us


def test_a_job_that_holds_the_gil_is_placed_and_sigterm_ends_it(launch):
    (hang,) = hangs_of(rank_of(launch, "holds_the_gil"))
    assert (launch[1]["holds_the_gil"], hang.state) == (-signal.SIGTERM, "native")
    assert hang.where.endswith(" in holds_the_gil") or hang.stack_age_seconds >= 1
    assert "Step 40 has made no progress for" in launch[2]


def test_analyse_calls_a_job_silent_as_soon_as_status_does():
    write_job(Path("out"), 8, slow=3)
    assert analyse("out").runs[0].state == "running"
    for status in Path("out/control").rglob("rank*.json"):
        os.utime(status, (1, 1))
    assert analyse("out").runs[0].state == json.loads(cli("status", "out", "--json").stdout)["state"] == "silent"
