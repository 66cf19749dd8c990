"""Each finding has one fix, and its gain is for the job as it runs unrecorded. Traces are built, so gains are known."""

import json
from pathlib import Path

import pytest
from built_traces import event, launch, step, write, write_job
from support import cli

from benchmarks.simulated_jobs import collective, simulate, work, write_traces
from profiler import analyse

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def capture_of(one_step, length, steps=4, **ours):
    """`one_step` gives the events of a step that begins at a time. `ours` is what our own captures note."""
    starts = [1000 + number * length for number in range(steps)]
    events = [one for number, at in enumerate(starts) for one in (step(number, at, length), *one_step(at))]
    return analyse(write("t.json", events, stepProfiler={"run": "run", **ours})).captures[0]


def fixes(capture):
    return [finding.fix for finding in capture.findings]


def loader_and_small_operators(at):
    small = [event(("aten::linear", "aten::relu")[n % 2], at + 10_000 + n * 4, 3) for n in range(5000)]
    return [event(LOADER, at, 10_000, "user_annotation"), *small]


def test_recording_is_taken_out_before_causes_are_ranked():
    recorded = capture_of(loader_and_small_operators, 30_000)
    assert (recorded.unrecorded_step_us, recorded.shares_by_cause[0][0]) == (None, "small_ops")
    assert any("recording" in text for text in recorded.not_checked)
    capture = capture_of(loader_and_small_operators, 30_000, unrecorded_step_ms=15.0, unrecorded_wait_ms=10.0)
    assert (capture.step_us, capture.unrecorded_step_us) == (30_000, pytest.approx(15_000, rel=0.01))
    assert dict(capture.shares_by_cause[:2]) == pytest.approx({"data_loading": 2 / 3, "small_ops": 1 / 3}, abs=0.01)
    assert capture.findings[0].fix == "loader_workers" and capture.findings[0].gain_us <= 10_000
    assert capture.verdict.startswith("A step takes 15 ms (30 ms while recording).")


@pytest.mark.parametrize(
    ("wait", "cores_used", "fix", "gain_us"),
    [
        (LOADER, 1.0, "loader_workers", 28_500),
        (LOADER, 4.0, "faster_samples", 25_500),
        ("Profiler.timed", 1.0, "prefetch", 28_500),
    ],
)
def test_workers_are_only_advised_for_a_data_loader_and_with_free_cores(wait, cores_used, fix, gain_us):
    def one_step(at):
        return [event(wait, at, 30_000, "user_annotation"), event("aten::mm", at + 30_000, 30_000)]

    (finding,) = capture_of(one_step, 60_000, core_use={"used": cores_used, "available": 4}).findings
    assert (finding.fix, finding.gain_us) == (fix, pytest.approx(gain_us))
    assert ("num_workers=2" in finding.advice) == (fix == "loader_workers")


def test_workers_gain_no_more_than_the_cores_allow():
    def one_step(at):
        return [event(LOADER, at, 90_000, "user_annotation"), event("aten::mm", at + 90_000, 10_000)]

    (finding,) = capture_of(one_step, 100_000, core_use={"used": 1, "available": 2}).findings
    assert finding.fix == "loader_workers" and finding.gain_low_us < 50_000 < finding.gain_high_us < 60_000


@pytest.mark.parametrize(("python_us", "expected"), [(0, ["mixed_precision"]), (97_000, [])])
def test_a_faster_device_gains_nothing_where_the_host_sets_the_pace(python_us, expected):
    def one_step(at):
        events = launch("aten::mm", at, "ampere_sgemm_128x64_nn", at + 10, 99_980)
        if python_us:
            return events + [event("aten::view", at + python_us + n * 100, 90) for n in range(29)]
        return [*events, event("cudaStreamSynchronize", at + 20, 99_975, "cuda_runtime")]

    assert fixes(capture_of(one_step, 100_000)) == expected


@pytest.mark.parametrize(
    ("optimizer", "operator", "expected"),
    [
        ("AdamW", "aten::add_", ["fused_optimizer"]),
        ("RMSprop", "aten::add_", ["compile_optimizer"]),
        ("AdamW", "aten::_fused_adamw_", []),
    ],
)
def test_an_optimizer_has_a_fix_of_its_own(optimizer, operator, expected):
    def one_step(at):
        updates = [event(operator, at + 40_000 + n * 100, 99) for n in range(100)]
        return [
            event("aten::mm", at, 40_000),
            event(f"Optimizer.step#{optimizer}.step", at + 40_000, 10_000, "user_annotation"),
            *updates,
        ]

    found = fixes(capture_of(one_step, 50_000))
    assert [fix for fix in found if "optimizer" in fix] == expected


def test_a_loop_over_a_tensor_is_told_apart_from_the_models_own_operators():
    def one_step(at):
        loop = [event(("aten::select", "aten::eq")[n % 2], at + 20_000 + n * 10, 8) for n in range(2000)]
        return [event("aten::linear", at, 20_000), *loop]

    (finding,) = capture_of(one_step, 40_000).findings
    assert (finding.id, finding.fix, finding.share) == ("small_ops", "batch_operators", pytest.approx(0.5, abs=0.01))


