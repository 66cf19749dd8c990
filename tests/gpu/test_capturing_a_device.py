"""Each test runs on a real GPU, and on a stand-in that fails as a GPU does."""

import json
import re
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import cli, job, job_file, names, python_path, steps_in, traces

from profiler import analyse
from profiler.capture import pace as pace_after


def scenario(gpu, name, *arguments, **env):
    # Kineto may read its variables as torch is imported.
    result = job("gpu/capturing", gpu, name, *arguments, env=env, fresh=gpu == "cuda" and bool(env))
    seen = json.loads(result.stdout.splitlines()[-1])
    return seen | {"log": result.stderr, "outcomes": [(one["state"], one["steps"]) for one in seen["captures"]]}


def ranks():
    return [capture.ranks[0] for capture in analyse("out").captures]


def has_kernels(gpu):
    return all(bool(rank.kernels) == (gpu == "cuda") for rank in ranks())


def test_cupti_is_detached_and_a_second_window_works(gpu):
    seen = scenario(gpu, "two_windows")
    assert seen["outcomes"] == [("published", [10, 11]), ("published", [13, 14])]
    assert has_kernels(gpu)
    assert (seen["variable"], seen["contexts"]) == (None, [seen["index"]])
    assert seen["pace"] < 1.1
    assert gpu == "stand-in" or "stay slower" not in seen["log"]


@pytest.mark.parametrize(
    ("seconds", "is_told"), [([0.0102] * 21, False), ([0.01] * 20 + [1], False), ([0.011] * 21, True)]
)
def test_only_a_lasting_slower_pace_is_told(monkeypatch, seconds, is_told):
    monkeypatch.setattr(pace_after, "time", SimpleNamespace(perf_counter=accumulate(seconds).__next__))
    pace = pace_after.LastingSlowdownCheck([0.01] * 10)
    assert [bool(pace.mark(is_disturbed=False)) for _ in seconds] == [False] * 20 + [is_told]


@pytest.mark.slow
def test_the_users_setting_stands_and_a_slower_pace_is_told(gpu):
    seen = scenario(gpu, "two_windows", TEARDOWN_CUPTI="0", STAND_IN_TRACING_SECONDS="0.04")
    assert (seen["variable"], has_kernels(gpu)) == ("0", True)
    if gpu == "stand-in" or seen["pace"] > 1.2:
        assert seen["log"].count("Steps stay slower after a capture") == 1


@pytest.mark.parametrize("how", [[], ["by an exception that the job survives"]])
def test_an_early_stop_detaches_cupti_too(gpu, how):
    assert scenario(gpu, "stopped_early", *how)["pace"] < 1.1


@pytest.mark.slow
@pytest.mark.parametrize("during", [[], ["validation"]])
def test_sigterm_reaches_the_users_handler_although_the_device_never_finishes(gpu, during):
    (capture,) = scenario(gpu, "dead_peer", *during)["captures"]
    assert (capture["state"], capture["steps"], has_kernels(gpu)) == ("partial", [1, 2], True)
    assert "SIGTERM, and the device did not finish" in capture["error"]


def test_the_trace_is_kept_after_a_device_error(gpu):
    (capture,) = scenario(gpu, "device_error")["captures"]
    assert (capture["state"], capture["steps"]) == ("partial", [1, 2])
    assert "device-side assert" in capture["error"]
    assert "aten::neg" in names(traces()[0])


@pytest.mark.parametrize(("step", "whole"), [(3, [2]), (5, [2, 3, 4])])
def test_full_buffers_make_a_capture_partial(gpu, step, whole):
    if not hasattr(torch.autograd, "_is_kineto_stopped") and gpu == "cuda":
        pytest.skip("this torch goes on recording when its buffers are full")
    if gpu == "cuda" and tuple(map(int, (torch.version.cuda or "0").split("."))) < (12, 9):
        pytest.skip("before CUDA 12.9, CUPTI can crash when it is refused a buffer")
    Path("kineto.conf").write_text("ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=4\n")
    seen = scenario(gpu, "full_buffers", step, KINETO_CONFIG="kineto.conf")
    if not seen["were_full"] and seen["outcomes"] == [("published", [2, 3, 4, 5])]:
        pytest.skip("CUPTI gave its buffers back as fast as they filled")
    assert seen["outcomes"] == [("partial", whole)]
    assert "ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB" in seen["captures"][0]["error"]
    assert [one.step for one in ranks()[0].steps if one.complete] == whole


