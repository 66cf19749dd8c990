"""
Torch's `emit_nvtx`, without its waits for the device. Those have no deadline, and we have waited already.

Let go of a torch profiler that cannot be stopped: stopping it would crash or hang, and no release can drop one.

It may have been inherited by a fork or displaced by another profiler, or a collective may still be writing to it.

Detach CUPTI after a window. Left attached, it slows each launch for the rest of the job.

Kineto detaches it if TEARDOWN_CUPTI is 1 when a profiler stops. It does so on a new thread, which waits for a CUDA
call. A profiler that starts before then loses its kernels or crashes: https://github.com/pytorch/kineto/pull/1554 .

What torch knows of a trace's Python calls and does not export: each module's address, and each call's line.

Both are in its private tree of events. Hooks on modules would give the first, but make compiled code recompile.

Keep the names of `record_function` ranges whole through torch's export.

In every supported release, torch writes a name with non-ASCII text as `unknown`, and one with a quote as invalid JSON.
The quotes are reported in https://github.com/pytorch/kineto/pull/1459 .

Close the `record_function` ranges that are open when a capture ends.

If such a range closes during a later capture, torch writes to memory that the first one freed, and crashes. Closing
twice is harmless. Every supported release needs this.

While a window is open, an `OpenRanges` stands on the class as a descriptor, and so sees each `self.record = ...`.
Wrapping `__enter__` instead would break TorchScript, which compiles that method from its source.

Drive a `profile` with a `schedule` through one window. Torch and torch_npu share this interface.

Both count steps from 0. Setting their undocumented `step_num` makes the marks in a trace carry global step numbers.

Make a `torch.profiler.profile` that does not import torch's compiler.

To learn whether CUDA graphs are on, torch imports the compiler's config, and with it 800 modules. That takes seconds,
and many more beside busy threads. If the job has not imported the compiler, they are off. So this one object gets
copies of the methods that ask, for which an attribute that torch would import on demand is absent. Nothing global
changes.

What we need of `torch.profiler.profile` beyond its public interface. Each function has its reason.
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
from types import FrameType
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


def is_profiling_this_thread() -> bool:
    return bool(torch.autograd._profiler_enabled())


def experimental_config(**wanted: bool) -> Any:
    """Turns on those of the wanted options that this release has. The class is private, though `profile` takes one."""
    config = torch._C._profiler._ExperimentalConfig
    signature = config.__init__.__doc__ or ""
    return config(**{name: True for name, is_wanted in wanted.items() if is_wanted and name in signature})


def npu_experimental_config(npu_profiler: Any, **options: Any) -> Any:
    """torch_npu documents this class, though its name is private."""
    return npu_profiler._ExperimentalConfig(**options)


def abandon_npu_profile(profile: Any) -> None:
    """Its finaliser would stop it, and so wait for the device, at some later garbage collection."""
    profile.stopped = True


def device_type_of(activity: Any) -> str:
    """Other vendors' devices share one activity, whose name says nothing."""
    return torch._C._get_privateuse1_backend_name() if activity.name == "PrivateUse1" else activity.name.lower()


def is_inner_profiler(profile: Any, inner: Any) -> bool:
    return inner is getattr(profile, "profiler", None)


def was_taken_over(profile: Any) -> bool:
    """Whether another profiler took the result. Exporting it would crash."""
    return profile.profiler.kineto_results.trace_start_ns() == 0


def is_running(profile: Any) -> bool:
    inner = profile.profiler
    return inner is not None and inner.kineto_results is None and is_profiling_this_thread()


def stop_if_running(profile: Any) -> None:
    """A fault may have left it running, and torch crashes at exit if it stays so."""
    if is_running(profile):
        torch.autograd._disable_profiler()
        torch.autograd.profiler._run_on_profiler_stop()


def drop_events(profile: Any) -> None:
    """`profile` is in a reference cycle, so its events would stay until Python next collects garbage."""
    profile.profiler = None


def leave_the_device_to_us(profile: Any) -> None:
    """Once it is prepared, torch uses the device's name for two things, which we do better.

    It synchronises at the stop: on the current device only, for good if a peer has died, and raising after a device
    error, which loses the trace. And when CUPTI's buffers are full, it stops in the middle of `step()` without a sign.
    """
    profile.use_device = None
    if profile.profiler is not None:
        profile.profiler.use_device = None


def leave_step_marks_to_us(profile: Any) -> None:
    """With a schedule, torch always marks the steps."""
    profile.record_steps = False


def device_buffers_are_full() -> bool:
    """Releases that lack this call go on recording."""
    return bool(getattr(torch.autograd, "_is_kineto_stopped", bool)())


