"""Files inside a tar or zip archive, and compressed files. A member's path is `a.tar!/folder/file`."""

import contextlib
import functools
import importlib
import os
import re
from pathlib import Path
from typing import Any, BinaryIO

from profiler.errors import ProfilerError
from profiler.urls import is_url, with_credentials, without_secrets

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
MOST_MEMBERS = 100_000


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
    if len(entries) > MOST_MEMBERS:
        raise ProfilerError(f"{archive} has more than the limit of {MOST_MEMBERS:,} files. Unpack it first.")
    files = {os.path.normpath(f"/{name}").lstrip("/"): (name, entry["size"]) for name, entry in entries.items()}
    return system, {name: own for name, own in files.items() if "/." not in f"/{name}" and "__MACOSX/" not in name}
