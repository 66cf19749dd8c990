"""What we need of `torch.profiler` beyond its public interface, and our ways around its faults.

Each function gives its reason. `profile` is a `torch.profiler.profile`, which wraps an inner profiler of
`torch.autograd` as `profile.profiler`. Where its type is `Any`, it may also be torch_npu's, which has the same
interface.
"""

import contextlib
import gc
import os
import sys
import threading
import time
import traceback
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.autograd.profiler import record_function

from profiler.capture.guard import patch
from profiler.capture.private.libtorch import take_profiler_from_thread
from profiler.common.stacks import is_user_code
from profiler.common.units import printable
from profiler.records.capture_notes import encode_name
from profiler.records.schedule import Window
from profiler.trace.classify import MODULE_PREFIX

# The methods of `profile` that ask whether CUDA graphs are on, and so import torch's compiler.
_METHODS_THAT_IMPORT_INDUCTOR = ("prepare_trace", "start_trace")

_CUPTI_TEARDOWN_VARIABLE = "TEARDOWN_CUPTI"
# From this version of CUDA on, CUPTI may be detached from a job that uses CUDA graphs.
_FIRST_CUDA_SAFE_WITH_GRAPHS = (12, 6)
# How long to wait for Kineto's thread to detach CUPTI, and how often to look whether it has.
_MAX_CUPTI_TEARDOWN_SECONDS = 2.0
_CUPTI_POLL_SECONDS = 0.002

_RECORD_FUNCTION_GLOBALS = vars(sys.modules[record_function.__module__])

# These limit how long the tree of events is read, and for how many calls the line is kept.
_MAX_EVENT_TREE_SECONDS = 1.0
_MAX_CALL_LINES = 10_000
_PYTHON_CALL_TAGS = (torch._C._profiler._EventType.PyCall, torch._C._profiler._EventType.PyCCall)
# The attributes under which torch.compile, FSDP and activation checkpointing keep the module that they wrap.
_WRAPPER_ATTRIBUTES = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}

_NamedModules = list[tuple[str, torch.nn.Module]]
"""What a model's `named_modules()` yields. The model itself comes first."""


# Making a profile


def new_profile(**options: Any) -> torch.profiler.profile:
    """Make a `torch.profiler.profile` that does not import torch's compiler.

    To learn whether CUDA graphs are on, torch imports the compiler's config, and with it 800 modules. That takes
    seconds, and many more if the job has busy threads. If the job has not imported the compiler, the graphs are off. So
    this one object gets copies of the methods that ask, for which an attribute that torch would import on demand is
    absent. Nothing global changes.
    """
    profile_class = torch.profiler.profile
    if not isinstance(profile_class, type):  # Other code has replaced the class.
        return profile_class(**options)
    profile: Any = object.__new__(profile_class)
    for name in _METHODS_THAT_IMPORT_INDUCTOR:
        method = getattr(profile_class, name, None)
        if isinstance(method, types.FunctionType):
            copy_globals = {**method.__globals__, "hasattr": _hasattr_without_importing}
            copy = types.FunctionType(method.__code__, copy_globals, None, method.__defaults__, method.__closure__)
            setattr(profile, name, types.MethodType(copy, profile))
    profile.__init__(**options)
    return profile


def experimental_config(**wanted: bool) -> Any:
    """Return a config that turns on those of the wanted options that this release has.

    The class is private, though `profile` takes one. Only its docstring says which options it has.
    """
    config_class = torch._C._profiler._ExperimentalConfig
    signature = config_class.__init__.__doc__ or ""
    options = {name: True for name, is_wanted in wanted.items() if is_wanted and name in signature}
    return config_class(**options)


def npu_experimental_config(npu_profiler: ModuleType, **options: Any) -> Any:
    """Return torch_npu's config with these options. torch_npu documents the class, though its name is private."""
    return npu_profiler._ExperimentalConfig(**options)


