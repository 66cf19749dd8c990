"""The state of real jobs, in `status`, `analyse` and the metrics."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fake_job import FakeJob
from support import cli, job_file, python, wait_for

from profiler import Profiler, analyse
from profiler.common.stacks import Location
from profiler.records.starting import StartingFile
from profiler.watcher import job_process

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
    monkeypatch.setattr("profiler.records.starting._STARTING_WRITE_SECONDS", 0)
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


def monitored(folder):
    return Profiler({"profile_type": "dynamic", "monitor": {"enable": True}, "static_param": {"save_path": folder}})


def test_a_retry_inside_an_except_block_has_finished_and_a_stop_in_finally_has_failed():
    outer, failing = monitored("outer").start(), monitored("failing").start()
    try:
        raise torch.OutOfMemoryError
    except torch.OutOfMemoryError:
        with monitored("with"):
            pass
        monitored("inside").start().stop()
        outer.step(), outer.step(), outer.stop()
    with pytest.raises(ValueError):
        try:
            raise ValueError
        finally:
            failing.step(), failing.stop()
    found = [analyse(folder).runs[0].state for folder in ("with", "inside", "outer", "failing")]
    assert found == ["finished"] * 3 + ["failed"]


def test_a_job_whose_exit_status_is_lost_has_only_ended():
    Path("job.py").write_text(
        "import atexit, os, profiler\n"
        "atexit.register(os._exit, 3)\n"
        "profiler.Profiler({'monitor': {'enable': True}}).start().step()\n"
    )
    python("job.py", status=3)
    assert analyse("profiling").runs[0].state == "ended"
    assert "exit status is not known" in cli("status", "profiling", "--check", status=3).stdout


def test_memory_is_read_as_gvisor_shows_it(monkeypatch):
    """A stand-in for its /proc, which has only VmRSS, and for its /dev/shm, which has no limit."""
    status = b"Name:\tpython\nVmSize:\t11100 kB\nVmRSS:\t3684 kB\nVmData:\t360 kB\n"
    monkeypatch.setattr(job_process, "_read", lambda path: status if path.endswith("/status") else b"")
    tree = job_process.ProcessTree(os.getpid())
    assert (tree.read(0, 0).host, tree.peak_bytes) == (3684 * 1024, 3684 * 1024)
    job = FakeJob()
    job.dev_shm_size = lambda: 9223372036854771712
    job.train(20)
    assert job.end().state == "finished"


def test_an_exit_code_of_0_in_proc_is_not_trusted(monkeypatch):
    """A stand-in for gVisor, which shows that for a job that was killed."""
    monkeypatch.setattr(job_process, "_REAPING_SECONDS", 0)
    monkeypatch.setattr(job_process.JobProcess, "_stat", lambda _: [b"Z", *[b"0"] * 49])
    process = job_process.JobProcess(os.getpid())
    process.has_hung_up = True
    assert process.death(0).ending == "ended"


def test_the_status_of_a_rank_in_a_long_step_has_its_location():
    reading = Location("/project/input/data.py", 11, "read_shard")
    job = FakeJob()
    job.train(30)
    job.spend(8, reading)
    job.report_status(health=job.watcher._monitor.health(job.now))
    (rank,) = json.loads(cli("status", "out", "--json").stdout)["ranks"]
    where = "data.py:11 in read_shard, from train.py:30 in main"
    assert (rank["where"], Location(**rank["location"])) == (where, reading)
    job.stop()
