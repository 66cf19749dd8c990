"""Each finding on a real job with the fault planted, and again without. GPU findings use built traces.

A busy machine adds faults of its own, so which findings come first, and that no others come, is judged on recordings.
"""

import base64
import gzip
import json
import re
from pathlib import Path

import pytest
from built_traces import event, launch, step, write
from fake_job import FakeJob
from recordings import copy_of, run_live
from support import cli

from profiler import analyse
from profiler.common.stacks import Location

FAULTS_OF_ONE_RANK = ("data_loading", "small_ops", "copies", "gc_pause", "recompile", "memory_growth")
LATE_RANKS = (("data", 1, "data_loading"), ("compute", 1, "forward"), ("sleep", 0, "python"))
SLEEPING_RANKS = (("tensor x data", 2), ("separate groups", 3), ("pipeline", 1))


def findings(path):
    """By their ids. Of two with the same id, the first counts."""
    found = {}
    for finding in analyse(path).captures[0].findings:
        found.setdefault(finding.id, finding)
    return found


def test_faults_of_one_rank(tmp_path_factory):
    folder = copy_of("faults_of_one_rank", tmp_path_factory)
    for fault in FAULTS_OF_ONE_RANK:
        found = findings(folder / fault)
        assert next(iter(found), None) == fault
        assert found[fault].advice
        assert found[fault].fix
        assert findings(folder / f"{fault}-removed") == {}


@pytest.mark.slow
def test_faults_of_one_rank_are_found_in_a_live_job(tmp_path):
    run_live("faults_of_one_rank", tmp_path)
    assert [fault for fault in FAULTS_OF_ONE_RANK if fault not in findings(fault)] in ([], ["small_ops"])
    # Waiting for a core falls between small operators, and can leave them too small a share for a finding.
    counts = {operator.name: operator.count for operator in analyse("small_ops").captures[0].ranks[0].operators}
    assert counts["aten::add"] >= 4 * 9000


