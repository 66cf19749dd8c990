"""Findings name the user's line. The jobs mark each line that a test expects with a comment.

Shares of real time are judged on recordings. The live jobs show that the same lines and ranges are still recorded.
"""

import gzip
import json
from collections import defaultdict
from pathlib import Path

import pytest
from built_traces import event, launch, step, write
from hypothesis import given
from hypothesis import strategies as st
from recordings import copy_of, run_live
from support import cli, load, manifests, python, traces

from profiler import analyse
from profiler.common.stacks import Location, name_line
from profiler.worker.nesting import Nesting


def line(folder, mark, function):
    return f"{json.loads((folder / 'marks.json').read_text())[mark]} in {function}"


def all_places(capture):
    return {place.where for found in capture.ranks[0].places.values() for place in found}


def first_capture(path):
    return analyse(path).captures[0]


def crossings(events):
    tracks, found = defaultdict(list), []
    for one in events:
        if one["ph"] == "X":
            start = round(one["ts"] * 1e3)
            tracks[one["pid"], one["tid"]].append((start, -start - round(one["dur"] * 1e3), one["name"]))
    for track in tracks.values():
        ends = []
        for start, end, name in sorted(track):
            ends = [later for later in ends if later > start]
            found += [name] * bool(ends and -end > min(ends))
            ends.append(-end)
    return found


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    return copy_of("one_rank", tmp_path_factory)


@pytest.fixture(scope="module")
def live_jobs(tmp_path_factory):
    return run_live("one_rank", tmp_path_factory.mktemp("places"))


def test_python_at_two_places_is_two_findings_with_their_own_gains(jobs):
    capture = first_capture(jobs / "two places")
    spin, log = capture.findings
    assert (spin.id, spin.where.partition(" in ")[2], log.where) == ("python", "spin", line(jobs, "log", "记录"))
    assert (spin.gain_us, log.gain_us) == pytest.approx((60_000, 30_000), rel=0.25)
    assert "in work, from one_rank.py" in " ".join(log.evidence)
    product = line(jobs, "product", "work")
    assert {part.where for part in capture.critical_path} >= {spin.where, log.where, product}
    assert sum(part.time_us for part in capture.critical_path) == pytest.approx(capture.step_us)
    assert {one.name: one.source for one in capture.ranks[0].operators}["aten::mm"] == product
    assert log.where in cli("analyse", jobs / "two places").stdout


def test_stretches_shorter_than_pythons_switch_interval_are_placed(jobs):
    assert first_capture(jobs / "short stretches").findings[0].where.endswith(" in spin")


def test_a_native_call_that_holds_the_lock_does_not_take_the_time_of_what_follows(jobs):
    places = {place.where: place.time_us for place in first_capture(jobs / "native").ranks[0].places["python"]}
    assert places[line(jobs, "log", "记录")] == pytest.approx(30_000, rel=0.25)


@pytest.mark.slow
def test_a_live_job_has_its_lines_modules_and_threads(live_jobs):
    log = line(live_jobs, "log", "记录")
    assert log in all_places(first_capture(live_jobs / "two places"))
    assert log in all_places(first_capture(live_jobs / "native"))
    for folder in ("two places", "short stretches", "stock.json.gz"):
        assert any(where.endswith(" in spin") for where in all_places(first_capture(live_jobs / folder)))
    (rank,) = first_capture(live_jobs / "modules").ranks
    (checkpointed,) = [module for module in rank.modules if module.name == "layers.2.mlp"]
    # A sleep is never shorter than it was asked to be.
    assert min(checkpointed.forward_host_us, checkpointed.recompute_host_us) >= 60_000
    assert (checkpointed.kind, checkpointed.count, checkpointed.backward_host_us >= 240_000) == ("Mlp", 6, True)
    assert rank.memory[0].holders[0].where == line(live_jobs, "kept", "forward")
    locked = first_capture(live_jobs / "lock")
    # Without a core, the other thread cannot take the lock either. The answer then says that it is rough.
    is_starved = any("had no core" in text for text in locked.warnings)
    assert is_starved or any((finding.where or "").endswith(" in encode_metrics") for finding in locked.findings)
    assert manifests(live_jobs / "crowded")[0]["core_use"]["available"] == 1
    assert any("asyncio_0" in text for text in first_capture(live_jobs / "executor").warnings)


