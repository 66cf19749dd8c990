"""The statistics, on simulated launches."""

import math
import random

import pytest

from profiler.bench.jobs import compare
from profiler.bench.jobs.compare import compare_jobs, compare_losses, is_clear, judge_rounds
from profiler.bench.jobs.launch import Command
from profiler.bench.jobs.rounds import Rounds, Timing
from profiler.cli.compare import Gates
from profiler.cli.shared import Gate
from profiler.common.statistics import student_t


def launches(draw, ratio, noise):
    """Each process has a speed of its own, which more steps do not average out."""
    return [Timing([[time * math.exp(draw.gauss(0, noise))] * 4]) for time in (0.01, 0.01 * ratio)]


def result_of(ratio, noise, name="b"):
    draw = random.Random(0)
    return judge_rounds(["a", name], [launches(draw, ratio, noise) for _ in range(5)], is_last_look=True)


@pytest.mark.parametrize(
    ("freedom", "risk", "value"), [(1, 0.05, 12.706), (2, 0.01, 9.925), (5, 0.001, 6.869), (60, 0.05, 2.0)]
)
def test_students_t_agrees_with_the_tables(freedom, risk, value):
    assert student_t(freedom, risk) == pytest.approx(value, abs=1e-3)


@pytest.mark.parametrize("ratio", [1, 1.1])
def test_stopping_when_the_answer_is_clear_keeps_the_error_rate(monkeypatch, ratio):
    draw, clock, results = random.Random(1), iter(range(10**9)), []
    monkeypatch.setattr("profiler.bench.jobs.compare.time", type("Clock", (), {"monotonic": clock.__next__}))
    monkeypatch.setattr("profiler.bench.jobs.compare._explain", lambda *_: None)
    monkeypatch.setattr(Rounds, "run", lambda _: launches(draw, ratio, 0.015))
    for _ in range(500):
        results.append(compare_jobs([Command("a", "a"), Command("b", "b")], 12, 0, None, ".", is_clear, len))
    assert sum(not one.results["b"].low <= ratio <= one.results["b"].high for one in results) <= 10
    if ratio != 1:
        assert all(one.results["b"].verdict == "slower" for one in results)
        assert min(one.launches for one in results) == 5 < max(one.launches for one in results)


@pytest.mark.parametrize(
    ("ratio", "noise", "fail_above", "expect_faster", "status"),
    [
        (1, 0.002, 5, None, Gate.PASSES),
        (1.1, 0.002, 5, None, Gate.FAILS),
        (1, 0.2, 5, None, Gate.CANNOT_TELL),
        (0.8, 0.002, None, 10, Gate.PASSES),
        (0.95, 0.002, 5, 10, Gate.FAILS),
        (0.9, 0.02, None, 10, Gate.CANNOT_TELL),
    ],
)
def test_gates(ratio, noise, fail_above, expect_faster, status):
    assert Gates(fail_above, expect_faster, True).judge(result_of(ratio, noise).results["b"])[0] == status


def test_a_wide_interval_is_not_called_no_difference():
    assert [result_of(1, noise).results["b"].verdict for noise in (0.005, 0.2)] == ["no difference", "cannot tell"]


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([[2, 1]] * 2, [[2.001, 1.001]] * 2, "agree"),
        ([[2, 1]] * 2, [[2, 1.1]] * 2, "differ"),
        ([[2, 1]] * 2, [[2, math.nan]] * 2, "differ"),
        ([[2, 1], [2.2, 1.2]], [[2.1, 1.3], [1.9, 1]], "unseeded"),
        ([[2, 1], [2.2, 1.2]], [[9, 8], [9.1, 8]], "differ"),
        ([[None, None]] * 2, [[2, 1]] * 2, "unseen"),
    ],
)
def test_losses(before, after, verdict):
    assert compare_losses(before, after).verdict == verdict


def test_a_command_stays_text_in_the_markdown_table():
    text = compare.markdown(result_of(1.1, 0.002, "cat x | <b>`run`</b>\n@team"))
    rows = [line for line in text.splitlines() if line.startswith("|")]
    assert [row.replace("\\|", "").count("|") for row in rows] == [6] * 4
    assert "\\<b\\>\\`run\\`" in text and "\\@team" in text
