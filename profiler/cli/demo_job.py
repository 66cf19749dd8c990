"""One rank of the job that `profiler demo` runs."""

import sys
import time
from statistics import median

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset

from profiler.capture.profiler import Profiler

VOCABULARY, LENGTH, WIDTH, BATCH, STEPS = 512, 128, 128, 8, 30
SLOW_RANK = 1
# The slow storage takes about as long as a step computes, however busy this machine is.
SLOW_SHARE = 0.8
TIMED_STEPS = 8


class Sentences(Dataset):
    def __init__(self) -> None:
        self._tokens = torch.randint(VOCABULARY, (STEPS * BATCH, LENGTH + 1))
        self.seconds_for_each = 0.0

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: int) -> torch.Tensor:
        time.sleep(self.seconds_for_each)  # Stands for slow storage.
        return self._tokens[index]


def train(save_path: str, store: str, world_size: int, rank: int) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world_size)
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)
    model = nn.parallel.DistributedDataParallel(
        nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), encoder, nn.Linear(WIDTH, VOCABULARY))
    )
    optimizer = torch.optim.AdamW(model.parameters())
    config = {
        "static_param": {"save_path": save_path, "start_step": 10, "end_step": 14, "with_memory": True},
        "monitor": {"enable": True, "ignore_steps": 3, "max_captures": 0},
    }
    sentences, lengths = Sentences(), []
    with Profiler(config) as prof:
        prof.attach(model, optimizer)
        for tokens in prof.timed(DataLoader(sentences, BATCH)):
            began = time.perf_counter()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()).backward()
            optimizer.step()
            lengths.append(time.perf_counter() - began)
            if rank == SLOW_RANK and 1 < len(lengths) <= TIMED_STEPS:
                sentences.seconds_for_each = SLOW_SHARE * median(lengths[1:]) / BATCH
            prof.step()
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    train(sys.argv[1], sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
