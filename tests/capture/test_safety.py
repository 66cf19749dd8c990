"""Each mishap in a real process: its exit status, its message and its files."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import torch
from helpers import helpers_of
from support import (
    cli,
    job,
    job_file,
    load,
    manifests,
    names,
    python,
    serving,
    shown,
    states,
    steps_in,
    torchrun,
    traces,
    wait_for,
)

from profiler.capture.private.exit_and_fork import ended_note
from profiler.common.stacks import Location

ENDINGS = {
    "stop": (0, ""),
    "exit": (7, ""),
    "exception": (1, "KeyError: 'mine'"),
    "ctrl-c": (-signal.SIGINT, "KeyboardInterrupt"),
    "sigterm": (-signal.SIGTERM, ""),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_job_that_ends_inside_a_window_keeps_it(ending):
    status, message = ENDINGS[ending]
    result = job("safety/ends_inside_a_window", ending, status=status)
    assert message in result.stderr
    assert "is partial" in result.stderr
    assert "profiler/capture" not in result.stderr
    (trace,), (manifest,) = traces(), manifests()
    assert names(trace).count("aten::linear") == 3
    assert manifest["partial"]
    assert (manifest["steps"], manifest["unfinished_step"]) == ([2, 3], 4)


@pytest.mark.parametrize(("file", "stored_name"), [("/job/train.py", "train.py"), ("/job/tr\udcffin.py", "tr?in.py")])
def test_a_failure_has_the_users_innermost_line_as_its_location(file, stored_name):
    with pytest.raises(ValueError) as raised:
        exec(compile("import json\njson.loads('')", file, "exec"), {})
    failure = ended_note("", raised.value, 0, True).failure
    assert failure.where == f"{stored_name}:2 in <module>"
    assert failure.location == Location(f"/job/{stored_name}", 2, "<module>")


def test_a_failure_without_a_traceback_has_no_location():
    failure = ended_note("", SystemExit(3), 0, True).failure
    assert (failure.error, failure.where, failure.location) == ("SystemExit", None, None)


def test_the_users_sigterm_handler_still_decides():
    result = job("safety/own_sigterm_handler", status=42)
    assert result.stdout.count("mine ran") == 1
    assert states(result) == ["partial", "published"]
    assert len(traces()) == 3


def test_sigterm_still_ends_a_job_that_is_stuck_in_native_code():
    result = job("safety/stuck_in_native_code", status=-signal.SIGTERM)
    assert "stuck in native code" in result.stderr


def test_signals_during_the_export_lose_nothing():
    job("safety/signals_during_export", status=-signal.SIGTERM)
    assert [steps_in(trace) for trace in traces()] == [[2, 3, 4]] * 3


def test_a_job_that_never_reaches_its_window_says_so():
    result = job("safety/window_never_reached")
    for words in (
        "stopped at step 3, before its window at step 10",
        "stopped at step 9",
        "before any work of step 10",
        "started at step 50",
    ):
        assert words in result.stderr
    assert os.listdir("out") == []


def test_results_are_bit_for_bit_the_same():
    job("safety/same_results")
    assert len(traces()) == 2


def test_a_fault_is_logged_once_and_later_captures_work_or_strict_raises():
    result = job("safety/failing_export", status=1)
    relaxed, strict = result.stderr.split("strict\n", 1)
    assert relaxed.count("kineto broke") == 1
    assert states(result) == ["failed", "failed", "published"]
    assert "kineto broke" in shown(result)[0]["error"]
    assert "ProfilerError: The capture at step 2 failed" in strict
    assert [manifest["steps"] for manifest in manifests()] == [[5]]


def test_another_profiler_keeps_its_results_and_we_keep_ours():
    result = job("safety/another_profiler")
    assert states(result) == ["partial", "published", "skipped", "skipped", "partial", "published"]
    assert "another profiler" in result.stderr
    assert "aten::linear" in Path("warming.json").read_text()
    assert steps_in(traces()[-1]) == [52, 53, 54]


def test_a_profiler_on_another_thread_that_we_cannot_make_way_for():
    result = job("safety/no_time_to_make_way")
    # Older releases refuse the second profiler, and leave the first alone.
    assert states(result) == ["failed" if "theirs ran" in result.stdout else "partial", "published"]
    assert names(traces()[-1]).count("aten::linear") == 3


def test_a_range_may_span_captures():
    result = job(
        "safety/range_across_captures",
        fresh=True,
        env={"MALLOC_MMAP_THRESHOLD_": "4096"},  # Freed memory is unmapped, so a late write would crash.
    )
    assert states(result) == ["published"] * 20
    assert {"long", "ours"} <= set(names(traces()[0]))


@pytest.mark.slow
def test_a_collective_may_be_in_flight_when_a_window_ends():
    python(*torchrun(2), job_file("safety/collective_in_flight"), env={"MALLOC_MMAP_THRESHOLD_": "4096"})
    assert [steps_in(trace) for trace in traces()] == [[step] for step in range(0, 24, 3) for _ in range(2)]
    assert [names(trace).count("aten::linear") for trace in traces()] == [1] * 16


@pytest.mark.skipif(torch.__version__ < "2.9", reason="gloo has no flight recorder")
def test_on_an_unchecked_torch_a_collective_in_flight_is_awaited_or_the_capture_given_up():
    result = job("safety/unchecked_torch", ranks=2, env={"MALLOC_MMAP_THRESHOLD_": "4096"})
    assert states(result) == ["published", "failed", "skipped"]
    assert "could crash the job, and one was running" in shown(result)[1]["error"]


def test_on_an_unchecked_torch_nothing_is_captured_where_collectives_cannot_be_seen():
    result = job("safety/unchecked_torch", ranks=2, env={"TORCH_FR_BUFFER_SIZE": "0"})
    assert states(result) == ["skipped"] * 3
    assert "TORCH_FR_BUFFER_SIZE=2000" in result.stderr


def test_other_threads():
    result = job("safety/other_threads", status=3)
    assert states(result) == ["published", "partial", "published", "partial", "partial"]
    assert all("aten::linear" in names(trace) for trace in traces())
    assert "only the work of the thread that began it" in result.stderr
    assert "could not stop the recording from this thread" in result.stderr


def test_a_restart_from_another_thread_does_not_orphan_the_open_capture():
    result = job("safety/restart_from_another_thread")
    assert [state for state in states(result) if state != "missed"] == ["partial", "published", "partial"]
    assert len(traces()) == 3


def test_forks_and_loader_workers_born_inside_a_window():
    result = job("safety/forks_and_loader_workers")
    assert states(result) == ["published"]
    assert [steps_in(trace) for trace in traces()] == [[2, 3, 4]]


def test_whatever_torch_writes_is_published_as_json():
    shutil.copy(job_file("safety/clamp_to_infinity"), 'we"ird.py')
    job("safety/awkward_names")
    (trace,) = traces()
    assert {'Za"b', 'f({"a": "b", "c": "d"})', 'ends"', "训练\\", "keywords"} <= set(names(trace))
    # Newer releases write an apostrophe for a quote in a source path.
    assert any('we"ird.py' in name or "we'ird.py" in name for name in names(trace))
    assert load(trace)["note"] == 'un"balanced'
    repairs = manifests()[0]["repairs"]
    assert repairs["names"] == 4
    assert repairs["quotes"] >= 1
    assert "dropped_events" not in repairs


def test_a_range_can_be_scripted_and_compiled_inside_a_window():
    job("safety/scripted_and_compiled_range")
    assert "训练" in names(traces()[0])


def test_a_vanished_folder_loses_nothing():
    result = job("safety/vanished_folder")
    assert states(result) == ["published"] * 2
    assert [steps_in(trace) for trace in traces()] == [[2, 3, 4]]


def test_when_save_path_takes_nothing_the_export_waits_in_staging():
    result = job("safety/save_path_becomes_a_file")
    assert states(result) == ["failed"]
    assert "profiler recover" in result.stderr
    assert Path(shown(result)[0]["paths"][0]).exists()
    os.unlink("out")
    cli("recover", "out")
    assert [steps_in(trace) for trace in traces()] == [[2, 3, 4]]


def test_an_export_cut_by_a_full_disk_keeps_what_was_written():
    result = job("safety/full_disk")
    assert states(result) == ["partial", "published"]
    assert "cut short" in result.stderr
    assert 0 < names(traces()[0]).count("aten::linear") < 300


def test_a_killed_worker_is_replaced():
    assert states(job("safety/worker_fault", "killed-once")) == ["published"]


@pytest.mark.parametrize(("fault", "message"), [("always-killed", "killed by signal 9"), ("paused", "stop_timeout")])
def test_recover_finishes_what_the_worker_could_not(fault, message):
    result = job("safety/worker_fault", fault)
    assert states(result) == ["failed"]
    assert message in result.stderr
    assert "profiler recover" in result.stderr
    assert cli("recover", "out").stdout.strip() == str(traces()[0].absolute())
    assert steps_in(traces()[0]) == [2, 3, 4]
    assert "Nothing is left" in cli("recover", "out").stderr


def test_the_worker_of_a_killed_job_finishes_and_ends():
    with serving() as start:
        process = start([job_file("safety/waits_to_be_killed")], stdout=subprocess.PIPE)
        process.stdout.readline()
        (worker,) = helpers_of(process.pid, "worker")
        worker.resume(), process.kill()
        wait_for(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    assert [steps_in(trace) for trace in traces()] == [[1], [4]]


@pytest.mark.slow
def test_memory_and_disk_are_flat_over_200_captures():
    Path("out/earlier_step00000001").mkdir(parents=True)
    Path("out/earlier_step00000001/rank00000.pt.trace.json.gz").write_text("not ours")
    result = job("safety/many_captures")
    assert states(result) == ["published"] * 200
    assert [manifest["steps"] for manifest in manifests()] == [[394], [396], [398]]
    assert len(traces()) == 4
    assert len(list(Path("out").rglob("notes.txt"))) == 1


def test_the_backlog_is_bounded():
    result = job("safety/backlog")
    assert states(result) == ["published", "skipped", "skipped", "published"]
    assert result.stderr.count("max_backlog_mb") == 1


def test_failed_exports_count_as_backlog_and_do_not_stop_the_publisher():
    result = job("safety/worker_cannot_start")
    assert states(result) == ["failed", "failed", "skipped"]
    assert "could not be started" in shown(result)[1]["error"]


def test_step_inside_compiled_code_counts_and_never_recompiles():
    result = job("safety/step_in_compiled_code")
    assert states(result) == ["published"]
    assert steps_in(traces()[0]) == [6, 7]


def test_a_collection_while_a_stack_is_read_does_not_crash_the_job():
    assert job("safety/sampled_during_collections", fresh=True).returncode == 0
