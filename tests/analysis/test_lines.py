"""Every answer has the job's costliest lines."""

import io
import json

import pytest
from fake_job import MAIN, THREAD, TRAIN, FakeJob
from hypothesis import given
from hypothesis import strategies as st
from recordings import copy_of
from support import cli

from profiler import analyse
from profiler.analysis.lines import lines_of
from profiler.common.stacks import OUR_FOLDER, Location
from profiler.records.capture_notes import Samples, ThreadSample, WaitedFor
from profiler.records.journal_notes import LineSamples
from profiler.records.stack_times import StackTally, StackTree
from profiler.report.console import new_console
from profiler.report.lines import render_lines

PACKAGES = "/env/lib/python3.11/site-packages"
MS = 1_000_000
FIT = Location("/project/train.py", 44, "<module>")
SIMULATE = Location("/project/env.py", 7, "simulate")
PREPARE = Location("/project/train.py", 3, "prepare")
QUEUE_GET = Location("/env/lib/python3.11/queue.py", 171, "get")
POOL_WORKER = Location("/env/lib/python3.11/concurrent/futures/thread.py", 81, "_worker")


def library(path, *functions):
    return [Location(f"{PACKAGES}/{path}", 134, function) for function in functions]


def lines_from(*timed_stacks):
    """Each item has a stack and its samples, and may have their state."""
    tally = StackTally()
    for stack, samples, *state in timed_stacks:
        tally.add(stack, state[0] if state else "python", samples * MS, samples=samples)
    return lines_of(tally.stored([]))


def printed(lines):
    text = io.StringIO()
    render_lines(lines, new_console(text))
    return text.getvalue()


def batch(*sampled, others=(), waited_for=()):
    """Return samples that are 10 ms apart. Each of `sampled` is a stack and its state."""
    tree = StackTree()
    samples = Samples()
    for index, (stack, state) in enumerate(sampled):
        samples.after_ns.append((index + 1) * 10 * MS)
        samples.weight_ns.append(10 * MS)
        samples.stack.append(tree.add(stack))
        samples.state.append(state)
        samples.kernel_share.append(0.0)
        samples.thread.append(THREAD)
        samples.other_threads += [ThreadSample(index, 2, "other", tree.add(stack), state, 0) for stack, state in others]
        samples.waited_for += [WaitedFor(index, name, tree.add(stack)) for name, stack in waited_for]
    samples.stacks = tree.stored([])
    return samples


def shares_in(samples, has_trained):
    tally = StackTally()
    tally.add_samples(samples, range(len(samples.stack)), has_trained)
    return {line.where: line.share for line in lines_of(tally.stored([])).lines}


def test_a_line_is_split_into_python_operators_waiting_and_the_kernel():
    tally = StackTally()
    tally.add([MAIN, TRAIN], "python", 10 * MS)
    tally.add([MAIN, TRAIN, *library("torch/nn/functional.py", "linear")], "operators", 50 * MS, kernel_ns=30 * MS)
    tally.add([MAIN, TRAIN, QUEUE_GET], "queue", 20 * MS, waited_for="the process rollout", waited_for_stack=[SIMULATE])
    tally.add([MAIN], "python", 20 * MS)
    lines = lines_of(tally.stored([]))
    line = lines.lines[0]
    assert (line.where, line.location, line.share) == ("train.py:10 in train", TRAIN, 0.8)
    assert (line.python, line.operators, line.waiting, line.kernel) == (0.1, 0.2, 0.2, 0.3)
    assert "waiting for a queue 20%" in printed(lines)
    assert "held up by the process rollout, which is at env.py:7 in simulate" in printed(lines)


def test_an_answer_says_when_its_samples_are_few():
    assert "few, so a share may be off by 20 points" in printed(lines_from(([MAIN], 25)))
    assert "few" not in printed(lines_from(([MAIN], 400)))


