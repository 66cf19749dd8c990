"""Trains one model for three steps: memory_model_job.py MODEL OPTIMIZER plain|checkpointed|fsdp BATCH capture|measure

It writes truth.json: the sizes of its tensors after a capture, or the peak that stock torch measures.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import profiler

MODEL, OPTIMIZER, LAYOUT, BATCH, WAY = sys.argv[1:]


class Stack(nn.Module):
    def __init__(self, first, blocks, last):
        super().__init__()
        self.first, self.blocks, self.last = first, nn.ModuleList(blocks), last

    def forward(self, inputs):
        hidden = self.first(inputs)
        for block in self.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False) if LAYOUT == "checkpointed" else block(hidden)
        return self.last(hidden).square().mean()


def build():
    """The model, and what gives its loss on a new batch."""
    batch = int(BATCH)
    if MODEL == "distilbert":
        import transformers

        model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig()).train()
        if LAYOUT == "checkpointed":
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model, lambda: model(torch.randint(999, (batch, 64)), labels=torch.zeros(batch).long()).loss
    if MODEL == "mlp":
        blocks = [nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(6)]
        model, shape = Stack(nn.Linear(64, 256), blocks, nn.Linear(256, 10)), (100, 64)
    elif MODEL == "conv":
        blocks = [nn.Sequential(nn.Conv2d(48, 48, 3, padding=1), nn.BatchNorm2d(48), nn.ReLU()) for _ in range(6)]
        model, shape = Stack(nn.Conv2d(3, 48, 3), blocks, nn.Conv2d(48, 10, 1)), (3, 40, 40)
    else:
        blocks = [nn.TransformerEncoderLayer(192, 4, 768, batch_first=True) for _ in range(4)]
        model, shape = Stack(nn.Linear(32, 192), blocks, nn.Linear(192, 2000)), (80, 32)
    if LAYOUT == "fsdp":
        for module in (*model.blocks, model):
            dist.fsdp.fully_shard(module)
    return model, lambda: model(torch.ones(batch, *shape))


def local_bytes(tensors):
    return sum((one.to_local() if hasattr(one, "to_local") else one).nbytes for one in tensors)


def train(prof):
    model, loss = build()
    kind = {"sgd": lambda own: torch.optim.SGD(own, 1e-3, momentum=0.9), "adamw": torch.optim.AdamW}[OPTIMIZER]
    optimizer = kind(model.parameters())
    if prof:
        prof.attach(model, optimizer)
    for _ in range(3):
        loss().backward()
        gradients = local_bytes(one.grad for one in model.parameters())
        optimizer.step()
        optimizer.zero_grad()
        if prof:
            prof.step()
    return {
        "weights_bytes": local_bytes([*model.parameters(), *model.buffers()]),
        "gradients_bytes": gradients,
        "optimizer_bytes": local_bytes(one for state in optimizer.state.values() for one in state.values()),
    }


def peak_in(events):
    """Torch misses a release on one of gloo's threads. It shows once that memory is given out again."""
    alive, peak = {}, 0
    for event in sorted((one for one in events if one["name"] == "[memory]"), key=lambda one: one["ts"]):
        start, size = event["args"]["Addr"], event["args"]["Bytes"]
        alive = {at: own for at, own in alive.items() if at + own <= start or at >= start + max(size, 1)}
        alive |= {start: size} if size > 0 else {}
        peak = max(peak, sum(alive.values()))
    return peak


def main(rank):
    torch.set_num_threads(1)
    if LAYOUT == "fsdp":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{Path(WAY).absolute()}", rank=rank, world_size=2)
    if WAY == "capture":
        window = {"save_path": "out", "with_memory": True, "start_step": 2, "end_step": 3, "analyse_flag": False}
        with profiler.Profiler({"static_param": window}) as prof:
            truth = train(prof)
    else:
        with torch.profiler.profile(profile_memory=True) as stock:
            train(None)
        stock.export_chrome_trace(f"stock{rank}.json")
        events = json.loads(Path(f"stock{rank}.json").read_text())["traceEvents"]
        truth = {"peak_bytes": peak_in(events)}
    if rank == 0:
        Path("truth.json").write_text(json.dumps(truth))
    if LAYOUT == "fsdp":
        dist.destroy_process_group()


if __name__ == "__main__":
    import torch.distributed.fsdp

    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork") if LAYOUT == "fsdp" else main(0)
