"""
Turn a request into a plan.

Estimate the job's speed from polls of its step counter, and choose a start step that every rank can still reach.

`profiler_config.json`: each edit is a request, with torch_npu's keys and meanings.
"""

import contextlib
import hashlib
import json
import math
import os
import time
from collections import deque
from pathlib import Path, PurePosixPath
from typing import Any

from profiler.common.errors import ConfigError
from profiler.common.ranks import format_ranks, parse_ranks, select_ranks
from profiler.config.documents import parse_json
from profiler.config.loading import closest
from profiler.config.schema import AicMetrics, Count, Level, PositiveCount, StaticParam
from profiler.config.values import Ranks, convert
from profiler.records.control import FORMAT_VERSION, MAX_REQUEST_BYTES, OptionChanges, Plan, Request
from profiler.records.journal_notes import JobDescription
from profiler.records.schedule import Schedule
from profiler.storage.file_systems import create_once, read_bytes

_CALM_SECONDS = 2.0
FILE_NAME = "profiler_config.json"
_SWITCHES = {
    "analyse": "analyse_flag",
    "record_shapes": "record_shapes",
    "profile_memory": "with_memory",
    "with_stack": "with_stack",
}
# FLOPs come from shapes and modules from stacks.
_IMPLIED = {"with_flops": "record_shapes", "with_modules": "with_stack"}
_KEYS = [
    *_SWITCHES,
    *_IMPLIED,
    "start_step",
    "active",
    "warmup",
    "prof_dir",
    "activities",
    "is_rank",
    "rank_list",
    "async_mode",
    "metadata",
    "experimental_config",
]


class RequestFile:
    def __init__(self, control: Path, defaults: StaticParam, at_start: str | None = None) -> None:
        self._path = control / FILE_NAME
        self._read_at, self._stamp = 0.0, 0
        self._template = json.dumps(_template(defaults), indent=4).encode() + b"\n"
        self._handled = self._last_seen = at_start

    def create(self) -> str | None:
        """At start(), unless it is there. Returns its fingerprint, which is the `at_start` of the watcher."""
        if not self._path.exists():
            create_once(self._path, self._template)
        self._handled = self._last_seen = self._fingerprint()
        return self._handled

    def may_have_changed(self) -> bool:
        """Reading the file at every poll would be much of an idle job's cost."""
        before, self._stamp = self._stamp, 0
        with contextlib.suppress(OSError):
            self._stamp = os.stat(self._path).st_mtime_ns
        if self._stamp == before and self._last_seen == self._handled and time.monotonic() < self._read_at:
            return False
        self._read_at = time.monotonic() + _CALM_SECONDS
        return True

    def new_edit(self) -> str | None:
        """An id for an edit that has stood still for one poll. It is the same on every rank."""
        seen, before = self._fingerprint(), self._last_seen
        self._last_seen = seen
        if seen is None and before is None:  # For two polls, since some editors delete a file to save it.
            create_once(self._path, self._template)
        if seen is None or seen != before or seen == self._handled:
            return None
        self._handled = seen
        return f"file-{seen}"

    def read(self, save_path: str) -> Request | None:
        """None if the file asks for nothing."""
        document = parse_json(read_bytes(str(self._path), MAX_REQUEST_BYTES))
        if not isinstance(document, dict):
            raise ConfigError("it must hold one JSON object")
        return _translate(document, save_path)

    def _fingerprint(self) -> str | None:
        # The content counts as well as the time, which some file systems keep in whole seconds.
        try:
            content = read_bytes(str(self._path), MAX_REQUEST_BYTES)
        except ValueError:
            content = b""
        except OSError:
            return None
        try:
            return hashlib.sha256(content + str(self._path.stat().st_mtime_ns).encode()).hexdigest()[:16]
        except OSError:
            return None


def _template(defaults: StaticParam) -> dict[str, Any]:
    return {
        "start_step": 0,
        "active": defaults.end_step - defaults.start_step,
        "warmup": defaults.warmup_steps,
        "analyse": defaults.analyse_flag,
        "record_shapes": defaults.shapes,
        "profile_memory": defaults.memory,
        "with_stack": defaults.stacks,
        "is_rank": False,
        "rank_list": [],
        "experimental_config": {"profiler_level": defaults.level.capitalize()},
    }


