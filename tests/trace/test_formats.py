"""Other tools' recordings, archives, and grouping traces into captures."""

import bz2
import contextlib
import csv
import json
import lzma
import pickle
import random
import shutil
from pathlib import Path

import pytest
from built_recordings import write_ascend, write_dumps, write_nsight, write_snapshot
from built_traces import event, launch, step, write, write_job
from support import ROOT, cli, job, names

from profiler import ProfilerError, analyse

REAL = ROOT.parent / "shared" / "real"


def capture_of(path):
    (capture,) = analyse(path, processes=1).captures
    return capture


def blamed(part):
    return [(finding.id, finding.ranks) for finding in part.findings]


def check_other_commands(path, kernel):
    cli("merge", path, "-o", "merged.json.gz")
    assert kernel in names("merged.json.gz")
    assert json.loads(cli("diff", path, path, "--json").stdout)["schema_version"] == 1
    cli("report", path)
    assert 'id="timeline/0/1"' in Path("report.html").read_text()


def test_ascend_output_has_its_ranks_kernels_and_collectives():
    for rank, compute in enumerate((50_000, 90_000)):
        write_ascend("npu", rank, compute)
    capture = capture_of("npu")
    assert blamed(capture) == [("straggler", [1])]
    first = capture.ranks[0]
    assert (first.device.compute_us, first.device.exposed_communication_us) == (50_000, 49_900)
    assert (first.collectives[0].bytes, first.steps[0].step, first.step_flops) == (4000, 5, 48)
    assert capture.warnings == []
    check_other_commands("npu", "hcom_allReduce")
    Path("raw/a_ascend_pt/FRAMEWORK").mkdir(parents=True)
    Path("raw/a_ascend_pt/FRAMEWORK/torch.op_range").write_bytes(b"x")
    assert "torch_npu.profiler.profiler.analyse" in cli("analyse", "raw", status=2).stderr


@pytest.mark.skipif(not REAL.is_dir(), reason=f"the real recordings are not in {REAL}")
def test_a_real_ascend_trace_agrees_with_ascends_own_figures():
    for rank in capture_of(REAL / "ascend_two_ranks").ranks:
        with Path(rank.trace).with_name("step_trace_time.csv").open() as file:
            (row,) = csv.DictReader(file)
        theirs = [float(row[key]) for key in ("Computing", "Communication(Not Overlapped)", "Free")]
        ours = [rank.device.compute_us, rank.device.exposed_communication_us, rank.device.idle_us]
        assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.parametrize("processes", [(7, 8), (7, 7)], ids=["two processes", "one process"])
def test_an_nsight_export_has_a_rank_for_each_device_and_nvtx_steps(processes):
    path = write_nsight("my report?.sqlite", processes)
    before = path.read_bytes()
    capture = capture_of(path)
    assert blamed(capture) == [("straggler", [1])]
    assert [one.step for one in capture.ranks[0].steps] == [4, 5, 6]
    assert {one.name: one.is_range for one in capture.ranks[0].operators} == {"aten::mm": False, "前向": True}
    assert (path.read_bytes(), list(Path().iterdir())) == (before, [path])
    check_other_commands(path, "gemm")


def test_flight_recorder_dumps_give_the_verdict_on_a_hang():
    (run,) = analyse(write_dumps("dumps")).runs
    assert blamed(run) == [("hang", [3])]
    assert "Rank 2 waits for it in all_reduce 21 of group tp2" in run.verdict
    assert run.findings[0].where == "train.py:20 in main"
    for rank in range(4):
        Path(f"hosts/{'ab'[rank // 2]}").mkdir(parents=True, exist_ok=True)
        shutil.copy(f"dumps/trace_{rank}", f"hosts/{'ab'[rank // 2]}")
    assert [(one.name, one.verdict) for one in analyse("hosts").runs] == [("hosts", run.verdict)]
    Path("dumps/trace_3").unlink()
    assert "Rank 3 has left no record" in cli("analyse", "dumps").stdout
    job("formats/gloo_dumps", ranks=2)
    for folder in ("pickled", "json"):
        assert blamed(analyse(folder).runs[0]) == [("hang", [1])]