def test_another_tools_stacks_give_functions_and_no_line(jobs):
    capture = first_capture(jobs / "stock.json.gz")
    assert capture.findings[0].where == "one_rank.py in spin"
    assert {one.name: one.source for one in capture.ranks[0].operators}["aten::mm"] == "one_rank.py in work"


def test_modules_have_the_users_names_and_three_phases(jobs):
    (rank,) = first_capture(jobs / "modules").ranks
    modules = {one.name: one for one in rank.modules}
    phases = {
        name: [round(time / 60_000) for time in (one.forward_host_us, one.backward_host_us, one.recompute_host_us)]
        for name, one in modules.items()
    }
    assert phases["layers.0.mlp"] == [0, 0, 0]
    assert phases["layers.1.mlp"] == phases["layers.1 (Block)"] == [1, 4, 0]
    assert phases["layers.2.mlp"] == [1, 4, 1]
    assert phases["Net_0"][1:] == [8, 1]
    assert (modules["layers.2.mlp"].kind, modules["layers.2.mlp"].count) == ("Mlp", 6)
    holder = rank.memory[0].holders[0]
    assert (holder.operator, holder.module, holder.where) == (
        "aten::empty",
        "Net_0",
        line(jobs, "kept", "forward"),
    )


def test_contention_names_the_thread_that_holds_the_lock_and_no_other(jobs):
    finding = first_capture(jobs / "lock").findings[0]
    assert finding.id == "contention"
    assert finding.where.endswith(" in encode_metrics")
    assert "the thread metrics" in finding.message
    assert {finding.id for finding in first_capture(jobs / "no lock").findings} == {"python"}
    crowded = first_capture(jobs / "crowded").findings[0]
    assert crowded.id == "contention"
    assert "set_num_threads(1)" in crowded.advice


def test_a_model_on_another_thread_is_unknown_time_with_a_remedy(jobs):
    capture = first_capture(jobs / "executor")
    assert capture.critical_path[0].cause == "unknown"
    assert any("asyncio_0" in text and "Call start() and step()" in text for text in capture.warnings)


@pytest.mark.slow
def test_deep_recursion_and_thousands_of_threads_give_bounded_samples(live_jobs):
    (trace,) = traces(live_jobs / "deep and wide")
    assert 0 < len(load(trace)["stepProfiler"]["samples"]["stacks"]["frames"]) < 2000


@pytest.mark.slow
@pytest.mark.parametrize("folder", ["modules", "coroutines"])
def test_published_ranges_nest(live_jobs, folder):
    events = load(traces(live_jobs / folder)[0])["traceEvents"]
    assert crossings(events) == []
    counts = {one.name: one.count for one in first_capture(live_jobs / folder).ranks[0].operators}
    assert {count for name, count in counts.items() if name.startswith(("work", "request"))} == {6}


@pytest.mark.parametrize("damage", [{"stack": [0]}, {"stacks": {"frames": [[5, 0, 1, "f"]]}}, {"after_ns": "x"}])
def test_damaged_samples_cost_only_the_lines(jobs, damage):
    trace = load(traces(jobs / "two places")[0])
    trace["stepProfiler"]["samples"] |= damage
    Path("damaged.json.gz").write_bytes(gzip.compress(json.dumps(trace).encode()))
    capture = first_capture("damaged.json.gz")
    assert [(finding.id, finding.where) for finding in capture.findings] == [("python", None)]
    assert "samples are damaged" in capture.warnings[0]


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 200)), max_size=8), st.integers(1, 90))
def test_any_ranges_are_made_to_nest_and_keep_their_times(spans, width):
    ranges = [event(f"span {at}", 1000 + ts, dur, "user_annotation") for at, (ts, dur) in enumerate(spans)]
    calls = [event("call", 1000 + ts, width, "python_function") for ts in range(0, 400, 100)]
    operators = [event("aten::mm", 1000.25 + ts, 0.5) for ts in range(0, 400, 100)]
    batches = [json.dumps(events).encode() for events in (ranges, calls, operators, [step(1, 1050.5, 200)])]
    events = [one for batch in Nesting(batches).apply(batches) for one in json.loads(batch)]
    assert crossings(events) == []
    assert [(one["ts"], one["dur"]) for one in events if one["name"].startswith("span")] == [
        (one["ts"], one["dur"]) for one in ranges
    ]
    assert sum(one["dur"] for one in events if one["name"] == "call") == pytest.approx(4 * width, abs=0.1)