def test_a_loop_in_a_library_is_named_by_the_users_line_and_the_librarys_parts():
    loop = [FIT, *library("lightning/pytorch/loops/fit_loop.py", "run", "advance")]
    fetch = [
        *library("lightning/pytorch/loops/fetchers.py", "__next__"),
        *library("torch/utils/data/dataloader.py", "__next__"),
    ]
    optimizer = library("torch/optim/adam.py", "step")
    backward = [
        *optimizer,
        *library("lightning/pytorch/closure.py", "closure"),
        *library("torch/autograd/__init__.py", "backward"),
    ]
    log = library("lightning/pytorch/logger.py", "_call_hook", "log_metrics")
    lines = lines_from(([*loop, *fetch], 40), ([*loop, *backward], 30), ([*loop, *optimizer], 20), ([*loop, *log], 10))
    (line,) = lines.lines
    assert line.location == FIT
    assert [(part.name, part.share) for part in line.parts] == [
        ("lightning: the DataLoader", 0.4),
        ("lightning: the backward pass", 0.3),
        ("lightning: the optimizer's step", 0.2),
        ("lightning: log_metrics", 0.1),
    ]
    assert ":134" not in printed(lines)


def test_what_a_backward_pass_calls_in_a_library_is_part_of_it():
    backward = [
        FIT,
        *library("accelerate/accelerator.py", "backward"),
        *library("torch/autograd/__init__.py", "backward"),
    ]
    recomputed = [*backward, *library("transformers/modeling_layers.py", "__call__")]
    forward = library("torch/nn/modules/module.py", "_call_impl")
    (line,) = lines_from((backward, 50), (recomputed, 20), ([*recomputed, *forward], 30)).lines
    assert [(part.name, part.share) for part in line.parts] == [("accelerate: the backward pass", 1)]


def test_a_thread_without_the_users_code_is_named_by_its_library():
    (line,) = lines_from((library("uvicorn/protocols/h11_impl.py", "data_received"), 10)).lines
    assert (line.where, line.location.line) == ("uvicorn: data_received", None)


def test_collection_reward_and_update_are_shown_as_the_users_functions():
    collect = [FIT, MAIN, Location("/project/train.py", 12, "collect")]
    reward = Location("/project/env.py", 20, "reward")
    lines = lines_from((collect, 30), ([*collect, reward], 50), ([FIT, MAIN, TRAIN], 20))
    by_function = "train.py in collect 80% (of which env.py in reward 50%), train.py in train 20%."
    assert f"By function: {by_function}" in printed(lines)


def test_the_phases_of_a_librarys_loop_are_shown_as_its_functions():
    learn = [FIT, *library("agents/ppo.py", "learn")]
    rollouts = [*learn, *library("agents/base.py", "collect_rollouts"), SIMULATE]
    functions = lines_from((rollouts, 70), ([*learn, *library("agents/ppo.py", "train")], 30)).functions
    assert [(function.name, function.share) for function in functions[:2]] == [
        ("agents: collect_rollouts", 0.7),
        ("agents: train", 0.3),
    ]


def test_a_server_counts_every_working_thread_and_no_idle_one():
    samples = batch(([POOL_WORKER], "lock"), ([POOL_WORKER, TRAIN], "operators"), others=[([SIMULATE], "python")])
    shares = shares_in(samples, has_trained=False)
    assert shares == pytest.approx({"env.py:7 in simulate": 2 / 3, "train.py:10 in train": 1 / 3}, abs=1e-3)


def test_a_thread_in_the_background_of_training_does_not_count():
    samples = batch(([MAIN, QUEUE_GET], "queue"), ([MAIN, TRAIN], "operators"), others=[([SIMULATE], "python")])
    assert shares_in(samples, has_trained=True) == {"train.py:30 in main": 0.5, "train.py:10 in train": 0.5}


def test_a_wait_for_our_sampler_to_end_is_none_of_the_jobs_lines():
    ending = [PREPARE, Location(f"{OUR_FOLDER}capture/sampler.py", 1, "_stop_thread")]
    assert shares_in(batch((ending, "thread"), ([MAIN], "python")), has_trained=True) == {"train.py:30 in main": 1}


