"""One rank's raw export and its manifest, written to the staging folder."""

import contextlib
import dataclasses
import os
import socket
from pathlib import Path

import torch

from profiler import __version__
from profiler.capture.publishing.output import Output
from profiler.capture.recorders.base import RawResult
from profiler.errors import ProfilerError, describe
from profiler.schedule import Window
from profiler.store.layout import RankFiles
from profiler.store.manifest import Manifest, write_manifest
from profiler.trace.classify import finds_operator_in_export, finds_work_in_export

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


def export_raw(result: RawResult, output: Output, files: RankFiles, manifest: Manifest) -> None:
    """Of an export that is cut short, what was written is kept and the manifest is marked partial."""
    try:
        output.ready_staging()
        # The manifest goes first, so that an export is never left behind without one.
        manifest.destination = output.destination(files.folder)
        write_manifest(files.manifest, manifest)
        if result.export(files.raw):
            return
        cause = f"torch could not write all of {files.raw}. If that disk is full, set staging_path"
    except Exception as error:
        cause = describe(error)
    if not files.find_raw():
        discard(files)
        raise ProfilerError(f"nothing could be exported ({cause})")
    manifest.partial = f"the export was cut short: {cause}"


def holds_no_work(raw: Path) -> bool:
    return raw.stat().st_size < _EMPTY_TRACE_BYTES and not finds_work_in_export(raw.read_bytes())


def holds_no_operator(raw: Path) -> bool:
    return raw.stat().st_size < _EMPTY_TRACE_BYTES and not finds_operator_in_export(raw.read_bytes())


def discard(files: RankFiles) -> None:
    for path in (files.raw, files.cut_raw, files.manifest):
        with contextlib.suppress(OSError):
            path.unlink()
    with contextlib.suppress(OSError):
        files.meta.rmdir()
        files.folder.rmdir()
