"""Trains with each fault of a single rank planted, and again with it removed."""

# Each lambda is used up before the loop goes on.
# ruff: noqa: B023

import gc

import torch
from workload import train

for is_planted in (True, False):
    suffix = "" if is_planted else "-removed"
    train("data_loading" + suffix, delay=0.1 * is_planted)

    rows = list(torch.ones(9000, 4))
    block = torch.stack(rows)
    train("small_ops" + suffix, (lambda: sum(rows)) if is_planted else block.neg, level="level0")
    rows.clear()

    big = torch.ones(4000, 4000)
    train("copies" + suffix, (lambda: [big.t().contiguous() for _ in range(2)]) if is_planted else big.t)

    garbage = [[] for _ in range(1_000_000)]
    train("gc_pause" + suffix, gc.collect if is_planted else lambda: None)
    del garbage

    torch._dynamo.reset()
    compiled, sizes = torch.compile(lambda x: x.sin() + 1, backend="aot_eager", dynamic=False), iter(range(2, 99))
    train("recompile" + suffix, lambda: compiled(torch.ones(next(sizes) if is_planted else 2)))

    kept = []
    keep = kept.append if is_planted else len
    train("memory_growth" + suffix, lambda: keep(torch.ones(300_000)), with_memory=True)
