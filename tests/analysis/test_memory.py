"""What takes the memory, and what fits: on real tensors, and on a device's trace with known answers."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from built_recordings import frames, write_snapshot
from built_traces import event, step, write
from support import cli, job_file

from profiler import Profiler, analyse
from profiler.analysis.rank_summary import PARTS

MB = 10**6


class Blocks(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(
            torch.nn.Sequential(torch.nn.Linear(96, 384), torch.nn.GELU(), torch.nn.Linear(384, 96)) for _ in range(6)
        )
        self.tied = torch.nn.Linear(384, 96, bias=False)
        self.tied.weight = torch.nn.Parameter(self.blocks[0][2].weight.data, requires_grad=False)
        self.is_checkpointed = False

    def forward(self, hidden):
        for block in self.blocks:
            hidden = (
                torch.utils.checkpoint.checkpoint(block, hidden, use_reentrant=False)
                if self.is_checkpointed
                else block(hidden)
            )
        return hidden.sum()


def train(rows, folder="out", attaches=True, keeps_gradients=False, is_checkpointed=False, **window):
    model = Blocks()
    model.is_checkpointed, optimizer = is_checkpointed, torch.optim.AdamW(model.parameters())
    with Profiler({"static_param": {"save_path": folder, "start_step": 2, "end_step": 3, **window}}) as prof:
        if attaches:
            prof.attach(model, optimizer)
        for _ in range(3):
            model(torch.ones(rows, 96)).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=not keeps_gradients)
            prof.step()
    return sum(one.nbytes for one in model.blocks.parameters())


def budget_in(folder, *options):
    return json.loads(cli("analyse", folder, "--json", *options).stdout)["captures"][0]["ranks"][0]["memory_budget"]


@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_the_parts_are_the_tensors_and_the_batch_that_is_told_fits(keeps_gradients):
    weights = train(500, keeps_gradients=keeps_gradients, with_memory=True)
    budget = budget_in("out", "--memory-limit", "50MB")
    assert [budget[f"{part}_bytes"] / weights for part in PARTS[:3]] == pytest.approx([1, 1, 2], abs=0.001)
    assert (sum(budget[f"{part}_bytes"] for part in PARTS), budget["batch"]) == (budget["peak_bytes"], 500)
    train(budget["largest_batch"], "larger", keeps_gradients=keeps_gradients, with_memory=True)
    assert 0.9 < budget_in("larger")["peak_bytes"] / (50 * MB) <= 1
    assert "no batch fits" in cli("analyse", "out", "--memory-limit", 2 * weights).stdout


def test_checkpointing_names_its_modules_and_saves_what_is_told():
    train(2000, level="level2"), train(2000, "checkpointed", is_checkpointed=True, with_memory=True)
    before, after = budget_in("out"), budget_in("checkpointed")
    remedy = before["remedies"][0]
    assert (remedy["fix"], remedy["modules"]) == ("checkpoint_modules", "blocks.0 to blocks.5")
    assert remedy["saved_bytes"] == pytest.approx(before["peak_bytes"] - after["peak_bytes"], rel=0.2)
    assert "by aten::gelu of blocks." in cli("analyse", "out").stdout


def test_a_part_of_the_memory_is_never_called_its_peak():
    weights = train(8)
    printed = cli("analyse", "out", "--memory-limit", "1GB")
    assert (budget_in("out")["weights_bytes"], budget_in("out")["peak_bytes"]) == (weights, None)
    assert "Capture with with_memory: true" in printed.stdout and "cannot be told" in printed.stderr
    with Profiler({"static_param": {"save_path": "bare", "start_step": 0, "end_step": 1, "with_memory": True}}) as prof:
        torch.ones(1000, 1000), prof.step()
    printed = cli("analyse", "bare").stdout
    assert (
        "leaves out what was there before" in printed
        and "attach(model, optimizer)" in printed
        and "peak at" not in printed
    )
    for wrong in ("lots", "0", "80", "1e99GB"):
        assert "Give a size such as 80GB" in cli("analyse", "out", "--memory-limit", wrong, status=2).stderr


def test_the_optimizer_is_found_without_attach():
    weights = train(8, attaches=False, with_memory=True)
    assert (budget_in("out")["weights_bytes"], budget_in("out")["batch"]) == (weights, None)
    assert "times the present batch fits" in cli("analyse", "out").stdout
    cli(
        "run",
        "--set=static_param.save_path=run",
        "--set=static_param.start_step=3",
        "--set=static_param.end_step=4",
        job_file("monitor/ends"),
        "clean",
    )
    assert budget_in("run")["weights_bytes"] == budget_in("run")["gradients_bytes"] == 80


@pytest.mark.parametrize(("reserved", "is_fragmented"), [(650, False), (880, True)])
def test_a_devices_account_has_what_was_there_before_and_what_is_reserved(reserved, is_fragmented):
    events, total = [step(5, 0, 1000)], 350 * MB
    events += [
        event("autograd::engine::evaluate_function: MmBackward0", 400, 200),
        event("Optimizer.step#SGD.step", 700, 100, "user_annotation"),
    ]
    for at, address, size in ((100, 1, 250), (450, 1, -250), (500, 2, 100), (900, 2, -100)):
        total += size * MB
        figures = {"Bytes": size * MB, "Total Allocated": total, "Total Reserved": reserved * MB}
        events.append(
            event("[memory]", at, 0, "cpu_instant_event", Addr=address, **figures, **{"Device Type": 1, "Device Id": 0})
            | {"ph": "i"}
        )
    tensors = {"weights": 100 * MB, "trainable": 100 * MB, "optimizer": 200 * MB}
    tensors["storages"] = {"weights": [[10, 100 * MB]], "optimizer": [[11, 200 * MB]]}
    held = {"device": "cuda:0", "limit": 1000 * MB, "in_use": 50 * MB, "tensors": tensors}
    budget = budget_in(write("t.json", events, stepProfiler={"held": [held], "batch": 10}))
    assert [budget[f"{part}_bytes"] / MB for part in (*PARTS, "reused", "peak")] == [100, 100, 200, 150, 50, 100, 600]
    assert (budget["largest_batch"], budget["is_fragmented"]) == (20, is_fragmented)


def test_a_snapshot_names_the_backward_pass_and_two_are_compared():
    snapshot = pickle.loads(write_snapshot("a.pickle").read_bytes())
    node = frames(("??", 0, "torch::autograd::generated::LogSoftmaxBackward0::apply(std::vector<at::Tensor>&&)"))
    snapshot["device_traces"][0][1:1] = [
        {"action": action, "addr": 3, "size": 200 * MB, "frames": node} for action in ("alloc", "free_requested")
    ]
    Path("b.pickle").write_bytes(pickle.dumps(snapshot))
    assert "200 MB was allocated in the backward pass, by LogSoftmaxBackward0" in cli("analyse", "b.pickle").stdout
    assert analyse("b.pickle").captures[0].ranks[0].memory_budget.activations_bytes == 500 * MB
    printed = cli("diff", "a.pickle", "b.pickle", "--fail-above", 10, status=1).stdout
    assert "200 MB higher than A's 400 MB. The largest change is LogSoftmaxBackward0" in printed
    assert (
        json.loads(cli("diff", "b.pickle", "a.pickle", "--json", "--fail-above", 0).stdout)["peak"]["after_bytes"]
        == 400 * MB
    )


def test_the_batch_is_the_loaders_where_the_sequence_comes_first():
    model = torch.nn.GRU(4, 4)
    loader = torch.utils.data.DataLoader(torch.ones(48, 64, 4), 16, collate_fn=lambda rows: torch.stack(rows, 1))
    with Profiler({"static_param": {"save_path": "out", "start_step": 1, "end_step": 2, "with_memory": True}}) as prof:
        prof.attach(model)
        for batch in loader:
            model(batch)[0].sum().backward(), prof.step()
    assert "It is 16 now" in cli("analyse", "out", "--brief", "--memory-limit", "10MB").stdout
