"""Signals that are not ours, budgets, exports off the training thread, and storage that misbehaves."""

import copy
import io
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import cli, job, job_file, manifests, names, shown, states, steps_in, traces, wait_for

from profiler import ConfigError, Profiler
from profiler.capture import output
from profiler.common.host import cgroup_spare_bytes

exports_in_background = pytest.mark.skipif(torch.__version__ < "2.13", reason="older releases export inline")


def test_the_signals_and_exit_handlers_of_the_job_and_its_children_stay_theirs():
    result = job("safety/signals_of_others")
    assert states(result) == ["published"]
    assert "SIGTERM" not in result.stderr
    assert result.stdout.count("exit handler ran") == 2


def test_a_handler_of_sigchld_that_raises_waits_until_stop_is_done():
    assert states(job("safety/child_dies_during_stop")) == ["published"]
    assert "finished" in cli("status", "out").stdout


@pytest.mark.parametrize(
    ("thread", "status"), [("stepping", -signal.SIGTERM), ("handled", 42), ("stuck", -signal.SIGTERM)]
)
def test_sigterm_keeps_a_window_of_another_thread_or_says_that_it_cannot(thread, status):
    result = job("safety/sigterm_off_the_main_thread", thread, status=status)
    if thread == "stuck":
        assert "the open capture is lost" in result.stderr
    else:
        (manifest,) = wait_for(manifests)
        assert "SIGTERM" in manifest["partial"]
        assert steps_in(traces()[0])[:2] == [2, 3]


def test_a_handler_installed_between_windows_is_called_once_and_loses_no_capture():
    result = job("safety/handlers_that_come_late")
    assert states(result) == ["published", "partial", "partial"]
    assert "torch cannot stop recording" in result.stderr


@pytest.mark.slow
def test_each_budget_ends_a_window_early_and_names_its_key():
    captures = shown(job("safety/budgets"))
    keys = [
        "max_window_mb",
        "max_window_mb",
        "max_window_seconds",
        "max_window_mb",
        "max_pause_seconds",
        "max_window_mb",
    ]
    for capture, key in zip(captures, keys, strict=True):
        assert capture["state"] == "partial" and key in capture["error"]
        assert "aten::ones" in names(capture["paths"][0])


@pytest.mark.parametrize(
    "way", ["main", *(pytest.param(way, marks=pytest.mark.slow) for way in ("thread", "checkpoints"))]
)
def test_a_default_capture_of_a_step_that_is_too_large_adds_under_500_mb_and_names_a_line(way):
    result = cli("run", job_file("safety/huge_steps"), 4000, way)
    before, after = map(float, result.stdout.split())
    assert after - before < 500
    assert "The recorded part of the step takes" in result.stderr and ", at huge_steps.py:" in result.stderr
    assert "A step takes" not in result.stderr


@pytest.mark.slow
def test_a_default_capture_is_skipped_where_one_call_would_be_too_large():
    result = cli("run", job_file("safety/huge_steps"), 20_000, "one call")
    before, after = map(float, result.stdout.split())
    assert after - before < 500 and "skipped: one call, at huge_steps.py:" in result.stderr


def test_a_budget_that_asks_twice_does_not_hang_a_capture_with_stacks():
    assert job("safety/interrupts_itself").stdout == "went on\n"


def test_a_cgroups_limit_counts_wherever_it_is_set(tmp_path):
    files = {
        "job/step/memory.max": "max",
        "job/memory.max": "1000",
        "job/memory.current": "700",
        "job/memory.stat": "anon 5\ninactive_file 50",
        "memory/memory.limit_in_bytes": "90",
        "memory/memory.usage_in_bytes": "10",
        "memory/memory.stat": "",
        "membership": "4:cpu:/job\n3:memory:/not/shown\n0::/job/step",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(cgroup_spare_bytes(tmp_path / "membership", tmp_path)) == [80, 350]


@pytest.mark.slow
@exports_in_background
def test_the_job_goes_on_during_an_export_and_gets_its_memory_back():
    assert states(job("safety/during_an_export", "go on")) == ["published"] * 2
    assert [names(trace).count("aten::ones") for trace in traces()] == [40_000] * 3


@pytest.mark.slow
@exports_in_background
@pytest.mark.parametrize(("ending", "status"), [("exit", 7), ("sigterm", -signal.SIGTERM)])
def test_a_job_that_ends_during_an_export_keeps_it(ending, status):
    job("safety/during_an_export", ending, status=status)
    assert [names(trace).count("aten::ones") for trace in traces()] == [40_000]


def test_a_stalled_save_path_holds_up_neither_steps_nor_stop():
    result = job("safety/stalled_save_path")
    assert "does not answer" in result.stderr
    assert [capture["steps"] for capture in shown(result)] == [[2, 3, 4]]


def test_start_gives_up_on_a_store_that_never_answers(monkeypatch):
    monkeypatch.setattr(output, "PROBE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(ConfigError, match="no answer in"):
        Profiler({"static_param": {"save_path": f"ftp://127.0.0.1:{silent.getsockname()[1]}/job"}}).start()


def test_a_temporary_folder_without_room_is_not_used(monkeypatch, caplog):
    usage = output.shutil.disk_usage
    monkeypatch.setattr(
        output.shutil,
        "disk_usage",
        lambda path: usage(path)._replace(free=10**12 if Path(path).name == "out" else 10**6),
    )
    with Profiler({"static_param": {"save_path": "out", "start_step": 0, "end_step": 1}}) as prof:
        prof.step()
    assert "Set staging_path" in caplog.text
    assert prof.captures[0].state == "published" and not list(Path(os.environ["TMPDIR"]).glob("step-profiler-*"))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become two other users")
def test_two_users_share_a_save_path():
    assert job("safety/two_users").stdout.strip() == "2"


@pytest.mark.slow
def test_stop_does_not_wait_for_a_worker_at_low_priority():
    assert states(job("safety/starved_worker")) == ["published"]


def test_a_model_saved_or_copied_after_attach_holds_nothing_of_ours():
    model, saved = torch.nn.Linear(2, 2), io.BytesIO()
    theirs = model.register_forward_hook(print)
    with Profiler({"monitor": {"enable": True}}) as prof:
        prof.attach(model, optimizer := torch.optim.SGD(model.parameters(), 0.1))
        torch.save([model, optimizer], saved)
        twin = copy.deepcopy(model)
        theirs.remove()
        assert not model._forward_hooks
    assert b"profiler" not in saved.getvalue()
    assert (list(twin._forward_hooks.values()), twin._forward_pre_hooks, vars(twin._forward_hooks)) == ([print], {}, {})
    assert (model._forward_hooks, vars(model._forward_hooks)) == ({}, {})


def test_every_window_that_the_job_passes_has_a_record():
    config = {"static_param": {"save_path": "out", "start_step": 0, "end_step": 1, "every": 2, "analyse_flag": False}}
    with ThreadPoolExecutor(1) as other, Profiler(config) as prof:
        other.submit(lambda: [prof.step() for _ in range(5)]).result()
        prof.step(), prof.step()
    assert [(capture.steps, capture.state) for capture in prof.captures] == [
        ([0], "published"),
        ([2], "missed"),
        ([4], "missed"),
        ([6], "published"),
    ]
