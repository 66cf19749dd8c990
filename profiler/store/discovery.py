"""Find the traces and monitor records at a path, ours and other tools'."""

import json
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from profiler.errors import ProfilerError
from profiler.store import places
from profiler.store.layout import MANIFEST_SUFFIX, META_FOLDER, MONITOR_SUFFIX, RANK_SUMMARY_SUFFIX, TRACE_SUFFIX

_NAMED_AS_TRACE = re.compile(r".*\.pt\.trace\.json(\.gz)?")
_NEVER_A_TRACE = re.compile(rf".*/({META_FOLDER}|jobs/[^/]+/(inbox|status))/[^/]*|.*/profiler_config\.json")
_SIGN_OF_TRACE = re.compile(r'"traceEvents"\s*:|\A\s*\[\s*\{[^\]]*"ph"\s*:')
# Other tools often give each rank or node its own folder.
_FOLDER_OF_ONE_RANK = re.compile(r"(rank|node|worker|gpu)[-_]?\d+", re.IGNORECASE)
_SNIFF_BYTES = 256 * 1024
# `profiler merge` writes this key first. Its output holds no rank of its own.
MERGED_KEY = "mergedRanks"


@dataclass
class TraceFolder:
    name: str
    path: str
    traces: list[str] = field(default_factory=list)
    manifests: list[str] = field(default_factory=list)
    summaries: list[str] = field(default_factory=list)


@dataclass
class Found:
    folders: list[TraceFolder]
    monitor_records: list[str]


def discover(path: str, is_allowed: Callable[[str], bool] = bool) -> Found:
    """`path` is a trace file, a capture folder or any folder above."""
    try:
        files = [file for file in places.list_files(path) if file.endswith((".json", ".gz")) or file == path]
        files = list(filter(is_allowed, files))
    except OSError as error:
        raise ProfilerError(f"Cannot list {path} ({error}). Check the path and your access to it.") from None
    if files == [path]:
        return Found([TraceFolder(os.path.basename(path), os.path.dirname(path), [path])], [])
    by_folder: defaultdict[str, list[str]] = defaultdict(list)
    for file in files:
        parent = os.path.dirname(file)
        is_one_ranks = parent != path and _FOLDER_OF_ONE_RANK.fullmatch(os.path.basename(parent))
        by_folder[os.path.dirname(parent) if is_one_ranks else parent].append(file)
    folders = []
    for folder in sorted(
        {parent.removesuffix(f"/{META_FOLDER}") if parent != path else parent for parent in by_folder},
        key=_numbers_in_order,
    ):
        meta = by_folder.get(f"{folder}/{META_FOLDER}", [])
        found = TraceFolder(
            name=folder[len(path) + 1 :] or os.path.basename(path),
            path=folder,
            traces=_traces_among(by_folder.get(folder, []), path),
            manifests=[file for file in meta if file.endswith(MANIFEST_SUFFIX)],
            summaries=[file for file in meta if file.endswith(RANK_SUMMARY_SUFFIX)],
        )
        if found.traces or found.manifests or found.summaries:
            folders.append(found)
    return Found(folders, [file for file in files if file.endswith(MONITOR_SUFFIX)])


def summary_beside(trace: str) -> str:
    folder, name = os.path.split(trace)
    return f"{folder}/{META_FOLDER}/{name.removesuffix(TRACE_SUFFIX)}{RANK_SUMMARY_SUFFIX}"


def orphaned_summaries(folder: TraceFolder) -> list[str]:
    """Those whose trace has been deleted."""
    return sorted(set(folder.summaries) - set(map(summary_beside, folder.traces)))


def _traces_among(files: list[str], root: str) -> list[str]:
    candidates = [
        file
        for file in files
        if file.endswith((".json", ".json.gz"))
        and not file.endswith(MONITOR_SUFFIX)
        and not _NEVER_A_TRACE.fullmatch(file[len(root) :])
    ]
    heads = {file: _head(file) for file in candidates if not _NAMED_AS_TRACE.fullmatch(file)}
    candidates = [file for file in candidates if MERGED_KEY not in heads.get(file, "")[:40]]
    traces = {file for file in candidates if file not in heads or _SIGN_OF_TRACE.search(heads[file])}
    # A file that is named like the traces beside it is a rank, even if nothing of it can be read.
    patterns = {_without_digits(file) for file in traces}
    return [file for file in candidates if file in traces or _without_digits(file) in patterns]


def _numbers_in_order(path: str) -> str:
    return re.sub(r"\d+$", lambda number: number[0].zfill(20), path)


def _without_digits(path: str) -> str:
    return re.sub(r"\d+", "", os.path.basename(path))


def _head(path: str) -> str:
    try:
        with places.open_bytes(path) as file:
            head = file.read(_SNIFF_BYTES)
    except OSError:
        return ""
    if head.startswith(b"\x1f\x8b"):
        inflater, parts = zlib.decompressobj(31), []
        try:
            for offset in range(0, min(len(head), 32768), 256):
                parts.append(inflater.decompress(head[offset : offset + 256]))
        except zlib.error:
            pass
        head = b"".join(parts)
    return head.decode(json.detect_encoding(head), "replace")
