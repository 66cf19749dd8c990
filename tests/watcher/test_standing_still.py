"""A job that stands still, waits for its children, or waits at the rendezvous."""

import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from fake_job import THREAD, FakeJob
from support import cli, free_port, job_file, serving, wait_for

from profiler import analyse
from profiler.analysis.loading.starting_status import status_before_start
from profiler.common.stacks import Location
from profiler.records import journal
from profiler.records.starting import Starting, find_starting
from profiler.watcher.job_process import Effort, JobProcess, MonitoredChild

READ = Location("/project/data.py", 11, "read_shard")
PARSE = Location("/project/data.py", 20, "parse")
JOIN = Location("/env/lib/python3.11/multiprocessing/process.py", 149, "join")
EVENT = Location("/env/lib/python3.11/threading.py", 629, "wait")
QUEUE = Location("/env/lib/python3.11/queue.py", 171, "get")
LOADER = Location("/env/site-packages/torch/utils/data/dataloader.py", 1251, "_try_get_data")
RENDEZVOUS = Location("/env/site-packages/torch/distributed/distributed_c10d.py", 1900, "init_process_group")
OWN_THREAD = 10
OTHER_THREAD = 11
CHILD = 20


class Family(FakeJob):
    """A job with another thread and a child. `shares` is how much of a core each of them uses."""

    def __init__(self, job=None, **monitor):
        self.shares = {OWN_THREAD: 0, OTHER_THREAD: 0, CHILD: 0}
        self._cpu_ns = dict(self.shares)
        self._counted_ns = None
        super().__init__({"native_thread": OWN_THREAD, **(job or {})}, **monitor)

    def learn(self, steps, seconds=0.1):
        for kind in (journal.PHASE_BEGINS, journal.PHASE_ENDS):
            self.journal.write(kind, journal.BACKWARD, self.journal.slots[journal.STEP], THREAD, self.now, 0)
        self.train(steps, seconds)

    def wait_in(self, frame, seconds):
        self.stack_below = [frame] if frame else []
        self.spend(seconds, READ)
        self.stack_below = []

    def thread_efforts(self):
        return self._efforts(OWN_THREAD, OTHER_THREAD)

    def child_efforts(self):
        return self._efforts(CHILD)

    def _efforts(self, *keys):
        for key, share in self.shares.items():
            self._cpu_ns[key] += int(share * (self.now - (self._counted_ns or self.now)))
        self._counted_ns = self.now
        return {key: Effort(self._cpu_ns[key]) for key in keys if key in self.shares}


def rank_of_two(rank, **monitor):
    return Family({"rank": rank, "world_size": 2, "monitor_folder": f"out/monitor/run/rank{rank:05d}"}, **monitor)


def latest_run():
    return analyse("out").runs[0]


def test_a_job_that_stands_still_says_so_first_until_it_goes_on():
    job = Family()
    job.learn(30)
    job.spend(9.5, READ)
    job.report_status()
    for command in (["status", "out", "--check"], ["analyse", "out"], ["analyse", "out", "--brief"]):
        first_line = cli(*command).stdout.splitlines()[0]
        # The length is that of the record, which may be a second old.
        assert re.match("The job has stood still for [89] seconds, at data.py:11 in read_shard", first_line)
    assert job.events() == []
    job.learn(30)
    assert not latest_run().stands_still


def test_a_job_that_is_killed_says_where_it_had_stood_still():
    job = Family()
    job.learn(30)
    job.spend(20, READ)
    job.died = "the job was killed by SIGKILL"
    assert job.end().headline.count("It had stood still for 20 seconds, at data.py:11 in read_shard.") == 1


@pytest.mark.parametrize("kind", ["idle server", "moving rollout", "repeated rollout", "long steps", "start-up"])
def test_a_long_wait_by_nature_is_no_standstill(kind):
    job = Family()
    if kind == "idle server":
        job.train(30)
        job.wait_in(QUEUE, 20)
    elif kind == "moving rollout":
        job.learn(30)
        for _ in range(20):
            job.spend(0.5, READ)
            job.spend(0.5, PARSE)
    elif kind == "repeated rollout":
        job.spend(15, READ)
        job.learn(30)
        job.spend(20, READ)
    elif kind == "long steps":
        job.learn(2, seconds=15)
        job.spend(20, READ)
    else:
        job.spend(20, READ)
    assert not latest_run().stands_still


def test_a_thread_that_computes_is_called_busy():
    job = Family()
    job.learn(30)
    job.shares[OWN_THREAD] = 1
    job.spend(10, READ)
    assert latest_run().headline.startswith("The job has been busy for")


@pytest.mark.parametrize("peer_works", [True, False])
def test_a_rank_that_waits_stands_still_only_with_its_peer(peer_works):
    waiting = rank_of_two(0)
    peer = rank_of_two(1)
    waiting.learn(30)
    peer.learn(30)
    waiting.wait_in(Location(RENDEZVOUS.file, 3000, "barrier"), 10)
    for _ in range(10):
        peer.spend(1, PARSE)
        if peer_works:
            peer.learn(1)
    headline = latest_run().headline
    if peer_works:
        assert headline == ""
    else:
        assert headline.startswith("Rank 1 has stood still for")
        assert headline.endswith("at data.py:20 in parse, in step 30. Rank 0 waits meanwhile.")


@pytest.mark.parametrize(
    ("wait", "worker", "is_hang"),
    [
        (JOIN, CHILD, False),
        (JOIN, None, True),
        (QUEUE, OTHER_THREAD, False),
        (EVENT, OTHER_THREAD, False),
        (EVENT, CHILD, True),
        (LOADER, CHILD, True),
        (None, CHILD, True),
        (None, OWN_THREAD, True),
    ],
)
def test_work_is_progress_only_if_the_job_waits_for_it(wait, worker, is_hang):
    job = Family(hang_seconds=3)
    job.learn(30)
    if worker:
        job.shares[worker] = 0.5
    job.wait_in(wait, 20)
    assert job.events() == [("hang", 30)] * is_hang
    assert latest_run().stands_still == is_hang