def test_the_device_is_idle_when_the_first_step_begins(gpu):
    assert scenario(gpu, "late_kernels", 0)["is_idle"]
    assert all(kernel.max_us < 100_000 for kernel in ranks()[0].kernels)


@pytest.mark.slow
def test_the_last_steps_mark_ends_before_our_wait_for_the_device(gpu):
    scenario(gpu, "late_kernels", 2)
    assert [step.duration_us < 1e6 for step in ranks()[0].steps] == [True, True]


def test_a_job_on_the_host_never_initialises_the_device(gpu):
    seen = scenario(gpu, "host_job")
    assert (seen["is_initialized"], seen["contexts"], seen["outcomes"]) == (False, [], [("published", [2, 3, 4])])
    assert "had not used its device" in seen["log"]


def test_a_device_that_is_first_used_inside_a_window_is_missed_and_that_is_told(gpu):
    (capture,) = scenario(gpu, "device_comes_late")["captures"]
    assert (capture["state"], "first used its device" in capture["error"]) == ("partial", True)


def test_no_window_begins_or_ends_inside_a_graphs_capture(gpu):
    seen = scenario(gpu, "step_inside_a_graph")
    assert (seen["value"], seen["outcomes"]) == (2, [("published", [3, 4])])


@pytest.mark.slow
@pytest.mark.parametrize("step_on", ["optimizer", "forward"])
def test_replays_are_steps_under_profiler_run(gpu, step_on):
    window = [f"--set=static_param.{pair}" for pair in ("save_path=out", "start_step=5", "end_step=7")]
    # The stand-in must be there before the launcher wraps its graph.
    Path("sitecustomize.py").write_text("from gpu import stand_in; stand_in.install()" * (gpu != "cuda"))
    cli(
        "run",
        *window,
        "--step-on",
        step_on,
        job_file("gpu/replays_a_graph"),
        gpu,
        step_on,
        env={"PYTHONPATH": python_path(Path.cwd())},
    )
    assert [name for name in names(traces()[0]) if name.startswith("iteration")][:2] == ["iteration 5", "iteration 6"]
    assert (steps_in(traces()[0])[-1], ranks()[0].partial, has_kernels(gpu)) == (6, None, True)


def test_steps_are_marked_without_host_activity(gpu):
    scenario(gpu, "without_host")
    (rank,) = ranks()
    assert [(step.step, 20_000 <= step.duration_us < 500_000) for step in rank.steps] == [
        (2, True),
        (3, True),
        (4, True),
    ]
    assert ("aten::neg" in names(traces()[0]), has_kernels(gpu)) == (False, True)


def test_memory_profile_waits_for_the_job_and_gives_each_steps_peak(gpu):
    seen = scenario(gpu, "peaks")
    assert (seen["was_initialized"], seen["contexts"]) == (False, [seen["index"]])
    peaks = dict(re.findall(r"in step (\d): (\d+) MB", seen["log"]))
    assert (int(peaks["1"]), int(peaks["2"])) == pytest.approx((300, 100), abs=3)
    assert len(list(Path("memory_snapshot").iterdir())) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("allocator", "queues"), [([], "1"), (["pluggable"], "8")])
def test_the_monitor_times_steps_on_the_device(gpu, allocator, queues):
    scenario(gpu, "host_runs_ahead", *allocator, CUDA_DEVICE_MAX_CONNECTIONS=queues)
    (rank,) = analyse("out").runs[0].ranks
    assert rank.timers[0].p50_us == pytest.approx(20_000, rel=0.15)
    # On the host's clock, each of its seven waits for the device would be a slow step. A busy CPU can cause a few.
    assert len(rank.slow_steps) <= (0 if gpu == "cuda" else 3)


def test_nsight_without_nsys_is_not_published(gpu):
    (capture,) = scenario(gpu, "nsight")["captures"]
    assert (capture["state"], "no nsys is attached" in capture["error"]) == ("failed", True)


def test_a_benchmark_gives_back_the_devices_random_state(gpu):
    seen = scenario(gpu, "random_state")
    assert (seen["was_seeded"], seen["is_restored"]) == (True, True)
