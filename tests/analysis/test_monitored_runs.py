"""Findings from the monitor's records, which are worked out so that their answers are known."""

from pathlib import Path

import msgspec
import pytest

from benchmarks.simulated_records import LATE_US, write_job
from profiler import analyse
from profiler.analysis.monitored_run import judge_run
from profiler.records.monitor_record import Histogram, MonitorRecord, SampledPlace, Stall, Stretch, read_monitor_record


def records_of(slow):
    write_job(Path("job"), 16, slow)
    return [read_monitor_record(str(path)) for path in sorted(Path("job").rglob("*.monitor.json"))]


def test_a_late_rank_has_its_line_a_fix_and_a_range():
    write_job(Path("job"), 16, slow=3)
    (finding,) = analyse("job").runs[0].findings
    assert (finding.ranks, finding.where, finding.fix) == ([3], "data.py:12 in decode", "remove_extra_work")
    assert finding.gain_low_us < finding.gain_us <= LATE_US <= finding.gain_high_us


def test_a_rank_that_only_waited_for_a_missing_one_is_named_nowhere():
    run = judge_run("run", [record for record in records_of(slow=3) if record.rank != 3], {0: "running"})
    assert (run.findings, run.missing_ranks) == ([], [3])
    assert "Rank" not in run.verdict


def test_ranks_that_each_run_code_of_their_own_hide_each_other():
    records = records_of(slow=-100)
    for record in records:
        for part in record.arrivals:
            part.places.append(
                SampledPlace(f"job.py:1 in f{record.rank}", f"job.py in f{record.rank}", [], 250_000, 30)
            )
    findings = judge_run("run", records, {}).findings
    assert [finding.ranks for finding in findings] == [[rank] for rank in range(16)]
    assert all(finding.gain_us == 0 and "with the other fixes" in finding.saving for finding in findings)


def test_a_stalls_share_is_of_its_own_ranks_run():
    short = MonitorRecord(run="run", rank=0, host="host", world_size=2, stretches=[Stretch(0, 10, 1e6, 1e5, 0, None)])
    long = msgspec.structs.replace(short, rank=1, stretches=[Stretch(0, 100, 10e6, 1e6, 0, None)])
    long.stalls = {"save": Stall("job.py:1 in save", [], 2, 2e6, [30, 60])}
    (finding,) = judge_run("run", [short, long], {}).findings
    assert (finding.ranks, finding.share) == ([1], pytest.approx(0.2))


@pytest.mark.parametrize(("has_data_loader", "fix"), [(True, "loader_workers"), (False, "prefetch")])
def test_the_fix_for_a_wait_for_data_depends_on_what_loads_it(has_data_loader, fix):
    timers = {"step": Histogram(100, 10e6, 1e5), "data": Histogram(100, 5e6, 5e4)}
    record = MonitorRecord(run="run", rank=0, host="host", timers=timers, has_data_loader=has_data_loader)
    (finding,) = judge_run("run", [record], {}).findings
    assert (finding.id, finding.fix) == ("data_loading", fix) and "rank" not in finding.message.lower()
