"""
Record the device allocator's history. Torch documents these calls, but their names are private in every release.

Whether the job has a context on a GPU. Every public call that could tell would open one.

How often a tensor has been changed in place. Autograd counts that, under a private name.

The memory behind a tensor. A DTensor, a quantized weight and a sparse tensor each wrap other tensors.

Ask autograd whether a backward pass is running, and how large its graphs are. No release has a public way.

Whether a recording may end in the middle of a step. No release has a public way to see the dispatch modes.

Keep our own code out of `torch.compile`'s graphs.

The public `torch.compiler.disable` imports all of dynamo, which takes seconds. Torch's private form puts that
off until its first call, so callers that can run in a job without dynamo ask `dynamo_callback` first. Every supported
release needs this.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
from torch._guards import TracingContext
from torch.fx import _symbolic_trace

from profiler.capture.private.libtorch import release

F = TypeVar("F", bound=Callable[..., Any])
is_compiling = torch.compiler.is_dynamo_compiling
# Returns None except below a compiled function. It must not be written in Python, which dynamo would compile.
dynamo_callback: Callable[[], object]
if release() >= (2, 8):
    dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
else:
    # There each call of torch's function drops a reference, and the job crashes. This is None until dynamo is loaded.
    dynamo_callback = functools.partial(sys.modules.get, "torch._dynamo")


@torch._disable_dynamo
def call_outside_graph(function: Callable[..., Any], *arguments: Any) -> Any:
    """From compiled code: one graph break. Below a compiled function: keeps dynamo from compiling our own code."""
    return function(*arguments)


def call_directly(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def never_compile(function: F) -> F:
    """Below a compiled function, this one runs as it is. What it calls is compiled just as it would be without it."""
    return _skip(function, skips_callees=False)


def never_compile_below(function: F) -> F:
    """The same, for a callback of Python's. From torch 2.7 on, what it calls is not compiled either."""
    return _skip(function, skips_callees=True)


def _skip(function: F, skips_callees: bool) -> F:
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        actions = frames._FrameAction
        strategy = frames._FrameExecStrategy(actions.SKIP, actions.SKIP if skips_callees else actions.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)
    return function


def run_while_compiling(function: F) -> F:
    """Dynamo calls it once, as it compiles, and leaves it out of the graph. The public decorator imports dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def is_being_traced() -> bool:
    """Whether dynamo, torch.export, torch.jit.trace or torch.fx is making a graph of what this thread runs."""
    if TracingContext.try_get() is not None or torch._C._get_tracing_state() is not None:
        return True
    return bool(getattr(_symbolic_trace, "_is_fx_tracing_flag", False))


def uncompiled(model: Any) -> Any:
    """The module that was given to `torch.compile`, or `model` itself."""
    return getattr(model, "_orig_mod", model)


_TORCH = os.path.dirname(torch.__file__) + os.sep
# Torch's Python that calls operators, and is never called while one writes its event. The last two wrap our own calls.
_ABOVE_OPERATORS = tuple(
    _TORCH + part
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
        "_compile.py",
        "_dynamo/eval_frame",
    )
)


def may_be_inside_an_operator() -> bool:
    """Torch asks tensor subclasses such as DTensor for their shapes while it writes an event. A stop there crashes."""
    frame: FrameType | None = sys._getframe()
    while frame:
        path = frame.f_code.co_filename
        if frame.f_code.co_name == "__torch_dispatch__" or (
            path.startswith(_TORCH) and not path.startswith(_ABOVE_OPERATORS)
        ):
            return True
        frame = frame.f_back
    return False


def is_tracing() -> bool:
    """Stopping runs operators, which a tracer would put in its graph."""
    return bool(torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch.jit.is_tracing())


def may_interrupt() -> bool:
    return not (is_tracing() or callable(dynamo_callback()) or may_be_inside_an_operator())


def in_backward() -> bool:
    """Autograd restores the thread's profiler when it returns, so none may start or stop below it."""
    return torch._C._current_graph_task_id() != -1


def autograd_nodes_made() -> int:
    """By this thread, so far."""
    return int(torch._C._autograd._get_sequence_nr())


def plain_tensors(tensor: Any) -> Iterator[torch.Tensor]:
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            if isinstance(inner := getattr(tensor, name), torch.Tensor):
                yield from plain_tensors(inner)
    elif tensor.is_sparse:
        yield from (tensor._indices(), tensor._values())
    elif tensor.layout == torch.strided and not tensor.is_meta and not torch.nn.parameter.is_lazy(tensor):
        yield tensor


def is_sharded(parameter: Any) -> bool:
    """By FSDP in either version, or by tensor parallelism."""
    placements = getattr(parameter, "placements", ())
    return (
        any(one.is_shard() for one in placements)
        or hasattr(parameter, "_fsdp_flattened")
        or hasattr(parameter, "_local_shard")
    )


def gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    """Torch warns if a view of a flat parameter is asked for its gradient."""
    return parameter.grad if parameter.is_leaf else None


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else int(tensor._version)


def cuda_context_test() -> Callable[[int], bool] | None:
    """It takes a device's index. None in a build without CUDA."""
    return getattr(torch._C, "_cuda_hasPrimaryContext", None)


def once_initialised(device: Any, action: Callable[[], None]) -> None:
    """Every call below would initialise the device. This leaves that to the job."""
    getattr(device, "_lazy_call", lambda call: call())(action)


def start_history(device: Any, stacks: str, max_entries: int | None) -> None:
    device.memory._record_memory_history(stacks=stacks, max_entries=max_entries or sys.maxsize)


def stop_history(device: Any) -> None:
    device.memory._record_memory_history(enabled=None)


def take_snapshot(device: Any) -> Any:
    return device.memory._snapshot()


def on_out_of_memory(device: Any, observer: Callable[..., None]) -> None:
    """Torch cannot remove an observer, so this one stays for the life of the process."""
    name = device.__name__.rpartition(".")[2]
    native = sys.modules["torch_npu"]._C if name == "npu" else torch._C
    if attach := getattr(native, f"_{name}_attach_out_of_memory_observer", None):
        attach(observer)
