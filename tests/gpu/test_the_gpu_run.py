"""What `make test-gpu` leaves behind, and that it keeps to its time. The stand-in takes the GPU's place."""

import gzip
import socket
import sys
from pathlib import Path

import pytest
import torch
from recordings import without_this_machine
from support import ROOT, cli, python

from profiler import analyse

pytestmark = pytest.mark.skipif(torch.backends.cuda.is_built(), reason="the stand-in needs a build without CUDA")


def run_tests(chosen, status, **variables):
    arguments = ["-m", "pytest", ROOT / "tests" / "gpu", "-p", "no:cacheprovider", "-k", f"stand-in and ({chosen})"]
    python(*arguments, status=status, env={"GPU_RECORDINGS": "kept", **variables})
    return Path("kept/results.txt").read_text()


@pytest.mark.slow
def test_it_leaves_traces_and_journals_that_open_and_name_neither_host_nor_paths():
    assert run_tests("runs_out or without_host_activity", status=0).count("passed ") == 2
    files = [path for path in Path("kept").rglob("*") if path.is_file()]
    contents = b"\n".join(
        gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes() for path in files
    )
    secrets = [str(ROOT), sys.prefix, str(Path.cwd().parent), f'"{socket.gethostname()}"']
    assert [secret for secret in secrets if secret.encode() in contents] == []
    (traced,) = Path("kept").glob("*without_host_activity*")
    assert [step.step for step in analyse(traced / "out").captures[0].ranks[0].steps] == [2, 3, 4]
    (journal,) = Path("kept").glob("*runs_out*/journals/*.journal")
    cli("recover", journal.parent)
    assert analyse(".").runs[0].findings[0].id == "out_of_memory"


@pytest.mark.slow
def test_a_job_that_outlasts_the_time_is_ended_and_the_rest_are_told_as_not_run():
    # Each of the first two waits for three seconds, for a device that never finishes.
    results = run_tests("never_finishes or device_error", status=1, GPU_TEST_SECONDS="3")
    assert results.count("failed tests/") == 3
    assert "This test was not run" in results


@pytest.mark.parametrize("host", ["cuda", "node-17.example.org"])
def test_a_hosts_name_is_taken_out_and_nothing_else(monkeypatch, host):
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    text = (
        f'{{"host_name": "{host}", "device": "cuda", "file": "{ROOT}/tests/a.py", "in": "/job/7/out", "b": "/job/77"}}'
    )
    hidden = "h" * len(host)
    wanted = (
        f'{{"host_name": "{hidden}", "device": "cuda", "file": "/project/tests/a.py", "in": "./out", "b": "/tmp/77"}}'
    )
    assert without_this_machine(text.encode(), Path("/job/7")).decode() == wanted
    assert len(without_this_machine(text.encode(), Path("/job/7"), keeps_length=True)) == len(text)
