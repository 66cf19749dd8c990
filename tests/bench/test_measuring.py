import gc
import itertools
import json
import random
import shutil
import statistics
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import ROOT, cli, job_file, names, steps_in, traces

from profiler import ProfilerError, profile_model_time
from profiler.bench import compare, inspecting, latency_stats, measure, measuring


def test_latency_stats():
    stats = latency_stats([n / 1000 for n in range(1, 101)], batch_size=8)
    assert (stats.mean_ms, stats.min_ms, stats.max_ms) == pytest.approx((50.5, 1, 100))
    assert (stats.p50_ms, stats.p90_ms, stats.p95_ms, stats.p99_ms) == pytest.approx((50.5, 90.1, 95.05, 99.01))
    assert (stats.variance_ms2, stats.std_ms**2) == pytest.approx([statistics.pvariance(range(1, 101))] * 2)
    assert stats.qps == pytest.approx(8 / 0.0505)
    for bad in ([], [-1], [float("nan")]):
        with pytest.raises(ProfilerError, match="at least one time"):
            latency_stats(bad)


def test_measure_sets_records_and_gives_back_its_conditions():
    seen, threads = [], torch.get_num_threads()
    state = torch.get_rng_state()
    results = [
        measure(
            lambda: seen.append((torch.rand(1).item(), torch.get_num_threads())), warmup=2, runs=5, seed=7, threads=2
        )
        for _ in range(2)
    ]
    assert seen[:8] == seen[8:]  # Warm-up, runs, and one more for memory.
    assert {count for _, count in seen} == {2}
    assert (results[0].runs, results[0].seed, results[0].threads, results[0].machine["versions"]["torch"]) == (
        5,
        7,
        2,
        torch.__version__,
    )
    assert (torch.get_num_threads(), gc.isenabled(), torch.equal(state, torch.get_rng_state())) == (threads, True, True)


def test_peak_memory_catches_a_short_spike():
    np.ones(300_000_000, np.uint8)  # An earlier, higher peak must not hide it.
    assert 19e6 < measure(lambda: np.ones(20_000_000, np.uint8).size, warmup=1, runs=1).added_host_bytes < 30e6
    assert measure(lambda: None, runs=1).added_host_bytes < 2e6


def test_each_sample_waits_for_the_device(monkeypatch):
    calls = []
    monkeypatch.setattr(measuring, "synchronizer", lambda device: lambda: calls.append("wait"))
    measure(lambda: calls.append("run"), warmup=1, runs=2, memory=False)
    assert calls == ["run", "wait"] * 3


@pytest.fixture
def noisy_function(monkeypatch):
    """Functions on a fake clock that drifts, jitters and now and then stalls."""
    clock, noise = SimpleNamespace(now=0, drift=1.0), random.Random(0)
    monkeypatch.setattr(measuring, "perf_counter_ns", lambda: clock.now)

    def costing(nanoseconds):
        def function():
            clock.drift = min(max(clock.drift * noise.lognormvariate(0, 0.03), 1), 3)
            clock.now += int(
                nanoseconds * clock.drift * noise.lognormvariate(0, 0.1) * (10 if noise.random() < 0.05 else 1)
            )

        return function

    return costing


def test_noise_is_no_difference_and_ten_percent_is_one(noisy_function, monkeypatch):
    monkeypatch.setattr("profiler.bench.comparing.MIN_ROUNDS", 200)

    def verdicts(cost):
        return [
            compare({"a": noisy_function(2e6), "b": noisy_function(cost)}, seconds=0, seed=seed).results["b"].verdict
            for seed in range(40)
        ]

    assert verdicts(2e6).count("no difference") >= 38
    assert verdicts(2.2e6) == ["slower"] * 40


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (
            {"x": [torch.ones(3)]},
            {"x": [torch.tensor([1, 1, 1.5])]},
            r"result\['x'\]\[0\] differs in 1 of 3 values, by up to 0.5",
        ),
        (torch.ones(3), torch.ones(3, 1), "has the shape"),
        ([1, 2], [1], "has 1 item"),
        (10**30, 10**30 + 1, "result is"),
        (torch.tensor([10**9]), torch.tensor([10**9 + 1]), "differs"),
        (torch.ones(2), None, "is None"),
        (iter([1]), iter([2]), "is 2, not 1"),
    ],
)
def test_unequal_results_are_never_timed(first, second, message):
    with pytest.raises(ProfilerError, match=message):
        compare({"a": lambda: first, "b": lambda: second})