@pytest.mark.parametrize(("request_bytes", "remedy"), [(500_000_000, "expandable_segments"), (10**9, "checkpointing")])
def test_a_snapshot_says_what_held_memory(request_bytes, remedy):
    capture = capture_of(write_snapshot("peak.pickle"))
    assert capture.verdict == "At the peak, 400 MB was allocated and 1 GB reserved on device 0."
    held = [(holder.where, holder.bytes) for holder in capture.ranks[0].memory[0].holders]
    assert held == [("model.py:12 in forward", 300_000_000), ("model.py:5 in build", 100_000_000)]
    (finding,) = capture_of(write_snapshot("oom.pickle", request_bytes)).findings
    assert (finding.id, finding.where) == ("out_of_memory", "model.py:14 in forward")
    assert remedy in cli("analyse", "oom.pickle", "--export-type", "text").stdout
    assert "no trace with a timeline" in cli("diff", "peak.pickle", write_job("job"), status=2).stderr


def test_a_pickle_that_names_a_function_is_refused_and_never_run():
    class Touch:
        def __reduce__(self):
            return open, ("ran", "w")

    for name, key in (("a.pickle", "device_traces"), ("dump_0", "pg_config")):
        Path(name).write_bytes(pickle.dumps({key: Touch()}))
        with pytest.raises(ProfilerError, match=r"names _?io\.open"):
            analyse(name)
    assert not Path("ran").exists()


@pytest.mark.parametrize("kind", ["ascend", "nsight", "dump", "snapshot", "zip", "gztar"])
def test_damaged_recordings_give_an_answer_or_a_clear_error(kind):
    path = {
        "ascend": lambda: write_ascend("npu", 0, 50_000),
        "nsight": lambda: write_nsight("a.sqlite"),
        "dump": lambda: write_dumps("dumps") / "trace_2",
        "snapshot": lambda: write_snapshot("a.pickle", 10**9),
    }.get(kind, lambda: Path(shutil.make_archive("a", kind, write_job("job"))))()
    whole, draw, outcomes = path.read_bytes(), random.Random(0), set()
    places = [at for at, byte in enumerate(whole) if byte]
    for turn in range(150):
        data = bytearray(whole[: draw.randrange(len(whole))] if turn % 5 == 0 else whole)
        for at in draw.sample(places, draw.randint(1, 3)):
            data[at : at + 1] = bytes([draw.choice([draw.randrange(256), *b"09-e"])])
        path.write_bytes(data)
        with contextlib.suppress(ProfilerError):
            summary = analyse(path.parent if kind == "dump" else path, processes=1)
            assert summary.captures or summary.runs
            outcomes.add("answer")
    assert "answer" in outcomes


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "bztar", "xztar"])
def test_archives_are_read_whole(kind):
    capture = capture_of(shutil.make_archive("a", kind, write_job("job")))
    assert (blamed(capture), capture.step_us) == (blamed(capture_of("job")), 100_000)


def test_other_compressions_and_archives_under_another_name():
    for rank, (suffix, compress) in enumerate(((".bz2", bz2.compress), (".xz", lzma.compress))):
        plain = write_job("job") / f"rank{rank}.pt.trace.json"
        Path("packed").mkdir(exist_ok=True)
        Path("packed", plain.name + suffix).write_bytes(compress(plain.read_bytes()))
    assert blamed(capture_of("packed")) == blamed(capture_of("job"))
    Path(shutil.make_archive("a", "gztar", "job")).rename("a.json.gz")
    assert "tar archive. Unpack it" in cli("analyse", "a.json.gz", status=2).stderr


@pytest.mark.parametrize(
    ("name", "event", "words"),
    [
        ("a.trace.json", {"ph": "M", "name": "process_name", "args": {"name": "/host:CPU"}}, "JAX"),
        ("results.json", {"ph": "X", "name": "k", "ts": 1, "dur": 2, "args": {"BeginNs": "1"}}, "rocprof"),
        ("a.nsys-rep", {}, "nsys export --type sqlite"),
        ("a.json", {"ph": "X", "cat": "fee", "name": "f", "ts": 1, "dur": 2}, "not understood: fee"),
    ],
)
def test_other_tools_files_are_refused_by_name(name, event, words):
    path = write(f"folder/{name}", [event])
    for given in (path, path.parent):
        with pytest.raises(ProfilerError, match=words):
            analyse(given)


