"""
The time of a model's forward passes inside a pipeline.

Look inside one function: with cProfile, with line_profiler, or with our Profiler.
"""

import cProfile
import functools
import inspect
import io
import itertools
import pstats
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from profiler.capture.profiler import Profiler
from profiler.common.errors import ProfilerError, import_extra

_SECONDS = 0.2
_ROWS = 15
_TRACED_CALLS = 3


def call_profile(function: Callable[[], object]) -> str:
    with cProfile.Profile() as recorder:
        _call_for_a_while(function)
    text = io.StringIO()
    pstats.Stats(recorder, stream=text).strip_dirs().sort_stats("cumulative").print_stats(_ROWS)
    return text.getvalue()


def line_profile(function: Callable[[], object]) -> str:
    """Covers the function, and those of its own file that it calls."""
    recorder = import_extra("line_profiler", "lines").LineProfiler()
    inner: Any = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    for candidate in {inner, *filter(inspect.isfunction, getattr(inner, "__globals__", {}).values())}:
        if inspect.isfunction(candidate) and candidate.__module__ == inner.__module__:
            recorder.add_function(candidate)
    with recorder:
        _call_for_a_while(function)
    text = io.StringIO()
    recorder.print_stats(text, output_unit=1e-6, stripzeros=True)
    return text.getvalue()


def trace_calls(function: Callable[[], object], folder: Path) -> str:
    """Returns the path of a trace in which each call is a step."""
    window = {"save_path": str(folder), "start_step": 1, "end_step": 1 + _TRACED_CALLS}
    with Profiler({"strict": True, "static_param": window}) as prof:
        for _ in range(1 + _TRACED_CALLS):
            function()
            prof.step()
    return prof.captures[0].paths[0]


def _call_for_a_while(function: Callable[[], object]) -> None:
    deadline = time.perf_counter() + _SECONDS
    function()
    while time.perf_counter() < deadline:
        function()


class ModelTimer:
    def __init__(self, model: Any, use_events: bool) -> None:
        self._use_events = use_events and not _uses_cuda_graphs(model)
        # Each entry gives its milliseconds when called, so that device events are only waited for on reading.
        self._entries: deque[Callable[[], float]] = deque()
        self._open: dict[int, list[Callable[[], None]]] = {}
        self._handles = [
            torch.nn.Module.register_forward_pre_hook(model, self._before),
            torch.nn.Module.register_forward_hook(model, self._after, always_call=True),
        ]

    def model_times(self) -> list[float]:
        """Milliseconds for each forward since the last call."""
        return [self._entries.popleft()() for _ in range(len(self._entries))]

    def remove(self) -> None:
        """Stop timing. What was timed so far can still be read."""
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> "ModelTimer":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _before(self, model: Any, inputs: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling():
            self._open.setdefault(threading.get_ident(), []).append(self._begin(_device_of(model, inputs)))

    def _after(self, *_: Any) -> None:
        if not torch.compiler.is_compiling() and (started := self._open.get(threading.get_ident())):
            started.pop()()
            if not started:
                del self._open[threading.get_ident()]

    def _begin(self, device: Any) -> Callable[[], None]:
        """Returns what to call when the forward ends."""
        backend = None if device.type in ("cpu", "meta") else getattr(torch, device.type)
        if backend and getattr(backend, "is_current_stream_capturing", bool)():
            # Nothing runs while a graph is captured, and waiting would break the capture.
            self._use_events = False
            return lambda: None
        if backend and self._use_events and hasattr(backend, "current_stream"):
            return self._begin_with_events(backend, backend.current_stream(device))
        synchronize = (
            (lambda: backend.synchronize(*([] if device.type == "mps" else [device]))) if backend else lambda: None
        )
        synchronize()
        began = perf_counter()

        def end() -> None:
            synchronize()
            elapsed = (perf_counter() - began) * 1e3
            self._entries.append(lambda: elapsed)

        return end

    def _begin_with_events(self, backend: Any, stream: Any) -> Callable[[], None]:
        first, last = backend.Event(enable_timing=True), backend.Event(enable_timing=True)
        first.record(stream)

        def resolve() -> float:
            last.synchronize()
            return float(first.elapsed_time(last))

        def end() -> None:
            last.record(stream)
            self._entries.append(resolve)

        return end


def profile_model_time(model: Any, use_cuda_events: bool = True) -> ModelTimer:
    """Time each forward of `model`. Read the times with `model_times()`, and stop with `remove()`.

    On an accelerator the times come from device events. Without `use_cuda_events`, or under CUDA graphs, they are
    wall time between synchronisations. On the CPU they are wall time.
    """
    if not isinstance(model, torch.nn.Module):
        raise ProfilerError(
            f"profile_model_time takes a torch.nn.Module, not a {type(model).__name__}. For a pipeline, pass its "
            ".model."
        )
    return ModelTimer(model, use_cuda_events)


def _device_of(model: Any, inputs: tuple[Any, ...]) -> Any:
    tensors = itertools.chain(model.parameters(), model.buffers(), filter(torch.is_tensor, inputs))
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def _uses_cuda_graphs(model: Any) -> bool:
    """DeepSpeed's engine, `make_graphed_callables`, or torch.compile's `reduce-overhead`."""
    compiled: Any = getattr(model, "get_compiler_config", dict)() or {}
    is_graphed = "make_graphed" in getattr(model.forward, "__qualname__", "")
    return bool(getattr(model, "enable_cuda_graph", False) or is_graphed or compiled.get("triton.cudagraphs"))
