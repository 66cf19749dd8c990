"""`diff` tells a change from noise, and explains it."""

import json
import random
import time
from pathlib import Path

import msgspec
import pytest
import torch
from built_traces import event, launch, step, write, write_job
from support import cli

from profiler import Profiler, analyse
from profiler.analysis.diff import diff_captures, ratio_interval
from profiler.records.monitor_record import Histogram, MonitorRecord, Stretch
from profiler.storage.file_systems import write_atomic
from profiler.storage.layout import MONITOR_SUFFIX, monitor_folder


def write_steps(path, data_us, **ours):
    """Each step computes for 100 ms, after its wait for data."""
    events, began = [], 0
    for number, wait in enumerate(data_us):
        events += [
            step(number, began, wait + 100_000),
            event("enumerate(DataLoader)#x", began, wait, "user_annotation"),
            event("aten::mm", began + wait, 100_000),
        ]
        began += wait + 100_000
    return write(path, events, **({"stepProfiler": {"run": "r", **ours}} if ours else {}))


def noisy(seed, mean, count=20):
    draw = random.Random(seed)
    return [round(draw.gauss(mean, 5000)) for _ in range(count)]


def test_diff():
    write_job("a"), write_job("b", compute=100_000)
    diff = json.loads(cli("diff", "a", "b", "--json", "--fail-above", 250).stdout)
    assert (diff["step"]["change_percent"], len(diff["steps"])) == (60, 3)
    assert (diff["operators"][0]["name"], diff["operators"][0]["change_us"]) == ("aten::mm", 60_000)
    write_steps("a.json", [20_000] * 3), write_steps("b.json", [44_000] * 3)
    assert "B is 20.0% slower than A" in cli("diff", "a.json", "b.json", "--fail-above", 15, status=1).stdout
    assert "B is 16.7% faster than A" in cli("diff", "b.json", "a.json", "--fail-above", 0).stdout


def test_a_change_that_a_slower_machine_explains_is_neither_reported_nor_called_no_difference():
    write_job("a"), write_job("b", compute=48_000)
    told = cli("diff", "a", "b", "--json", "--fail-above", 5, status=3)
    assert (json.loads(told.stdout)["outcome"], "compare --command" in told.stderr) == ("cannot_tell", True)


@pytest.mark.parametrize("spread", range(0, 40_000, 4000))
def test_no_difference_never_holds_a_large_regression(spread):
    for name, seed in (("a.json", 0), ("b.json", 1)):
        write_steps(name, [random.Random(seed * 99 + at).randrange(1, spread + 2) for at in range(12)])
    diff = diff_captures(analyse("a.json").captures[0], analyse("b.json").captures[0])
    assert (diff.outcome == "no_difference") == (diff.low_percent >= -10 and diff.high_percent <= 10)


def test_diff_of_kernels():
    write("a.json", launch("aten::mm", 1, "old", 20, 50)), write("b.json", launch("aten::mm", 1, "new", 20, 30))
    assert [
        (row["name"], row["change_us"])
        for row in json.loads(cli("diff", "a.json", "b.json", "--json").stdout)["kernels"]
    ] == [("old", -50), ("new", 30)]


def test_noise_passes_and_a_slowdown_fails_with_its_cause():
    write_steps("a.json", noisy(0, 20_000)), write_steps("slow.json", noisy(1, 38_000))
    write_steps("hiccup.json", [*noisy(2, 20_000, 19), 900_000])
    same = cli("diff", "a.json", "hiccup.json", "--fail-above", 5)
    assert ("no difference between A and B" in same.stdout, "far from the rest" in " ".join(same.stdout.split())) == (
        True,
        True,
    )
    assert "more in data_loading" in cli("diff", "a.json", "slow.json", "--fail-above", 5, status=1).stdout


def test_slow_steps_that_recur_fail_although_the_usual_step_is_the_same():
    write_steps("a.json", noisy(0, 20_000, 100))
    write_steps("b.json", [wait + 10**6 * (at % 12 == 5) for at, wait in enumerate(noisy(1, 20_000, 100))])
    diff = json.loads(cli("diff", "a.json", "b.json", "--json", "--fail-above", 5, status=1).stdout)
    assert (abs(diff["usual_step"]["change_percent"]) < 3, "slow steps that recur" in diff["verdict"]) == (True, True)


def test_steps_that_vary_widely_are_not_called_alike():
    for name, seed in (("a.json", 0), ("b.json", 1)):
        write_steps(name, random.Random(seed).choices([1000, 150_000], k=20))
    diff = json.loads(cli("diff", "a.json", "b.json", "--json", "--fail-above", 5, status=3).stdout)
    assert (diff["outcome"], diff["verdict"].startswith("The steps vary too much")) == ("too_few_steps", True)