def device_type_of(activity: torch.profiler.ProfilerActivity) -> str:
    """Return the type of device that an activity records, such as "cuda"."""
    # Other vendors' devices share one activity, whose name says nothing.
    if activity.name == "PrivateUse1":
        return torch._C._get_privateuse1_backend_name()
    return activity.name.lower()


def disable_device_handling(profile: torch.profiler.profile) -> None:
    """Make a prepared profile forget the device's name, which it would use for two things that we do better.

    It synchronises at the stop: on the current device only, for good if a peer has died, and raising after a device
    error, which loses the trace. And when CUPTI's buffers are full, it stops in the middle of `step()` without a sign.
    """
    profile.use_device = None
    if profile.profiler is not None:
        profile.profiler.use_device = None


def disable_step_marks(profile: torch.profiler.profile) -> None:
    """Keep a profile from marking the steps, which it always does if it has a schedule."""
    profile.record_steps = False


def _hasattr_without_importing(owner: object, name: str) -> bool:
    if owner is torch and name == "_inductor":
        return "torch._inductor" in sys.modules
    return hasattr(owner, name)


# Driving a profile through one window


def window_schedule(schedule: Callable[..., Any], window: Window, step: int) -> Callable[[int], Any]:
    """Return a schedule in global steps, for a profile that starts at `step`. `schedule` is torch's or torch_npu's.

    The result stays on its last action, so that we decide when the window ends.
    """
    warmup_steps = max(window.start - step, 0)
    active_steps = max(window.end - step - warmup_steps, 1)
    last_step = warmup_steps + active_steps - 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns when there is no room for warm-up.
        action_at = schedule(wait=0, warmup=warmup_steps, active=active_steps, repeat=1)

    def action_at_global_step(global_step: int) -> Any:
        steps_since_start = max(global_step - step, 0)
        return action_at(min(steps_since_start, last_step))

    return action_at_global_step


def start_profile_at(profile: Any, step: int) -> None:
    """Start a profile at a global step.

    Torch and torch_npu both count steps from 0. Setting their undocumented `step_num` makes the marks in a trace carry
    global step numbers.
    """
    profile.step_num = step
    profile.start()


def advance_profile_to(profile: Any, step: int) -> None:
    """Advance a profile to a global step, through its `step_num`. Steps that other threads made are jumped over."""
    profile.step_num = step - 1
    profile.step()


# The state of a profile


def is_profiling_this_thread() -> bool:
    """Return whether any torch profiler, ours or not, is recording this thread."""
    return bool(torch.autograd._profiler_enabled())


def is_profile_running(profile: torch.profiler.profile) -> bool:
    """Return whether a profile has yet to take its result, while this thread is being recorded."""
    inner = profile.profiler
    return inner is not None and inner.kineto_results is None and is_profiling_this_thread()


def is_inner_profiler(profile: object, inner: object) -> bool:
    """Return whether `inner` is the profiler of `torch.autograd` that `profile` wraps. `profile` may be None."""
    return inner is getattr(profile, "profiler", None)


def was_taken_over(profile: torch.profiler.profile) -> bool:
    """Return whether another profiler has taken the result of a stopped profile. Exporting it would crash."""
    return profile.profiler.kineto_results.trace_start_ns() == 0


def device_buffers_are_full() -> bool:
    """Return whether Kineto has stopped because CUPTI's buffers are full. Releases that lack this call record on."""
    is_kineto_stopped = getattr(torch.autograd, "_is_kineto_stopped", None)
    return is_kineto_stopped is not None and bool(is_kineto_stopped())


# Ending a profile


def stop_profile_if_running(profile: torch.profiler.profile) -> None:
    """Stop a profile that a fault has left running, since torch crashes at exit if it stays so."""
    if is_profile_running(profile):
        torch.autograd._disable_profiler()
        torch.autograd.profiler._run_on_profiler_stop()


def drop_events(profile: torch.profiler.profile) -> None:
    """Free a profile's events. It is in a reference cycle, so they would stay until Python next collects garbage."""
    profile.profiler = None


