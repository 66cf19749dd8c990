"""The state of real jobs, in `status`, `analyse` and the metrics."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from fake_job import FakeJob
from support import cli, job_file, wait_for

from profiler import analyse
from profiler.store.starting import StartingFile

MONITOR = [f"--set={one}" for one in ("monitor.enable=true", "profile_type=dynamic", "static_param.save_path=out")]


def metric(name):
    found = Path("m.prom").exists() and re.search(rf"^step_profiler_{name}\S* (\S+)", Path("m.prom").read_text(), re.M)
    return float(found[1]) if found else None


@pytest.mark.parametrize(
    ("way", "status", "state"), [("clean", 0, "finished"), ("status", 3, "failed"), ("error", 1, "failed")]
)
def test_every_reader_has_the_same_state(way, status, state):
    cli("run", *MONITOR, job_file("monitor/ends"), way, status=status)
    said = json.loads(
        cli("status", "out", "--json", "--check", "--prometheus", "m.prom", status=int(bool(status))).stdout
    )
    (run,) = analyse("out").runs
    assert {said["state"], said["ranks"][0]["state"], run.state, run.ranks[0].state} == {state}
    assert (metric("healthy"), metric("steps_total")) == (not status, 20 if way == "error" else 30)
    assert "without stop" not in said["verdict"] + run.verdict


def test_the_rank_that_failed_first_is_named_with_its_error():
    cli("run", *MONITOR, job_file("monitor/ends"), "peer", status=1, ranks=2)
    (run,) = analyse("out").runs
    assert run.verdict.startswith("Rank 1 ended with KeyError, at ends.py:17 in <module>, in step 20. It was the first")
    assert not any("a secret" in path.read_text() for path in Path("out").rglob("*.json"))


def test_a_job_that_has_yet_to_start_its_profiler_is_starting(monkeypatch):
    monkeypatch.setattr("profiler.store.starting._EVERY_SECONDS", 0)
    starting = StartingFile(Path("out/control").absolute())
    starting.report("data.py:8 in build_index")
    assert "is at data.py:8 in build_index" in cli("status", "out", "--check").stdout
    starting.remove()
    assert not Path("out").exists()


def test_a_watch_follows_a_restart_and_leaves_no_healthy_behind():
    def begin(name):
        job = FakeJob(job={"run": name, "monitor_folder": f"out/monitor/{name}/rank00000"})
        job.train(12)
        return job

    def is_shown(job, name, healthy):
        job.report_status()
        return metric("healthy") == healthy and f'run="{name}"' in Path("m.prom").read_text()

    first = begin("first")
    first.report_status()
    command = [sys.executable, "-m", "profiler", "status", "out", "--watch", "--prometheus", "m.prom"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as watch:
        try:
            wait_for(lambda: is_shown(first, "first", 1))
            second, first.died = begin("second"), "the job was killed by SIGKILL"
            first.end()
            wait_for(lambda: is_shown(second, "second", 1))
        finally:
            watch.terminate()
    assert metric("healthy") == 0
