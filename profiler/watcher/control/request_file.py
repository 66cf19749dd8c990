"""`profiler_config.json`: each edit is a request, with torch_npu's keys and meanings."""

import contextlib
import hashlib
import json
import os
import time
from pathlib import Path
from typing import Any

from profiler.config.documents import parse_json
from profiler.config.schema import AicMetrics, Count, Level, PositiveCount, StaticParam
from profiler.config.unknown_keys import closest
from profiler.config.values import Ranks, convert
from profiler.errors import ConfigError
from profiler.ranks import format_ranks
from profiler.store.control import MAX_REQUEST_BYTES, OptionChanges, Request
from profiler.store.files import create_once
from profiler.store.places import read_bytes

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
