import json
import os
import time
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from built_traces import event, launch, step, write, write_job
from hypothesis import given
from hypothesis import strategies as st
from support import SHARED_TRACES, cli, manifests, needs_gpu_traces
from torch.utils.flop_counter import FlopCounterMode

from profiler import Profiler, analyse
from profiler.analysis.rank.intervals import Intervals


def only_rank(path):
    return analyse(path).captures[-1].ranks[0]


def captured(action, steps=1, **options):
    with Profiler({"static_param": {"save_path": "out", "start_step": 0, "end_step": steps, **options}}) as prof:
        for _ in range(steps):
            action()
            prof.step()
    return only_rank("out")


@needs_gpu_traces
def test_real_gpu_traces_give_the_right_answers():
    for name, expected in json.loads((SHARED_TRACES / "expected.json").read_text()).items():
        rank = only_rank(SHARED_TRACES / name)
        assert rank.rank == expected["rank"]
        assert {str(one.step): one.duration_us for one in rank.steps} == expected["steps"]
        assert {operator.name: operator.count for operator in rank.operators}.items() >= expected[
            "operator_counts"
        ].items()
        assert msgspec.to_builtins(rank.device) == expected.get("device")


@needs_gpu_traces
def test_findings_and_collectives_of_real_gpu_traces():
    (capture,) = analyse(SHARED_TRACES / "nccl_nanoseconds").captures
    assert [finding.id for finding in capture.findings] == ["small_ops", "slow_matmul"]
    assert "Another problem hides" in capture.findings[1].message  # The GPU idles for 76% of the time.
    assert 6637568 * 4 in [collective.bytes for collective in capture.ranks[0].collectives]
    assert sum(operator.self_device_us for operator in capture.ranks[0].operators) == pytest.approx(
        sum(kernel.total_us for kernel in capture.ranks[0].kernels)
    )
    assert capture.missing_ranks == [1]
    assert [finding.id for finding in analyse(SHARED_TRACES / "nccl_two_ranks").captures[0].findings] == [
        "communication"
    ]
    # This trace keeps a sample of its events, so only a few calls have their partner. Those end together.
    (sampled,) = analyse(SHARED_TRACES / "nccl_two_ranks").captures
    for rank in sampled.ranks:
        matched = [call.bytes for call in rank.collectives if call.wait_us is not None]
        assert matched == [78473228, 16777216, 22866616, 16777216]
    assert any("events are missing" in warning for warning in sampled.warnings)


@needs_gpu_traces
def test_the_critical_path_of_real_traces_adds_up_and_gains_are_bounded():
    for folder in {trace.parent for trace in SHARED_TRACES.glob("*/*.json.gz")}:
        (capture,) = analyse(folder).captures
        assert sum(part.time_us for part in capture.critical_path) == pytest.approx(capture.step_us, abs=0.02)
        assert capture.verdict and all(0 <= finding.gain_us <= capture.step_us for finding in capture.findings)


def test_operator_times_agree_with_key_averages():
    model = torch.nn.TransformerEncoderLayer(32, 4, 64)
    with torch.profiler.profile() as profile:
        model(torch.randn(8, 2, 32)).sum().backward()
    profile.export_chrome_trace("t.json")
    ours = {operator.name: operator for operator in only_rank("t.json").operators}
    calls = Counter(item["name"] for item in json.loads(Path("t.json").read_text())["traceEvents"])
    theirs = [row for row in profile.key_averages() if row.key in ours]
    assert len(theirs) == len(ours) > 40
    for row in theirs:
        operator = ours[row.key]
        assert operator.self_host_us == pytest.approx(row.self_cpu_time_total, rel=1e-3, abs=0.01)
        assert operator.total_host_us == pytest.approx(row.cpu_time_total, rel=1e-3, abs=0.01)
        # Torch folds an operator into a parent of the same name. We count every event.
        assert row.count <= operator.count == calls[row.key]


SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 8)), max_size=6)


@given(SPANS, SPANS)
def test_intervals_behave_as_sets(first, second):
    def both(spans):
        start, length = np.array(spans, np.int64).reshape(-1, 2).T
        return Intervals.covering(start, start + length), {
            time for begin, size in spans for time in range(begin, begin + size)
        }

    (a, a_set), (b, b_set) = both(first), both(second)
    times = np.arange(-1, 40)
    for intervals, expected in ((a | b, a_set | b_set), (a & b, a_set & b_set), (a - b, a_set - b_set)):
        assert (intervals.total, set(times[intervals.holds(times)].tolist())) == (len(expected), expected)


