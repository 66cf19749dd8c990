"""Ask torch what it has no public call for, about its compiler, autograd, tensors and the GPU's allocator.

What concerns torch's profiler is in torch_profiler.py, and what concerns process groups is in distributed.py.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any, TypeVar

import torch
from torch._guards import TracingContext
from torch.fx import _symbolic_trace

# Before this release, each call of torch's `get_eval_frame_callback` drops a reference, and the job crashes.
_FIRST_RELEASE_WITH_SAFE_CALLBACK = (2, 8)
_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
# The parts of torch's Python code that call operators, and are never called while an operator writes its event.
_FILES_ABOVE_OPERATORS = tuple(
    _TORCH_FOLDER + part
    for part in (
        "nn/",
        "optim/",
        "utils/data/",
        "utils/_contextlib",
        "utils/checkpoint.py",
        "autograd/function.py",
        "autograd/grad_mode.py",
        "distributions/",
        "functional.py",
        "multiprocessing/",
        # These two wrap our own calls.
        "_compile.py",
        "_dynamo/eval_frame",
    )
)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def torch_release() -> tuple[int, ...]:
    """Return torch's major and minor version, such as (2, 13)."""
    return tuple(map(int, torch.__version__.split(".")[:2]))


# Keeping our own code out of torch.compile's graphs

is_compiling = torch.compiler.is_dynamo_compiling
"""Returns True in code that dynamo is tracing."""

dynamo_callback: Callable[[], object]
"""Returns None except below a compiled function. It must not be written in Python, which dynamo would compile."""
if torch_release() >= _FIRST_RELEASE_WITH_SAFE_CALLBACK:
    dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
else:
    # This stand-in returns None until dynamo is loaded.
    dynamo_callback = functools.partial(sys.modules.get, "torch._dynamo")


@torch._disable_dynamo
def call_outside_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function without dynamo compiling it. From compiled code, that costs one graph break.

    The public `torch.compiler.disable` imports all of dynamo, which takes seconds. Torch's private form puts that off
    until its first call, so callers that can run in a job without dynamo ask `dynamo_callback` first. Every supported
    release needs this.
    """
    return function(*arguments)


def call_directly(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function. This takes the place of `call_outside_graph` where no compiled function is running."""
    return function(*arguments)


def never_compile(function: _Function) -> _Function:
    """Mark a function to run as it is below a compiled function. What it calls is compiled just as without it."""
    return _make_dynamo_skip(function, skips_callees=False)


def never_compile_below(function: _Function) -> _Function:
    """Mark a callback of Python's to run as it is. From torch 2.7 on, what it calls is not compiled either."""
    return _make_dynamo_skip(function, skips_callees=True)


def run_while_compiling(function: _Function) -> _Function:
    """Mark a function for dynamo to call once, as it compiles, and to leave out of the graph.

    The public decorator imports dynamo.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_being_traced() -> bool:
    """Return whether dynamo, torch.export, torch.jit.trace or torch.fx is making a graph of what this thread runs."""
    if TracingContext.try_get() is not None or torch._C._get_tracing_state() is not None:
        return True
    return bool(getattr(_symbolic_trace, "_is_fx_tracing_flag", False))


def uncompiled(model: Any) -> Any:
    """Return the module that was given to `torch.compile`, or `model` itself if it is not compiled."""
    return getattr(model, "_orig_mod", model)


def _make_dynamo_skip(function: _Function, skips_callees: bool) -> _Function:
    """Mark a function's code through dynamo's C interface, which does not import the rest of dynamo."""
    eval_frame = torch._C._dynamo.eval_frame
    if hasattr(eval_frame, "set_code_exec_strategy"):
        actions = eval_frame._FrameAction
        action_for_callees = actions.SKIP if skips_callees else actions.DEFAULT
        strategy = eval_frame._FrameExecStrategy(actions.SKIP, action_for_callees)
        eval_frame.set_code_exec_strategy(function.__code__, strategy)
    else:
        eval_frame.skip_code(function.__code__)
    return function


# Whether a recording may end in the middle of a step


def may_stop_mid_step() -> bool:
    """Return whether torch's profiler may be stopped at this point of a step."""
    return not (would_stop_be_traced() or callable(dynamo_callback()) or may_be_inside_an_operator())


