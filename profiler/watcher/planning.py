"""Turn a request for a capture into a plan, with a start step that every rank can still reach.

Each edit of `profiler_config.json` is a request too. That file has torch_npu's keys and meanings.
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

from msgspec import UNSET

from profiler.common.errors import ConfigError
from profiler.common.ranks import format_ranks, parse_ranks, select_ranks
from profiler.config.documents import parse_json
from profiler.config.loading import closest_key
from profiler.config.schema import AicMetrics, Count, Level, PositiveCount, StaticParam
from profiler.config.values import Ranks, convert
from profiler.records.control import (
    FORMAT_VERSION,
    MAX_REQUEST_BYTES,
    MAX_SECONDS,
    MIN_SECONDS,
    OptionChanges,
    Plan,
    Request,
)
from profiler.records.journal_notes import JobDescription
from profiler.records.schedule import Schedule
from profiler.storage.file_systems import create_once, read_bytes

REQUEST_FILE_NAME = "profiler_config.json"
# While its time of modification stays the same, the file is read only this often.
_REREAD_SECONDS = 2.0
_FINGERPRINT_LENGTH = 16
# These are the file's switches, each with our option.
_SWITCHES = {
    "analyse": "analyse_flag",
    "record_shapes": "record_shapes",
    "profile_memory": "with_memory",
    "with_stack": "with_stack",
}
# These only ever turn an option on. FLOPs come from shapes, and modules from stacks.
_IMPLYING_SWITCHES = {"with_flops": "record_shapes", "with_modules": "with_stack"}
_KEYS = [
    *_SWITCHES,
    *_IMPLYING_SWITCHES,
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
# An unknown key that is this similar to a known one is a typing mistake. Other unknown keys are passed over.
_TYPO_SIMILARITY = 0.7
# These two values of start_step are no steps.
_START_NEVER = 0
_START_SOON = -1
# This is what `parse_ranks` returns for "all".
_ALL_RANKS = (-1,)

# The pace comes from this many of the latest rates.
_KEPT_RATES = 8
# Once the two latest rates are this many times slower than an earlier one, that one is dropped.
_NEW_PACE_FACTOR = 3
# A job stands still once it has taken no step for the time of this many steps, and for this many seconds.
_STILL_STEPS = 5
_STILL_SECONDS = 1.5
# If one step alone outlasts the lead time, the step after the next is far enough ahead.
_STEPS_AHEAD_OF_A_LONG_STEP = 2


def make_plan(
    request_id: str, request: Request, job: JobDescription, schedule: Schedule, earliest: int, step: int
) -> Plan:
    """Return the plan for a request, which may refuse it.

    The job is at `step`. `earliest` is the first step that every rank can be sure to reach after reading the plan.
    """
    try:
        _check_request(request, job.dynamic_param.max_steps)
        ranks = _choose_ranks(request, job)
        if request.seconds:
            return Plan(request_id=request_id, request=request, start_step=step, end_step=step, ranks=ranks)
        start = _choose_start(request, schedule, earliest, step)
    except ValueError as refusal:
        return Plan(request_id=request_id, refused=str(refusal))
    return Plan(request_id=request_id, request=request, start_step=start, end_step=start + request.steps, ranks=ranks)


class Pace:
    """Estimates the job's speed from polls of its step counter. Times are monotonic seconds."""

    def __init__(self, step: int, now: float) -> None:
        self._step = step
        self._changed_at = now
        self._has_stepped = False
        self._rates: deque[float] = deque(maxlen=_KEPT_RATES)

    def observe(self, step: int, now: float) -> None:
        if step == self._step or now <= self._changed_at:
            return
        # The time to the first step includes set-up, and says nothing about the pace.
        if self._has_stepped:
            rates = self._rates
            rates.append((step - self._step) / (now - self._changed_at))
            # One slow stretch is a pause. Two in a row are the new pace.
            while len(rates) > 2 and max(rates) > _NEW_PACE_FACTOR * max(rates[-1], rates[-2]):
                rates.popleft()
        self._step = step
        self._changed_at = now
        self._has_stepped = True

    def steps_per_second(self, now: float) -> float | None:
        """Return the median rate, 0 once the job has stood still for several steps' time, or None if not known."""
        if not self._rates:
            return None
        rate = sorted(self._rates)[len(self._rates) // 2]
        if now - self._changed_at > max(_STILL_STEPS / rate, _STILL_SECONDS):
            return 0.0
        return rate

    def steps_ahead(self, seconds: float, now: float) -> int | None:
        """Return how far ahead a step must be to begin no sooner than `seconds` from now, or None if not known."""
        if self._rates:
            # The fastest recent rate counts, since a job that is paused now will resume at full speed.
            # One step is added, since the current one may be about to end.
            return math.ceil(max(self._rates) * seconds) + 1
        if self._has_stepped and now - self._changed_at > seconds:
            return _STEPS_AHEAD_OF_A_LONG_STEP
        return None


class RequestFile:
    """The file `profiler_config.json` in the control folder. A fingerprint stands for one version of it."""

    def __init__(self, control: Path, defaults: StaticParam, at_start: str | None = None) -> None:
        """`at_start` is the fingerprint that `create` returned. That version asks for nothing."""
        self._path = control / REQUEST_FILE_NAME
        self._template = json.dumps(_template(defaults), indent=4).encode() + b"\n"
        self._next_read_at = 0.0
        self._modified_ns = 0
        self._handled_fingerprint = at_start
        self._latest_fingerprint = at_start

    def create(self) -> str | None:
        """Create the file at start(), unless it is there, and return its fingerprint."""
        if not self._path.exists():
            create_once(self._path, self._template)
        fingerprint = self._fingerprint()
        self._handled_fingerprint = fingerprint
        self._latest_fingerprint = fingerprint
        return fingerprint

    def may_have_changed(self) -> bool:
        """Return whether `new_edit` is worth calling. Reading the file at each poll is much of an idle job's cost."""
        earlier_modified_ns = self._modified_ns
        self._modified_ns = 0
        with contextlib.suppress(OSError):
            self._modified_ns = os.stat(self._path).st_mtime_ns
        is_settled = self._modified_ns == earlier_modified_ns and self._latest_fingerprint == self._handled_fingerprint
        if is_settled and time.monotonic() < self._next_read_at:
            return False
        self._next_read_at = time.monotonic() + _REREAD_SECONDS
        return True

    def new_edit(self) -> str | None:
        """Return an id for a new edit that has stood still for one poll. It is the same on every rank."""
        fingerprint = self._fingerprint()
        is_unchanged = fingerprint == self._latest_fingerprint
        self._latest_fingerprint = fingerprint
        if not is_unchanged:
            return None
        if fingerprint is None:
            # It has been missing for two polls. One would not do, since some editors delete a file to save it.
            create_once(self._path, self._template)
            return None
        if fingerprint == self._handled_fingerprint:
            return None
        self._handled_fingerprint = fingerprint
        return f"file-{fingerprint}"

    def read(self, save_path: str) -> Request | None:
        """Return the file's request, or None if it asks for nothing."""
        document = parse_json(read_bytes(str(self._path), MAX_REQUEST_BYTES))
        if not isinstance(document, dict):
            raise ConfigError("it must hold one JSON object")
        return _translate(document, save_path)

    def _fingerprint(self) -> str | None:
        # The content counts as well as the time, which some file systems keep in whole seconds.
        try:
            content = read_bytes(str(self._path), MAX_REQUEST_BYTES)
        except ValueError:
            # The file is too large, which `read` will report.
            content = b""
        except OSError:
            return None
        try:
            modified_ns = self._path.stat().st_mtime_ns
        except OSError:
            return None
        return hashlib.sha256(content + str(modified_ns).encode()).hexdigest()[:_FINGERPRINT_LENGTH]


def _check_request(request: Request, max_steps: int) -> None:
    if request.format_version > FORMAT_VERSION:
        raise ValueError("it comes from a newer step-profiler than the job's")
    warmup_steps = request.options.warmup_steps or 0
    if not 1 <= request.steps <= max_steps or not 0 <= warmup_steps <= max_steps:
        raise ValueError(
            f"it asks for {request.steps} steps, and the job allows 1 to {max_steps}, warm-up likewise "
            "(dynamic_param.max_steps)"
        )
    if request.seconds is not UNSET and not MIN_SECONDS <= request.seconds <= MAX_SECONDS:
        raise ValueError(f"it asks for {request.seconds:g} s, and the job allows {MIN_SECONDS:g} to {MAX_SECONDS:g}")
    folder = PurePosixPath(request.subfolder)
    if folder.is_absolute() or ".." in folder.parts:
        raise ValueError("its folder is not below save_path")


def _choose_ranks(request: Request, job: JobDescription) -> str:
    profiled = select_ranks(job.ranks, job.world_size)
    requested = parse_ranks(request.ranks or "all")
    if requested == _ALL_RANKS:
        requested = tuple(profiled)
    absent = set(requested) - set(profiled)
    if absent:
        raise ValueError(
            f"rank {format_ranks(absent)} is not among the ranks that this job profiles ({format_ranks(profiled)})"
        )
    if not requested:
        raise ValueError("the job's config selects no rank")
    return format_ranks(requested)


def _choose_start(request: Request, schedule: Schedule, earliest: int, step: int) -> int:
    requested = request.start_step
    if requested is not None and requested <= step:
        raise ValueError(f"the job is at step {step}, past start step {requested}. Ask for a later step, or for none")
    start = schedule.free_start(earliest if requested is None else requested, request.steps)
    if start is None or (requested is not None and start != requested):
        raise ValueError("its steps overlap another capture. Ask for other steps")
    return start


def _template(defaults: StaticParam) -> dict[str, object]:
    return {
        "start_step": _START_NEVER,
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
    """Return the request that the file's JSON object makes, or None if it asks for nothing."""
    _check_keys(document)
    start_step = _value(document, "start_step", int, _START_SOON)
    if start_step == _START_NEVER:
        return None
    experimental = document.get("experimental_config") or {}
    metadata = document.get("metadata") or {}
    if not isinstance(experimental, dict) or not isinstance(metadata, dict) or start_step < _START_SOON:
        raise ConfigError("experimental_config and metadata must be objects, and start_step -1, 0 or a step")
    if str(experimental.get("profiler_level")).lower() == "level_none":
        experimental["profiler_level"] = "level0"

    switches = _translate_switches(document)
    steps = _value(document, "active", PositiveCount, 1)
    ranks = None
    if _value(document, "is_rank", bool):
        ranks = format_ranks(convert(document.get("rank_list"), Ranks, "rank_list"))
    options = OptionChanges(
        warmup_steps=_value(document, "warmup", Count, 0),
        level=_value(experimental, "profiler_level", Level),
        aic_metrics_type=_value(experimental, "aic_metrics", AicMetrics),
        data_simplification=_value(experimental, "data_simplification", bool),
        **switches,
    )
    return Request(
        source="file",
        steps=steps,
        start_step=None if start_step == _START_SOON else start_step,
        ranks=ranks,
        options=options,
        subfolder=_subfolder(_value(document, "prof_dir", str) or ".", save_path),
        metadata=dict(metadata),
    )


def _check_keys(document: dict[str, Any]) -> None:
    repeated_keys = list(getattr(document, "repeated", ()))
    if repeated_keys:
        raise ConfigError(f"{repeated_keys[0]} is given twice. Keep one of the two")
    for key in document:
        if key in _KEYS:
            continue
        similar_key = closest_key(key, _KEYS, cutoff=_TYPO_SIMILARITY)
        if similar_key:
            raise ConfigError(f"unknown key {key!r}. Did you mean {similar_key}?")


def _translate_switches(document: dict[str, Any]) -> dict[str, Any]:
    """Return our options that are on or off, by name. None leaves an option as the job's config has it."""
    switches = {option: _value(document, key, bool) for key, option in _SWITCHES.items()}
    for key, option in _IMPLYING_SWITCHES.items():
        if _value(document, key, bool):
            switches[option] = True
    activities = _value(document, "activities", tuple[str, ...])
    if activities is not None:
        switches["with_cpu"] = "CPU" in map(str.upper, activities)
    return switches


def _value(block: dict[str, Any], key: str, kind: Any, default: object = None) -> Any:
    """Return a key's value as the type `kind`, or the default if it is missing or null."""
    if block.get(key) is None:
        return default
    return convert(block[key], kind, key)


def _subfolder(prof_dir: str, save_path: str) -> str:
    """Return the folder below save_path for a prof_dir. One that points elsewhere gives it only its last name."""
    path = Path(prof_dir)
    if path.absolute().is_relative_to(save_path):
        path = path.absolute().relative_to(save_path)
    parts = path.parts
    if path.is_absolute() or ".." in parts:
        parts = parts[-1:]
    return "/".join(part for part in parts if not part.startswith((".", "/")))