@pytest.mark.parametrize(("before", "fix"), [("aten::item", "run_less_often"), ("aten::randn", "speed_up_python")])
def test_python_that_the_batch_may_need_is_not_to_be_skipped(before, fix):
    def one_step(at):
        backward = event("autograd::engine::evaluate_function: MmBackward0", at + 30_000, 9000)
        update = event("Optimizer.step#SGD.step", at + 39_000, 1000, "user_annotation")
        return [event(before, at, 10), event("aten::linear", at + 20_000, 10_000), backward, update]

    def stacked(at):
        return [*one_step(at), event("train.py(3): work", at + 20, 19_900, "python_function")]

    assert fixes(capture_of(stacked, 40_000)) == [fix]


def test_a_much_shorter_step_is_only_promised_if_the_workers_keep_up():
    def one_step(at):
        return [
            event(LOADER.replace("SingleProcess", "MultiProcessing"), at, 100, "user_annotation"),
            event("aten::mm", at + 100, 5000),
        ]

    assert "if the DataLoader's workers keep up" in capture_of(one_step, 40_000).verdict


def test_a_first_call_that_is_far_slower_than_later_ones_is_startup():
    events, at = [], 1000
    for number, first_use in enumerate((300_000, 0, 0)):
        calls = launch("aten::cudnn_convolution", at + first_use, "conv", at + first_use + 10, 9990)
        calls[0]["ts"], calls[0]["dur"] = at, first_use + 10
        events += [step(number, at, first_use + 10_000), *calls]
        at += first_use + 10_000
    (finding,) = analyse(write("t.json", events)).captures[0].findings
    assert (finding.id, finding.fix, finding.gain_us) == ("startup", "warm_up", pytest.approx(100_000, rel=0.01))


@pytest.mark.parametrize("has_optimizer", [True, False])
@pytest.mark.parametrize("marks", [[], [step(0, 1, 500)]], ids=["no marks", "a mark beside the work"])
def test_steps_are_found_where_no_mark_covers_them(marks, has_optimizer):
    events = list(marks)
    for at in range(1000, 101_000, 20_000):
        events += [event("aten::conv2d", at, 10_000), event("aten::linear", at + 10_000, 9000)]
        events += [event("Optimizer.step#SGD.step", at + 19_000, 1000, "user_annotation")] * has_optimizer
    (capture,) = analyse(write("t.json", events)).captures
    assert capture.step_us == 20_000
    assert capture.ranks[0].steps_from == ("optimizer" if has_optimizer else "repetition")


def test_long_waits_for_a_scalar_without_device_events_are_not_computation():
    capture = capture_of(lambda at: [event("aten::mm", at, 2000), event("aten::item", at + 2000, 48_000)], 50_000)
    assert (capture.shares_by_cause[0][0], capture.findings) == ("unknown", [])
    assert "not in the trace" in capture.warnings[0]


def test_memory_events_without_an_address_are_no_leak():
    def one_step(at):
        changes = [(at + 10, 10**7), (at + 500, -(10**7))]
        arguments = {"Device Type": 0, "Device Id": -1}
        memory = [
            {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": ts, "args": arguments | {"Bytes": size}}
            for ts, size in changes
        ]
        return [event("aten::mm", at, 10_000), *memory]

    capture = capture_of(one_step, 10_000)
    assert (capture.ranks[0].memory[0].peak_bytes, capture.findings) == (10**7, [])


def test_the_answer_comes_first_and_a_single_process_has_no_rank():
    capture_of(loader_and_small_operators, 30_000)
    printed = cli("analyse", "t.json", "--json").stdout
    assert printed.index('"verdict"') < printed.index('"gain_low_us"') < printed.index('"critical_path"') < 4000
    assert "rank" not in cli("analyse", "t.json").stdout.lower()


def test_the_brief_answer_has_the_same_figures():
    write_job("job")
    full, brief = (json.loads(cli("analyse", "job", "--json", *flag).stdout) for flag in ([], ["--brief"]))
    for whole, short in zip(full["captures"][0]["findings"], brief["captures"][0]["findings"], strict=True):
        assert all(short[key] == value for key, value in whole.items() if key != "evidence")
    assert full["captures"][0]["findings"][0]["saving"] in cli("analyse", "job", "--brief").stdout


def test_the_brief_answer_stays_under_4_kb_and_has_its_warnings_first():
    def program(rank):
        causes = [work(cause, 20_000) for cause in ("python", "data_loading", "gc_pause", "compute")]
        return [[*causes, work("compute", 30_000 * (rank % 2) + 1), collective("0", range(300), 30_000)]] * 2

    write_traces("job", simulate(list(map(program, range(300)))))
    for number in range(20):
        Path(f"job/{'é' * 100}{number}.pt.trace.json").write_text("{")
    as_json, text = (cli("analyse", "job", "--brief", *flag).stdout for flag in (["--json"], []))
    assert max(len(as_json.encode()), len(text.encode())) < 4000
    assert json.loads(as_json)["left_out"] and text.startswith("warning: ") and "\n1. " in text
