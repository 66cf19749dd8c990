"""Read and write files, whether they are local, behind an fsspec URL, or inside a tar or zip archive.

Functions that take a path as `str` accept URLs too, and those that take a `Path` work on local files only. A file in an
archive has a path such as `a.tar!/folder/file`, and can only be read. A local file appears whole or not at all.

Nearly every process imports this file, so fsspec and the modules for archives are imported only for such paths.
"""

import contextlib
import datetime
import functools
import importlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Literal, NamedTuple

from profiler.common.errors import ConfigError, ProfilerError, describe, import_extra
from profiler.common.urls import is_url, set_credentials_aside, with_credentials, without_secrets

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

Compression = Literal["gzip", "bz2", "xz", "zstd", "lz4"]

TEMPORARY_SUFFIX = ".part"

_ARCHIVE_SUFFIX = r"\.(?:zip|tar|tgz|tbz2?|txz|tar\.(?:gz|bz2|xz|zst))"
_ARCHIVE = re.compile(rf".*{_ARCHIVE_SUFFIX}", re.IGNORECASE | re.DOTALL)
_PATH_IN_ARCHIVE = re.compile(rf"(?P<archive>.*?{_ARCHIVE_SUFFIX})!(?:/(?P<name>.*))?", re.IGNORECASE | re.DOTALL)
_MAX_ARCHIVE_MEMBERS = 100_000
# Listing a tar reads all of it, so this many archives stay open with their listings.
_CACHED_ARCHIVES = 2

_COMPRESSION_BY_MAGIC: dict[bytes, Compression] = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\x00": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22M\x18": "lz4",
}
_MAX_MAGIC_BYTES = max(len(magic) for magic in _COMPRESSION_BY_MAGIC)
# The first of these modules that is installed is used.
_DECOMPRESSION_MODULES: dict[Compression, list[str]] = {
    "gzip": ["gzip"],
    "bz2": ["bz2"],
    "xz": ["lzma"],
    "zstd": ["compression.zstd", "backports.zstd", "zstandard"],
    "lz4": ["lz4.frame"],
}

# Our own retries are the bounded ones: the client's would multiply them.
_S3_OPTIONS = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
# What S3, Google Cloud Storage and Azure call the time of change.
_CHANGE_TIME_KEYS = ("LastModified", "mtime", "last_modified")


class TooLargeError(ProfilerError, ValueError):
    """A file is larger than its reader allows. The text is a part of a sentence about the file."""


# Any path: local, a URL, or in an archive.


def absolute(path: str | os.PathLike[str]) -> str:
    """Return the absolute path, or the URL without credentials. Every path that a user gives comes through here."""
    text = os.fspath(path).removeprefix("file://")
    if is_url(text):
        return set_credentials_aside(text).rstrip("/")
    return os.path.abspath(os.path.expanduser(text)).replace(os.sep, "/")


def exists(path: str) -> bool:
    """Return whether a local path or a URL exists. This does not look into archives."""
    if not is_url(path):
        return os.path.exists(path)
    with _remote(path) as (system, remote_path):
        return bool(system.exists(remote_path))


def file_size(path: str) -> int:
    """Return the size in bytes, which is 0 for a member that its archive does not have."""
    if in_archive := _find_in_archive(path):
        archive, name = in_archive
        return archive.members[name].size if name in archive.members else 0
    if not is_url(path):
        return os.path.getsize(path)
    with _remote(path) as (system, remote_path):
        return system.size(remote_path)


@contextlib.contextmanager
def open_bytes(path: str) -> Iterator[BinaryIO]:
    """Open a file for reading. A compressed one is not decompressed."""
    if in_archive := _find_in_archive(path):
        archive, name = in_archive
        with _open_member(archive, name, path) as file:
            yield file
    elif is_url(path):
        with _remote(path) as (system, remote_path), system.open(remote_path, "rb") as file:
            yield file
    elif stat.S_ISFIFO(os.stat(path).st_mode):
        raise OSError(f"{path} is a pipe, which cannot be read twice. Save it to a file first")
    else:
        with open(path, "rb") as file:
            yield file


def read_bytes(path: str, limit: int) -> bytes:
    """Return the content of a file. Raise TooLargeError if it has more than `limit` bytes."""
    with open_bytes(path) as file:
        size = limit
        if file.seekable():
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
        if size <= limit:
            data = file.read(size + 1)
            if len(data) <= limit:
                return data
        raise TooLargeError(f"it is larger than the limit of {limit:,} bytes")


