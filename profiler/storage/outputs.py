"""
Keep text from becoming a formula when a spreadsheet opens a CSV file.

Write a file that the user has named, without destroying anything.

Only a file of the kind that we are about to write is replaced, and never an input. A pipe or a device is written to.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from profiler.common.errors import ProfilerError
from profiler.common.urls import is_url
from profiler.storage import file_systems
from profiler.storage.file_kinds import first_bytes, split_part
from profiler.storage.file_systems import atomic_file, split_member

_STANDARD_STREAMS = (1, 2)


@dataclass(frozen=True)
class OutputKind:
    name: str
    """As in "it is not a report of ours"."""
    beginning: bytes
    """A pattern that the first bytes of every such file match, once it is decompressed."""


@contextlib.contextmanager
def open_output(path: str, kind: OutputKind, inputs: Iterable[str] = ()) -> Iterator[BinaryIO]:
    """A file appears whole or not at all. A link to it stays a link, and it keeps its permissions."""
    require_replaceable(path, kind, inputs)
    if is_url(path):
        with file_systems.create(path) as file:
            yield file
    elif is_stream(path):
        with open(path, "ab") as file:
            yield file
    else:
        target = Path(os.path.realpath(path))
        with atomic_file(target, keeps_permissions=True) as file:
            yield file


def is_stream(path: str) -> bool:
    """A pipe or a terminal, or the file that this process's own output is redirected to."""
    try:
        status = os.stat(path)
        is_special = stat.S_ISFIFO(status.st_mode) or stat.S_ISCHR(status.st_mode)
        return is_special or any(os.path.samestat(status, os.fstat(stream)) for stream in _STANDARD_STREAMS)
    except OSError:
        return False


def require_replaceable(path: str, kind: OutputKind, inputs: Iterable[str] = ()) -> None:
    if not file_systems.exists(path):
        return
    if any(_is_same_file(path, one) for one in inputs):
        raise ProfilerError(f"{path} is one of the inputs, so it is left as it is. Choose another name.")
    if is_stream(path):
        return
    if not is_url(path) and not os.path.isfile(path):
        raise ProfilerError(f"{path} is a folder or a disk. Give the name of a file.")
    if file_systems.file_size(path) and not re.match(kind.beginning, first_bytes(path), re.DOTALL):
        raise ProfilerError(
            f"{path} exists and is not {kind.name}, so it is left as it is. Choose another name, or delete it first."
        )
    if not is_url(path) and not os.access(path, os.W_OK):
        raise ProfilerError(f"{path} is write-protected, so it is left as it is. Choose another name.")


def _is_same_file(path: str, given: str) -> bool:
    file = split_part((split_member(given) or (given,))[0])[0]
    with contextlib.suppress(OSError):
        return file == path or os.path.samefile(file, path)
    return False


def as_text(cell: object) -> object:
    if isinstance(cell, str):
        is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
        return "'" * is_formula + cell.replace("\0", "\ufffd")
    return cell