def test_a_watcher_that_comes_late_looks_at_the_children_before_it_calls_a_hang():
    job = Family(hang_seconds=3)
    job.shares[CHILD] = 0.5
    job.spend(10, READ, is_watched=False)
    job.wait_in(JOIN, 10)
    assert job.events() == []


def test_a_parent_goes_by_the_monitor_of_a_child_that_hardly_uses_a_core():
    job = Family(hang_seconds=3)
    stuck_at = job.now + 20 * 10**9
    job.monitored_children = lambda _: [MonitoredChild(min(job.now, stuck_at), serves_requests=False)]
    job.wait_in(JOIN, 20)
    assert job.events() == []
    job.wait_in(JOIN, 5)
    assert job.events() == [("hang", 0)]


@pytest.mark.parametrize(("share", "is_hang"), [(1, False), (0.03, False), (0.001, True)])
def test_a_job_without_steps_is_hung_only_if_it_does_not_compute(share, is_hang):
    job = Family(hang_seconds=3)
    job.shares[OWN_THREAD] = share
    job.spend(40, READ)
    assert job.events() == [("hang", 0)] * is_hang


@pytest.mark.parametrize("on_gpu", [True, False])
def test_a_rank_that_spins_before_its_first_step_is_hung_only_on_a_gpu(on_gpu):
    job = rank_of_two(0, hang_seconds=3)
    job.has_opened_a_gpu = lambda: on_gpu
    job.shares[OWN_THREAD] = 1
    job.spend(20, READ)
    assert job.events() == [("hang", 0)] * on_gpu


def test_a_child_that_shuts_down_does_not_end_a_hang():
    job = Family(hang_seconds=3)
    job.learn(30)
    job.wait_in(QUEUE, 10)
    job.shares[CHILD] = 1
    job.wait_in(QUEUE, 1.5)
    del job.shares[CHILD]
    job.wait_in(QUEUE, 20)
    (hang,) = latest_run().ranks[0].hangs
    assert (hang.ended_at, job.events()) == (None, [("hang", 30)])


def test_the_kernel_counts_a_threads_writes_and_not_those_of_a_child_that_ends():
    size = 50_000_000
    process = JobProcess(os.getpid())
    before = process.written_bytes()
    code = f"import sys; open('/dev/null', 'wb').write(bytes({size})); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-S", "-c", code], stdin=subprocess.PIPE) as child:
        wait_for(lambda: process.child_efforts()[child.pid].written_bytes >= size)
    assert child.pid not in process.child_efforts()
    assert process.written_bytes() - before < size
    Path(os.devnull).write_bytes(bytes(size))
    assert process.written_bytes() - before >= size
    assert process.thread_efforts()[threading.get_native_id()].cpu_ns > 0


def test_the_word_of_a_childs_watcher_is_read_from_its_journal():
    job = FakeJob(job={"rank": CHILD})  # A fake job's journal ends with its rank, where a real one has its pid.
    job.train(4, seconds=1)
    process = JobProcess(os.getpid(), journal_folder=Path())
    (child,) = process.monitored_children({CHILD})
    assert child.well_until_ns > job.now
    assert process.monitored_children({CHILD + 1}) == []


def test_a_monitored_rank_at_the_rendezvous_names_the_missing_one():
    job = rank_of_two(0, hang_seconds=3)
    job.wait_in(RENDEZVOUS, 10)
    finding = latest_run().findings[0]
    assert (finding.id, finding.ranks, finding.fix) == ("hang", [1], "launch_all_ranks")
    assert "Rank 0 waits for it at the rendezvous, at data.py:11 in read_shard" in finding.message


@pytest.mark.parametrize(
    ("waited", "peer_quiet_seconds", "state", "words"),
    [
        (20, None, "starting", "Ranks 1-2 have not come yet"),
        (400, None, "hung", "Ranks 1-2 have left no record"),
        (400, 0, "starting", "Ranks 1-2 have not come yet"),
        (400, 390, "hung", "Rank 1 is at data.py:8 in download"),
    ],
)
def test_a_rank_that_is_on_its_way_to_the_rendezvous_is_only_late(waited, peer_quiet_seconds, state, words):
    processes = [Starting("host", 1, waited, "train.py:4 in main", 0, 3, is_at_rendezvous=True, hang_seconds=300)]
    if peer_quiet_seconds is not None:
        processes.append(Starting("host", 2, waited, "data.py:8 in download", 1, 3, peer_quiet_seconds))
    status = status_before_start(processes)
    assert status.state == state
    assert words in status.verdict
    assert "train.py:4 in main" in status.verdict


@pytest.mark.slow
def test_a_spawned_rank_that_is_never_launched_is_named_and_the_word_goes_once_it_comes():
    def status():
        return json.loads(cli("status", "profiling", "--json").stdout)

    with serving() as start:
        script = job_file("monitor/late_to_the_rendezvous")
        job = start(["-m", "profiler", "run", "--set", "monitor.hang_seconds=2", script, free_port()])
        wait_for(lambda: any(process.is_at_rendezvous for process in find_starting(Path("profiling"))))
        wait_for(lambda: status()["state"] == "hung")
        (finding,) = status()["findings"]
        assert (finding["ranks"], finding["fix"]) == ([1], "launch_all_ranks")
        assert " in join_group" in finding["message"]
        Path("go").touch()
        assert job.wait(60) == 0
    assert not any(process.is_at_rendezvous for process in find_starting(Path("profiling")))