def abandon_profile(profile: torch.profiler.profile) -> None:
    """Have this thread let go of a profile whose stop would crash or hang. No release has a call to drop one.

    It may have been displaced by another profiler, or a collective may still be writing to it.
    """
    profile.toggle_collection_dynamic(False, [torch.profiler.ProfilerActivity.CPU])
    profile.profiler.entered = False
    torch.autograd.profiler._run_on_profiler_stop()
    take_profiler_from_thread()


def abandon_npu_profile(profile: Any) -> None:
    """Mark torch_npu's profile as stopped.

    Its finaliser would otherwise stop it, and so wait for the device, at some later garbage collection.
    """
    profile.stopped = True


def stop_recording_in_child(profile: torch.profiler.profile) -> None:
    """Keep the child of a fork from recording for ever into the profile that it has inherited.

    Stopping the profile is no option, since that calls the device's driver, and no release has a call to drop one.
    """
    if not is_profiling_this_thread():
        return
    torch.autograd._enable_record_function(False)
    torch.autograd.profiler._run_on_profiler_stop()
    if profile.with_stack:
        sys.setprofile(None)
    if profile.profile_memory:
        take_profiler_from_thread()


@contextlib.contextmanager
def detaching_cupti(call_cuda: Callable[[], object]) -> Iterator[None]:
    """Detach CUPTI as the block stops a profile. Left attached, it slows each launch for the rest of the job.

    Kineto detaches it if TEARDOWN_CUPTI is 1 when a profiler stops. The variable is only set for the block, which
    leaves the user's own profilers as they were.

    Kineto does the work on a new thread, which waits for a CUDA call. A profiler that starts before then loses its
    kernels or crashes: https://github.com/pytorch/kineto/pull/1554 . So `call_cuda` is called until that thread ends.
    """
    sets_variable = _CUPTI_TEARDOWN_VARIABLE not in os.environ and _is_safe_to_detach_cupti()
    if sets_variable:
        os.environ[_CUPTI_TEARDOWN_VARIABLE] = "1"
    try:
        threads_before = _kernel_thread_ids()
        yield
        _wait_for_cupti_teardown(_kernel_thread_ids() - threads_before, call_cuda)
    finally:
        if sets_variable:
            os.environ.pop(_CUPTI_TEARDOWN_VARIABLE, None)


def _wait_for_cupti_teardown(new_threads: set[str], call_cuda: Callable[[], object]) -> None:
    deadline = time.monotonic() + _MAX_CUPTI_TEARDOWN_SECONDS
    while os.environ.get(_CUPTI_TEARDOWN_VARIABLE) == "1":
        is_detaching = bool(new_threads & _kernel_thread_ids())
        if not is_detaching or time.monotonic() >= deadline:
            return
        call_cuda()
        time.sleep(_CUPTI_POLL_SECONDS)


def _is_safe_to_detach_cupti() -> bool:
    if not torch.version.cuda or "KINETO_USE_DAEMON" in os.environ:
        return False
    cuda_version = tuple(map(int, torch.version.cuda.split(".")[:2]))
    return cuda_version >= _FIRST_CUDA_SAFE_WITH_GRAPHS or not _may_use_cuda_graphs()


def _may_use_cuda_graphs() -> bool:
    if "torch._inductor" in sys.modules:
        return True
    graph_class = torch.cuda.CUDAGraph
    return any(type(referrer) is graph_class for referrer in gc.get_referrers(graph_class))


def _kernel_thread_ids() -> set[str]:
    """Return the ids of all of this process's threads, also of those that Python does not know."""
    return set(os.listdir("/proc/self/task"))


# The ranges of `record_function`


