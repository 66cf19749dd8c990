"""A wait is followed into the thread or the process that holds it up, and into no other."""

import json

import pytest
from support import cli, job, job_file

from profiler import analyse

# For each way to wait: the name of whoever holds it up, and the outermost of that one's own functions.
HOLDERS = {
    "thread_queue": ["the thread produce", "produce"],
    "full_queue": ["the thread consume", "consume"],
    "simple_queue": ["the thread produce", "produce"],
    "attribute_queue": ["the thread load", "load"],
    "chain": ["the thread produce", "produce"],
    "only_a_logger": None,
    "joined_thread": ["the thread work", "work"],
    "held_lock": ["the thread hold", "hold"],
    "thread_future": ["a thread of the pool", "work"],
    "process_future": ["a process of the pool", "work"],
    "process_pool": ["a process of the pool", "work"],
    "process_queue": ["the process produce", "produce"],
    "spawned_queue": ["the process produce", "produce"],
    "pipes": ["the process reply", "reply"],
    "forkserver_pipes": ["the process reply", "reply"],
    "joined_process": ["the process work", "work"],
    "other_program": ["the process sh", None],
}


def test_whoever_holds_up_a_wait_is_named_and_no_logger_is():
    result = json.loads(job("waits/held_up", json.dumps(HOLDERS), fresh=True).stdout)
    assert {way: seen[-1] if seen else None for way, seen in result["seen"].items()} == HOLDERS
    assert not [seen for seen in result["seen"].values() if "log" in json.dumps(seen)]
    assert not result["has_torch"]


def test_a_child_is_not_harmed():
    lines = job("waits/unharmed", fresh=True).stdout.splitlines()
    assert len(lines) == 8
    assert [line for line in lines if not line.endswith(" 0")] == []


@pytest.mark.slow
@pytest.mark.parametrize(("way", "name"), [("with_process", "rollout"), ("with_program", "learner.py")])
def test_under_run_a_learner_is_told_the_line_of_its_helper(way, name):
    cli("run", job_file("waits/learner"), way, fresh=True)
    summary = analyse("profiling")
    (finding,) = [finding for finding in summary.captures[0].findings if finding.id == "waiting"]
    assert f"held up by the process {name}, at learner.py:10 in env_step" in finding.message
    assert finding.fix == "speed_up_helper"