def test_the_interval_holds_the_truth_about_19_times_in_20():
    intervals = [ratio_interval(noisy(seed, 1e5), noisy(seed + 1000, 1.1e5)) for seed in range(1, 401)]
    assert 0.93 <= sum(low < 1.1 < high for low, high in intervals) / 400 <= 0.99


def test_too_few_steps_and_another_load_are_told_and_neither_pass_nor_fail():
    write_steps("a.json", [1000]), write_steps("b.json", [30_000])
    assert "too few steps to tell" in cli("diff", "a.json", "b.json", "--fail-above", 5, status=3).stdout
    quiet = write_steps("quiet/a.json", noisy(0, 20_000), starved_share=0.01)
    busy = write_steps("busy/a.json", noisy(1, 50_000), starved_share=0.25)
    diff = diff_captures(analyse(quiet).captures[0], analyse(busy).captures[0])
    assert (diff.outcome, "The machine's load differed" in diff.warnings[0]) == ("too_few_steps", True)


def write_run(folder, name, data, began_at=0.0, world_size=1):
    times = [9e6, *noisy(data, 100_000 + data, 99)]
    stretches = [Stretch(number, 1, time, time, 1, None) for number, time in enumerate(times)]
    timers = {"step": Histogram(90, sum(times[10:]), 1e6, {1: 90}), "data": Histogram(90, 90 * data, 1e6, {1: 90})}
    record = MonitorRecord(
        run=name, rank=0, host="h", stretches=stretches, timers=timers, began_at=began_at, world_size=world_size
    )
    own = monitor_folder(Path(folder), name, 0)
    write_atomic(own / (own.name + MONITOR_SUFFIX), msgspec.json.encode(record))


def test_two_monitored_runs():
    write_run("a", "a", 20_000), write_run("b", "b", 40_000)
    diff = json.loads(cli("diff", "a", "b", "--json", "--fail-above", 5, status=1).stdout)
    assert (diff["step_counts"], diff["verdict"].endswith("B spends 20 ms more in data.")) == ([90, 90], True)


def test_a_change_far_beyond_noise_is_told_from_one_step():
    write_steps("a.json", [426_000]), write_steps("b.json", [1_310_000])
    assert "B is 168.1% slower" in cli("diff", "a.json", "b.json", "--fail-above", 5, status=1).stdout
    assert "B is 62.7% faster" in cli("diff", "b.json", "a.json", "--fail-above", 5).stdout


def test_a_few_slow_steps_that_may_recur_do_not_pass():
    write_steps("a.json", noisy(0, 20_000, 40)), write_steps("b.json", [*noisy(2, 20_000, 38), 900_000, 900_000])
    assert "too few slow steps" in cli("diff", "a.json", "b.json", "--fail-above", 5, status=3).stderr


def test_a_gate_that_lacks_a_rank_cannot_tell():
    write_job("a"), write_job("b")
    cli("diff", "a", "b", "--fail-above", 5)
    for folder in "ba":
        max(Path(folder).iterdir()).unlink()
        assert "lacks rank" in cli("diff", "a", "b", "--fail-above", 5, status=3).stderr
    write_run("c", "c", 20_000, world_size=2)
    assert "lacks rank 1" in cli("diff", "c", "c", "--fail-above", 5, status=3).stderr


def test_the_latest_run_is_chosen_by_its_time_and_not_by_its_name():
    write_run("a", "a", 20_000)
    write_run("b", "20260101-230000-east", 20_000, began_at=1.7e9)
    write_run("b", "20260101-090000-west", 60_000, began_at=1.7e9 + 60)
    told = cli("diff", "a", "b", "--fail-above", 5, status=1).stderr
    assert "Using the latest, 20260101-090000-west, from 2023-11-14 22:14:20 UTC" in told


def test_an_earlier_runs_capture_does_not_stand_for_the_latest_run():
    def run(folder, steps):
        with Profiler({"static_param": {"save_path": folder, "start_step": 1, "end_step": 6}}) as prof:
            for _ in range(steps):
                torch.ones(8).sum()
                prof.step()

    run("out", 6)
    cli("diff", "out", "out", "--fail-above", 1e6)
    run("out", 0)
    assert "has left no capture" in cli("diff", "out", "out", "--fail-above", 1e6, status=3).stderr
    assert "has left no capture" in cli("analyse", "out").stderr
    write_run("out", "later", 60_000, began_at=time.time()), write_run("a", "a", 20_000)
    write_steps("a/a.json", noisy(0, 20_000))
    assert "Comparing the monitored runs instead" in cli("diff", "a", "out", "--fail-above", 5, status=1).stderr
