"""What users wrote or stored with earlier releases still works. Each folder in tests/stored is one format version."""

import json
from pathlib import Path

import pytest
import torch
from support import ROOT, cli, python

from profiler import Profiler, ProfilerError, analyse, load_config
from profiler.analysis.loading.stored import read_stored_summary
from profiler.bench.models.results import read_rows
from profiler.records.manifest import read_manifest

STORED = ROOT / "tests" / "stored"


def test_every_kind_of_file_of_the_first_release_opens():
    folder = STORED / "1"
    summary = analyse(folder / "saved")
    for rank in (
        summary.captures[0].ranks[0],
        read_stored_summary(str(next(folder.glob("saved/*/meta/*.summary.json")))),
    ):
        assert (rank.host, [step.step for step in rank.steps]) == ("node0", [2])
        assert {operator.name: operator.flops for operator in rank.operators}["aten::mm"] == 16
    assert summary.runs[0].ranks[0].captures == [(2, 3)]
    assert read_manifest(next(folder.glob("saved/*/meta/*.manifest.json"))).steps == [2]
    assert read_rows(folder / "bench")[0].measurement.runs == 3
    assert load_config(folder / "config.json").ranks == (0,)
    assert json.loads(cli("status", folder / "saved", "--json").stdout)["ranks"][0]["state"] == "finished"


def test_a_checkpoint_of_the_first_release_opens_and_its_objects_work():
    checkpoint = torch.load(STORED / "1" / "checkpoint.pt", weights_only=False)
    model, config = checkpoint["model"], checkpoint["config"]
    window = {"save_path": "out", "start_step": 1, "end_step": 2, "analyse_flag": False}
    assert config == load_config({"ranks": [0], "monitor": {"enable": True}, "static_param": window})
    assert isinstance(checkpoint["trainer_profiler"], Profiler) and model.profiler.config == config
    assert [capture.steps for capture in checkpoint["captures"]] == [[1]]
    with model.profiler as prof:
        for _ in checkpoint["loader"]:
            with checkpoint["span"]:
                model(torch.ones(2)).sum().backward()
            checkpoint["optimizer"].step()
            prof.step()
    assert {"augment", "aten::addmm"} <= {operator.name for operator in analyse("out").captures[0].ranks[0].operators}


def test_a_hook_that_the_last_release_left_in_a_saved_model_opens_and_does_nothing():
    Path("load.py").write_text(
        "import pickle\n"
        "hook = pickle.loads(b'cprofiler.capture.torch_compat.eager_hook\\nEagerHook\\n)R.')\n"
        "assert hook(None, (), None) is None\n"
    )
    python("load.py", fresh=True)


def test_a_program_written_against_the_first_release_runs():
    """With the one upgrade step of CHANGELOG.md that it needs."""
    program = (STORED / "1" / "programs" / "use_everything.py").read_text()
    Path("program.py").write_text(program.replace('["state"] == "stopped"', '["state"] == "finished"'))
    python("program.py")


def test_a_newer_format_asks_for_an_upgrade():
    Path("m.json").write_text('{"format_version": 99}')
    with pytest.raises(ProfilerError, match="Upgrade step-profiler"):
        read_manifest("m.json")
