"""
Read and write by path, whether that is a local path or an fsspec URL. Local paths never import fsspec.

Local files that appear whole or not at all.

Files inside a tar or zip archive, and compressed files. A member's path is `a.tar!/folder/file`.
"""

import contextlib
import datetime
import functools
import importlib
import os
import re
import shutil
import stat
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from profiler.common.errors import ConfigError, ProfilerError, describe, import_extra
from profiler.common.urls import is_url, set_credentials_aside, with_credentials, without_secrets

_SUFFIX = r"\.(?:zip|tar|tgz|tbz2?|txz|tar\.(?:gz|bz2|xz|zst))"
is_archive = re.compile(rf".*{_SUFFIX}", re.IGNORECASE | re.DOTALL).fullmatch
_MEMBER = re.compile(rf"(.*?{_SUFFIX})!(?:/(.*))?", re.IGNORECASE | re.DOTALL)
_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"BZh": "bz2",
    b"\xfd7zXZ\x00": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x04\x22M\x18": "lz4",
}
_MODULES = {
    "gzip": ["gzip"],
    "bz2": ["bz2"],
    "xz": ["lzma"],
    "zstd": ["compression.zstd", "backports.zstd", "zstandard"],
    "lz4": ["lz4.frame"],
}
MAX_MEMBERS = 100_000


def split_member(path: str) -> tuple[str, str] | None:
    found = _MEMBER.fullmatch(path) if "!" in path else None
    return (found[1], found[2] or "") if found else None


def compression_of(file: BinaryIO) -> str | None:
    start = file.read(6)
    file.seek(0)
    return next((name for magic, name in _MAGIC.items() if start.startswith(magic)), None)


def decompressed(file: BinaryIO, compression: str) -> BinaryIO:
    for name in _MODULES[compression]:
        with contextlib.suppress(ImportError):
            return importlib.import_module(name).open(file, "rb")
    raise ProfilerError(f"It is compressed with {compression}, for which no package is installed. Unpack it first.")


@functools.lru_cache(maxsize=2)
def members_of(archive: str, _version: object) -> tuple[Any, dict[str, tuple[str, int]]]:
    """Its file system, and each file's own name and size by its plain path. Listing a tar reads all of it."""
    import fsspec

    protocol = "zip" if archive.lower().endswith(".zip") else "tar"
    try:
        if is_url(archive):
            file = fsspec.open(with_credentials(archive), "rb", expand=False).open()
        else:
            file = Path(archive).open("rb")  # noqa: SIM115
        options = {"compression": compression_of(file)} if protocol == "tar" else {}
        system = fsspec.filesystem(protocol, fo=file, skip_instance_cache=True, **options)
        entries = system.find("", detail=True)
    except FileNotFoundError:
        raise FileNotFoundError(f"{archive} does not exist") from None
    except Exception as error:
        cause = without_secrets(str(error))
        raise ProfilerError(
            f"{archive} cannot be read as a {protocol} archive ({cause}). Copy it again, or unpack it."
        ) from None
    if len(entries) > MAX_MEMBERS:
        raise ProfilerError(f"{archive} has more than the limit of {MAX_MEMBERS:,} files. Unpack it first.")
    files = {os.path.normpath(f"/{name}").lstrip("/"): (name, entry["size"]) for name, entry in entries.items()}
    return system, {name: own for name, own in files.items() if "/." not in f"/{name}" and "__MACOSX/" not in name}


TEMPORARY_SUFFIX = ".part"


@contextlib.contextmanager
def temporary_beside(path: Path, folder: Path | None = None) -> Iterator[Path]:
    """A name to build `path` under. Whatever still has that name afterwards is removed."""
    temporary = (folder or path.parent) / f".{path.name}.{os.urandom(4).hex()}{TEMPORARY_SUFFIX}"
    try:
        yield temporary
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def atomic_file(path: Path, keeps_permissions: bool = False) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with temporary_beside(path) as temporary:
        with temporary.open("wb") as file:
            if keeps_permissions and path.exists():
                _copy_permissions(path.stat(), temporary)
            yield file
        temporary.replace(path)


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    # Only root can give a file away, Windows has no owners of this kind, and some file systems have no modes.
    for owner in (-1, status.st_uid):
        with contextlib.suppress(OSError, AttributeError):
            os.chown(path, owner, status.st_gid)
    with contextlib.suppress(OSError):
        path.chmod(stat.S_IMODE(status.st_mode))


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


def _create_without_links(path: Path, data: bytes) -> bool:
    try:
        with path.open("xb") as file:
            file.write(data)
    except FileExistsError:
        return False
    return True


def file_system_time(folder: Path) -> float:
    """Now, on the clock that stamps files in `folder`. Hosts' clocks may disagree with it."""
    with tempfile.TemporaryFile(dir=folder) as probe:
        return os.fstat(probe.fileno()).st_mtime


def make_shared_folder(folder: Path) -> None:
    """For a folder that every job in a save_path writes to. Whoever may write to its parent may write to it."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        parent = folder.parent.stat().st_mode
        shared = stat.S_IRWXG * bool(parent & stat.S_IWGRP) | stat.S_IRWXO * bool(parent & stat.S_IWOTH)
        if shared:
            with contextlib.suppress(OSError):  # Some file systems have no modes.
                folder.chmod(stat.S_IMODE(folder.stat().st_mode) | parent & (shared | stat.S_ISVTX))


def require_writable(folder: Path, key: str) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(b"x")
    except OSError as error:
        raise _unwritable(folder, key, error) from None


def require_could_be_written(folder: Path, key: str) -> None:
    """Like `require_writable`, but it makes no folder."""
    nearest = next(one for one in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(one))
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(b"x")
    except OSError as error:
        raise _unwritable(folder, key, error) from None


def _unwritable(folder: Path, key: str, error: OSError) -> ConfigError:
    return ConfigError(
        f"{key} {str(folder)!r} cannot be written ({error.strerror}). Choose a folder that this job can write to."
    )


def require_known_version(version: int, newest: int, what: str) -> None:
    if version > newest:
        raise ProfilerError(
            f"{what} has format version {version}; this release reads up to {newest}. Upgrade step-profiler."
        )


# Our own retries are the bounded ones: the client's would multiply them.
_S3_OPTIONS = {"config_kwargs": {"retries": {"total_max_attempts": 1}}}
# What S3, Google Cloud Storage and Azure call the time of change.
_TIME_KEYS = ("LastModified", "mtime", "last_modified")


class TooLargeError(ProfilerError, ValueError):
    """Its text is part of a sentence about the file."""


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
    found = split_member(path)
    if found is None:
        return None
    archive, name = found
    changed = None if is_url(archive) else os.stat(archive).st_mtime_ns
    return (*members_of(archive, (os.getpid(), file_size(archive), changed)), name)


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
    if not (is_url(path) or split_member(path)):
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
