"""A run and its captures have one step time, and no gain is larger."""

import tempfile
from pathlib import Path

import msgspec
import pytest
from built_traces import event, step, write
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from profiler import analyse
from profiler.analysis.viewing.exploration import explore
from profiler.common.units import duration
from profiler.records.monitor_record import Cycle, Histogram, MonitorRecord, Slowdown, Stall, Stretch
from profiler.report.library import Library

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
STEPS = 1000


def answer(waits_us, compute_us, usual_us, between_us=0, **facts):
    """Analyse a capture, whose steps wait for data and then compute, beside the record of its run."""
    folder = Path(tempfile.mkdtemp(dir="."))
    events = []
    began = 1000
    for number, wait_us in enumerate(waits_us):
        events.append(step(number, began, wait_us + compute_us))
        events.append(event(LOADER, began, wait_us, "user_annotation"))
        events.append(event("aten::mm", began + wait_us, compute_us))
        began += wait_us + compute_us
    (folder / "run_step00000000").mkdir()
    write(folder / "run_step00000000/t.pt.trace.json", events, stepProfiler={"run": "run"})

    record = MonitorRecord(run="run", rank=0, host="host", interlude_us=STEPS * between_us, **facts)
    record.timers["step"] = Histogram(STEPS, STEPS * usual_us, usual_us)
    record.stretches = [Stretch(0, STEPS, STEPS * (usual_us + between_us), usual_us, 0, None)]
    path = folder / "monitor/run/rank00000/rank00000.monitor.json"
    path.parent.mkdir(parents=True)
    path.write_bytes(msgspec.json.encode(record))
    summary = analyse(folder)
    return summary.captures[0], summary.runs[0]


def test_a_capture_of_slow_early_steps_is_scaled_to_the_run():
    capture, run = answer([20_000] * 5, 20_000, usual_us=10_000)
    (finding,) = capture.findings
    assert capture.reported_step_us == run.step_us == 10_000
    assert finding.share == pytest.approx(0.5)
    assert "5 ms a step" in finding.message
    assert 4000 < finding.gain_us <= 5000
    assert any("4.0 times as long" in text for text in capture.not_checked)


def test_a_capture_of_the_updates_alone_stands_for_their_part():
    capture, _ = answer([20_000] * 5, 20_000, usual_us=40_000, between_us=160_000)
    (finding,) = capture.findings
    assert capture.verdict.startswith("A step takes 200 ms")
    assert finding.share == pytest.approx(0.1)
    assert capture.shares_by_cause[0] == ("uncaptured", pytest.approx(0.8))
    assert capture.best_step_us == pytest.approx(200_000 - finding.gain_us)
    assert explore(capture).steps_us == pytest.approx([200_000, capture.best_step_us])


def test_a_capture_that_holds_a_rollout_gives_it_the_runs_share():
    cycle = Cycle(count=10, total_us=STEPS * 5000, captured_steps=[2])
    capture, _ = answer([1, 1, 500_000, 1, 1], 10_000, usual_us=10_000, between_us=5000, cycle=cycle)
    assert capture.reported_step_us == 15_000
    assert capture.findings[0].share == pytest.approx(1 / 3, abs=0.01)


def test_the_page_has_the_same_step_time():
    capture, _ = answer([20_000] * 5, 20_000, usual_us=12_345, ended="the script ended", ending="finished")
    library = Library(str(Path(capture.ranks[0].trace).parents[1]))
    (folder,) = library.listing()["folders"]
    (shown,) = library.captures(folder["name"])
    assert shown.summary.verdict == capture.verdict


@pytest.mark.parametrize(("cycle", "step_us"), [(Cycle(count=10, total_us=STEPS * 5000), 15_000), (None, 10_001)])
def test_a_capture_by_itself_is_weighed_only_if_its_run_has_a_cycle(cycle, step_us):
    capture, _ = answer([1] * 5, 10_000, usual_us=10_000, between_us=5000, cycle=cycle)
    assert analyse(Path(capture.ranks[0].trace).parent).captures[0].reported_step_us == step_us


def test_after_a_lasting_slowdown_the_step_is_the_slower_one():
    _, run = answer([1] * 5, 50_000, usual_us=12_000, slowdowns=[Slowdown(950, 1e9, 10_000, 50_000)])
    assert run.step_us == 50_000
    assert run.findings[0].gain_us == pytest.approx(40_000, rel=0.05)


TIMES = st.integers(1, 1_000_000)


@settings(max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    waits_us=st.lists(TIMES, min_size=1, max_size=5),
    compute_us=TIMES,
    usual_us=TIMES,
    between_us=st.just(0) | TIMES,
    captured_steps=st.lists(st.integers(0, 4), max_size=2),
    totals_us=st.tuples(TIMES, TIMES, TIMES),
    slowdowns=st.lists(st.builds(Slowdown, st.just(5), st.just(1e9), TIMES, TIMES), max_size=2),
)
def test_no_gain_exceeds_the_one_step_time(
    waits_us, compute_us, usual_us, between_us, captured_steps, totals_us, slowdowns
):
    validation_us, data_us, stalled_us = (STEPS * time_us for time_us in totals_us)
    capture, run = answer(
        waits_us,
        compute_us,
        usual_us,
        between_us,
        cycle=Cycle(count=10, total_us=STEPS * between_us, captured_steps=captured_steps),
        timers={"validation": Histogram(5, validation_us, 1), "data": Histogram(STEPS, data_us, 1)},
        stalls={"upload": Stall("job.py:1 in upload", [], 2, stalled_us, [30, 60])},
        slowdowns=slowdowns,
    )
    step_us = run.step_us
    assert capture.reported_step_us == step_us
    assert capture.verdict.startswith(f"A step takes {duration(step_us)}")
    assert sum(part.unrecorded_us for part in capture.critical_path) == pytest.approx(step_us, abs=0.01, rel=1e-3)
    assert 0 <= capture.best_step_us <= step_us
    for finding in (*run.findings, *capture.findings):
        assert finding.gain_low_us <= finding.gain_us <= finding.gain_high_us <= step_us
        assert 0 <= finding.share <= 1


@pytest.mark.parametrize(("starved_share", "is_found"), [(0.05, True), (0.3, True), (0.8, False)])
def test_gaps_that_want_of_a_core_can_explain_are_not_called_python(starved_share, is_found):
    events = []
    for number in range(5):
        began = 1000 + number * 100_000
        events += [step(number, began, 100_000), event("aten::mm", began, 50_000)]
    (capture,) = analyse(write("t.json", events, stepProfiler={"starved_share": starved_share})).captures
    assert any(finding.id == "python" for finding in capture.findings) == is_found
