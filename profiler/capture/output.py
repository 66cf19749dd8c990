"""Decide where a job writes, and write one rank's raw export and its manifest there.

The job's own thread writes to a local staging folder, so that a stalled save_path cannot hold it up. The worker then
takes the files on to save_path, which may be a URL.
"""

import contextlib
import dataclasses
import os
import shutil
import socket
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch

from profiler import __version__
from profiler.capture.position import Position, agree_on_run
from profiler.capture.private.threads import call_with_timeout
from profiler.capture.recorders.base import RawResult
from profiler.common.errors import ConfigError, ProfilerError, describe
from profiler.common.logs import log
from profiler.common.ranks import format_ranks, select_ranks
from profiler.common.urls import is_url
from profiler.config.schema import ProfilerConfig
from profiler.records.manifest import Manifest, write_manifest
from profiler.records.schedule import Window
from profiler.storage import file_systems
from profiler.storage.file_systems import require_writable
from profiler.storage.layout import (
    CAPTURE_NAME,
    TIMED_SUFFIX,
    RankFiles,
    claim_default_staging,
    destination_of,
    make_private,
    note_run,
    rank_staging,
)
from profiler.trace.classify import finds_operator_in_export, finds_work_in_export

PROBE_SECONDS = 20.0
"""How long start() waits for save_path to answer."""
# The temporary folder is not used for staging if it has less room than this, and less than this part of save_path's.
_MIN_STAGING_BYTES = 1 << 30
_MIN_STAGING_SHARE = 0.5
# An export of this size or more is taken to hold work, and is not read to find out.
_MAX_EMPTY_EXPORT_BYTES = 1024 * 1024


@dataclass(frozen=True)
class Output:
    """The places to which one rank writes, and the name of its run."""

    position: Position
    run: str
    selected_ranks: str
    save_path: str
    root: Path
    """Where background threads write: save_path itself, or the staging folder if that is a URL."""
    staging: Path
    """Where the training thread writes, so that a stalled save_path cannot hold it up."""
    is_default_staging: bool

    @property
    def is_staged(self) -> bool:
        """False if the training thread writes straight to save_path."""
        return str(self.staging) != self.save_path

    def files(self, window: Window) -> RankFiles:
        """Return the local paths of this rank's files for a window's capture."""
        rank = self.position.rank
        name = CAPTURE_NAME.format(run=self.run, step=window.start)
        if window.number is not None:
            name += TIMED_SUFFIX.format(number=window.number)
        parent = rank_staging(self.staging, rank) if self.is_staged else self.staging
        return RankFiles(parent / window.subfolder / name, rank)

    def destination(self, local: Path) -> str | None:
        """Return where something must be copied to, or None if it was not written to the staging folder."""
        if self.is_staged and local.is_relative_to(self.staging):
            return destination_of(local, self.staging, self.save_path)
        return None

    def journal_folder(self) -> Path:
        """Return a folder that is never on save_path: a write to a mapped file waits for storage that has stalled."""
        return self.staging if self.is_staged else claim_default_staging(self.save_path)

    def ready_staging(self) -> None:
        """Make the staging folder again, since a cleaner of the temporary folder may have removed it after start()."""
        if not self.is_staged:
            return
        is_private = make_private(self.staging)
        if not is_private and self.is_default_staging:
            raise ProfilerError(f"{self.staging} has been replaced by a folder that is not this user's alone")


def open_output(config: ProfilerConfig, position: Position) -> Output:
    """Choose the folders and the run's name. Raise ConfigError if save_path is unusable."""
    # Paths are made absolute, since the job may change its working folder.
    save_path = file_systems.absolute(config.static_param.save_path)
    _require_usable(save_path, position.rank)
    staging = _choose_staging(config, save_path)
    root = staging if is_url(save_path) else Path(save_path)
    selected = select_ranks(config.ranks, position.world_size)
    run = agree_on_run(position, root, repr((config.ranks, config.monitor.enable)))
    if selected and selected[0] == position.rank:
        with contextlib.suppress(OSError, ProfilerError):  # Jobs are often allowed to write but not to list.
            call_with_timeout(PROBE_SECONDS, lambda: note_run(save_path, run))
    return Output(position, run, format_ranks(selected), save_path, root, staging, not config.staging_path)


