"""A comparison leaves the user's files as they were, and shows none of their secrets."""

import os
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli, job_file, serving, wait_for

from profiler.bench.jobs.launch import hide_secrets
from profiler.records.kept_files import KeptFiles

WRITES = f"{sys.executable} {job_file('comparison/writes')}"
FILES = ("last.pt", "best.pt", "scripted.pt", "model.safetensors", "train.log", "state.json")
FILES += ("../outside.npy", "../tokenizer.json", "../vocab.json", "changed-unseen-and-then-moved")


@pytest.fixture
def project(monkeypatch):
    """Returns a function that reads all that was there at first."""
    for folder in ("project/old_checkpoints/100", "project/run"):
        os.makedirs(folder)
    monkeypatch.chdir("project")
    paths = [*map(Path, (*FILES, "old_checkpoints/100/model.pt", "run/notes.txt"))]
    for path in paths:
        path.write_text(f"the real {path}")
    Path("last.pt").chmod(0o640)
    os.symlink("best.pt", "best-through-a-link.pt")
    with sqlite3.connect("runs.db") as database:
        database.execute("create table runs (number)")
    paths.append(Path("runs.db"))

    def read():
        stats = {path: path.stat() for path in paths if path.exists()}
        return {path: (path.read_bytes(), stat.st_mode, stat.st_mtime_ns) for path, stat in stats.items()}

    return read


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_files_are_as_they_were_however_the_comparison_is_ended(project, number):
    before = project()
    with serving() as start:
        process = start(
            ["-m", "profiler", "compare", *["--command", WRITES] * 2],
            stderr=subprocess.PIPE,
            env={**os.environ, "WANDB_MODE": "online", "EXPECTED_MODE": "offline"},
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        wait_for(lambda: len(list(Path().glob("pid*"))) == 2)
        assert not [path for path in map(Path, FILES) if project()[path] == before[path]]
        process.send_signal(number)
        told = process.stderr.read()  # It ends once the files are back.
    assert project() == before
    assert not Path("run.bak").exists()
    assert os.readlink("best-through-a-link.pt") == "best.pt"
    assert not list(Path(os.environ["TMPDIR"]).glob("compare-files-*"))
    if number == signal.SIGINT:
        restored, _, new = told.partition("The jobs left these new files:\n")
        assert "logs/" in new.split() and "events" not in new
        assert "  last.pt\n" in restored and "warning" not in told


def test_writes_can_be_allowed(project):
    before = project()
    with serving() as start:
        arguments = ["-m", "profiler", "compare", "--allow-writes", *["--command", WRITES] * 2]
        environment = {**os.environ, "WANDB_MODE": "dryrun", "EXPECTED_MODE": "dryrun"}
        process = start(arguments, stderr=subprocess.PIPE, env=environment)
        wait_for(lambda: list(Path().glob("pid*")))
        process.terminate()
        assert "is written" in process.stderr.read()
    assert project()[Path("train.log")][0].startswith(before[Path("train.log")][0] + b"a step")


def test_a_failing_job_shows_no_secret_and_what_could_not_be_kept_is_named():
    Path("results.csv").write_text("mine")
    text = "API_KEY=opensesame1; echo lost > results.csv; echo the key is $API_KEY; exit 3"
    told = cli("compare", "--command", text, "--command", text, status=2).stderr
    assert "opensesame1" not in told and "the key is ***" in told
    assert "so they are not put back:\n  results.csv" in told
    assert Path(told.partition("comparison is in ")[2].split()[0], "results.csv").read_text() == "mine"


def test_a_command_that_would_shut_the_comparison_out_is_refused():
    refused = cli("compare", *["--command", "PYTHONPATH=src touch ran"] * 2, status=2)
    assert "PYTHONPATH=src:$PYTHONPATH" in refused.stderr and not Path("ran").exists()


def test_a_copy_is_not_lost_when_it_cannot_be_put_back():
    os.mkdir("kept"), os.mkdir("data"), Path("data/file").write_text("mine")
    kept = KeptFiles(os.path.abspath("kept"))
    kept.keep(os.path.abspath("data/file"))
    os.rename("data", "moved"), Path("data").touch()
    (entry,) = kept.put_back()
    assert Path(entry.content).read_text() == "mine"


@pytest.mark.parametrize(
    "command",
    [
        "HF_TOKEN={} python train.py",
        "export AWS_SECRET_ACCESS_KEY='{}'; python train.py",
        'python train.py --wandb-api-key "a {} b" --lr 1',
        "python train.py --password={}",
        "python train.py --hub_token {}",
        "python train.py +logger.wandb.api_key={}",
        "python train.py --db postgres://me:{}@db/runs",
        "python train.py --data 'https://store/shard?sig={}&v=1'",
        "curl -H 'Authorization: Bearer {}' x && python train.py",
        """python train.py --options '{{"secret": "{}"}}'""",
        "python train.py --opts SOLVER.LR 1 WANDB.API_KEY {}",
        "wandb login {} && python train.py",
        "python train.py hf_{}",
    ],
)
def test_secrets_are_hidden(command):
    secret = "s3cretS3cret0123456789"
    shown = hide_secrets(text := command.format(secret), text)
    assert secret not in shown and "***" in shown and "train.py" in shown


def test_a_secret_of_several_words_is_hidden_in_the_jobs_output():
    assert hide_secrets("unknown: --password open sesame", "x --password 'open sesame'") == "unknown: --password ***"


def test_other_arguments_are_shown():
    command = (
        "TOKENIZERS_PARALLELISM=false HF_TOKEN=$MINE python train.py --tokenizer gpt2 --max-tokens 512 --keys 3 "
        "--monkey 2 --bypass=1 model=sk-learn --data s3://bucket/key"
    )
    assert hide_secrets(command, command) == command
