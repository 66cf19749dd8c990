import json
from pathlib import Path

import numpy as np
import pytest
from support import cli, job, job_file, manifests, python, steps_in, traces
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from profiler import analyse
from profiler.config.schema import MonitorParam
from profiler.records.monitor_record import MonitorRecord
from profiler.watcher.slow_steps import NormalPace
from profiler.watcher.tally import MAX_STRETCHES, Tally

MS = 1e6


def slowdowns(durations, batch):
    """The judge is fed by a fake clock: these durations are all the time that it knows."""
    judge, found, spikes = NormalPace(MonitorParam()), [], 0
    for start in range(0, len(durations), batch):
        part = durations[start : start + batch].astype(np.int64)
        spikes += int((part > (judge.slow_ns or np.inf)).sum())
        found += [start] * bool(judge.observe(part))
    return found, spikes


@pytest.mark.parametrize("batch", [1, 50])
@pytest.mark.parametrize("step_ms", [5, 100, 3000])
def test_ordinary_jitter_never_triggers_and_a_lasting_slowdown_does_once(step_ms, batch):
    random = np.random.default_rng(0)
    durations = step_ms * MS * random.lognormal(0, 0.12, 2000)
    assert slowdowns(durations, batch) == ([], 0)
    durations[::97] *= 8  # Logging and checkpoints are slow steps, but no slowdown.
    assert slowdowns(durations, batch)[0] == []
    durations[1200:] *= 2
    (start,), _ = slowdowns(durations, batch)
    assert 1200 <= start < 1225


def test_the_record_is_bounded_and_its_percentiles_are_close():
    tally, durations = (
        Tally(MonitorRecord(run="r", rank=0, host="h")),
        np.random.default_rng(0).lognormal(9, 0.5, 200_000),
    )
    for start in range(0, len(durations), 1000):
        tally.add_durations("step", durations[start : start + 1000])
        tally.add_durations(f"span/{start}", durations[:1])
        tally.add_to_chart(np.arange(start, start + 1000), durations[start : start + 1000], 1, None)
    record = tally.record
    assert len(record.stretches) <= MAX_STRETCHES
    assert len(record.timers) <= 65
    assert sum(stretch.steps for stretch in record.stretches) == len(durations)
    assert max(stretch.max_us for stretch in record.stretches) == durations.max()
    assert [record.timers["step"].percentile(p) for p in (50, 99)] == pytest.approx(
        np.percentile(durations, [50, 99]), rel=0.011
    )


@pytest.mark.slow
def test_a_slow_step_is_named_and_a_lasting_slowdown_is_captured_once():
    script = job_file("monitor/slow_step_then_slowdown")
    assert "steps have slowed" in python(script, ranks=2).stderr
    summary = json.loads(cli("analyse", "out", "--json").stdout)
    (spike,) = [slow for slow in summary["slow_steps"] if (slow["rank"], slow["step"]) == (1, 100)]
    assert spike["where"].startswith(f"{script.name}:")
    assert spike["where"].endswith(" in rotate_logs")
    assert spike["duration_us"] > 1.5e6
    first, second = map(steps_in, traces())
    assert first == second
    assert first[0] > 130
    assert [manifest["source"] for manifest in manifests()] == ["monitor"] * 2
    assert summary["captures"][0]["findings"][0]["ranks"] == [1]


def test_timers_scalars_and_a_hang_on_a_run_without_a_trace():
    result = job("monitor/slow_data_and_a_hang")
    assert "The job is left running" in result.stderr
    assert "in stuck_on_storage" in next(Path("out").rglob("hang-step30.txt")).read_text()
    summary = analyse("out")
    (rank,) = summary.runs[0].ranks
    assert summary.captures == []
    assert {timer.name: timer.count for timer in rank.timers} == dict.fromkeys(
        ["step", "data", "forward", "backward", "optimizer", "gc", "span/训练"], 30
    )
    assert rank.samples_per_second == 4 * rank.steps_per_second
    # A busy machine can add a stall or a slowdown of its own.
    found = [finding.id for finding in summary.runs[0].findings if finding.id not in ("stall", "slowdown")]
    assert found == ["hang", "data_loading"]
    assert min(slow.step for slow in summary.slow_steps) >= 10
    assert "hung in step 30" in cli("analyse", "out").stdout
    scalars = EventAccumulator(str(next(Path("out").rglob("events.*")).parent)).Reload()
    assert scalars.Scalars("data_ms/p50")[-1].value >= 19.5
    assert {"step_ms/p99", "throughput/samples_per_second", "memory/host_mb"} <= set(scalars.Tags()["scalars"])


def test_the_profilers_own_pause_is_not_a_slow_step():
    job("monitor/slow_export")
    summary = analyse("out")
    (rank,) = summary.runs[0].ranks
    assert max(stretch.max_us for stretch in rank.stretches) > 1e6
    assert not [slow for slow in summary.slow_steps if 59 <= slow.step <= 63 and slow.duration_us > 1e6]
    assert rank.captures == [(60, 62)]
