"""Real training, on a GPU and on the CPU: our trace against a stock one, and planted faults with their gains.

Gains are judged live only on a GPU, which the tests have to themselves. Otherwise they are judged on recordings.
"""

import json
import os
from pathlib import Path

import pytest
import torch
from recordings import RECORDED, RecordedDoctor, copy_of
from support import cli, job, python

from profiler import analyse

ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device")]
FAULTS = [
    ("launches", "fixed", "small_ops"),
    ("starved", "fixed", "data_loading"),
    ("copies", "fixed", "copies"),
    ("item", "no item", "host_sync"),
]
FIXES = [
    "mixed_precision",
    "tf32",
    "avoid_gather",
    "fused_attention",
    "channels_last",
    "remove_checkpointing",
    "pad_to_longest",
]
TIMED_CHECKS = {"step_time", "pause", "pace_after", "fault", "monitor"}


def sources(name, *values):
    """The live job on a GPU, and each recording of it that tests/recorded has."""
    recorded = [f"recorded {path.name.rpartition('-')[2]}" for path in sorted(RECORDED.glob(f"{name}-*"))]
    return [pytest.param("cuda", *values, marks=ON_A_GPU), *(pytest.param(source, *values) for source in recorded)]


def capture_in(folder):
    return analyse(folder).captures[0]


def test_the_doctor_passes(device):
    """A busy CPU rightly fails the checks that time something, so there they need only have been made."""
    told = python("-m", "profiler", "doctor", "--json", "--device", device, "--save-path", "new/folder", status=None)
    files = os.listdir()
    Path("doctor.json").write_text(told.stdout)
    report = json.loads(told.stdout)
    states = {check["name"]: check["state"] for check in report["checks"]}
    assert states.pop("kernels") == ("pass" if device == "cuda" else "skipped")
    failed = {name for name, state in states.items() if state != "pass"}
    assert (len(states), report["machine"]["device"], files, told.returncode) == (10, device, [], int(bool(failed)))
    assert failed <= (set() if device == "cuda" else TIMED_CHECKS), told.stdout
    assert not [check for check in report["checks"] if "The test job" in check["detail"]]


def test_the_doctor_passes_what_its_jobs_measured_on_an_idle_cpu(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(copy_of("doctor-cpu", tmp_path_factory))
    states = {check.name: check.state for check in RecordedDoctor("cpu", "new/folder").checks()}
    assert states.pop("kernels") == "skipped"
    assert (len(states), set(states.values())) == (10, {"pass"})


def test_our_trace_holds_what_a_stock_one_does(device, recorded_job):
    folder = recorded_job("against_stock", device, "gpu/training", "against_stock")
    ours, stock = (capture_in(folder / name).ranks[0] for name in ("ours", "stock"))

    def counts(rank):
        return {one.name: one.count for one in [*rank.kernels, *rank.operators] if not one.name.startswith("cu")}

    assert [path.name.partition(".")[0] for path in (folder / "stock").glob("*.trace.json")] == ["stock"]
    assert (counts(ours), bool(ours.kernels)) == (counts(stock), device == "cuda")


def test_the_export_can_leave_the_training_thread(device):
    job("gpu/training", device, "export_in_background")
    (rank,) = capture_in("background").ranks
    assert (len(rank.steps), bool(rank.kernels), rank.is_cut) == (4, device == "cuda", False)
    # Before that release, the export is inline by design.
    thread = json.loads(Path("export_thread.json").read_text())
    assert (thread == "profiler-export") == (torch.__version__ >= "2.13")


@pytest.mark.parametrize(
    ("source", "fault", "fixed", "found"), [case for fault in FAULTS for case in sources("training", *fault)]
)
def test_a_planted_fault_is_found_with_its_gain(recorded_job, source, fault, fixed, found):
    folder = recorded_job("training", source, "gpu/training", "faults")
    capture = capture_in(folder / fault)
    gains = {finding.id: finding.gain_high_us for finding in reversed(capture.findings)}
    is_cpu = source.endswith("cpu")
    if is_cpu and found == "host_sync":
        assert found not in gains  # Nothing is waited for there.
        return
    assert capture.findings[0].id == found
    step_us = capture.reported_step_us
    fault_us = step_us - capture_in(folder / fixed).reported_step_us
    if is_cpu:
        # The fault is taken out whole, which is the best that a fix can do.
        # Two captures on a shared core differ by a quarter with nothing changed.
        assert gains[found] == pytest.approx(fault_us, abs=0.25 * step_us)
    elif fault == "launches":
        assert capture.findings[0].share > 0.5  # On a GPU they are the whole step.
    else:
        # The advised fix leaves a part of it, as pinned memory leaves a faster copy.
        assert capture.findings[0].share * step_us == pytest.approx(fault_us, abs=0.1 * step_us)
        assert fault_us / 2 <= gains[found] <= fault_us + 0.1 * step_us


@pytest.mark.parametrize(("source", "fix"), [case for fix in FIXES for case in sources(fix, fix)])
def test_a_fix_of_the_computation_gains_what_we_say(recorded_job, source, fix):
    folder = recorded_job(fix, source, "gpu/wasteful_kernels", fix)
    true = json.loads((folder / "true_gain.json").read_text())
    capture = capture_in(folder / "out")
    (finding,) = [finding for finding in capture.findings if finding.fix == fix]
    tolerance = 0.25 if source.endswith("cpu") else 0  # As above.
    low, high = (time / capture.reported_step_us for time in (finding.gain_low_us, finding.gain_high_us))
    assert low - tolerance <= true <= high + tolerance


@pytest.mark.slow
def test_the_jobs_with_planted_faults_still_run_on_a_cpu(recorded_job):
    """So that a machine with a GPU is not the first to find them broken."""
    faults = recorded_job("training", "cpu", "gpu/training", "faults")
    assert all(capture_in(faults / name).ranks[0].steps for fault in FAULTS for name in fault[:2])
    padded = recorded_job("pad_to_longest", "cpu", "gpu/wasteful_kernels", "pad_to_longest")
    assert "pad_to_longest" in [finding.fix for finding in capture_in(padded / "out").findings]


def test_onnx_runtime_multiplies_in_full_fp32(device):
    if device == "cuda" and "CUDAExecutionProvider" not in pytest.importorskip("onnxruntime").get_available_providers():
        pytest.skip("this ONNX Runtime has no CUDA provider")
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=99, hidden_size=256, num_hidden_layers=1, num_attention_heads=2)
    transformers.BertModel(config).save_pretrained("model")
    # A row whose output is further from PyTorch's than that has failed, and the status is then 1.
    options = ["--model=model", "--backend=onnx", f"--device={device}", "--atol=2e-6", "--nb-measures=1"]
    assert "onnx" in cli("bench", *options).stdout
