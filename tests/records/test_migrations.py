"""The files of each release open, and give the same answer. tests/stored/write_runs.py wrote them."""

import json
import pickle
import shutil

import msgspec
import pytest
from support import ROOT, cli, python

from profiler import ProfilerError, analyse
from profiler.analysis.monitored_run import judge_run
from profiler.bench import latency_stats
from profiler.records.manifest import read_manifest
from profiler.records.monitor_record import FORMAT_VERSION, GC_STALL, read_monitor_record

RELEASES = {folder.name: folder for folder in sorted((ROOT / "tests" / "stored").glob("*/*.*.*")) if folder.is_dir()}
# The first release's monitor noted neither stalls nor how a job had ended.
SINCE_STALLS = [release for release in RELEASES if release != "0.1.0"]


def copy_of(release, ending):
    return shutil.copytree(RELEASES[release] / ending, ending)


def record_of(release, ending):
    return read_monitor_record(str(next((RELEASES[release] / ending).rglob("*.monitor.json"))))


def test_the_present_format_has_stored_files():
    assert {int(folder.parent.name) for folder in RELEASES.values()} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("keeps_trace", [True, False])
def test_a_capture_opens_with_or_without_its_trace(release, keeps_trace, tmp_path):
    folder = tmp_path / copy_of(release, "finished")
    if not keeps_trace:
        next(folder.rglob("*.trace.json.gz")).unlink()
    (capture,) = analyse(folder).captures
    (rank,) = capture.ranks
    assert [step.step for step in rank.steps] == read_manifest(next(folder.rglob("*.manifest.json"))).steps == [2, 3]
    assert sum(part.time_us for part in capture.critical_path) == pytest.approx(capture.step_us, rel=1e-3)
    assert capture.step_us > 20_000
    has_only_totals = release == "0.1.0" and not keeps_trace
    assert any("earlier release" in warning for warning in capture.warnings) == has_only_totals
    assert ("python" in [finding.id for finding in capture.findings]) != has_only_totals


@pytest.mark.parametrize("release", RELEASES)
def test_the_monitors_figures_open(release):
    (rank,) = analyse(copy_of(release, "finished")).runs[0].ranks
    assert {50, 70, 90, 110, 130} <= {slow.step for slow in rank.slow_steps}
    assert rank.captures == [(2, 4)]
    assert json.loads(cli("status", "finished", "--json").stdout)["ranks"][0]["state"] == "finished"


@pytest.mark.parametrize("release", SINCE_STALLS)
@pytest.mark.parametrize("ending", ["finished", "failed", "killed"])
def test_a_run_keeps_its_ending_its_stalls_and_its_wall_clock(release, ending):
    (run,) = analyse(copy_of(release, ending)).runs
    assert run.state == ending
    assert {finding.fix: finding.where for finding in run.findings if finding.id == "stall"} == {
        "freeze_gc": "write_runs.py:35 in collect",
        "look_into_stall": "write_runs.py:30 in save",
    }
    assert run.wall_clock.seconds_in("training", "lost") > 150 * 0.02 * 0.9


@pytest.mark.parametrize("release", SINCE_STALLS)
def test_what_version_1_said_in_words_becomes_data(release):
    killed = record_of(release, "killed")
    failed = record_of(release, "failed")
    assert (killed.format_version, killed.ending, killed.got_sigterm) == (FORMAT_VERSION, "killed", True)
    assert (failed.ending, failed.got_sigterm) == ("failed", False)
    assert failed.stalls[GC_STALL].where == "write_runs.py:35 in collect"
    if release != "0.4.0":
        (unsampled,) = [part for part in failed.spent.parts if part.is_before_line]
        assert unsampled.where == "before write_runs.py:39 in <module>"


@pytest.mark.parametrize("release", RELEASES)
def test_an_upgraded_record_is_not_upgraded_again(release, tmp_path):
    record = record_of(release, "killed")
    path = tmp_path / "rank00000.monitor.json"
    path.write_bytes(msgspec.json.encode(record))
    assert read_monitor_record(str(path)) == record


def write_version_1(folder, **fields):
    path = folder / "rank00000.monitor.json"
    path.write_text(json.dumps({"format_version": 1, "run": "run", "rank": 0, "host": "host", **fields}))
    return str(path)


def test_memory_growth_is_found_in_the_chart_of_an_older_record(tmp_path):
    stretches = [[step, 1, 6e6, 6e6, 10**9 + step * 10**7, None] for step in range(100)]
    record = read_monitor_record(write_version_1(tmp_path, stretches=stretches, spare_host_bytes=18 * 10**9))
    verdict = judge_run("run", [record], {0: "finished"}).verdict
    assert verdict.endswith("by 100 MB a minute. At that rate it would run out in 3 hours.")


def test_faulthandlers_dump_beside_an_older_record_is_a_hang(tmp_path):
    (tmp_path / "rank00000.stuck.txt").write_text(
        "Thread 0x0000000000000007 (most recent call first):\n"
        '  File "/job/other.py", line 1 in wait\n\n'
        "Thread 0x000000000000002a (most recent call first):\n"
        '  File "/job/caf\\xe9.py", line 12 in solve\n'
        '  File "/job/train.py", line 30 in main\n'
    )
    (hang,) = read_monitor_record(write_version_1(tmp_path, thread=42, step=9, written_at=1000.0)).hangs
    assert (hang.step, hang.state, hang.stack) == (9, "native", ["train.py:30 in main", "café.py:12 in solve"])


def test_a_record_of_a_later_format_asks_for_an_upgrade(tmp_path):
    path = tmp_path / "rank00000.monitor.json"
    path.write_text(json.dumps({"format_version": FORMAT_VERSION + 1, "run": "run", "rank": 0, "host": "host"}))
    with pytest.raises(ProfilerError, match="Upgrade step-profiler"):
        read_monitor_record(str(path))


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_objects_load(release):
    pickled = pickle.loads((RELEASES[release] / "objects.pickle").read_bytes())
    assert [capture.steps for capture in pickle.loads(pickled["captures"])] == [[2, 3]]
    assert pickle.loads(pickled["measurement"]).runs > 0
    assert list(pickle.loads(pickled["comparison"]).results) == ["one", "other"]
    assert pickle.loads(pickled["latency"]) == latency_stats([1.0, 2.0])
    assert all(isinstance(error, ProfilerError) for error in pickle.loads(pickled["errors"]))
    # 0.5 changed the order of the answer's fields, by which they are pickled.
    if release not in ("0.1.0", "0.4.0"):
        summary = pickle.loads(pickled["summary"])
        again = analyse(copy_of(release, "finished"))
        assert [(finding.id, finding.where) for finding in summary.runs[0].findings] == [
            (finding.id, finding.where) for finding in again.runs[0].findings
        ]
        assert msgspec.json.decode(msgspec.json.encode(summary))["captures"][0]["ranks"][0]["steps"][0]["step"] == 2
        assert pickle.loads(pickled["recording"]).summary.captures[0].ranks[0].operators


def test_an_old_module_path_loads_before_the_package_has_been_imported():
    pickled = RELEASES["0.5.0"] / "objects.pickle"
    code = f"import pickle; print(type(pickle.loads(pickle.load(open({str(pickled)!r}, 'rb'))['errors'])[1]).__name__)"
    assert python("-c", code, fresh=True).stdout.strip() == "ConfigError"
