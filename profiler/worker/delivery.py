"""Copy staged files to save_path, with bounded retries. A copy counts once it has been read back."""

import contextlib
import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from profiler.errors import ProfilerError, describe
from profiler.store import places
from profiler.urls import is_url, without_secrets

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
        with source.open("rb") as original, places.create(destination) as copy:
            while chunk := original.read(_CHUNK_BYTES):
                digest.update(chunk)
                copy.write(chunk)
        if _digest(destination) != digest.digest():
            raise OSError("the copy differs from the original")

    with_retries(destination, copy_and_check)


def deliver_folder(source: Path, destination: str, only_changed: bool = False) -> int:
    """Returns how many files were copied."""
    pairs = [(Path(path), destination + path[len(str(source)) :]) for path in places.list_files(str(source))]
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
    with places.open_bytes(path) as file:
        while chunk := file.read(_CHUNK_BYTES):
            digest.update(chunk)
    return digest.digest()
