"""Captures of servers, whose work is on several threads, and captures of seconds."""

import os
from pathlib import Path

import msgspec
import pytest
from built_traces import event, step, write
from fake_job import describe_job
from support import cli, job, job_file, names, serving, states, steps_in, traces, wait_for

from profiler import Profiler, ProfilerError, analyse
from profiler.capture.sampled import StepTimes
from profiler.records.capture_notes import Frame, Samples, Stacks, ThreadSample
from profiler.records.control import JobChannel, Request, Status, find_jobs
from profiler.records.schedule import Schedule
from profiler.watcher.planning import make_plan

MILLISECOND_NS = 1_000_000


def write_pool_trace(thread_steps):
    """Eight requests of 10 ms on two threads. Torch has recorded every second one."""
    frames = [Frame(-1, 0, 81, "_worker"), Frame(0, 1, 7, "handle")]
    stacks = Stacks(["/usr/lib/python3.11/concurrent/futures/thread.py", "/job/serve.py"], [False, True], frames)
    samples = Samples(began_ns=1000 * MILLISECOND_NS, stacks=stacks)
    for index in range(80):
        is_recorded = index // 10 % 2 == 0
        samples.after_ns.append(index * MILLISECOND_NS + MILLISECOND_NS // 2)
        samples.weight_ns.append(MILLISECOND_NS)
        samples.stack.append(1 if is_recorded else 0)
        samples.state.append("operators" if is_recorded else "queue")
        samples.kernel_share.append(0.0)
        samples.thread.append(1)
        if not is_recorded:
            samples.other_threads.append(ThreadSample(index, 2, "second", 1, "operators", 0.0))
    events = []
    for number in range(0, 8, 2):
        start_us = 1_000_000 + number * 10_000
        events += [step(number, start_us, 20_000), event("aten::mm", start_us, 10_000)]
    notes = {"run": "run", "samples": msgspec.to_builtins(samples), "thread_steps": thread_steps}
    return write("pool/rank0.pt.trace.json", events, stepProfiler=notes)


def test_a_pools_steps_and_work_are_those_of_all_its_threads():
    edges_ns = [(1000 + 10 * number) * MILLISECOND_NS for number in range(9)]
    capture = analyse(write_pool_trace([(number, *edges_ns[number : number + 2]) for number in range(8)])).captures[0]
    assert capture.step_us == pytest.approx(10_000)
    assert dict(capture.shares_by_cause)["compute"] > 0.95
    assert not capture.findings
    assert [(line.where, round(line.share, 2)) for line in capture.lines] == [("serve.py:7 in handle", 1)]
    assert "For 50% of the time the work is on the thread second" in capture.warnings[0]
    assert capture.ranks[0].operators[0].step_count == 1


@pytest.mark.parametrize("damaged", [[(0, 5 << 70, 6 << 70)], [(0, 2 << 40, 1 << 40)]])
def test_damaged_steps_of_threads_leave_torchs_marks(damaged):
    assert analyse(write_pool_trace(damaged)).captures[0].step_us == pytest.approx(20_000)


def test_steps_that_threads_made_at_once_share_their_time(monkeypatch):
    times = StepTimes(end_step=8)
    for number, now_ns in ((4, 0), (6, 20), (5, 25), (6, 26), (9, 50), (10, 60)):
        monkeypatch.setattr("profiler.capture.sampled.time.time_ns", lambda now_ns=now_ns: now_ns)
        times.note(number)
    assert times.finished() == [(4, 0, 10), (5, 10, 20), (6, 20, 30), (7, 30, 40)]


@pytest.mark.parametrize("thread", ["ends", *(pytest.param(name, marks=pytest.mark.slow) for name in ("pool", "idle"))])
def test_a_capture_has_all_its_steps_whatever_becomes_of_the_recording_thread(thread):
    result = job("capture/serves", thread)
    windows = [list(range(4, 10)), list(range(14, 20))] if thread == "idle" else [list(range(4, 10))]
    assert states(result) == ["published"] * len(windows)
    assert ("aten::linear" in names(traces()[0])) == (thread == "pool")
    if thread != "pool":
        assert [steps_in(trace) for trace in traces()] == windows
    for capture in analyse("out").captures:
        assert capture.ranks[0].measured_steps == 6
        assert "cannot be told" not in capture.verdict
        assert any(line.location.function == "handle" for line in capture.lines)


@pytest.mark.slow
def test_seconds_of_two_ranks_that_make_no_step():
    with serving() as start:
        script = job_file("dynamic/makes_no_step")
        ranks = [start([script], env={**os.environ, "RANK": str(rank), "WORLD_SIZE": "2"}) for rank in (0, 1)]
        wait_for(lambda: sum(len(job.read_statuses()) for job in find_jobs(Path("out"))) == 2)
        for _ in range(2):
            answer = cli("trigger", "out", "--seconds", 1, "--wait").stdout
            assert "Rank 1 was sampled for" in answer
            assert "in crunch" in answer
        assert "--seconds" in cli("trigger", "out", "--timeout", 0.3).stderr
        Path("stop").touch()
        assert [rank.wait() for rank in ranks] == [0, 0]
    assert [len(capture.ranks) for capture in analyse("out").captures] == [2, 2]
    assert any(name.endswith("crunch") for name in names(traces()[0]))


def test_stop_saves_the_seconds_so_far():
    with Profiler({"static_param": {"save_path": "out", "analyse_flag": False}}) as prof:
        prof.trigger(seconds=600)
        prof.step()
        (sampling,) = prof._session.sampled._running
        wait_for(lambda: sampling.sampler._samples.stack)
    assert (prof.captures[0].state, prof.captures[0].error) == ("partial", "stop() was called")
    assert "finished one step" in analyse("out").captures[0].verdict


@pytest.mark.parametrize("seconds", [0, -1, 601, float("nan"), float("inf"), "5", True])
def test_bad_seconds_are_refused(seconds):
    with pytest.raises(ProfilerError, match=r"use a number from 0\.1 to 600"):
        Profiler().trigger(seconds=seconds)


def test_the_command_and_the_job_refuse_bad_seconds():
    assert "from 0.1 to 600" in cli("trigger", ".", "--seconds", "nan", status=2).stderr
    assert "Keep one of them" in cli("trigger", ".", "--seconds", 1, "--steps", 2, status=2).stderr
    assert "allows 0.1 to 600" in make_plan("id", Request(seconds=0), describe_job(), Schedule(None, 0), 0, 0).refused


def test_a_job_of_an_earlier_release_never_sees_seconds():
    assert b"seconds" not in msgspec.json.encode(Request(steps=2))
    channel = JobChannel(Path("control"), "run")
    identity = {"rank": 0, "world_size": 1, "listening_ranks": "0", "host": "host", "pid": 1}
    channel.write_status(
        Status(**identity, step=5, steps_per_second=1, state="idle", last_error=None, interval_seconds=600)
    )
    assert "earlier step-profiler" in cli("trigger", "control", "--seconds", 1, status=2).stderr
    assert channel.look() == ([], [])
