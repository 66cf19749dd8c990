"""Take exports through publishing, analysis, delivery and clean-up. Each stage may be run again after a kill."""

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
from profiler.worker.delivery import deliver, retire_old_captures, with_retries
from profiler.worker.publish import publish_trace


def finish_all(exports: list[RankFiles]) -> dict[RankFiles, str]:
    """Returns the error of each export that had one."""
    errors = {}
    # Every trace is made safe before any is analysed, since analysis is what may run out of time or memory.
    for stage in (_publish, _complete):
        for files in exports:
            if files not in errors and (error := _attempt(stage, files)):
                errors[files] = error
    return errors


def unfinished_below(root: Path) -> Iterator[RankFiles]:
    for path in file_systems.list_files(str(root)):
        if path.endswith(MANIFEST_SUFFIX) and Path(path).parent.name == META_FOLDER:
            with contextlib.suppress(OSError, ProfilerError):
                if read_manifest(path).finished:
                    continue
            yield RankFiles.of_manifest(Path(path))


def left_by_same_rank(files: RankFiles) -> list[RankFiles]:
    """The later captures of this job and rank, which a dead job cannot hand over."""
    run = files.folder.name.rpartition("_")[0]
    later = [folder for folder in sorted(files.folder.parent.glob(f"{run}_*")) if folder.name > files.folder.name]
    return [RankFiles(folder, files.rank) for folder in later if RankFiles(folder, files.rank).manifest.exists()]


def _attempt(stage: Callable[[RankFiles, Manifest], None], files: RankFiles) -> str | None:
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
        cause = without_secrets(describe(error)).rstrip(".")
        if manifest and files.manifest.exists():
            manifest.error, manifest.finished = cause, False
            with contextlib.suppress(OSError):
                write_manifest(files.manifest, manifest)
        return cause


@contextlib.contextmanager
def _locked(files: RankFiles) -> Iterator[None]:
    """Keeps `profiler recover` and a live worker off the same raw export."""
    raw = files.find_raw()
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Some file systems have no locks. Both would then write the same.
            if raw:
                fcntl.flock(stack.enter_context(raw.open("rb+")), fcntl.LOCK_EX)
        yield


def _publish(files: RankFiles, manifest: Manifest) -> None:
    raw = files.find_raw()
    if manifest.state != "published" or not files.trace.exists():
        if raw is None:
            raise ProfilerError(f"the raw export in {files.meta} is gone, or was never written")
        for stale in files.meta.glob(f".{files.trace.name}.*{TEMPORARY_SUFFIX}"):
            stale.unlink(missing_ok=True)
        publish_trace(raw, files, manifest)
        write_manifest(files.manifest, manifest)
    if raw and manifest.options.get("data_simplification", True):
        raw.unlink(missing_ok=True)
    if manifest.destination:
        deliver(files.trace, f"{manifest.destination}/{files.trace.name}")
        manifest.delivered = True
        write_manifest(files.manifest, manifest)


def _complete(files: RankFiles, manifest: Manifest) -> None:
    folder = manifest.destination or str(files.folder)
    staged = {files.trace: folder}
    is_analysed = manifest.options.get("analyse_flag", True) and _try_analysis(
        manifest, lambda: _summarise(files, folder)
    )
    if manifest.destination:
        for path in filter(Path.exists, (files.raw, files.summary)):
            staged[path] = f"{folder}/{META_FOLDER}"
            deliver(path, f"{staged[path]}/{path.name}")
    if is_analysed:
        _try_analysis(manifest, lambda: _combine(folder, manifest))
    manifest.finished = True
    if manifest.destination:
        in_place = encode_manifest(msgspec.structs.replace(manifest, destination=None))
        with_retries(
            folder, lambda: file_systems.write_bytes(f"{folder}/{META_FOLDER}/{files.manifest.name}", in_place)
        )
    write_manifest(files.manifest, manifest)
    if manifest.destination:
        for path in staged:
            os.unlink(path)
    retire_old_captures(folder, files, manifest)


def _try_analysis(manifest: Manifest, analysis: Callable[[], None]) -> bool:
    """A failed analysis is reported, and does not hold up the trace."""
    try:
        analysis()
    except Exception as error:
        manifest.error = without_secrets(f"its trace is published, but its analysis failed: {describe(error)}").rstrip(
            "."
        )
        return False
    return True


def _combine(folder: str, manifest: Manifest) -> None:
    from profiler.worker.combine import combine_if_due

    with_retries(folder, lambda: combine_if_due(folder, manifest))


def _summarise(files: RankFiles, folder: str) -> None:
    # Imported late, so that the traces are safe before the worker spends time on it.
    from profiler.analysis.loading.stored import save_summary
    from profiler.analysis.rank.summarise import summarise_rank
    from profiler.trace.formats import read_trace

    summary = summarise_rank(read_trace(str(files.trace)), printable(f"{folder}/{files.trace.name}"))
    save_summary(str(files.summary), summary, files.trace.stat().st_size)
