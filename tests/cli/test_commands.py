import contextlib
import csv
import json
import shutil
import sqlite3
import zipfile
from pathlib import Path

import pytest
from built_traces import event, launch, step, write, write_job
from support import ROOT, cli, get, job, load, python, traces, wait_for

from profiler.cli.main import COMMANDS

HOSTILE = ["=cmd|' /C calc'!A0", "'); DROP TABLE findings; --", "[bold red]x[/nope]\x1b[2J\x07"]


def test_the_demo_ends_by_naming_its_slow_rank(demo):
    answer = demo[1].strip().splitlines()[-1]
    assert "Rank 1 holds back the others" in answer
    assert "data loading" in answer and "num_workers" in answer


def test_torch_tb_profiler_shows_both_workers_and_the_loader(demo, tensorboard):
    routes = f"{tensorboard(demo[0])}/data/plugin/pytorch_profiler"

    def ask(route):
        return json.loads(get(f"{routes}/{route}"))

    (run,) = wait_for(lambda: (runs := ask("runs"))["loading"] is False and runs["runs"])
    workers = ask(f"workers?run={run}&view=Overview")
    assert workers == ["rank00000", "rank00001"]
    loader_shares = []
    for worker in workers:
        assert "aten::addmm" in [
            row["name"]
            for row in ask(f"operation/table?run={run}&worker={worker}&span=default&group_by=Operation")["data"]
        ]
        parts = ask(f"overview?run={run}&worker={worker}&span=default")["performance"][0]["children"]
        loader_shares.append(next(part["extra"] for part in parts if part["name"] == "DataLoader"))
    ours = [
        rank["breakdown"]["data_us"] / rank["step_us"] * 100
        for rank in json.loads(cli("analyse", demo[0], "--json").stdout)["captures"][0]["ranks"]
    ]
    assert loader_shares == pytest.approx(ours, abs=5)
    assert loader_shares[1] > 5 * loader_shares[0]


@pytest.mark.slow
def test_holistic_trace_analysis_finds_both_ranks(demo):
    assert "{0: True, 1: True}" in job("commands/holistic_trace_analysis", traces(demo[0])[0].parent).stdout


def test_analyse_prints_the_verdict_and_the_findings_first(demo):
    wall_clock, answer = cli("analyze", demo[0]).stdout.split("\n\n", 1)
    _, verdict, _, first, *_ = answer.splitlines()
    assert wall_clock.startswith("Of the job's") and "wait for rank 1" in verdict and first.startswith("1. Rank 1")


def test_exports_with_mindspeeds_flags_keep_names_as_text():
    events = [
        step(1, 100, 500),
        *(item for n, name in enumerate(HOSTILE) for item in launch(name, 100 + 20 * n, name, 200 + 20 * n, 5)),
    ]
    events.append(event("[memory]", 101, 0, "cpu_instant_event", **{"Bytes": 64, "Total Allocated": 64, "Addr": 1}))
    write("out/t.pt.trace.json", events)
    Path("tools.json").write_text(json.dumps({"profile": {"static_param": {"save_path": "out"}}}))
    shown = cli(
        "analyse",
        "--mm-tool",
        "tools.json",
        "--max-process-number",
        2,
        "--export-type",
        "text",
        "--export-type",
        "db",
        env={"FORCE_COLOR": "1"},
    ).stdout
    assert "[bold red]x[/nope]\\x1b[2J\\x07" in shown
    assert "\x1b[2J" not in shown
    tables = {}
    for name in ("op_statistic", "kernel_details", "operator_details", "step_trace_time", "memory_record"):
        with open(f"out/analysis/{name}.csv", newline="") as file:
            tables[name] = list(csv.DictReader(file))
    assert [len(rows) for rows in tables.values()] == [3, 3, 3, 1, 1]
    assert [row["name"] for row in tables["kernel_details"]] == ["'" + HOSTILE[0], *HOSTILE[1:]]
    assert tables["memory_record"][0]["operator"] == "'" + HOSTILE[0]
    with contextlib.closing(sqlite3.connect("out/analysis/analysis.db")) as database:
        assert database.execute("SELECT name, duration_us FROM kernel_details").fetchall() == [
            (name, 5) for name in HOSTILE
        ]
    assert json.loads(cli("analyse", "--profiler-path", "out", "--json").stdout)["schema_version"] == 1


def test_merge_aligns_clocks_on_collectives():
    write_job("job", skews={1: 5_000_000.123})
    cli("merge", "job", "-o", "job/merged.json.gz")
    events = load("job/merged.json.gz")["traceEvents"]
    labels = {item["pid"]: item["args"]["name"] for item in events if item["name"] == "process_name"}
    ends = {
        label: [item["ts"] + item["dur"] for item in events if item["name"] == "gloo:all_reduce" and item["pid"] == pid]
        for pid, label in labels.items()
    }
    assert ends == dict.fromkeys(["rank 0", "rank 1"], pytest.approx([95_000, 195_000, 295_000], abs=1e-3))
    assert len(json.loads(cli("analyse", "job", "--json").stdout)["captures"]) == 1


def test_help_and_user_errors():
    listing = cli("--help").stdout
    assert all(name in listing for name in COMMANDS)
    assert "No such option" in cli("analyse", "--nope", status=2).stderr
    assert "does not exist" in cli("report", "absent", status=2).stderr
    assert "does not exist" in cli("view", "absent", status=2).stderr


def test_the_wheel_holds_the_front_end_and_the_entry_points(tmp_path):

    shutil.copytree(ROOT / "profiler", "source/profiler", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, "source")
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, "source")
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {f"profiler/report/web/{path.name}" for path in (ROOT / "profiler/report/web").iterdir()} <= set(
            wheel.namelist()
        )
        assert b"[tensorboard_plugins]" in wheel.read(
            next(name for name in wheel.namelist() if name.endswith("entry_points.txt"))
        )


def test_check_warns_of_a_save_path_and_of_a_long_window():
    Path("config.yaml").write_text("profile: {static_param: {save_path: new/folder}}")
    assert (cli("check", "config.yaml").stderr, Path("new").exists()) == ("", False)
    told = cli("check", "config.yaml", "static_param.save_path=config.yaml/out", "static_param.end_step=5000").stderr
    assert ("cannot be written" in told, "has 4,990 steps" in told) == (True, True)


def test_the_doctor_fails_with_remedies():
    Path("file").touch()
    told = cli("doctor", "--device", "cuda:99", "--save-path", "file/below", status=1).stdout
    assert ("is not available" in told, "Choose a save_path" in told) == (True, True)
    assert told.endswith("Failed: torch, save_path.\n")
