"""A job whose memory leaks, or only seems to: memory_growing_job.py KIND MEGABYTES_A_SECOND SECONDS CACHE_MEGABYTES"""

import os
import random
import sys
import time

import torch

import profiler

KIND, (RATE, SECONDS, CACHE) = sys.argv[1], map(float, sys.argv[2:])
STEP_SECONDS = 0.1
EACH, ENTRIES = int(RATE * 1e6 * STEP_SECONDS), int(CACHE / RATE / STEP_SECONDS)
kept, cache = [], {}


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return ENTRIES if KIND == "worker_cache" else 10**6

    def __getitem__(self, index):
        if KIND in ("workers", "worker_cache"):
            kept.append(b"x" * EACH)
        return torch.ones(EACH // 4 if KIND == "batches" else 8)


def work(model, batch, step):
    rows = {"graphs": EACH // 1024, "uneven": random.randint(1, 1 + int(CACHE * 200))}.get(KIND, 64)
    loss = model(torch.ones(rows, 4)).tanh().mean()
    if KIND == "graphs":
        kept.append(loss)
        loss = model(torch.ones(4)).sum()
    elif KIND in ("objects", "batches"):
        kept.append(batch if KIND == "batches" else [b"x" * (EACH // 100) for _ in range(100)])
    elif KIND in ("cache", "random_cache"):
        key = random.randrange(ENTRIES) if KIND == "random_cache" else step % ENTRIES
        cache[key] = cache.get(key) or b"x" * EACH
    elif KIND == "evaluation":
        kept.append(b"x" * EACH) if step % ENTRIES else kept.clear()
    loss.backward()


def batches():
    workers = 2 * (KIND in ("workers", "worker_cache", "batches"))
    while True:
        yield from torch.utils.data.DataLoader(Samples(), batch_size=None, num_workers=workers)


if __name__ == "__main__":
    torch.set_num_threads(1)
    model = torch.nn.Linear(4, 256)
    config = {"profile_type": "dynamic", "monitor": {"enable": True}, "static_param": {"save_path": "out"}}
    with profiler.Profiler(config) as prof:
        began = time.monotonic()
        for step, batch in enumerate(batches()):
            if step * STEP_SECONDS > SECONDS or os.path.exists("stop"):
                break
            work(model, batch, step)
            time.sleep(max(began + (step + 1) * STEP_SECONDS - time.monotonic(), 0))
            prof.step()
