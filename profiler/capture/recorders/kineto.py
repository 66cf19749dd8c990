"""Record a window with torch.profiler, whose tracing library is Kineto.

`KinetoRecorder` starts and stops torch's profiler, and runs the collectors that note what its trace leaves out. It
hands the events over as a `KinetoResult`, which capture/publishing.py exports and frees. Torch allows one profiler at a
time, so `OtherProfilers` watches for those of the job's own.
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

import torch
from torch.autograd import profiler as autograd_profiler
from torch.profiler import ProfilerActivity

from profiler.capture import devices
from profiler.capture.collectors.base import Collector, EndedWindow
from profiler.capture.collectors.collectives import GlooCollector
from profiler.capture.collectors.compile import CompileCollector
from profiler.capture.collectors.generation import GenerationCollector
from profiler.capture.collectors.memory import MemoryCollector
from profiler.capture.collectors.padding import PaddingCollector
from profiler.capture.collectors.stack_samples import StackSampleCollector, StackSampler
from profiler.capture.private import torch_profiler as internals
from profiler.capture.private.distributed import host_backend_groups, sees_all_host_collectives
from profiler.capture.private.exit_and_fork import set_children_would_hang, skip_native_destructors_at_exit
from profiler.capture.private.libtorch import (
    can_detach_pending_collectives,
    detach_pending_collectives,
    end_kineto_config_thread,
    find_native_result,
)
from profiler.capture.private.torch_profiler import (
    OpenRanges,
    RangeNames,
    abandon_profile,
    advance_profile_to,
    describe_python_calls,
    detaching_cupti,
    new_profile,
    start_profile_at,
    stop_recording_in_child,
    window_schedule,
)
from profiler.capture.probes.probe import Call
from profiler.capture.probes.torch_calls import PROFILER_STARTS
from profiler.capture.recorders.base import EndConditions, Recorder
from profiler.common import host
from profiler.common.accelerators import used_accelerators
from profiler.common.errors import ProfilerError
from profiler.common.logs import log
from profiler.config.schema import StaticParam
from profiler.records.manifest import Manifest
from profiler.records.schedule import Window
from profiler.storage.layout import RankFiles

# How long the end of a window waits for a gloo collective that would still write to the recording.
_IN_FLIGHT_SECONDS = 3.0
# This much of the end of an export is searched for the key that torch writes last.
_TAIL_BYTES = 65536
# Torch mangles a path with anything but printable ASCII in it, or with a double quote or a backslash.
_CHARACTER_THAT_TORCH_MANGLES = re.compile(r"[^ !#-\[\]-~]")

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


class KinetoRecorder(Recorder):
    """The default recorder. `Recorder` says what each method is for, and in which order they are called."""

    def __init__(self) -> None:
        self._stack_samples = StackSampleCollector()
        self._gloo = GlooCollector()
        # They begin, end and write their notes in this order. A new collector is added here.
        self._collectors: list[Collector] = [
            self._stack_samples,
            self._gloo,
            GenerationCollector(),
            CompileCollector(),
            PaddingCollector(),
            MemoryCollector(),
        ]
        self._other_profilers = OtherProfilers(is_ours=lambda inner: internals.is_inner_profiler(self._profile, inner))
        self._open_ranges = OpenRanges()
        self._range_names = RangeNames()
        self._has_warned_of_cpu_only = False
        self._has_given_up = False

        # These describe the open window, or else the latest one.
        self._profile: Any = None
        """The `torch.profiler.profile`, until it is handed over or dropped."""
        self._options = StaticParam()
        self._first_recorded_step = 0
        self._records_device = False
        self._is_paused = False
        self._step_starts: list[tuple[int, int]] = []
        """Each recorded step, and when it began in Unix nanoseconds."""
        self._last_step_end_ns = 0
        self._device_has_finished = True

    # Once for each session.

    def attach(self, make_way: Callable[[], None]) -> None:
        self._other_profilers.watch(make_way)

    def detach(self) -> None:
        self._other_profilers.unwatch()

    def leave_in_child(self) -> None:
        for collector in self._collectors:
            collector.release()
        self._open_ranges.forget()
        self._range_names.unwatch()
        self._other_profilers.unwatch()
        if self._profile is not None:
            stop_recording_in_child(self._profile)

    # Before a window.

    def is_taken(self) -> bool:
        if self._other_profilers.is_any_at_work():
            return True
        return self._profile is None and internals.is_profiling_this_thread()

    def why_unsafe(self) -> str | None:
        if self._has_given_up:
            return "an earlier capture was given up, and its memory cannot be freed"
        if host_backend_groups() and not can_detach_pending_collectives() and not sees_all_host_collectives():
            return _CANNOT_SEE_COLLECTIVES
        return None

    # During a window.

    def begin(self, window: Window, step: int, files: RankFiles) -> None:
        self._options = window.options
        self._first_recorded_step = window.start
        self._is_paused = False
        self._step_starts = []
        self._other_profilers.starts = 0
        activities = self._choose_activities()
        self._records_device = activities != [ProfilerActivity.CPU]

        set_children_would_hang(True)
        self._profile = _make_profile(window, step, activities)
        if not self.marks_steps:
            internals.disable_step_marks(self._profile)
        self._open_ranges.watch()
        self._range_names.watch()
        for collector in self._collectors:
            collector.before_profiler_starts()

        with _ignoring_warnings():
            start_profile_at(self._profile, step)
        internals.disable_device_handling(self._profile)
        for collector in self._collectors:
            collector.after_profiler_starts(step)
        self._note_step(step)

    def step(self, step: int) -> None:
        advance_profile_to(self._profile, step)
        self._note_step(step)

    def annotate(self, name: str) -> AbstractContextManager[object]:
        return torch.profiler.record_function(name)

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self._profile.toggle_collection_dynamic(not is_paused, list(self._profile.activities))

    def lost_events(self) -> str | None:
        if not self._records_device:
            return _DEVICE_CAME_LATE if _activities_of_used_devices() else None
        return _BUFFERS_FULL if internals.device_buffers_are_full() else None

    @property
    def sampler(self) -> StackSampler | None:
        return self._stack_samples.sampler

    def give_up_sampler(self) -> None:
        self._stack_samples.sampler = None

    def was_displaced(self) -> bool:
        return self._other_profilers.starts > 0

    def _choose_activities(self) -> list[ProfilerActivity]:
        device_activities = _activities_of_used_devices()
        if self._options.with_cpu:
            return [ProfilerActivity.CPU, *device_activities]
        if device_activities:
            return device_activities
        if not self._has_warned_of_cpu_only:
            self._has_warned_of_cpu_only = True
            log.warning(
                "static_param.with_cpu is false, but this job has used no accelerator, so nothing would be recorded. "
                "Recording the CPU instead. Set with_cpu: true to silence this."
            )
        return [ProfilerActivity.CPU]

    def _note_step(self, step: int) -> None:
        """Note when a recorded step begins, and tell the collectors of the first. Torch has moved on to it already."""
        if step < self._first_recorded_step:
            return
        is_first = not self._step_starts
        self._step_starts.append((step, time.time_ns()))
        if is_first:
            for collector in self._collectors:
                collector.begin_recording(self._options, self.tracked_models)

    # At the end of a window.

    def end_last_step(self) -> None:
        self._last_step_end_ns = time.time_ns()
        if not self._is_paused:
            self._open_ranges.close_all()
        for collector in self._collectors:
            collector.end_recording()

    def end(self, conditions: EndConditions) -> list[Path]:
        self._device_has_finished = conditions.device_has_finished
        if self._is_paused:
            self._resume_before_stopping()
        self._open_ranges.close_all()
        if not self._make_safe_to_stop():
            self._give_up_recording()
            raise ProfilerError(_STILL_IN_FLIGHT)
        has_cuda = ProfilerActivity.CUDA in self._profile.activities and devices.used_device_indexes(torch.cuda)
        if has_cuda and conditions.process_may_go_on and conditions.device_has_finished:
            with _ignoring_warnings(), detaching_cupti(_call_cuda):
                self._profile.stop()
        else:
            with _ignoring_warnings():
                self._profile.stop()
        return []

    def discard_displaced(self) -> None:
        self._open_ranges.close_all()
        abandon_profile(self._take_profile())

    def add_notes(self, manifest: Manifest) -> None:
        window = EndedWindow(self._options, self.tracked_models, manifest.world_size, self._device_has_finished)
        for collector in self._collectors:
            collector.write_notes(manifest, window)
        if self._device_has_finished:
            manifest.spare_bytes = _spare_bytes(manifest.world_size)
        if self._records_device and not self._options.with_cpu:
            manifest.step_marks = self._step_marks()
        if self._options.stacks:
            with contextlib.suppress(Exception):  # The trace is worth more than its names.
                manifest.module_names, manifest.call_lines = describe_python_calls(
                    self._profile, self.tracked_models.models
                )

    def take_result(self, in_background: bool | None) -> "KinetoResult":
        if in_background is None:
            in_background = not self._records_device
        # Running out of address space raises a C++ exception, which only torch's own wrapper can survive.
        may_leave_thread = in_background and host.address_space_limit() is None
        result = KinetoResult(self._profile, may_leave_thread)
        self._profile = None
        return result

    def release(self) -> None:
        for collector in self._collectors:
            collector.release()
        self._range_names.unwatch()
        self._open_ranges.close_all()
        if self._profile is not None and internals.is_profile_running(self._profile) and not self._make_safe_to_stop():
            self._give_up_recording()
        profile = self._take_profile()
        if profile is not None:
            internals.stop_profile_if_running(profile)
            internals.drop_events(profile)
        # With a device, the vendor's library has threads and destructors of its own.
        set_children_would_hang(self._records_device or not end_kineto_config_thread())

    def _resume_before_stopping(self) -> None:
        activities = list(self._profile.activities)
        if not self._device_has_finished:
            # Resuming the device's events synchronises it, with no deadline.
            activities = [activity for activity in activities if activity == ProfilerActivity.CPU]
        self._profile.toggle_collection_dynamic(True, activities)

    def _make_safe_to_stop(self) -> bool:
        """See to it that no collective writes to the recording after it has stopped. Return whether that worked."""
        if not internals.is_profiling_this_thread() or detach_pending_collectives():
            return True
        return self._gloo.wait_for_work_in_flight(_IN_FLIGHT_SECONDS)

    def _give_up_recording(self) -> None:
        """Leave the recording without ever freeing its events, so that a collective still has them to write to."""
        self._has_given_up = True
        skip_native_destructors_at_exit()
        abandon_profile(self._take_profile())

    def _take_profile(self) -> Any:
        profile = self._profile
        self._profile = None
        return profile

    def _step_marks(self) -> list[tuple[int, int, int, int]]:
        """Return each recorded step with its start, end and thread. A step ends where the next begins."""
        thread = threading.get_native_id()
        ends_ns = [start_ns for _, start_ns in self._step_starts[1:]]
        ends_ns.append(self._last_step_end_ns)
        marks = []
        for (step, start_ns), end_ns in zip(self._step_starts, ends_ns, strict=True):
            marks.append((step, start_ns, end_ns, thread))
        return marks


class KinetoResult:
    """What torch.profiler has recorded, from its stop until it has been exported and freed. It is a `RawResult`."""

    def __init__(self, profile: Any, may_leave_thread: bool) -> None:
        if internals.was_taken_over(profile):
            raise ProfilerError("another profiler took over the recording. Run one profiler at a time")
        self._profile = profile
        self._native = find_native_result(profile) if may_leave_thread else None
        self.can_leave_thread = self._native is not None

    def export(self, path: Path) -> bool:
        with _path_that_torch_keeps(path) as safe_path:
            if self._native:
                self._native.save(safe_path)
            else:
                self._profile.export_chrome_trace(safe_path)
        return _looks_whole(path)

    def free(self) -> None:
        native = self._native
        self._native = None
        if native:
            native.free()
        internals.drop_events(self._profile)


class OtherProfilers:
    """Learns, from start() to stop(), that another profiler is about to start.

    Newer releases of torch let a second profiler displace the first. Torch 2.6 refuses to start the second.

    The profilers here are instances of `torch.autograd.profiler.profile`. Each `torch.profiler.profile` has one inside.
    """

    def __init__(self, is_ours: Callable[[object], bool]) -> None:
        self.starts = 0
        """How many have started since the recorder last set this to 0."""
        self._is_ours = is_ours
        self._known: weakref.WeakSet[object] = weakref.WeakSet()
        self._make_way: Callable[[], None] | None = None
        self._subscriptions = contextlib.ExitStack()

    def watch(self, make_way: Callable[[], None]) -> None:
        """Call `make_way` just before another profiler starts, until `unwatch`."""
        self._make_way = make_way
        # Torch keeps no list of profilers that are warming up, so we search the heap for instances of their class.
        profile_class = autograd_profiler.profile
        self._known.update(other for other in gc.get_referrers(profile_class) if type(other) is profile_class)
        for probe in PROFILER_STARTS:
            self._subscriptions.callback(probe.observe("Making way for another profiler", self._on_start))

    def unwatch(self) -> None:
        self._make_way = None
        self._subscriptions.close()

    def is_any_at_work(self) -> bool:
        """Return whether another profiler is warming up or recording."""
        for other in list(self._known):
            has_begun = getattr(other, "entered", False)
            if has_begun and getattr(other, "kineto_results", True) is None and not self._is_ours(other):
                return True
        return False

    def _on_start(self, call: Call) -> Iterator[None]:
        other = call.args[0]
        if not self._make_way or self._is_ours(other):
            return
        self._known.add(other)
        self._make_way()
        self.starts += 1
        yield
        if not call.has_returned:  # Older releases refuse it, and then it has taken nothing.
            self.starts -= 1
            self._known.discard(other)


def _make_profile(window: Window, step: int, activities: list[ProfilerActivity]) -> Any:
    """Return a `torch.profiler.profile` that warms up from `step`, and records the window's steps."""
    options = window.options
    return new_profile(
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


def _activities_of_used_devices() -> list[ProfilerActivity]:
    """Return the activities of the devices that the job has used. Recording any other would initialise it."""
    used = dict(used_accelerators(torch))
    if not used:
        return []
    return [
        activity
        for activity in torch.profiler.supported_activities()
        if activity != ProfilerActivity.CPU and internals.device_type_of(activity) in used
    ]


def _spare_bytes(world_size: int) -> int | None:
    """Return the memory that the steps leave free at their peak, on the device or else on the host."""
    with contextlib.suppress(RuntimeError, OSError):  # An allocator that the job has plugged in keeps no statistics.
        if any(used_accelerators(torch)):
            return devices.spare_bytes_at_peak(devices.accelerator())
        return max(host.spare_bytes(host.ranks_on_host(world_size)), 0)
    return None


def _call_cuda() -> None:
    """Make a CUDA call that changes nothing, on a device that has a context already."""
    if indices := devices.used_device_indexes(torch.cuda):
        torch.cuda.current_stream(indices[0]).query()


@contextlib.contextmanager
def _ignoring_warnings() -> Iterator[None]:
    """Hide torch's warnings about our arguments. Users cannot act on them, and may have warnings set to raise."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def _path_that_torch_keeps(path: Path) -> Iterator[str]:
    """Yield the path, or a way to it through a temporary link if torch would mangle its folder's name."""
    if not _CHARACTER_THAT_TORCH_MANGLES.search(str(path)):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as temporary:
        link = Path(temporary, "folder")
        link.symlink_to(path.parent)
        yield str(link / path.name)


def _looks_whole(path: Path) -> bool:
    """Return whether an export has its end. One that fails returns normally, with no file or a cut one."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - _TAIL_BYTES, 0))
            tail = file.read()
    except OSError:
        return False
    return b'"traceName"' in tail and tail.rstrip().endswith(b"}")
