"""Three compiled jobs: one with changing shapes and a break, one that reaches the limit, and one that is sound."""

import torch

from profiler import Profiler

layer = torch.nn.Linear(8, 8)
WINDOW = {"start_step": 1, "end_step": 3}


@torch.compile(backend="eager", dynamic=False)
def scores(tokens):
    hidden = layer(tokens)
    if hidden.abs().sum() > 0:
        hidden = hidden * 2
    return hidden.sum()


@torch.compile(backend="eager", dynamic=False)
def scaled(inputs, factor):
    return inputs * factor


@torch.compile(backend="eager")
def stepping(inputs, prof):
    outputs = inputs + 1
    prof.step()
    return outputs + 1


with Profiler({"static_param": {"save_path": "steps_inside", **WINDOW}}) as prof:
    for _ in range(4):
        stepping(torch.ones(4), prof)

with Profiler({"static_param": {"save_path": "shapes", **WINDOW}}) as prof:
    for rows in range(2, 6):
        scores(torch.ones(rows, 8))
        prof.step()

with Profiler({"profile_type": "dynamic", "monitor": {"enable": True}, "static_param": {"save_path": "limit"}}) as prof:
    for factor in range(2, 20):
        scaled(torch.ones(4), factor)
        prof.step()
