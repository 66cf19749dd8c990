"""Read and write by path, whether that is a local path or an fsspec URL. Local paths never import fsspec."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from profiler.errors import ProfilerError, describe, import_extra
from profiler.store.files import atomic_file
from profiler.urls import is_url, without_secrets

# Our own retries are the bounded ones: the client's would multiply them.
_S3_OPTIONS = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}


def printable(text: str) -> str:
    """A path that is not UTF-8 cannot go into JSON as it is."""
    return text.encode(errors="replace").decode()


def file_system(url: str) -> tuple[Any, str]:
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}
    if "s3://" in url:
        import_extra("s3fs", "s3")
        ours = {key: value for key, value in _S3_OPTIONS.items() if key not in fsspec.config.conf.get("s3", {})}
        # In a chain such as simplecache::s3://, each layer's options stand under its protocol.
        options |= ours if url.startswith("s3://") else {"s3": options | ours}
    try:
        return fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise ProfilerError(
            without_secrets(f"Cannot open {url} : {error}. Check the protocol, and install its fsspec package.")
        ) from None


@contextlib.contextmanager
def _remote(url: str) -> Iterator[tuple[Any, str]]:
    """Each client has its own exceptions. Callers get OSError."""
    place = file_system(url)
    try:
        yield place
    except FileNotFoundError:
        raise FileNotFoundError(without_secrets(f"{url} does not exist")) from None
    except (ProfilerError, OSError) as error:
        raise type(error)(without_secrets(str(error))) from None
    except Exception as error:
        raise OSError(without_secrets(f"{url} : {describe(error)}")) from None


def absolute(path: str | os.PathLike[str]) -> str:
    text = os.fspath(path).removeprefix("file://")
    return text.rstrip("/") if is_url(text) else os.path.abspath(os.path.expanduser(text))


@contextlib.contextmanager
def open_bytes(path: str) -> Iterator[BinaryIO]:
    if is_url(path):
        with _remote(path) as (system, inner), system.open(inner, "rb") as file:
            yield file
    else:
        with open(path, "rb") as file:
            yield file


@contextlib.contextmanager
def create(path: str) -> Iterator[BinaryIO]:
    if is_url(path):
        with _remote(path) as (system, inner), system.open(inner, "wb") as file:
            yield file
    else:
        with atomic_file(Path(path)) as file:
            yield file


def read_bytes(path: str) -> bytes:
    with open_bytes(path) as file:
        return file.read()


def write_bytes(path: str, data: bytes) -> None:
    with create(path) as file:
        file.write(data)


def list_files(path: str) -> list[str]:
    """Every file at or below `path`, hidden ones left out. Links to folders are not followed."""
    if is_url(path):
        with _remote(path) as (system, inner):
            return sorted(path + name[len(inner) :] for name in system.find(inner) if "/." not in name[len(inner) :])
    if os.path.isfile(path):
        return [path]
    files = []
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [os.path.join(folder, name) for name in names if not name.startswith(".")]
    return sorted(files)


def list_names(folder: str) -> list[str]:
    try:
        if not is_url(folder):
            return sorted(os.listdir(folder))
        with _remote(folder) as (system, inner):
            return sorted(os.path.basename(name.rstrip("/")) for name in system.ls(inner, detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def file_size(path: str) -> int:
    if not is_url(path):
        return os.path.getsize(path)
    with _remote(path) as (system, inner):
        return system.size(inner)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if is_url(path):
            with _remote(path) as (system, inner):
                system.rm_file(inner)
        else:
            os.unlink(path)
