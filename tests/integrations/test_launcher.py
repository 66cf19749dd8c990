import json
import os
import shutil
import signal
from pathlib import Path

import pytest
from support import ROOT, cli, job_file, load, names, python, python_path, steps_in, torchrun, traces

from profiler import analyse
from profiler.integrations.step_finder import Iterations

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
    alone, launched = (
        python(*prefix, *arguments, status=status, fresh=True) for prefix in ([], ["-m", "profiler", "run"])
    )
    assert launched.stdout == alone.stdout
    assert launched.stderr.startswith(alone.stderr)
    assert "No step was ever seen" in launched.stderr.removeprefix(alone.stderr)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "slow_steps"), [(12, 1), (45, 12)], ids=["a dozen steps", "settles late"])
def test_without_a_config_the_answer_for_settled_steps_ends_the_job(steps, slow_steps):
    result = cli("run", job_file("launcher/warms_up"), steps, slow_steps)
    answer = result.stderr.partition("A step takes")[2]
    assert result.stdout == "done\n" and "in log" in answer and "Fix: " in answer
    assert "warm_up" not in answer.partition("The costliest lines")[0] and "rank" not in answer.lower()
    summary = analyse("profiling")
    assert summary.runs and summary.captures[-1].unrecorded_step_us


def test_without_a_config_one_rank_gives_the_answer_for_all():
    result = python("-m", "profiler", "run", job_file("launcher/warms_up"), 12, 0, ranks=2)
    assert result.stderr.count("A step takes") == 1 and "1. Rank 1 holds back the others" in result.stderr


@pytest.mark.slow
def test_the_first_rank_does_not_wait_for_a_rank_that_writes_to_another_disk():
    Path("job.py").write_text(
        "import os\n"
        "from profiler.cli.main import main\n"
        "os.mkdir(os.environ['RANK']), os.chdir(os.environ['RANK'])\n"
        f"main(['run', {str(job_file('launcher/warms_up'))!r}, '12', '0'])  # It has an optimizer.\n"
    )
    told = python("job.py", ranks=2).stderr
    assert "Rank 1: no trace" in told and "A step takes" in told and "Waiting" not in told


def test_an_optimizer_that_is_wholly_compiled_is_counted_by_the_backward_pass():
    Path("job.py").write_text(
        "import torch\n"
        "class Own(torch.optim.Optimizer):\n"
        "    def step(self): weight.data.mul_(0.9)\n"
        "optimizer = Own([weight := torch.ones(1, requires_grad=True)], {})\n"
        "update = torch.compile(lambda: optimizer.step(), fullgraph=True, backend='eager')\n"
        "for _ in range(8): weight.sum().backward(), update()\n"
    )
    cli("run", *WINDOW, "job.py")
    assert steps_in(traces()[0]) == [2, 3]


@pytest.mark.slow
def test_the_example_under_torchrun_with_the_monitor():
    result = python(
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
    assert result.stderr.count("profiler analyse") == 1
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


@pytest.mark.slow
@pytest.mark.parametrize(("only", "forwards"), [([], 2), (["--optimizer", "Outer"], 2), (["--only", "0"], 2)])
def test_one_optimizer_of_several(only, forwards):
    job = job_file("launcher/two_optimizers")
    cli("run", *WINDOW, *only, job)
    assert (steps_in(traces()[0]), names(traces()[0]).count("aten::linear")) == ([2, 3], forwards)


def test_inference_steps_at_each_top_level_forward():
    job = job_file("launcher/inference")
    assert "No step was ever seen" in cli("run", *WINDOW, "--step-on", "optimizer", job).stderr
    cli("run", *WINDOW, "--step-on", "forward", "--only", "Sequential", job)
    assert (steps_in(traces()[0]), names(traces()[0]).count("aten::linear")) == ([2, 3], 4)


def test_a_compiled_training_step_is_counted_and_never_recompiled():
    job = job_file("launcher/compiled_step")
    cli("run", *WINDOW, job)
    assert (steps_in(traces()[0]), names(traces()[0]).count("aten::linear")) == ([2, 3], 4)


def test_one_call_of_a_compiled_function_is_never_in_two_captures():
    options = ["--set=static_param.every=2", "--set=static_param.warmup_steps=0"]
    result = cli("run", *WINDOW, *options, job_file("launcher/compiled_step"))
    assert "inside the same call of a compiled function" in result.stderr
    assert [steps_in(trace) for trace in traces()] == [[2, 3], [6, 7]]


def test_a_profiler_may_be_stopped_and_another_started_inside_one_call_of_a_compiled_function():
    result = python(job_file("safety/restart_in_compiled_code"))
    assert "inside the same call of a compiled function" in result.stderr
    assert result.stdout == "done\n"


def test_steps_are_still_counted_once_another_tool_has_wrapped_the_optimizers_step():
    Path("job.py").write_text(
        "import torch\n"
        "optimizer = torch.optim.SGD([weight := torch.ones(1, requires_grad=True)], 0.1)\n"
        "torch.optim.SGD.step = lambda self, step=torch.optim.SGD.step: step(self)\n"
        "for _ in range(8): weight.sum().backward(), optimizer.step()\n"
    )
    cli("run", *WINDOW, "job.py")
    assert steps_in(traces()[0]) == [2, 3]


def test_nothing_goes_into_the_scripts_log_and_no_step_is_said_once():
    Path("job.py").write_text(
        "import logging, torch\n"
        "logging.basicConfig(filename='train.log', level=logging.INFO)\n"
        "torch.optim.SGD([torch.ones(1)])\n"
    )
    told = cli("run", *WINDOW, "job.py").stderr
    assert (told.count("[profiler]"), "No step was ever seen" in told, Path("train.log").read_text()) == (1, True, "")


def test_errors_come_before_the_script():
    job = job_file("launcher/prints_ran")
    assert "does not exist" in cli("run", "absent.py", status=2).stderr
    refused = cli("run", "--set", f"static_param.save_path={job}/out", job, status=2)
    assert (refused.stdout, "cannot be written" in refused.stderr) == ("", True)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["groups", "adversarial", "hooks"])
