"""What the monitor keeps of one rank. The record is bounded in size however long the job runs."""

import math

import msgspec

from profiler.errors import ProfilerError
from profiler.store.files import require_known_version
from profiler.store.places import read_bytes

FORMAT_VERSION = 1
# Buckets 2% wide, so a percentile is within 1% of the true one.
BUCKET_RATIO = 1.02


class Histogram(msgspec.Struct):
    """Durations in microseconds."""

    count: int = 0
    total: float = 0.0
    largest: float = 0.0
    buckets: dict[int, int] = {}

    def percentile(self, percent: float) -> float:
        remaining = math.ceil(self.count * percent / 100)
        for bucket in sorted(self.buckets):
            remaining -= self.buckets[bucket]
            if remaining <= 0:
                return min(BUCKET_RATIO ** (bucket + 0.5), self.largest)
        return 0.0


class Stretch(msgspec.Struct, array_like=True):
    """Consecutive steps: one point of the step-time chart."""

    first_step: int
    steps: int
    total_us: float
    max_us: float
    host_bytes: int
    device_bytes: int | None


class SlowStep(msgspec.Struct):
    rank: int
    step: int
    duration_us: float
    where: str
    normal_us: float = 0.0
    gc_us: float = 0.0
    stack: list[str] = []
    """The stack that was sampled most often, outermost frame first."""


class Hang(msgspec.Struct):
    step: int
    where: str
    file: str


class MonitorRecord(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    run: str
    rank: int
    host: str
    samples_per_step: float | None = None
    timers: dict[str, Histogram] = {}
    """`step`, `data`, `forward`, `backward`, `optimizer`, `gc` and `span/NAME`, each summed over a step."""
    stretches: list[Stretch] = []
    slow_step_count: int = 0
    slow_steps: list[SlowStep] = []
    hangs: list[Hang] = []
    captures: list[tuple[int, int]] = []
    peak_host_bytes: int = 0
    peak_device_bytes: int | None = None


def read_monitor_record(path: str) -> MonitorRecord:
    try:
        record = msgspec.json.decode(read_bytes(path), type=MonitorRecord)
    except msgspec.DecodeError as error:
        raise ProfilerError(f"The monitor record {path} is damaged ({error}).") from None
    require_known_version(record.format_version, FORMAT_VERSION, path)
    return record
