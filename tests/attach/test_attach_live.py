"""`profiler attach` on real processes."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import cli, free_port, serving, wait_for

from profiler.attach.refusals import read_rights

RIGHTS = read_rights(os.getpid())
pytestmark = pytest.mark.skipif(
    RIGHTS.ptrace_scope > (2 if RIGHTS.may_trace_all else 0), reason="Yama forbids reading other processes"
)

LEARNER = """import multiprocessing, pathlib
def rollout(results):
    while True:
        results.put(sum(range(2_000_000)))
results = multiprocessing.get_context("fork").Queue()
multiprocessing.get_context("fork").Process(target=rollout, args=[results], daemon=True).start()
pathlib.Path("ready").touch()
while not pathlib.Path("stop").exists():
    results.get()
"""
RANKS = """import os, pathlib, torch, torch.distributed as dist
def main(rank, port):
    dist.init_process_group("gloo", init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
    while True:
        if rank == 1:
            sum(range(5_000_000))
        model(torch.ones(8)).sum().backward()
        pathlib.Path("ready").touch()
if __name__ == "__main__":
    torch.multiprocessing.spawn(main, args=(os.environ["PORT"],), nprocs=2)
"""


def start_job(start, source, **options):
    Path("job.py").write_text(source)
    job = start(["job.py"], **options)
    wait_for(Path("ready").exists)
    return job


def recorders_of(attach):
    """Wait until py-spy records, and has its handler of Ctrl-C, which is a thread of that name."""

    def ready():
        found = []
        for child in psutil.Process(attach.pid).children():
            try:
                if any(path.read_text() == "ctrl-c\n" for path in Path(f"/proc/{child.pid}/task").glob("*/comm")):
                    found.append(child)
            except OSError:
                continue
        return found

    return wait_for(ready)


def test_a_wait_leads_to_the_child_and_the_job_runs_on():
    with serving() as start:
        job = start_job(start, LEARNER)
        command = [
            sys.executable,
            "-X",
            "importtime",
            "-m",
            "profiler",
            "attach",
            str(job.pid),
            "--seconds=1.5",
            "--json",
        ]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert sorted(os.listdir()) == ["job.py", "ready"] and os.listdir(os.environ["TMPDIR"]) == []
        Path("stop").touch()
        assert job.wait() == 0
    answer = json.loads(result.stdout)
    assert [process["role"] for process in answer["processes"]] == ["job.py", "rollout"]
    wait = answer["lines"][0]
    assert (wait["where"], wait["waits_for"]) == ("job.py:9 in <module>", "queue")
    assert wait["held_up_by"]["where"] == "job.py:4 in rollout"
    assert " torch\n" not in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["interrupt", "end of the job"])
def test_an_early_end_gives_what_has_been_sampled(ending):
    with serving() as start:
        job = start_job(start, LEARNER)
        attach = start(["-m", "profiler", "attach", job.pid, "--seconds=300"], stdout=subprocess.PIPE)
        recorders = recorders_of(attach)
        # It has looked at the job once one of its other children has come and gone.
        wait_for(lambda: psutil.Process(attach.pid).cpu_times().children_system > 0.1)
        if ending == "interrupt":
            attach.send_signal(signal.SIGINT)
        else:
            Path("stop").touch()
        assert "job.py:4 in rollout" in attach.stdout.read()
        assert attach.wait() == 0
        assert not any(recorder.is_running() for recorder in recorders)


@pytest.mark.slow
def test_the_slow_rank_of_a_spawned_job():
    with serving() as start:
        job = start_job(start, RANKS, env={**os.environ, "PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"})
        answer = json.loads(cli("attach", job.pid, "--seconds=4", "--json", fresh=True).stdout)
    assert (answer["differing_rank"]["rank"], answer["differing_rank"]["where"]) == (1, "job.py:7 in main")
    assert answer["processes"][0]["role"] == "launcher"


def test_what_is_no_python_process_is_refused():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert "is cat, and neither" in cli("attach", other.pid, status=2, fresh=True).stderr
    assert "There is no process" in cli("attach", other.pid, status=2, fresh=True).stderr
