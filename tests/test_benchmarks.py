"""The machinery of the benchmarks: budgets, lines that add up, intervals, exit statuses and published tables."""

import importlib
import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace
from support import ROOT, python, python_path, serving, wait_for

from benchmarks import field_lines, field_workloads, publish
from benchmarks.py_spy import Frame, Stack
from benchmarks.running import command
from benchmarks.running.figures import Median, Rate
from benchmarks.running.trials import PUBLISHED, Trial, append_trial, read_trials
from profiler.analysis.lines import LibraryPart, Line
from profiler.common.stacks import Location

BENCHMARK = """
import os, subprocess, sys
from pathlib import Path
from benchmarks.running.figures import Rate

MINUTES = 1
KINDS = {"common": 3, "rare": 1}
FIGURES = [Rate("right", "It is right", at_least=1)]
HERE = Path(__file__).parent

def trial(kind, seed, folder):
    how = (HERE / "how").read_text()
    done = len((HERE / "runs/toy.jsonl").read_text().splitlines()) if (HERE / "runs/toy.jsonl").exists() else 0
    if how == "raises":
        raise ValueError(f"nothing in {folder}/data")
    if how == "dies":
        os._exit(3)
    if done >= int((HERE / "trials").read_text()):
        child = subprocess.Popen(["sleep", "600"])
        (HERE / "child").write_text(str(child.pid))
        if how != "outlasts":
            os.kill(int((HERE / "runner").read_text()), 2)
        child.wait()
    return {"right": how != "wrong"}
"""


@pytest.fixture
def run_toy(monkeypatch, tmp_path):
    """Runs a small benchmark until its file has that many trials. The next one interrupts the run, as Ctrl-C would."""
    Path("toy.py").write_text(BENCHMARK)
    Path("runner").write_text(str(psutil.Process().pid))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", python_path(tmp_path))
    monkeypatch.delitem(sys.modules, "toy", raising=False)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def run(trials, how="right", commit="aaaaaaa", *arguments):
        Path("how").write_text(how)
        Path("trials").write_text(str(trials))
        monkeypatch.setattr(command, "current_commit", lambda: commit)
        options = command.parse(["field", "--runs=runs", *arguments])
        return command.measure(importlib.import_module("toy"), options, Path("published"))

    yield run
    signal.signal(signal.SIGINT, handler)


def trials():
    return read_trials(Path("runs/toy.jsonl"))


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_an_interrupted_run_loses_nothing_and_the_next_goes_on_with_new_seeds(run_toy):
    assert run_toy(3) == command.INTERRUPTED
    wait_for(lambda: has_ended(int(Path("child").read_text())))
    assert run_toy(99, "right", "aaaaaaa", "--trials=5") == command.FINE
    assert [trial.kind for trial in trials()].count("rare") == 2
    assert len({trial.seed for trial in trials()}) == 8
    assert {trial.commit for trial in trials()} == {"aaaaaaa"}


def test_a_trial_that_outlasts_the_budget_is_ended_and_does_not_count(run_toy, capsys):
    assert run_toy(0, "outlasts", "aaaaaaa", "--minutes=0.01") == command.NOT_MEASURED
    told = capsys.readouterr()
    assert ("The time was up" in told.out, "more --minutes" in told.err, trials()) == (True, True, [])


@pytest.mark.parametrize(("how", "words"), [("raises", "ValueError: nothing in data"), ("dies", "the status 3")])
def test_a_benchmark_that_keeps_failing_stops_and_its_lines_say_why(run_toy, how, words):
    assert run_toy(9, how) == command.NOT_MEASURED
    assert [words in trial.miss for trial in trials()] == [True] * 3


