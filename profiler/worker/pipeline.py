"""Take raw exports through publishing, analysis, delivery and clean-up.

Each export goes through two stages:

1. `_publish` turns it into a trace (publish.py), and copies that to its destination (delivery.py).
2. `_analyse_and_clean_up` summarises the trace, writes the capture's report (combine.py), copies the remaining files,
   and deletes what is no longer needed.

The manifest records how far each export has got, and what went wrong. So each stage may be run again after a kill, by
the next worker or by `profiler recover`. The job learns the outcome from the manifest too.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from profiler.common.errors import ProfilerError, describe
from profiler.common.units import printable
from profiler.common.urls import without_secrets
from profiler.records.manifest import Manifest, encode_manifest, read_manifest, write_manifest
from profiler.storage import file_systems
from profiler.storage.file_systems import TEMPORARY_SUFFIX
from profiler.storage.layout import MANIFEST_SUFFIX, META_FOLDER, RankFiles
from profiler.worker.delivery import delete_old_captures, deliver, with_retries
from profiler.worker.publish import publish_trace

_Stage = Callable[[RankFiles, Manifest], None]


def finish_all(exports: list[RankFiles]) -> dict[RankFiles, str]:
    """Take the exports through both stages, and return the error of each that had one."""
    errors = {}
    # Every trace is made safe before any is analysed, since analysis is what may run out of time or memory.
    for stage in (_publish, _analyse_and_clean_up):
        for files in exports:
            if files in errors:
                continue
            if error := _run_stage(stage, files):
                errors[files] = error
    return errors


def unfinished_below(root: Path) -> Iterator[RankFiles]:
    """Yield the exports below a folder whose manifests are not marked finished, or cannot be read."""
    for name in file_systems.list_files(str(root)):
        path = Path(name)
        if name.endswith(MANIFEST_SUFFIX) and path.parent.name == META_FOLDER and not _is_finished(path):
            yield RankFiles.of_manifest(path)


def later_exports_of_same_rank(files: RankFiles) -> list[RankFiles]:
    """Return the later captures of this job and rank, which a dead job cannot hand over."""
    run = files.folder.name.rpartition("_")[0]
    exports = []
    for folder in sorted(files.folder.parent.glob(f"{run}_*")):
        candidate = RankFiles(folder, files.rank)
        if folder.name > files.folder.name and candidate.manifest.exists():
            exports.append(candidate)
    return exports


def _run_stage(stage: _Stage, files: RankFiles) -> str | None:
    """Run a stage on an export that is not finished. Return its error, which is written to the manifest too."""
    manifest = None
    try:
        with _locked(files):
            manifest = read_manifest(files.manifest)
            if manifest.finished:
                return None
            manifest.error = None
            stage(files, manifest)
            return manifest.error
    except Exception as error:
        cause = _as_stored_error(describe(error))
        if manifest and files.manifest.exists():
            manifest.error = cause
            manifest.finished = False
            with contextlib.suppress(OSError):
                write_manifest(files.manifest, manifest)
        return cause


def _publish(files: RankFiles, manifest: Manifest) -> None:
    """Write the trace, unless an earlier attempt has, and copy it to its destination."""
    raw = files.find_raw()
    if manifest.state != "published" or not files.trace.exists():
        if raw is None:
            raise ProfilerError(f"the raw export in {files.meta} is gone, or was never written")
        for unfinished_trace in files.meta.glob(f".{files.trace.name}.*{TEMPORARY_SUFFIX}"):
            unfinished_trace.unlink(missing_ok=True)
        publish_trace(raw, files, manifest)
        write_manifest(files.manifest, manifest)
    if raw and manifest.options.get("data_simplification", True):
        raw.unlink(missing_ok=True)
    if manifest.destination:
        deliver(files.trace, f"{manifest.destination}/{files.trace.name}")
        manifest.delivered = True
        write_manifest(files.manifest, manifest)


def _analyse_and_clean_up(files: RankFiles, manifest: Manifest) -> None:
    """Do all that follows the trace, and mark the manifest finished."""
    final_folder = manifest.destination or str(files.folder)
    is_summarised = False
    if manifest.options.get("analyse_flag", True):
        is_summarised = _try_analysis(manifest, lambda: _summarise_rank(files, final_folder))

    delivered = []
    if manifest.destination:
        delivered.append(files.trace)
        for path in (files.raw, files.summary):
            if path.exists():
                deliver(path, f"{final_folder}/{META_FOLDER}/{path.name}")
                delivered.append(path)

    # The ranks' summaries meet only in the final folder, so this comes after their delivery.
    if is_summarised:
        _try_analysis(manifest, lambda: _combine_ranks(final_folder, manifest))

    manifest.finished = True
    if manifest.destination:
        _deliver_manifest(files, manifest, final_folder)
    write_manifest(files.manifest, manifest)
    for path in delivered:
        os.unlink(path)
    delete_old_captures(final_folder, files, manifest)


def _try_analysis(manifest: Manifest, analysis: Callable[[], None]) -> bool:
    """Run an analysis, and return whether it worked. A failure is noted in the manifest, and holds up nothing."""
    try:
        analysis()
    except Exception as error:
        manifest.error = _as_stored_error(f"its trace is published, but its analysis failed: {describe(error)}")
        return False
    return True


def _summarise_rank(files: RankFiles, final_folder: str) -> None:
    # Analysis is imported late, so that the traces are safe before the worker spends time on it.
    from profiler.analysis.loading.stored import save_summary
    from profiler.analysis.rank.summarise import summarise_rank
    from profiler.trace.formats import read_trace

    final_trace = printable(f"{final_folder}/{files.trace.name}")
    summary = summarise_rank(read_trace(str(files.trace)), final_trace)
    save_summary(str(files.summary), summary, files.trace.stat().st_size)


def _combine_ranks(final_folder: str, manifest: Manifest) -> None:
    from profiler.worker.combine import combine_if_due

    with_retries(final_folder, lambda: combine_if_due(final_folder, manifest))


def _deliver_manifest(files: RankFiles, manifest: Manifest, final_folder: str) -> None:
    """Write the manifest to the final folder. It is in its place there, so that copy has no destination."""
    data = encode_manifest(msgspec.structs.replace(manifest, destination=None))
    path = f"{final_folder}/{META_FOLDER}/{files.manifest.name}"
    with_retries(final_folder, lambda: file_systems.write_bytes(path, data))


@contextlib.contextmanager
def _locked(files: RankFiles) -> Iterator[None]:
    """Keep `profiler recover` and a live worker off the same raw export."""
    raw = files.find_raw()
    with contextlib.ExitStack() as open_files:
        if raw:
            with contextlib.suppress(OSError):  # Some file systems have no locks. Both would then write the same.
                file = open_files.enter_context(raw.open("rb+"))
                fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _is_finished(manifest_path: Path) -> bool:
    try:
        return read_manifest(manifest_path).finished
    except (OSError, ProfilerError):
        return False


def _as_stored_error(text: str) -> str:
    """Return an error's text without credentials, and without the full stop that the message around it will add."""
    return without_secrets(text).rstrip(".")
