"""Find the recordings and monitor records at a path, ours and other tools'."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from profiler.common.errors import ProfilerError
from profiler.storage import file_systems
from profiler.storage.file_kinds import FileKind, first_bytes, kind_of_file, open_export, parts_of
from profiler.storage.layout import MANIFEST_SUFFIX, META_FOLDER, MONITOR_SUFFIX, RANK_SUMMARY_SUFFIX, is_capture_name

_COMPRESSED = r"(\.(gz|bz2|xz|zst|lz4))?"
_NAMED_AS_TRACE = re.compile(rf"(.*)\.pt\.trace\.json{_COMPRESSED}")
# Flight recorder dumps have no suffix, and end in their rank.
_MAY_BE_A_RECORDING = re.compile(
    rf"(.*\.(json|pickle|pkl|sqlite3?|nsys-rep|qdrep|xplane\.pb|pftrace|rpd|rocpd)|[^.]*\d\)?){_COMPRESSED}"
)
_NEVER_A_TRACE = re.compile(
    rf".*/({META_FOLDER}|jobs/[^/]+/(inbox|status))/[^/]*|.*/profiler_config\.json|.*{re.escape(MONITOR_SUFFIX)}"
)
# Other tools often give each rank or node its own folder.
_FOLDER_OF_ONE_RANK = re.compile(r"(rank|node|worker|gpu)[-_]?\d+", re.IGNORECASE)
_IN_ASCEND_FOLDER = re.compile(r"(.*_ascend_pt)/(.*)")
_ASCEND_TRACE = re.compile(rf"ASCEND_PROFILER_OUTPUT/trace_view\.json{_COMPRESSED}")
_TRACES = (FileKind.CHROME, FileKind.ASCEND)


@dataclass
class TraceFolder:
    name: str
    path: str
    traces: list[str] = field(default_factory=list)
    manifests: list[str] = field(default_factory=list)
    summaries: list[str] = field(default_factory=list)
    snapshots: list[str] = field(default_factory=list)


@dataclass
class Found:
    folders: list[TraceFolder]
    monitor_records: list[str]
    flight_dumps: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    """Recordings that are not read, each with the reason."""


def discover(path: str, is_allowed: Callable[[str], bool] = bool) -> Found:
    """`path` is a recording, an archive, a capture folder or any folder above."""
    try:
        files = list(filter(is_allowed, file_systems.list_files(path)))
        if files == [path] and file_systems.is_archive(path):
            files = file_systems.list_files(path := f"{path}!")
    except OSError as error:
        raise ProfilerError(f"Cannot list {path} ({error}). Check the path and your access to it.") from None
    found = Found([], [file for file in files if file.endswith(MONITOR_SUFFIX)])
    if files == [path] and not found.monitor_records:
        found.folders = [TraceFolder(os.path.basename(path), os.path.dirname(path))]
        _sort_files(files, found.folders[0], found, is_asked_for=True)
    else:
        _sort_folders(files, path, found)
    found.folders = _joined(
        [one for one in found.folders if one.traces + one.manifests + one.summaries + one.snapshots]
    )
    return found


def summary_beside(trace: str) -> str:
    folder, name = os.path.split(trace)
    stem = named[1] if (named := _NAMED_AS_TRACE.fullmatch(name)) else name
    return f"{folder}/{META_FOLDER}/{stem}{RANK_SUMMARY_SUFFIX}"


def orphaned_summaries(folder: TraceFolder) -> list[str]:
    """Those whose trace has been deleted."""
    return sorted(set(folder.summaries) - set(map(summary_beside, folder.traces)))


def _sort_folders(files: list[str], root: str, found: Found) -> None:
    by_folder: defaultdict[str, list[str]] = defaultdict(list)
    is_parsed: dict[str, bool] = {}
    for file in files:
        parent = os.path.dirname(file)
        if ascend := _IN_ASCEND_FOLDER.fullmatch(file):
            is_trace = bool(_ASCEND_TRACE.fullmatch(ascend[2]))
            is_parsed[ascend[1]] = is_parsed.get(ascend[1], False) or is_trace
            if not is_trace:
                continue
            parent = max(os.path.dirname(ascend[1]), root, key=len)
        if parent != root and _FOLDER_OF_ONE_RANK.fullmatch(os.path.basename(parent)):
            parent = os.path.dirname(parent)
        by_folder[parent].append(file)
    found.refused += [
        f"{folder} has no trace_view.json. On a host with CANN, make it with "
        "torch_npu.profiler.profiler.analyse(FOLDER, export_type='text')."
        for folder, has_trace in is_parsed.items()
        if not has_trace
    ]
    folders = {parent.removesuffix(f"/{META_FOLDER}") if parent != root else parent for parent in by_folder}
    for path in sorted(folders, key=_numbers_in_order):
        meta = by_folder.get(f"{path}/{META_FOLDER}", [])
        folder = TraceFolder(
            name=path[len(root) + 1 :] or os.path.basename(root).removesuffix("!"),
            path=path,
            manifests=[file for file in meta if file.endswith(MANIFEST_SUFFIX)],
            summaries=[file for file in meta if file.endswith(RANK_SUMMARY_SUFFIX)],
        )
        own = [file for file in by_folder.get(path, []) if not _NEVER_A_TRACE.fullmatch(file[len(root) :])]
        found.refused += [
            f"{file} is an archive. Give it by itself, or unpack it." for file in filter(file_systems.is_archive, own)
        ]
        _sort_files([file for file in own if _MAY_BE_A_RECORDING.fullmatch(os.path.basename(file))], folder, found)
        found.folders.append(folder)


def _sort_files(files: list[str], folder: TraceFolder, found: Found, is_asked_for: bool = False) -> None:
    kinds: dict[str, FileKind] = {}
    for file in _without_copies(files):
        try:
            kinds[file] = FileKind.CHROME if _NAMED_AS_TRACE.fullmatch(file) else kind_of_file(file)
            if kinds[file] == FileKind.NSIGHT:
                folder.traces += _nsight_parts(file, is_asked_for)
        except ProfilerError as error:
            if f"{os.path.splitext(file)[0]}.sqlite" not in files or file.endswith(".sqlite"):
                found.refused.append(f"{file}: {error}")
        except OSError:
            kinds[file] = FileKind.UNKNOWN
    # A file that is named like the recordings beside it is a rank, even if nothing of it can be read.
    like = {_without_digits(file): kind for file, kind in kinds.items() if kind in (*_TRACES, FileKind.FLIGHT_DUMP)}
    for file, kind in kinds.items():
        if kind == FileKind.UNKNOWN:
            kind = like.get(_without_digits(file), kind)
        if is_asked_for and kind in (FileKind.UNKNOWN, FileKind.MERGED):
            kind = FileKind.SNAPSHOT if file.endswith((".pickle", ".pkl")) else FileKind.CHROME
        lists = {FileKind.FLIGHT_DUMP: found.flight_dumps, FileKind.SNAPSHOT: folder.snapshots}
        (folder.traces if kind in _TRACES else lists.get(kind, [])).append(file)


def _without_copies(files: list[str]) -> list[str]:
    """`gzip -k` and `gunzip -k` leave one recording under two names. If either was interrupted, one is cut short."""
    present, copies = set(files), set()
    for file in files:
        plain = re.sub(f"{_COMPRESSED}$", "", file)
        with contextlib.suppress(OSError, ProfilerError):
            if plain != file and plain in present:
                start, other_start = first_bytes(plain), first_bytes(file)
                if start.startswith(other_start) or other_start.startswith(start):
                    copies.add(plain if _is_cut_json(plain) else file)
    return [file for file in files if file not in copies]


def _is_cut_json(path: str) -> bool:
    with file_systems.open_bytes(path) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 64, 0))
        return path.endswith(".json") and not file.read().rstrip().endswith((b"}", b"]"))


def _nsight_parts(file: str, is_asked_for: bool) -> list[str]:
    with open_export(file) as (database, tables):
        count = len(parts_of(database, tables))
    if not count and (is_asked_for or "StringIds" in tables):
        raise ProfilerError("It holds no kernel and no NVTX range of Nsight Systems. Record with --trace=cuda,nvtx.")
    return [file] if count == 1 else [f"{file}#{part}" for part in range(count)]


def _joined(folders: list[TraceFolder]) -> list[TraceFolder]:
    """Ranks whose working folders differ write one capture to several places. A copy of a capture stays apart."""
    joined: list[TraceFolder] = []
    first_of: dict[str, tuple[TraceFolder, set[str]]] = {}
    for folder in folders:
        name, files = os.path.basename(folder.path), set(map(os.path.basename, folder.traces + folder.manifests))
        first, taken = first_of.setdefault(name, (folder, files))
        if first is folder or not is_capture_name(name) or not taken.isdisjoint(files):
            joined.append(folder)
            continue
        first.name = name
        taken |= files
        first.traces += folder.traces
        first.manifests += folder.manifests
        first.summaries += folder.summaries
    return joined


def _numbers_in_order(path: str) -> str:
    return re.sub(r"\d+$", lambda number: number[0].zfill(20), path)


def _without_digits(path: str) -> str:
    return re.sub(r"\d+", "", os.path.basename(path))