def test_self_and_device_time_follow_nesting_and_correlation():
    events = [
        event("aten::addmm", 100, 30),
        event("aten::linear", 100, 50),
        event("aten::other", 100, 80, tid=2),
        *launch("aten::mm", 105, "gemm", 500, 70),
    ]
    rank = only_rank(write("t.json", events))
    times = {
        item.name: (item.self_host_us, item.total_host_us, item.device_us, item.self_device_us)
        for item in rank.operators
    }
    assert times == {
        "aten::linear": (20, 50, 70, 0),
        "aten::addmm": (20, 30, 70, 0),
        "aten::mm": (5, 10, 70, 70),
        "aten::other": (80, 80, 0, 0),
    }
    assert [(kernel.name, kernel.operator) for kernel in rank.kernels] == [("gemm", "aten::mm")]


def test_flops_agree_with_torchs_counter():
    layers = [
        torch.nn.Conv2d(4, 8, 3, stride=2, padding=1),
        torch.nn.ConvTranspose2d(8, 4, 2, stride=2),
        torch.nn.Linear(16, 5),
    ]
    model, image = torch.nn.Sequential(*layers), torch.randn(2, 4, 16, 16)

    def train():
        output = model(image)
        (output[0] @ output[1].mT).sum().backward()

    with FlopCounterMode(display=False) as counter:
        train()
    assert sum(operator.flops or 0 for operator in captured(train).operators) == counter.get_total_flops()
    query = torch.randn(2, 3, 16, 8)
    attention = captured(
        lambda: torch.nn.functional.scaled_dot_product_attention(query, query, query),
        aic_metrics_type="ArithmeticUtilization",
        save_path="out/z",
    )
    assert [(shape.flops, shape.flops_per_second > 0) for shape in attention.shapes if shape.flops] == [
        (4 * 2 * 3 * 16 * 16 * 8, True)
    ]
    assert "GFLOP/s" in cli("analyse", "out").stdout


def test_flops_are_counted_once_under_autocast_and_for_grouped_products():
    def under_autocast():
        with torch.autocast("cpu"):
            torch.mm(torch.ones(4, 8), torch.ones(8, 16))

    assert captured(under_autocast).step_flops == 2 * 4 * 8 * 16
    for dims in ([[64, 8], [4, 8, 16]], [[4, 16, 8], [4, 8, 16]], [[4, 64, 8], [8, 16]], [[64, 8], [8, 16]]):
        rank = only_rank(write("t.json", [event("aten::_grouped_mm", 1, 9, **{"Input Dims": dims})]))
        assert rank.step_flops == 2 * 64 * 8 * 16


def test_the_peak_of_host_memory_does_not_grow_from_capture_to_capture():
    window = {"save_path": "out", "start_step": 0, "end_step": 1, "every": 2, "repeat": 3, "with_memory": True}
    with Profiler({"static_param": window}) as prof:
        for number in range(6):
            kept = None if number % 2 else torch.ones(250_000 + number)
            prof.step()
    peaks = [capture.ranks[0].memory[0].peak_bytes for capture in analyse("out").captures]
    assert kept is None and peaks == pytest.approx([1_000_000] * 3, abs=100)


def test_a_capture_whose_steps_are_unlike_those_around_it_says_so():
    tensor = torch.ones(1)
    window = {"save_path": "out", "start_step": 6, "end_step": 8, "level": "level2"}
    with Profiler({"static_param": window}) as prof:
        for _ in range(8):
            tensor.neg(), time.sleep(0.2 * torch.autograd._profiler_enabled())
            prof.step()
    (capture,) = analyse("out").captures
    assert 0 < manifests()[0]["unrecorded_step_ms"] < 100
    assert capture.unrecorded_step_us is None
    assert any("what recording added is not known" in warning for warning in capture.warnings)


def test_memory_modules_and_source_lines():
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU())

    def my_forward():
        with torch.no_grad():
            model(torch.ones(1000, 256))

    rank = captured(my_forward, level="level2")
    (memory,) = rank.memory
    held = {holder.operator: holder.bytes for holder in reversed(memory.holders)}
    assert (held["aten::linear"], held["aten::relu"], held["aten::ones"]) == (4_096_000, 4_096_000, 1_024_000)
    assert (memory.peak_operator, max(level for _, level in memory.timeline)) == ("aten::relu", memory.peak_bytes)
    assert {"Sequential_0", "0 (Linear)", "1 (ReLU)"} <= {module.name for module in rank.modules}
    assert {holder.where.partition(" in ")[2] for holder in memory.holders if holder.module} == {"my_forward"}
    assert "test_analysis.py" in next(operator.source for operator in rank.operators if operator.name == "aten::addmm")