def test_a_step_is_an_iteration(pattern):
    cli("run", *WINDOW, job_file("launcher/optimizer_patterns"), pattern)
    found = names(traces()[0])
    assert (found.count("aten::neg"), found.count("Optimizer.step#SGD.step")) == (2, 6)


def test_iterations_survive_a_rare_optimizer_and_ones_that_are_replaced():
    def ends(calls):
        iterations, count = Iterations(), 0
        for key in calls:
            iterations.note_work()
            count += iterations.is_ended_by(key)
        return count

    assert ends("DGDDDD" * 20) >= 98
    assert ends("A" * 50 + "B" * 50) >= 99
    assert ends(range(100)) >= 90


@pytest.mark.slow
@pytest.mark.parametrize(("way", "ranks"), [("spawn", [2]), ("fork", [1, 1]), ("subprocess", [1, 1]), ("ray", [1, 1])])
def test_processes_that_the_script_starts_are_profiled_and_it_speaks_once(way, ranks):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("IS_MINE = True")
    offline = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_TMPDIR": "/tmp"}
    env = {"PYTHONPATH": python_path(Path("site").absolute()), **offline}
    result = cli("run", *WINDOW, job_file("launcher/starts_workers"), way, env=env)
    assert [len(capture.ranks) for capture in analyse("out").captures] == ranks
    assert [(steps_in(trace), names(trace).count("aten::linear")) for trace in traces()] == [([2, 3], 2)] * 2
    assert result.stderr.count("[profiler]") == result.stderr.count("profiler analyse") == 1
    assert ("sitecustomize is the user's: True" in result.stdout) == (way == "subprocess")


def test_a_step_for_each_pass_of_generate_tells_prefill_from_decode():
    window = ["--set=static_param.start_step=3", "--set=static_param.end_step=8"]
    cli("run", WINDOW[0], *window, "--step-on", "forward", job_file("launcher/generates"))
    (capture,) = json.loads(cli("analyse", "out", "--json").stdout)["captures"]
    assert [step["kind"] for step in capture["ranks"][0]["steps"]] == ["decode", "prefill", *["decode"] * 3]
    generation = capture["ranks"][0]["generation"]
    assert (generation["prefills"], generation["decodes"], generation["tokens"]) == (1, 4, 10)
    assert generation["time_to_first_token_us"] >= 80_000
    assert 20_000 <= generation["time_per_token_us"] < generation["time_to_first_token_us"]
    assert "Prefill: the first token takes" in capture["verdict"]


def test_a_capture_without_work_says_why():
    result = python(job_file("launcher/thread_for_each_request"))
    assert json.loads(result.stdout)[0]["state"] == "published"
    assert "Lower start_step" not in result.stderr
    assert "holds no operator. Torch records only the thread" in result.stderr
    warnings = [warning for capture in analyse("out").captures for warning in capture.warnings]
    assert sum("holds no operator" in warning for warning in warnings) == 1


@pytest.mark.parametrize(
    ("module", "heavy_modules"),
    [
        ("profiler.integrations.child_process", {"msgspec", "numpy", "psutil", "statistics", "torch"}),
        ("profiler.integrations.file_writes", {"msgspec", "numpy", "psutil", "statistics", "torch"}),
        ("profiler.bench.jobs.compare", {"torch"}),
    ],
)
def test_what_runs_around_a_job_imports_little(module, heavy_modules):
    imported = python("-c", f"import sys, {module}; print(*sys.modules)").stdout.split()
    assert heavy_modules.isdisjoint(imported)
