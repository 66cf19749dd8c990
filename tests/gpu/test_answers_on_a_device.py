"""Real training, on a GPU and on the CPU: our trace against a stock one, and planted faults with their gains."""

import json
import os

import pytest
import torch
from support import cli, job

from profiler import analyse
from profiler.bench.models.options import load_options
from profiler.bench.models.sweep import Sweep

pytestmark = pytest.mark.alone


@pytest.fixture(scope="module")
def trained(device, tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    output = job("gpu/training", device, cwd=folder, fresh=device == "cuda").stdout
    return output, lambda name: analyse(folder / name).captures[0]


def test_our_trace_holds_what_a_stock_one_does(device, trained):
    ours, stock = (trained[1](name).ranks[0] for name in ("ours", "stock"))

    def counts(rank):
        return {one.name: one.count for one in [*rank.kernels, *rank.operators] if not one.name.startswith("cu")}

    assert (counts(ours), bool(ours.kernels)) == (counts(stock), device == "cuda")


def test_the_export_can_leave_the_training_thread(device, trained):
    (rank,) = trained[1]("background").ranks
    assert (len(rank.steps), bool(rank.kernels), rank.is_cut) == (4, device == "cuda", False)
    # Before that release, the export is inline by design.
    assert ("exported on profiler-export" in trained[0]) == (torch.__version__ >= "2.13")


@pytest.mark.parametrize(
    ("fault", "fixed", "found"),
    [
        ("launches", "fixed", "small_ops"),
        ("starved", "fixed", "data_loading"),
        ("copies", "fixed", "copies"),
        ("item", "no item", "host_sync"),
    ],
)
def test_a_planted_fault_is_found_with_its_gain(device, trained, fault, fixed, found):
    capture = trained[1](fault)
    gains = {finding.id: finding.gain_high_us for finding in reversed(capture.findings)}
    if (device, found) == ("cpu", "host_sync"):
        assert found not in gains  # Nothing is waited for there.
        return
    assert capture.findings[0].id == found
    # Two captures on a shared core differ by this much with nothing changed.
    tolerance = 0.1 if device == "cuda" else 0.25
    # The fault is taken out whole, which is the best that a fix can do.
    step_us, fixed_us = capture.told_step_us, trained[1](fixed).told_step_us
    assert step_us - gains[found] == pytest.approx(fixed_us, abs=tolerance * step_us)


@pytest.mark.parametrize(
    "fix",
    [
        "mixed_precision",
        "tf32",
        "avoid_gather",
        "fused_attention",
        "channels_last",
        "remove_checkpointing",
        "pad_to_longest",
    ],
)
def test_a_fix_of_the_computation_gains_what_we_say(device, fix):
    if device == "cpu" and fix != "pad_to_longest":
        pytest.skip("on a CPU, the advice benchmark measures the fixes that it has")
    true = json.loads(job("gpu/wasteful_kernels", device, fix, fresh=device == "cuda").stdout.splitlines()[-1])
    capture = analyse("out").captures[0]
    (finding,) = [one for one in capture.findings if one.fix == fix]
    tolerance = 0 if device == "cuda" else 0.25  # As above.
    low, high = (time / capture.told_step_us for time in (finding.gain_low_us, finding.gain_high_us))
    assert low - tolerance <= true <= high + tolerance


def test_the_doctor_passes(device):
    report = json.loads(cli("doctor", "--json", "--device", device, "--save-path", "new/folder").stdout)
    states = {check["name"]: check["state"] for check in report["checks"]}
    assert states.pop("kernels") == ("pass" if device == "cuda" else "skipped")
    assert (len(states), set(states.values()), report["machine"]["device"], os.listdir()) == (10, {"pass"}, device, [])


def test_onnx_runtime_multiplies_in_full_fp32(device):
    if device == "cuda" and "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("this ONNX Runtime has no CUDA provider")
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=99, hidden_size=256, num_hidden_layers=1, num_attention_heads=2)
    transformers.BertModel(config).save_pretrained("model")
    options = load_options(
        None, {"model": "model", "backend": "onnx", "device": device, "atol": 2e-6, "nb_measures": 1}
    )
    assert [row.error for row in Sweep(options).rows(lambda _: None)] == [None, None]
