import os
import shutil
import signal
from pathlib import Path

import pytest
from support import ROOT, cli, job_file, load, names, python, steps_in, torchrun, traces

from profiler import analyse

WINDOW = [f"--set=static_param.{pair}" for pair in ("save_path=out", "start_step=2", "end_step=4")]


@pytest.mark.parametrize(
    ("program", "status"),
    [
        (["app/main.py", "exit"], 7),
        (["app/main.py", "error"], 1),
        (["app/main.py", "interrupt"], -signal.SIGINT),
        (["-m", "app.main", "error"], 1),
    ],
)
def test_the_script_cannot_tell(program, status):
    os.mkdir("app")
    shutil.copy(job_file("launcher/mirror"), "app/main.py")
    Path("sibling.py" if program[0] == "-m" else "app/sibling.py").touch()
    arguments = [*program, "-c", "--help", "a b"]
    alone, launched = python(*arguments, status=status), cli("run", *arguments, status=status)
    assert launched.stdout == alone.stdout
    assert launched.stderr.startswith(alone.stderr)
    assert "No step was ever seen" in launched.stderr.removeprefix(alone.stderr)


def test_the_example_under_torchrun_with_the_monitor():
    python(
        *torchrun(2),
        "-m",
        "profiler",
        "run",
        "-c",
        ROOT / "configs/static.yaml",
        "--set",
        "monitor.enable=true",
        ROOT / "examples/plain_training.py",
        "--steps",
        30,
    )
    assert [steps_in(trace) for trace in traces("profiling")] == [[10, 11, 12]] * 2
    events = load(traces("profiling")[0])["traceEvents"]
    marks, optimizers = (
        [item for item in events if item["name"].startswith(name)] for name in ("ProfilerStep#", "Optimizer.step")
    )
    assert [
        mark["ts"] < inner["ts"] + inner["dur"] <= mark["ts"] + mark["dur"]
        for mark, inner in zip(marks, optimizers, strict=True)
    ] == [True] * 3
    for rank in analyse("profiling").runs[0].ranks:
        assert {timer.name for timer in rank.timers} >= {"step", "data", "forward", "backward", "optimizer"}


@pytest.mark.parametrize(("only", "forwards"), [([], 1), (["--optimizer", "Outer"], 2), (["--only", "0"], 2)])
def test_one_optimizer_of_several(only, forwards):
    job = job_file("launcher/two_optimizers")
    cli("run", *WINDOW, *only, job)
    assert (steps_in(traces()[0]), names(traces()[0]).count("aten::linear")) == ([2, 3], forwards)


def test_inference_steps_at_each_top_level_forward():
    job = job_file("launcher/inference")
    assert "use --step-on forward" in cli("run", *WINDOW, job).stderr
    cli("run", *WINDOW, "--step-on", "forward", "--only", "Sequential", job)
    assert (steps_in(traces()[0]), names(traces()[0]).count("aten::linear")) == ([2, 3], 4)


def test_a_compiled_training_step_is_counted_and_never_recompiled():
    job = job_file("launcher/compiled_step")
    cli("run", *WINDOW, job)
    assert steps_in(traces()[0]) == [2, 3]


def test_errors_come_before_the_script():
    job = job_file("launcher/prints_ran")
    assert "does not exist" in cli("run", "absent.py", status=2).stderr
    refused = cli("run", "--set", f"static_param.save_path={job}/out", job, status=2)
    assert (refused.stdout, "cannot be written" in refused.stderr) == ("", True)
