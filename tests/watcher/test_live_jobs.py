"""The monitor alone names the guilty rank, while the job runs and afterwards.

A busy machine adds stalls of its own to a real job. So these tests look for what was planted, and test_judging_ranks.py
shows on a fake clock that nothing else is said, and that the figures are right.
"""

import json
import os
import signal
import subprocess
from pathlib import Path

import msgspec
import pytest
from prometheus_client.parser import text_string_to_metric_families
from support import cli, free_port, get, job, job_file, serving, wait_for

from benchmarks.simulated_records import write_job
from profiler import analyse
from profiler.analysis.loading.job_status import read_job_status
from profiler.analysis.monitored_run import summarise_run
from profiler.records.control import find_jobs
from profiler.records.monitor_record import Histogram, MonitorRecord


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    return folder, job("monitor/faults_across_ranks", ranks=3, cwd=folder).stderr


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return folder, job("monitor/one_process", cwd=folder, status=-signal.SIGTERM).stderr


def run_of(launch, name):
    return analyse(launch[0] / name).runs[0]


def blamed(run):
    return [(finding.id, finding.ranks) for finding in run.findings]


def found(run, wanted):
    return [finding for finding in run.findings if finding.id == wanted]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rank"), [("straggler", 1), ("chain", 2), ("waits later", 1), ("pipeline", 1)])
def test_a_steady_straggler_is_named_with_its_place(ranks, name, rank):
    finding = found(run_of(ranks, name), "straggler")[0]
    assert (finding.ranks, finding.where.rpartition(" in ")[2]) == ([rank], "augment")
    assert cli("status", ranks[0] / name, "--check", status=1).stdout.startswith("The job has finished")


@pytest.mark.slow
def test_a_hang_has_one_verdict(ranks):
    (finding,) = found(run_of(ranks, "hang"), "hang")
    assert finding.ranks == [1]
    assert finding.message == f"Rank 1 is at {finding.where}. Ranks 0,2 wait for it in all_reduce 16 of group tp."
    assert finding.where.endswith(" in read_shard")
    (native,) = found(run_of(ranks, "native"), "hang")
    assert (native.ranks, native.where.partition(" in ")[2]) == ([2], "解析")
    assert blamed(run_of(ranks, "stuck stage"))[0] == ("hang", [0])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("skipped", "Their calls do not match"),
        pytest.param("frozen", "Rank 1 is suspended", marks=pytest.mark.slow),
        pytest.param("native", " in parse, in native code", marks=pytest.mark.slow),
    ],
)
def test_status_of_a_job_that_hangs_for_good(fault, words):
    def is_told():
        return any(
            words in status.verdict and status.ranks[0].state == status.ranks[2].state == "hung"
            for status in map(read_job_status, find_jobs(Path("out")))
        )

    with serving() as start:
        processes = [start([job_file("monitor/hangs_for_good"), rank, fault]) for rank in range(3)]
        wait_for(is_told)
        status = json.loads(cli("status", "out", "--json", "--check", "--prometheus", "job.prom", status=1).stdout)
        assert (status["findings"][0]["id"], status["findings"][0]["ranks"]) == ("hang", [1])
        assert not any(rank["steps_per_second"] for rank in status["ranks"] if rank["rank"] != 1)
        if fault == "skipped":
            start(["-m", "profiler", "status", "out", "--prometheus", port := free_port()], port)
            for text in (get(f"http://127.0.0.1:{port}/metrics").decode(), Path("job.prom").read_text()):
                families = {family.name: family.samples for family in text_string_to_metric_families(text)}
                guilty = [sample.labels for sample in families["step_profiler_guilty"]]
                assert [labels["rank"] for labels in guilty if labels["finding"] == "hang"] == ["1"]
            watch = start(["-m", "profiler", "status", "out", "--watch", "--json"], stdout=subprocess.PIPE)
            assert [json.loads(watch.stdout.readline())["verdict"] for _ in range(2)] == [status["verdict"]] * 2
        # A rank that is stuck in a collective still writes its record, and then ends as it would have.
        os.kill(processes[0].pid, signal.SIGTERM)
        assert processes[0].wait(60) == -signal.SIGTERM
    run = analyse("out").runs[0]
    assert (blamed(run)[0], run.ranks[0].ended) == (("hang", [1]), "the job got SIGTERM")


