"""
`keep_last`: delete this rank's files from this job's older captures, and nothing else.

Copy staged files to save_path, with bounded retries. A copy counts once it has been read back.
"""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from profiler.common.errors import ProfilerError, describe
from profiler.common.urls import is_url, without_secrets
from profiler.records.manifest import Manifest
from profiler.storage import file_systems
from profiler.storage.layout import CAPTURE_REPORT, CAPTURE_SUMMARY, MANIFEST_SUFFIX, META_FOLDER, RankFiles

RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15)
_CHUNK_BYTES = 8 << 20
T = TypeVar("T")


def with_retries(destination: str, action: Callable[[], T]) -> T:
    delays = iter(RETRY_SECONDS if is_url(destination) else RETRY_SECONDS[:1])
    while True:
        try:
            return action()
        except OSError as error:
            delay = next(delays, None)
            if delay is None:
                raise ProfilerError(without_secrets(f"{destination} could not be written: {describe(error)}")) from None
            time.sleep(delay)


def deliver(source: Path, destination: str) -> None:
    def copy_and_check() -> None:
        digest = hashlib.sha256()
        with source.open("rb") as original, file_systems.create(destination) as copy:
            while chunk := original.read(_CHUNK_BYTES):
                digest.update(chunk)
                copy.write(chunk)
        if _digest(destination) != digest.digest():
            raise OSError("the copy differs from the original")

    with_retries(destination, copy_and_check)


def deliver_folder(source: Path, destination: str, only_changed: bool = False) -> int:
    """Returns how many files were copied."""
    pairs = [(Path(path), destination + path[len(str(source)) :]) for path in file_systems.list_files(str(source))]
    pairs = [pair for pair in pairs if not (only_changed and _is_delivered(*pair))]
    for pair in pairs:
        deliver(*pair)
    return len(pairs)


def _is_delivered(source: Path, destination: str) -> bool:
    with contextlib.suppress(OSError):
        return _digest(destination) == _digest(str(source))
    return False


def _digest(path: str) -> bytes:
    digest = hashlib.sha256()
    with file_systems.open_bytes(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.digest()


def retire_old_captures(folder: str, files: RankFiles, manifest: Manifest) -> None:
    """`folder` is the newest capture's final place."""
    if manifest.keep_last is None:
        return
    root = os.path.dirname(folder)
    ours = re.compile(re.escape(manifest.run) + r"_step\d+")
    names = [name for name in file_systems.list_names(root) if ours.fullmatch(name) and name <= manifest.capture]
    # A capture that is not published yet is not a candidate: its raw export is all there is of it.
    published = [f"{root}/{name}" for name in names if files.trace.name in file_systems.list_names(f"{root}/{name}")]
    for old in published[: -manifest.keep_last]:
        meta = f"{old}/{META_FOLDER}"
        file_systems.remove(f"{old}/{files.trace.name}")
        for path in (files.raw, files.cut_raw, files.summary, files.manifest):
            file_systems.remove(f"{meta}/{path.name}")
        if not any(name.endswith(MANIFEST_SUFFIX) for name in file_systems.list_names(meta)):
            file_systems.remove(f"{meta}/{CAPTURE_SUMMARY}")
            file_systems.remove(f"{meta}/{CAPTURE_REPORT}")
            with contextlib.suppress(OSError):  # They stay if the user put something there.
                os.rmdir(meta)
                os.rmdir(old)