@contextlib.contextmanager
def local_file(path: str) -> Iterator[str]:
    """Yield the path of a local file with this content, which is a temporary copy if it is remote or in an archive."""
    if not is_url(path) and not split_member(path):
        yield path
        return
    with tempfile.NamedTemporaryFile() as copy, open_bytes(path) as file:
        shutil.copyfileobj(file, copy)
        copy.flush()
        yield copy.name


@contextlib.contextmanager
def create(path: str) -> Iterator[BinaryIO]:
    """Open a file for writing. It replaces any file of that name."""
    if is_url(path):
        with _remote(path) as (system, remote_path), system.open(remote_path, "wb") as file:
            yield file
    else:
        with atomic_file(Path(path)) as file:
            yield file


def write_bytes(path: str, data: bytes) -> None:
    with create(path) as file:
        file.write(data)


def create_if_absent(path: str, data: bytes) -> bool:
    """Create a file unless it exists, and return whether it did so. Of several hosts that try at once, one does."""
    if not is_url(path):
        return create_once(Path(os.path.realpath(path)), data)
    with contextlib.suppress(FileExistsError), _remote(path) as (system, remote_path):
        if not system.exists(remote_path):
            system.pipe_file(remote_path, data, mode="create")
            return True
    return False


def remove(path: str) -> None:
    """Remove a file, if it exists."""
    with contextlib.suppress(FileNotFoundError):
        if is_url(path):
            with _remote(path) as (system, remote_path):
                system.rm_file(remote_path)
        else:
            os.unlink(path)


def list_files(path: str) -> list[str]:
    """Return every file at or below `path`, sorted, without hidden ones. Links to folders are not followed."""
    if in_archive := _find_in_archive(path):
        archive, name = in_archive
        if not name:
            root = path.removesuffix("/")
            return sorted(f"{root}/{member}" for member in archive.members)
        return [path] if name in archive.members else []
    if is_url(path):
        with _remote(path) as (system, remote_path):
            endings = [name[len(remote_path) :] for name in system.find(remote_path)]
            return sorted(path + ending for ending in endings if "/." not in ending)
    if os.path.isfile(path):
        return [path]
    files = []
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        files += [os.path.join(folder, name).replace(os.sep, "/") for name in names if not name.startswith(".")]
    return sorted(files)