def test_a_wait_for_data_is_followed_into_the_worker(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(copy_of("loaders", tmp_path_factory))
    kinds = {"few_workers": None, "spawned": "few_workers", "slow_sample": None, "one_long_wait": "slow_sample"}
    assert first_capture("one_short_wait").ranks[0].loader.kind == "few_workers"
    for folder, kind in kinds.items():
        capture = first_capture(folder)
        assert capture.ranks[0].loader.kind == (kind or folder)
        assert (capture.findings[0].id, capture.findings[0].where) == (
            "data_loading",
            line(Path(), "decode", "decode"),
        )
    assert [one.gain_us for one in first_capture("spawned").findings if one.id == "python"] == [0]
    assert "persistent_workers" in first_capture("epoch_start").findings[0].advice
    assert "call start() before" in first_capture("not_followed").findings[0].evidence[0]
    assert "RuntimeError" in first_capture("dies").ranks[0].partial


@pytest.mark.slow
def test_a_live_jobs_wait_for_data_is_followed_into_the_worker(tmp_path):
    run_live("loaders", tmp_path)
    for folder in ("few_workers", "spawned", "slow_sample", "one_long_wait"):
        found = [(finding.id, finding.where) for finding in first_capture(folder).findings]
        assert ("data_loading", line(tmp_path, "decode", "decode")) in found
    assert any("persistent_workers" in finding.advice for finding in first_capture("epoch_start").findings)
    assert any("call start() before" in " ".join(one.evidence) for one in first_capture("not_followed").findings)
    assert "RuntimeError" in first_capture("dies").ranks[0].partial


def test_on_a_device_time_is_placed_at_its_launch_and_modules_get_their_kernels():
    forward, backward = launch("aten::mm", 1100, "gemm", 1200, 30_000), launch("aten::mm", 2100, "gemm", 31_200, 60_000)
    forward[0]["args"]["Sequence number"] = 7
    events = [
        step(1, 1000, 90_200),
        event("train.py(3): train", 1000, 90_000, "python_function"),
        event("nn.Module: Linear_0", 1050, 200, "python_function"),
        event("autograd::engine::evaluate_function: MmBackward0", 2000, 300, **{"Sequence number": 7}),
    ]
    capture = first_capture(write("trace.json", [*events, *forward, *backward]))
    (module,) = capture.ranks[0].modules
    assert (module.forward_device_us, module.backward_device_us, module.device_us) == (30_000, 60_000, 90_000)
    assert capture.critical_path[0].where == "train.py in train"


def test_without_stacks_the_enclosing_range_is_the_place():
    events = [step(1, 1000, 100_000), event("aten::mm", 1000, 40_000), event("log", 41_000, 60_000, "user_annotation")]
    assert first_capture(write("trace.json", events)).findings[0].where == "the range log"


TRAINER_CAUSES = {"tokenise", "similarity_metric", "on_log", "main (transformers: torch.save)"}


def test_the_trainer_example_gets_all_four_causes(tmp_path_factory):
    capture = first_capture(copy_of("slow_trainer", tmp_path_factory) / "profiling")
    assert {finding.where.rpartition(" in ")[2] for finding in capture.findings if finding.where} >= TRAINER_CAUSES


@pytest.mark.slow
def test_the_trainer_example_has_all_four_places_when_it_runs(tmp_path):
    capture = first_capture(run_live("slow_trainer", tmp_path) / "profiling")
    assert {where.rpartition(" in ")[2] for where in all_places(capture)} >= TRAINER_CAUSES


def test_two_files_of_one_name_are_two_places():
    for package in ("audio", "text"):
        Path(package).mkdir()
        Path(package, "utils.py").write_text("import time\ndef load():\n    time.sleep(0.05)")
    config = {"static_param": {"save_path": "out", "start_step": 1, "end_step": 4}}
    loop = "    for _ in range(4): audio.utils.load(), text.utils.load(), torch.ones(1), prof.step()"
    Path("train.py").write_text(
        f"import audio.utils, text.utils, profiler, torch\nwith profiler.Profiler({config}) as prof:\n{loop}"
    )
    python("train.py")
    assert all_places(first_capture("out")) >= {"audio/utils.py:3 in load", "text/utils.py:3 in load"}
    locations = {place.where: place.location for place in first_capture("out").ranks[0].places["waiting"]}
    for package in ("audio", "text"):
        path = Path(package, "utils.py").resolve()
        assert locations[f"{package}/utils.py:3 in load"] == Location(str(path), 3, "load")


@pytest.mark.parametrize("folder", ["two places", "modules", "lock", "stock.json.gz"])
def test_a_places_location_is_the_line_that_it_names(jobs, folder):
    (rank,) = first_capture(jobs / folder).ranks
    places = [place for places in rank.places.values() for place in places if not place.where.startswith("the range")]
    assert places
    assert [name_line(place.location) for place in places] == [place.where for place in places]


def test_a_holder_has_the_full_path_that_torch_cuts_from_its_stacks(jobs):
    holders = first_capture(jobs / "modules").ranks[0].memory[0].holders
    assert name_line(holders[0].location) == line(jobs, "kept", "forward")
    assert Path(holders[0].location.file).is_absolute()
    assert all(holder.location is None for holder in holders if holder.where is None)


def python_place(frame, **metadata):
    """Return the place of a step's Python, which runs in a call that the function `frame` makes."""
    events = [
        step(1, 1000, 100_000),
        event(frame, 1000, 100_000, "python_function"),
        event("aten::mm", 1000, 40_000),
        event("<built-in function sleep>", 41_000, 59_900, "python_function"),
        event("aten::mm", 100_950, 40),
    ]
    return first_capture(write("trace.json", events, **metadata)).ranks[0].places["python"][0]


def test_torchs_stacks_give_the_path_that_the_trace_has_and_no_line():
    place = python_place("src/train.py(3): train")
    assert (place.where, place.location) == ("train.py in train", Location("src/train.py", None, "train"))


@pytest.mark.parametrize(
    ("sampled_files", "path"),
    [
        (["/job/src/train.py", "/job/other.py"], "/job/src/train.py"),
        (["/job/mysrc/train.py"], "src/train.py"),
        (["/a/src/train.py", "/b/src/train.py"], "src/train.py"),
    ],
)
def test_a_noted_call_has_its_line_and_the_full_path_if_one_sampled_file_fits(sampled_files, path):
    stacks = {"files": sampled_files, "is_user_file": [True] * len(sampled_files)}
    notes = {"call_lines": [[41_000_000, 17]], "samples": {"stacks": stacks}}
    place = python_place("src/train.py(3): train", stepProfiler=notes, baseTimeNanoseconds=0)
    assert place.where.endswith("train.py:17 in train")
    assert place.location == Location(path, 17, "train")


def test_a_range_has_no_location_unless_it_was_compiled_from_a_function():
    location = {"file": "/job/model.py", "line": 12, "function": "forward"}
    function = {"frame": 0, "where": "model.py:12 in forward", "location": location}
    events = [
        step(1, 1000, 100_000),
        event("Torch-Compiled Region: 0/0", 1000, 40_000),
        event("## Call CompiledFxGraph abc ##", 1000, 39_999, "user_annotation"),
        event("aten::mm", 1001, 39_990),
        event("log", 41_000, 60_000, "user_annotation"),
    ]
    (rank,) = first_capture(write("trace.json", events, stepProfiler={"compiled": {"functions": [function]}})).ranks
    locations = {place.where: place.location for places in rank.places.values() for place in places}
    assert locations == {"the range log": None, "model.py:12 in forward (compiled forward)": Location(**location)}


def test_a_level2_capture_has_the_full_path_of_a_file_that_no_sample_fell_in():
    Path("package").mkdir()
    Path("package/quick.py").write_text("import torch\n\n\ndef make():\n    return torch.empty(1 << 22)\n")
    Path("job.py").write_text(
        "from package.quick import make\n"
        "from profiler import Profiler\n"
        "window = {'save_path': 'out', 'level': 'level2', 'start_step': 1, 'end_step': 2, 'analyse_flag': False}\n"
        "with Profiler({'static_param': window}) as prof:\n"
        "    for _ in range(3):\n"
        "        kept = make()\n"
        "        prof.step()\n"
    )
    python("job.py")
    holders = first_capture("out").ranks[0].memory[0].holders
    files = {holder.location.file for holder in holders if holder.location and holder.location.function == "make"}
    assert files == {str(Path("package/quick.py").absolute())}