class OpenRanges:
    """Closes the `record_function` ranges that are open when a capture ends.

    If such a range closes during a later capture, torch writes to memory that the first one freed, and crashes. Closing
    twice is harmless. Every supported release needs this.

    While a window is open, this object stands on the class as a descriptor, and so sees each `self.record = ...`.
    Wrapping `__enter__` instead would break TorchScript, which compiles that method from its source.
    """

    def __init__(self) -> None:
        self._ranges: weakref.WeakSet[record_function] = weakref.WeakSet()
        self._patches = contextlib.ExitStack()

    def __set__(self, named_range: record_function, record: object) -> None:
        named_range.__dict__["record"] = record
        if record is not None:
            self._ranges.add(named_range)

    def watch(self) -> None:
        """Note each range that is opened from here on."""
        self._patches.callback(patch(record_function, "record", self))

    def close_all(self) -> None:
        """Stop watching, and close the ranges that were noted."""
        for named_range in self.forget():
            torch.ops.profiler._record_function_exit._RecordFunction(named_range.record)

    def forget(self) -> list[record_function]:
        """Stop watching, and return the ranges that were noted, without closing them."""
        self._patches.close()
        ranges = list(self._ranges)
        self._ranges = weakref.WeakSet()
        return ranges


class RangeNames:
    """Keeps the names of `record_function` ranges whole through torch's export.

    In every supported release, torch writes a name with non-ASCII text as `unknown`, and one with a quote as invalid
    JSON. The quotes are reported in https://github.com/pytorch/kineto/pull/1459 .

    While a window is open, this object stands on the class as `name`, and encodes it for torch's `__enter__` alone.
    """

    def __init__(self) -> None:
        self._patches = contextlib.ExitStack()

    def __get__(self, named_range: Any, _class: type | None = None) -> Any:
        if named_range is None:
            return self
        if "name" not in named_range.__dict__:
            raise AttributeError("name")
        name = named_range.__dict__["name"]
        caller = sys._getframe(1)
        is_for_torch = caller.f_code.co_name == "__enter__" and caller.f_globals is _RECORD_FUNCTION_GLOBALS
        if is_for_torch and isinstance(name, str):
            return encode_name(name)
        return name

    def __set__(self, named_range: record_function, name: object) -> None:
        named_range.__dict__["name"] = name

    def watch(self) -> None:
        """Encode the name of each range that is opened from here on."""
        self._patches.callback(patch(record_function, "name", self))

    def unwatch(self) -> None:
        self._patches.close()


def mark_open_compiled_calls() -> None:
    """Mark this thread's unfinished calls of compiled functions, as a recording ends inside them.

    A compiled function holds a native range open, which we cannot close. So one call cannot be in two captures.
    Keeping its frame would keep the job's tensors alive, so the frame is marked, with a flag that only debuggers read.
    """
    for frame in _frames_of_compiled_calls():
        frame.f_trace_lines = False


def is_in_recorded_compiled_call() -> bool:
    """Return whether a recording, of any Profiler, has ended inside a call of a compiled function that still runs."""
    return any(not frame.f_trace_lines for frame in _frames_of_compiled_calls())


