"""
Recording with torch.profiler.

What torch.profiler has recorded, from its stop until it has been exported and freed.

Learn that another profiler is about to start, from start() to stop(). Torch 2.6 refuses a second one instead.
"""

import contextlib
import gc
import os
import re
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.autograd import profiler as autograd_profiler
from torch.profiler import ProfilerActivity

from profiler.capture import devices
from profiler.capture.collectors.collectives import CollectiveNotes
from profiler.capture.collectors.compile import CompileLog
from profiler.capture.collectors.generation import GenerationMarks
from profiler.capture.collectors.memory import MemoryNotes
from profiler.capture.collectors.padding import AttentionMasks
from profiler.capture.collectors.stack_samples import PythonSamples
from profiler.capture.private import torch_profiler as internals
from profiler.capture.private.distributed import gloo_groups, sees_all_host_collectives
from profiler.capture.private.exit_and_fork import set_children_would_hang, skip_native_destructors_at_exit
from profiler.capture.private.libtorch import (
    can_cut_off_work,
    cut_off_handed_on_work,
    end_config_thread,
    find_native_result,
)
from profiler.capture.private.torch_profiler import (
    OpenRanges,
    RangeNames,
    abandon,
    describe_calls,
    detaching_cupti,
    new_profile,
    start_at,
    step_to,
    stop_recording_in_child,
    window_schedule,
)
from profiler.capture.probes.probe import Call
from profiler.capture.probes.torch_calls import PROFILER_STARTS
from profiler.capture.recorders.base import Ending, Recorder
from profiler.common import host
from profiler.common.accelerators import used_accelerators
from profiler.common.errors import ProfilerError
from profiler.common.logs import log
from profiler.config.schema import StaticParam
from profiler.records.manifest import Manifest
from profiler.records.schedule import Window
from profiler.storage.layout import RankFiles


class OtherProfilers:
    def __init__(self, is_ours: Callable[[Any], bool]) -> None:
        self.starts = 0
        self._is_ours = is_ours
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._make_way: Callable[[], None] | None = None
        self._subscriptions = contextlib.ExitStack()

    def watch(self, make_way: Callable[[], None]) -> None:
        self._make_way = make_way
        # Torch keeps no list of profilers that are warming up, so we search the heap for instances of their class.
        profile = autograd_profiler.profile
        self._seen.update(other for other in gc.get_referrers(profile) if type(other) is profile)
        for probe in PROFILER_STARTS:
            self._subscriptions.callback(probe.observe("Making way for another profiler", self._on_start))

    def unwatch(self) -> None:
        self._make_way = None
        self._subscriptions.close()

    def at_work(self) -> bool:
        return any(
            getattr(other, "entered", False)
            and getattr(other, "kineto_results", True) is None
            and not self._is_ours(other)
            for other in list(self._seen)
        )

    def _on_start(self, call: Call) -> Iterator[None]:
        other = call.args[0]
        if not self._make_way or self._is_ours(other):
            return
        self._seen.add(other)
        self._make_way()
        self.starts += 1
        yield
        if not call.has_returned:  # Older releases refuse it, and then it has taken nothing.
            self.starts -= 1
            self._seen.discard(other)


_PATH_TORCH_MANGLES = re.compile(r"[^ !#-\[\]-~]")


class KinetoResult:
    def __init__(self, profile: Any, may_leave_thread: bool) -> None:
        if internals.was_taken_over(profile):
            raise ProfilerError("another profiler took over the recording. Run one profiler at a time")
        self._profile = profile
        self._native = find_native_result(profile) if may_leave_thread else None
        self.can_leave_thread = self._native is not None

    def export(self, path: Path) -> bool:
        with _plain_alias(path) as alias:
            (self._native.save if self._native else self._profile.export_chrome_trace)(alias)
        return _looks_whole(path)

    def free(self) -> None:
        native, self._native = self._native, None
        if native:
            native.free()
        internals.drop_events(self._profile)


@contextlib.contextmanager
def _plain_alias(path: Path) -> Iterator[str]:
    if not _PATH_TORCH_MANGLES.search(str(path)):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "folder")
        link.symlink_to(path.parent)
        yield str(link / path.name)


def _looks_whole(path: Path) -> bool:
    """A failed export returns normally, with no file or a cut one."""
    try:
        with path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 65536, 0))
            tail = file.read()
    except OSError:
        return False
    return b'"traceName"' in tail and tail.rstrip().endswith(b"}")


