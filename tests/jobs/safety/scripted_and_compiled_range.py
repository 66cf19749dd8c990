"""Scripts and compiles a function with a range inside a window."""

import torch
from common import make


def ranged(x):
    with torch.autograd.profiler.record_function("训练"):
        return x.sin()


compiled = torch.compile(ranged, backend="eager", fullgraph=True)
scripted = getattr(torch.jit, "script", lambda function: function)  # Torch 2.16 has no TorchScript.
with make(0, 1) as prof, torch._dynamo.config.patch(error_on_recompile=True):
    ranged(torch.ones(2)), scripted(ranged)(torch.ones(2)), compiled(torch.ones(2))
    prof.step()
    compiled(torch.ones(2))
