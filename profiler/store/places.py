"""Read and write by path, whether that is a local path or an fsspec URL. Local paths never import fsspec."""

import contextlib
import datetime
import os
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from profiler.errors import ProfilerError, describe, import_extra
from profiler.store import archives
from profiler.store.files import atomic_file, create_once
from profiler.urls import is_url, set_credentials_aside, with_credentials, without_secrets

# Our own retries are the bounded ones: the client's would multiply them.
_S3_OPTIONS = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
# What S3, Google Cloud Storage and Azure call the time of change.
_TIME_KEYS = ("LastModified", "mtime", "last_modified")


class TooLargeError(ProfilerError, ValueError):
    """Its text is part of a sentence about the file."""


def printable(text: str) -> str:
    """A path that is not UTF-8 cannot go into JSON as it is."""
    return text.encode(errors="replace").decode()


def file_system(url: str) -> tuple[Any, str]:
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}
    if url.startswith(("http://", "https://")):
        for module in ("aiohttp", "requests"):
            import_extra(module, "http")
    if "s3://" in url:
        import_extra("s3fs", "s3")
        ours = {key: value for key, value in _S3_OPTIONS.items() if key not in fsspec.config.conf.get("s3", {})}
        # In a chain such as simplecache::s3://, each layer's options stand under its protocol.
        options |= ours if url.startswith("s3://") else {"s3": options | ours}
    try:
        return fsspec.url_to_fs(with_credentials(url), **options)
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
    except (ProfilerError, FileExistsError) as error:
        raise type(error)(without_secrets(str(error))) from None
    except OSError as error:
        raise OSError(without_secrets(str(error))) from None
    except Exception as error:
        raise OSError(without_secrets(f"{url} : {describe(error)}")) from None


def _in_archive(path: str) -> tuple[Any, dict[str, tuple[str, int]], str] | None:
    found = archives.split_member(path)
    if found is None:
        return None
    archive, name = found
    changed = None if is_url(archive) else os.stat(archive).st_mtime_ns
    return (*archives.members_of(archive, (os.getpid(), file_size(archive), changed)), name)


def absolute(path: str | os.PathLike[str]) -> str:
    """Every path that a user gives comes through here, so what it returns holds no credentials."""
    text = os.fspath(path).removeprefix("file://")
    if is_url(text):
        return set_credentials_aside(text).rstrip("/")
    return os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")


def exists(path: str) -> bool:
    if not is_url(path):
        return os.path.exists(path)
    with _remote(path) as (system, inner):
        return bool(system.exists(inner))


@contextlib.contextmanager
def open_bytes(path: str) -> Iterator[BinaryIO]:
    if inside := _in_archive(path):
        system, members, name = inside
        if name not in members:
            raise FileNotFoundError(f"{path} does not exist")
        try:
            with system.open(members[name][0], "rb") as file:
                yield file
        except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, NotImplementedError, RuntimeError) as error:
            raise OSError(f"{path} cannot be unpacked ({error})") from None
    elif is_url(path):
        with _remote(path) as (system, inner), system.open(inner, "rb") as file:
            yield file
    elif stat.S_ISFIFO(os.stat(path).st_mode):
        raise OSError(f"{path} is a pipe, which cannot be read twice. Save it to a file first")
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


@contextlib.contextmanager
def local_file(path: str) -> Iterator[str]:
    """A copy, where `path` is remote or in an archive."""
    if not (is_url(path) or archives.split_member(path)):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy, open_bytes(path) as file:
        shutil.copyfileobj(file, copy)
        copy.flush()
        yield copy.name


def read_bytes(path: str, limit: int) -> bytes:
    """Raises TooLargeError for a file of more than `limit` bytes."""
    with open_bytes(path) as file:
        size = file.seek(0, os.SEEK_END) if file.seekable() else limit
        if file.seekable():
            file.seek(0)
        if size > limit or len(data := file.read(size + 1)) > limit:
            raise TooLargeError(f"it is larger than the limit of {limit:,} bytes")
    return data


def write_bytes(path: str, data: bytes) -> None:
    with create(path) as file:
        file.write(data)


def create_if_absent(path: str, data: bytes) -> bool:
    """Of several hosts that try at once, one gets True."""
    if not is_url(path):
        return create_once(Path(os.path.realpath(path)), data)
    with contextlib.suppress(FileExistsError), _remote(path) as (system, inner):
        if not system.exists(inner):
            system.pipe_file(inner, data, mode="create")
            return True
    return False


def list_files(path: str) -> list[str]:
    """Every file at or below `path`, hidden ones left out. Links to folders are not followed."""
    if inside := _in_archive(path):
        return sorted(f"{path.removesuffix(f'/{inside[2]}')}/{name}" for name in inside[1] if inside[2] in ("", name))
    if is_url(path):
        with _remote(path) as (system, inner):
            return sorted(path + name[len(inner) :] for name in system.find(inner) if "/." not in name[len(inner) :])
    if os.path.isfile(path):
        return [path]
    files = []
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += [os.path.join(folder, name).replace(os.sep, "/") for name in names if not name.startswith(".")]
    return sorted(files)


def stamps(root: str, paths: list[str]) -> dict[str, tuple[int, float]]:
    """The size and the Unix time of change of those files below `root` that exist. A store is asked once for all."""
    found = {}
    if is_url(root):
        with contextlib.suppress(OSError), _remote(root) as (system, inner):
            for name, info in system.find(inner, detail=True).items():
                changed = next((info[key] for key in _TIME_KEYS if isinstance(info.get(key), datetime.datetime)), None)
                found[root + name[len(inner) :]] = (info["size"], changed.timestamp() if changed else 0.0)
        return found
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            found[path] = (status.st_size, status.st_mtime)
    return found


def list_names(folder: str) -> list[str]:
    if inside := _in_archive(folder):
        return sorted(os.path.basename(name) for name in inside[1] if os.path.dirname(name) == inside[2])
    try:
        if not is_url(folder):
            return sorted(os.listdir(folder))
        with _remote(folder) as (system, inner):
            return sorted(os.path.basename(name.rstrip("/")) for name in system.ls(inner, detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def file_size(path: str) -> int:
    if inside := _in_archive(path):
        return inside[1].get(inside[2], ("", 0))[1]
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
