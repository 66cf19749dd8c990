"""SIGTERM ends a job just as it would have without us, and keeps what can be kept."""

import json
import signal

import pytest
from support import job, names, traces


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sigterm")
    result = job("safety/sigterm_whatever_it_does", cwd=folder)
    return folder, json.loads(result.stdout), result.stderr


@pytest.mark.parametrize("name", ["terminate_and_hold_the_gil", "beside_asyncio", "off_the_main_thread"])
def test_inside_a_window_it_ends_a_job_that_holds_the_gil(launch, name):
    assert launch[1][name] == -signal.SIGTERM
    assert launch[2].count("an open capture is lost") == 3


@pytest.mark.parametrize("name", ["twice", "second_profiler", "record"])
def test_the_open_capture_is_kept(launch, name):
    (trace,) = traces(launch[0] / name / "out")
    assert (launch[1][name], "aten::linear" in names(trace)) == (-signal.SIGTERM, True)


@pytest.mark.parametrize("name", ["no_window", "removes_our_handler", "faulthandler before", "faulthandler inside"])
def test_the_jobs_own_settings_stand(launch, name):
    assert launch[1][name] == 0, launch[2]


def test_a_handler_that_passes_it_on_still_ends_the_job(launch):
    assert launch[1]["faulthandler inside chained"] == -signal.SIGTERM
    assert "scenario" in (launch[0] / "faulthandler inside chained" / "stacks").read_text()


def test_a_log_that_nobody_reads_does_not_keep_the_job_alive(launch):
    assert launch[1]["log_is_stalled"] == -signal.SIGTERM
