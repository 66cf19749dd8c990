"""Compiles in several ways, before the profiler starts and after, and prints dynamo's counts: compiles.py MODE"""

import subprocess
import sys

import cloudpickle
import torch
from torch import nn
from torch._dynamo.utils import counters


class Net(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.breaks = breaks

    def forward(self, batch):
        batch = self.layer(batch)
        if self.breaks:
            torch._dynamo.graph_break()
        return batch.relu()


class Layer(Net):
    """As the layers of transformers do, it has a `__call__` of its own."""

    def __call__(self, batch):
        return super().__call__(batch)


class OwnOptimizer(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.mul_(0.99)


def compiled(function, **options):
    return torch.compile(function, backend="eager", **options)


torch.manual_seed(0)
models = whole, in_place, broken, hooked, trained = Net(), Net(), Net(breaks=True), Layer(), Net()
in_place.compile(backend="eager")
hooked.register_forward_hook(lambda *_: None)
optimizer, own_optimizer = torch.optim.Adam(trained.parameters()), OwnOptimizer(hooked.parameters())
layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
fused_calls, fused = [], torch._transformer_encoder_layer_fwd
torch._transformer_encoder_layer_fwd = lambda *arguments: (fused_calls.append(1), fused(*arguments))[1]


def train(batch):
    trained(batch).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


functions = [
    compiled(lambda batch: hooked(batch) + 1, fullgraph=True),
    compiled(whole, fullgraph=True),
    in_place,
    compiled(lambda batch: broken(batch) + 1),
    compiled(lambda _: own_optimizer.step(), fullgraph=True),
    compiled(train),
]
prof = None
for step in range(16):
    if step == 2 and sys.argv[1] == "attach":
        from profiler import Profiler

        window = {"start_step": 5, "end_step": 10, "with_memory": True, "analyse_flag": False}
        prof = Profiler({"strict": True, "monitor": {"enable": True}, "static_param": window}).start(step)
        for model in (*models, layer):
            prof.attach(model)
    for function in functions:
        function(torch.ones(4))
    with torch.no_grad():
        layer(torch.ones(1, 2, 4))
    if prof:
        prof.stop() if step == 13 else prof.step()
    print(counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()), len(fused_calls))
# A copy with its classes works where the profiler is not installed.
load = "import pickle, sys; sys.modules['profiler'] = None; pickle.load(sys.stdin.buffer)[1].step()"
subprocess.run([sys.executable, "-E", "-c", load], input=cloudpickle.dumps([hooked, own_optimizer]), check=True)
print(trained.layer.weight.tolist(), hooked.layer.weight.tolist())
