"""A training script that knows nothing of the profiler.

profiler run -c configs/static.yaml examples/plain_training.py --steps 20
"""

import argparse
import itertools

import torch
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=20)
steps = parser.parse_args().steps

model = torch.nn.Sequential(torch.nn.Linear(512, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 10))
optimizer = torch.optim.AdamW(model.parameters())
loader = DataLoader(TensorDataset(torch.randn(4096, 512), torch.randint(10, (4096,))), batch_size=256)
epochs = itertools.chain.from_iterable(itertools.repeat(loader))

for inputs, labels in itertools.islice(epochs, steps):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
print(f"loss after {steps} steps: {loss.item():.3f}")
