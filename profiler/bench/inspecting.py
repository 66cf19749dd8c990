"""See where the time goes inside one function or pipeline.

`profile_model_time` times a model's forward passes while other code calls it. The other functions run a function under
cProfile, under line_profiler or under our Profiler, for `profiler compare` and `profiler bench`.
"""

import cProfile
import functools
import inspect
import io
import itertools
import pstats
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from types import ModuleType
from typing import Any

import torch

from profiler.capture.profiler import Profiler
from profiler.common.errors import ProfilerError, import_extra

# Under cProfile and line_profiler, a function is called again and again for this long.
_PROFILED_SECONDS = 0.2
_CPROFILE_ROWS = 15
# A trace leaves out the first calls, which are cold, and holds the next ones.
_UNTRACED_CALLS = 1
_TRACED_CALLS = 3


# A checkpoint of a timed model holds this class through the model's hooks. So it keeps its module, its name, its
# attributes and the names of the two hooks.
class ModelTimer:
    """Times each forward pass of a model, through hooks on it, until `remove()` or the end of a `with` block."""

    def __init__(self, model: torch.nn.Module, use_events: bool) -> None:
        self._use_events = use_events and not _uses_cuda_graphs(model)
        # Each entry gives its milliseconds when called, so that device events are only waited for on reading.
        self._entries: deque[Callable[[], float]] = deque()
        # For each thread, this holds what ends the timing of each forward pass that it has begun, the innermost last.
        self._open: dict[int, list[Callable[[], None]]] = {}
        self._handles = [
            torch.nn.Module.register_forward_pre_hook(model, self._before),
            torch.nn.Module.register_forward_hook(model, self._after, always_call=True),
        ]

    def model_times(self) -> list[float]:
        """Return the milliseconds of each forward pass since the last call."""
        times_ms = []
        for _ in range(len(self._entries)):
            read_ms = self._entries.popleft()
            times_ms.append(read_ms())
        return times_ms

    def remove(self) -> None:
        """Stop timing. What was timed so far can still be read."""
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> "ModelTimer":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def _before(self, model: torch.nn.Module, inputs: tuple[object, ...]) -> None:
        if torch.compiler.is_compiling():
            return
        open_passes = self._open.setdefault(threading.get_ident(), [])
        open_passes.append(self._begin(_device_of(model, inputs)))

    def _after(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            return
        thread = threading.get_ident()
        open_passes = self._open.get(thread)
        if not open_passes:
            return
        end_timing = open_passes.pop()
        end_timing()
        if not open_passes:
            del self._open[thread]

    def _begin(self, device: torch.device) -> Callable[[], None]:
        """Begin to time a forward pass, and return what to call when it ends."""
        if device.type in ("cpu", "meta"):
            return self._begin_with_wall_clock(_do_nothing)
        backend = getattr(torch, device.type)
        if hasattr(backend, "is_current_stream_capturing") and backend.is_current_stream_capturing():
            # Nothing runs while a graph is captured, and waiting would break the capture.
            self._use_events = False
            return _do_nothing
        if self._use_events and hasattr(backend, "current_stream"):
            return self._begin_with_events(backend, backend.current_stream(device))
        if device.type == "mps":
            return self._begin_with_wall_clock(backend.synchronize)
        return self._begin_with_wall_clock(lambda: backend.synchronize(device))

    def _begin_with_wall_clock(self, synchronize: Callable[[], None]) -> Callable[[], None]:
        synchronize()
        start = perf_counter()

        def end() -> None:
            synchronize()
            elapsed_ms = (perf_counter() - start) * 1e3
            self._entries.append(lambda: elapsed_ms)

        return end

    def _begin_with_events(self, backend: ModuleType, stream: "torch.Stream") -> Callable[[], None]:
        start_event = backend.Event(enable_timing=True)
        end_event = backend.Event(enable_timing=True)
        start_event.record(stream)

        def read_ms() -> float:
            end_event.synchronize()
            return float(start_event.elapsed_time(end_event))

        def end() -> None:
            end_event.record(stream)
            self._entries.append(read_ms)

        return end


def profile_model_time(model: torch.nn.Module, use_cuda_events: bool = True) -> ModelTimer:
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


def run_under_cprofile(function: Callable[[], object]) -> str:
    """Run the function under cProfile, and return the table of its costliest calls."""
    with cProfile.Profile() as recorder:
        _call_for_a_while(function)
    text = io.StringIO()
    stats = pstats.Stats(recorder, stream=text)
    stats.strip_dirs().sort_stats("cumulative").print_stats(_CPROFILE_ROWS)
    return text.getvalue()


def run_under_line_profiler(function: Callable[[], object]) -> str:
    """Run the function under line_profiler, and return the tables for it and for those of its file that it calls."""
    recorder = import_extra("line_profiler", "lines").LineProfiler()
    unwrapped: Any = inspect.unwrap(function.func if isinstance(function, functools.partial) else function)
    module_globals = getattr(unwrapped, "__globals__", {})
    candidates = {unwrapped, *filter(inspect.isfunction, module_globals.values())}
    for candidate in candidates:
        if inspect.isfunction(candidate) and candidate.__module__ == unwrapped.__module__:
            recorder.add_function(candidate)
    with recorder:
        _call_for_a_while(function)
    text = io.StringIO()
    recorder.print_stats(text, output_unit=1e-6, stripzeros=True)
    return text.getvalue()


def trace_calls(function: Callable[[], object], folder: Path) -> str:
    """Capture a few calls of the function, each as one step, and return the path of the trace."""
    call_count = _UNTRACED_CALLS + _TRACED_CALLS
    static_param = {"save_path": str(folder), "start_step": _UNTRACED_CALLS, "end_step": call_count}
    with Profiler({"strict": True, "static_param": static_param}) as profiler:
        for _ in range(call_count):
            function()
            profiler.step()
    return profiler.captures[0].paths[0]


def _call_for_a_while(function: Callable[[], object]) -> None:
    deadline = perf_counter() + _PROFILED_SECONDS
    function()
    while perf_counter() < deadline:
        function()


def _do_nothing() -> None:
    pass


def _device_of(model: torch.nn.Module, inputs: tuple[object, ...]) -> torch.device:
    """Return the device of the first parameter, buffer or input tensor, or else the CPU."""
    tensors = itertools.chain(model.parameters(), model.buffers(), filter(torch.is_tensor, inputs))
    first_tensor = next(tensors, None)
    if first_tensor is None:
        return torch.device("cpu")
    return first_tensor.device


def _uses_cuda_graphs(model: torch.nn.Module) -> bool:
    """Return whether DeepSpeed, `make_graphed_callables` or torch.compile's `reduce-overhead` has graphed the model."""
    compiler_config: dict[str, object] = {}
    if hasattr(model, "get_compiler_config"):
        compiler_config = model.get_compiler_config() or {}
    is_graphed_callable = "make_graphed" in getattr(model.forward, "__qualname__", "")
    is_graphed_by_deepspeed = getattr(model, "enable_cuda_graph", False)
    return bool(is_graphed_by_deepspeed or is_graphed_callable or compiler_config.get("triton.cudagraphs"))