def list_names(folder: str) -> list[str]:
    """Return the sorted names directly in a folder, or none if there is no such folder."""
    if in_archive := _find_in_archive(folder):
        archive, name = in_archive
        return sorted(os.path.basename(member) for member in archive.members if os.path.dirname(member) == name)
    try:
        if not is_url(folder):
            return sorted(os.listdir(folder))
        with _remote(folder) as (system, remote_path):
            return sorted(os.path.basename(entry.rstrip("/")) for entry in system.ls(remote_path, detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def sizes_and_change_times(root: str, paths: list[str]) -> dict[str, tuple[int, float]]:
    """Return the size and the Unix time of change of each of these files below `root` that exists.

    A store is asked once for everything below `root`, and so the result may hold other files too.
    """
    by_path = {}
    if is_url(root):
        with contextlib.suppress(OSError), _remote(root) as (system, remote_root):
            for name, details in system.find(remote_root, detail=True).items():
                by_path[root + name[len(remote_root) :]] = (details["size"], _change_time(details))
        return by_path
    for path in paths:
        with contextlib.suppress(OSError):
            status = os.stat(path)
            by_path[path] = (status.st_size, status.st_mtime)
    return by_path


def require_known_version(version: int, newest: int, what: str) -> None:
    """Raise ProfilerError for a stored file that a later release has written. `what` names it in the message."""
    if version > newest:
        raise ProfilerError(
            f"{what} has format version {version}; this release reads up to {newest}. Upgrade step-profiler."
        )


# Local files and folders.


@contextlib.contextmanager
def temporary_beside(path: Path, folder: Path | None = None) -> Iterator[Path]:
    """Yield a hidden name to build `path` under, beside it or in `folder`. What has that name afterwards is removed."""
    temporary = (folder or path.parent) / f".{path.name}.{os.urandom(4).hex()}{TEMPORARY_SUFFIX}"
    try:
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def atomic_file(path: Path, keeps_permissions: bool = False) -> Iterator[BinaryIO]:
    """Open a temporary file, which replaces `path` if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with temporary_beside(path) as temporary:
        with temporary.open("wb") as file:
            if keeps_permissions and path.exists():
                _copy_permissions(path.stat(), temporary)
            yield file
        temporary.replace(path)


def write_atomic(path: Path, data: bytes) -> None:
    with atomic_file(path) as file:
        file.write(data)


def create_once(path: Path, data: bytes) -> bool:
    """Create `path` unless it exists. Of several hosts that try at once, exactly one gets True."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with temporary_beside(path) as temporary:
        temporary.write_bytes(data)
        try:
            os.link(temporary, path)
        except FileExistsError:
            # NFS may repeat a link whose answer was lost, and then refuse it although it was made.
            return temporary.stat().st_nlink == 2
        except OSError:
            return _create_without_links(path, data)
    return True


def file_system_time(folder: Path) -> float:
    """Return the present time on the clock that stamps files in `folder`. Hosts' clocks may disagree with it."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        return os.fstat(probe.fileno()).st_mtime


def make_shared_folder(folder: Path) -> None:
    """Make a folder that every job in a save_path writes to. Whoever may write to its parent may write to it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        parent_mode = folder.parent.stat().st_mode
        shared_bits = 0
        if parent_mode & stat.S_IWGRP:
            shared_bits |= stat.S_IRWXG
        if parent_mode & stat.S_IWOTH:
            shared_bits |= stat.S_IRWXO
        if shared_bits:
            inherited_bits = parent_mode & (shared_bits | stat.S_ISVTX)
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                folder.chmod(stat.S_IMODE(folder.stat().st_mode) | inherited_bits)


def require_writable(folder: Path, key: str) -> None:
    """Make the folder, and raise ConfigError if it cannot be written to. `key` is the setting that names it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _write_probe(folder)
    except OSError as error:
        raise _unwritable_error(folder, key, error) from None


def require_could_be_written(folder: Path, key: str) -> None:
    """Check like `require_writable`, but make no folder: the nearest one that exists is tried instead."""
    full_path = folder.absolute()
    nearest = next(path for path in (full_path, *full_path.parents) if os.path.lexists(path))
    try:
        _write_probe(nearest)
    except OSError as error:
        raise _unwritable_error(folder, key, error) from None


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    # Only root can give a file away, so the group is first set by itself. Windows has no owners of this kind.
    for owner in (-1, status.st_uid):
        with contextlib.suppress(OSError, AttributeError):
            os.chown(path, owner, status.st_gid)
    with contextlib.suppress(OSError):  # Some file systems have no modes.
        path.chmod(stat.S_IMODE(status.st_mode))


def _create_without_links(path: Path, data: bytes) -> bool:
    try:
        with path.open("xb") as file:
            file.write(data)
    except FileExistsError:
        return False
    return True


def _write_probe(folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(b"x")


def _unwritable_error(folder: Path, key: str, error: OSError) -> ConfigError:
    return ConfigError(
        f"{key} {str(folder)!r} cannot be written ({error.strerror}). Choose a folder that this job can write to."
    )


# Compressed files and archives.


def compression_of(file: BinaryIO) -> Compression | None:
    """Return the compression that a newly opened file's first bytes show, and go back to its start."""
    start = file.read(_MAX_MAGIC_BYTES)
    file.seek(0)
    for magic, compression in _COMPRESSION_BY_MAGIC.items():
        if start.startswith(magic):
            return compression
    return None


def decompressed(file: BinaryIO, compression: Compression) -> BinaryIO:
    """Return a file that decompresses `file` as it is read."""
    for module in _DECOMPRESSION_MODULES[compression]:
        with contextlib.suppress(ImportError):
            return importlib.import_module(module).open(file, "rb")
    raise ProfilerError(f"It is compressed with {compression}, for which no package is installed. Unpack it first.")


def is_archive(path: str) -> bool:
    """Return whether `path` is named like a tar or zip archive."""
    return _ARCHIVE.fullmatch(path) is not None


def split_member(path: str) -> tuple[str, str] | None:
    """Split `a.tar!/folder/file` into the archive and the name in it. Return None for a path outside archives."""
    if "!" not in path:
        return None
    match = _PATH_IN_ARCHIVE.fullmatch(path)
    if match is None:
        return None
    return match["archive"], match["name"] or ""


class _Member(NamedTuple):
    stored_name: str
    size: int


class _Archive(NamedTuple):
    system: "AbstractFileSystem"
    members: dict[str, _Member]
    """The files that are not hidden, by their normalised names."""


def _find_in_archive(path: str) -> tuple[_Archive, str] | None:
    """Return the opened archive that `path` points into, and the name in it. Return None for any other path."""
    member = split_member(path)
    if member is None:
        return None
    archive_path, name = member
    changed_ns = None if is_url(archive_path) else os.stat(archive_path).st_mtime_ns
    # An archive is opened anew if it has changed, or in a forked process.
    version = (os.getpid(), file_size(archive_path), changed_ns)
    return _open_archive(archive_path, version), name


@functools.lru_cache(maxsize=_CACHED_ARCHIVES)
def _open_archive(path: str, _version: object) -> _Archive:
    """Open an archive and list its files. `_version` only serves as a part of the cache's key."""
    import fsspec

    protocol = "zip" if path.lower().endswith(".zip") else "tar"
    try:
        if is_url(path):
            url = with_credentials(path)
            file = fsspec.open(url, "rb", expand=False).open()
        else:
            file = Path(path).open("rb")  # noqa: SIM115
        options = {"compression": compression_of(file)} if protocol == "tar" else {}
        system = fsspec.filesystem(protocol, fo=file, skip_instance_cache=True, **options)
        entries = system.find("", detail=True)
    except FileNotFoundError:
        raise FileNotFoundError(f"{path} does not exist") from None
    except Exception as error:
        cause = without_secrets(str(error))
        raise ProfilerError(
            f"{path} cannot be read as a {protocol} archive ({cause}). Copy it again, or unpack it."
        ) from None
    if len(entries) > _MAX_ARCHIVE_MEMBERS:
        raise ProfilerError(f"{path} has more than the limit of {_MAX_ARCHIVE_MEMBERS:,} files. Unpack it first.")
    members = {}
    for stored_name, entry in entries.items():
        name = os.path.normpath(f"/{stored_name}").lstrip("/")
        is_hidden = "/." in f"/{name}" or "__MACOSX/" in name
        if not is_hidden:
            members[name] = _Member(stored_name, entry["size"])
    return _Archive(system, members)


@contextlib.contextmanager
def _open_member(archive: _Archive, name: str, path: str) -> Iterator[BinaryIO]:
    """Open a file in an archive, and turn the errors of unpacking into OSError. `path` names it in messages."""
    import tarfile
    import zipfile
    import zlib

    if name not in archive.members:
        raise FileNotFoundError(f"{path} does not exist")
    try:
        with archive.system.open(archive.members[name].stored_name, "rb") as file:
            yield file
    except (zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error, NotImplementedError, RuntimeError) as error:
        raise OSError(f"{path} cannot be unpacked ({error})") from None


# Remote file systems.


def file_system(url: str) -> tuple["AbstractFileSystem", str]:
    """Return the fsspec file system of a URL, and the path within it."""
    import fsspec

    options: dict[str, Any] = {"use_listings_cache": False}
    if url.startswith(("http://", "https://")):
        for module in ("aiohttp", "requests"):
            import_extra(module, "http")
    if "s3://" in url:
        import_extra("s3fs", "s3")
        user_options = fsspec.config.conf.get("s3", {})
        s3_options = {key: value for key, value in _S3_OPTIONS.items() if key not in user_options}
        if url.startswith("s3://"):
            options.update(s3_options)
        else:
            # In a chain such as simplecache::s3://, each layer's options stand under its protocol.
            options["s3"] = {**options, **s3_options}
    try:
        return fsspec.url_to_fs(with_credentials(url), **options)
    except (ImportError, ValueError) as error:
        raise ProfilerError(
            without_secrets(f"Cannot open {url} : {error}. Check the protocol, and install its fsspec package.")
        ) from None


@contextlib.contextmanager
def _remote(url: str) -> Iterator[tuple["AbstractFileSystem", str]]:
    """Yield what `file_system` returns. Each client's own exceptions become OSError, without secrets in the text."""
    system, remote_path = file_system(url)
    try:
        yield system, remote_path
    except FileNotFoundError:
        raise FileNotFoundError(without_secrets(f"{url} does not exist")) from None
    except (ProfilerError, FileExistsError) as error:
        raise type(error)(without_secrets(str(error))) from None
    except OSError as error:
        raise OSError(without_secrets(str(error))) from None
    except Exception as error:
        raise OSError(without_secrets(f"{url} : {describe(error)}")) from None


def _change_time(details: dict[str, Any]) -> float:
    """Return the Unix time of change in a store's details of a file, or 0 if they have none."""
    for key in _CHANGE_TIME_KEYS:
        if isinstance(details.get(key), datetime.datetime):
            return details[key].timestamp()
    return 0.0
