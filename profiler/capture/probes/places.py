"""Every function that we wrap, but for those of module_calls.py, optimizer_steps.py and loader_workers.py."""

import sys

import torch
import torch.distributed as dist
import torch.fx
from torch.autograd import profiler as autograd_profiler
from torch.utils.data._utils import fetch
from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from profiler.capture.probes.probe import Probe

# No release has a hook for a DataLoader's fetch, or for a backward pass.
LOADER_FETCH = Probe(lambda: _BaseDataLoaderIter, "__next__")
BACKWARD_PASS = Probe(lambda: torch.autograd, "_engine_run_backward")
# Nor for the start of an epoch, or for a save. torch.save itself is left alone, since pickle finds it by its name.
EPOCH_START = Probe(lambda: DataLoader, "__iter__")
SAVING = Probe(lambda: torch.serialization, "_save")
# Only for `profiler compare`: a worker's making of one batch, and the factor by which a loss is scaled.
WORKER_FETCHES = (
    Probe(lambda: fetch._MapDatasetFetcher, "fetch"),
    Probe(lambda: fetch._IterableDatasetFetcher, "fetch"),
)
LOSS_SCALING = Probe(lambda: torch.amp.GradScaler, "scale")

# Gloo's events name no peer, its flight recorder has no sends or receives, and neither shows when the program waits.
SEND = Probe(lambda: dist.ProcessGroup, "send")
RECEIVE = Probe(lambda: dist.ProcessGroup, "recv")
WORK_WAIT = Probe(lambda: dist.Work, "wait")

# Torch has one recorder for each process. A second profiler would take it from ours, which then crashes at export.
PROFILER_STARTS = (
    Probe(lambda: autograd_profiler.profile, "_prepare_trace"),
    Probe(lambda: autograd_profiler.emit_nvtx, "__enter__"),
    Probe(lambda: autograd_profiler.emit_itt, "__enter__"),
)

# The replay of a CUDA graph runs no Python of the step that it holds. And its capture must not be disturbed.
GRAPH_CAPTURE_BEGIN = Probe(lambda: torch.cuda.CUDAGraph, "capture_begin")
GRAPH_CAPTURE_END = Probe(lambda: torch.cuda.CUDAGraph, "capture_end")
GRAPH_REPLAY = Probe(lambda: torch.cuda.CUDAGraph, "replay")

# While it traces, torch.fx has a `Module.__call__` of its own in place of ours.
FX_PATCHES_END = Probe(lambda: torch.fx._symbolic_trace._Patcher, "__exit__")

# transformers' generate() has no hook that works without its caller's help.
GENERATION_MODULE = "transformers.generation.utils"
GENERATE = Probe(lambda: sys.modules[GENERATION_MODULE].GenerationMixin, "generate")
STOPPING_CRITERIA = Probe(lambda: sys.modules[GENERATION_MODULE].StoppingCriteriaList, "__call__")
