"""Whom the monitor blames among ranks on CPUs, on a fake clock. Real ranks are in test_live_jobs.py."""

import json

import pytest
from fake_ranks import monitored
from support import cli


def blamed(run):
    return [(finding.id, finding.ranks) for finding in run.findings]


def late(rank, late_rank, function="augment", seconds=0.03):
    return rank.work(function, seconds * (rank.rank == late_rank))


def straggler(rank, _):
    return [late(rank, 1), rank.collective()]


def chain(rank, _):
    return [late(rank, 2), rank.collective((1, 2), "second pair"), rank.collective((0, 1), "first pair")]


def waits_later(rank, _):
    """Rank 0 begins a collective with rank 1, makes another, and only then needs the first."""
    outer = rank.collective((0, 2), "outer pair")
    if rank.rank == 2:
        return [outer]
    return [late(rank, 1), rank.collective((0, 1), "first pair", meanwhile=[outer])]


def pipeline(rank, _):
    return [rank.message(0, 1), late(rank, 1), rank.message(1, 2)]


@pytest.mark.parametrize(("actions", "guilty"), [(straggler, 1), (chain, 2), (waits_later, 1), (pipeline, 1)])
def test_a_steady_straggler_is_named_with_its_place_and_cost(actions, guilty):
    run, _ = monitored(actions)
    assert blamed(run) == [("straggler", [guilty])]
    assert run.findings[0].where.endswith(" in augment")
    assert run.findings[0].gain_us == pytest.approx(30_000, rel=0.05)
    assert cli("status", "out", "--check", status=1).stdout.startswith("The job has finished")


def test_a_healthy_job_raises_no_alarm():
    run, _ = monitored(lambda rank, _: [rank.collective()])
    assert blamed(run) == []
    assert json.loads(cli("status", "out", "--check", "--json").stdout)["findings"] == []


def test_a_moving_straggler_is_imbalance():
    run, _ = monitored(lambda rank, step: [late(rank, step % 3), rank.collective()])
    assert blamed(run) == [("imbalance", [0, 1, 2])]


def test_ranks_that_hide_each_other_are_named_with_their_places():
    functions = ["augment", "read_shard", "tokenise"]
    run, _ = monitored(lambda rank, _: [rank.work(functions[rank.rank], 0.03), rank.collective()])
    assert sorted(blamed(run)) == [("straggler", [rank]) for rank in range(3)]
    assert {finding.where.rpartition(" in ")[2] for finding in run.findings} == set(functions)


def test_a_stall_has_its_period_and_total_and_belongs_to_one_rank():
    def actions(rank, step):
        return [late(rank, 2, "read_shard", 0.4 * (step % 20 == 19)), rank.collective()]

    run, log = monitored(actions, steps=100)
    assert blamed(run) == [("stall", [2])]
    assert "every 20 steps" in run.verdict
    assert run.findings[0].where.endswith(" in read_shard")
    assert run.findings[0].gain_us == pytest.approx(20_000, rel=0.25)
    assert {slow.rank for rank in run.ranks for slow in rank.slow_steps} == {2}
    assert "Rank 2: step 19 took" in log
    assert "Rank 0: step 19 took" not in log
    assert all(rank.incidents[-1].steps[-1].duration_us > 3e5 for rank in run.ranks)


def test_a_slowdown_says_when_it_began_and_which_line_grew():
    run, _ = monitored(lambda rank, step: [late(rank, 0, seconds=0.012 * (step >= 60)), rank.collective()], steps=180)
    (finding,) = [finding for finding in run.findings if finding.id == "slowdown"]
    assert finding.ranks == [0]
    assert finding.where.endswith(" in augment")
    assert "at step 60" in finding.message


def test_a_hang_has_one_verdict():
    run, _ = monitored(lambda rank, step: [late(rank, 1, "read_shard", 4 * (step == 15)), rank.collective(group="tp")])
    (finding,) = run.findings
    assert (finding.id, finding.ranks) == ("hang", [1])
    assert (
        finding.message == "Rank 1 is at data.py:11 in read_shard. Ranks 0,2 wait for it in all_reduce 16 of group tp."
    )


def test_a_hang_in_native_code_has_one_verdict():
    def actions(rank, step):
        return [rank.work("解析", 4 * ((rank.rank, step) == (2, 15)), holds_the_gil=True), rank.collective()]

    (finding,) = monitored(actions, steps=20)[0].findings
    assert (finding.id, finding.ranks, finding.where) == ("hang", [2], "data.py:11 in 解析")


def test_a_stuck_stage_of_a_pipeline_comes_first():
    run, _ = monitored(lambda rank, step: [late(rank, 0, "read_shard", 4 * (step == 15)), *pipeline(rank, step)], 20)
    assert blamed(run)[0] == ("hang", [0])


@pytest.mark.parametrize(("operation", "first"), [("broadcast", []), ("all_reduce", [("hang", [0])])])
def test_a_rank_that_waits_for_a_request_is_only_hung_if_others_wait_to_compute(operation, first):
    def actions(rank, step):
        return [rank.wait_for_a_request(3.5 * ((rank.rank, step) == (0, 15))), rank.collective(operation=operation)]

    assert blamed(monitored(actions, steps=20)[0])[:1] == first


def test_a_server_that_is_idle_for_a_while_has_no_slow_step():
    run, _ = monitored(lambda rank, step: [rank.wait_for_a_request(3 * (step == 30))], steps=40, world_size=1)
    assert (run.findings, run.ranks[0].slow_steps, run.ranks[0].hangs) == ([], [], [])
