"""The monitor's figures as TensorBoard scalars."""

import os
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from profiler.store.monitor_record import Histogram


class ScalarFile:
    """Appends records itself. TensorBoard's own writer would add a thread, and import TensorFlow where it finds it."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}.step_profiler"

    def write(
        self, step: int, timers: dict[str, Histogram], samples_per_step: float | None, memory: dict[str, int | None]
    ) -> None:
        values = {f"memory/{name}_mb": size / 1e6 for name, size in memory.items() if size is not None}
        for name, histogram in timers.items():
            values |= {f"{name}_ms/p{percent}": histogram.percentile(percent) / 1e3 for percent in (50, 90, 99)}
        if (steps := timers.get("step")) and steps.total:
            values["throughput/steps_per_second"] = speed = steps.count / steps.total * 1e6
            if samples_per_step:
                values["throughput/samples_per_second"] = speed * samples_per_step
        summary = Summary(value=[Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()])
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("ab") as file:
            records = RecordWriter(file)
            if file.tell() == 0:
                records.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
            records.write(Event(wall_time=time.time(), step=step, summary=summary).SerializeToString())
