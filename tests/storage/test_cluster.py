"""Object storage and Dask, both on loopback."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from built_traces import write_job
from object_store import KEY, SECRET
from support import cli, job, job_file, serving, shown, states, wait_for

from profiler import analyse
from profiler.common.urls import without_secrets

pytestmark = pytest.mark.slow


def staged_files():
    return [path for path in Path("staging").rglob("*") if path.is_file()]


def test_uploads_survive_an_outage_and_every_command_reads_them(bucket):
    with serving() as start:
        process = start([job_file("cluster/uploads_through_an_outage")], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        wait_for(lambda: bucket.dropped >= 2)
        assert [path for path in staged_files() if path.name.endswith(".gz")]
        os.unlink("outage")
        result = subprocess.CompletedProcess([], 0, *process.communicate())
    assert states(result) == ["published"] * 3, result.stderr
    assert not [path for path in staged_files() if "monitor" not in path.parts]
    printed = cli("analyse", "s3://bucket/job", "--json").stdout
    summary = json.loads(printed)
    assert [capture["ranks"][0]["trace"] for capture in summary["captures"]] == [
        capture["paths"][0] for capture in shown(result)[1:]
    ]
    assert len(summary["runs"]) == 1
    assert (
        "the usual step takes"
        in cli("diff", *(os.path.dirname(capture["paths"][0]) for capture in shown(result)[1:])).stdout
    )
    cli("report", "s3://bucket/job", "-o", "report.html")
    assert 'id="timeline/1/0"' in Path("report.html").read_text()
    assert KEY not in result.stderr + printed
    assert SECRET not in result.stderr + printed


def test_the_local_copy_stays_through_an_outage_that_lasts(bucket):
    result = job("cluster/lasting_outage")
    assert "no-such-bucket/x' cannot be written" in result.stderr
    assert (states(result), Path(shown(result)[0]["paths"][0]).exists()) == (["failed"], True)
    assert not [path for path in staged_files() if SECRET.encode() in path.read_bytes()]
    os.unlink("outage")
    assert cli("recover", "staging").stdout.startswith("s3://bucket/job/")
    summary = json.loads(cli("analyse", "s3://bucket/job", "--json").stdout)
    assert (len(summary["captures"][0]["ranks"][0]["steps"]), len(summary["runs"])) == (3, 1)
    assert "Nothing is left" in cli("recover", "staging").stderr


def test_a_chained_url_is_written_and_read_through_fsspec(bucket):
    assert shown(job("cluster/chained_url"))[0]["paths"][0].startswith("simplecache::s3://bucket/chained/")
    for url in ("s3://bucket/chained", "simplecache::s3://bucket/chained"):
        assert len(json.loads(cli("analyse", url, "--json").stdout)["captures"][0]["ranks"][0]["steps"]) == 3
    assert os.listdir() == []


def test_retries_are_bounded_and_a_wrong_copy_does_not_count(monkeypatch):
    from profiler import ProfilerError
    from profiler.worker import delivery

    pauses = []
    monkeypatch.setattr(delivery.time, "sleep", pauses.append)
    monkeypatch.setattr(delivery, "_digest", lambda path: b"something else")
    Path("trace").write_text("x")
    with pytest.raises(ProfilerError, match="differs from the original"):
        delivery.deliver(Path("trace"), "memory://bucket/trace")
    assert tuple(pauses) == delivery.RETRY_SECONDS


def test_secrets_are_taken_out_of_errors(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", KEY)
    assert (
        without_secrets(f"key {KEY} at ftp://me:pw@host/x?Signature=abc failed")
        == "key *** at ftp://***@host/x?*** failed"
    )


def test_dask_gives_the_same_result_with_a_worker_killed():
    from distributed import LocalCluster, WorkerPlugin

    class DieOnce(WorkerPlugin):
        """The first worker to finish a trace is killed, holding its result and its share of the rest."""

        def transition(self, key, start, finish, **_):
            if finish == "memory":
                with contextlib.suppress(FileExistsError), open(marker, "x"):
                    os.kill(os.getpid(), signal.SIGKILL)

    marker, folder = os.path.abspath("killed"), write_job("job", ranks=12, slow=7).absolute()
    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            worker_dashboard_address="127.0.0.1:0",
        ) as cluster,
        cluster.get_client() as client,
    ):
        client.register_plugin(DieOnce())
        on_cluster = cli("analyse", folder, "--json", "--scheduler", cluster.scheduler_address).stdout
    assert os.path.exists(marker)
    assert on_cluster == cli("analyse", folder, "--json").stdout
    assert [7] in [finding.ranks for finding in analyse(folder).captures[0].findings]


def test_a_dask_cluster_that_loses_its_last_worker_is_an_error():
    from distributed import LocalCluster

    folder, addresses = write_job("job", ranks=150).absolute(), {"worker_dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(
            n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, **addresses
        ) as cluster,
        serving() as start,
    ):
        command = start(
            ["-m", "profiler", "analyse", folder, "--scheduler", cluster.scheduler_address], stderr=subprocess.PIPE
        )
        wait_for(lambda: cluster.scheduler.tasks)
        cluster.scale(0)
        assert "has had no worker" in command.stderr.read()
