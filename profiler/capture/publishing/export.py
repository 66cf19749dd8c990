"""The one raw export that the job pays for, with a second place to go when save_path fails."""

import contextlib
import dataclasses
import os
import shutil
import socket
from pathlib import Path

import torch

from profiler import __version__
from profiler.capture.publishing.output import Output
from profiler.capture.recorders.base import Recorder
from profiler.capture.schedule import Window
from profiler.errors import ProfilerError, describe
from profiler.store.layout import RankFiles
from profiler.store.manifest import Manifest, write_manifest
from profiler.trace.classify import finds_work_in_export

MIN_FREE_BYTES = 64 * 1024 * 1024
_EMPTY_TRACE_BYTES = 1024 * 1024


def describe_capture(output: Output, window: Window, steps: list[int], keep_last: int | None) -> Manifest:
    options = window.options
    resolved = {"record_shapes": options.shapes, "with_memory": options.memory, "with_stack": options.stacks}
    return Manifest(
        capture=output.files(window).folder.name,
        run=output.run,
        rank=output.position.rank,
        world_size=output.position.world_size,
        selected_ranks=window.ranks or output.selected_ranks,
        host=socket.gethostname(),
        source=window.source,
        steps=steps,
        options={**dataclasses.asdict(options), **resolved, "start_step": window.start, "end_step": window.end},
        versions={"step-profiler": __version__, "torch": str(torch.__version__)},
        metadata=window.metadata,
        keep_last=keep_last,
        process=os.getpid(),
    )


def export_raw(recorder: Recorder, output: Output, window: Window, manifest: Manifest) -> RankFiles:
    """Export below save_path, or else to the staging folder, or else keep what a cut export holds."""
    tried: list[RankFiles] = []
    problems = []
    for is_last_resort in (False, True):
        try:
            files = output.files(window, output.ready_staging() if is_last_resort else None)
            if files in tried:
                break
            # The manifest goes first, so that an export is never left behind without one.
            manifest.destination = output.destination(files.folder)
            write_manifest(files.manifest, manifest)
            tried.append(files)
            if (
                not is_last_resort
                and manifest.destination is None
                and shutil.disk_usage(files.meta).free < MIN_FREE_BYTES
            ):
                raise OSError(f"the disk of {output.root} is nearly full")
            if recorder.export(files.raw):
                return _keep_only(files, tried)
            problems.append(f"torch could not write all of {files.raw}")
        except Exception as error:
            problems.append(describe(error))
    cause = "; ".join(dict.fromkeys(problems))
    if salvage := next((files for files in tried if files.find_raw()), None):
        manifest.partial = f"the export was cut short: {cause}"
        manifest.destination = output.destination(salvage.folder)
        return _keep_only(salvage, tried)
    for files in tried:
        discard(files)
    raise ProfilerError(f"nothing could be exported ({cause})")


def holds_no_work(raw: Path) -> bool:
    return raw.stat().st_size < _EMPTY_TRACE_BYTES and not finds_work_in_export(raw.read_bytes())


def discard(files: RankFiles) -> None:
    for path in (files.raw, files.cut_raw, files.manifest):
        with contextlib.suppress(OSError):
            path.unlink()
    with contextlib.suppress(OSError):
        files.meta.rmdir()
        files.folder.rmdir()


def _keep_only(kept: RankFiles, tried: list[RankFiles]) -> RankFiles:
    for files in tried:
        if files != kept:
            discard(files)
    return kept
