"""Ascend, Nsight Systems and the device allocator. We lack the hardware, so these check calls and their order."""

import contextlib
import json
import pickle
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import job

from profiler import ConfigError, Profiler
from profiler.capture import devices

needs_no_accelerator = pytest.mark.skipif(
    devices.accelerator() is not None, reason="needs a machine without an accelerator"
)


def run(config, steps, calls):
    with Profiler(config) as prof:
        for step in range(steps):
            with prof.span("span"):
                calls.append(f"work {step}")
            prof.step()
    return prof


def members(*words):
    return SimpleNamespace(**{word: word for word in words})


@pytest.mark.parametrize(("is_working", "can_upload"), [(True, True), (False, True), (True, False)])
def test_ascend_gets_the_same_config_and_window(monkeypatch, is_working, can_upload):
    calls, given = [], {}

    class Profile:
        step_num = 0

        def __init__(self, **options):
            given.update(options)

        def start(self):
            calls.append(given["schedule"](self.step_num).name)

        def step(self):
            self.step_num += 1
            self.start()

        def stop(self):
            calls.append("stop")
            framework = Path(given["on_trace_ready"][0], "rank00000_1_ascend_pt", "FRAMEWORK")
            framework.mkdir(parents=True)
            if is_working:  # Otherwise it has swallowed an error.
                (framework / "torch.op_range").touch()
            if not can_upload:
                Path("profiling/rank00000_1_ascend_pt").touch()

    npu = SimpleNamespace(
        profile=Profile,
        schedule=torch.profiler.schedule,
        tensorboard_trace_handler=lambda dir_name, worker_name=None, analyse_flag=True: (
            dir_name,
            worker_name,
            analyse_flag,
        ),
        _ExperimentalConfig=dict,
        ProfilerActivity=members("CPU", "NPU"),
        ProfilerLevel=members("Level0", "Level1", "Level2"),
        AiCMetrics=members("PipeUtilization", "L2Cache"),
    )
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(profiler=npu))
    options = {
        "level": "level2",
        "aic_metrics_type": "L2Cache",
        "data_simplification": False,
        "analyse_flag": False,
        "with_cpu": False,
    }
    (capture,) = run({"static_param": {"start_step": 2, "end_step": 4, **options}}, 5, calls).captures
    assert calls == ["work 0", "WARMUP", "work 1", "RECORD", "work 2", "RECORD_AND_SAVE", "work 3", "stop", "work 4"]
    assert given["experimental_config"] == {
        "profiler_level": "Level2",
        "aic_metrics": "L2Cache",
        "data_simplification": False,
    }
    assert (given["activities"], given["on_trace_ready"][1:], given["with_stack"]) == (
        ["NPU"],
        ("rank00000", False),
        True,
    )
    assert (capture.steps, capture.state) == ([2, 3], "published" if is_working and can_upload else "failed")
    assert ("wrote nothing" in (capture.error or "")) == (not is_working)
    # Ascend's offline analysis looks for this, one folder below save_path.
    found = [str(path.parent.absolute()) for path in Path("profiling").glob("*/FRAMEWORK")]
    assert found == capture.paths * (capture.state == "published")


def test_nsight_opens_and_closes_its_range_on_windows_and_triggers(monkeypatch):
    calls = []

    @contextlib.contextmanager
    def emit_nvtx(record_shapes):
        calls.append("operators on")
        yield
        calls.append("operators off")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(
        torch.cuda, "profiler", SimpleNamespace(start=lambda: calls.append("start"), stop=lambda: calls.append("stop"))
    )
    monkeypatch.setattr(
        torch.cuda,
        "nvtx",
        SimpleNamespace(
            range_start=lambda name: calls.append(f"<{name}") or name, range_end=lambda name: calls.append(f"{name}>")
        ),
    )
    monkeypatch.setattr(torch.autograd.profiler, "emit_nvtx", emit_nvtx)
    window = [
        "start",
        "operators on",
        "<ProfilerStep#1",
        "<span",
        "work 1",
        "span>",
        "ProfilerStep#1>",
        "operators off",
        "stop",
    ]
    monkeypatch.setenv("NSYS_PROFILING_SESSION_ID", "1")
    prof = run({"engine": "nsight", "static_param": {"start_step": 1, "end_step": 2}}, 3, calls)
    assert prof.captures[0].state == "published"
    assert calls == ["work 0", *window, "work 2"]
    calls.clear()
    with Profiler({"engine": "nsight", "profile_type": "dynamic"}) as prof:
        prof.trigger(), prof.step(), prof.step()
    assert calls == [call for call in window if "span" not in call and "work" not in call]


@needs_no_accelerator
@pytest.mark.parametrize("engine", ["npu", "nsight"])
def test_an_engine_without_its_hardware_is_refused_at_start(engine):
    with pytest.raises(ConfigError, match=f"engine is '{engine}', but"):
        Profiler({"engine": engine}).start()


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (0, ["on all 50", "work 0", "snapshot", "off", "work 1", "work 2"]),
        (2, ["work 0", "on all 50", "work 1", "work 2", "snapshot", "off"]),
        (9, ["work 0", "work 1", "work 2"]),
    ],
)
def test_allocator_snapshots(monkeypatch, start, expected):
    calls, observers, snapshot = [], [], {"segments": [], "device_traces": [[]]}

    def record(enabled="all", stacks=None, max_entries=None):
        calls.append(f"on {stacks} {max_entries}" if enabled else "off")

    memory = SimpleNamespace(_record_memory_history=record, _snapshot=lambda: calls.append("snapshot") or snapshot)
    # As after `transfer_to_npu`, which makes torch.cuda say that it is available, and leaves it no native functions.
    device = SimpleNamespace(__name__="torch_npu.npu", memory=memory, is_available=lambda: True, memory_allocated=int)
    native = SimpleNamespace(_npu_attach_out_of_memory_observer=observers.append)
    monkeypatch.setattr(torch, "npu", device, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", device.is_available)
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(_C=native))
    run(
        {
            "memory_profile": {
                "enable": True,
                "start_step": start,
                "end_step": start + 2,
                "max_entries": 50,
            },
            "enable": False,
        },
        3,
        calls,
    )
    assert calls == expected
    for _ in range(2):
        observers[0](0, 1, 2, 3)
    files = sorted(Path("memory_snapshot").iterdir())
    found = [(file.stem.endswith("_oom"), pickle.loads(file.read_bytes())) for file in files]
    assert found == [(False, snapshot)] * (start < 9) + [(True, snapshot)]


@needs_no_accelerator
def test_memory_profile_without_an_accelerator_says_so_once(caplog):
    run({"memory_profile": {"enable": True}}, 5, [])
    assert caplog.text.count("memory_profile needs an accelerator") == 1
    assert not list(Path().iterdir())


def test_the_monitors_events_are_never_destroyed_in_a_fork_and_end_with_stop():
    assert json.loads(job("gpu/forks_beside_events").stdout) == [0, 0, 0]
