"""The job cannot tell that we are there: its results and its exit status are those of the plain job."""

import gc
import json
import logging
import os
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from support import ROOT, cli, job, job_file, python, python_path, steps_in, traces

from profiler import Profiler, ProfilerError, analyse
from profiler.capture.private import imports
from profiler.capture.probes.torch_calls import BACKWARD_PASS
from profiler.common.stacks import OUR_FOLDER
from profiler.integrations.step_finder import StepFinder

ROOMY = ["--set=max_window_mb=100000", "--set=max_pause_seconds=10000"]


def run_each_way(name, *options):
    """Plain, under `profiler run`, and with a Profiler of its own. Each has a folder of that name."""
    outputs = {}
    for mode in ("plain", "run", "attach"):
        os.mkdir(mode)
        launcher = ["-m", "profiler", "run", *options] if mode == "run" else []
        outputs[mode] = python(*launcher, job_file(name), mode, cwd=mode, env={"PYTHONPATH": python_path(ROOT)})
        assert "failed" not in outputs[mode].stderr
    return [result.stdout.splitlines() for result in outputs.values()]


def test_all_that_programs_do_gives_the_same_before_inside_and_after_a_window():
    plain, launched, attached = run_each_way("transparency/does_everything", *ROOMY)
    assert launched == plain
    assert attached == plain
    assert steps_in(traces("run")[0]) == steps_in(traces("attach")[0]) == [5, 6, 7, 8, 9]


@pytest.mark.slow
def test_compiled_code_has_the_same_graphs_and_breaks_and_is_never_compiled_again():
    plain, launched, attached = run_each_way("transparency/compiles")
    assert launched == plain
    assert attached == plain
    assert plain[15].endswith(" 16"), "the fused transformer layer runs in each step"
    assert steps_in(traces("run")[0]) == steps_in(traces("attach")[0]) == [5, 6, 7, 8, 9]


@pytest.mark.slow
def test_each_way_to_end_keeps_its_status_and_gets_its_state():
    plain, launched, attached = (job("transparency/ends", mode).stdout for mode in ("plain", "run", "attach"))
    assert launched == plain
    assert attached == plain
    for name, (status, _) in json.loads(plain.splitlines()[-1]).items():
        expected = "killed" if status < 0 else "failed" if status else "finished"
        for mode in ("run", "attach"):
            assert analyse(f"{mode}/{name}/profiling/monitor").runs[0].state == expected, (mode, name)
            check = cli("status", f"{mode}/{name}/profiling", "--check", "--json", status=int(status != 0))
            assert json.loads(check.stdout)["state"] == expected, (mode, name)


def test_an_observer_that_raises_is_logged_once_and_the_job_is_unchanged():
    tries = json.loads(job("transparency/observers_raise").stdout)
    assert len(tries) >= 36
    assert tries == {name: [True, 1, 1] for name in tries}


def test_under_strict_the_next_step_raises_an_observers_fault():
    with Profiler({"strict": True, "profile_type": "dynamic"}) as prof:
        undo = BACKWARD_PASS.observe("Dividing", lambda _: 1 / 0)
        weight = torch.ones(1, requires_grad=True)
        weight.sum().backward()
        undo()
        assert weight.grad == 1
        with pytest.raises(ProfilerError, match="Dividing failed: ZeroDivisionError"):
            prof.step()


@pytest.mark.slow
def test_a_callback_that_raises_is_turned_off_and_a_wrong_config_still_raises(caplog, monkeypatch):
    from profiler.integrations.transformers import ProfilerCallback

    callback = ProfilerCallback({"static_param": {"save_path": "/proc/none"}})
    state = type("State", (), {"global_step": 0})
    with pytest.raises(ProfilerError, match="cannot be written"):
        callback.on_train_begin(None, state, None)
    monkeypatch.setattr(callback.profiler, "step_until", lambda _: 1 / 0)
    with caplog.at_level(logging.WARNING):
        for _ in range(3):
            callback.on_step_end(None, state, None)
    assert caplog.text.count("on_step_end failed: ZeroDivisionError") == 1


def test_first_requests_that_overlap_are_all_counted_for_a_model_with_its_own_parameters():
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)
            self.parameters = self.modules = {"width": 2}

        def __eq__(self, other):
            raise NotImplementedError

        def forward(self, batch):
            all_inside.wait()
            return self.layer(batch)

    model, steps, all_inside = Net(), [], threading.Barrier(4)
    finder = StepFinder("forward", None, lambda: steps.append(1))
    threads = [threading.Thread(target=lambda: [model(torch.ones(2)) for _ in range(5)]) for _ in range(4)]
    try:
        [thread.start() for thread in threads], [thread.join() for thread in threads]
    finally:
        finder.unwatch()
    assert 17 <= len(steps) <= 20, "a call that begins while the model is being found may be missed"


def test_stop_closes_the_journal_and_keeps_the_metrics():
    gc.disable()
    try:
        with Profiler({"profile_type": "dynamic", "monitor": {"enable": True, "ignore_steps": 0}}) as prof:
            for _ in range(20):
                prof.step()
        descriptors = [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
        mapped = [region.path for region in psutil.Process().memory_maps()]
    finally:
        gc.enable()
    assert not [path for path in (*descriptors, *mapped) if path.startswith(os.environ["TMPDIR"]) and "journal" in path]
    assert prof.metrics()["step"] == 20 and "step_ms/p50" in prof.metrics()


@pytest.mark.slow
@pytest.mark.parametrize("start", ["itself", "subprocess", "spawn"])
def test_a_script_gets_its_own_modules_whatever_their_names(start):
    for name in ("resource", "statistics", "yaml"):
        Path(f"{name}.py").write_text("MINE = True")
    Path("profiler").mkdir()
    Path("profiler/__init__.py").write_text("MINE = True")
    Path("profiler/config.py").write_text("MINE = True")
    Path("train.py").write_text(job_file("transparency/own_modules").read_text())
    os.mkdir("elsewhere")
    window = ["--set=static_param.start_step=2", "--set=static_param.end_step=4"]
    result = python("-m", "profiler", "run", *window, "../train.py", start, cwd="elsewhere", fresh=True)
    assert result.stdout == "[True, True, True, True, True]\n" * 2
    assert "failed" not in result.stderr and steps_in(traces("elsewhere")[0]) == [2, 3]


def test_the_import_hook_of_every_child_process_loads_only_the_standard_library():
    program = f"import sys; before = set(sys.modules); import {imports.__name__}; print(*set(sys.modules) - before)"
    result = python("-c", program, fresh=True)
    packages = {name.partition(".")[0] for name in result.stdout.split()}
    assert packages - sys.stdlib_module_names == {"profiler"}


def test_the_import_hook_knows_our_folder():
    assert imports._PACKAGE_FOLDER == OUR_FOLDER
