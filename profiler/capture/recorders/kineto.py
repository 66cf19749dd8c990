"""Recording with torch.profiler."""

import contextlib
import inspect
import os
import re
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from profiler.capture.recorders.base import Recorder
from profiler.capture.schedule import Window
from profiler.capture.torch_compat import profile_internals as internals
from profiler.capture.torch_compat.collectives_in_flight import InFlight
from profiler.capture.torch_compat.global_steps import start_at, step_to, window_schedule
from profiler.capture.torch_compat.open_ranges import OpenRanges
from profiler.capture.torch_compat.other_profilers import OtherProfilers
from profiler.capture.torch_compat.range_names import RangeNames
from profiler.capture.torch_compat.stranded_profiler import abandon_displaced, stop_recording_in_child
from profiler.config.schema import StaticParam
from profiler.errors import ProfilerError
from profiler.logs import log
from profiler.store.layout import RankFiles

_PATH_TORCH_MANGLES = re.compile(r"[^ !#-\[\]-~]")


class KinetoRecorder(Recorder):
    exports_raw = True

    def __init__(self) -> None:
        self._profile: Any = None
        self._spent: Any = None
        self._is_exported = self._is_paused = False
        self._others = OtherProfilers(is_ours=lambda inner: internals.is_inner_profiler(self._profile, inner))
        self._ranges, self._names = OpenRanges(), RangeNames()
        self._in_flight = InFlight()
        self._said_cpu_is_all = False

    def attach(self, make_way: Callable[[], None]) -> None:
        internals.import_ahead()
        self._others.watch(make_way)

    def detach(self) -> None:
        self._spent = None
        self._others.unwatch()

    def is_taken(self) -> bool:
        return self._others.at_work() or (self._profile is None and internals.is_profiling_this_thread())

    def begin(self, window: Window, step: int, files: RankFiles) -> None:
        options, self._spent, self._others.starts = window.options, None, 0
        self._is_exported = self._is_paused = False
        self._profile = torch.profiler.profile(
            activities=self._activities(options),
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
        self._ranges.watch()
        self._names.watch()
        self._in_flight.watch()
        with _quietly():
            start_at(self._profile, step)

    def step(self, step: int) -> None:
        step_to(self._profile, step)

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != self._is_paused:
            self._is_paused = is_paused
            self._profile.toggle_collection_dynamic(not is_paused, list(self._profile.activities))

    def has_collective_in_flight(self) -> bool:
        if not self._in_flight.any():
            return False
        self._ranges.close_all()
        self._in_flight.unwatch()
        self.set_paused(True)
        return True

    def end(self) -> list[Path]:
        self.set_paused(False)
        self._ranges.close_all()
        with _quietly():
            self._profile.stop()
        return []

    def was_displaced(self) -> bool:
        return self._others.starts > 0

    def discard_displaced(self) -> None:
        self._ranges.close_all()
        profile, self._profile = self._profile, None
        abandon_displaced(profile)

    def export(self, path: Path) -> bool:
        if internals.was_taken_over(self._profile):
            raise ProfilerError("another profiler took over the recording. Run one profiler at a time")
        # Torch's fast export works once. Some releases have a slower one, which works again.
        extra = {"use_python_export": True} if self._is_exported else {}
        if not extra.keys() <= inspect.signature(self._profile.export_chrome_trace).parameters.keys():
            return False
        self._is_exported = True
        with _plain_alias(path) as alias:
            self._profile.export_chrome_trace(alias, **extra)
        return _looks_whole(path)

    def release(self) -> None:
        self._names.unwatch()
        self._in_flight.forget()
        self._ranges.close_all()
        profile, self._profile = self._profile, None
        if profile is not None:
            # Freeing the events would add a tenth to the pause, so that waits for the next window or stop().
            self._spent = internals.take_events(profile)

    def annotate(self, name: str) -> AbstractContextManager[Any]:
        return torch.profiler.record_function(name)

    def leave_in_child(self) -> None:
        self._ranges.forget()
        self._names.unwatch()
        self._in_flight.forget()
        self._others.unwatch()
        if self._profile is not None:
            stop_recording_in_child(self._profile)

    def _activities(self, options: StaticParam) -> list[Any]:
        devices = [activity for activity in torch.profiler.supported_activities() if _is_usable_device(activity)]
        if not options.with_cpu and not devices and not self._said_cpu_is_all:
            self._said_cpu_is_all = True
            log.warning(
                "static_param.with_cpu is false, but this machine has no accelerator, so nothing would be recorded. "
                "Recording the CPU instead. Set with_cpu: true to silence this."
            )
        return [ProfilerActivity.CPU, *devices] if options.with_cpu or not devices else devices


def _is_usable_device(activity: Any) -> bool:
    """A CUDA build of torch lists CUDA even on a machine without a GPU."""
    if activity == ProfilerActivity.CPU:
        return False
    name = internals.device_type_of(activity)
    return hasattr(torch, name) and getattr(torch, name).is_available()


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Torch warns about the arguments that we give it. Users cannot act on that, and may have warnings set to raise."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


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
