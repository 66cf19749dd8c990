"""Every kind of stored file has a limit, and a damaged one costs only itself."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pytest
from built_traces import event, many_events, step, write
from support import ROOT, cli

from benchmarks.simulated_records import write_job as write_records
from profiler import ProfilerError, analyse
from profiler.bench.models.results import read_rows
from profiler.records.control import find_jobs
from profiler.records.manifest import read_manifest


@pytest.fixture
def stored():
    """Finds a file in a copy of a whole save_path."""
    shutil.copytree(ROOT / "tests/stored/1/saved", "out")
    return lambda pattern: next(Path("out").rglob(pattern))


def make_huge(path):
    with open(path, "w") as file:
        file.truncate(3 << 30)


def test_a_file_past_its_limit_is_refused_unread(stored):
    for pattern in ("*.monitor.json", "rank*.summary.json", "*.manifest.json", "status/rank*.json"):
        make_huge(stored(pattern))
    summary = analyse("out")
    assert (len(summary.captures[0].ranks), summary.runs) == (1, [])
    assert "larger than the limit of 33,554,432 bytes" in summary.warnings[0]
    assert find_jobs(Path("out"))[0].read_statuses() == {}
    make_huge("results.json")
    for read in (lambda: read_manifest(stored("*.manifest.json")), lambda: read_rows(Path())):
        with pytest.raises(ProfilerError, match="larger than the limit"):
            read()


@pytest.mark.parametrize(
    "damage",
    [
        {"world_size": 2_000_000_000},
        {"rank": -1},
        {"timers": {"step": {"count": 1, "total": 1.0, "buckets": {"99999999": 1}}}},
        {"stretches": [[0, 0, 1.0, 1.0, 1, None]] * 50, "step": 1 << 80},
    ],
)
def test_a_record_with_impossible_figures_is_called_damaged(stored, damage):
    path = stored("*.monitor.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    assert "is damaged" in cli("analyse", "out").stderr


def test_a_pipe_in_place_of_a_record_is_not_waited_for(stored):
    path = stored("*.monitor.json")
    path.unlink(), os.mkfifo(path)
    assert "is a pipe" in analyse("out").warnings[0]


def test_a_trace_beside_its_own_gz_is_one_trace(stored):
    packed = stored("*.pt.trace.json.gz")
    packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    assert [len(capture.ranks) for capture in analyse("out").captures] == [1]
    packed.unlink()
    assert [len(capture.ranks) for capture in analyse("out").captures] == [1]


def test_another_trace_under_that_name_is_not_dropped():
    write("two/t.json", [step(0, 0, 100), event("aten::mm", 0, 100)])
    Path("two/t.json.gz").write_bytes(gzip.compress(Path("two/t.json").read_bytes().replace(b"aten::mm", b"aten::mv")))
    assert len(analyse("two").captures) == 2


@pytest.mark.parametrize("cut", ["rank0.pt.trace.json", "rank0.pt.trace.json.gz"])
def test_of_a_trace_and_its_copy_the_whole_one_is_read(cut):
    plain = write("job/rank0.pt.trace.json", many_events(5000))
    Path(f"{plain}.gz").write_bytes(gzip.compress(plain.read_bytes()))
    os.truncate(f"job/{cut}", os.path.getsize(f"job/{cut}") // 2)
    (capture,) = analyse("job").captures
    assert [(rank.event_count, rank.is_cut) for rank in capture.ranks] == [(5001, False)]


def test_gates_cannot_tell_while_a_record_is_damaged():
    write_records(Path("out"), 16, slow=-100)
    cli("status", "out", "--check")
    next(Path("out").rglob("*.monitor.json")).write_text("")
    assert "cannot tell" in cli("status", "out", "--check", "--prometheus", "job.prom", status=3).stderr
    assert [line[-3:] for line in Path("job.prom").read_text().splitlines() if "healthy{" in line] == ["0.0"]
