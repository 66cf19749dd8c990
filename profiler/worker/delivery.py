"""Copy staged files to save_path, and delete the captures there that `keep_last` no longer keeps.

A copy is tried a bounded number of times, and counts once it has been read back.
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
"""The pause before each further attempt to write to a URL."""
# A folder gets only one further attempt.
_LOCAL_RETRY_SECONDS = RETRY_SECONDS[:1]
_CHUNK_BYTES = 8 << 20

T = TypeVar("T")


def with_retries(destination: str, action: Callable[[], T]) -> T:
    """Run an action that writes to `destination`, and again after an OSError. Raise ProfilerError if it never works."""
    delays = iter(RETRY_SECONDS if is_url(destination) else _LOCAL_RETRY_SECONDS)
    while True:
        try:
            return action()
        except OSError as error:
            delay = next(delays, None)
            if delay is None:
                raise ProfilerError(without_secrets(f"{destination} could not be written: {describe(error)}")) from None
            time.sleep(delay)


def deliver(source: Path, destination: str) -> None:
    """Copy a file to a path or a URL, and check the copy."""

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
    """Copy all files below a folder, and return how many were copied."""
    copies = []
    for path in file_systems.list_files(str(source)):
        path_in_folder = path[len(str(source)) :]
        target = destination + path_in_folder
        if not (only_changed and _is_delivered(Path(path), target)):
            copies.append((Path(path), target))
    for file, target in copies:
        deliver(file, target)
    return len(copies)


def delete_old_captures(folder: str, files: RankFiles, manifest: Manifest) -> None:
    """Apply `keep_last`: delete this rank's files from this job's older captures, and nothing else.

    `folder` is the final place of the newest capture, which `files` and `manifest` describe.
    """
    if manifest.keep_last is None:
        return
    root = os.path.dirname(folder)
    capture_of_this_run = re.compile(re.escape(manifest.run) + r"_step\d+(_timed\d+)?")
    published = []
    for name in file_systems.list_names(root):
        if not capture_of_this_run.fullmatch(name) or name > manifest.capture:
            continue
        # A capture that is not published yet is not a candidate: its raw export is all there is of it.
        if files.trace.name in file_systems.list_names(f"{root}/{name}"):
            published.append(f"{root}/{name}")
    for old_folder in published[: -manifest.keep_last]:
        _delete_rank_files(old_folder, files)


def _delete_rank_files(folder: str, files: RankFiles) -> None:
    """Delete the files with the names of `files` from a capture. The last rank to do so deletes the shared ones too."""
    meta = f"{folder}/{META_FOLDER}"
    file_systems.remove(f"{folder}/{files.trace.name}")
    for path in (files.raw, files.cut_raw, files.summary, files.manifest):
        file_systems.remove(f"{meta}/{path.name}")
    if any(name.endswith(MANIFEST_SUFFIX) for name in file_systems.list_names(meta)):
        return
    file_systems.remove(f"{meta}/{CAPTURE_SUMMARY}")
    file_systems.remove(f"{meta}/{CAPTURE_REPORT}")
    with contextlib.suppress(OSError):  # The folders stay if the user put something there.
        os.rmdir(meta)
        os.rmdir(folder)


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