def would_stop_be_traced() -> bool:
    """Return whether a tracer or a dispatch mode is active. Stopping runs operators, which it would put in its graph.

    No release has a public way to see the dispatch modes.
    """
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing())


def may_be_inside_an_operator() -> bool:
    """Return whether this thread's Python code may have been called by an operator.

    Torch asks tensor subclasses such as DTensor for their shapes while it writes an event. A stop there crashes.
    """
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "__torch_dispatch__":
            return True
        path = frame.f_code.co_filename
        if path.startswith(_TORCH_FOLDER) and not path.startswith(_FILES_ABOVE_OPERATORS):
            return True
        frame = frame.f_back
    return False


# Autograd


def in_backward() -> bool:
    """Return whether this thread is inside a backward pass. No release has a public way to ask.

    Autograd restores the thread's profiler when it returns, so none may start or stop below it.
    """
    return torch._C._current_graph_task_id() != -1


def autograd_nodes_made() -> int:
    """Return how many autograd nodes this thread has made so far. No release has a public way to size the graphs."""
    return int(torch._C._autograd._get_sequence_nr())


# Tensors


def plain_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield the tensors that hold a tensor's memory.

    A DTensor, a quantized weight and a sparse tensor each wrap other tensors. A meta or lazy tensor has no memory.
    """
    if hasattr(tensor, "__tensor_flatten__"):
        inner_names = tensor.__tensor_flatten__()[0]
        for name in inner_names:
            inner = getattr(tensor, name)
            if isinstance(inner, torch.Tensor):
                yield from plain_tensors(inner)
    elif tensor.is_sparse:
        yield from (tensor._indices(), tensor._values())
    elif tensor.layout == torch.strided and not tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
        yield tensor


def is_sharded(parameter: torch.Tensor) -> bool:
    """Return whether a parameter is sharded, by either version of FSDP or by tensor parallelism."""
    placements = getattr(parameter, "placements", ())
    if any(placement.is_shard() for placement in placements):
        return True
    return hasattr(parameter, "_fsdp_flattened") or hasattr(parameter, "_local_shard")


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """Return a parameter's gradient, or None for a view of a flat parameter, which torch would warn about."""
    return parameter.grad if parameter.is_leaf else None


def version_of(tensor: torch.Tensor) -> int | None:
    """Return how often a tensor has been changed in place, or None for one that was made in inference mode.

    Autograd counts that, under a private name.
    """
    return None if tensor.is_inference() else int(tensor._version)


# The GPU and its allocator. `device` is a module such as `torch.cuda`.


def find_cuda_context_check() -> Callable[[int], bool] | None:
    """Return a function that says whether the job has a context on the GPU with a given index.

    Every public call that could tell would open one. The result is None in a build without CUDA.
    """
    return getattr(torch._C, "_cuda_hasPrimaryContext", None)


def after_device_initialises(device: ModuleType, action: Callable[[], None]) -> None:
    """Run `action` once the job has initialised the device, which each of the functions below would otherwise do."""
    if hasattr(device, "_lazy_call"):
        device._lazy_call(action)
    else:
        action()


def start_allocator_history(device: ModuleType, stacks: str, max_entries: int | None) -> None:
    """Start to record the allocator's history. Torch documents this call, but its name is private in every release."""
    device.memory._record_memory_history(stacks=stacks, max_entries=max_entries or sys.maxsize)


def stop_allocator_history(device: ModuleType) -> None:
    """Stop recording the allocator's history, through the same call that starts it."""
    device.memory._record_memory_history(enabled=None)


def take_allocator_snapshot(device: ModuleType) -> dict[str, Any]:
    """Return the allocator's blocks and history. Torch documents this call too, under a private name."""
    return device.memory._snapshot()


def add_out_of_memory_observer(device: ModuleType, observer: Callable[..., None]) -> None:
    """Have the allocator call `observer` when it runs out of memory, if this build can.

    Torch cannot remove an observer, so this one stays for the life of the process.
    """
    device_type = device.__name__.rpartition(".")[2]
    native_module = sys.modules["torch_npu"]._C if device_type == "npu" else torch._C
    attach = getattr(native_module, f"_{device_type}_attach_out_of_memory_observer", None)
    if attach:
        attach(observer)