def test_pairs_other_vendors_categories_and_what_is_left_out():
    events = [
        step(1, 1000, 100_000),
        {"ph": "B", "cat": "cpu_op", "name": "aten::mm", "pid": 1, "tid": 1, "ts": 1000},
        event("urEnqueueKernelLaunch", 1002, 5, "xpu_runtime", correlation=1),
        {"ph": "E", "pid": 1, "tid": 1, "ts": 1010},
        {"ph": "B", "cat": "cpu_op", "name": "aten::add", "pid": 1, "tid": 1, "ts": 1020},
        event("gemm", 1010, 60_000, "kernel", pid=0, correlation=1),
        event("allreduce", 61_010, 39_000, "collective_comm", pid=0),
        event("mystery", 1000, 2500, "new_vendor"),
    ]
    (rank,) = capture_of(write("a.json", events, distributedInfo={"rank": "3", "world_size": 4.0})).ranks
    assert (rank.rank, rank.world_size, rank.device.exposed_communication_us) == (3, 4, 39_000)
    assert [(one.name, one.device_us) for one in rank.operators] == [("aten::mm", 60_000)]
    assert "lasting 2.5 ms" in rank.warnings[0]
    assert "for want of a begin or an end" in rank.warnings[1]


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ("execute_context_1(888)_generation_0(0)", "execute_context_0(0)_generation_4(4)"),
        ("step[EXTEND bs=1 toks=888]", "step[DECODE bs=4]"),
    ],
)
def test_a_servers_prefill_is_told_apart_from_its_decode(prefill, decode):
    marks = [
        (prefill, 1000, 200_000),
        (decode, 201_000, 10_000),
        (decode, 211_000, 10_000),
        (decode, 5_000_000, 10_000),
    ]
    events = [event(name, ts, dur, "user_annotation") for name, ts, dur in marks]
    events += [one for _, ts, dur in marks for one in launch("aten::mm", ts, "gemm", ts + 10, dur - 10)]
    capture = capture_of(write("a.json", events))
    assert [one.kind for one in capture.ranks[0].steps] == ["prefill", *["decode"] * 3]
    assert "Prefill: 1 step of 200 ms (computation 100%). Decode: 3 steps of 10 ms" in capture.verdict
    write("b.json", events[1:])
    assert "shares of prefill" in cli("diff", "b.json", "a.json", "--fail-above", 5, status=3).stderr


def write_cycle(folder, worker, rank, first):
    events = [
        one for at in (first, first + 1) for one in (step(at, at * 10**5, 10**5), event("aten::mm", at * 10**5, 99_000))
    ]
    return write(f"{folder}/{worker}.{first}000.pt.trace.json", events, rank, host_name="host")


def test_cycles_are_paired_by_their_steps_and_keep_their_names():
    files = {(rank, first): write_cycle("log", f"host_{rank}", rank, first) for rank in (0, 1) for first in (2, 6, 10)}
    before = [capture.name for capture in analyse("log").captures]
    files[1, 2].unlink()
    captures = analyse("log").captures
    assert [[rank.steps[0].step for rank in capture.ranks] for capture in captures] == [[2], [6, 6], [10, 10]]
    assert captures[0].missing_ranks == [1]
    for key in ((0, 2), (0, 6), (1, 6)):
        files[key].unlink()
    assert capture_of("log").name == before[2]


def test_workers_keep_their_names_and_ranks_in_different_folders_are_one_capture():
    for worker in ("alpha", "beta"):
        write_cycle("log", worker, None, 2)
    captures = analyse("log").captures
    assert [(one.name, one.ranks[0].worker) for one in captures] == [
        (f"log/{worker}.2000, steps 2-3", worker) for worker in ("alpha", "beta")
    ]
    for rank, folder in enumerate(("run/here", "run/there")):
        write_cycle(folder, "host", rank, 2)
    assert len(capture_of("run").ranks) == 2