def _frames_of_compiled_calls() -> Iterator[FrameType]:
    """Yield this thread's frames of dynamo's wrapper, which is recognised by its local variable `cleanups`."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and "cleanups" in frame.f_code.co_varnames:
            yield frame


# What torch knows of a trace's Python calls, and does not export


def describe_python_calls(
    profile: torch.profiler.profile, attached: list[torch.nn.Module]
) -> tuple[dict[str, str], list[tuple[int, int]]]:
    """Return the modules' names, and the start in Unix nanoseconds and the line of each call that user code makes.

    Each module's address and each call's line are only in torch's private tree of events. Hooks on modules would give
    the first, but would make compiled code recompile. `attached` has the models that were given to the Profiler.
    """
    labels_by_address: dict[int, str] = {}
    call_lines: list[tuple[int, int]] = []
    deadline = time.monotonic() + _MAX_EVENT_TREE_SECONDS
    roots = profile.profiler.kineto_results.experimental_event_tree()
    # The last entry is visited next. Each has an event, and whether the innermost Python call around it is the user's.
    unvisited = [(root, False) for root in reversed(roots)]
    while unvisited and time.monotonic() < deadline:
        event, is_in_user_code = unvisited.pop()
        try:
            name = event.name
        except UnicodeDecodeError:  # Torch mangles the name of code that has been freed since.
            name = ""
        if name.startswith("aten::"):
            continue
        if name.startswith(MODULE_PREFIX):
            labels_by_address[event.extra_fields.module.self_ptr] = name.removeprefix(MODULE_PREFIX)
        if event.tag in _PYTHON_CALL_TAGS:
            if is_in_user_code and len(call_lines) < _MAX_CALL_LINES:
                call_lines.append((event.start_time_ns, event.extra_fields.caller.line_number))
            # Torch names a call of a Python function like "train.py(12): main".
            is_in_user_code = "): " in name and is_user_code(name.rpartition("(")[0])
        unvisited += [(child, is_in_user_code) for child in reversed(event.children)]
    return _name_modules(labels_by_address, attached), call_lines


def _name_modules(labels_by_address: dict[int, str], attached: list[torch.nn.Module]) -> dict[str, str]:
    """Return a name such as `layers.3.mlp` for each of torch's labels, such as `Linear_7`.

    The outermost module of a model has an empty name.
    """
    if not labels_by_address:
        return {}
    # The collector does not list what gc.freeze() has set aside, so attached models count too.
    called = [
        candidate
        for candidate in gc.get_objects()
        if id(candidate) in labels_by_address and isinstance(candidate, torch.nn.Module)
    ]
    names_by_address, models = _name_within_models([*attached, *called])

    # With several models, such as a teacher and a student, each name begins with its model's.
    models_with_submodules = [members for members in models if len(members) > 1]
    if len(models_with_submodules) > 1:
        for members in models_with_submodules:
            _, model = members[0]
            model_label = labels_by_address.get(id(model), type(model).__name__)
            for address in {id(module) for _, module in members[1:]}:
                if names_by_address[address]:
                    names_by_address[address] = f"{model_label}.{names_by_address[address]}"

    return {
        label: printable(names_by_address[address])
        for address, label in labels_by_address.items()
        if address in names_by_address
    }


def _name_within_models(modules: list[torch.nn.Module]) -> tuple[dict[int, str], list[_NamedModules]]:
    """Return each module's name within its model, by its address, and the members of each model.

    A model is one of `modules` that is no part of a larger one.
    """
    candidates: list[_NamedModules] = [list(module.named_modules()) for module in modules]
    candidates.sort(key=len, reverse=True)
    names_by_address: dict[int, str] = {}
    models = []
    for members in candidates:
        _, model = members[0]
        if id(model) in names_by_address:
            continue
        models.append(members)
        for path, module in members:
            names_by_address.setdefault(id(module), _without_wrappers(path, model))
    return names_by_address, models


def _without_wrappers(path: str, model: torch.nn.Module) -> str:
    """Return a submodule's path as it would be if torch had wrapped nothing in the model."""
    parts = [part for part in path.split(".") if part not in _WRAPPER_ATTRIBUTES]
    if isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        parts = parts[1:]  # These keep the user's model as `module`.
    return ".".join(parts)


# NVTX ranges, for Nsight Systems


@contextlib.contextmanager
def marking_operators_with_nvtx(with_shapes: bool) -> Iterator[None]:
    """Mark each operator in the block with an NVTX range.

    This is torch's `emit_nvtx`, without its waits for the device. Those have no deadline, and we have waited already.
    """
    marks = torch.autograd.profiler.emit_nvtx(record_shapes=with_shapes)
    with _skipping_synchronize():
        marks.__enter__()
    try:
        yield
    finally:
        with _skipping_synchronize():
            marks.__exit__(None, None, None)


@contextlib.contextmanager
def _skipping_synchronize() -> Iterator[None]:
    """Make `torch.cuda.synchronize` do nothing in the block, on this thread alone."""
    synchronize = torch.cuda.synchronize
    thread_id = threading.get_ident()

    def synchronize_on_other_threads(device: object = None) -> None:
        if threading.get_ident() != thread_id:
            synchronize(device)

    undo = patch(torch.cuda, "synchronize", synchronize_on_other_threads)
    try:
        yield
    finally:
        undo()