def new_profile(**options: Any) -> Any:
    kind = torch.profiler.profile
    if not isinstance(kind, type):
        return kind(**options)
    profile: Any = object.__new__(kind)
    for name in ("prepare_trace", "start_trace"):
        if isinstance(method := getattr(kind, name, None), types.FunctionType):
            names = {**method.__globals__, "hasattr": _has_without_importing}
            copy = types.FunctionType(method.__code__, names, None, method.__defaults__, method.__closure__)
            setattr(profile, name, types.MethodType(copy, profile))
    profile.__init__(**options)
    return profile


def _has_without_importing(owner: object, name: str) -> bool:
    return "torch._inductor" in sys.modules if owner is torch and name == "_inductor" else hasattr(owner, name)


def window_schedule(schedule: Callable[..., Any], window: Window, step: int) -> Callable[[int], Any]:
    """The vendor's schedule in global steps. It stays on its last action, so that we decide when the window ends."""
    warmup = max(window.start - step, 0)
    active = max(window.end - step - warmup, 1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It warns when there is no room for warm-up.
        action_at = schedule(wait=0, warmup=warmup, active=active, repeat=1)
    return lambda global_step: action_at(min(max(global_step - step, 0), warmup + active - 1))


def start_at(profile: Any, step: int) -> None:
    profile.step_num = step
    profile.start()


def step_to(profile: Any, step: int) -> None:
    # Steps that other threads made are jumped over.
    profile.step_num = step - 1
    profile.step()


def note_recording_ends() -> None:
    """A compiled function holds a native range open, which we cannot close. So one call cannot be in two captures.

    Keeping its frame would keep the job's tensors alive, so the frame is marked, with a flag for debuggers.
    """
    for frame in _calls_of_compiled_functions():
        frame.f_trace_lines = False


def is_in_recorded_compiled_call() -> bool:
    """Whether a recording, of any Profiler, has ended inside a call of a compiled function that is still going on."""
    return any(not frame.f_trace_lines for frame in _calls_of_compiled_functions())


def _calls_of_compiled_functions() -> Iterator[FrameType]:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "torch._dynamo.eval_frame" and "cleanups" in frame.f_code.co_varnames:
            yield frame


class OpenRanges:
    def __init__(self) -> None:
        self._ranges: weakref.WeakSet[Any] = weakref.WeakSet()
        self._patches = contextlib.ExitStack()

    def __set__(self, owner: Any, record: Any) -> None:
        owner.__dict__["record"] = record
        if record is not None:
            self._ranges.add(owner)

    def watch(self) -> None:
        self._patches.callback(patch(record_function, "record", self))

    def close_all(self) -> None:
        for open_range in self.forget():
            torch.ops.profiler._record_function_exit._RecordFunction(open_range.record)

    def forget(self) -> list[Any]:
        self._patches.close()
        ranges, self._ranges = list(self._ranges), weakref.WeakSet()
        return ranges


_TORCH_GLOBALS = vars(sys.modules[record_function.__module__])


class RangeNames:
    """While a window is open this stands on the class as `name`, and encodes it for `__enter__` alone."""

    def __init__(self) -> None:
        self._patches = contextlib.ExitStack()

    def __get__(self, owner: Any, _class: type | None = None) -> Any:
        if owner is None:
            return self
        if "name" not in owner.__dict__:
            raise AttributeError("name")
        name = owner.__dict__["name"]
        caller = sys._getframe(1)
        is_for_torch = caller.f_code.co_name == "__enter__" and caller.f_globals is _TORCH_GLOBALS
        return encode_name(name) if is_for_torch and isinstance(name, str) else name

    def __set__(self, owner: Any, name: Any) -> None:
        owner.__dict__["name"] = name

    def watch(self) -> None:
        self._patches.callback(patch(record_function, "name", self))

    def unwatch(self) -> None:
        self._patches.close()


_MAX_SECONDS, _MAX_LINES = 1.0, 10_000
_PYTHON_CALLS = (torch._C._profiler._EventType.PyCall, torch._C._profiler._EventType.PyCCall)
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def describe_calls(profile: Any, attached: list[Any]) -> tuple[dict[str, str], list[tuple[int, int]]]:
    """The modules' names, and for each call that the user's code makes, its start in Unix nanoseconds and its line."""
    labels, lines, until = {}, list[tuple[int, int]](), time.monotonic() + _MAX_SECONDS
    left = [(root, False) for root in profile.profiler.kineto_results.experimental_event_tree()[::-1]]
    while left and time.monotonic() < until:
        event, is_in_user_code = left.pop()
        try:
            name = event.name
        except UnicodeDecodeError:  # Torch mangles the name of code that has been freed since.
            name = ""
        if name.startswith("aten::"):
            continue
        if name.startswith(MODULE_PREFIX):
            labels[event.extra_fields.module.self_ptr] = name.removeprefix(MODULE_PREFIX)
        if event.tag in _PYTHON_CALLS:
            if is_in_user_code and len(lines) < _MAX_LINES:
                lines.append((event.start_time_ns, event.extra_fields.caller.line_number))
            is_in_user_code = "): " in name and is_user_code(name.rpartition("(")[0])
        left += [(child, is_in_user_code) for child in event.children[::-1]]
    return _name_modules(labels, attached), lines


def _name_modules(labels: dict[int, str], attached: list[Any]) -> dict[str, str]:
    """For `Linear_7`, a name such as `layers.3.mlp`. The outermost module of a model has an empty one."""
    if not labels:
        return {}
    # The collector does not list what gc.freeze() has set aside, so attached models count too.
    called = [thing for thing in gc.get_objects() if id(thing) in labels and isinstance(thing, torch.nn.Module)]
    models = sorted((list(model.named_modules()) for model in [*attached, *called]), key=len, reverse=True)
    names: dict[int, str] = {}
    roots = []
    for members in models:
        if id(members[0][1]) not in names:
            roots.append(members)
            for path, module in members:
                names.setdefault(id(module), _without_wrappers(path, members[0][1]))
    # With several models, such as a teacher and a student, each name begins with its model's.
    if len(several := [members for members in roots if len(members) > 1]) > 1:
        for members in several:
            model = labels.get(id(members[0][1]), type(members[0][1]).__name__)
            names |= {id(module): f"{model}.{names[id(module)]}" for _, module in members[1:] if names[id(module)]}
    return {label: printable(names[address]) for address, label in labels.items() if address in names}


def _without_wrappers(path: str, model: Any) -> str:
    parts = [part for part in path.split(".") if part not in _WRAPPERS]
    is_wrapped = isinstance(model, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel)
    return ".".join(parts[is_wrapped:])


_VARIABLE = "TEARDOWN_CUPTI"
_SAFE_BESIDE_GRAPHS = (12, 6)
_MAX_SECONDS_OF_CUPTI_TEARDOWN, _LOOK_SECONDS = 2.0, 0.002


@contextlib.contextmanager
def detaching_cupti(call_cuda: Callable[[], object]) -> Iterator[None]:
    """Around the stop. The variable is only set for that long, which leaves the user's own profilers as they were."""
    is_ours = _VARIABLE not in os.environ and _is_safe()
    if is_ours:
        os.environ[_VARIABLE] = "1"
    try:
        before = _threads()
        yield
        detaching, until = _threads() - before, time.monotonic() + _MAX_SECONDS_OF_CUPTI_TEARDOWN
        while os.environ.get(_VARIABLE) == "1" and detaching & _threads() and time.monotonic() < until:
            call_cuda()
            time.sleep(_LOOK_SECONDS)
    finally:
        if is_ours:
            os.environ.pop(_VARIABLE, None)


def _is_safe() -> bool:
    if not torch.version.cuda or "KINETO_USE_DAEMON" in os.environ:
        return False
    return tuple(map(int, torch.version.cuda.split(".")[:2])) >= _SAFE_BESIDE_GRAPHS or not _may_use_graphs()


def _may_use_graphs() -> bool:
    graph = torch.cuda.CUDAGraph
    return "torch._inductor" in sys.modules or any(type(one) is graph for one in gc.get_referrers(graph))


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def stop_recording_in_child(profile: Any) -> None:
    """A child would record for ever. Stopping the profiler is no option: that calls the device driver."""
    if not torch.autograd._profiler_enabled():
        return
    torch.autograd._enable_record_function(False)
    torch.autograd.profiler._run_on_profiler_stop()
    if profile.with_stack:
        sys.setprofile(None)
    if profile.profile_memory:
        take_profiler_from_thread()


def abandon(profile: Any) -> None:
    """The thread just lets go of it."""
    profile.toggle_collection_dynamic(False, [torch.profiler.ProfilerActivity.CPU])
    profile.profiler.entered = False
    torch.autograd.profiler._run_on_profiler_stop()
    take_profiler_from_thread()


@contextlib.contextmanager
def marking_operators(with_shapes: bool) -> Iterator[None]:
    marks = torch.autograd.profiler.emit_nvtx(record_shapes=with_shapes)
    with _without_waits():
        marks.__enter__()
    try:
        yield
    finally:
        with _without_waits():
            marks.__exit__(None, None, None)


@contextlib.contextmanager
def _without_waits() -> Iterator[None]:
    synchronize, caller = torch.cuda.synchronize, threading.get_ident()
    undo = patch(torch.cuda, "synchronize", lambda device=None: threading.get_ident() == caller or synchronize(device))
    try:
        yield
    finally:
        undo()
