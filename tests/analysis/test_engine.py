"""The table of fixes, and how a run's findings and those of its capture come together."""

import re
from typing import get_args

import pytest
from built_traces import write_job
from msgspec.structs import replace
from support import ROOT

from profiler import analyse
from profiler.analysis.findings import engine
from profiler.analysis.findings.fixes import FIXES, define_fix, fix_for
from profiler.analysis.ids import FindingId, FixId
from profiler.analysis.monitored_run import judge_run
from profiler.analysis.summary import CaptureSummary, Finding
from profiler.common.stacks import Location
from profiler.records.compile_history import CompiledFunction, CompileHistory
from profiler.records.memory import Growth, MemoryHistory
from profiler.records.monitor_record import Histogram, MonitorRecord, Stretch
from profiler.report.terminal import unreported

ENCODE = Location("/job/data.py", 3, "encode")
DECODE = Location("/job/data.py", 12, "decode")


def record_with(**timers):
    """A run of 100 steps in 10 s."""
    steps = {"step": Histogram(100, 10e6, 1e5)}
    stretches = [Stretch(0, 100, 10e6, 1e5, 0, None)]
    return MonitorRecord(run="run", rank=0, host="host", timers=steps | timers, stretches=stretches)


def capture_with(**fields):
    finding = Finding(ranks=[0], share=0.5, gain_us=4e4, gain_high_us=5e4, message="Captured.", advice="", **fields)
    return CaptureSummary(name="capture", findings=[finding], ranks=[])


def test_each_id_of_a_fix_has_one_row():
    assert sorted(FIXES) == sorted(get_args(FixId))
    with pytest.raises(ValueError, match="defined twice"):
        define_fix("compile", "Another text.")


def test_each_cost_has_a_fix_for_each_of_its_causes():
    assert all(fix_for("cause", cause).kept.likely < 1 for kind in engine.COSTS for cause in kind.causes)


def test_the_docs_name_each_finding():
    docs = " ".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert set(get_args(FindingId)) - set(re.findall(r"`(\w+)`", docs)) == set()


def test_a_captures_wait_for_data_leaves_the_monitors_first_batches():
    (capture,) = analyse(write_job("job", ranks=1, slow=0)).captures
    assert [finding.fix for finding in capture.findings] == ["loader_workers"]
    record = record_with(first_batch=Histogram(5, 3e6, 6e5))
    (finding,) = judge_run("run", [record], {}, captures=[capture]).findings
    assert (finding.id, finding.fix) == ("data_loading", "persistent_workers")
    assert unreported([finding], capture.findings) == [finding]


def test_a_capture_of_an_epochs_start_stands_for_the_monitors_first_batches():
    capture = capture_with(id="data_loading", fix="persistent_workers")
    run = judge_run("run", [record_with(first_batch=Histogram(5, 3e6, 6e5))], {}, captures=[capture])
    assert (run.findings, run.verdict) == (capture.findings, "Captured.")
    assert unreported(run.findings, capture.findings) == []


def test_a_capture_has_the_say_on_the_usual_wait_for_data():
    """The monitor would advise more workers, which the capture has seen not to help."""
    capture = capture_with(id="data_loading", fix="faster_samples", where="data.py:12 in decode", location=DECODE)
    run = judge_run("run", [record_with(data=Histogram(100, 5e6, 5e4))], {}, captures=[capture])
    assert run.findings == capture.findings


def test_a_capture_of_an_epochs_start_leaves_the_monitors_steady_wait():
    capture = capture_with(id="data_loading", fix="persistent_workers")
    record = record_with(data=Histogram(100, 5e6, 5e4), first_batch=Histogram(5, 3e6, 6e5))
    findings = judge_run("run", [record], {}, captures=[capture]).findings
    assert [(finding.fix, finding.message == "Captured.") for finding in findings] == [
        ("loader_workers", False),
        ("persistent_workers", True),
    ]


def test_the_terminal_tells_once_what_an_earlier_capture_has_too():
    earlier = capture_with(id="data_loading", fix="loader_workers", where="data.py:12 in decode", location=DECODE)
    later = CaptureSummary(name="later", ranks=[])
    run = judge_run("run", [record_with(data=Histogram(100, 5e6, 5e4))], {}, captures=[earlier, later])
    assert run.findings[0].where is None
    assert unreported(run.findings, earlier.findings) == []


@pytest.mark.parametrize("has_hit_limit", [False, True])
@pytest.mark.parametrize(
    ("fix", "location", "is_same"),
    [("dynamic_shapes", ENCODE, True), ("dynamic_shapes", DECODE, False), ("warm_up", None, False)],
)
def test_recompiles_are_only_the_same_in_the_same_function(fix, location, is_same, has_hit_limit):
    function = CompiledFunction(0, "data.py:3 in encode", 5, 4e6, has_hit_limit=has_hit_limit, location=ENCODE)
    record = replace(record_with(), compiled=CompileHistory([function]))
    capture = capture_with(id="recompile", fix=fix, location=location)
    (finding,) = judge_run("run", [record], {}, captures=[capture]).findings
    assert (finding.location, finding.message == "Captured.") == (ENCODE, is_same)


@pytest.mark.parametrize(
    ("location", "is_same"),
    [
        (Location("data.py", None, "decode"), True),
        (Location("/job/data.py", 13, "<listcomp>"), True),
        (Location("/env/site-packages/library/trainer.py", 9, "save"), True),
        (None, True),
        (ENCODE, False),
    ],
)
def test_extra_work_is_only_another_problem_in_another_of_the_users_functions(location, is_same):
    (monitored,) = capture_with(id="straggler", fix="remove_extra_work", location=DECODE).findings
    (captured,) = capture_with(id="straggler", fix="remove_extra_work", location=location).findings
    assert monitored.is_same_as(captured) == is_same


def test_a_snapshot_does_not_hide_that_the_run_ran_out_of_memory():
    finding = Finding(id="out_of_memory", fix="hold_less", ranks=[0], share=0, message="", advice="")
    assert unreported([finding], [finding]) == [finding]


def test_a_leak_gets_its_line_from_the_capture_and_keeps_its_own_figures():
    record = replace(record_with(), memory=MemoryHistory(growth=[Growth("process", 1e7, [10**9, 2 * 10**9])]))
    capture = capture_with(id="memory_growth", fix="release_tensors", where="data.py:12 in decode", location=DECODE)
    (finding,) = judge_run("run", [record], {}, captures=[capture]).findings
    assert (finding.location, finding.cause) == (DECODE, "process")
    assert "made at data.py:12 in decode" in finding.evidence[0]
    assert unreported([finding], capture.findings) == [finding]
