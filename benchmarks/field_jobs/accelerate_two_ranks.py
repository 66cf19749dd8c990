"""Accelerate trains a small transformer on two ranks."""

import reporting
import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 4

accelerator = Accelerator(cpu=True)
layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 512, batch_first=True), 2)
model = nn.Sequential(nn.Embedding(4000, 128), layers, nn.Flatten(), nn.Linear(32 * 128, 10))
optimizer = torch.optim.AdamW(model.parameters())
data = TensorDataset(torch.randint(4000, (1600, 32)), torch.randint(10, (1600,)))
loader = DataLoader(data, batch_size=16, shuffle=True)
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
losses = []
with reporting.loop(lambda: len(losses) / (EPOCHS * len(loader))):
    for _ in range(EPOCHS):
        for tokens, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(tokens), labels)
            accelerator.backward(loss)
            optimizer.step()
            losses.append(loss.item())
reporting.report([losses, *model.parameters()], updates=len(losses))
accelerator.end_training()
