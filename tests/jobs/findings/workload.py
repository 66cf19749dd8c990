"""The training loop in which the other jobs here plant their faults."""

import gc
import time

import torch
from common import make

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(768, 768), torch.nn.ReLU(), torch.nn.Linear(768, 768))


class Data(torch.utils.data.Dataset):
    def __init__(self, delay):
        self.delay, self.batch = delay, torch.randn(384, 768)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        time.sleep(self.delay)
        return self.batch


def train(name, extra=lambda: None, delay=0, net=net, **options):
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    gc.collect()
    with make(2, 6, save_path=name, **options) as prof:
        for batch in torch.utils.data.DataLoader(Data(delay), batch_size=None):
            extra()
            net(batch).mean().backward()
            optimizer.step(), optimizer.zero_grad(), prof.step()
