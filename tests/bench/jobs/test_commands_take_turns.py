"""Real jobs. Each launch imports torch, so most tests run a single round."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import psutil
import pytest
from support import cli, job_file, serving, wait_for

from profiler.bench.jobs import compare, rounds
from profiler.bench.jobs.launch import Command
from profiler.bench.jobs.rounds import Rounds


def sleeper(*options, launcher=""):
    return " ".join([sys.executable, launcher, str(job_file("comparison/sleeper")), *options])


def one_round(*texts, **settings):
    runner = Rounds([Command(str(number), text, **settings) for number, text in enumerate(texts)], 0, None, print)
    return runner, runner.run()


def is_anything_left():
    marker = os.getcwd()
    return any(
        process.info["cwd"] == marker and process.pid != os.getpid() and "sleeper" in " ".join(process.info["cmdline"])
        for process in psutil.process_iter(["cwd", "cmdline"])
    )


@pytest.fixture(autouse=True)
def nothing_is_left():
    yield
    wait_for(lambda: not is_anything_left(), 10)


@pytest.mark.slow
def test_the_answer_its_reason_and_a_gate(monkeypatch, capsys):
    monkeypatch.setattr("profiler.bench.jobs.compare.MIN_LAUNCHES", 3)
    monkeypatch.setattr(compare, "MIN_LAUNCHES", 3)
    monkeypatch.setattr(rounds, "_MIN_TIMED_SECONDS", 0)
    monkeypatch.setattr(rounds, "_MAX_TIMED_SECONDS", 0)
    commands = ["--command", sleeper("step=0.1"), "--command", sleeper("step=0.02", "loss=2")]
    told = cli("compare", *commands, "--seconds", 0, "--expect-faster", 5, "--json", status=1)
    old, new = json.loads(told.stdout)["results"].values()
    assert (old["verdict"], new["verdict"], new["losses"]["verdict"]) == ("baseline", "faster", "differ")
    assert new["low"] < new["ratio"] < 0.5
    assert (old["first_losses"], new["first_losses"]) == ([2] * 10, [4] * 10)
    assert new["places"][0]["name"].endswith("sleeper.py in compute")
    assert old["peak_host_bytes"] > 1e8 and old["start_up_seconds"] > 0.1
    assert all(words in told.stderr for words in ("really run", "Launch 3 of each", "the losses of"))
    assert not Path("own").exists()


@pytest.mark.slow
def test_a_worker_does_not_get_ahead_while_its_job_waits():
    loaders = [sleeper("step=0.04", "load=0.05"), sleeper("step=0.005", "load=0.2", "load_every=4")]
    _, timings = one_round(*loaders)
    # Each needs 50 ms a batch. Spared the reads that its turns cut across, it would run at the pace of its steps.
    assert min(fmean(timing.steps) for timing in timings) > 0.043


def test_a_job_with_threads_of_its_own_gets_long_turns_and_a_wider_interval():
    _, timings = one_round(sleeper(), sleeper("thread=1"))
    comparison = compare.judge_rounds("ab", [timings] * 5, is_last_look=True)
    assert (min(map(len, timings[0].turns)), "up to 4% faster" in comparison.warnings[0]) == (25, True)
    assert comparison.results["b"].high == pytest.approx(comparison.results["b"].ratio / 0.96)


@pytest.mark.slow
def test_two_torchrun_jobs_are_alive_together_and_a_slow_start_is_left_out():
    launcher = "-m torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1"
    runner, (_, late) = one_round(sleeper(launcher=launcher), sleeper("slow_until=25", launcher=launcher))
    assert (runner.reason_to_alternate, len(list(Path().glob("pid*")))) == (None, 4)
    assert late.first_step >= 20


@pytest.mark.slow
def test_jobs_that_cannot_be_alive_together_alternate_and_short_ones_are_launched_again():
    runner, timings = one_round(*[sleeper("exclusive=1", "steps=8")] * 2)
    assert "BlockingIOError" in runner.reason_to_alternate
    assert all(0 < len(timing.steps) < 8 for timing in timings)


def test_steps_are_found_in_a_script_that_has_no_profiler():
    Path("serve.py").write_text("import torch\nmodel = torch.nn.Linear(2, 2)\nwhile True: model(torch.ones(2))")
    _, (timing,) = one_round(f"{sys.executable} serve.py")
    assert (len(timing.steps) > 20, timing.losses) == (True, [None] * 10)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (sleeper("fail_at=2"), ["AssertionError: it broke", "failed with exit status 1 some time after step 1"]),
        ("echo all done", ["all done", "ended without a step", "a call of a model"]),
        ("echo waiting; sleep 600 # sleeper", ["waiting", "made no step in 0.2 s"]),
        ("no-such-program", ["not found", "exit status 127 before its first step"]),
    ],
)
def test_a_command_that_fails_or_never_steps_is_told_with_its_output(text, words):
    timeout = ["--step-timeout", 0.2] * text.startswith("echo waiting")
    told = cli("compare", "--command", text, "--command", text, *timeout, status=2).stderr
    assert [word for word in words if word not in told] == []


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_an_interrupted_comparison(number):
    with serving() as start:
        commands = ["--command", sleeper("load=0.001")] * 2
        process = start(
            ["-m", "profiler", "compare", *commands],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_for(lambda: len(list(Path().glob("pid*"))) == 2)
        process.send_signal(number)
        assert (process.wait(), "Traceback" in process.stderr.read()) == ({2: 130, 9: -9}[number], False)


@pytest.mark.parametrize(
    "arguments",
    [["--command", "true"], ["a.py:f", "a.py:g", "--fail-above", "5"], [*["--command", "true"] * 2, "--fail-above=-1"]],
)
def test_wrong_calls(arguments):
    assert cli("compare", *arguments, status=2).stderr.startswith("error: ")