def describe_capture(output: Output, window: Window, steps: list[int], keep_last: int | None) -> Manifest:
    """Return a manifest that says which capture this is. It has none of the measurements yet."""
    options = window.options
    resolved_options = dataclasses.asdict(options) | {
        "record_shapes": options.shapes,
        "with_memory": options.memory,
        "with_stack": options.stacks,
        "start_step": window.start,
        "end_step": window.end,
    }
    if window.seconds:
        resolved_options |= {"seconds": window.seconds, "number": window.number}
    return Manifest(
        capture=output.files(window).folder.name,
        run=output.run,
        rank=output.position.rank,
        world_size=output.position.world_size,
        selected_ranks=window.ranks or output.selected_ranks,
        host=socket.gethostname(),
        source=window.source,
        steps=steps,
        options=resolved_options,
        versions={"step-profiler": __version__, "torch": str(torch.__version__)},
        metadata=window.metadata,
        keep_last=keep_last,
        process=os.getpid(),
    )


def export_raw(result: RawResult, output: Output, files: RankFiles, manifest: Manifest) -> bool:
    """Write the manifest and the raw export, and return whether the export is whole.

    Of an export that is cut short, what was written is kept and the manifest is marked partial. If nothing was written,
    this raises ProfilerError.
    """
    try:
        output.ready_staging()
        # The manifest goes first, so that an export is never left behind without one.
        manifest.destination = output.destination(files.folder)
        write_manifest(files.manifest, manifest)
        if result.export(files.raw):
            return True
        cause = f"torch could not write all of {files.raw}. If that disk is full, set staging_path"
    except Exception as error:
        cause = describe(error)
    if not files.find_raw():
        discard(files)
        raise ProfilerError(f"nothing could be exported ({cause})")
    manifest.partial = f"the export was cut short: {cause}"
    return False


def holds_no_work(raw: Path) -> bool:
    return raw.stat().st_size < _MAX_EMPTY_EXPORT_BYTES and not finds_work_in_export(raw.read_bytes())


def holds_no_operator(raw: Path) -> bool:
    return raw.stat().st_size < _MAX_EMPTY_EXPORT_BYTES and not finds_operator_in_export(raw.read_bytes())


def discard(files: RankFiles) -> None:
    """Delete a raw export and its manifest, and their folders if nothing else is in them."""
    for path in (files.raw, files.cut_raw, files.manifest):
        with contextlib.suppress(OSError):
            path.unlink()
    with contextlib.suppress(OSError):
        files.meta.rmdir()
        files.folder.rmdir()


def _require_usable(save_path: str, rank: int) -> None:
    def try_writing() -> None:
        if not is_url(save_path):
            require_writable(Path(save_path), "static_param.save_path")
            return
        name = f"{save_path}/.probe-{rank}-{os.urandom(4).hex()}"
        file_systems.write_bytes(name, b"")
        with contextlib.suppress(OSError):  # Jobs are often allowed to write but not to delete.
            file_systems.remove(name)

    try:
        call_with_timeout(PROBE_SECONDS, try_writing)
    except OSError as error:
        remedy = "Check the address and the credentials" if is_url(save_path) else "Check that its mount answers"
        raise ConfigError(
            f"static_param.save_path {save_path!r} cannot be written ({describe(error)}). {remedy}."
        ) from None


def _choose_staging(config: ProfilerConfig, save_path: str) -> Path:
    """Return staging_path if it is set, or else a temporary folder, or save_path itself where that has no room."""
    if config.staging_path:
        staging = Path(file_systems.absolute(config.staging_path))
        with contextlib.suppress(OSError):  # require_writable says what is wrong.
            make_private(staging)
        require_writable(staging, "staging_path")
        return staging
    free_bytes = shutil.disk_usage(tempfile.gettempdir()).free
    may_do_better = not is_url(save_path) and free_bytes < _MIN_STAGING_BYTES
    if may_do_better and free_bytes < shutil.disk_usage(save_path).free * _MIN_STAGING_SHARE:
        log.warning(
            "%s has only %d MB free, so the job exports straight to save_path, and stalls if that does. "
            "Set staging_path to a local folder with room.",
            tempfile.gettempdir(),
            free_bytes // 10**6,
        )
        return Path(save_path)
    try:
        return claim_default_staging(save_path)
    except OSError as error:
        raise ConfigError(f"No staging folder can be made ({describe(error)}). Set staging_path.") from None