def test_equality_sees_through_seeds_types_and_shared_buffers():
    assert compare({"a": lambda: torch.rand(3), "b": lambda: torch.rand(3).numpy()}, seconds=0).rounds == 16
    buffer, counter = torch.zeros(1), itertools.count()
    with pytest.raises(ProfilerError, match="not equal"):
        compare(dict.fromkeys("ab", lambda: buffer.fill_(next(counter))))


def test_the_compare_command_on_the_example():
    targets = [f"{ROOT}/examples/flatten.py:{name}" for name in ("with_cat", "with_copies", "with_torch_utility")]
    shown = cli("compare", *targets, "-t", "-c", "-l", "--trace", "--seconds", 0.05).stdout
    for expected in ("99% interval", "cumtime", "start += tensor.numel()"):
        assert expected in shown
    assert [steps_in(trace) for trace in traces("profiling")] == [[1, 2, 3]] * 3
    assert "aten::cat" in names(traces("profiling/with_cat")[0])


def test_the_compare_command_refuses_and_gives_json():
    shutil.copy(job_file("measuring/one_and_two"), "f.py")
    assert "are not equal" in cli("compare", "f.py:one", "f.py:two", status=2).stderr
    assert "has no function 'three'" in cli("compare", "f.py:one", "f.py:three", status=2).stderr
    assert len(json.loads(cli("compare", "f.py:one", "f.py:one", "--json", "--seconds", 0).stdout)["results"]) == 2


def test_two_checkouts_each_get_their_own_modules():
    old, new = job_file("measuring/old/entry"), job_file("measuring/new/entry")
    assert "is 2, not 1" in cli("compare", f"{old}:work", f"{new}:work", status=2).stderr


def test_objects_are_compared_by_their_fields():
    def result():
        return SimpleNamespace(sparse=torch.eye(2).to_sparse(), law=torch.distributions.Normal(0.0, 1.0))

    assert compare({"a": result, "b": result}, seconds=0).rounds == 16


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("is_scripted", [False, True])
def test_model_times_are_cleared_on_reading_and_removable(is_scripted):
    if is_scripted and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    model = torch.jit.script(torch.nn.Linear(4, 4)) if is_scripted else torch.nn.Linear(4, 4)
    timer = profile_model_time(model)
    for _ in range(3):
        model(torch.ones(4))
    times = timer.model_times()
    assert (len(times), min(times) > 0, timer.model_times()) == (3, True, [])
    timer.remove()
    model(torch.ones(4))
    assert (timer.model_times(), len(model._forward_hooks)) == ([], 0)


@pytest.mark.parametrize(
    ("use_events", "has_graphs", "during", "on_reading"),
    [
        (True, False, ["record", "record"], ["wait for event"]),
        (False, False, ["wait", "wait"], []),
        (True, True, ["wait", "wait"], []),
    ],
)
def test_model_time_on_a_stand_in_for_cuda(monkeypatch, use_events, has_graphs, during, on_reading):
    calls = []
    event = SimpleNamespace(
        record=lambda stream: calls.append("record"),
        synchronize=lambda: calls.append("wait for event"),
        elapsed_time=lambda other: 1.5,
    )
    cuda = {
        "Event": lambda enable_timing: event,
        "current_stream": str,
        "is_current_stream_capturing": bool,
        "synchronize": lambda device: calls.append("wait"),
    }
    for name, value in cuda.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(inspecting, "_device_of", lambda *_: torch.device("cuda"))
    model = torch.nn.Identity()
    model.enable_cuda_graph = has_graphs
    timer = profile_model_time(model, use_events)
    model(1)
    assert calls == during
    assert (timer.model_times() == [1.5]) == bool(on_reading)
    assert calls == during + on_reading
