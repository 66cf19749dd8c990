"""The lifecycle of a collector, which notes one thing during a window that torch's trace leaves out.

To add one, subclass `Collector` in a new file, override the methods that it needs, and put it in the list in
`KinetoRecorder.__init__`. What it writes is a field of `CaptureNotes`.
"""

import contextlib
from typing import NamedTuple

from profiler.capture.tracked_models import TrackedModels
from profiler.config.schema import StaticParam
from profiler.records.capture_notes import CaptureNotes


class EndedWindow(NamedTuple):
    """What a collector may need to know as it writes its notes."""

    options: StaticParam
    tracked: TrackedModels
    world_size: int
    device_has_finished: bool
    """If it has not, reading a tensor or asking the device anything could hang the job."""


class Collector:
    """One object serves all windows of a session. For each window its methods are called in the order below.

    A window that fails or is dropped skips to `release`. An exception from any other method fails the capture, and the
    job goes on. Each method is called on all collectors, in the order of their list, before the next one is.
    """

    def __init__(self) -> None:
        self._subscriptions = contextlib.ExitStack()
        """What undoes the collector's subscriptions to probes. `release` runs it."""

    def before_profiler_starts(self) -> None:
        """Get ready for a window. Torch's profiler starts next, usually with warm-up steps."""

    def after_profiler_starts(self, step: int) -> None:
        """Begin what needs torch's profiler to be running. `step` may be a warm-up step."""

    def begin_recording(self, options: StaticParam, tracked: TrackedModels) -> None:
        """Begin what belongs to the recorded steps alone. This runs on the recording thread, as the first begins."""

    def end_recording(self) -> None:
        """Stop what must end with the last step, before the wait for the device and before torch's profiler stops."""

    def write_notes(self, notes: CaptureNotes, window: EndedWindow) -> None:
        """Fill in this collector's fields. Torch's profiler has stopped, and the job stands still meanwhile."""

    def release(self) -> None:
        """Stop observing, and let go of the job's objects, however far the window got.

        This is also called when no window is open, and in the child of a fork, where it must touch nothing that the
        parent owns.
        """
        self._subscriptions.close()