def test_inference_that_waits_for_a_thread_of_its_own_keeps_that_wait():
    samples = batch(
        ([MAIN, QUEUE_GET], "queue"), others=[([SIMULATE], "python")], waited_for=[("the thread other", [SIMULATE])]
    )
    assert shares_in(samples, has_trained=False) == {"train.py:30 in main": 1}


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 5))
def test_a_bounded_tally_keeps_all_the_time_and_its_costliest_line(times_ns, max_stacks):
    tally = StackTally()
    for line, time_ns in enumerate(times_ns, 1):
        tally.add([MAIN, Location("/project/model.py", line, "forward")], "python", time_ns)
    before = lines_of(tally.stored([])).lines[0]
    tally.shrink(max_stacks)
    stored = tally.stored([])
    assert len(stored.times) <= 3 * max_stacks + 1
    assert sum(time.time_ns for time in stored.times) == sum(times_ns)
    assert lines_of(stored).lines[0].share == before.share


def test_a_search_that_calls_itself_keeps_its_callers_in_a_bounded_tally():
    tally = StackTally()
    for depth in range(1, 41):
        search = [Location("/project/tree.py", 10 + level % 3, "search") for level in range(depth)]
        tally.add([MAIN, PREPARE, *search, SIMULATE], "python", MS)
        tally.add([MAIN, SIMULATE, *library("games/board.py", f"move_{depth}")], "python", MS)
    tally.shrink(5)
    shares = {function.name: function.share for function in lines_of(tally.stored([])).functions}
    assert shares == {"train.py in prepare": 0.5, "tree.py in search": 0.5}


def sample(job, *sampled):
    job.journal.add_note(LineSamples(job.now, batch(*sampled)))
    job.spend(0.01 * len(sampled))


def test_a_runs_lines_leave_set_up_out_and_keep_the_first_rollout():
    job = FakeJob()
    importing = [MAIN, Location("<frozen importlib._bootstrap>", 1, "_find_and_load")]
    sample(job, *[([MAIN, PREPARE], "python")] * 50, *[([MAIN, SIMULATE], "python")] * 30)
    job.step()
    sample(job, *[([MAIN, SIMULATE], "python")] * 30, *[([MAIN, TRAIN], "operators")] * 20, (importing, "python"))
    job.train(2)
    run = job.end()
    assert [(line.location, line.share) for line in run.lines] == [(SIMULATE, 0.75), (TRAIN, 0.25)]
    assert run.samples == 80


def test_one_long_step_keeps_its_lines():
    job = FakeJob()
    sample(job, *[([MAIN, TRAIN], "operators")] * 75)
    job.step()
    sample(job, *[([MAIN, PREPARE], "python")] * 25)
    assert [(line.location, line.share) for line in job.end().lines] == [(TRAIN, 0.75), (PREPARE, 0.25)]


def test_a_job_without_steps_has_lines_in_every_answer():
    job = FakeJob()
    sample(job, *[([MAIN, PREPARE], "python")] * 50)
    job.stop()
    assert "train.py:3 in prepare" in cli("analyse", "out").stdout
    assert "train.py:3 in prepare" in cli("analyse", "out", "--brief").stdout
    for options in (["--json"], ["--json", "--brief"]):
        (line,) = json.loads(cli("analyse", "out", *options).stdout)["runs"][0]["lines"]
        assert (line["location"], line["share"]) == ({"file": PREPARE.file, "line": 3, "function": "prepare"}, 1)


def test_a_watcher_that_is_started_again_keeps_the_lines():
    job = FakeJob(flush_seconds=1)
    job.step()
    sample(job, *[([MAIN, SIMULATE], "python")] * 30)
    job.train(30)
    job.start_watcher()
    sample(job, *[([MAIN, TRAIN], "python")] * 10)
    assert [(line.location, line.samples) for line in job.end().lines] == [(SIMULATE, 30), (TRAIN, 10)]


def test_a_capture_has_lines_from_its_samples_or_from_torchs_stacks(tmp_path_factory):
    jobs = copy_of("one_rank", tmp_path_factory)
    ours = analyse(jobs / "two places").captures[0]
    assert ours.lines[0].location.function == "spin"
    assert ours.lines[0].python == pytest.approx(0.6, abs=0.1)
    stock = analyse(jobs / "stock.json.gz").captures[0]
    assert (stock.lines[0].where, stock.samples) == ("one_rank.py in spin", 0)
