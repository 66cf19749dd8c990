"""Find the recordings and monitor records at a path, ours and other tools'.

The files are listed once and grouped by folder, since the traces in one folder are the ranks of one capture. A file's
name decides whether it is looked at, and its first bytes decide what it is.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from profiler.common.errors import ProfilerError
from profiler.storage import file_systems
from profiler.storage.file_kinds import FileKind, first_bytes, kind_of_file, nsight_parts, open_nsight_export
from profiler.storage.layout import MANIFEST_SUFFIX, META_FOLDER, MONITOR_SUFFIX, RANK_SUMMARY_SUFFIX, is_capture_name

_OPTIONAL_COMPRESSION = r"(\.(gz|bz2|xz|zst|lz4))?"
_NAMED_AS_TRACE = re.compile(rf"(?P<stem>.*)\.pt\.trace\.json{_OPTIONAL_COMPRESSION}")
# Flight recorder dumps have no suffix, and end in their rank.
_MAY_BE_A_RECORDING = re.compile(
    rf"(.*\.(json|pickle|pkl|sqlite3?|nsys-rep|qdrep|xplane\.pb|pftrace|rpd|rocpd)|[^.]*\d\)?){_OPTIONAL_COMPRESSION}"
)
_NEVER_A_TRACE = re.compile(
    rf".*/({META_FOLDER}|jobs/[^/]+/(inbox|status))/[^/]*|.*/profiler_config\.json|.*{re.escape(MONITOR_SUFFIX)}"
)
# Other tools often give each rank or node its own folder.
_FOLDER_OF_ONE_RANK = re.compile(r"(rank|node|worker|gpu)[-_]?\d+", re.IGNORECASE)
# torch_npu writes a folder for each rank, in which only one file is the trace.
_IN_ASCEND_FOLDER = re.compile(r"(?P<folder>.*_ascend_pt)/(?P<inner_path>.*)")
_ASCEND_TRACE = re.compile(rf"ASCEND_PROFILER_OUTPUT/trace_view\.json{_OPTIONAL_COMPRESSION}")
_TRACE_KINDS = (FileKind.CHROME, FileKind.ASCEND)
# This much of the end of a JSON file is searched for its closing bracket.
_JSON_TAIL_BYTES = 64
# The number at the end of a folder's name is padded to this width, so that it sorts as a number.
_SORTED_DIGITS = 20


@dataclass
class TraceFolder:
    """The files of one capture, each by its full path."""

    name: str
    """The path below the folder that was searched, which names the capture to people."""
    path: str
    traces: list[str] = field(default_factory=list)
    manifests: list[str] = field(default_factory=list)
    summaries: list[str] = field(default_factory=list)
    snapshots: list[str] = field(default_factory=list)


@dataclass
class DiscoveredFiles:
    """Everything that `discover` has found at a path."""

    folders: list[TraceFolder]
    monitor_records: list[str]
    flight_dumps: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    """Recordings that are not read, each with the reason."""


def discover(path: str, is_allowed: Callable[[str], bool] = bool) -> DiscoveredFiles:
    """Find what can be read at `path`, which is a recording, an archive, a capture folder or any folder above.

    Files for which `is_allowed` returns False are left out.
    """
    try:
        files = [file for file in file_systems.list_files(path) if is_allowed(file)]
        if files == [path] and file_systems.is_archive(path):
            path = f"{path}!"
            files = file_systems.list_files(path)
    except OSError as error:
        raise ProfilerError(f"Cannot list {path} ({error}). Check the path and your access to it.") from None
    result = DiscoveredFiles(folders=[], monitor_records=[file for file in files if file.endswith(MONITOR_SUFFIX)])
    if files == [path] and not result.monitor_records:
        folder = TraceFolder(name=os.path.basename(path), path=os.path.dirname(path))
        result.folders.append(folder)
        _add_recordings(files, folder, result, is_named_by_user=True)
    else:
        _add_folders(files, path, result)
    result.folders = _join_split_captures([folder for folder in result.folders if _has_files(folder)])
    return result


def summary_beside(trace: str) -> str:
    """Return the path at which the summary of a trace is stored."""
    folder, name = os.path.split(trace)
    match = _NAMED_AS_TRACE.fullmatch(name)
    stem = match["stem"] if match else name
    return f"{folder}/{META_FOLDER}/{stem}{RANK_SUMMARY_SUFFIX}"


def orphaned_summaries(folder: TraceFolder) -> list[str]:
    """Return the stored summaries whose trace has been deleted."""
    summaries_with_trace = {summary_beside(trace) for trace in folder.traces}
    return sorted(set(folder.summaries) - summaries_with_trace)


def _has_files(folder: TraceFolder) -> bool:
    return bool(folder.traces or folder.manifests or folder.summaries or folder.snapshots)


def _add_folders(files: list[str], root: str, result: DiscoveredFiles) -> None:
    """Add a TraceFolder to `result` for each folder at or below `root`."""
    files_by_folder, unparsed_ascend_folders = _group_by_folder(files, root)
    for ascend_folder in unparsed_ascend_folders:
        result.refused.append(
            f"{ascend_folder} has no trace_view.json. On a host with CANN, make it with "
            "torch_npu.profiler.profiler.analyse(FOLDER, export_type='text')."
        )
    # The `meta` folder belongs to the capture above it.
    paths = {path if path == root else path.removesuffix(f"/{META_FOLDER}") for path in files_by_folder}
    for path in sorted(paths, key=_pad_final_number):
        meta_files = files_by_folder.get(f"{path}/{META_FOLDER}", [])
        folder = TraceFolder(
            name=path[len(root) + 1 :] or os.path.basename(root).removesuffix("!"),
            path=path,
            manifests=[file for file in meta_files if file.endswith(MANIFEST_SUFFIX)],
            summaries=[file for file in meta_files if file.endswith(RANK_SUMMARY_SUFFIX)],
        )
        candidates = []
        for file in files_by_folder.get(path, []):
            if _NEVER_A_TRACE.fullmatch(file[len(root) :]):
                continue
            if file_systems.is_archive(file):
                result.refused.append(f"{file} is an archive. Give it by itself, or unpack it.")
            if _MAY_BE_A_RECORDING.fullmatch(os.path.basename(file)):
                candidates.append(file)
        _add_recordings(candidates, folder, result, is_named_by_user=False)
        result.folders.append(folder)


def _group_by_folder(files: list[str], root: str) -> tuple[dict[str, list[str]], list[str]]:
    """Return the files by the folder of their capture, and the Ascend folders that hold no trace yet."""
    files_by_folder: defaultdict[str, list[str]] = defaultdict(list)
    ascend_folder_has_trace: dict[str, bool] = {}
    for file in files:
        folder = os.path.dirname(file)
        ascend = _IN_ASCEND_FOLDER.fullmatch(file)
        if ascend:
            if not _ASCEND_TRACE.fullmatch(ascend["inner_path"]):
                ascend_folder_has_trace.setdefault(ascend["folder"], False)
                continue
            ascend_folder_has_trace[ascend["folder"]] = True
            # The capture is the folder above the rank's, unless that is above the root.
            folder = max(os.path.dirname(ascend["folder"]), root, key=len)
        if folder != root and _FOLDER_OF_ONE_RANK.fullmatch(os.path.basename(folder)):
            folder = os.path.dirname(folder)
        files_by_folder[folder].append(file)
    unparsed = [folder for folder, has_trace in ascend_folder_has_trace.items() if not has_trace]
    return files_by_folder, unparsed


def _add_recordings(files: list[str], folder: TraceFolder, result: DiscoveredFiles, is_named_by_user: bool) -> None:
    """Add each file of one folder to the list for its kind, or to the refused ones."""
    kinds: dict[str, FileKind] = {}
    for file in _without_copies(files):
        try:
            kinds[file] = FileKind.CHROME if _NAMED_AS_TRACE.fullmatch(file) else kind_of_file(file)
            if kinds[file] == FileKind.NSIGHT:
                folder.traces += _nsight_traces(file, is_named_by_user)
        except ProfilerError as error:
            # An Nsight Systems report is not refused if its SQLite export stands beside it.
            has_export = not file.endswith(".sqlite") and f"{os.path.splitext(file)[0]}.sqlite" in files
            if not has_export:
                result.refused.append(f"{file}: {error}")
        except OSError:
            kinds[file] = FileKind.UNKNOWN

    for file, kind in _guess_unknown_kinds(kinds, is_named_by_user).items():
        if kind in _TRACE_KINDS:
            folder.traces.append(file)
        elif kind == FileKind.SNAPSHOT:
            folder.snapshots.append(file)
        elif kind == FileKind.FLIGHT_DUMP:
            result.flight_dumps.append(file)


def _guess_unknown_kinds(kinds: dict[str, FileKind], is_named_by_user: bool) -> dict[str, FileKind]:
    """Return `kinds` with a guess for each file that should be read although its first bytes do not tell what it is."""
    # A file that is named like the recordings beside it is a rank, even if nothing of it can be read.
    kind_by_name = {}
    for file, kind in kinds.items():
        if kind in _TRACE_KINDS or kind == FileKind.FLIGHT_DUMP:
            kind_by_name[_name_without_digits(file)] = kind
    guesses = {}
    for file, kind in kinds.items():
        if kind == FileKind.UNKNOWN:
            kind = kind_by_name.get(_name_without_digits(file), kind)
        if is_named_by_user and kind in (FileKind.UNKNOWN, FileKind.MERGED):
            kind = FileKind.SNAPSHOT if file.endswith((".pickle", ".pkl")) else FileKind.CHROME
        guesses[file] = kind
    return guesses


def _without_copies(files: list[str]) -> list[str]:
    """Keep one of two files that are the same recording, as `gzip -k` and `gunzip -k` leave them.

    If either command was interrupted, one of the two is cut short. The plain file is kept unless it is that one.
    """
    present = set(files)
    copies = set()
    for file in files:
        plain_file = re.sub(f"{_OPTIONAL_COMPRESSION}$", "", file)
        if plain_file == file or plain_file not in present:
            continue
        with contextlib.suppress(OSError, ProfilerError):
            plain_start = first_bytes(plain_file)
            decompressed_start = first_bytes(file)
            if plain_start.startswith(decompressed_start) or decompressed_start.startswith(plain_start):
                copies.add(plain_file if _is_cut_json(plain_file) else file)
    return [file for file in files if file not in copies]


def _is_cut_json(path: str) -> bool:
    with file_systems.open_bytes(path) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _JSON_TAIL_BYTES, 0))
        return path.endswith(".json") and not file.read().rstrip().endswith((b"}", b"]"))


def _nsight_traces(file: str, is_named_by_user: bool) -> list[str]:
    """Return a path for each part of an Nsight Systems export. Another SQLite file in a folder gives none."""
    with open_nsight_export(file) as (database, tables):
        count = len(nsight_parts(database, tables))
    if not count and (is_named_by_user or "StringIds" in tables):
        raise ProfilerError("It holds no kernel and no NVTX range of Nsight Systems. Record with --trace=cuda,nvtx.")
    if count == 1:
        return [file]
    return [f"{file}#{part}" for part in range(count)]


def _join_split_captures(folders: list[TraceFolder]) -> list[TraceFolder]:
    """Join the folders of one capture, which ranks whose working folders differ write to several places.

    A copy of a capture has files of the same names, and stays apart.
    """
    joined: list[TraceFolder] = []
    # For each name, the first folder that has it, and the names of the files that it holds so far.
    first_by_name: dict[str, tuple[TraceFolder, set[str]]] = {}
    for folder in folders:
        name = os.path.basename(folder.path)
        file_names = {os.path.basename(file) for file in folder.traces + folder.manifests}
        first, taken_names = first_by_name.setdefault(name, (folder, file_names))
        if first is folder or not is_capture_name(name) or not taken_names.isdisjoint(file_names):
            joined.append(folder)
            continue
        first.name = name
        taken_names.update(file_names)
        first.traces += folder.traces
        first.manifests += folder.manifests
        first.summaries += folder.summaries
    return joined


def _pad_final_number(path: str) -> str:
    return re.sub(r"\d+$", lambda number: number[0].zfill(_SORTED_DIGITS), path)


def _name_without_digits(path: str) -> str:
    return re.sub(r"\d+", "", os.path.basename(path))
