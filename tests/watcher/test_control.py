import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from fake_job import describe_job
from support import cli, job, job_file, load, manifests, serving, steps_in, torchrun, traces, wait_for

from profiler import load_config
from profiler.config.schema import StaticParam
from profiler.records.control import Request, find_jobs
from profiler.records.schedule import Schedule
from profiler.watcher.planning import Pace, RequestFile, make_plan

LIVE_JOB = job_file("dynamic/listens_until_stopped")


def statuses():
    return {rank: seen.status for job in find_jobs(Path("out"))[-1:] for rank, seen in job.read_statuses().items()}


def wait_until_running(ranks):
    wait_for(
        lambda: sum(bool(status.steps_per_second) and status.state == "idle" for status in statuses().values()) == ranks
    )


def captures():
    return [
        (manifests(folder)[0]["source"], [steps_in(trace) for trace in traces(folder)])
        for folder in sorted({trace.parent for trace in traces()}, key=lambda path: path.name)
    ]


def edit(**keys):
    Path("out/profiler_config.json").write_text(json.dumps(keys))


@pytest.mark.slow
def test_three_ranks_capture_the_same_steps_however_they_are_asked():
    os.mkdir("out")
    edit(start_step=-1, active=9)  # Left by an earlier job.
    with serving() as start:
        process = start([*torchrun(3), LIVE_JOB], stderr=subprocess.PIPE)
        wait_until_running(3)
        first = cli("trigger", "out", "--steps", 4, "--wait")
        assert [line for line in first.stdout.splitlines() if line.endswith(".gz")] == [
            str(trace.absolute()) for trace in traces()
        ]
        assert "Step " in first.stderr
        cli("trigger", "out", "--steps", 2, "--level", "level0", "--wait")
        cli("trigger", "out", "--ranks", "0,2", "--wait")

        assert "allows 1 to 20" in cli("trigger", "out", "--steps", 21, status=2).stderr
        assert "past start step" in cli("trigger", "out", "--start-step", 1, status=2).stderr
        assert "not among the ranks" in cli("trigger", "out", "--ranks", 7, status=2).stderr
        Path("out/profiler_config.json").write_text('{"start_step": -1, "act')
        wait_for(lambda: "profiler_config.json" in (statuses()[2].last_error or ""))
        assert "cannot be read" in cli("status", "out").stdout

        for expected, ask in (
            (
                11,
                lambda: edit(start_step=-1, active=5, prof_dir="asked", profile_memory=True, metadata={"why": "test"}),
            ),
            (14, Path("call").touch),
            (17, lambda: [os.kill(status.pid, signal.SIGUSR1) for status in statuses().values()]),
        ):
            ask()
            wait_for(lambda count=expected: len(traces()) == count)
            wait_until_running(3)
        Path("stop").touch()
        assert process.wait() == 0, process.stderr.read()
    found = captures()
    assert [(source, len(ranks), len(ranks[0])) for source, ranks in found] == [
        ("command", 3, 4),
        ("command", 3, 2),
        ("command", 2, 1),
        ("file", 3, 5),
        ("trigger()", 3, 3),
        ("signal", 3, 2),
    ]
    assert all(steps == ranks[0] for _, ranks in found for steps in ranks)
    about = load(traces("out/asked")[0])["stepProfiler"]
    assert (about["metadata"], about["options"]["with_memory"]) == ({"why": "test"}, True)
    assert manifests()[3]["options"]["level"] == "level0"
    assert "No job is listening" in cli("trigger", "out", status=2).stderr
    assert len(json.loads(cli("analyse", "out", "--json").stdout)["captures"]) == 6


def test_a_dead_rank_holds_up_nobody_and_is_named():
    with serving() as start:
        ranks = [start([LIVE_JOB], env={**os.environ, "RANK": str(rank), "WORLD_SIZE": "2"}) for rank in (0, 1)]
        wait_until_running(2)
        ranks[0].kill()
        assert "Rank 0 missed the capture: it has gone silent" in cli("trigger", "out", "--wait").stdout
        assert [rank["state"] for rank in json.loads(cli("status", "out", "--json").stdout)["ranks"]] == [
            "killed",
            "running",
        ]
    assert [trace.name for trace in traces()] == ["rank00001.pt.trace.json.gz"]


def test_a_late_rank_says_that_it_missed():
    result = job("dynamic/late_rank")
    assert "The capture at step 5 was missed" in result.stderr


def test_the_signal_ends_neither_an_idle_rank_nor_a_forked_child():
    job("dynamic/signal_while_idle")


def test_the_pace_follows_a_slowdown_but_not_a_pause():
    pace = Pace(0, 0.0)
    for tick in range(1, 11):
        pace.observe(40 * tick, 0.2 * tick)
    pace.observe(401, 3.0)
    assert pace.steps_ahead(0.9, 3.0) > 170
    pace.observe(402, 4.0)
    assert pace.steps_ahead(0.9, 4.0) == 2


def test_no_job():
    assert "No job is listening" in cli("trigger", ".", "--wait", status=2).stderr
    assert "No job is listening" in cli("status", "absent", status=2).stderr


@pytest.mark.parametrize("step_seconds", [0.005, 0.05, 0.3, 0.7, 1, 5, 60])
def test_the_start_is_far_enough_for_all_and_soon_enough(step_seconds):
    poll, lead, pace = 0.2, 0.9, Pace(0, 0.0)
    for tick in range(1, 2000):
        now = tick * poll
        step = int(now / step_seconds)
        pace.observe(step, now)
        if step > 3 and tick > 10:
            delay = (step + pace.steps_ahead(lead, now)) * step_seconds - now
            assert 2 * poll < delay <= max(2.2, 2 * step_seconds) + 1e-6


def test_each_edit_of_the_file_is_one_request_even_within_a_second(tmp_path):
    file, path = RequestFile(tmp_path, load_config().static_param), tmp_path / "profiler_config.json"
    file.create()
    assert file.read("/out") is None
    seen = []
    for active in (2, 3):
        path.write_text(
            json.dumps(
                {
                    "start_step": "40",
                    "active": active,
                    "is_rank": True,
                    "rank_list": [1],
                    "prof_dir": "../../etc",
                    "activities": ["NPU"],
                    "experimental_config": {"profiler_level": "Level2", "l2_cache": False},
                }
            ),
            "utf-16",
        )
        os.utime(path, (1000, 1000))
        seen += filter(None, [file.new_edit() for _ in range(5)])
    assert len(seen) == len(set(seen)) == 2
    request = file.read("/out")
    assert (request.start_step, request.steps, request.ranks, request.subfolder) == (40, 3, "1", "etc")
    assert (request.options.level, request.options.with_cpu) == ("level2", False)
    for text, message in (
        ('{"actve": 2}', "Did you mean active"),
        ('{"active": 0}', "1 or more"),
        (" " * 70_000, "larger than the limit"),
    ):
        path.write_text(text)
        with pytest.raises(ValueError, match=message):
            file.read("/out")


def test_a_request_keeps_clear_of_the_schedule_and_inside_save_path():
    described = describe_job(world_size=2, is_dynamic=False, static_param=StaticParam(start_step=10, end_step=15))

    def plan(**fields):
        return make_plan("id", Request(**fields), described, Schedule(described.schedule, 0), earliest=8, step=5)

    assert (plan(steps=2).start_step, plan(steps=3).start_step) == (8, 15)
    assert "overlap" in plan(start_step=12).refused
    assert "below save_path" in plan(subfolder="../x").refused
