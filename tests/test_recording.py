"""`profiler.record()`, in a script and in a real IPython kernel."""

import contextlib
import os
import queue
import runpy
import tempfile
import time
from pathlib import Path

import pytest
import torch
from jupyter_client.manager import KernelManager
from support import job_file

import profiler
from profiler.capture.recorders.kineto import KinetoRecorder


def count(recording, name):
    return sum(one.count for one in recording.summary.captures[0].ranks[0].operators if one.name == name)


def test_a_block_is_summarised_and_leaves_no_file():
    with profiler.record() as recording:
        with pytest.raises(profiler.ProfilerError, match="still being recorded"):
            _ = recording.summary
        torch.ones(8, 8) @ torch.ones(8, 8)
        time.sleep(0.05)
    assert (count(recording, "aten::mm"), os.listdir(), os.listdir(tempfile.gettempdir())) == (1, [], [])
    assert recording.summary.captures[0].step_us >= 50_000
    assert "The job sleeps" in str(recording)
    assert "aten::mm" in str(recording)


def test_the_block_holds_none_of_our_own_start_and_stop(monkeypatch):
    for name in ("begin", "lost_events"):
        real = getattr(KinetoRecorder, name)
        monkeypatch.setattr(KinetoRecorder, name, lambda *given, real=real: (real(*given), time.sleep(0.5))[0])
    with profiler.record() as recording:
        torch.ones(8).neg()
    assert recording.summary.captures[0].step_us < 500_000


def test_an_inner_block_leaves_the_outer_one_whole():
    with profiler.record() as outer:
        with profiler.record() as inner:
            torch.ones(8).neg()
        torch.ones(8).neg()
    assert (count(outer, "aten::neg"), "another record() is open" in str(inner)) == (2, True)


def test_a_wait_for_a_request_is_no_finding():
    with profiler.record() as recording:
        torch.ones(8).neg()
        with contextlib.suppress(queue.Empty):
            queue.Queue().get(timeout=0.5)
    capture = recording.summary.captures[0]
    assert ("waiting for a request" in capture.verdict, capture.findings) == (True, [])


@pytest.mark.parametrize("path", ["kept", "kept/one.json", "one.json.gz"])
def test_a_path_keeps_the_trace(path):
    with pytest.raises(ZeroDivisionError), profiler.record(Path(path), level="level2") as recording:
        torch.ones(4).neg(), 1 / 0
    assert count(recording, "aten::neg") == 1
    assert profiler.analyse(path).captures[0].verdict == recording.summary.captures[0].verdict


def test_faults_are_told():
    Path("file").touch()
    with pytest.raises(profiler.ConfigError, match="cannot be written"), profiler.record("file/below"):
        pytest.fail("The block ran.")
    with torch.profiler.profile(), profiler.record() as recording:
        pass
    assert "another profiler is running" in str(recording)


def test_a_window_that_was_left_open_makes_way():
    left = profiler.Profiler({"static_param": {"start_step": 0, "end_step": 9, "analyse_flag": False}}).start()
    torch.ones(4).abs()
    with profiler.record() as recording:
        torch.ones(4).neg()
    left.stop()
    assert (count(recording, "aten::neg"), count(recording, "aten::abs"), left.captures[0].state) == (1, 0, "partial")


@pytest.mark.parametrize("beams", [1, 3])
def test_generation_has_its_first_token_and_its_rate(beams):
    request = runpy.run_path(str(job_file("launcher/generates")))["request"]
    expected = request(num_beams=beams)
    with profiler.record() as recording:
        assert torch.equal(request(num_beams=beams), expected)
    found = recording.summary.captures[0].ranks[0].generation
    assert (found.prefills, found.decodes, found.tokens) == (1, 3, 8)
    assert (found.time_to_first_token_us >= 80_000, found.time_per_token_us >= 20_000) == (True, True)
    assert found.tokens_per_second == pytest.approx(
        8e6 / (found.time_to_first_token_us + 3 * found.time_per_token_us), 1e-3
    )
    assert next(iter(found.prefill_causes)) == "waiting"


@pytest.mark.slow
def test_a_notebook_shows_a_table_and_survives_a_cell_that_fails():
    manager = KernelManager(transport="ipc", ip=os.path.join(tempfile.gettempdir(), "k"))
    manager.start_kernel()
    client = manager.client()
    client.start_channels()

    def run(cell):
        messages = []
        client.execute_interactive(cell, output_hook=messages.append, timeout=120)
        return next((one["content"]["data"] for one in messages if one["msg_type"] == "execute_result"), None)

    loop = (
        "prof = profiler.Profiler({{'static_param': {{'start_step': 1, 'end_step': 4}}}}).start()\n"
        "for step in range(6): torch.ones(8).sum(); assert step != {}; prof.step()\n"
        "prof.stop()"
    )
    try:
        client.wait_for_ready(120)
        run("import profiler, torch")
        run(loop.format(2))
        assert run("torch.autograd._profiler_enabled()")["text/plain"] == "False"
        run(loop.format(-1))
        assert run("prof.captures[0].state")["text/plain"] == "'published'"
        shown = run(
            "with profiler.record() as recording, torch.profiler.record_function('<script>'): torch.ones(8).sum()\n"
            "recording"
        )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert ">aten::sum</td>" in shown["text/html"]
    assert "<script>" not in shown["text/html"]
    assert "aten::sum" in shown["text/plain"]