@pytest.mark.parametrize(("published", "how", "status"), [(False, "wrong", 0), (True, "right", 0), (True, "wrong", 1)])
def test_the_status_says_whether_a_figure_got_worse_and_not_whether_a_target_is_missed(run_toy, published, how, status):
    for seed in range(400):
        append_trial(Path("published/toy.jsonl"), Trial("old", "m", "2020", "common", seed, 0, {"right": published}))
    assert run_toy(9, how, "bbbbbbb", "--kind=common", "--seed=5") == status
    assert trials() == []
    assert [trial.seed for trial in read_trials(Path("runs/toy-repeated.jsonl"))] == [5]


def with_values(*values):
    return [Trial("c", "m", "2020", "kind", 0, 0, {"key": value}) for value in values]


def test_a_rate_has_its_exact_interval():
    row = Rate("key", "Right", at_least=0.95).row(with_values(*[True] * 47, *[False] * 3))
    assert row == ["Right", "47 of 50 (83 to 98.7%)", "At least 95%, **missed**"]
    assert Rate("key", "Alarms", at_most=0).row(with_values(*[False] * 30)) == ["Alarms", "0 of 30 (0 to 12%)", "None"]


@pytest.mark.parametrize(
    ("figure", "before", "now", "is_worse"),
    [
        (Rate("key", "", at_least=1), [True] * 50, [True] * 48 + [False] * 2, False),
        (Rate("key", "", at_least=1), [True] * 50, [True] * 35 + [False] * 15, True),
        (Rate("key", "", at_most=0), [True] * 50, [False] * 50, False),
        (Rate("key", "", at_most=0, is_promise=True), [False] * 50, [False] * 49 + [True], True),
        (Median("key", "", at_most=0), [1.0, 1.1, 0.9], [2.0, 2.1], True),
        (Median("key", "", at_least=9), [1.0, 1.1, 0.9], [2.0, 2.1], False),
        (Median("key", "", at_most=0), [1.0, 1.5, 0.6], [1.4, 1.2], False),
        (Median("key", "", at_most=0), [1.0, 1.0], [1.01, 1.01], False),
        (Median("key", "", at_most=0), [1.0], [9.0], False),
        (Median("key", "", at_most=300, summarise=max), [150.0, 160.0, 60.0], [150.0, 60.0, 5000.0], True),
        (Median("key", ""), [1.0, 1.1, 0.9], [2.0, 2.1], False),
    ],
)
def test_only_more_than_chance_is_worse(figure, before, now, is_worse):
    assert figure.got_worse(with_values(*before), with_values(*now)) == is_worse


def test_each_kind_is_set_against_itself():
    before = [replace(trial, kind=str(trial.values)) for trial in with_values(30.0, 50.0, 70.0, 95.0)]
    now = [replace(trial, values={"key": trial.values["key"] - 20 + at}) for at, trial in enumerate(before)]
    assert Median("key", "", at_least=80).got_worse(before, now)
    assert not Median("key", "", at_least=80).got_worse(now, before)


def test_numbers_from_another_kind_of_machine_are_not_compared():
    elsewhere = [replace(trial, machine="another") for trial in with_values(1.0, 1.1, 0.9)]
    assert not Median("key", "", at_most=0).got_worse(elsewhere, with_values(2.0, 2.1))


def test_publishing_takes_each_kinds_last_commit_adds_up_its_runs_and_survives_half_a_line(capsys):
    runs = Path("runs.jsonl")
    published = Path("published/toy.jsonl")

    def add(commit, seed, kind="common", broke=False):
        append_trial(runs, Trial(commit, "m", f"2020-01-0{seed}", kind, seed, 0, {"broke": broke}))

    add("old", 1, "rare")
    add("old", 2)
    add("new", 3)
    publish.publish_latest(runs, published, ["common", "rare"])
    runs.write_bytes(runs.read_bytes() + b'{"commit": "ne')
    add("new", 4)
    add("new+changed", 5)
    add("broken", 6, broke=True)
    publish.publish_latest(runs, published, ["common", "rare"])
    assert [trial.seed for trial in read_trials(published)] == [1, 3, 4]
    assert "Line 4 of runs.jsonl is left out" in capsys.readouterr().err