def _translate(document: dict[str, Any], save_path: str) -> Request | None:
    for key in getattr(document, "repeated", ()):
        raise ConfigError(f"{key} is given twice. Keep one of the two")
    for key in document:
        if key not in _KEYS and (meant := closest(key, _KEYS, cutoff=0.7)):
            raise ConfigError(f"unknown key {key!r}. Did you mean {meant}?")

    def value(key: str, kind: Any, default: Any = None, block: dict[str, Any] = document) -> Any:
        return default if block.get(key) is None else convert(block[key], kind, key)

    start = value("start_step", int, -1)
    if start == 0:
        return None
    experimental, metadata = document.get("experimental_config") or {}, document.get("metadata") or {}
    if not isinstance(experimental, dict) or not isinstance(metadata, dict) or start < -1:
        raise ConfigError("experimental_config and metadata must be objects, and start_step -1, 0 or a step")
    if str(experimental.get("profiler_level")).lower() == "level_none":
        experimental["profiler_level"] = "level0"
    options = {ours: value(theirs, bool) for theirs, ours in _SWITCHES.items()}
    options |= {ours: True for theirs, ours in _IMPLIED.items() if value(theirs, bool)}
    if (activities := value("activities", tuple[str, ...])) is not None:
        options["with_cpu"] = "CPU" in map(str.upper, activities)
    return Request(
        source="file",
        steps=value("active", PositiveCount, 1),
        start_step=None if start == -1 else start,
        ranks=format_ranks(convert(document.get("rank_list"), Ranks, "rank_list")) if value("is_rank", bool) else None,
        options=OptionChanges(
            warmup_steps=value("warmup", Count, 0),
            level=value("profiler_level", Level, block=experimental),
            aic_metrics_type=value("aic_metrics", AicMetrics, block=experimental),
            data_simplification=value("data_simplification", bool, block=experimental),
            **options,
        ),
        subfolder=_subfolder(value("prof_dir", str, "") or ".", save_path),
        metadata=dict(metadata),
    )


def _subfolder(prof_dir: str, save_path: str) -> str:
    """All output goes below save_path. A prof_dir that points elsewhere gives its last name to a subfolder."""
    path = Path(prof_dir)
    for candidate in (path, path.absolute()):
        if candidate.is_absolute() and candidate.is_relative_to(save_path):
            path = candidate.relative_to(save_path)
            break
    parts = path.parts[-1:] if path.is_absolute() or ".." in path.parts else path.parts
    return "/".join(part for part in parts if not part.startswith((".", "/")))


_SAMPLES = 8
_STILL_STEPS, _STILL_SECONDS = 5, 1.5


class Pace:
    def __init__(self, step: int, now: float) -> None:
        self._step = step
        self._changed_at = now
        self._has_stepped = False
        self._rates: deque[float] = deque(maxlen=_SAMPLES)

    def observe(self, step: int, now: float) -> None:
        if step != self._step and now > self._changed_at:
            # The time to the first step includes set-up, and says nothing about the pace.
            if self._has_stepped:
                self._rates.append((step - self._step) / (now - self._changed_at))
                # One slow stretch is a pause. Two in a row are the new pace.
                while len(self._rates) > 2 and max(self._rates) > 3 * max(self._rates[-1], self._rates[-2]):
                    self._rates.popleft()
            self._step, self._changed_at, self._has_stepped = step, now, True

    def steps_per_second(self, now: float) -> float | None:
        """0 once the job has stood still for several steps' time."""
        if not self._rates:
            return None
        rate = sorted(self._rates)[len(self._rates) // 2]
        return 0.0 if now - self._changed_at > max(_STILL_STEPS / rate, _STILL_SECONDS) else rate

    def steps_ahead(self, seconds: float, now: float) -> int | None:
        """How far ahead a step must be to begin no sooner than `seconds` from now. None while that is unknown."""
        if not self._rates:
            return 2 if self._has_stepped and now - self._changed_at > seconds else None
        # The fastest recent rate, since a job that is paused now will resume at full speed.
        # One more, since the current step may be about to end.
        return math.ceil(max(self._rates) * seconds) + 1


def make_plan(
    request_id: str, request: Request, job: JobDescription, schedule: Schedule, earliest: int, step: int
) -> Plan:
    """`earliest` is the first step that every rank can be sure to reach after reading the plan."""
    try:
        _check(request, job.dynamic_param.max_steps)
        ranks = _ranks(request, job)
        start = _start(request, schedule, earliest, step)
    except ValueError as refusal:
        return Plan(request_id=request_id, refused=str(refusal))
    return Plan(request_id=request_id, request=request, start_step=start, end_step=start + request.steps, ranks=ranks)


def _check(request: Request, max_steps: int) -> None:
    if request.format_version > FORMAT_VERSION:
        raise ValueError("it comes from a newer step-profiler than the job's")
    if not 1 <= request.steps <= max_steps or not 0 <= (request.options.warmup_steps or 0) <= max_steps:
        raise ValueError(
            f"it asks for {request.steps} steps, and the job allows 1 to {max_steps}, warm-up likewise "
            "(dynamic_param.max_steps)"
        )
    folder = PurePosixPath(request.subfolder)
    if folder.is_absolute() or ".." in folder.parts:
        raise ValueError("its folder is not below save_path")


def _ranks(request: Request, job: JobDescription) -> str:
    listening = select_ranks(job.ranks, job.world_size)
    asked = parse_ranks(request.ranks or "all")
    if asked == (-1,):
        asked = tuple(listening)
    if absent := set(asked) - set(listening):
        raise ValueError(
            f"rank {format_ranks(absent)} is not among the ranks that this job profiles ({format_ranks(listening)})"
        )
    if not asked:
        raise ValueError("the job's config selects no rank")
    return format_ranks(asked)


def _start(request: Request, schedule: Schedule, earliest: int, step: int) -> int:
    if request.start_step is not None and request.start_step <= step:
        raise ValueError(
            f"the job is at step {step}, past start step {request.start_step}. Ask for a later step, or for none"
        )
    start = schedule.free_start(earliest if request.start_step is None else request.start_step, request.steps)
    if start is None or request.start_step not in (None, start):
        raise ValueError("its steps overlap another capture. Ask for other steps")
    return start
