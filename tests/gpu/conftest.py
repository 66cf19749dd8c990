"""With GPU_RECORDINGS, as under `make test-gpu`, the tests keep to a time limit and leave their recordings there."""

import os
import re
import time
from pathlib import Path

import pytest
import recordings
import support
import torch

_HAS_GPU = torch.cuda.device_count() > 0
_WHY_NOT = f"needs a CUDA device, and torch {torch.__version__} finds none"
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.skipif(not _HAS_GPU, reason=_WHY_NOT)])
_KEPT_IN = Path(os.environ["GPU_RECORDINGS"]).absolute() if os.environ.get("GPU_RECORDINGS") else None
_DEADLINE = time.monotonic() + float(os.environ.get("GPU_TEST_SECONDS", 430))
# So that one job that hangs leaves time for the others. The doctor takes longest, at about a minute.
_MAX_JOB_SECONDS = 150


@pytest.fixture(params=[CUDA, "stand-in"])
def gpu(request):
    if request.param == "stand-in" and torch.backends.cuda.is_built():
        pytest.skip("the stand-in needs a build of torch without CUDA")
    return request.param


@pytest.fixture(scope="module", params=[CUDA, pytest.param("cpu", marks=pytest.mark.slow)])
def device(request):
    return request.param


@pytest.fixture(scope="module")
def recorded_job(tmp_path_factory):
    """Runs a job in a new folder, once. `NAME-DEVICE` is what its recording is called, here and in tests/recorded."""
    folders = {}

    def run(name, device, script, *arguments):
        if device.startswith("recorded "):
            return recordings.copy_of(f"{name}-{device.removeprefix('recorded ')}", tmp_path_factory)
        if (name, device) not in folders:
            folder = folders[name, device] = tmp_path_factory.mktemp(name)
            try:
                support.job(script, device, *arguments, cwd=folder)
            finally:
                _keep(folder, f"{name}-{device}")
        return folders[name, device]

    return run


@pytest.fixture(autouse=True)
def keeps_its_recordings(request, tmp_path):
    yield
    _keep(tmp_path, re.sub(r"\W+", "-", request.node.name).strip("-"))


def _keep(folder, name):
    if _KEPT_IN:
        recordings.keep(folder, _KEPT_IN / name)


def pytest_configure():
    if _KEPT_IN:
        _KEPT_IN.mkdir(parents=True, exist_ok=True)
        (_KEPT_IN / "results.txt").write_text("")


def pytest_runtest_setup():
    if _KEPT_IN:
        seconds_left = _DEADLINE - time.monotonic()
        if seconds_left <= 0:
            pytest.fail("This test was not run, since the earlier ones have used up the time.", pytrace=False)
        support.job_seconds = min(seconds_left, _MAX_JOB_SECONDS)


def pytest_runtest_logreport(report):
    if _KEPT_IN and (report.when == "call" or not report.passed):
        text = f"{report.outcome} {report.nodeid} in {report.duration:.1f} s\n{report.longreprtext}\n"
        with open(_KEPT_IN / "results.txt", "ab") as results:
            results.write(recordings.without_this_machine(text.encode(errors="replace"), Path.cwd(), is_prose=True))
