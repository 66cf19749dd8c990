"""Fine-tune distilgpt2 on several ranks, with a trace of each.

torchrun --nproc-per-node 2 examples/train_gpt2.py configs/static.yaml
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

from profiler import Profiler

MODEL, LENGTH, STEPS = "distilbert/distilgpt2", 32, 15

prof = Profiler(sys.argv[1] if len(sys.argv) > 1 else None)
device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if torch.cuda.is_available() else torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

# The training text is this file.
tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(Path(__file__).read_text())["input_ids"])
passages = tokens.unfold(0, LENGTH, 4)
loader = DataLoader(passages, batch_size=2, sampler=DistributedSampler(passages))
model = torch.nn.parallel.DistributedDataParallel(AutoModelForCausalLM.from_pretrained(MODEL).to(device).train())
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)

with prof:
    for step, batch in zip(range(STEPS), prof.timed(loader), strict=False):
        batch = batch.to(device)
        loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        prof.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.2f}")

dist.barrier()
dist.destroy_process_group()