def test_faults_across_ranks(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(copy_of("faults_across_ranks", tmp_path_factory))
    for folder, rank, cause in LATE_RANKS:
        found = findings(folder)
        assert (found["straggler"].ranks, found["straggler"].cause) == ([rank], cause)
        assert "communication" not in found  # Waiting is not transfer.
    assert list(findings("compute")) == ["straggler"]  # The other rank's wait is not its own Python.
    assert any("aten::mm" in line for line in findings("compute")["straggler"].evidence)
    assert next(iter(findings("communication"))) == "communication"
    assert {name: finding.ranks for name, finding in findings("even").items()} == {"python": [0, 1]}


@pytest.mark.slow
def test_faults_across_ranks_are_found_in_a_live_job(tmp_path):
    run_live("faults_across_ranks", tmp_path)
    for folder, rank, cause in LATE_RANKS:
        straggler = findings(folder)["straggler"]
        # The samples of a live job tell a sleep from Python, which those of the recording do not.
        assert (straggler.ranks, straggler.cause) == ([rank], "waiting" if folder == "sleep" else cause)
    assert "communication" in findings("communication")


def test_blame_in_subgroups_and_pipelines(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(copy_of("subgroups_and_pipelines", tmp_path_factory))
    for folder, rank in SLEEPING_RANKS:
        (capture,) = analyse(folder).captures
        assert [finding.ranks for finding in capture.findings if finding.id in ("straggler", "python")] == [[rank]] * 2
    assert "communication" not in findings("pipeline")
    assert next(iter(findings("in turn"))) == "imbalance"


@pytest.mark.slow
def test_a_live_jobs_collectives_are_matched_in_subgroups_and_pipelines(tmp_path):
    run_live("subgroups_and_pipelines", tmp_path)
    for folder, rank in SLEEPING_RANKS:
        (capture,) = analyse(folder).captures
        assert [rank] in [finding.ranks for finding in capture.findings if finding.id == "straggler"]
        assert all(call.wait_us is not None for one in capture.ranks for call in one.collectives)


def busy_device(until):
    return launch("aten::mm", 1000, "gemm", 1010, until - 1010)


def with_syncs():
    events = []
    for start in range(1000, 101_000, 10_000):
        events += [
            *launch("aten::mm", start, "gemm", start + 10, 6000),
            event("aten::item", start + 20, 6000),
            event("cudaStreamSynchronize", start + 21, 5990, "cuda_runtime"),
        ]
    return events


GPU_FAULTS = {
    "host_sync": (with_syncs(), 0.4),
    "copies": (
        busy_device(61_000)
        + launch("aten::copy_", 2000, "Memcpy HtoD (Pageable -> Device)", 61_000, 40_000, "gpu_memcpy"),
        0.4,
    ),
    "small_ops": (
        [item for start in range(1000, 101_000, 20) for item in launch("aten::add", start, "add", start + 8, 2)],
        0.9,
    ),
    "communication": (
        busy_device(71_000) + launch("c10d::allreduce_", 2000, "ncclDevKernel_AllReduce", 51_000, 50_000, stream=8),
        0.3,
    ),
    "data_loading": ([*busy_device(51_000), event("enumerate(DataLoader)#x", 21_000, 80_000, "user_annotation")], 0.5),
}


@pytest.mark.parametrize("fault", GPU_FAULTS)
def test_gpu_faults_and_the_same_events_hidden_behind_compute(fault):
    events, share = GPU_FAULTS[fault]
    found = findings(write("planted.json", [step(1, 1000, 100_000), *events]))
    assert {name: finding.share for name, finding in found.items()} == {fault: pytest.approx(share, abs=0.002)}
    assert findings(write("hidden.json", [step(1, 1000, 100_000), *events, *busy_device(101_000)])) == {}


@pytest.mark.parametrize(
    ("recorded_late_by", "after"),
    [(-100, "aten::add_"), (800, "aten::add_"), (8000, "torch.distributed.ddp.reducer::copy_bucket_to_grad")],
)
def test_a_wait_is_a_wait_when_the_collectives_end_is_recorded_late(recorded_late_by, after):
    for rank, arrival in enumerate((11_000, 90_000)):
        events = [
            step(1, 1000, 100_000),
            event("aten::mm", 1000, arrival - 1000),
            event("c10d::allreduce_", arrival, 20),
            event("gloo:all_reduce", arrival + 30, 91_000 + recorded_late_by - arrival, "user_annotation", tid=2),
            event(after, 91_030, 9970),
        ]
        write(f"job/rank{rank}.json", events, rank)
    (finding,) = analyse("job").captures[0].findings
    assert (finding.id, finding.ranks, finding.gain_us) == ("straggler", [1], pytest.approx(79_000, rel=0.04))


def test_a_gpu_straggler():
    for rank, compute in enumerate((50_000, 90_000, 50_000)):
        collective = launch(
            "c10d::allreduce_", 2000, "ncclKernel_AllReduce", 1010 + compute, 99_000 - compute, stream=8
        )
        write(f"job/rank{rank}.json", [step(1, 1000, 100_000), *busy_device(1010 + compute), *collective], rank, 3)
    found = findings("job")
    assert [(finding.id, finding.ranks, finding.share, finding.cause) for finding in found.values()] == [
        ("straggler", [1], 0.4, "device_compute")
    ]


@pytest.mark.parametrize(
    ("scale", "rows", "is_named"), [(1, 2, False), (1, 3, True), (200, 2, True)], ids=["chance", "more work", "lasting"]
)
def test_a_rank_that_is_briefly_a_little_slower_at_the_same_work_is_not_blamed(scale, rows, is_named):
    for rank, (compute, size) in enumerate(((80_000 * scale, 2), (95_000 * scale, rows))):
        events = [
            step(1, 1000, 100_000 * scale),
            event("aten::mm", 1000, compute, **{"Input Dims": [[size, 3], [3, 4]]}),
            event("gloo:all_reduce", 1000 + compute, 100_000 * scale - compute, "user_annotation", tid=2),
        ]
        write(f"job/rank{rank}.json", events, rank)
    (capture,) = analyse("job").captures
    assert [(finding.id, finding.ranks) for finding in capture.findings] == [("straggler", [1])] * is_named
    assert any("cannot be told" in warning for warning in capture.warnings) != is_named


def job_that_stalls_in(file):
    job = FakeJob()
    for _ in range(5):
        job.train(30)
        job.spend(2, Location(file, 11, "read_shard"))
    job.train(5)
    job.report_status()
    job.stop()


def stall_among(findings):
    (stall,) = [finding for finding in findings if finding["id"] == "stall"]
    return stall


def test_the_brief_json_and_the_status_have_a_findings_full_path():
    job_that_stalls_in("/home/someone/input/data.py")
    brief = cli("analyse", "out", "--brief", "--json").stdout
    status = cli("status", "out", "--json").stdout
    assert len(brief.encode()) < 4000
    for answer in (json.loads(brief)["runs"][0], json.loads(status)):
        stall = stall_among(answer["findings"])
        assert stall["where"] == "data.py:11 in read_shard"
        assert stall["location"] == {"file": "/home/someone/input/data.py", "line": 11, "function": "read_shard"}


def test_a_very_long_path_does_not_push_its_finding_out_of_the_brief_json():
    job_that_stalls_in("/folder" * 500 + "/data.py")
    brief = cli("analyse", "out", "--brief", "--json").stdout
    assert len(brief.encode()) < 4000
    stall = stall_among(json.loads(brief)["runs"][0]["findings"])
    assert stall["where"] == "data.py:11 in read_shard"
    assert stall["location"] is None


@pytest.mark.parametrize("folder", ["input", 'a "quoted" \\ {name}'])
def test_the_html_report_has_a_findings_line_but_not_its_full_path(folder):
    job_that_stalls_in(f"/home/someone/{folder}/data.py")
    cli("report", "out", "-o", "report.html")
    (blob,) = re.findall(r'id="summary">([^<]+)', Path("report.html").read_text())
    summary = gzip.decompress(base64.b64decode(blob)).decode()
    assert stall_among(json.loads(summary)["runs"][0]["findings"])["where"] == "data.py:11 in read_shard"
    assert "/home/someone" not in summary