_BUFFERS_FULL = (
    "the buffers for the device's events are full. Capture fewer steps, or put ACTIVITIES_MAX_GPU_BUFFER_SIZE_MB=1024 "
    "in a file that KINETO_CONFIG names"
)
_DEVICE_CAME_LATE = (
    "the job first used its device after the window had opened, so the trace has no kernels. Move the model there "
    "before that, or capture a later step"
)
_UNCHECKED_TORCH = f"on torch {torch.__version__}, ending a capture during a gloo or MPI collective could crash the job"
_STILL_IN_FLIGHT = f"{_UNCHECKED_TORCH}, and one was running. Wait for those before step(), or upgrade step-profiler"
_CANNOT_SEE_COLLECTIVES = (
    f"{_UNCHECKED_TORCH}, and no flight recorder shows whether one is running. On gloo, set TORCH_FR_BUFFER_SIZE=2000. "
    "Otherwise upgrade step-profiler"
)
_IN_FLIGHT_SECONDS = 3.0


class KinetoRecorder(Recorder):
    def __init__(self) -> None:
        self._profile: Any = None
        self._has_device = self._is_paused = False
        self._others = OtherProfilers(is_ours=lambda inner: internals.is_inner_profiler(self._profile, inner))
        self._ranges, self._names, self._notes = OpenRanges(), RangeNames(), CollectiveNotes()
        self._generation, self._masks, self._compile_log = GenerationMarks(), AttentionMasks(), CompileLog()
        self._memory = MemoryNotes()
        self._device_has_finished = True
        self._said_cpu_is_all = self._has_given_up = False
        self._sampler: PythonSamples | None = None
        self._window: Window | None = None
        self._step_starts: list[tuple[int, int]] = []
        self._ended_ns = 0

    def attach(self, make_way: Callable[[], None]) -> None:
        self._others.watch(make_way)

    def detach(self) -> None:
        self._others.unwatch()

    def is_taken(self) -> bool:
        return self._others.at_work() or (self._profile is None and internals.is_profiling_this_thread())

    def why_unsafe(self) -> str | None:
        if self._has_given_up:
            return "an earlier capture was given up, and its memory cannot be freed"
        if gloo_groups() and not can_cut_off_work() and not sees_all_host_collectives():
            return _CANNOT_SEE_COLLECTIVES
        return None

    def begin(self, window: Window, step: int, files: RankFiles) -> None:
        options, self._others.starts, self._is_paused = window.options, 0, False
        activities = self._activities(options)
        self._has_device = activities != [ProfilerActivity.CPU]
        set_children_would_hang(True)
        self._profile = new_profile(
            activities=activities,
            schedule=window_schedule(torch.profiler.schedule, window, step),
            record_shapes=options.shapes,
            profile_memory=options.memory,
            with_stack=options.stacks,
            experimental_config=internals.experimental_config(
                # This skips building the Python-side event list, which is much of the pause. It cannot have stacks.
                trace_only=not options.stacks,
                enable_cuda_sync_events=options.level == "level2",
            ),
        )
        if not self.marks_steps:
            internals.leave_step_marks_to_us(self._profile)
        self._ranges.watch()
        self._names.watch()
        self._notes.watch()
        with _quietly():
            start_at(self._profile, step)
        internals.leave_the_device_to_us(self._profile)
        self._step_starts = []
        self._generation.watch(is_first_step=step == 0)
        self._window = window
        self._note_step(step)

    def step(self, step: int) -> None:
        step_to(self._profile, step)
        self._note_step(step)

    def _note_step(self, step: int) -> None:
        # Samples begin after torch has, since it traces the calls of all threads that exist by then.
        if self._window and step >= self._window.start:
            self._step_starts.append((step, time.time_ns()))
            if self._sampler is None:
                self._sampler = PythonSamples()
                self._masks.watch(self.owners.models)
                if self._window.options.memory:
                    self._memory.watch(self.owners)

    def lost_events(self) -> str | None:
        if not self._has_device:
            return _DEVICE_CAME_LATE if _devices_in_use() else None
        return _BUFFERS_FULL if internals.device_buffers_are_full() else None

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self._profile.toggle_collection_dynamic(not is_paused, list(self._profile.activities))

    def end_last_step(self) -> None:
        self._ended_ns = time.time_ns()
        if not self._is_paused:
            self._ranges.close_all()
        if self._sampler:
            self._sampler.end()

    def end(self, ending: Ending) -> list[Path]:
        self._device_has_finished = ending.device_has_finished
        if self._is_paused:
            # Resuming the device's events synchronises it, with no deadline.
            resumed = [
                one for one in self._profile.activities if ending.device_has_finished or one == ProfilerActivity.CPU
            ]
            self._profile.toggle_collection_dynamic(True, resumed)
        self._ranges.close_all()
        if not self._make_safe_to_stop():
            self._give_up_recording()
            raise ProfilerError(_STILL_IN_FLIGHT)
        has_cuda = ProfilerActivity.CUDA in self._profile.activities and devices.contexts(torch.cuda)
        detaches = has_cuda and ending.process_may_go_on and ending.device_has_finished
        with _quietly(), detaching_cupti(_call_cuda) if detaches else contextlib.nullcontext():
            self._profile.stop()
        return []

    def _make_safe_to_stop(self) -> bool:
        if not internals.is_profiling_this_thread() or cut_off_handed_on_work():
            return True
        return self._notes.wait_for_work_in_flight(_IN_FLIGHT_SECONDS)

    def _give_up_recording(self) -> None:
        """Its events are never freed, so that the collective still has them to write to."""
        self._has_given_up = True
        skip_native_destructors_at_exit()
        profile = self._profile
        self._profile = None
        abandon(profile)

    def add_notes(self, manifest: Manifest) -> None:
        self._compile_log.update()
        manifest.compiled = self._compile_log.history()
        if self._device_has_finished:
            manifest.masks, manifest.spare_bytes = self._masks.count(), _spare_bytes(manifest.world_size)
            manifest.held = self.owners.measure(manifest.world_size, bool(self._window and self._window.options.memory))
            manifest.batch = self._memory.batch
        manifest.calls, manifest.marks_waits = self._notes.take(), self._notes.marks_waits
        if self._window and self._has_device and not self._window.options.with_cpu:
            ends = [*(at for _, at in self._step_starts[1:]), self._ended_ns]
            thread = threading.get_native_id()
            manifest.step_marks = [(*start, end, thread) for start, end in zip(self._step_starts, ends, strict=True)]
        if self._sampler:
            manifest.samples = msgspec.json.encode(self._sampler.result()).decode()
        if self._window and self._window.options.stacks:
            with contextlib.suppress(Exception):  # The trace is worth more than its names.
                manifest.module_names, manifest.call_lines = describe_calls(self._profile, self.owners.models)

    def take_result(self, in_background: bool | None) -> KinetoResult:
        may_leave_thread = not self._has_device if in_background is None else in_background
        # Running out of address space raises a C++ exception, which only torch's own wrapper can survive.
        result = KinetoResult(self._profile, may_leave_thread and host.address_space_limit() is None)
        self._profile = None
        return result

    def was_displaced(self) -> bool:
        return self._others.starts > 0

    def discard_displaced(self) -> None:
        self._ranges.close_all()
        profile, self._profile = self._profile, None
        abandon(profile)

    def release(self) -> None:
        sampler, self._sampler = self._sampler, None
        if sampler:
            sampler.end()
        self._names.unwatch()
        self._notes.unwatch()
        self._generation.unwatch()
        self._masks.unwatch()
        self._memory.unwatch()
        self._ranges.close_all()
        if self._profile is not None and internals.is_running(self._profile) and not self._make_safe_to_stop():
            self._give_up_recording()
        profile, self._profile = self._profile, None
        if profile is not None:
            internals.stop_if_running(profile)
            internals.drop_events(profile)
        # With a device, the vendor's library has threads and destructors of its own.
        set_children_would_hang(self._has_device or not end_config_thread())

    def annotate(self, name: str) -> AbstractContextManager[Any]:
        return torch.profiler.record_function(name)

    def leave_in_child(self) -> None:
        if self._sampler:
            self._sampler.end()
        self._ranges.forget()
        self._names.unwatch()
        self._notes.unwatch()
        self._generation.unwatch()
        self._masks.unwatch()
        self._memory.unwatch()
        self._others.unwatch()
        if self._profile is not None:
            stop_recording_in_child(self._profile)

    def _activities(self, options: StaticParam) -> list[Any]:
        in_use = _devices_in_use()
        if not options.with_cpu and not in_use and not self._said_cpu_is_all:
            self._said_cpu_is_all = True
            log.warning(
                "static_param.with_cpu is false, but this job has used no accelerator, so nothing would be recorded. "
                "Recording the CPU instead. Set with_cpu: true to silence this."
            )
        return [ProfilerActivity.CPU, *in_use] if options.with_cpu or not in_use else in_use


def _devices_in_use() -> list[Any]:
    """Recording a device that the job has not used would initialise it."""
    used = dict(used_accelerators(torch))
    supported = torch.profiler.supported_activities() if used else ()
    return [one for one in supported if one != ProfilerActivity.CPU and internals.device_type_of(one) in used]


def _spare_bytes(world_size: int) -> int | None:
    with contextlib.suppress(RuntimeError, OSError):  # An allocator that the job has plugged in keeps no statistics.
        if any(used_accelerators(torch)):
            return devices.spare_bytes_at_peak(devices.accelerator())
        return max(host.spare_bytes(host.ranks_on_host(world_size)), 0)
    return None


def _call_cuda() -> None:
    for index in devices.contexts(torch.cuda)[:1]:
        torch.cuda.current_stream(index).query()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Torch warns about the arguments that we give it. Users cannot act on that, and may have warnings set to raise."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
