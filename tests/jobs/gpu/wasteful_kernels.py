"""Captures each job as it is, and times it with and without its fix: wasteful_kernels.py DEVICE FIX"""

import json
import sys
import time
from pathlib import Path
from statistics import median

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from profiler import Profiler

device, fix = sys.argv[1:]
torch.set_num_threads(1)
torch.set_default_device(device)
SCALE, NARROW = (8, torch.bfloat16) if device == "cuda" else (1, torch.float32)


def mlp(dtype=NARROW):
    return nn.Sequential(*[one for _ in range(3) for one in (nn.Linear(512 * SCALE, 512 * SCALE), nn.GELU())]).to(dtype)


def mixed_precision(is_fixed):
    model, inputs = mlp(torch.float32), torch.randn(8192, 4096)
    return model, torch.autocast(device, torch.bfloat16, is_fixed)(lambda: model(inputs))


def tf32(is_fixed):
    wide, narrow, inputs = nn.Linear(4096, 1024), mlp(), torch.randn(16_384, 4096)

    def forward():
        torch.set_float32_matmul_precision("high" if is_fixed else "highest")
        return wide(inputs).sum() + narrow(narrow(inputs.bfloat16())).sum()

    return wide, forward


def fused_attention(is_fixed):
    heads = torch.randn(2 * SCALE, 4, 2048 if device == "cuda" else 512, 64, dtype=NARROW, requires_grad=True)
    if is_fixed:
        return None, lambda: F.scaled_dot_product_attention(heads, heads, heads)
    return None, lambda: (heads @ heads.mT / 8).softmax(-1) @ heads


def channels_last(is_fixed):
    layout = torch.channels_last if is_fixed else torch.contiguous_format
    blocks = [one for _ in range(2) for one in (nn.Conv2d(32, 32, 3), nn.ReLU(), nn.MaxPool2d(2))]
    model = nn.Sequential(*blocks).to(dtype=NARROW, memory_format=layout)
    images = torch.randn(4 * SCALE, 32, 48 * SCALE, 48 * SCALE, dtype=NARROW).contiguous(memory_format=layout)
    return model, lambda: model(images)


def avoid_gather(is_fixed):
    experts, tokens = torch.randn(8, 1024, 1024, dtype=NARROW), torch.randn(2048, 1, 1024, dtype=NARROW)
    chosen, scale = torch.arange(2048) // 256, torch.ones((), requires_grad=True)
    return None, lambda: (tokens.view(8, 256, -1) @ experts if is_fixed else tokens @ experts[chosen]).sum() * scale


def remove_checkpointing(is_fixed):
    model, inputs = mlp(), torch.randn(1024 * SCALE, 512 * SCALE, dtype=NARROW)
    return model, lambda: model(inputs) if is_fixed else checkpoint(model, inputs, use_reentrant=False)


class Texts(nn.Sequential):
    def forward(self, inputs_embeds, attention_mask):
        return super().forward(inputs_embeds)


def pad_to_longest(is_fixed):
    model, width = Texts(*mlp()), (48 if is_fixed else 160) * SCALE
    inputs, mask = torch.randn(8, width, 512 * SCALE, dtype=NARROW), (torch.arange(width) < 48 * SCALE).expand(8, -1)
    return model, lambda: model(inputs, mask)


def seconds(forward):
    began = time.perf_counter()
    loss = forward().sum()
    loss.backward()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - began


(model, wasteful), (_, fixed) = globals()[fix](False), globals()[fix](True)
gain = median(1 - seconds(fixed) / seconds(wasteful) for _ in range(15))
with Profiler({"static_param": {"save_path": "out", "start_step": 6, "end_step": 9}}) as prof:
    prof.attach(model or nn.Identity())
    for _ in range(9):
        seconds(wasteful)
        prof.step()
Path("true_gain.json").write_text(json.dumps(gain))