def test_a_rank_that_is_killed_is_named_though_its_peers_end_with_an_error():
    with serving() as start:
        processes = [start([job_file("monitor/hangs_for_good"), rank, "killed"]) for rank in range(3)]
        assert processes[1].wait(120) == -signal.SIGKILL
        assert all(process.wait(120) for process in processes)
    assert blamed(analyse("out").runs[0])[0] == ("hang", [1])


@pytest.mark.slow
def test_a_rank_that_waits_for_a_request_is_only_hung_if_others_wait_to_compute(ranks):
    assert found(run_of(ranks, "idle server"), "hang") == []
    assert blamed(run_of(ranks, "stuck queue"))[0] == ("hang", [0])


@pytest.mark.slow
def test_no_false_alarms_in_servers_or_beside_a_device(alone):
    idle = run_of(alone, "idle")
    assert (found(idle, "hang"), idle.ranks[0].hangs) == ([], [])
    assert 30 not in [slow.step for slow in idle.ranks[0].slow_steps if slow.duration_us > 2e6]
    (ahead,) = run_of(alone, "ahead").ranks
    # On the host's clock, each of the seven steps in which it waits for the device would be slow.
    assert (len(ahead.slow_steps) < 4, ahead.hangs) == (True, [])
    timers = {timer.name: timer.p50_us for timer in ahead.timers}
    assert (timers["step"], timers["backward"]) == pytest.approx((20_000, 20_000), rel=0.1)
    assert run_of(alone, "pluggable").ranks[0].timers[0].count == 70
    (rank,) = run_of(alone, "threads").ranks
    measured = json.loads((alone[0] / "threads.json").read_text())
    assert (rank.timers[0].p50_us, rank.steps_per_second) == pytest.approx(measured, rel=0.15)


@pytest.mark.slow
def test_metrics_and_events_and_callbacks_that_raise_or_block(alone):
    before, metrics, events, median_ms = json.loads((alone[0] / "events.json").read_text())
    assert before == {}
    assert 10 <= metrics["step_ms/p50"] < 2 * median_ms
    assert all(isinstance(value, int | float) for value in metrics.values())
    first = {event["kind"]: event for event in reversed(events)}
    assert set(first) == {"slow_step", "hang", "slowdown", "capture"}
    assert any((event["where"] or "").endswith(" in save_weights") for event in events)
    assert (alone[0] / first["capture"]["paths"][0]).exists()
    assert alone[1].count("A callback given to on_event() raised") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("name", "reason"), [("exception", "ZeroDivisionError"), ("sigterm", "SIGTERM")])
def test_the_last_steps_are_written_when_the_job_is_ended(alone, name, reason):
    incident = run_of(alone, name).ranks[0].incidents[-1]
    assert reason in incident.reason
    assert [one.step for one in incident.steps] == list(range(incident.step - 12, incident.step))
    assert f"Steps up to {incident.step}: " in cli("analyse", alone[0] / name).stdout


def test_a_thousand_ranks_read_as_easily_as_four():
    write_job(Path("out"), 1024, slow=700, hung=900)
    status = read_job_status(find_jobs(Path("out"))[0])
    assert [(finding.id, finding.ranks) for finding in status.findings] == [("hang", [900]), ("straggler", [700])]
    assert len(cli("status", "out").stdout.splitlines()) < 45


def test_a_damaged_record_is_reported():
    write_job(Path("out"), 16, slow=3)
    path = next(Path("out").rglob("rank00005.monitor.json"))
    path.write_bytes(path.read_bytes()[:500])
    for command in ("status", "analyse"):
        result = cli(command, "out")
        assert "rank00005.monitor.json is damaged" in result.stdout + result.stderr
        assert "Rank 3 holds back the others" in result.stdout
    path = next(Path("out").rglob("rank00006.monitor.json"))
    record = msgspec.json.decode(path.read_bytes(), type=MonitorRecord)
    record.arrivals[0].groups = []
    path.write_bytes(msgspec.json.encode(record))
    assert "arrivals are damaged" in analyse("out").runs[0].warnings[0]


@pytest.mark.parametrize(("longest_us", "found"), [(2e4, [("gc_pause", [0])]), (3e5, [])])
def test_one_long_collection_is_no_steady_cost(longest_us, found):
    timers = {"step": Histogram(20, 2e6, 4e5), "gc": Histogram(20, 3e5, longest_us)}
    assert (
        blamed(summarise_run("r", [MonitorRecord(run="r", rank=0, host="h", timers=timers)], {0: "finished"})) == found
    )
