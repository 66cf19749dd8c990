"""Trains an MLP on the GPU with a batch of that size, and prints its tensors' sizes: memory.py BATCH FOLDER"""

import json
import sys

import torch
from gpu.hardware import keep_journals

from profiler import Profiler

keep_journals()
model = torch.nn.Sequential(
    *(layer for _ in range(8) for layer in (torch.nn.Linear(2000, 2000), torch.nn.GELU()))
).cuda()
optimizer = torch.optim.AdamW(model.parameters())
window = {"save_path": sys.argv[2], "with_memory": True, "start_step": 2, "end_step": 4}
with Profiler({"static_param": window, "monitor": {"enable": True}}) as prof:
    prof.attach(model, optimizer)
    for _ in range(4):
        model(torch.ones(int(sys.argv[1]), 2000, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        prof.step()
print(json.dumps([sum(one.nbytes for one in model.parameters()), torch.cuda.max_memory_allocated()]))
