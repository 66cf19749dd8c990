"""Jobs whose time is at known lines. Each is captured into a folder of its name."""

import asyncio
import gc
import os
import sys
import threading
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from profiler import Profiler


def capture(folder, step, steps=6, **options):
    window = {"save_path": folder, "start_step": 1, "end_step": 1 + steps, "analyse_flag": False, **options}
    with Profiler({"strict": True, "static_param": window}) as prof:
        work = step(prof)
        for _ in range(1 + steps):
            work()
            prof.step()


def spin(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        for _ in range(5000):  # A trace with stacks has an event for each call, so there are few.
            pass


def 记录():
    time.sleep(0.03)  # marks: log


def two_places(_):
    weight = torch.ones(900, 900)

    def work():
        spin(0.06)
        weight @ weight  # marks: product
        记录()

    return work


def after_a_native_call(_):
    numbers, weight = [at * 7919 % 100_003 for at in range(200_000)], torch.ones(64, 64)
    return lambda: (sorted(numbers), 记录(), weight @ weight)


def short_stretches(_):
    weight = torch.ones(300, 300)
    return lambda: [(spin(0.002), weight @ weight) for _ in range(40)]


class Drag(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        time.sleep(0.01)
        return x.clone()

    @staticmethod
    def backward(_, gradient):
        time.sleep(0.04)
        return gradient


class Mlp(nn.Linear):
    def forward(self, x):
        return super().forward(Drag.apply(x))


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.mlp = kind(64, 64)

    def forward(self, x):
        return self.mlp(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.kept = nn.ModuleList([Block(nn.Linear), Block(Mlp), Block(Mlp)]), []

    def forward(self, x):
        self.kept.append(torch.empty(4_000_000))  # marks: kept
        return checkpoint(self.layers[2], self.layers[1](self.layers[0](x)), use_reentrant=False)


def modules(prof):
    model = Net()

    def work():
        with prof.span("work"):
            model(torch.ones(8, 64)).sum().backward()

    return work


def encode_metrics(done):
    while not done.is_set():
        sum(range(2000))


def beside(target):
    def step(_):
        threading.Thread(target=target, args=(done,), name="metrics").start()
        weight = torch.ones(192, 192)
        return lambda: (
            [weight @ weight for _ in range(20)] if target is encode_metrics else (spin(0.05), weight @ weight)
        )

    return step


def multiply_without_the_lock(done):
    weight = torch.ones(600, 600)
    while not done.is_set():
        weight @ weight


def on_an_executor(_):
    model, batch = nn.Linear(1024, 1024), torch.ones(2048, 1024)
    return lambda: asyncio.run(asyncio.to_thread(model, batch))


def coroutines(prof):
    async def request(number):
        await asyncio.sleep(0.002 * number)
        with prof.span(f"request {number}"):
            await asyncio.sleep(0.01)
            torch.ones(4).sum()

    async def serve():
        await asyncio.gather(*map(request, range(3)))

    return lambda: asyncio.run(serve())


def descend(depth):
    return descend(depth - 1) if depth else spin(0.05)


def deep_and_wide(_):
    for _ in range(2000):
        threading.Thread(target=done.wait).start()
    return lambda: (descend(20_000), torch.ones(1))


def crowded(_):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:1])
    torch.set_num_threads(8)
    weight = torch.ones(1000, 1000)
    return lambda: [weight @ weight for _ in range(4)]


interval = sys.getswitchinterval()
capture("two places", two_places, steps=20)  # Enough for samples to fall into the short product.
capture("native", after_a_native_call, steps=40)
capture("short stretches", short_stretches)
capture("modules", modules, level="level2")
capture("executor", on_an_executor)
capture("coroutines", coroutines, with_stack=True)
with torch.profiler.profile(with_stack=True) as stock:
    two_places(None)()
stock.export_chrome_trace("stock.json.gz")
sys.setrecursionlimit(30_000)
for name, job in {
    "lock": beside(encode_metrics),
    "no lock": beside(multiply_without_the_lock),
    "deep and wide": deep_and_wide,
}.items():
    done = threading.Event()
    capture(name, job)
    done.set()
capture("crowded", crowded)
assert sys.getswitchinterval() == interval
assert gc.isenabled()