def test_the_straggler_is_found_whatever_the_clocks_say():
    (capture,) = analyse(write_job("job", ranks=4, slow=2, skews={1: 7_000_000, 2: -123})).captures
    straggler = next(finding for finding in capture.findings if finding.id == "straggler")
    assert straggler.message == "Rank 2 holds back the others by 50 ms a step. The extra time is in data loading."
    assert (straggler.ranks, straggler.share, straggler.cause) == ([2], pytest.approx(0.5), "data_loading")
    assert {finding.id for finding in capture.findings} == {"straggler", "data_loading"}
    assert [rank.clock_offset_us for rank in capture.ranks] == [0, 7_000_000, -123, 0]
    collective = capture.ranks[0].collectives[0]
    assert (collective.wait_us, collective.transfer_us, collective.bytes, collective.bytes_per_second) == (
        50_000,
        5_000,
        4000,
        800_000,
    )
    assert msgspec.structs.astuple(capture.ranks[2].breakdown) == (50_001, 39_999, 0, 5_000, 5_000, 0)


def test_a_closure_is_not_the_optimizers_time():
    events = [
        step(1, 0, 90_000),
        event("Optimizer.step#SGD.step", 0, 90_000, "user_annotation"),
        event("aten::mm", 0, 30_000),
        event("autograd::engine::evaluate_function: MmBackward0", 30_000, 50_000),
    ]
    assert msgspec.structs.astuple(only_rank(write("t.json", events)).breakdown) == (0, 30_000, 50_000, 10_000, 0, 0)


def test_an_unfinished_step_is_in_the_totals_but_in_no_mean():
    events = [
        step(1, 0, 100),
        *launch("aten::mm", 1, "gemm", 150, 7),
        step(2, 100, 50),
        *launch("aten::mm", 101, "gemm", 160, 9),
    ]
    rank = only_rank(write("t.json", events, stepProfiler={"unfinished_step": 2}))
    (operator,), (kernel,) = rank.operators, rank.kernels
    assert (
        rank.step_us,
        operator.count,
        operator.step_count,
        operator.step_self_device_us,
        kernel.total_us,
        kernel.step_us,
    ) == (100, 2, 1, 7, 16, 7)


def test_a_cut_straggler_is_still_named():
    slow = write_job("job") / "rank1.pt.trace.json"
    slow.write_bytes(slow.read_bytes()[: slow.stat().st_size * 6 // 10])
    assert {(finding.id, *finding.ranks) for finding in analyse("job").captures[0].findings} == {
        ("straggler", 1),
        ("data_loading", 1),
    }
    assert "cut short" in cli("diff", "job", "job", "--fail-above", 5, status=3).stderr


def test_a_folder_for_each_rank_and_numbered_folders():
    for iteration in (100, 90):
        for trace in list(write_job(f"log/iteration_{iteration}").iterdir()):
            os.renames(trace, trace.parent / trace.name[:5] / "trace.json")
    assert [(capture.name, len(capture.ranks)) for capture in analyse("log").captures] == [
        ("iteration_90", 2),
        ("iteration_100", 2),
    ]


def test_missing_and_unreadable_ranks_are_named():
    write_job("job", ranks=4)
    Path("job/rank2.pt.trace.json").unlink()
    Path("job/rank3.pt.trace.json").write_text("garbage")
    result = cli("analyse", "job", "--json")
    (capture,) = json.loads(result.stdout)["captures"]
    assert (
        [rank["rank"] for rank in capture["ranks"]],
        capture["missing_ranks"],
        capture["unreadable"][0]["rank"],
    ) == ([0, 1], [2], 3)
    assert "Rank 2: no trace" in result.stderr
    assert "Rank 3 is unreadable" in result.stderr


def test_processes_give_the_same_result():
    write_job("job", ranks=5)
    assert analyse("job", processes=2) == analyse("job", processes=1)


def test_another_tools_folder_with_several_windows():
    for window, start in enumerate((1000, 9000)):
        for rank in (0, 1):
            write(
                f"log/host_{rank}.{window}.pt.trace.json", [step(window, start, 50), event("aten::mm", start, 9)], rank
            )
    Path("log/settings.json").write_text("{}")
    assert [[rank.steps[0].step for rank in capture.ranks] for capture in analyse("log").captures] == [[0, 0], [1, 1]]


def test_a_stored_summary_is_used_until_its_trace_changes():
    rank = captured(lambda: torch.ones(3))
    (stored,) = Path("out").rglob("rank00000.summary.json")
    stored.write_text(stored.read_text().replace("aten::ones", "aten::stored"))
    assert "aten::stored" in [operator.name for operator in only_rank("out").operators]
    write(rank.trace, [event("aten::new", 1, 1)])
    assert [operator.name for operator in only_rank("out").operators] == ["aten::new"]