@pytest.mark.slow
def test_the_tables_of_the_docs_are_those_of_the_published_trials():
    python("-m", "benchmarks.publish", "--check", cwd=ROOT)
    lines = "".join(path.read_text() for path in PUBLISHED.iterdir())
    assert [folder for folder in (str(ROOT), "/tmp/") if folder in lines] == []


@pytest.mark.slow
def test_a_real_benchmark_keeps_its_trials_when_it_is_terminated():
    runs = Path("runs").absolute()
    with serving() as start:
        arguments = ["-m", "benchmarks", "simulated_gpus", "--kind=ddp, hang", f"--runs={runs}"]
        process = start(arguments, cwd=ROOT, stderr=subprocess.PIPE)
        wait_for(lambda: read_trials(runs / "simulated_gpus.jsonl"))
        lanes = psutil.Process(process.pid).children()
        process.terminate()
        assert (process.wait(), "are kept" in process.stderr.read()) == (command.INTERRUPTED, True)
    assert not any(lane.is_running() for lane in lanes)
    first = json.loads((runs / "simulated_gpus.jsonl").read_text().splitlines()[0])
    assert (first["kind"], first["values"]["hang"]) == ("ddp, hang", True)


@pytest.mark.parametrize(
    "arguments", [["nothing"], ["--minutes=0"], ["--trials=0"], ["--minutes=nan"], ["soak", "--seed=1"]]
)
def test_wrong_calls_are_refused(arguments):
    with pytest.raises(SystemExit) as ending:
        command.parse(arguments)
    assert ending.value.code == 2


def test_py_spys_samples_go_to_the_innermost_line_of_the_script_or_to_a_part_that_we_name():
    loop = Frame("<module>", "train.py", 20)
    step = Frame("step", "/env/site-packages/library/trainer.py", 7)
    forward = Frame("forward", "/job/train.py", 5)
    stacks = [
        Stack([Frame("<module>", "train.py", 1)], 900),
        Stack([Frame("run", "/env/threading.py", 3)], 900),
        Stack([loop], 10),
        Stack([loop, step], 30),
        Stack([loop, step, forward, Frame("linear", "/env/site-packages/torch/nn.py", 7)], 40),
        Stack([loop, step, forward, step], 20),
    ]
    part = LibraryPart("library: step", Location(step.file, None, "step"), 0.7)
    lines = [
        Line(where="", location=Location("/job/train.py", 20, "<module>"), share=0.7, parts=[part]),
        Line(where="", location=Location("/job/train.py", 5, "forward"), share=0.3),
    ]
    ours = field_lines.our_places(lines)
    assert ours == {("trainer.py", "step"): 0.7, ("train.py", 5): 0.3}
    theirs = field_lines.spied_places(stacks, Path("/job/train.py"), 19, field_lines.named_parts(lines))
    assert theirs == {("train.py", 20): 0.1, ("trainer.py", "step"): 0.3, ("train.py", 5): 0.6}
    assert field_lines.judge_lines(ours, theirs) == {
        "lines": pytest.approx(60),
        "top line": False,
        "three lines": False,
    }
    assert field_lines.judge_lines(theirs, theirs)["three lines"]


@pytest.mark.parametrize("name", field_workloads.WORKLOADS)
def test_each_edit_of_a_workload_finds_its_place(name):
    workload = field_workloads.WORKLOADS[name]
    source = (ROOT / "benchmarks" / "field_jobs" / f"{name}.py").read_text()
    advice = {"compile": 'model = torch.compile(model, options={"cpp_wrapper": True}).'}
    advice |= {fix: "" for fix in workload.edits if not field_workloads.does_not_apply(workload, fix)}
    for fix, text in advice.items():
        edited = field_workloads.edited(source, workload, fix, text)
        assert edited != source
        compile(edited, name, "exec")
