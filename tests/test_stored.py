"""Files that earlier releases wrote still open. Each folder in tests/stored is one format version."""

import json
from pathlib import Path

import pytest
from support import ROOT, cli

from profiler import ProfilerError, analyse, load_config
from profiler.analysis.stored import load_summary
from profiler.bench.models.results import read_rows
from profiler.store.manifest import read_manifest

STORED = ROOT / "tests" / "stored"


@pytest.mark.parametrize("folder", sorted(STORED.iterdir()), ids=lambda folder: folder.name)
def test_every_version_opens(folder):
    summary = analyse(folder / "saved")
    for rank in (summary.captures[0].ranks[0], load_summary(str(next(folder.rglob("*.summary.json"))))):
        assert (rank.host, [step.step for step in rank.steps]) == ("node0", [2])
        assert {operator.name: operator.flops for operator in rank.operators}["aten::mm"] == 16
    assert summary.runs[0].ranks[0].captures == [(2, 3)]
    assert read_manifest(next(folder.rglob("*.manifest.json"))).steps == [2]
    assert read_rows(folder / "bench")[0].measurement.runs == 3
    assert load_config(folder / "config.json").ranks == (0,)
    assert json.loads(cli("status", folder / "saved", "--json").stdout)["ranks"][0]["state"] == "stopped"


def test_a_newer_format_asks_for_an_upgrade():
    Path("m.json").write_text('{"format_version": 99}')
    with pytest.raises(ProfilerError, match="Upgrade step-profiler"):
        read_manifest("m.json")
