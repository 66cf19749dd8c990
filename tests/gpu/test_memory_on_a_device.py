"""The account of a device's memory, against its allocator's own figures."""

import json

import pytest
import torch
from support import cli, job, shown

from profiler import analyse


def test_a_device_that_runs_out_says_what_it_held(gpu):
    job("gpu/runs_out", gpu, status=1)
    (finding,) = analyse("out").runs[0].findings
    assert finding.id == "out_of_memory" and "ran out of GPU memory, at runs_out.py" in finding.message
    assert "1.07 GB was allocated" in finding.evidence[0]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")
def test_the_parts_and_the_largest_batch_hold_on_a_gpu():
    weights, peak = shown(job("gpu/memory", 8000, "out"))
    said = json.loads(cli("analyse", "out", "--json", "--memory-limit", "6GB").stdout)
    budget = said["captures"][0]["ranks"][0]["memory_budget"]
    sizes = [budget[f"{part}_bytes"] for part in ("weights", "gradients", "optimizer", "peak")]
    assert sizes == pytest.approx([weights, weights, 2 * weights, peak], rel=0.02)
    _, peak = shown(job("gpu/memory", budget["largest_batch"], "larger"))
    assert 0.85 <= (peak + budget["outside_bytes"]) / 6e9 <= 1
