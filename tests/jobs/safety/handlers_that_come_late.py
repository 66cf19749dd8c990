"""Installs its SIGTERM handler between two windows, and gets the signal in backward and then outside it."""

import signal

import torch
from common import loop, make, show

calls = []
with make(0, 2, every=3) as prof:
    loop(prof, 2)
    signal.signal(signal.SIGTERM, lambda *_: calls.append(prof.captures[-1].state))
    loop(prof, 1)
    weight = torch.ones(1, requires_grad=True)
    weight.register_hook(lambda _: signal.raise_signal(signal.SIGTERM))
    weight.sum().backward()
    loop(prof, 3)
    torch.ones(1), signal.raise_signal(signal.SIGTERM)
assert len(calls) == 2 and calls[0] == "recording" and calls[1] != "recording", calls
show(prof)
