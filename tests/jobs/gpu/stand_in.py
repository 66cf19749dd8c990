"""A stand-in for two GPUs, below torch's real profiler. It fails as the sources of torch, Kineto and CUDA say they do.

Tensors stay on the CPU, and it records no kernel. The job's device is number 1.
"""

import contextlib
import os
import threading
import time
from types import SimpleNamespace

import torch
from torch.autograd import profiler as autograd_profiler
from torch.profiler import ProfilerActivity

cuda, here = torch.cuda, threading.local()
state = SimpleNamespace(
    is_initialized=False, contexts=set(), busy_until={}, is_broken=False, capturing=None, is_full=False, deferred=[]
)
vars(state).update(is_attached=False, detach=threading.Event(), has_statistics=True, allocated=0, peak=0, seed=0)
state.tracing_seconds = float(os.environ.get("STAND_IN_TRACING_SECONDS", 0.004))
"""What CUPTI adds to each launch while it is attached."""


def use(index=None):
    """Every real call of the runtime does this."""
    index = getattr(here, "device", 0) if index is None else index
    if not state.is_initialized:
        state.is_initialized = True
        for call in state.deferred:
            call()
    state.contexts.add(index)
    state.detach.set()
    if state.is_broken:
        raise RuntimeError("CUDA error: device-side assert triggered")
    return index


def set_device(index):
    here.device = index
    with contextlib.suppress(RuntimeError):
        use(index)


def synchronize(device=None):
    if state.capturing:
        os._exit(70)  # The graph is ruined.
    time.sleep(max(state.busy_until.get(use(device), 0) - time.perf_counter(), 0))


def launch(seconds=0.0, index=None):
    index = use(index)
    time.sleep(state.tracing_seconds * state.is_attached)
    state.busy_until[index] = max(state.busy_until.get(index, 0), time.perf_counter()) + seconds


def statistic(read, unused=0):
    def call(index=None):
        if not state.has_statistics:
            raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")
        return read() if index == 1 else unused

    return call


class Stream:
    def __init__(self, index=None, is_current=False):
        self.index, self.is_current = use(index), is_current

    def done_at(self):
        shares_queue = self.is_current or os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS") == "1"
        return state.busy_until.get(use(self.index), 0) * shares_queue

    def query(self):
        return self.done_at() <= time.perf_counter()


class Event:
    def __init__(self, enable_timing=False):
        self.at = 0.0

    def record(self, stream=None):
        self.at = max((stream or cuda.current_stream()).done_at(), time.perf_counter())

    def query(self):
        return self.at <= time.perf_counter()

    def elapsed_time(self, later):
        return (later.at - self.at) * 1e3


class CUDAGraph:
    def capture_begin(self):
        state.capturing = threading.get_ident()

    def capture_end(self):
        state.capturing = None

    def replay(self):
        launch()


def install():
    if cuda.CUDAGraph is CUDAGraph:
        return
    prepare, disable = autograd_profiler._prepare_profiler, autograd_profiler._disable_profiler

    def attach(config, activities, **options):
        if state.capturing or (ProfilerActivity.CUDA in activities and detaching and detaching[-1].is_alive()):
            os._exit(71)
        if ProfilerActivity.CUDA in activities:
            state.is_attached, state.is_full, state.is_initialized = True, False, True
        prepare(config, activities, **options)

    def finalise():
        time.sleep(0.05)
        state.detach.clear()
        state.detach.wait()
        state.is_attached = False

    def stop():
        if state.capturing:
            os._exit(72)
        if os.environ.get("TEARDOWN_CUPTI") == "1":
            detaching.append(threading.Thread(target=finalise, daemon=True))
            detaching[-1].start()
        return disable()

    def toggle(is_on, activities):
        if ProfilerActivity.CUDA in activities:
            synchronize()
        toggle_on_host(is_on, {ProfilerActivity.CPU} & set(activities))

    toggle_on_host, autograd_profiler._toggle_collection_dynamic = autograd_profiler._toggle_collection_dynamic, toggle
    detaching, both = [], lambda: {ProfilerActivity.CPU, ProfilerActivity.CUDA}
    autograd_profiler._prepare_profiler, autograd_profiler._disable_profiler = attach, stop
    autograd_profiler._supported_activities = torch.profiler.supported_activities = both
    torch.autograd._is_kineto_stopped = lambda: state.is_full
    torch._C._cuda_hasPrimaryContext = state.contexts.__contains__
    torch.version.cuda = "12.8"
    cuda.memory._record_memory_history = lambda **_: use()
    cuda.memory._snapshot = lambda: {"segments": [], "device_traces": [[]]}
    vars(cuda).update(
        is_available=lambda: True,
        is_initialized=lambda: state.is_initialized,
        _lazy_call=lambda call, **_: call() if state.is_initialized else state.deferred.append(call),
        device_count=lambda: 2,
        current_device=lambda: getattr(here, "device", 0),
        set_device=set_device,
        synchronize=synchronize,
        current_stream=lambda index=None: Stream(index, is_current=True),
        is_current_stream_capturing=lambda: state.capturing == threading.get_ident(),
        Stream=Stream,
        Event=Event,
        CUDAGraph=CUDAGraph,
        memory_allocated=statistic(lambda: 1 + state.allocated),
        memory_stats=statistic(
            lambda: {
                "allocated_bytes.all.current": 1 + state.allocated,
                "allocated_bytes.all.peak": state.peak,
                "reserved_bytes.all.current": state.peak,
            },
            {},
        ),
        mem_get_info=lambda index: (use(index) and (1 << 34) - state.peak - 500_000_000, 1 << 34),
        get_per_process_memory_fraction=lambda _: 1.0,
        max_memory_allocated=statistic(lambda: state.peak),
        max_memory_reserved=statistic(lambda: state.peak),
        reset_peak_memory_stats=statistic(lambda: setattr(state, "peak", state.allocated)),
        get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 34),
        get_device_name=lambda _: "stand-in",
        get_rng_state_all=lambda: [torch.tensor(state.seed)],
        set_rng_state_all=lambda states: setattr(state, "seed", int(states[0])),
        manual_seed_all=lambda seed: setattr(state, "seed", seed),
        profiler=SimpleNamespace(start=use, stop=use),
        nvtx=SimpleNamespace(range_start=str, range_end=str),
    )
    autograd_profiler.emit_nvtx.__enter__ = lambda _: cuda.synchronize()
    autograd_profiler.emit_nvtx.__exit__ = lambda *_: cuda.synchronize()
