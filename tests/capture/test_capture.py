import gzip
import json
import os
import shutil
from pathlib import Path

import msgspec
import pytest
import torch
from helpers import helpers_of
from support import ROOT, job_file, load, manifests, names, python, python_path, steps_in, torchrun, traces

import profiler
from profiler import ConfigError, Profiler
from profiler.capture.collectors.base import Collector
from profiler.capture.position import Position, agree_on_run, find_position
from profiler.capture.private.threads import all_threads
from profiler.capture.recorders import kineto
from profiler.common.stacks import Location
from profiler.records.capture_notes import CaptureNotes, read_notes
from profiler.records.compile_history import CompileHistory
from profiler.records.manifest import Manifest


def run(config, steps, first=0, body=lambda prof: None):
    model = torch.nn.Linear(8, 8)
    prof = Profiler(config).start(step=first)
    for _ in range(steps):
        model(torch.ones(4, 8))
        body(prof)
        prof.step()
    prof.stop()
    return prof


def window(start, end, **options):
    return {
        "static_param": {"save_path": "out", "start_step": start, "end_step": end, "analyse_flag": False, **options}
    }


def test_mindspeed_case(caplog):
    prof = run(ROOT / "configs" / "mindspeed.json", 20)
    (trace,) = traces("profiling")
    assert steps_in(trace) == [10]
    assert names(trace).count("aten::linear") == 1
    assert [(capture.steps, capture.state, capture.paths, capture.error) for capture in prof.captures] == [
        ([10], "published", [str(trace.absolute())], None)
    ]
    assert sorted(path.name for path in trace.parent.iterdir()) == ["meta", "rank00000.pt.trace.json.gz"]
    assert {"rank00000.raw.json", "report.html", "summary.json"} <= {
        path.name for path in (trace.parent / "meta").iterdir()
    }
    about = load(trace)["stepProfiler"]
    assert (about["rank"], about["steps"], about["host"]) == (0, [10], os.uname().nodename)
    assert (about["options"]["level"], about["options"]["with_stack"]) == ("level1", False)
    assert manifests("profiling")[0]["pause_ms"] > 0
    assert str(trace.parent) in caplog.text
    assert "tensorboard --logdir" in caplog.text


@pytest.mark.parametrize(
    ("config", "first", "expected"),
    [
        (window(0, 2), 0, [[0, 1]]),
        (window(1, 2, warmup_steps=5), 0, [[1]]),
        (window(3, 5, warmup_steps=0), 0, [[3, 4]]),
        (window(2, 4, every=5), 0, [[2, 3], [7, 8]]),
        (window(1, 3, every=2, repeat=3), 0, [[1, 2], [3, 4], [5, 6]]),
        (window(1003, 1005), 1000, [[1003, 1004]]),
        (window(10, 14), 12, [[12, 13]]),
        (window(2, 3, every=10, repeat=11), 100, [[102]]),
    ],
)
def test_windows_are_exact(config, first, expected):
    run(config, 12, first)
    assert [steps_in(trace) for trace in traces()] == expected
    assert [names(trace).count("aten::linear") for trace in traces()] == [len(steps) for steps in expected]
    assert not list(Path("out").rglob("*.raw.json"))


@pytest.mark.parametrize("level", [0, 1, 2])
def test_levels(level):
    run(window(1, 2, level=f"level{level}"), 3)
    events = load(traces()[0])["traceEvents"]
    assert any("Input Dims" in event.get("args", {}) for event in events) == (level >= 1)
    assert any(event["name"] == "[memory]" for event in events) == (level == 2)
    assert any(event.get("cat") == "python_function" for event in events) == (level == 2)


def test_spans_keep_their_names():
    wanted = ["plain", "前向 传播", 'say "hi"', "back\\slash", "new\nline", "🙂", "span-utf8:41"]

    def body(prof):
        for name in wanted:
            with prof.span(name):
                pass
        assert prof.span("decorated")(lambda value: value + 1)(1) == 2

    run(window(1, 2), 3, body=body)
    assert {*wanted, "decorated"} <= set(names(traces()[0]))


def test_timed_stands_in_for_the_loader():
    loader = torch.utils.data.DataLoader(range(6), batch_size=2)
    with Profiler(window(0, 1)) as prof:
        timed = prof.timed(loader)
        assert [batch.tolist() for batch in timed] == [batch.tolist() for batch in timed] == [[0, 1], [2, 3], [4, 5]]
        assert (len(timed), timed.batch_size, next(timed).tolist()) == (3, 2, [0, 1])
        prof.step()
    assert "Profiler.timed" in names(traces()[0])


def test_timed_draws_the_loaders_seed_when_the_loader_would():
    def next_draw(wrap):
        torch.manual_seed(0)
        iter(wrap(torch.utils.data.DataLoader(range(6))))
        return torch.rand(1)

    assert next_draw(Profiler({}).timed) == next_draw(lambda loader: loader)


