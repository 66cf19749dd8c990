"""What the jobs do to a device, on a real GPU and on the stand-in. Each job uses the last device."""

import contextlib
import os
import subprocess
import time
from pathlib import Path

import torch

from profiler.records.journal import JournalWriter


class Cuda:
    def __init__(self):
        self.index = torch.cuda.device_count() - 1
        self.device = torch.device("cuda", self.index)
        self._cycles_per_second = None

    def begin(self):
        torch.cuda.set_device(self.index)
        self._tiny = torch.ones(8, device=self.device)
        for _ in range(2):
            torch.cuda.synchronize()
            began = time.perf_counter()
            torch.cuda._sleep(200_000_000)
            torch.cuda.synchronize()
        self._cycles_per_second = 200_000_000 / (time.perf_counter() - began)

    def busy(self, seconds):
        """Queues work of that length, and returns at once."""
        self._tiny.neg()
        torch.cuda._sleep(int(seconds * self._cycles_per_second))

    def launches(self):
        for _ in range(500):
            self._tiny.neg()

    def break_device(self):
        self._tiny[torch.full((1,), 99, device=self.device)]

    def fill_buffers(self):
        """The test has made them small."""
        for _ in range(150_000):
            self._tiny.neg()

    def allocate(self, size):
        torch.empty(size, dtype=torch.uint8, device=self.device)

    def plug_allocator(self):
        source = """#include <cstddef>
        extern "C" { int cudaMalloc(void**, size_t); int cudaFree(void*);
        void* take(size_t size, int, void*) { void* p = nullptr; cudaMalloc(&p, size); return p; }
        void give(void* p, size_t, int, void*) { cudaFree(p); } }"""
        subprocess.run(["g++", "-xc++", "-shared", "-fPIC", "-o", "plain.so", "-"], input=source, text=True, check=True)
        torch.cuda.memory.change_current_allocator(
            torch.cuda.memory.CUDAPluggableAllocator("./plain.so", "take", "give")
        )

    def capturing(self, graph):
        return torch.cuda.graph(graph)

    def is_tracing(self):
        """Whether CUPTI is attached. A real one does not say."""
        return

    def contexts(self):
        return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]


class StandIn(Cuda):
    def __init__(self):
        from gpu import stand_in

        stand_in.install()
        self._gpu, self.index, self.device = stand_in, 1, torch.device("cpu")

    def begin(self):
        torch.cuda.set_device(self.index)

    def busy(self, seconds):
        torch.ones(8).neg()
        self._gpu.launch(seconds)

    def launches(self):
        time.sleep(0.01)
        self.busy(0)

    def is_tracing(self):
        return self._gpu.state.is_attached

    def break_device(self):
        self._gpu.state.is_broken = True

    def fill_buffers(self):
        self._gpu.state.is_full = True

    def allocate(self, size):
        self._gpu.state.peak = max(self._gpu.state.peak, size)

    def plug_allocator(self):
        self._gpu.state.has_statistics = False

    @contextlib.contextmanager
    def capturing(self, graph):
        graph.capture_begin()
        yield
        graph.capture_end()


def keep_journals():
    """The watcher deletes a journal when its job has ended. A second name keeps it, for `make test-gpu`'s folder."""
    create = JournalWriter.__init__

    def create_and_link(journal, path, job):
        create(journal, path, job)
        os.makedirs("journals", exist_ok=True)
        os.link(path, Path("journals", path.name))

    JournalWriter.__init__ = create_and_link


def choose(name):
    return {"cuda": Cuda, "stand-in": StandIn}[name]()
