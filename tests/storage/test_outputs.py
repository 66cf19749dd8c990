"""A file that the user names is replaced only if it is of our kind, and never if it is an input."""

import gzip
import json
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from built_traces import write_job
from support import cli, python

from profiler import Profiler, ProfilerError, analyse, record
from profiler.bench.models.results import read_rows


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_no_input_is_replaced_whatever_leads_to_it():
    write_job("job")
    trace = min(Path("job").iterdir())
    shutil.make_archive("job", "zip", "job"), os.symlink("job", "latest"), os.symlink(trace, "soft.json")
    os.link(trace, "hard.json")
    cli("merge", "job", "-o", "merged.json")
    before = contents()
    for command, path, output in [
        ("merge", "job.zip", "job.zip"),
        ("report", "job.zip", "job.zip"),
        ("merge", "latest", trace),
        ("merge", "job", "soft.json"),
        ("merge", "job", "hard.json"),
        ("merge", "merged.json", "merged.json"),
    ]:
        assert "is one of the inputs" in cli(command, path, "-o", output, status=2).stderr
    assert contents() == before


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("out.html", ["report", "job", "-o", "out.html"]),
        ("out.json.gz", ["merge", "job", "-o", "out.json.gz"]),
        ("findings.csv", ["analyse", "job", "--export-type", "text", "-o", "."]),
        ("analysis.db", ["analyse", "job", "--export-type", "db", "-o", "."]),
    ],
)
def test_only_our_own_kind_is_replaced_and_it_keeps_its_permissions_and_its_link(name, words):
    write_job("job")
    Path("real").write_text("a month of work")
    os.symlink("real", name)
    before = contents()
    assert "left as it is" in cli(*words, status=2).stderr
    assert contents() == before
    Path("real").write_text("")
    Path("real").chmod(0o640)
    for _ in range(2):
        earlier = os.stat(name).st_ino
        cli(*words)
        status = os.stat(name)
        assert (status.st_ino != earlier, stat.S_IMODE(status.st_mode), os.path.islink(name)) == (True, 0o640, True)


def test_a_pipe_and_standard_output_get_a_stream():
    write_job("job")
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(Path("pipe").read_bytes)
        cli("merge", "job", "-o", "pipe")
    assert (stat.S_ISFIFO(os.stat("pipe").st_mode), "mergedRanks" in json.loads(received.result())) == (True, True)
    assert "mergedRanks" in json.loads(python("-m", "profiler", "merge", "job", "-o", "/dev/stdout").stdout)


def test_a_benchmark_leaves_another_tools_results_alone():
    Path("summary.csv").write_text("model_name,inputs")
    with pytest.raises(ProfilerError, match="not ours to replace"):
        read_rows(Path())


def record_to(path, operator=torch.neg):
    with record(path):
        operator(torch.ones(2))


def test_record_replaces_only_its_own_earlier_trace():
    Path("config.json").write_text('{"lr": 0.1}')
    with pytest.raises(ProfilerError, match=r"not a trace that record\(\) wrote"):
        record_to("config.json")
    record_to("trace.json.gz"), record_to("trace.json.gz", torch.exp)
    assert (sorted(os.listdir()), Path("config.json").read_text()) == (["config.json", "trace.json.gz"], '{"lr": 0.1}')
    assert b"aten::exp" in gzip.decompress(Path("trace.json.gz").read_bytes())


def test_ranks_that_record_to_one_name_each_keep_their_trace(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "1001":
        monkeypatch.setenv("RANK", rank)
        record_to("trace.json")
    kept = {name: analyse(name).captures[0].ranks[0].rank for name in os.listdir()}
    assert kept == {"trace.json": 1, "trace.rank00000.json": 0}


def test_a_file_that_appears_during_the_block_is_kept_too():
    record_to("other.json", torch.exp)
    with record("trace.json"):
        os.rename("other.json", "trace.json")
        torch.ones(2).neg()
    assert ("aten::exp" in Path("trace.json").read_text(), "aten::neg" in Path("trace.rank00000.json").read_text()) == (
        True,
        True,
    )


def test_merge_takes_no_trace_from_the_folder_that_this_one_was_copied_from():
    with Profiler({"static_param": {"save_path": "job", "start_step": 0, "end_step": 1}}) as prof:
        torch.ones(2).sum(), prof.step()
    shutil.copytree("job", "copy")
    next(Path("copy").rglob("*.pt.trace.json.gz")).unlink()
    assert "has been deleted" in cli("merge", "copy", status=2).stderr


def test_ranks_that_record_at_the_same_time_are_one_capture():
    script = "dist.init_process_group('gloo')\nwith profiler.record('out/trace.json'): dist.barrier()"
    Path("ranks.py").write_text(f"import profiler, torch.distributed as dist\n{script}")
    python("ranks.py", ranks=2)
    assert [len(capture.ranks) for capture in analyse("out").captures] == [2]