def test_trigger_captures_the_next_steps():
    calls = iter(range(8))
    prof = run({"profile_type": "dynamic", **window(1, 2)}, 8, body=lambda prof: next(calls) == 3 and prof.trigger(2))
    assert [capture.steps for capture in prof.captures] == [steps_in(trace) for trace in traces()] == [[4, 5]]


@pytest.mark.parametrize("config", [{"enable": False}, {"ranks": [1]}, {"ranks": [1], "profile_type": "dynamic"}])
def test_an_idle_rank_has_no_thread_process_or_file(config, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    threads, helpers = set(all_threads()), set(helpers_of(os.getpid()))

    def body(prof):
        prof.trigger()
        assert set(all_threads()) <= threads
        assert set(helpers_of(os.getpid())) <= helpers

    assert run({**window(1, 2), **config}, 4, body=body).captures == []
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, Position(0, 1)),
        (
            {"RANK": "9", "LOCAL_RANK": "1", "WORLD_SIZE": "16", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"},
            Position(9, 16),
        ),
        ({"SLURM_PROCID": "3", "SLURM_NTASKS": "4"}, Position(3, 4)),
        (
            {"SLURM_PROCID": "0", "SLURM_NTASKS": "1", "OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4"},
            Position(2, 4),
        ),
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, Position(0, 1)),
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_ID": "0"}, Position(0, 8)),
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "2"}, Position(0, 2)),
        ({"RANK": "", "PMI_RANK": "5"}, Position(5, 6, size_is_known=False)),
    ],
)
def test_rank_from_the_launcher(variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert find_position() == expected


def test_ranks_without_a_group_share_a_run_and_a_second_job_gets_its_own(tmp_path):
    first, second = (
        [agree_on_run(Position(rank, 3), tmp_path, "") for rank in order] for order in ([0, 1, 2], [2, 0, 1])
    )
    assert len(set(first)) == len(set(second)) == 1
    assert first != second


def test_ranks_outside_the_world_get_one_warning(caplog):
    run({"ranks": [0, 8], **window(1, 2)}, 3)
    assert caplog.text.count("ranks lists 8, outside the world size of 1") == 1
    assert len(traces()) == 1


def test_the_rank_is_settled_at_start_and_jobs_do_not_mix():
    python(*torchrun(3), job_file("capture/rank_settled_at_start"))
    folders = sorted({trace.parent for trace in traces()})
    assert [[load(trace)["distributedInfo"]["rank"] for trace in traces(folder)] for folder in folders] == [
        [1, 2],
        [1, 2],
    ]


def test_an_unusable_save_path_is_reported_at_start():
    Path("file").touch()
    prof = Profiler(window(5, 6, save_path="file/out"))
    with pytest.raises(ConfigError, match=r"save_path .* cannot be written"):
        prof.start()


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without an accelerator")
def test_with_cpu_false_and_no_accelerator(caplog):
    run(window(1, 2, with_cpu=False), 3)
    assert "with_cpu is false, but this job has used no accelerator" in caplog.text
    assert "aten::linear" in names(traces()[0])


def test_the_worker_is_low_priority_and_loads_neither_torch_nor_the_script(tmp_path):
    (tmp_path / "site").mkdir()
    shutil.copy(job_file("capture/watch_the_worker"), "site/sitecustomize.py")
    # A copy, so that the broken module lands in the script's folder as well as the working folder.
    script = shutil.copy(job_file("capture/shadows_msgspec"), ".")
    result = python(script, env={"PYTHONPATH": python_path(tmp_path / "site")})
    niceness, has_torch = json.loads(Path("seen").read_text())
    assert niceness > os.nice(0) or niceness == 19
    assert not has_torch
    assert (result.stdout + result.stderr).count("script ran") == 1
    assert b"aten::linear" in gzip.decompress(traces()[0].read_bytes())


def test_free_threaded_python_is_refused_and_the_job_goes_on(monkeypatch, caplog):
    monkeypatch.setattr("sys._is_gil_enabled", lambda: False, raising=False)
    config = {"static_param": {"save_path": "out", "start_step": 0, "end_step": 1}, "monitor": {"enable": True}}
    with profiler.Profiler(config) as prof:
        prof.step()
    assert (prof.captures, Path("out").exists(), "PYTHON_GIL=1" in caplog.text) == ([], False, True)
    for refused in (profiler.Profiler(config | {"strict": True}), profiler.record()):
        with pytest.raises(profiler.ProfilerError, match="free-threaded"), refused:
            pass


def test_the_traces_metadata_has_the_notes_and_nothing_else_of_the_manifest():
    run(window(1, 2), 3)
    metadata = load(traces()[0])["stepProfiler"]
    assert list(metadata) == ["format_version", *CaptureNotes.__struct_fields__, "cpu_rates", "extra_tracks"]
    assert not {"destination", "error", "state", "process", "opening_ms", "garbage_collections"} & set(metadata)
    (manifest,) = manifests("out")
    assert set(manifest) == set(Manifest.__struct_fields__)
    assert (manifest["samples"], manifest["held"]) == ("", [])
    notes = read_notes(metadata)
    assert (notes.run, notes.steps, notes.held[0].device) == (manifest["run"], [1], "cpu")
    assert notes.crowding.cores == len(os.sched_getaffinity(0))


def test_a_damaged_note_does_not_cost_the_others():
    metadata = {"run": "r", "host": 7, "masks": [{"rows": -1}], "batch": "8", "unfinished_step": 2.0, "newer": 1}
    assert read_notes(metadata) == CaptureNotes(run="r", batch=8, unfinished_step=2)
    for damage in (None, [], "text", "\ud800", 1.5, 10**400, float("nan"), [[None]], {"a": []}):
        assert read_notes(damage) == CaptureNotes()
        for name in set(CaptureNotes.__struct_fields__) - {"run"}:
            assert read_notes({"run": "r", name: damage}).run == "r"


@pytest.mark.parametrize("name", ["run", "rank", "world_size", "selected_ranks", "host", "source", "steps", "options"])
def test_a_manifest_must_say_which_capture_it_is(name):
    stored = json.loads(next((ROOT / "tests" / "stored" / "1").rglob("*.manifest.json")).read_text())
    del stored[name]
    with pytest.raises(msgspec.ValidationError, match=f"missing required field `{name}`"):
        msgspec.convert(stored, Manifest)


LIFECYCLE = [
    "before_profiler_starts",
    "after_profiler_starts",
    "begin_recording",
    "end_recording",
    "write_notes",
    "release",
]


def add_collector(monkeypatch, fails_in=None):
    """Put a collector in the recorder's list, and return the list in which it notes the calls that it gets."""
    calls = []

    def method(name):
        def note_call(*_):
            calls.append(name)
            if name == fails_in:
                raise ValueError("a fault in a collector")

        return note_call

    methods = {name: method(name) for name in LIFECYCLE}
    monkeypatch.setattr(kineto, "GenerationCollector", type("Spy", (Collector,), methods))
    return calls


def test_a_collector_goes_through_its_lifecycle_once_for_each_window(monkeypatch):
    calls = add_collector(monkeypatch)
    prof = run(window(2, 4, every=5), 10)
    assert [capture.state for capture in prof.captures] == ["published"] * 2
    assert calls == LIFECYCLE * 2


def test_a_window_that_ends_in_its_warm_up_releases_its_collectors(monkeypatch):
    calls = add_collector(monkeypatch)
    run(window(3, 4, warmup_steps=2), 2)
    assert calls == ["before_profiler_starts", "after_profiler_starts", "release"]


@pytest.mark.parametrize("method", LIFECYCLE[:-1])
def test_a_fault_in_a_collector_fails_the_capture_and_not_the_job(monkeypatch, method):
    calls = add_collector(monkeypatch, fails_in=method)
    # On torch 2.6, a fault during warm-up also fails the process's later captures, and so would fail later tests.
    (capture,) = run(window(1, 2, warmup_steps=0), 3).captures
    assert capture.state == "failed"
    assert "a fault in a collector" in capture.error
    assert calls == [*LIFECYCLE[: LIFECYCLE.index(method) + 1], "release"]
    assert not torch.autograd._profiler_enabled()


def test_a_mask_has_the_full_path_of_its_line():
    loader = torch.utils.data.DataLoader([{"attention_mask": torch.tensor([[1, 1, 0]])}], batch_size=None)

    def fetch(_):
        next(iter(loader))

    run(window(1, 2), 3, body=fetch)
    (mask,) = read_notes(load(traces()[0])["stepProfiler"]).masks
    line = fetch.__code__.co_firstlineno + 1
    assert mask.location == Location(__file__, line, "fetch")
    assert (mask.where, mask.real) == (f"test_capture.py:{line} in fetch", 2)


def test_a_compiled_function_and_its_graph_break_have_the_full_path():
    Path("compiles.py").write_text(
        "import msgspec, torch\n"
        "from profiler.capture.collectors.compile import CompileLog\n"
        "def branches(x):\n"
        "    if x.sum() > 0:\n"
        "        return x + 1\n"
        "torch.compile(branches, backend='eager')(torch.ones(2))\n"
        "log = CompileLog()\n"
        "log.update()\n"
        "print(msgspec.json.encode(log.history()).decode())\n"
    )
    script = str(Path("compiles.py").absolute())
    history = msgspec.json.decode(python(script).stdout, type=CompileHistory)
    function = history.functions[0]
    assert (function.location, function.where) == (Location(script, 3, "branches"), "compiles.py:3 in branches")
    assert {compiled.location.function for compiled in history.functions} == {"branches"}
    (graph_break,) = history.breaks
    assert (graph_break.location, graph_break.where) == (Location(script, 4, "branches"), "compiles.py:4 in branches")
